"""Writes a trace in Chrome's trace format, which Perfetto opens, and reads its work back.

Each device is a process, with a thread for each lane of spans. Requests and stream items overlap
freely, so they are asynchronous events, in two further processes.
"""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from flowengine.ops.errors import InputError
from flowengine.schedulers.tracing.records import ItemRecord, RequestRecord
from flowengine.schedulers.tracing.spans import Span, arrows_of, lanes_of

Event: TypeAlias = dict[str, Any]

_MICROSECONDS = 1e6


def chrome_events(
    spans: Sequence[Span], requests: Sequence[RequestRecord], items: Sequence[ItemRecord]
) -> Iterator[Event]:
    """All that a trace holds."""
    yield from _span_events(spans)
    pid = len({span.device for span in spans}) + 1
    if requests:
        yield _process(pid, "requests")
    for request in requests:
        details = {"request": request.number, "model": request.model, **_labels(request)}
        yield from _life(request, "request", request.model_name, pid, request.start, details)
    if items:
        yield _process(pid + 1, "stream items")
    for item in items:
        details = {
            "item": item.number,
            "tag": item.tag,
            "requests": item.requests,
            "deadline_ms": item.deadline and 1e3 * item.deadline,
            "started_after_ms": None if item.start is None else 1e3 * (item.start - item.read),
        }
        yield from _life(item, "item", f"stream {item.stream}", pid + 1, item.read, _given(details))


def _span_events(spans: Sequence[Span]) -> Iterator[Event]:
    processes: dict[str, int] = {}
    places: dict[int, dict[str, int]] = {}
    model_names = {span.request: span.model_name for span in spans}
    for number, lane in enumerate(lanes_of(spans), 1):
        if lane.device not in processes:
            processes[lane.device] = len(processes) + 1
            yield _process(processes[lane.device], lane.device)
        place = {"pid": processes[lane.device], "tid": number}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": lane.title}}
        for span in lane.spans:
            places[id(span)] = place
            times = {
                "ts": _MICROSECONDS * span.start,
                "dur": _MICROSECONDS * (span.end - span.start),
            }
            args = _details(span, model_names)
            yield {"ph": "X", "name": span.name, "cat": span.kind, **place, **times, "args": args}
    for number, pair in enumerate(arrows_of(spans)):
        for phase, span in zip("sf", pair, strict=True):  # each binds to the span around its time
            arrow = {"name": "needs", "cat": "dependency", "id": number, "bp": "e"}
            middle = _MICROSECONDS * (span.start + span.end) / 2
            yield {"ph": phase, **arrow, **places[id(span)], "ts": middle}


def _process(pid: int, name: str) -> Event:
    return {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}


def _details(span: Span, model_names: Mapping[int | None, str | None]) -> Event:
    blockers = Counter(filter(None, map(model_names.get, span.blocked_by)))
    optional = {
        "sizes": dict(span.sizes),
        "company": span.company,
        "blocked_by": span.blocked_by,
        "blocked_by_models": dict(blockers),
        "is_body": span.is_body,
    }
    present = {key: value for key, value in optional.items() if value}
    return {"request": span.request, "model": span.model, **_labels(span), **present}


def _labels(record: Span | RequestRecord) -> Event:
    priority: float | str | None = record.priority
    if record.priority is not None and math.isinf(record.priority):  # which JSON has no number for
        priority = str(priority)
    labels = {"model_name": record.model_name, "tag": record.tag, "priority": priority}
    return _given({**labels, "item": record.item})


def _given(details: Event) -> Event:
    return {key: value for key, value in details.items() if value is not None}


def _life(
    record: RequestRecord | ItemRecord, kind: str, name: str, pid: int, start: float, details: Event
) -> Iterator[Event]:
    """Viewers give each name a track, so what was dropped or failed stands apart."""
    name = name if record.outcome == "done" else f"{name}: {record.outcome}"
    event = {"name": name, "cat": kind, "id": f"{kind} {record.number}", "pid": pid, "tid": 0}
    args = {**details, "outcome": record.outcome}
    yield {"ph": "b", **event, "ts": _MICROSECONDS * start, "args": args}
    yield {"ph": "e", **event, "ts": _MICROSECONDS * record.end}


class TracedWork(NamedTuple):
    """As much of a trace as says how long devices took."""

    spans: list[Span]  # only those of computing
    starts: dict[int, float] | None  # of the requests that were done. An old file does not say
    dropped: int


def read_work(path: str | os.PathLike[str]) -> TracedWork:
    """From a file that this version has saved, or an earlier one."""
    try:
        saved = json.loads(Path(path).read_bytes())
        return _work_in(saved["traceEvents"], int(saved["otherData"]["dropped"]))
    except OSError as error:
        raise InputError(f"cannot read {os.fspath(path)!r}: {error.strerror}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{os.fspath(path)!r} is not a file from trace.save: {why}") from None


def _work_in(events: Sequence[Event], dropped: int) -> TracedWork:
    devices = {
        event["pid"]: str(event["args"]["name"])
        for event in events
        if (event["ph"], event["name"]) == ("M", "process_name")
    }
    spans, starts = [], {}
    for event in events:
        args = event.get("args", {})
        if (event["ph"], event.get("cat")) == ("b", "request") and args["outcome"] == "done":
            starts[int(args["request"])] = event["ts"] / _MICROSECONDS
        elif (event["ph"], event.get("cat")) == ("X", "compute"):
            start, seconds = event["ts"] / _MICROSECONDS, event["dur"] / _MICROSECONDS
            if not (math.isfinite(start + seconds) and seconds >= 0):
                raise ValueError(f"{event['name']!r} has no valid time")
            place = str(event["name"]), "compute", devices[event["pid"]], "compute"
            sizes = tuple((name, int(size)) for name, size in args.get("sizes", {}).items())
            owner = {"model": int(args["model"]), "model_name": args.get("model_name")}
            times = start, start + seconds
            spans.append(Span(*place, int(args["request"]), *times, sizes=sizes, **owner))
    has_records = any(span.model_name is not None for span in spans)
    return TracedWork(spans, starts if has_records else None, dropped)
