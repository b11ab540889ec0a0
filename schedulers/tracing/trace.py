"""Traces: records of which request used which device queue, and when."""

import itertools
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from flowengine.devices.sync.job_context import Timing
from flowengine.schedulers.caching import remember
from flowengine.schedulers.formatting import format_seconds, printable
from flowengine.schedulers.saving import save_text
from flowengine.schedulers.tracing.records import ItemRecord, RequestRecord
from flowengine.schedulers.tracing.spans import Span, computing_together, lanes_of

MAX_SPANS = 200_000  # about 40 MB
_MOST_PLANS = 64  # since each keeps its model's graph, and its mapping of the cache
_NOTEBOOK_SPANS = 3000


class Trace:
    """The spans, requests and stream items of a `with engine.trace()` block.

    It keeps the newest `max_spans` of each. `dropped` counts the older spans that it discarded.
    """

    def __init__(self, clock: Callable[[], float], per_workload: bool, max_spans: int) -> None:
        self.dropped = self._dropped_requests = 0
        self._origin, self._per_workload = clock(), per_workload
        self._clock = clock  # it stops when the trace closes
        self._called: dict[int, RequestRecord] = {}  # the requests that have not ended
        self._spans: deque[Span] = deque(maxlen=max_spans)
        self._requests: deque[RequestRecord] = deque(maxlen=max_spans)
        self._items: deque[ItemRecord] = deque(maxlen=max_spans)
        self._plans: dict[int, Callable[[], Any]] = {}  # by model: the Plan of its latest request
        self._lock = threading.RLock()

    @property
    def spans(self) -> list[Span]:
        with self._lock:
            return list(self._spans)

    @property
    def requests(self) -> list[RequestRecord]:
        """Those that began and ended while a trace was open, in the order of their calls."""
        return sorted(self._requests.copy())

    @property
    def items(self) -> list[ItemRecord]:
        """Those that streams have yielded or dropped, in the order in which they were read."""
        return sorted(self._items.copy())

    def overlap(self, first: str, second: str) -> float:
        """The seconds in which both devices were computing."""
        return computing_together(self.spans, first, second)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the trace in Chrome's trace format, which Perfetto opens."""
        from flowengine.schedulers.tracing.chrome import chrome_events

        events = list(chrome_events(self.spans, self.requests, self.items))
        save_text(path, json.dumps({"traceEvents": events, "otherData": {"dropped": self.dropped}}))

    def __repr__(self) -> str:
        dropped = f", after {self.dropped} older ones that were dropped" if self.dropped else ""
        return f"<Trace of {len(self._spans)} spans{dropped}>"

    def _repr_html_(self) -> str:
        """For notebooks: a static timeline of the newest work, coloured by request."""
        import html

        spans = [span for span in self.spans if span.kind != "wait"][-_NOTEBOOK_SPANS:]
        start = min((span.start for span in spans), default=0)
        seconds = max((span.end - start for span in spans), default=0)
        scale, lanes, parts = 740 / (seconds or 1), lanes_of(spans), []
        for row, lane in enumerate(lanes):
            title = html.escape(printable(f"{lane.device} {lane.title}"))
            parts.append(f'<text y="{22 * row + 14}" fill="currentColor">{title}</text>')
            for span in lane.spans:
                fill = "grey" if span.request is None else f"hsl({span.request * 137} 60% 60%)"
                box = f'x="{160 + scale * (span.start - start):.1f}" y="{22 * row}" height="18"'
                width, name = scale * (span.end - span.start), html.escape(printable(span.name))
                parts.append(
                    f'<rect {box} width="{width:.2f}" fill="{fill}"><title>{name}</title></rect>'
                )
        caption = html.escape(
            f"{repr(self)[1:-1]}. Shown: {len(spans)}, over {format_seconds(seconds)}"
        )
        return f'<p>{caption}</p><svg width="900" height="{22 * len(lanes)}">{"".join(parts)}</svg>'

    def _running(self) -> list[RequestRecord]:
        """The requests that have not ended, each as far as now or the trace's end."""
        end = self._clock() - self._origin
        return [record._replace(end=end) for record in self._called.copy().values()]

    def _add_request(self, record: RequestRecord) -> None:
        if record.outcome == "running":
            self._called[record.number] = record
        else:
            self._called.pop(record.number, None)
            self._dropped_requests += len(self._requests) == self._requests.maxlen
            self._requests.append(record)

    def _add(self, span: Span) -> None:
        with self._lock:
            self.dropped += len(self._spans) == self._spans.maxlen
            self._spans.append(span)


class ModelLabel(NamedTuple):
    """What traces call a loaded model. Its variants and bodies share it."""

    number: int
    name: str


class Owner(NamedTuple):
    """The model, request and task that a span belongs to. The fields are as in `Span`."""

    request: int | None = None
    model: int | None = None
    task: int | None = None
    after: tuple[int, ...] = ()
    sizes: tuple[tuple[str, int], ...] = ()
    company: tuple[int, ...] = ()
    model_name: str | None = None
    tag: str | None = None
    priority: float | None = None
    item: int | None = None
    blocked_by: tuple[int, ...] = ()
    is_body: bool = False


class Tracer:
    """An engine's recorder of spans. It adds each span to every trace that is open."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.model_numbers = itertools.count()
        self.stream_numbers, self.item_numbers = itertools.count(), itertools.count()
        self.is_on = self.per_workload = False
        self._open: list[Trace] = []

    @contextmanager
    def trace(self, per_workload: bool, max_spans: int) -> Iterator[Trace]:
        trace = Trace(self.clock, per_workload, max_spans)
        self._open.append(trace)
        self._refresh()
        try:
            yield trace
        finally:
            self._open.remove(trace)
            self._refresh()
            trace._clock = partial(float, self.clock())

    def record(
        self,
        name: str,
        kind: str,
        device: str,
        queue: str,
        owner: Owner,
        start: float,
        timings: Sequence[Timing] = (),
    ) -> None:
        """Records a span from `start` until now, or from the device's own `timings` if given."""
        for trace in tuple(self._open):
            whole = (timings[0].start, timings[-1].end) if timings else (start, self.clock())
            parts = timings if timings and trace._per_workload else [Timing(None, *whole)]
            for workload, first, last in parts:
                label = workload.name if workload else name
                first, last = first - trace._origin, last - trace._origin
                trace._add(Span(label, kind, device, queue, owner.request, first, last, *owner[1:]))

    def record_request(self, record: RequestRecord) -> None:
        """Its times are by the engine's clock."""
        for trace in tuple(self._open):
            start, end = record.start - trace._origin, record.end - trace._origin
            trace._add_request(record._replace(start=start, end=end))

    def record_item(self, record: ItemRecord) -> None:
        """Its times are by the engine's clock."""
        for trace in tuple(self._open):
            read, end = record.read - trace._origin, record.end - trace._origin
            start = None if record.start is None else record.start - trace._origin
            trace._items.append(record._replace(read=read, start=start, end=end))

    def record_plan(self, model: int, plan: Callable[[], Any]) -> None:
        for trace in tuple(self._open):
            remember(trace._plans, model, plan, _MOST_PLANS)

    def _refresh(self) -> None:
        self.is_on = bool(self._open)
        self.per_workload = any(trace._per_workload for trace in self._open)
