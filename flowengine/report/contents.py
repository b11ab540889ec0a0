"""The data that a report's page draws.

There may be 200,000 spans and as many items, so those are kept short: in a column for each field,
with times in whole µs, and with many numbers as differences from the one before.
"""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from flowengine.report.breakdown import Breakdowns, Part
from flowengine.report.groups import Group, groups_of, latencies
from flowengine.report.models import ModelSection
from flowengine.report.snapshot import Snapshot, Subject
from flowengine.report.summary import about_the_trace
from flowengine.report.verdicts import verdict_on
from flowengine.report.wording import listing
from flowengine.schedulers.formatting import printable
from flowengine.schedulers.inspection.dot import COLOURS
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.tracing.spans import Lane, Span, arrows_of, lanes_of
from flowengine.schedulers.tracing.trace import Trace

K = TypeVar("K", bound=Hashable)

_OUTCOMES = ("done", "dropped", "failed", "cancelled")
_MOST_BLOCKERS = 4  # that are listed for one wait


class _Numbering(dict[K, int], Generic[K]):
    """Gives each key the next number when it is first asked for."""

    def __missing__(self, key: K) -> int:
        return self.setdefault(key, len(self))


def contents_of(plan: Plan | None, trace: Trace | None, title: str | None) -> dict[str, Any]:
    """The plan's model comes first, and then the others in the trace, in the order of loading."""
    snapshot = Snapshot(trace)
    sections = {plan.model: ModelSection(plan, snapshot, True)} if plan else {}
    for number, planned in sorted(trace._plans.copy().items()) if trace else ():
        if number not in sections:
            sections[number] = ModelSection(planned(), snapshot, False)
    models = [section.contents() for section in sections.values()]
    devices = {row["device"] for model in models for row in model["workloads"]}
    devices = (devices | {span.device for span in snapshot.spans}) - {"host"}
    breakdowns, tags = Breakdowns(snapshot), _Numbering[str | None]({None: 0})
    groups = groups_of(snapshot, breakdowns)
    names = listing(section.name for section in sections.values())
    contents = {
        "title": ("Model" if plan else names or "Trace") if title is None else str(title),
        "sentences": list(about_the_trace(snapshot)),
        "colours": list(map(list, zip(sorted(devices), itertools.cycle(COLOURS)))),
        "modelNames": [[number, name] for number, name in snapshot.model_names.items()],
        "models": [
            model | {"sentences": list(section.sentences())}
            for model, section in zip(models, sections.values(), strict=True)
        ],
        "groups": list(map(_group, groups)),
        "subjects": _subjects(snapshot, breakdowns, groups, tags),
        "requests": _requests(snapshot, tags),
        "timeline": _timeline(snapshot.spans, sections),
    }
    return dict(_shown(contents | {"tags": list(tags)}))


def _group(group: Group) -> dict[str, Any]:
    verdict = verdict_on(group)
    streams = sorted(group.streams.items()) if group.is_stream else ()
    return {
        **_figures(group.subjects),
        "name": group.name,
        "noun": group.noun,
        "deadline": group.deadline,
        "verdict": verdict._asdict() | {"isFault": verdict.is_fault},
        "streams": [{"stream": number, **_figures(own)} for number, own in streams],
    }


def _figures(subjects: Sequence[Subject]) -> dict[str, Any]:
    outcomes = {name: sum(each.outcome == name for each in subjects) for name in _OUTCOMES}
    seconds = max(each.end for each in subjects) - subjects[0].read
    rate = outcomes["done"] / seconds if seconds else None
    return {"count": len(subjects), **outcomes, "latencies": latencies(subjects), "rate": rate}


def _subjects(
    trace: Snapshot, breakdowns: Breakdowns, groups: Sequence[Group], tags: _Numbering[str | None]
) -> dict[str, Any]:
    subjects, parts = trace.subjects, _Numbering[Part]()
    group_of = {member: n for n, group in enumerate(groups) for member in group.members}
    numbers = _steps(number for subject in subjects for number in subject.requests)
    return {
        "numbers": _steps(each.number for each in subjects),
        "groups": [group_of[position] for position in range(len(subjects))],
        "streams": [-1 if each.stream is None else each.stream for each in subjects],
        "tags": _steps(tags[each.tag] for each in subjects),
        "reads": _steps(_micros(each.read) for each in subjects),
        "latencies": [_micros(each.latency) for each in subjects],
        "outcomes": [_OUTCOMES.index(each.outcome) for each in subjects],
        "outcomeNames": list(_OUTCOMES),
        "requestCounts": [len(each.requests) for each in subjects],
        "requests": numbers,
        # A part's number and its time, then the next part's, and so on.
        "breakdowns": [
            [n for part, s in each.items() if _micros(s) for n in (parts[part], _micros(s))]
            for each in breakdowns.of_subjects
        ],
        "parts": [
            {"kind": part.activity.kind, "text": part.text(trace.model_names)} for part in parts
        ],
    }


