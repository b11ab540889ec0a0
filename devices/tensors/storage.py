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
    """The memory behind a tensor. Handles that share memory share one of these."""

    data: Data
    lease: Lease | None = None  # None if the memory is the caller's own
    maps: list[str] = field(default_factory=list)  # the mode of each open `Tensor.map` block
    queues: set[Any] = field(default_factory=set)  # OpenCL queues with the caller's own work on it

    @property
    def is_writable(self) -> bool:
        return isinstance(self.data, DeviceArray) or self.data.flags.writeable


def is_pyopencl_array(source: object) -> bool:
    """Checks the type without importing pyopencl."""
    return any(kind.__module__ == "pyopencl.array" for kind in type(source).__mro__)


def host_view(source: Any) -> Array:
    """A new view of a NumPy or DLPack array, which stays as it is if the caller reshapes theirs."""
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
    """A NumPy copy of a pyopencl array."""
    if not array.flags.forc or array.queue is None:
        raise HandleError("a pyopencl array must be contiguous, and have a queue, to be copied")
    return np.asarray(array.get())
