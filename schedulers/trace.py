"""Records which request held which device queue, and when."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """Times are in seconds since the trace began, on the host's clock."""

    name: str
    kind: str
    device: str
    queue: str
    request: int
    start: float
    end: float


class Trace:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self._origin = time.perf_counter()

    def overlap(self, first: str, second: str) -> float:
        """The seconds in which both devices were computing."""
        edges = sorted(
            (moment, change, span.device)
            for span in list(self.spans)
            if span.kind == "compute"
            for moment, change in ((span.start, 1), (span.end, -1))
        )
        running: Counter[str] = Counter()
        total = 0.0
        for (moment, change, device), (following, _, _) in itertools.pairwise(edges):
            running[device] += change
            if running[first] > 0 and running[second] > 0:
                total += following - moment
        return total


class Tracer:
    """Hands each span to the traces that are open."""

    def __init__(self) -> None:
        self._open: list[Trace] = []

    @contextmanager
    def trace(self) -> Iterator[Trace]:
        trace = Trace()
        self._open.append(trace)
        try:
            yield trace
        finally:
            self._open.remove(trace)

    def record(
        self, name: str, kind: str, device: str, queue: str, request: int, start: float
    ) -> None:
        """Notes a span that began at `start`, by `time.perf_counter`, and ends now."""
        for trace in tuple(self._open):
            times = start - trace._origin, time.perf_counter() - trace._origin
            trace.spans.append(Span(name, kind, device, queue, request, *times))
