"""A loaded model's routes: makes them, and chooses one for each request.

Costs can be measured only once the input shapes are known: at load if they are fixed, and otherwise
at the first request. Under `auto` that happens in the background, and the model meanwhile runs on
the device that compiles quickest.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

from flowengine.devices.buffers import Data, DeviceArray
from flowengine.devices.cache import CodeCache
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device
from flowengine.devices.errors import DeviceError
from flowengine.devices.gate import Gate
from flowengine.devices.turn import Rank, Turn
from flowengine.ops.errors import InputError
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.backlog import Backlog
from flowengine.schedulers.costs import Costs, guessing, work_at
from flowengine.schedulers.library import Library
from flowengine.schedulers.placement import Options, Placement
from flowengine.schedulers.policies import placements_for
from flowengine.schedulers.probe import measure
from flowengine.schedulers.route import Forecast, Route
from flowengine.schedulers.schedule import Schedule
from flowengine.schedulers.timetable import Problem

_WORTH_A_SECOND_DEVICE = 20_000_000  # work that takes a core as long as an OpenCL launch takes
_MARGIN = 1.05  # a later route must be this much faster, so that noise does not decide
_LOWEST: Rank = (math.inf, -1)

InBackground: TypeAlias = Callable[[Callable[[Cancellation], object]], None]


@dataclass(frozen=True)
class Surroundings:
    """What an engine lends to each of its routers."""

    backlog: Backlog | None  # an engine of one device has no use for it
    cache: CodeCache
    has_simulation: bool
    is_threadless: bool  # all its devices are simulated


class Booking(NamedTuple):
    route: Route
    forecast: Forecast | None


class Router:
    def __init__(
        self,
        policy: str,
        options: Options,
        library: Library,
        surroundings: Surroundings,
        in_background: InBackground,
        cancellation: Cancellation,
    ) -> None:
        self.library, self.costs = library, Costs()
        self._in_background = in_background
        self._policy, self._options, self._around = policy, options, surroundings
        self.has_simulation = surroundings.has_simulation
        self.is_threadless = surroundings.is_threadless
        self._gate = Gate("preparation", 1)
        self._routes: tuple[Route, ...] = ()
        self._is_started = self._is_settled = policy == "ordered" or len(options.rivals) < 2
        self._can_wait = policy != "auto" or surroundings.is_threadless
        self._forecasts: dict[Hashable, dict[Route, Forecast]] = {}
        self._is_small = lru_cache(maxsize=256)(partial(_is_small, options))

        library.store_host_constants(cancellation)
        inputs = options.graph.inputs.values()
        is_static = all(value.type.is_static for value in inputs)
        if self._is_settled:
            self._routes = (self._route(options.preferring(None, policy, _FIRST), cancellation),)
        elif self._can_wait:
            for device in options.rivals:
                library.compile(device, options.on(device), cancellation)
            self._compile(options.preferring(None, policy, _FIRST), cancellation)
        else:
            quickest = min(options.rivals, key=lambda device: device.is_slow_to_compile)
            is_small = is_static and self._is_small(())
            reason = _SMALL if is_small else _MEANWHILE
            self._routes = (
                self._route(options.preferring(quickest, policy, reason), cancellation),
            )
            self._is_started = self._is_settled = is_small
        if self._is_settled or self._can_wait:
            library.seal()
        if is_static:
            self.start({}, (0, -1), cancellation)

    def is_ready_for(self, sizes: Sizes) -> bool:
        """Whether `choose` would be quick."""
        return bool(self._routes) and (not self._around.backlog or _key(sizes) in self._forecasts)

    def start(self, sizes: Sizes, rank: Rank, cancellation: Cancellation) -> None:
        """Sees to it that the model has a route, and that its better ones are on their way."""
        if self._can_wait:
            self.prepare(sizes, cancellation, rank)
        elif not self._is_started and not self._is_small(_key(sizes)):
            self._is_started = True
            self._in_background(partial(self._prepare_quietly, sizes))

    def prepare(self, sizes: Sizes, cancellation: Cancellation, rank: Rank = _LOWEST) -> None:
        """Blocks until the model has its final routes. If it is cancelled, a later call goes on."""
        if self._is_settled or (not self._can_wait and self._is_small(_key(sizes))):
            return
        with self._gate.slot(Turn(rank, cancellation)):
            if not self._is_settled:
                self._prepare(sizes, rank, cancellation)

    def choose(
        self, sizes: Sizes, request: Hashable | None, priority: float, data: Iterable[Data] = ()
    ) -> Booking:
        """Books the route on which the request will end first. Without one, asks as if idle."""
        backlog = self._around.backlog
        if backlog is None:
            return Booking(self._routes[0], None)
        forecasts = self._forecasts_at(sizes)
        with backlog.lock:
            now, ends = backlog.clock(), {}
            corrected = {route: route.corrected(each, now) for route, each in forecasts.items()}
            for number, (route, forecast) in enumerate(corrected.items()):
                wait = max((backlog.ahead(d, priority) for d in forecast.busy), default=0)
                wait = 0 if request is None else wait
                if not (wait and route.only_when_idle):
                    latency = forecast.latency * (
                        _MARGIN if number and not self.is_threadless else 1
                    )
                    ends[route] = wait + latency + self._detour(route, data)
            route = min(ends, key=ends.__getitem__)
            if request is not None:
                backlog.book(request, priority, corrected[route].busy)
        return Booking(route, forecasts[route])

    def settle(
        self, request: Hashable, booking: Booking | None, busy: Mapping[Device, float]
    ) -> None:
        """`busy` is how long each device took over a request that succeeded."""
        if (backlog := self._around.backlog) and booking and booking.forecast:
            with backlog.lock:
                backlog.settle(request)
                booking.route.learn(booking.forecast, busy, backlog.clock())

    def _detour(self, route: Route, data: Iterable[Data]) -> float:
        """Forecasts assume host memory. A tensor on a device saves a copy there, or adds one."""
        seconds, arrays = 0.0, [array for array in data if isinstance(array, DeviceArray)]
        for array, device in itertools.product(arrays, self._options.rivals):
            if array.owner is device.memory:
                copy = self.costs.copy(device, array.nbytes, {})
                seconds += -copy if device in route.schedule.devices else copy
        return seconds

    def _forecasts_at(self, sizes: Sizes) -> dict[Route, Forecast]:
        known, routes = self._forecasts, self._routes
        forecasts = known.get(_key(sizes))
        if forecasts is None or tuple(forecasts) != routes:
            problem = Problem(self._options, self.costs, sizes)
            if len(known) >= 1024:
                known.clear()
            forecasts = known[_key(sizes)] = {route: route.forecast(problem) for route in routes}
        return forecasts

    def _prepare_quietly(self, sizes: Sizes, cancellation: Cancellation) -> None:
        try:
            self.prepare(sizes, cancellation)
        except InputError:  # the request that brought these sizes reports it
            self._is_started = False

    def _prepare(self, sizes: Sizes, rank: Rank, cancellation: Cancellation) -> None:
        options, library = self._options, self.library
        try:
            for device in options.rivals:
                library.compile(device, options.on(device), cancellation)
            real = {d: options.on(d) for d in options.rivals if not d.is_simulated}
            speeds = measure(library, real, sizes, self._around.cache, rank, cancellation)
        except DeviceError as error:
            if self._can_wait:
                raise
            used = ", ".join(device.name for device in self._routes[0].schedule.devices)
            warnings.warn(f"placement 'auto' keeps the model on {used}: {error}", stacklevel=1)
        else:
            self.costs.speeds = speeds
            placements = placements_for(self._policy, Problem(options, self.costs, sizes))
            self._routes = tuple(
                self._route(each, cancellation, only_when_idle=number >= len(options.rivals))
                for number, each in enumerate(placements)
            )
        self._forecasts = {}
        self._is_started = self._is_settled = True
        library.seal()

    def _compile(self, placement: Placement, cancellation: Cancellation) -> None:
        for device in dict.fromkeys(choice.device for choice in placement.choices.values()):
            own = [w for w, choice in placement.choices.items() if choice.device is device]
            self.library.compile(device, own, cancellation)

    def _route(
        self, placement: Placement, cancellation: Cancellation, only_when_idle: bool = False
    ) -> Route:
        self._compile(placement, cancellation)
        return Route(Schedule(self.library, placement), only_when_idle)


_FIRST = "the first device that supports it"
_SMALL = "the model is too small to gain from another device"
_MEANWHILE = "the quickest device to start; others are measured once a request is large enough"


def _key(sizes: Sizes) -> tuple[tuple[str, int], ...]:
    return tuple(sizes.items())


def _is_small(options: Options, sizes: Iterable[tuple[str, int]]) -> bool:
    known = guessing(dict(sizes))
    is_real = not any(device.is_simulated for device in options.rivals)
    return is_real and sum(work_at(w, known) for w in options.computing) < _WORTH_A_SECOND_DEVICE
