"""A simulated segment: it lets its workloads' time pass, and then gives their results.

A sleep costs an event loop far more than a skipped workload does. So a job sleeps through as many
workloads as it can at once. If it is outranked meanwhile, it wakes and ends the current one.
"""

import bisect
import itertools
import operator
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from flowengine.devices.device import Job
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import Buffers, Locations
from flowengine.devices.reference import Evaluation, Interpreter, Places
from flowengine.devices.simulated import Duration, SimulatedDevice, as_durations
from flowengine.devices.simulator.steering import Role
from flowengine.devices.simulator.workloads import SizedWorkload
from flowengine.devices.simulator.zeros import Action, actions_for
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.wait import Wait
from flowengine.ops.host import HostFunction
from flowengine.ops.sizes import Sizes

MOST_ROUNDS = 10_000  # of a loop that zeros might keep going for ever
_COUNTED_REQUESTS = 1024  # the newest ones in such a loop
_ROUNDING = 1e-12  # seconds by which a sum of durations may differ from the clock


class Part(NamedTuple):
    """What a simulated device knows about one workload of a model."""

    model_name: str
    role: Role
    seconds: Duration | None  # unless the user's function gives it


class SimulatedProgram(Interpreter):
    """A segment on a simulated device."""

    def __init__(
        self, spec: SimulatedDevice, routines: Sequence[Evaluation], parts: Sequence[Part]
    ) -> None:
        super().__init__(routines)
        self._spec, self._parts = spec, parts
        self._rounds: dict[int, int] = {}  # by request, if it is in a loop that may not end
        # How many workloads are done at each point where a job has to be awake.
        self._stops = [
            count
            for count, (routine, part) in enumerate(zip(routines, parts, strict=True), 1)
            if count == len(routines) or _is_seen_to_end(spec, routine, part.role)
        ]

    def bind(self, sizes: Sizes, locations: Locations) -> Job:
        actions = self._actions(sizes, self.places(locations))
        job = _Job(self._spec, self._routines, self._parts, sizes, actions, self._stops)
        is_counted = any(part.role.may_not_end for part in self._parts)
        return partial(self._run_round, job) if is_counted else job.run

    def _run_round(
        self, job: "_Job", buffers: Buffers, context: JobContext
    ) -> Generator[Wait, None, None]:
        """Such a loop ends at once if this device gives its condition. Another device may not."""
        request, rounds = context.rank.number, self._rounds
        rounds[request] = rounds.pop(request, 0) + (context.state is None)
        if len(rounds) > _COUNTED_REQUESTS:
            del rounds[next(iter(rounds))]
        if rounds[request] > MOST_ROUNDS:
            raise DeviceError(
                f"{self._spec.name}: a loop has run {self._routines[0].workload.name!r} "
                f"{MOST_ROUNDS} times in one request. Its end depends on results that are zeros: "
                "run its whole body on this device, or use results='computed'"
            )
        return job.run(buffers, context)

    def _actions(self, sizes: Sizes, places: Places) -> list[Action]:
        if self._spec.results == "zeros":
            return actions_for(self._routines, [part.role for part in self._parts], sizes, places)
        return list(enumerate(partial(routine.run, sizes, places) for routine in self._routines))


def _is_seen_to_end(spec: SimulatedDevice, routine: Evaluation, role: Role) -> bool:
    """Whether the moment at which the workload ends could matter to the user's code."""
    calls_python = role.action == "compute" and isinstance(routine.workload.op, HostFunction)
    return spec.results == "computed" or spec.fail is not None or calls_python


@dataclass(slots=True)
class _Progress:
    """How far one request is through a segment."""

    durations: Sequence[float]  # of all the workloads
    workloads: int = 0  # that are done
    actions: int = 0


