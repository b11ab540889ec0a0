"""Which of an engine's devices have stopped working.

One failure proves little, since a single kernel or request may be its cause. So after each failure
the device tests itself, and it is *lost* only if that fails too. A lost device never comes back.
"""

import threading
import warnings
from collections.abc import Iterable

from flowengine.devices.device import Device
from flowengine.devices.errors import DeviceError, DeviceLostError, OutOfMemoryError

_ATTEMPTS = 3  # at the self-test, so that a passing fault does not cost a device


class Health:
    """The lost devices of one engine. Any thread may use it."""

    def __init__(self, devices: Iterable[Device]) -> None:
        self.lost: dict[Device, str] = {}  # with the error that gave each away
        self.suspects: set[Device] = set()  # those that are lost, or are being tested
        self._locks = {device: threading.Lock() for device in devices}

    def examine(self, device: Device, error: DeviceError) -> None:
        """Finds out whether the error means that the device is lost, and if so warns, once."""
        if isinstance(error, OutOfMemoryError):
            return
        with self._locks[device]:
            if device in self.lost:
                return
            try:
                self.suspects.add(device)
                if any(_works(device) for _ in range(_ATTEMPTS)):
                    return
                self.lost = self.lost | {device: str(error)}  # others may be iterating over it
            finally:
                if device not in self.lost:
                    self.suspects.discard(device)
        warnings.warn(str(self.error(device)), stacklevel=1)

    def is_lost(self, device: Device) -> bool:
        """If the device is being tested, this waits for the result."""
        with self._locks[device]:
            return device in self.lost

    def error(self, device: Device, consequence: str = "gets no more work") -> DeviceLostError:
        return DeviceLostError(
            f"{device.name} has stopped working, and {consequence}. "
            f"Its error was: {self.lost[device]}"
        )


def _works(device: Device) -> bool:
    try:
        device.self_test()
    except DeviceError as error:
        return isinstance(error, OutOfMemoryError)
    return True
