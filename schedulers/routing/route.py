"""One way through a model: a schedule, its plans, and how long they are expected to take."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from flowengine.devices.device import Device
from flowengine.schedulers.placement.timetable import CostTable, Timetable
from flowengine.schedulers.planning.plan import Planner
from flowengine.schedulers.planning.schedule import Schedule

_MEMORY_SECONDS = 10.0  # after which a device that was slow is given another chance
_NOISE = 1.5  # a smaller error is not corrected: it would only make requests switch to and fro


class Forecast(NamedTuple):
    """In seconds, for one request on an idle engine."""

    latency: float
    busy: dict[Device, float]  # computing
    copying: Mapping[Device, float]  # in the device's busier direction

    @property
    def load(self) -> dict[Device, float]:
        """For how long the request holds the next one back."""
        return {device: max(s, self.copying.get(device, 0)) for device, s in self.busy.items()}


class Route:
    """A schedule that requests may take, with its plans and its recent errors of prediction."""

    def __init__(self, schedule: Schedule, is_tight: bool, is_reserve: bool = False) -> None:
        """A reserve is only for requests that the other routes cannot take."""
        self.is_reserve = is_reserve
        self.is_bounded = any(device.memory.is_bounded for device in schedule.devices)
        self.schedule, placement = schedule, schedule.placement
        # Splitting a request ends it sooner, but takes more from the devices in all.
        self.only_when_idle = placement.policy == "auto" and placement.is_timetabled
        self.planner = Planner(schedule, is_tight)
        # Recent requests: when each ended, and its time over the forecast's.
        self._errors: dict[Device, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=5)
        )

    def forecast(self, table: CostTable) -> Forecast:
        assigned = self.schedule.placement.assigned
        busy: dict[Device, float] = defaultdict(float)
        for workload, device in assigned.items():
            busy[device] += table.seconds[workload][device]
        for segment in self.schedule.segments:
            busy[segment.device] += table.costs.launch(segment.device)
        timetable = Timetable.of(table, assigned, assigned)
        return Forecast(timetable.makespan, dict(busy), {d: timetable.copying(d) for d in busy})

    def corrected(self, forecast: Forecast, now: float) -> Forecast:
        busy = {device: s * self._error(device, now) for device, s in forecast.busy.items()}
        slowdown = max((busy[d] / s for d, s in forecast.busy.items() if s), default=1)
        return Forecast(forecast.latency * slowdown, busy, forecast.copying)

    def learn(self, forecast: Forecast, busy: Mapping[Device, float], now: float) -> None:
        for device, seconds in forecast.busy.items():
            if seconds and device in busy:
                self._errors[device].append((now, busy[device] / seconds))

    def _error(self, device: Device, now: float) -> float:
        recent = [error for when, error in self._errors[device] if now - when < _MEMORY_SECONDS]
        error = sorted([1.0, *recent])[len(recent) // 2]  # the lower median
        return 1.0 if 1 / _NOISE < error < _NOISE else error


def open_routes(
    routes: Iterable[Route], lost: Collection[Device], avoided: Collection[Route] = ()
) -> list[Route]:
    """Those that use no lost device. There are none unless one would serve a busy engine."""
    found = [r for r in routes if r not in avoided and set(lost).isdisjoint(r.schedule.devices)]
    return [] if all(route.only_when_idle for route in found) else found
