"""Turns whatever a plug-in raises into flowengine's own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from flowengine.devices.errors import DeviceError, OutOfMemoryError


@contextmanager
def plugin_errors(device: str, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_full = isinstance(error, MemoryError | OutOfMemoryError)
        message = f"device {device!r} failed to {action}: {type(error).__name__}: {error}"
        raise (OutOfMemoryError if is_full else DeviceError)(message) from error
