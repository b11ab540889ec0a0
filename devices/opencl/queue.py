"""The in-order compute queue. It is fed a batch at a time, so that a job can stop between them."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import pyopencl as cl

from flowengine.devices.memory.buffers import Buffer, Buffers
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Workload

_BATCH_KERNELS = 32
_DRIFT = 1e-4  # the most that two clocks differ in rate


class Dispatch(NamedTuple):
    workload: Workload
    kernel: cl.Kernel
    buffers: list[Buffer | int]
    words: bytes
    work_items: int
    group: int
    work: int


def in_batches(dispatches: Sequence[Dispatch], work: float) -> list[list[Dispatch]]:
    """Each batch ends with the kernel that brings it to that much work."""
    batches: list[list[Dispatch]] = []
    total = work
    for dispatch in dispatches:
        if total >= work or len(batches[-1]) == _BATCH_KERNELS:
            batches.append([])
            total = 0
        batches[-1].append(dispatch)
        total += dispatch.work
    return batches


class ComputeQueue:
    """Only the holder of `gate` may queue kernels, whose arguments are set in the kernel itself."""

    def __init__(self, context: cl.Context, memory: OpenClMemory) -> None:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.native = cl.CommandQueue(context, properties=profiling)
        self.semaphore = PrioritySemaphore("compute", 1, preemptive=True)
        self._memory = memory
        self._tie = 0.0, -math.inf
        self._last: cl.Event | None = None  # the end of the newest batch, whoever queued it

    def run(
        self, batches: Sequence[Sequence[Dispatch]], buffers: Buffers, context: JobContext
    ) -> None:
        """While one batch runs the next is queued, and no more. That may be the next job's."""
        events: list[cl.Event] = []
        first = position = context.position
        began = context.clock()
        with driver_errors(self._memory.name):
            try:
                while position < len(batches) and (
                    position == first or not context.outranked.value
                ):
                    context.cancellation.check()
                    running = self._last
                    for dispatch in batches[position]:
                        events.append(self._enqueue(dispatch, buffers))
                    self._last, position = events[-1], position + 1
                    self.native.flush()
                    if running is not None:
                        with suppress(cl.Error):  # the job that it belongs to reports it
                            running.wait()
                self.semaphore.leave(context)
                if events:
                    events[-1].wait()
                    cl.wait_for_events(events)  # an earlier command may have failed alone
            except BaseException:
                self.native.finish()
                raise
            if events and context.timings is not None:
                dispatches = list(itertools.chain(*batches[first:position]))
                offset = self._clock_offset(began, events[0])
                context.timings += _timings(dispatches, events, offset, context.per_workload)
        context.stop_at(position, len(batches))
        context.cancellation.check()

    def _clock_offset(self, before: float, event: cl.Event) -> float:
        """The host's clock less the device's. The event was queued at some time after `before`.

        So each job gives a lower bound. The best is kept, allowing for drift, since a fresh guess
        each time would make neighbouring jobs seem to overlap.
        """
        when, offset = self._tie
        offset = max(offset - _DRIFT * abs(before - when), before - 1e-9 * event.profile.queued)
        self._tie = before, offset
        return offset

    def _enqueue(self, dispatch: Dispatch, buffers: Buffers) -> cl.Event:
        kernel = dispatch.kernel
        for position, operand in enumerate(dispatch.buffers):
            buffer = operand if isinstance(operand, Buffer) else buffers[operand]
            kernel.set_arg(position, self._memory.native(buffer))
        # For bytes, `set_arg` comes here after trying other types, which takes 50 times as long.
        kernel._set_arg_buf(len(dispatch.buffers), dispatch.words)  # type: ignore[attr-defined]
        sizes = (dispatch.work_items,), (dispatch.group,)
        return cl.enqueue_nd_range_kernel(self.native, kernel, *sizes)


def _timings(
    dispatches: Sequence[Dispatch], events: Sequence[cl.Event], offset: float, per_workload: bool
) -> list[Timing]:
    def timing(workload: Workload | None, own: Sequence[cl.Event]) -> Timing:
        ticks = own[0].profile.start, own[-1].profile.end
        return Timing(workload, *(offset + 1e-9 * tick for tick in ticks))

    if not per_workload:
        return [timing(None, events)]
    groups = itertools.groupby(zip(dispatches, events, strict=True), lambda pair: pair[0].workload)
    return [timing(workload, [event for _, event in pairs]) for workload, pairs in groups]
