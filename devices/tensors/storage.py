"""The memory behind a tensor handle, and how other libraries' arrays are read into it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import Data, DeviceArray
from flowengine.devices.memory.pool import Lease
from flowengine.ops.types import Array


@dataclass(eq=False)
class Storage:
    """What handles to the same memory have in common."""

    data: Data
    lease: Lease | None = None  # memory that is the caller's has none
    maps: list[str] = field(default_factory=list)  # the modes of the open ones
    queues: set[Any] = field(default_factory=set)  # on which the caller may have work in flight

    @property
    def is_writable(self) -> bool:
        return isinstance(self.data, DeviceArray) or self.data.flags.writeable


def is_pyopencl_array(source: object) -> bool:
    return any(kind.__module__ == "pyopencl.array" for kind in type(source).__mro__)


def host_view(source: Any) -> Array:
    """A view of our own, which the caller cannot reshape."""
    if isinstance(source, np.ndarray | np.generic):
        return np.asarray(source).view()
    if not hasattr(source, "__dlpack__"):
        kinds = "a NumPy array, a DLPack tensor or a pyopencl array"
        raise HandleError(f"can import only {kinds}, got {type(source).__name__}")
    try:
        return np.from_dlpack(source)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise HandleError(f"cannot import this {type(source).__name__}: {error}") from None


def copied_to_host(array: Any) -> Array:
    if not array.flags.forc or array.queue is None:
        raise HandleError("a pyopencl array must be contiguous, and have a queue, to be copied")
    return np.asarray(array.get())
