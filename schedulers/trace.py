"""Records which request held which device queue, and when."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flowengine.devices.turn import Timing


@dataclass(frozen=True)
class Span:
    """Times are in seconds since the trace began."""

    name: str
    kind: str  # compute, transfer, compile or wait
    device: str
    queue: str
    request: int | None  # compiling belongs to none
    start: float
    end: float


class Trace:
    def __init__(self, origin: float, per_workload: bool) -> None:
        self.spans: list[Span] = []
        self._origin, self._per_workload = origin, per_workload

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

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.is_on = self.per_workload = False
        self._open: list[Trace] = []

    @contextmanager
    def trace(self, per_workload: bool) -> Iterator[Trace]:
        trace = Trace(self.clock(), per_workload)
        self._open.append(trace)
        self._refresh()
        try:
            yield trace
        finally:
            self._open.remove(trace)
            self._refresh()

    def record(
        self,
        name: str,
        kind: str,
        device: str,
        queue: str,
        request: int | None,
        start: float,
        timings: Sequence[Timing] = (),
    ) -> None:
        """Notes a span from `start` until now, unless the device's own `timings` know better."""
        for trace in tuple(self._open):
            whole = (timings[0].start, timings[-1].end) if timings else (start, self.clock())
            parts = timings if timings and trace._per_workload else [Timing(None, *whole)]
            for workload, *times in parts:
                label = workload.name if workload else name
                first, last = (moment - trace._origin for moment in times)
                trace.spans.append(Span(label, kind, device, queue, request, first, last))

    def _refresh(self) -> None:
        self.is_on = bool(self._open)
        self.per_workload = any(trace._per_workload for trace in self._open)
