"""A trace in Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any

from flowengine.schedulers.tracing.spans import Span, arrows_of, lanes_of


def chrome_events(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """In Chrome's trace format: a process for each device, a thread for each lane."""
    processes: dict[str, int] = {}
    places: dict[int, dict[str, int]] = {}
    for number, lane in enumerate(lanes_of(spans), 1):
        if lane.device not in processes:
            pid = processes[lane.device] = len(processes) + 1
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": lane.device}}
        place = {"pid": processes[lane.device], "tid": number}
        yield {"ph": "M", "name": "thread_name", **place, "args": {"name": lane.title}}
        for span in lane.spans:
            places[id(span)] = place
            times = {"ts": 1e6 * span.start, "dur": 1e6 * (span.end - span.start)}
            owners: dict[str, Any] = {"request": span.request, "model": span.model}
            owners |= {"company": span.company} if span.company else {}
            yield {"ph": "X", "name": span.name, "cat": span.kind, **place, **times, "args": owners}
    for number, pair in enumerate(arrows_of(spans)):
        for phase, span in zip("sf", pair, strict=True):  # each binds to the span around its time
            arrow = {"name": "needs", "cat": "dependency", "id": number, "bp": "e"}
            yield {
                "ph": phase,
                **arrow,
                **places[id(span)],
                "ts": 1e6 * (span.start + span.end) / 2,
            }
