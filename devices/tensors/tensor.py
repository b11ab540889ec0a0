"""The tensor handle: an array on a device, with an explicit end to its life."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from flowengine.devices.errors import HandleError
from flowengine.devices.memory import spaces
from flowengine.devices.memory.buffers import Data, DeviceArray
from flowengine.devices.memory.pool import Lease
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType, format_shape

if TYPE_CHECKING:
    from flowengine.devices.tensors.handle import DeviceHandle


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


class Tensor:
    """A handle to a contiguous array on a device. Devices and `keep_on_device` make them."""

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
        """A copy."""
        return spaces.to_host(self._settled().data, self.device._memory)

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
        """A NumPy view for the block. A discrete device copies out, and after a write back in."""
        if mode not in ("r", "w", "rw"):
            raise InputError(f"the mode must be 'r', 'w' or 'rw', got {mode!r}")
        storage = self._open()
        if "w" in mode and not storage.is_writable:
            raise HandleError(f"{self} shares read-only memory: import it with copy=True")
        data, host = storage.data, self.device._memory
        array = spaces.to_host(data, host) if isinstance(data, DeviceArray) else data
        view = array.view()
        view.flags.writeable = "w" in mode
        storage.maps.append(mode)
        try:
            yield view
        finally:
            storage.maps.remove(mode)
            view.flags.writeable = False  # a late write would reach only some kinds of device
            if array is not data and "w" in mode:
                spaces.copy(array, data, host)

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
