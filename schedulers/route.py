"""One way through a model: a schedule, its plans, and how long they are expected to take."""

import statistics
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from flowengine.devices.device import Device
from flowengine.schedulers.plan import Planner
from flowengine.schedulers.schedule import Schedule
from flowengine.schedulers.timetable import Problem, Timetable

_MEMORY_SECONDS = 10.0  # after which a device that was slow is given another chance
_NOISE = 1.5  # a smaller error is not corrected: it would only make requests switch to and fro


@dataclass(frozen=True)
class Forecast:
    """In seconds, for one request on an idle engine."""

    latency: float
    busy: dict[Device, float]


class Route:
    def __init__(self, schedule: Schedule, only_when_idle: bool = False) -> None:
        self.schedule, self.only_when_idle = schedule, only_when_idle
        self.planner = Planner(schedule)
        # Recent requests: when each ended, and its time over the forecast's.
        self._errors: dict[Device, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=5)
        )

    def forecast(self, problem: Problem) -> Forecast:
        choices = self.schedule.placement.choices
        assigned = {w: choice.device for w, choice in choices.items() if not w.is_view}
        busy: dict[Device, float] = defaultdict(float)
        for workload, device in assigned.items():
            busy[device] += problem.seconds[workload][device]
        for segment in self.schedule.segments:
            busy[segment.device] += problem.costs.launch(segment.device)
        return Forecast(Timetable.of(problem, assigned, assigned).makespan, dict(busy))

    def corrected(self, forecast: Forecast, now: float) -> Forecast:
        busy = {device: s * self._error(device, now) for device, s in forecast.busy.items()}
        slowdown = max((busy[d] / s for d, s in forecast.busy.items() if s), default=1)
        return Forecast(forecast.latency * slowdown, busy)

    def learn(self, forecast: Forecast, busy: Mapping[Device, float], now: float) -> None:
        for device, seconds in forecast.busy.items():
            if seconds and device in busy:
                self._errors[device].append((now, busy[device] / seconds))

    def _error(self, device: Device, now: float) -> float:
        recent = [error for when, error in self._errors[device] if now - when < _MEMORY_SECONDS]
        error = statistics.median_low([1.0, *recent])
        return 1.0 if 1 / _NOISE < error < _NOISE else error
