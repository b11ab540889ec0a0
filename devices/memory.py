"""Buffers, places within them, and the pool from which each running request gets its arena."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowengine.devices.errors import OutOfMemoryError
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array, DType

ALIGNMENT = 64  # a cache line, and the widest vector


@dataclass(frozen=True, eq=False)
class Buffer:
    native: Any  # a flat array of bytes for host memory, or else the driver's object
    nbytes: int
    address: int = 0  # only host memory has one

    @staticmethod
    def on_host(nbytes: int) -> "Buffer":
        try:
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of host memory") from None
        address = block.ctypes.data
        skip = -address % ALIGNMENT
        return Buffer(block[skip : skip + nbytes], nbytes, address + skip)

    @staticmethod
    def of_array(array: Array) -> "Buffer":
        """Shares the array's memory if it is contiguous and aligned, or else copies it."""
        if not (array.flags.c_contiguous and array.flags.aligned):
            buffer = Buffer.on_host(array.nbytes)
            np.copyto(buffer.array(0, array.shape, array.dtype), array)
            return buffer
        return Buffer(array.reshape(-1).view(np.uint8), array.nbytes, array.ctypes.data)

    def array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view of host memory."""
        return np.ndarray(shape, dtype, self.native, offset)


class Location(NamedTuple):
    """Where a tensor starts. It names the buffer by a key, so that one plan serves all requests."""

    buffer: int
    offset: int = 0


Buffers: TypeAlias = Mapping[int, Buffer]


def host_view(
    value: Value, sizes: Sizes, locations: Mapping[Value, Location], buffers: Buffers
) -> Array:
    """The array of a value that is constant, or lies in host memory."""
    storage, shape = value.storage, value.type.shape_at(sizes)
    if storage.data is not None:
        return storage.data.reshape(shape)
    buffer, offset = locations[storage]
    return buffers[buffer].array(offset, shape, value.dtype)


class BufferPool:
    """Reuses buffers. It never holds more of them than have been in use at one time."""

    def __init__(self, allocate: Callable[[int], Buffer]) -> None:
        self._allocate = allocate
        self._idle: list[Buffer] = []
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Buffer:
        with self._lock:
            # Of equal buffers the last one returned is the likeliest to be in the cache still.
            fitting = [buffer for buffer in reversed(self._idle) if buffer.nbytes >= nbytes]
            if fitting:
                best = min(fitting, key=lambda buffer: buffer.nbytes)
                self._idle.remove(best)
                return best
            del self._idle[:1]
        return self._allocate(nbytes)

    def give_back(self, buffer: Buffer) -> None:
        with self._lock:
            self._idle.append(buffer)

    def clear(self) -> None:
        with self._lock:
            self._idle.clear()
