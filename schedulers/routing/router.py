"""Chooses, for each request, the route on which it will end first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from flowengine.devices.device import Device
from flowengine.devices.memory.buffers import Data, DeviceArray
from flowengine.devices.memory.reservation import BufferSpec, Reservation
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import Rank
from flowengine.ops.graph import Body
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.caching import remember
from flowengine.schedulers.planning.plan import StagePlan, rounded_up
from flowengine.schedulers.routing.auto_placer import AutoPlacer
from flowengine.schedulers.routing.engine_context import EngineContext
from flowengine.schedulers.routing.route import Forecast, Route, open_routes

if TYPE_CHECKING:
    from flowengine.schedulers.inspection.plan import Plan

_MARGIN = 1.05  # a later route must be this much faster, so that noise does not decide
_CACHED_FORECASTS = 1024


Booking: TypeAlias = tuple[Route, Forecast | None]


class Router:
    """A loaded graph's routes, with a forecast of how long each takes at the sizes in use."""

    def __init__(
        self, placer: AutoPlacer, engine: EngineContext, bodies: Mapping[Body, Router]
    ) -> None:
        self.bodies = bodies  # of the graph's own If and Loop nodes
        self.placer, self.compiled, self.engine = placer, placer.compiled, engine
        self._margin = 1 if engine.is_threadless else _MARGIN
        self._forecasts: dict[Hashable, dict[Route, Forecast]] = {}

    def is_ready_for(self, sizes: Sizes) -> bool:
        """Whether `choose` can do without `prepare`."""
        return self.engine.backlog is None or (
            self.placer.has_started(sizes)
            and self._key(self.placer.routes, sizes) in self._forecasts
        )

    def prepare(
        self, sizes: Sizes, rank: Rank, cancellation: Cancellation, outer: Reservation | None = None
    ) -> None:
        """Blocks until there is a route, and forecasts for sizes like these."""
        self.placer.start(sizes, rank, cancellation, outer)
        if self.engine.backlog:
            self._forecasts_at(sizes)

    def can_run(self) -> bool:
        """Whether the graph, and each of its bodies, still has working devices to run on."""
        return self.placer.can_run() and all(body.can_run() for body in self.bodies.values())

    def choose(
        self,
        sizes: Sizes,
        request: Hashable | None,
        priority: float,
        tensors: Iterable[Mapping[str, Data]] = (),
        avoided: Collection[Route] = (),
    ) -> Booking:
        """Books the route in the backlog. Without a request, it answers for an idle engine.

        It prefers a route that has room. If none has, the request's claim reports the shortage.
        """
        backlog, has_losses = self.engine.backlog, self.engine.health.lost
        if backlog is None and not has_losses:
            return self.placer.routes[0], None
        data = [each for named in tensors for each in named.values()]
        if has_losses:
            self._require_intact(data)
        if backlog is None:
            return self._open_among(self.placer.routes, avoided)[0], None
        forecasts = self._forecasts_at(sizes)
        if has_losses or avoided:
            forecasts = {r: forecasts[r] for r in self._open_among(forecasts, avoided)}
        with backlog.lock:
            now, ends = backlog.clock(), {}
            corrected = {route: route.corrected(each, now) for route, each in forecasts.items()}
            for number, (route, forecast) in enumerate(corrected.items()):
                devices = () if request is None else forecast.busy
                wait = max((backlog.ahead(device, priority) for device in devices), default=0)
                if not (wait and route.only_when_idle):
                    latency = forecast.latency * (self._margin if number else 1)
                    ends[route] = route.is_reserve, wait + latency + self._detour(route, data)
            route, *others = ranked = sorted(ends, key=ends.__getitem__)
            if others:
                route = next((each for each in ranked if self._has_room(each, sizes)), route)
            if request is not None:
                backlog.book(request, priority, corrected[route].load)
        return route, forecasts[route]

    def learn(self, route: Route, forecast: Forecast, busy: Mapping[Device, float]) -> None:
        """`busy` is how long each device took over a request that succeeded."""
        assert self.engine.backlog
        with self.engine.backlog.lock:
            route.learn(forecast, busy, self.engine.backlog.clock())

    def describer(self, plan: StagePlan) -> Callable[[], Plan]:
        """It gives the plan as users see it, even once the model is closed."""
        return partial(_described, plan, self)

    def _require_intact(self, data: Iterable[Data]) -> None:
        owners = {array.owner for array in data if isinstance(array, DeviceArray)}
        for device in self.engine.health.lost:
            if device.memory in owners:
                raise self.engine.health.error(device, "a handle or a state was in its memory")

    def _open_among(self, routes: Iterable[Route], avoided: Collection[Route]) -> list[Route]:
        health = self.engine.health
        if found := open_routes(routes, health.lost, avoided):
            return found
        device = max(health.lost, key=lambda each: len(self.placer.candidates.on(each)))
        raise health.error(device, "the model is ready to run on no other device")

    def _has_room(self, route: Route, sizes: Sizes) -> bool:
        """Whether the first stage's buffers would fit once the running requests have ended."""
        if not (route.is_bounded or self.compiled.budget.limit):
            return True
        plan = route.planner.plan(sizes)
        ports = [
            BufferSpec(port.key, port.device.memory, nbytes)
            for port, nbytes in plan.ports
            if port.input_name is None or port.device.memory.isolation
        ]
        return plan.fits_allocations and self.compiled.budget.could_fit([*plan.arenas, *ports])

    def _detour(self, route: Route, data: Iterable[Data]) -> float:
        """Forecasts assume host memory. A tensor on a device saves a copy there, or adds one."""
        seconds, arrays = 0.0, [array for array in data if isinstance(array, DeviceArray)]
        for array, device in itertools.product(arrays, self.placer.candidates.rivals):
            if array.owner is device.memory:
                copy = self.placer.costs.copy(device, array.nbytes, {})
                seconds += -copy if device in route.schedule.devices else copy
        return seconds

    def _forecasts_at(self, sizes: Sizes) -> dict[Route, Forecast]:
        routes = self.placer.routes
        forecasts = self._forecasts.get(key := self._key(routes, sizes))
        if forecasts is None:
            table = self.placer.cost_table(sizes)
            forecasts = {route: route.forecast(table) for route in routes}
            remember(self._forecasts, key, forecasts, _CACHED_FORECASTS)
        return forecasts

    def _key(self, routes: tuple[Route, ...], sizes: Sizes) -> Hashable:
        """Nearby sizes share the forecasts of the first of them. Simulated times are exact."""
        return routes, *(sizes if self.engine.is_threadless else rounded_up(sizes)).values()


def _described(plan: StagePlan, router: Router) -> Plan:
    from flowengine.schedulers.inspection.plan import Plan  # which a run does not need
    from flowengine.schedulers.inspection.stage_plans import GraphPlanners

    def planners(each: Router) -> GraphPlanners:
        bodies = {body: planners(inner) for body, inner in each.bodies.items()}
        own = [route.planner for route in each.placer.routes]
        return GraphPlanners(own, each.placer.cost_table, bodies, each.compiled.in_int16)

    return Plan(plan, router.compiled, planners(router))
