"""The public handles to a device and to the tensors on it, for callers who manage memory.

A `DeviceHandle` makes tensors, each `Tensor` names its device, and an engine's `Handles` tracks
both. They share this module because they refer to each other.
"""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from flowengine.devices.device import Device
from flowengine.devices.discovery import canonical_name
from flowengine.devices.errors import DeviceError, HandleError, engine_closed
from flowengine.devices.memory import copies
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.buffers import Data, DeviceArray, fixed_type, layout_problem
from flowengine.devices.memory.pool import MemoryUsage
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.tensors.storage import Storage, copied_to_host, host_view, is_pyopencl_array
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType, format_shape


class DeviceHandle:
    """One of an engine's devices, as `engine.device(name)` returns it.

    It allocates and imports tensors, and reports the use of its memory. Any thread may use it.
    """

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
        [buffer], lease = budget.allocate("the tensor", self._memory, [nbytes], Cancellation())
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
                storage, copy = Storage(copied_to_host(source)), True
        else:
            storage = Storage(host_view(source))
        if storage.data.dtype.kind not in "biufc":
            raise HandleError(f"a tensor must hold numbers, got {storage.data.dtype}")

        problem = self._sharing_problem(storage.data)
        if problem and must_share:
            raise self._cannot_share(problem)
        if not problem and not copy:
            return Tensor(self, storage)
        tensor = self.allocate(storage.data.shape, storage.data.dtype)
        copies.copy(storage.data, tensor._open().data, self._memory)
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


class Tensor:
    """A handle to a contiguous array on a device.

    It comes from a device's `allocate` or `import_tensor`, or from a run with `keep_on_device`.
    `release`, or the end of a `with` block, frees its memory.
    """

    def __init__(self, device: DeviceHandle, storage: Storage) -> None:
        self.device = device
        self.shape: tuple[int, ...] = storage.data.shape
        self.dtype: DType = storage.data.dtype
        self.nbytes: int = storage.data.nbytes
        self._storage: Storage | None = storage
        if storage.lease:
            storage.lease.hold(self)
        device._handles.track(self)

    def numpy(self) -> Array:
        """A copy of the contents, as a NumPy array."""
        return copies.to_host(self._settled().data, self.device._memory)

    def to(self, device: DeviceHandle | str, *, copy: bool | None = None) -> Tensor:
        """A new handle on `device`. It shares this memory or copies it, as `import_tensor` does."""
        return self.device._handles.transfer(self, device, copy)

    def export(self) -> Any:
        """The same memory, as a NumPy array or on an OpenCL device a pyopencl array.

        It stays valid after the handle is released.
        """
        storage = self._open()
        array = self.device._memory.export(storage.data)
        if not isinstance(array, np.ndarray):
            storage.queues.add(array.queue)
        return array

    @contextmanager
    def map(self, mode: Literal["r", "w", "rw"] = "rw") -> Iterator[Array]:
        """Gives a NumPy view of the contents, for use inside the `with` block.

        A device with memory of its own copies them to the host, and back again if the mode has "w".
        """
        if mode not in ("r", "w", "rw"):
            raise InputError(f"the mode must be 'r', 'w' or 'rw', got {mode!r}")
        storage = self._open()
        if "w" in mode and not storage.is_writable:
            raise HandleError(f"{self} shares read-only memory: import it with copy=True")
        data, host = storage.data, self.device._memory
        array = copies.to_host(data, host) if isinstance(data, DeviceArray) else data
        view = array.view()
        view.flags.writeable = "w" in mode
        storage.maps.append(mode)
        try:
            yield view
        finally:
            storage.maps.remove(mode)
            view.flags.writeable = False  # a late write would reach only some kinds of device
            if array is not data and "w" in mode:
                copies.copy(array, data, host)

    def release(self) -> None:
        """Frees the memory, once no running request or other handle uses it. It does not block."""
        storage, self._storage = self._storage, None
        if storage and storage.lease:
            storage.lease.let_go(self)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._on_host(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._on_host().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._on_host().__dlpack_device__()

    def __reduce__(self) -> tuple[Callable[..., Any], ...]:
        raise TypeError("a tensor handle cannot be pickled or copied: use numpy(), or to()")

    def __repr__(self) -> str:
        state = "" if self._storage else ", released"
        return f"<Tensor {self.dtype}{format_shape(self.shape)} on {self.device.name}{state}>"

    def _open(self) -> Storage:
        """The storage, once the caller's own OpenCL commands on it have finished."""
        storage = self._storage
        if storage is None:
            why = (
                "its engine is closed" if self.device._handles.is_closed else "it has been released"
            )
            raise HandleError(f"{self} cannot be used: {why}")
        for queue in tuple(storage.queues):
            queue.finish()
        return storage

    def _settled(self) -> Storage:
        """The storage, with no write still on its way to the device."""
        storage = self._open()
        if any("w" in mode for mode in storage.maps):
            raise HandleError(f"{self} is mapped for writing: leave that block first")
        return storage

    def _on_host(self) -> Array:
        data = self._open().data
        if isinstance(data, DeviceArray):
            raise HandleError(f"{self} is not in host memory: use numpy() or map()")
        return data.view()


class Handles:
    """An engine's registry of its device handles and live tensors. Closing releases the tensors."""

    def __init__(self, devices: Iterable[Device], budget: MemoryBudget) -> None:
        self.budget = budget
        self.is_closed = False
        self._devices = {device.name: DeviceHandle(device, self) for device in devices}
        self._tensors: weakref.WeakSet[Tensor] = weakref.WeakSet()
        self._lock = threading.RLock()  # the garbage collector may close an engine at any point

    def device(self, name: str) -> DeviceHandle:
        known = canonical_name(name, self._devices)
        if known not in self._devices:
            raise DeviceError(f"the engine has no {name!r}, only {', '.join(self._devices)}")
        return self._devices[known]

    def require_open(self) -> None:
        if self.is_closed:
            raise engine_closed()

    def open(self, tensor: Tensor) -> Storage:
        """The tensor's storage, after checking that it is usable and belongs to this engine."""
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
