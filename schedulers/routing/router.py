"""Chooses, for each request, the route on which it will end first."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from flowengine.devices.device import Device
from flowengine.devices.memory.budget import BufferSpec
from flowengine.devices.memory.buffers import Data, DeviceArray
from flowengine.ops.control import Body
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.execution.shortcut import Shortcut
from flowengine.schedulers.placement.timetable import CostTable
from flowengine.schedulers.routing.auto_placer import AutoPlacer, EngineContext
from flowengine.schedulers.routing.route import Forecast, Route

_MARGIN = 1.05  # a later route must be this much faster, so that noise does not decide
_CACHED_FORECASTS = 1024


class Booking(NamedTuple):
    route: Route
    forecast: Forecast | None


class Router:
    def __init__(
        self, placer: AutoPlacer, engine_context: EngineContext, bodies: Mapping[Body, Router]
    ) -> None:
        self.bodies = bodies  # of the graph's own If and Loop nodes
        self.placer, self.compiled = placer, placer.compiled
        self.has_simulation = engine_context.has_simulation
        self.is_threadless = engine_context.is_threadless
        self._backlog = engine_context.backlog
        # With several devices a request must be booked, and its route may change.
        self.may_take_shortcuts = engine_context.backlog is None and not self.has_simulation
        self.shortcuts: dict[Hashable, Shortcut | None] = {}  # by the layout of the inputs
        self._margin = 1 if engine_context.is_threadless else _MARGIN
        self._forecasts: dict[Hashable, dict[Route, Forecast]] = {}

    def is_ready_for(self, sizes: Sizes) -> bool:
        """Whether `choose` would be quick."""
        routes = self.placer.routes
        return bool(routes) and (not self._backlog or (routes, *sizes.items()) in self._forecasts)

    def choose(
        self, sizes: Sizes, request: Hashable | None, priority: float, data: Iterable[Data] = ()
    ) -> Booking:
        """Books the route for the request. Without one, it answers for an idle engine."""
        backlog = self._backlog
        if backlog is None:
            return Booking(self.placer.routes[0], None)
        forecasts = self._forecasts_at(sizes)
        if self.compiled.budget.limit and len(forecasts) > 1:
            roomy = {route: f for route, f in forecasts.items() if self._has_room(route, sizes)}
            forecasts = roomy if any(not route.only_when_idle for route in roomy) else forecasts
        with backlog.lock:
            now, ends = backlog.clock(), {}
            corrected = {route: route.corrected(each, now) for route, each in forecasts.items()}
            for number, (route, forecast) in enumerate(corrected.items()):
                devices = () if request is None else forecast.busy
                wait = max((backlog.ahead(device, priority) for device in devices), default=0)
                if not (wait and route.only_when_idle):
                    latency = forecast.latency * (self._margin if number else 1)
                    ends[route] = wait + latency + self._detour(route, data)
            route = min(ends, key=ends.__getitem__)
            if request is not None:
                backlog.book(request, priority, corrected[route].load)
        return Booking(route, forecasts[route])

    def settle(
        self, request: Hashable, booking: Booking | None, busy: Mapping[Device, float]
    ) -> None:
        """`busy` is how long each device took over a request that succeeded."""
        if (backlog := self._backlog) and booking and booking.forecast:
            with backlog.lock:
                backlog.settle(request)
                booking.route.learn(booking.forecast, busy, backlog.clock())

    def _has_room(self, route: Route, sizes: Sizes) -> bool:
        plan = route.planner.plan(sizes)
        ports = [
            BufferSpec(port.key, port.device.memory, nbytes)
            for port, nbytes in plan.ports
            if port.input_name is None or port.device.memory.isolation
        ]
        return self.compiled.budget.could_fit([*plan.arenas, *ports])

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
        forecasts = self._forecasts.get((routes, *sizes.items()))
        if forecasts is None:
            table = CostTable(self.placer.candidates, self.placer.costs, sizes)
            forecasts = {route: route.forecast(table) for route in routes}
            if len(self._forecasts) >= _CACHED_FORECASTS:
                self._forecasts.clear()
            self._forecasts[routes, *sizes.items()] = forecasts
        return forecasts
