"""A trace's records, copied once and indexed for the parts of a report."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from flowengine.report.occupancy import Occupancy
from flowengine.schedulers.tracing.records import ItemRecord, RequestRecord
from flowengine.schedulers.tracing.spans import Span
from flowengine.schedulers.tracing.trace import Trace


class Subject(NamedTuple):
    """What a report gives the latency of: a stream's item, or a request made outside any stream."""

    number: int  # of the item, or else of the request
    stream: int | None  # None for a request
    tag: str | None
    read: float  # for a request, its call
    start: float | None
    end: float
    requests: tuple[int, ...]
    outcome: str  # done, dropped, failed or cancelled
    deadline: float | None

    @property
    def latency(self) -> float:
        return self.end - self.read


class Snapshot:
    """What a trace held at one moment.

    `subjects` and `requests` leave out those whose first spans the trace missed or has discarded.
    """

    def __init__(self, trace: Trace | None) -> None:
        items, requests = (trace.items, trace.requests) if trace else ([], [])
        self.spans = spans = trace.spans if trace else []
        self.dropped = trace.dropped if trace else 0
        self.per_workload = bool(trace and trace._per_workload)
        self.since = since = spans[0].end if self.dropped else 0.0
        self.all_requests = {each.number: each for each in requests}
        self.requests = [each for each in requests if each.start >= since]
        self.subjects = _subjects([each for each in items if each.read >= since], self.requests)

        self.of_request: dict[int | None, list[Span]] = defaultdict(list)
        self.user_spans: dict[int | None, list[Span]] = defaultdict(list)  # by item
        queues: dict[tuple[str, str], list[Span]] = defaultdict(list)
        for span in spans:
            if span.kind == "user":
                self.user_spans[span.item].append(span)
                continue
            self.of_request[span.request].append(span)  # compiling is under None
            if span.kind in ("compute", "transfer"):
                queues[span.device, span.queue].append(span)
        self.work = dict(queues)
        self.queues = {place: by_model(own) for place, own in queues.items()}
        self.model_of = {number: own[0].model for number, own in self.of_request.items()}
        self.model_of |= {each.number: each.model for each in requests}
        self.model_names = _distinct(
            {span.model: span.model_name for span in spans if span.model is not None}
            | {each.model: each.model_name for each in requests}
        )

    @cached_property
    def python_spans(self) -> list[Span]:
        """The user's spans, without those that are around a run, and so are mostly waiting."""
        runs: dict[int | None, list[tuple[float, float]]] = defaultdict(list)
        for each in sorted(self.all_requests.values(), key=lambda each: each.start):
            runs[each.item].append((each.start, each.end))
        return [
            span
            for item, spans in self.user_spans.items()
            for span in spans
            if not _holds_one(span, runs[item])
        ]


def by_model(spans: Iterable[Span]) -> Occupancy[int | None]:
    return Occupancy((span.start, span.end, span.model) for span in spans)


def _subjects(items: list[ItemRecord], requests: list[RequestRecord]) -> list[Subject]:
    """In the order in which they began."""
    subjects = [Subject(*item) for item in items]
    for r in requests:
        if r.item is None or not items:
            times = r.start, r.start, r.end
            subjects.append(Subject(r.number, None, r.tag, *times, (r.number,), r.outcome, None))
    return sorted(subjects, key=lambda subject: subject.read)


def _distinct(names: dict[int, str | None]) -> dict[int | None, str]:
    """Models that share a name also get their numbers."""
    counts = Counter(names.values())
    return {n: str(name) if counts[name] == 1 else f"{name} #{n}" for n, name in names.items()}


def _holds_one(span: Span, runs: list[tuple[float, float]]) -> bool:
    first = bisect.bisect_left(runs, (span.start,))
    return first < len(runs) and runs[first][0] < span.end and runs[first][1] <= span.end
