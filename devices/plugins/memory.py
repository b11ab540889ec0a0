"""The engine's view of a plug-in device's memory."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from flowengine.devices.errors import DeviceError, HandleError, engine_closed
from flowengine.devices.memory.buffers import Buffer, Data, DeviceArray, Memory
from flowengine.devices.plugins import interface
from flowengine.devices.plugins.errors import plugin_errors
from flowengine.ops.types import Array, DType


class PluginMemory(Memory):
    """Host memory. It is a class of its own, so that no file is mapped over a driver's weights."""

    def operand(
        self, buffer: Buffer, offset: int, shape: tuple[int, ...], dtype: DType, is_output: bool
    ) -> Any:
        """What a kernel takes for a tensor."""
        array = buffer.array(offset, shape, dtype)
        array.flags.writeable = is_output
        return array

    def close(self) -> None:
        """Frees all that is still allocated."""


class _Block:
    """One of the plug-in's blocks, which is freed when no buffer has this object any more."""

    def __init__(self, handle: Any, free: Callable[[Any], None]) -> None:
        self._handle, self.free = handle, weakref.finalize(self, free, handle)
        self.free.atexit = False  # the engine's own finalizer still needs it then

    @property
    def handle(self) -> Any:
        """A driver might crash on one that closing the engine has freed."""
        if not self.free.alive:
            raise engine_closed()
        return self._handle


class OwnMemory(PluginMemory):
    """The memory of a plug-in that cannot compute in the host's."""

    def __init__(self, name: str, memory: interface.Memory) -> None:
        super().__init__(name)
        self.isolation = f"{name} has memory of its own"
        for limit in memory.largest, memory.capacity:
            if not (limit is None or (isinstance(limit, int | np.integer) and limit > 0)):
                rule = f"the largest and capacity of device {name!r} must be whole bytes, or None"
                raise DeviceError(f"{rule}, got {limit!r}")
        self.largest = int(memory.largest or self.largest)
        self.capacity = int(memory.capacity or self.capacity)
        self._memory, self._blocks = memory, weakref.WeakSet[_Block]()

    def operand(
        self, buffer: Buffer, offset: int, shape: tuple[int, ...], dtype: DType, is_output: bool
    ) -> interface.Region:
        return interface.Region(buffer.native.handle, offset, shape, dtype)

    def allocate(self, nbytes: int) -> Buffer:
        self.require_allocation(nbytes)
        with plugin_errors(self.name, f"allocate {nbytes} bytes"):
            block = _Block(self._memory.allocate(max(nbytes, 1)), self._memory.free)
        self._blocks.add(block)
        return Buffer(block, nbytes, owner=self)

    def upload(self, source: Array, target: Buffer, offset: int) -> None:
        if source.size:
            plain = _bytes_of(np.ascontiguousarray(source, source.dtype.newbyteorder("=")))
            plain.flags.writeable, handle = False, target.native.handle
            with plugin_errors(self.name, "upload"):
                self._memory.upload(plain, handle, offset)

    def download(self, source: Buffer, offset: int, target: Array) -> None:
        if target.size:
            handle = source.native.handle
            with plugin_errors(self.name, "download"):
                self._memory.download(handle, offset, _bytes_of(target))

    def duplicate(self, source: Buffer, target: Buffer, nbytes: int) -> None:
        self.download(source, 0, staged := np.empty(nbytes, np.uint8))
        self.upload(staged, target, 0)

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        return a.buffer is b.buffer and a.nbytes > 0

    def export(self, data: Data) -> Any:
        raise HandleError(f"{self.name}'s memory cannot be exported: use numpy() or map()")

    def close(self) -> None:
        """Even after a failure, no block is left to be freed once the device has closed."""
        with plugin_errors(self.name, "free its memory"), ExitStack() as each:
            for block in list(self._blocks):
                each.callback(block.free)


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)