def _requests(trace: Snapshot, tags: _Numbering[str | None]) -> dict[str, Any]:
    """Those that were under way when the trace began or ended are known from their spans."""
    known = {s.request: (s.model, s.priority, s.tag) for s in trace.spans if s.request is not None}
    known |= {each.number: (each.model, each.priority, each.tag) for each in trace.requests}
    rows, kinds = sorted(known.items()), _Numbering[tuple[int | None, float | None]]()
    return {
        "numbers": _steps(number for number, _ in rows),
        "tags": _steps(tags[tag] for _, (_, _, tag) in rows),
        "kinds": [kinds[model, priority] for _, (model, priority, _) in rows],
        "kindList": [{"model": m, "priority": f"{priority or 0:g}"} for m, priority in kinds],
    }


def _timeline(spans: Sequence[Span], sections: Mapping[int, ModelSection]) -> dict[str, Any]:
    """A span's owner is its request, or for the user's code its item. -1 stands for none."""
    labels, examples = _Numbering[tuple[str, str, int | None, bool]](), dict[int, Span]()
    places: dict[int, tuple[int, int]] = {}
    lanes = []
    for row, lane in enumerate(sorted(lanes_of(spans), key=_lane_order)):
        own, first = lane.spans, lane.spans[0]
        places |= {id(span): (row, number) for number, span in enumerate(own)}
        numbers = [labels[span.name, span.kind, span.model, span.is_body] for span in own]
        examples |= dict(zip(numbers, own, strict=True))
        owners = (span.item if span.kind == "user" else span.request for span in own)
        lanes.append(
            {
                "device": lane.device,
                "queue": first.queue,
                "kind": first.kind,
                "edges": _steps(_micros(time) for span in own for time in (span.start, span.end)),
                "owners": _steps(-1 if owner is None else owner for owner in owners),
                "labels": numbers,
                "blockers": list(map(_blockers, own)) if first.kind == "wait" else None,
            }
        )
    order = {number: position for position, number in enumerate(sections)}
    pairs = sorted((places[id(a)], places[id(b)]) for a, b in arrows_of(spans))
    ends = [(*a, *b) for a, b in pairs if a[0] != b[0]]
    return {
        "lanes": lanes,
        "labels": [_label(examples[n], sections, order) for n in range(len(labels))],
        # The lane and the position of each arrow's source, and those of its target.
        "arrows": [_steps(arrow[field] for arrow in ends) for field in range(4)],
    }


def _lane_order(lane: Lane) -> tuple[bool, bool]:
    """As an item meets them: the user's code, the host's queues, and then the devices."""
    return lane.spans[0].kind != "user", lane.device != "host"


def _label(
    span: Span, sections: Mapping[int, ModelSection], order: Mapping[int, int]
) -> dict[str, Any]:
    label: dict[str, Any] = {"name": span.name, "model": span.model}
    if span.model is not None and span.model in sections and span.kind == "compute":
        label |= {
            "section": order[span.model],
            "workloads": sections[span.model].workloads_in(span),
        }
    return label


def _blockers(span: Span) -> list[int]:
    """How many there were, and then the first few, counted back from the waiter's own number."""
    return [
        len(span.blocked_by),
        *((span.request or 0) - n for n in span.blocked_by[:_MOST_BLOCKERS]),
    ]


def _micros(seconds: float) -> int:
    return round(1e6 * seconds)


def _steps(numbers: Iterable[int]) -> list[int]:
    return [b - a for a, b in itertools.pairwise(itertools.chain([0], numbers))]


def _shown(tree: Any) -> Any:
    """A copy of the JSON data with the control characters in every string escaped."""
    if isinstance(tree, dict):
        return {key: _shown(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [each if type(each) is int else _shown(each) for each in tree]
    return printable(tree) if isinstance(tree, str) else tree
