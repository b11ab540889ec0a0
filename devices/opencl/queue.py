"""The in-order compute queue. It is fed a batch at a time, so that a job can stop between them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import pyopencl as cl

from flowengine.devices.kernels.program import Instruction
from flowengine.devices.memory.buffers import Buffer
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.platforms import driver_errors, tick_seconds
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Workload

_BATCH_KERNELS = 32
_DRIFT = 1e-4  # the most that two clocks differ in rate


class Launch(NamedTuple):
    """One kernel to be queued."""

    instruction: Instruction
    buffers: list[Any]  # the driver's
    owned: Sequence[Buffer]  # those of them that are in the device's own memory
    words: bytes
    work_items: int
    group: int
    work: int


class Launches:
    """A job's launches that have not been queued yet. It looks ahead, to know which is the last."""

    def __init__(self, launches: Iterator[Launch]) -> None:
        self._launches = launches
        self._ahead: Launch | None = None

    def peek(self) -> Launch | None:
        self._ahead = self._ahead or next(self._launches, None)
        return self._ahead

    def batch(self, work: float) -> Iterator[Launch]:
        """It ends with the kernel that brings it to that much work."""
        for _ in range(_BATCH_KERNELS):
            if work <= 0 or not (launch := self.peek()):
                return
            self._ahead, work = None, work - launch.work
            yield launch


class ComputeQueue:
    """Only the holder of `semaphore` may queue a kernel, since its arguments are set in place."""

    def __init__(self, context: cl.Context, memory: OpenClMemory) -> None:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self.native = cl.CommandQueue(context, properties=profiling)
        self.semaphore = PrioritySemaphore("compute", 1, preemptive=True)
        self.memory = memory
        self._tick = tick_seconds(context.devices[0])
        self._tie = 0.0, -math.inf
        self._last: cl.Event | None = None  # the end of the newest batch, whoever queued it

    def run(self, launches: Launches, batch_work: float, context: JobContext) -> None:
        """While one batch runs the next is queued, and no more. That may be the next job's."""
        events: list[cl.Event] = []  # of the newest batch
        timed: list[tuple[Instruction, cl.Event]] = []
        began = context.clock()
        with driver_errors(self.memory.name):
            try:
                while launches.peek() and not (events and context.outranked[0]):
                    context.cancellation.check()
                    running, earlier, events = self._last, events, []
                    for launch in launches.batch(batch_work):
                        events.append(self._enqueue(launch))
                        if context.timings is not None:
                            del timed[len(timed) if context.per_workload else 1 :]
                            timed.append((launch.instruction, events[-1]))
                    self._last = events[-1]
                    self.native.flush()
                    if running is not None:
                        with suppress(cl.Error):  # the job that it belongs to reports it
                            running.wait()
                    _wait_for(earlier)
                context.is_finished = not launches.peek()
                self.semaphore.leave(context)
                _wait_for(events)
            except BaseException:
                self.native.finish()
                raise
            if timed and context.timings is not None:
                offset = self._clock_offset(began, timed[0][1])
                context.timings += _timings(timed, offset, self._tick, context)
        context.cancellation.check()

    def _clock_offset(self, before: float, event: cl.Event) -> float:
        """The host's clock less the device's. The event was queued at some time after `before`.

        So each job gives a lower bound. The best is kept, allowing for drift, since a fresh guess
        each time would make neighbouring jobs seem to overlap.
        """
        when, offset = self._tie
        queued = self._tick * event.profile.queued
        offset = max(offset - _DRIFT * abs(before - when), before - queued)
        self._tie = before, offset
        return offset

    def _enqueue(self, launch: Launch) -> cl.Event:
        kernel = launch.instruction.code
        for position, buffer in enumerate(launch.buffers):
            kernel.set_arg(position, buffer)
        # For bytes, `set_arg` comes here after trying other types, which takes 50 times as long.
        kernel._set_arg_buf(len(launch.buffers), launch.words)
        sizes = (launch.work_items,), (launch.group,)
        command = partial(cl.enqueue_nd_range_kernel, self.native, kernel, *sizes)
        if launch.owned:
            return self.memory.order.enqueue(self.native, launch.owned, command)
        return command()


def _wait_for(events: Sequence[cl.Event]) -> None:
    if events:
        events[-1].wait()
        cl.wait_for_events(events)  # an earlier command may have failed alone


def _timings(
    timed: Sequence[tuple[Instruction, cl.Event]], offset: float, tick: float, context: JobContext
) -> Iterator[Timing]:
    def workload_of(pair: tuple[Instruction, cl.Event]) -> Workload | None:
        if not context.per_workload:
            return None
        return pair[0].workload if context.times_bodies else pair[0].outer

    for workload, pairs in itertools.groupby(timed, workload_of):
        events = [event for _, event in pairs]
        ticks = events[0].profile.start, events[-1].profile.end
        yield Timing(workload, *(offset + tick * count for count in ticks))
