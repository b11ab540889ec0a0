"""What `engine.device` gives: a device's memory, for callers who manage tensors themselves."""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from flowengine.devices.device import Device
from flowengine.devices.discovery import canonical_name
from flowengine.devices.errors import ClosedError, DeviceError, HandleError
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.buffers import Data, DeviceArray, fixed_type, layout_problem
from flowengine.devices.memory.pool import Lease, MemoryUsage
from flowengine.devices.memory.spaces import copy as copy_data
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.tensors.tensor import Storage, Tensor
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array


class DeviceHandle:
    """One of an engine's devices. Any thread may use it."""

    def __init__(self, device: Device, handles: Handles) -> None:
        self.name = device.name
        self.description = device.description
        self._memory = device.memory
        self._handles = handles

    def memory(self) -> MemoryUsage:
        """The bytes in use and pooled, their peak and limit, and the bytes copied so far."""
        return self._handles.budget.usage(self._memory)

    def allocate(self, shape: Any, dtype: DTypeLike = "float32") -> Tensor:
        """An uninitialised tensor."""
        self._handles.require_open()
        extents, element = fixed_type(shape, dtype)
        budget, nbytes = self._handles.budget, math.prod(extents) * element.itemsize
        [buffer] = budget.allocate("the tensor", self._memory, [nbytes], Cancellation())
        lease = Lease(partial(budget.give_back, self._memory, nbytes))
        return Tensor(self, Storage(buffer.data(extents, element), lease))

    def import_tensor(self, source: Any, *, copy: bool | None = None) -> Tensor:
        """A handle to a NumPy array, a DLPack tensor, a pyopencl array or another handle.

        `copy=None` shares the memory if it can, `False` shares it or raises HandleError, and `True`
        copies it. The handle keeps shared memory alive.
        """
        self._handles.require_open()
        if copy not in (None, True, False):
            raise InputError(f"copy must be None, True or False, got {copy!r}")
        must_share = copy is not None and not copy
        if isinstance(source, Tensor):
            storage = self._handles.open(source)
        elif is_pyopencl_array(source):
            try:
                storage = Storage(self._memory.adopt(source), queues={source.queue} - {None})
            except HandleError as obstacle:
                if must_share:
                    raise self._cannot_share(obstacle) from None
                storage, copy = Storage(_fetched(source)), True
        else:
            storage = Storage(_host_array(source))
        if storage.data.dtype.kind not in "biufc":
            raise HandleError(f"a tensor must hold numbers, got {storage.data.dtype}")

        problem = self._sharing_problem(storage.data)
        if problem and must_share:
            raise self._cannot_share(problem)
        if not problem and not copy:
            return Tensor(self, storage)
        tensor = self.allocate(storage.data.shape, storage.data.dtype)
        copy_data(storage.data, tensor._open().data, self._memory)
        return tensor

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.description}>"

    def _sharing_problem(self, data: Data) -> str | None:
        if isinstance(data, DeviceArray):
            return (
                None if data.owner is self._memory else f"it is in {data.owner.name}'s own memory"
            )
        return self._memory.isolation or layout_problem(data)

    def _cannot_share(self, problem: object) -> HandleError:
        return HandleError(
            f"{self.name} cannot share this memory: {problem}. With copy=None it is copied."
        )


class Handles:
    """One engine's device handles, and the tensors that closing it must release."""

    def __init__(self, devices: Iterable[Device], budget: MemoryBudget) -> None:
        self.budget = budget
        self.is_closed = False
        self._devices = {device.name: DeviceHandle(device, self) for device in devices}
        self._tensors: weakref.WeakSet[Tensor] = weakref.WeakSet()
        self._lock = threading.RLock()  # the collector may close an engine from anywhere

    def device(self, name: str) -> DeviceHandle:
        known = canonical_name(name, self._devices)
        if known not in self._devices:
            raise DeviceError(f"the engine has no {name!r}, only {', '.join(self._devices)}")
        return self._devices[known]

    def require_open(self) -> None:
        if self.is_closed:
            raise ClosedError("the engine is closed")

    def open(self, tensor: Tensor) -> Storage:
        """The storage of a handle that must be this engine's."""
        storage = tensor._settled()
        if tensor.device._handles is not self:
            raise HandleError(
                f"{tensor} belongs to another engine: import its export() or its numpy() instead"
            )
        return storage

    def transfer(self, tensor: Tensor, device: DeviceHandle | str, copy: bool | None) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise HandleError(f"expected a handle, got {type(tensor).__name__}: use import_tensor")
        self.open(tensor)
        target = device if isinstance(device, DeviceHandle) else self.device(device)
        if target._handles is not self:
            raise HandleError(f"{target} belongs to another engine than {tensor}")
        return target.import_tensor(tensor, copy=copy)

    def track(self, tensor: Tensor) -> None:
        with self._lock:
            self._tensors.add(tensor)
            if self.is_closed:
                tensor.release()

    def unreleased(self) -> list[Tensor]:
        """The handles that something still refers to, and that hold memory of the engine's."""
        gc.collect()
        with self._lock:
            return [tensor for tensor in self._tensors if tensor._storage and tensor._storage.lease]

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            for tensor in list(self._tensors):
                tensor.release()


def is_pyopencl_array(source: object) -> bool:
    return any(kind.__module__ == "pyopencl.array" for kind in type(source).__mro__)


def _host_array(source: Any) -> Array:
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


def _fetched(array: Any) -> Array:
    if not array.flags.forc or array.queue is None:
        raise HandleError("a pyopencl array must be contiguous, and have a queue, to be copied")
    return np.asarray(array.get())
