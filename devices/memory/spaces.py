"""A device's memory, and copies between any two arrays."""

import sys
import threading
from typing import Any

import numpy as np

from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import Buffer, Data, DeviceArray, layout_problem
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.types import Array


class Memory:
    """As it stands this is host memory. Every copy blocks until it is done."""

    isolation: str | None = None  # why the device cannot compute in host memory, if it cannot
    simulated_bandwidth: float | None = None  # bytes a second
    largest = sys.maxsize  # bytes in one buffer

    def __init__(self, name: str) -> None:
        self.name = name
        self.upload_queue = PrioritySemaphore("upload", 1)
        self.download_queue = PrioritySemaphore("download", 1)
        self.bytes_copied = 0
        self._lock = threading.Lock()

    def count_copy(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_copied += nbytes

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer.on_host(nbytes)

    def upload(self, source: Array, target: Buffer, offset: int) -> None:
        """`source` may have any layout."""
        np.copyto(target.array(offset, source.shape, source.dtype.newbyteorder("=")), source)

    def download(self, source: Buffer, offset: int, target: Array) -> None:
        """`target` must have no `layout_problem`."""
        np.copyto(target, source.array(offset, target.shape, target.dtype))

    def export(self, data: Data) -> Any:
        """The same memory, as the device's native kind of array."""
        assert isinstance(data, np.ndarray)
        return data.view()

    def adopt(self, array: Any) -> Data:
        """The memory of a pyopencl array. If that cannot be shared, HandleError says why."""
        raise HandleError("it belongs to an OpenCL device")

    # Only a memory that makes buffers with an owner needs the rest.

    def duplicate(self, source: Buffer, target: Buffer, nbytes: int) -> None:
        raise NotImplementedError

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        raise NotImplementedError


def copy(source: Data, target: Data, host: Memory) -> None:
    """Copies between arrays of one shape. A copy within host memory is counted against `host`."""
    counted = host
    if isinstance(target, DeviceArray):
        counted = target.owner
        if isinstance(source, DeviceArray) and source.owner is target.owner:
            target.owner.duplicate(source.buffer, target.buffer, source.nbytes)
        else:
            staged = to_host(source, host) if isinstance(source, DeviceArray) else source
            target.owner.upload(staged, target.buffer, 0)
    elif isinstance(source, DeviceArray) and not layout_problem(target):
        counted = source.owner
        source.owner.download(source.buffer, 0, target)
    else:
        np.copyto(target, to_host(source, host) if isinstance(source, DeviceArray) else source)
    counted.count_copy(source.nbytes)


def to_host(source: Data, host: Memory) -> Array:
    """A fresh copy."""
    target = Buffer.on_host(source.nbytes).array(0, source.shape, source.dtype)
    copy(source, target, host)
    return target


def overlap(a: Data, b: Data) -> bool:
    if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
        return a.owner is b.owner and a.owner.overlap(a, b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.shares_memory(a, b)
