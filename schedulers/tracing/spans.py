"""Spans, the records in a trace, and what is derived from them: lanes, arrows and busy times."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Span:
    """An interval in which a device's queue did one piece of work, or a request waited for it.

    Times are in seconds since the trace began.
    """

    name: str
    kind: str  # compute, transfer, compile, wait or user
    device: str
    queue: str
    request: int | None  # None for compiling and for the user's code
    start: float
    end: float
    model: int | None = None  # numbered in the order of loading
    task: int | None = None  # numbered within the request; the parts of one segment share it
    after: tuple[int, ...] = ()  # the request's tasks that had to end before this one began
    sizes: tuple[tuple[str, int], ...] = ()  # the request's extent for each open axis
    company: tuple[int, ...] = ()  # the other requests with which it ran in lock-step
    model_name: str | None = None
    tag: str | None = None
    priority: float | None = None
    item: int | None = None  # the number of the stream item that it was for
    blocked_by: tuple[int, ...] = ()  # for a wait, the requests that it waited behind
    is_body: bool = False  # whether it is in the body of an If or a Loop that the host runs


class Lane(NamedTuple):
    """One row of a timeline."""

    device: str
    title: str
    spans: list[Span]  # in order, and none overlaps another


def lanes_of(spans: Iterable[Span]) -> list[Lane]:
    """Arranges spans in rows: one for each queue, and one for the requests that wait for it.

    Spans that overlap in time are spread over extra rows.
    """
    queues: dict[tuple[str, bool, str], list[Span]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        queues[span.device, span.kind == "wait", span.queue].append(span)
    lanes = []
    for (device, is_wait, queue), members in sorted(queues.items()):
        rows: list[list[Span]] = []
        free: list[int] = []
        taken: list[tuple[float, int]] = []
        for span in members:
            while taken and taken[0][0] <= span.start:
                heapq.heappush(free, heapq.heappop(taken)[1])
            row = heapq.heappop(free) if free else len(rows)
            rows += [[]] if row == len(rows) else []
            rows[row].append(span)
            heapq.heappush(taken, (span.end, row))
        title = f"waiting for {queue}" if is_wait else queue
        lanes += [
            Lane(device, f"{title} {n + 1}" if n else title, row) for n, row in enumerate(rows)
        ]
    return lanes


def arrows_of(spans: Iterable[Span]) -> Iterator[tuple[Span, Span]]:
    """The dependencies, as pairs: a task's last span, and the first of a task that needed it."""
    tasks: dict[tuple[int | None, int | None], list[Span]] = defaultdict(list)
    for span in spans:
        if span.kind != "wait" and span.task is not None:
            tasks[span.request, span.task].append(span)
    for (request, _), (first, *_) in tasks.items():
        yield from ((tasks[request, n][-1], first) for n in first.after if (request, n) in tasks)


def computing_together(spans: Iterable[Span], *devices: str) -> float:
    """The seconds in which all these devices were computing."""
    edges = sorted(
        (moment, change, span.device)
        for span in spans
        if span.kind == "compute" and span.device in devices
        for moment, change in ((span.start, 1), (span.end, -1))
    )
    running: Counter[str] = Counter()
    total = 0.0
    for (moment, change, device), (following, _, _) in itertools.pairwise(edges):
        running[device] += change
        if all(running[each] > 0 for each in devices):
            total += following - moment
    return total
