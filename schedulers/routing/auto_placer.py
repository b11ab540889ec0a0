"""Makes a loaded model's routes.

Costs can be measured only once the input shapes are known: at load if they are fixed, and otherwise
at the first request. Under `auto` that happens in the background, and the model meanwhile runs on
the device that compiles quickest.
"""

import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import TypeAlias

from flowengine.devices.device import Device
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.reservation import Reservation
from flowengine.devices.sync.cancellation import Cancellation, Interrupted
from flowengine.devices.sync.job_context import JobContext, Rank
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.errors import FlowError, InputError
from flowengine.ops.graph import Workload
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.placement.candidates import Candidates, Placement
from flowengine.schedulers.placement.costs import Costs, guessing, work_at
from flowengine.schedulers.placement.timetable import CostTable
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.planning.schedule import Schedule
from flowengine.schedulers.routing.engine_context import EngineContext
from flowengine.schedulers.routing.route import Route, open_routes

_WORTH_A_SECOND_DEVICE = 20_000_000  # work that takes a core as long as an OpenCL launch takes
_LOWEST, ORDINARY = Rank(math.inf), Rank(0)

_FIRST = "the first device that supports it"
_SMALL = "the model is too small to gain from another device"
_MEANWHILE = "the quickest device to start; others are measured once a request is large enough"
_RESERVE = "a device of the usual placement is lost, or has no room for this request"

InBackground: TypeAlias = Callable[[Callable[[Cancellation], object]], None]