class _Job:
    """A simulated segment at given sizes."""

    def __init__(
        self,
        spec: SimulatedDevice,
        routines: Sequence[Evaluation],
        parts: Sequence[Part],
        sizes: Sizes,
        actions: Sequence[Action],
        stops: Sequence[int],
    ) -> None:
        self._spec, self._parts, self._sizes = spec, parts, sizes
        self._actions, self._stops = actions, stops
        self._workloads = [routine.workload for routine in routines]
        self._sized = [
            SizedWorkload(workload, sizes, part.model_name)
            for workload, part in zip(self._workloads, parts, strict=True)
        ]
        self._fixed: list[float] | None = None  # the durations, if they are alike in every run

    def run(self, buffers: Buffers, context: JobContext) -> Generator[Wait, None, None]:
        progress = context.state = context.state or _Progress(self._durations(context.rank.number))
        while True:
            first, start = progress.workloads, context.clock()
            stop = self._stops[bisect.bisect_right(self._stops, first)]
            ends = list(itertools.accumulate(progress.durations[first:stop]))
            try:
                progress.workloads += yield from _sleep(ends, context)
                self._conclude(progress, buffers)
            finally:
                if context.timings is not None:
                    done = progress.workloads - first
                    context.timings += self._timings(first, done, start, ends, context)
            context.is_finished = progress.workloads == len(self._workloads)
            if context.is_finished or context.outranked[0]:
                return

    def _durations(self, request: int) -> Sequence[float]:
        spec, durations = self._spec, self._fixed
        if durations is None and callable(spec.seconds):
            durations = as_durations(list(map(spec.seconds, self._sized)))
        elif durations is None:
            durations = self._fixed = [p.seconds(self._sizes) for p in self._parts if p.seconds]
        if spec.seed is None:
            return durations
        # The factors are the same in whatever order the requests run.
        seeds = (f"{spec.seed} {spec.name} {request} {each.name}" for each in self._sized)
        factors = (10 ** random.Random(seed).uniform(-1, 1) for seed in seeds)
        return list(map(operator.mul, durations, factors))

    def _conclude(self, progress: _Progress, buffers: Buffers) -> None:
        """Gives the results of the workloads whose time has passed."""
        spec, last, actions = self._spec, self._sized[progress.workloads - 1], self._actions
        if spec.fail and spec.fail(last):
            raise DeviceError(f"{spec.name}: simulated failure in {last.name!r}")
        while progress.actions < len(actions) and actions[progress.actions][0] < progress.workloads:
            actions[progress.actions][1](buffers)
            progress.actions += 1

    def _timings(
        self, first: int, done: int, start: float, ends: Sequence[float], context: JobContext
    ) -> list[Timing]:
        """From workload `first` until now. If none is `done`, one was cancelled part of the way."""
        now = context.clock()
        if not context.per_workload:
            return [Timing(None, start, now)]
        count = done or _begun(ends, now - start)
        edges = [start, *(min(start + end, now) for end in ends[: count - 1]), now]
        return list(map(Timing, self._workloads[first:], edges, edges[1:]))


def _sleep(ends: Sequence[float], context: JobContext) -> Generator[Wait, None, int]:
    """Until the last of the `ends`, or the next if it is outranked. Returns how many have come."""
    start, count = context.clock(), 1
    if len(ends) > 1:
        wait = Wait(context.cancellation, ends[-1])
        try:
            context.on_outranked = wait.wake
            if not context.outranked[0]:
                yield wait
                if not wait.is_woken:
                    return len(ends)
        finally:
            context.on_outranked = None
        elapsed = context.clock() - start
        count = _begun(ends, elapsed)
        yield Wait(context.cancellation, max(ends[count - 1] - elapsed, 0))
    else:
        yield Wait(context.cancellation, ends[0])
    return count


def _begun(ends: Sequence[float], elapsed: float) -> int:
    """How many workloads have begun. The first always has."""
    return min(bisect.bisect_left(ends, elapsed - _ROUNDING) + 1, len(ends))
