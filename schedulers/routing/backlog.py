"""How much work each device has been promised, over all the engine's models."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from flowengine.devices.device import Device


class Backlog:
    """The seconds of work that unfinished requests have booked on each device."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.lock = threading.RLock()  # held while a request compares routes, and books one
        self._promised: dict[Device, dict[Hashable, tuple[float, float]]] = defaultdict(dict)
        self._since: dict[
            Device, float
        ] = {}  # when the device last became busy, or ended a request

    def ahead(self, device: Device, priority: float) -> float:
        """The seconds for which a new request would wait. It overtakes lower priorities."""
        seconds = [each for other, each in self._promised[device].values() if other >= priority]
        if not seconds:
            return 0.0
        # A request that has overrun is not thereby about to end.
        elapsed = self.clock() - self._since[device]
        return sum(seconds) - seconds[0] + abs(seconds[0] - elapsed)

    def book(self, request: Hashable, priority: float, seconds: Mapping[Device, float]) -> None:
        with self.lock:
            for device, each in seconds.items():
                if not self._promised[device]:
                    self._since[device] = self.clock()
                self._promised[device][request] = priority, each

    def settle(self, request: Hashable) -> None:
        with self.lock:
            for device, promised in self._promised.items():
                if promised.pop(request, None):
                    self._since[device] = self.clock()
