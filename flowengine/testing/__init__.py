"""A kit for testing programs that use flowengine: simulated devices, and assertions."""

import gc
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from flowengine.async_engine import AsyncEngine
from flowengine.devices import simulated
from flowengine.engine import Engine
from flowengine.ops.errors import InputError
from flowengine.schedulers.placement.traced_times import TracedTimes
from flowengine.schedulers.tracing.chrome import TracedWork, read_work
from flowengine.schedulers.tracing.trace import Trace
from flowengine.testing.device_checks import check_device
from flowengine.testing.latency import assert_latency

__all__ = [
    "SimulatedDevice",
    "assert_latency",
    "assert_no_leaks",
    "assert_order",
    "assert_overlap",
    "check_device",
    "finish_order",
]


class SimulatedDevice(simulated.SimulatedDevice):
    __doc__ = simulated.SimulatedDevice.__doc__

    @classmethod
    def from_trace(cls, trace: Trace | str | os.PathLike[str], device: str, **options: Any) -> Self:
        """A device of that name, whose workloads take as long as they did in the trace.

        `trace` may be the path of a saved one. `options` are the constructor's, but for `seconds`.
        """
        if isinstance(trace, Trace):
            starts = {each.number: each.start for each in trace.requests if each.outcome == "done"}
            spans = [span for span in trace.spans if span.kind == "compute"]
            work = TracedWork(spans, starts, trace.dropped)
        elif isinstance(trace, str | os.PathLike):
            work = read_work(trace)
        else:
            raise InputError(f"trace must be a Trace, or the path of a saved one, got {trace!r}")
        return cls(device, seconds=TracedTimes(work, device), **options)


def assert_overlap(trace: Trace, first: str, second: str, *, at_least: float = 0) -> None:
    """The two devices computed at the same time, and for `at_least` seconds."""
    __tracebackhide__ = True
    seconds = trace.overlap(first, second)
    if not seconds or seconds < at_least * (1 - 1e-9):
        used = sorted({span.device for span in trace.spans if span.kind == "compute"})
        wanted = f"at least {at_least:g} s" if at_least else "some overlap"
        raise AssertionError(
            f"{first} and {second} computed together for {seconds:g} s, but {wanted} was "
            f"expected. The devices that computed: {', '.join(used) or 'none'}"
        )


def finish_order(trace: Trace) -> list[int]:
    """The requests' numbers, by when each last computed."""
    ends = sorted(
        (span.end, span.request)
        for span in trace.spans
        if span.kind == "compute" and span.request is not None
    )
    return list(dict.fromkeys(request for _, request in reversed(ends)))[::-1]


def assert_order(trace: Trace, requests: Sequence[int]) -> None:
    """These requests finished computing in this order. An engine numbers them from 0, as called."""
    __tracebackhide__ = True
    order = finish_order(trace)
    places = [order.index(request) for request in requests if request in order]
    if len(places) < len(requests) or any(a >= b for a, b in itertools.pairwise(places)):
        raise AssertionError(f"expected the order {list(requests)}, but the trace has {order}")


@contextmanager
def assert_no_leaks(engine: Engine | AsyncEngine) -> Iterator[None]:
    """The block leaves no request running, and no more memory in use than it found.

    Load and prepare models before it, or close them within it. A handle that is kept is a leak.
    """
    __tracebackhide__ = True
    runtime = engine._runtime

    def in_use() -> dict[str, int]:
        gc.collect()
        return {d.name: runtime.budget.usage(d.memory).in_use for d in runtime.devices}

    before = in_use()
    yield
    problems = [
        f"{n - before[d]} more bytes in use on {d}" for d, n in in_use().items() if n > before[d]
    ]
    if running := runtime.in_flight:
        problems.append(f"{running} requests in flight")
    if problems:
        raise AssertionError(f"the block left {', and '.join(problems)}")