class AutoPlacer:
    """Compiles and measures a model on its devices, and publishes the routes that follow."""

    def __init__(
        self,
        policy: str,
        candidates: Candidates,
        compiled: CompiledModel,
        engine_context: EngineContext,
        in_background: InBackground,
    ) -> None:
        """It has no route until it is opened."""
        self.candidates, self.compiled, self.costs = candidates, compiled, Costs()
        self.routes: tuple[Route, ...] = ()
        self._policy, self._cache, self._in_background = policy, engine_context.cache, in_background
        self._health = engine_context.health
        self._semaphore = PrioritySemaphore("preparation", 1)
        self._is_started = self._is_settled = policy == "ordered" or len(candidates.rivals) < 2
        self._callers_wait = policy != "auto" or engine_context.is_threadless
        self._may_go_on_alone = not engine_context.is_threadless
        self._is_small = lru_cache(maxsize=256)(partial(_is_small, candidates))
        self._is_static = all(x.type.is_static for x in candidates.graph.inputs.values())
        self.cost_table = partial(CostTable, candidates, self.costs)

    def compile_first(self, cancellation: Cancellation) -> Schedule | None:
        """Compiles all that needs no measuring. Returns the first schedule, if that gives one."""
        candidates, compiled, policy = self.candidates, self.compiled, self._policy
        compiled.store_host_constants(cancellation)
        if self._is_settled:
            return self._schedule(candidates.preferring(None, policy, _FIRST), cancellation, True)
        if self._callers_wait:
            compiled.compile(self._work_of_rivals, cancellation)
            compiled.compile(
                _by_device(candidates.preferring(None, policy, _FIRST)), cancellation, True
            )
            return None
        is_last = self._is_always_small()
        placement = candidates.preferring(self._quickest, policy, _SMALL if is_last else _MEANWHILE)
        return self._schedule(placement, cancellation, is_last)

    def open(self, first: Schedule | None, cancellation: Cancellation) -> None:
        """Takes what `compile_first` has returned, in this process or in an earlier one."""
        self.routes = (self._route(first),) if first else ()
        if not (self._is_settled or self._callers_wait):
            self._is_started = self._is_settled = self._is_always_small()
        if self._is_static:
            self.start({}, ORDINARY, cancellation)

    def can_run(self, avoided: Collection[Route] = ()) -> bool:
        """Whether there is an open route, or `start` may still make one."""
        if open_routes(self.routes, self._health.lost, avoided):
            return True
        is_placing = not self._is_settled and (not self.routes or self._is_stranded)
        return is_placing and bool(self._working_rivals)

    def has_started(self, sizes: Sizes) -> bool:
        """Whether `start` has nothing to do."""
        if self._is_stranded:
            return self._is_settled
        return self._is_started or (not self._callers_wait and self._is_small(tuple(sizes.items())))

    def start(
        self, sizes: Sizes, rank: Rank, cancellation: Cancellation, outer: Reservation | None = None
    ) -> None:
        """Sees to it that the model has a route, and that its better ones are on their way.

        For a body, `outer` is the reservation of the request that waits for it.
        """
        if self._callers_wait or self._is_stranded:
            try:
                self.finish(sizes, cancellation, rank, outer)
            except (TimeoutError, Interrupted):
                # Or each of a row of requests with short timeouts would begin again, and none end.
                if cancellation.timeout is not None and self._may_go_on_alone:
                    self._may_go_on_alone = False
                    self._in_background(partial(self._finish_unasked, sizes))
                raise
        elif not self.has_started(sizes):
            self._is_started = True
            self._in_background(partial(self._finish_quietly, sizes))

    def finish(
        self,
        sizes: Sizes,
        cancellation: Cancellation,
        rank: Rank = _LOWEST,
        outer: Reservation | None = None,
    ) -> None:
        """Blocks until the model has its final routes. If it is cancelled, a later call goes on."""
        is_needed = self._callers_wait or self._is_stranded
        if self._is_settled or (not is_needed and self._is_small(tuple(sizes.items()))):
            return
        settle = partial(self._settle, sizes, rank, cancellation, outer)
        self._semaphore.call(JobContext(rank, cancellation), settle)

    def measure(self, schedule: Schedule, sizes: Sizes, cancellation: Cancellation) -> None:
        """Times the schedule's devices that placing the model had no need to."""
        from flowengine.schedulers.routing.probe import measure

        workloads = {
            device: own
            for device, own in _by_device(schedule.placement).items()
            if not device.is_simulated and device not in self.costs.speeds
        }
        self.costs.speeds |= measure(
            self.compiled, workloads, sizes, self._cache, ORDINARY, cancellation, self._fail
        )

    def _fail(self, device: Device, error: DeviceError) -> None:
        self._health.examine(device, error)
        raise error

    def _finish_quietly(self, sizes: Sizes, cancellation: Cancellation) -> None:
        try:
            self.finish(sizes, cancellation)
        except InputError:  # the request that brought these sizes reports it
            self._is_started = False

    def _finish_unasked(self, sizes: Sizes, cancellation: Cancellation) -> None:
        with suppress(FlowError):  # the next request tries again, and reports it
            self.finish(sizes, cancellation, ORDINARY)

    def _settle(
        self, sizes: Sizes, rank: Rank, cancellation: Cancellation, outer: Reservation | None
    ) -> None:
        if self._is_settled:  # by whoever this one waited for
            return
        failures = self._prepare_rivals(sizes, rank, cancellation, outer)
        if self._working_rivals:
            earlier, self.routes = self.routes, self._final_routes(sizes, failures, cancellation)
            if failures:
                self._give_up(failures, earlier)
        self._is_started = self._is_settled = True
        self.compiled.seal()

    def _prepare_rivals(
        self, sizes: Sizes, rank: Rank, cancellation: Cancellation, outer: Reservation | None
    ) -> dict[Device, DeviceError]:
        """Compiles and measures on each. Returns the errors of those that have to be left out."""
        from flowengine.schedulers.routing.probe import measure  # one device does not need it

        failures: dict[Device, DeviceError] = {}

        def leave_out(device: Device, error: DeviceError) -> None:
            self._health.examine(device, error)
            if self._callers_wait and device not in self._health.lost:
                raise error
            failures[device] = error

        work = self._work_of_rivals
        for device, own in work.items():
            try:
                self.compiled.compile({device: own}, cancellation)
            except DeviceError as error:
                leave_out(device, error)
        real = {d: own for d, own in work.items() if not d.is_simulated and d not in failures}
        self.costs.speeds |= measure(
            self.compiled, real, sizes, self._cache, rank, cancellation, leave_out, outer
        )
        return failures

    def _final_routes(
        self, sizes: Sizes, failures: Mapping[Device, DeviceError], cancellation: Cancellation
    ) -> tuple[Route, ...]:
        from flowengine.schedulers.placement.policies import placements_for

        policy, quickest, reserves = self._policy, self._quickest, []
        candidates = self.candidates.without({*self._health.lost, *failures} - {quickest})
        if len(candidates.rivals) < 2 or quickest in failures:
            causes = "; ".join(map(str, {**self._health.lost, **failures}.values()))
            reason = f"other devices could not be prepared: {causes}"
            placements = [candidates.preferring(quickest, policy, reason)]
        else:
            placements = placements_for(policy, CostTable(candidates, self.costs, sizes))
            if policy in ("latency", "pipeline"):
                alone = (candidates.preferring(d, policy, _RESERVE) for d in candidates.rivals)
                reserves = [each for each in alone if each.assigned != placements[0].assigned]
        return (
            *(self._route(self._schedule(each, cancellation)) for each in placements),
            *(self._route(self._schedule(each, cancellation), True) for each in reserves),
        )

    def _is_always_small(self) -> bool:
        return self._is_static and self._is_small(())

    @property
    def _is_stranded(self) -> bool:
        """Whether every route so far needs a lost device."""
        return bool(self._health.lost) and not open_routes(self.routes, self._health.lost)

    @property
    def _working_rivals(self) -> list[Device]:
        return [device for device in self.candidates.rivals if device not in self._health.lost]

    @property
    def _work_of_rivals(self) -> dict[Device, list[Workload]]:
        return {device: self.candidates.on(device) for device in self._working_rivals}

    def _give_up(self, failures: Mapping[Device, DeviceError], earlier: Iterable[Route]) -> None:
        """Frees the weights that no route needs, and warns. Requests may be on `earlier` routes."""
        used = {device: None for route in self.routes for device in route.schedule.devices}
        needed = {*used, *(device for route in earlier for device in route.schedule.devices)}
        for device in self.candidates.rivals:
            holds_outputs = device is self.compiled.host and self.compiled.host_constants
            if device not in needed and not holds_outputs:
                self.compiled.abandon(device.memory)
        if errors := [str(e) for device, e in failures.items() if device not in self._health.lost]:
            names, causes = ", ".join(device.name for device in used), "; ".join(errors)
            warnings.warn(f"placement 'auto' keeps the model on {names}: {causes}", stacklevel=1)

    @property
    def _quickest(self) -> Device:
        rivals = self._working_rivals or self.candidates.rivals
        return min(rivals, key=lambda d: (d.is_slow_to_compile, d.name != "cpu"))

    def _schedule(
        self, placement: Placement, cancellation: Cancellation, is_last: bool = False
    ) -> Schedule:
        self.compiled.compile(_by_device(placement), cancellation, is_last)
        return Schedule(self.compiled, placement)

    def _route(self, schedule: Schedule, is_reserve: bool = False) -> Route:
        return Route(schedule, bool(self.compiled.budget.limit), is_reserve)


def _by_device(placement: Placement) -> dict[Device, list[Workload]]:
    workloads: dict[Device, list[Workload]] = {}
    for workload, device in placement.assigned.items():
        workloads.setdefault(device, []).append(workload)
    return workloads


def _is_small(candidates: Candidates, sizes: Iterable[tuple[str, int]]) -> bool:
    known = guessing(dict(sizes))
    is_real = not any(device.is_simulated for device in candidates.rivals)
    return is_real and sum(work_at(w, known) for w in candidates.computing) < _WORTH_A_SECOND_DEVICE
