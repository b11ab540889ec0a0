"""A device's memory, its buffers, and the arrays that lie in them."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from flowengine.devices.errors import HandleError, OutOfMemoryError
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.errors import InputError, ModelError
from flowengine.ops.types import INT64, Array, DType, TensorType

ALIGNMENT = 64  # a cache line, and the widest vector
_PAGE = 4096
_BYTE = np.dtype(np.uint8)
# In NumPy's binary interface, an array's address follows its object's header. Reading it there, as
# C's `PyArray_DATA` does, takes a tenth of the time of `array.ctypes.data`.
_ADDRESS_FIELD, _word_at = object.__basicsize__, ctypes.c_size_t.from_address


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of bytes, in host memory or in a device's own."""

    native: Any  # a contiguous array for host memory, or else the driver's object
    nbytes: int
    address: int = 0  # only host memory has one
    owner: Memory | None = None  # only a device's own memory has one
    views: dict[Memory, Any] = field(default_factory=dict)  # drivers' objects for host memory
    last_command: Any = None  # on a device's own memory, if its driver needs to be told the order

    @staticmethod
    def on_host(nbytes: int, alignment: int = ALIGNMENT) -> Buffer:
        try:
            block = np.empty(nbytes + alignment, _BYTE)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of host memory") from None
        address = _word_at(id(block) + _ADDRESS_FIELD).value
        skip = -address % alignment
        return Buffer(block[skip : skip + nbytes], nbytes, address + skip)

    @staticmethod
    def of(data: Data) -> Buffer:
        """The memory behind an array, which must have no `layout_problem`."""
        if isinstance(data, np.ndarray):
            return Buffer(data, data.nbytes, _word_at(id(data) + _ADDRESS_FIELD).value)
        return data.buffer

    def array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """A view of host memory."""
        return np.ndarray(shape, dtype, self.native, offset)

    def data(self, shape: tuple[int, ...], dtype: DType) -> Data:
        """The array at the start of the buffer, wherever that is."""
        if self.owner:
            return DeviceArray(self, shape, dtype)
        return np.ndarray(shape, dtype, self.native)

    def take_over(self, other: Buffer) -> None:
        """Gives the other's memory to a buffer that has none, and that plans already name."""
        self.native, self.address, self.owner = other.native, other.address, other.owner

    def discard(self) -> None:
        """Lets go of the memory now, though plans may still name the buffer."""
        self.native, self.views, self.last_command = None, {}, None


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A contiguous array in memory that the host cannot address."""

    buffer: Buffer
    shape: tuple[int, ...]
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def owner(self) -> Memory:
        assert self.buffer.owner is not None
        return self.buffer.owner

    def reshape(self, shape: tuple[int, ...]) -> DeviceArray:
        return DeviceArray(self.buffer, shape, self.dtype)


Data: TypeAlias = "Array | DeviceArray"


class Memory:
    """Where a device keeps its buffers. This class is host memory, and others subclass it.

    Every copy blocks until it is done.
    """

    isolation: str | None = None  # why the device cannot compute in host memory, if it cannot
    simulated_bandwidth: float | None = None  # bytes a second
    largest = sys.maxsize  # bytes in one buffer
    capacity = sys.maxsize  # bytes in all its buffers together

    def __init__(self, name: str) -> None:
        self.name = name
        self.upload_queue = PrioritySemaphore("upload", 1)
        self.download_queue = PrioritySemaphore("download", 1)
        self.bytes_copied = 0
        self._lock = threading.Lock()

    @property
    def is_bounded(self) -> bool:
        """Whether it has limits of its own, which the host's memory does not have."""
        return min(self.largest, self.capacity) < sys.maxsize

    @property
    def can_fill_up(self) -> bool:
        """Whether it may have no room while other devices do, even if it states no limit."""
        return self.is_bounded or bool(self.isolation)

    def require_allocation(self, nbytes: int) -> None:
        """Raises OutOfMemoryError if no single buffer can be that large."""
        if nbytes > self.largest:
            raise OutOfMemoryError(
                f"{self.name}: cannot allocate {nbytes} bytes; the limit is {self.largest}"
            )

    def count_copy(self, nbytes: int) -> None:
        with self._lock:
            self.bytes_copied += nbytes

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer.on_host(nbytes)

    def upload(self, source: Array, target: Buffer, offset: int) -> None:
        """`source` may have any layout."""
        np.copyto(target.array(offset, source.shape, source.dtype.newbyteorder("=")), source)

    def write(
        self, source: Array | Callable[[Array], None], kind: TensorType, target: Buffer, offset: int
    ) -> None:
        """Uploads an array, or has a function fill one: in place, if the host can reach it."""
        if not callable(source):
            self.upload(source, target, offset)
        elif target.owner:
            source(staged := np.empty(kind.shape_at({}), kind.stored))
            self.upload(staged, target, offset)
        else:
            source(target.array(offset, kind.shape_at({}), kind.stored))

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


class Locations(NamedTuple):
    """Where each of some tensors starts. Buffers go by keys, so one plan serves all requests."""

    buffers: Array
    offsets: Array  # in bytes

    @staticmethod
    def apart(keys: Iterable[int]) -> Locations:
        """Each tensor at the start of a buffer of its own."""
        buffers = np.fromiter(keys, INT64)
        return Locations(buffers, np.zeros_like(buffers))

    def select(self, rows: Array) -> Locations:
        return Locations(self.buffers[rows], self.offsets[rows])


Buffers: TypeAlias = Mapping[int, Buffer]


def layout_problem(array: Array) -> str | None:
    """Why kernels cannot use the array's memory as it is, or None if they can."""
    flags = array.flags
    if not flags.c_contiguous:
        return "it is not C-contiguous"
    if not flags.aligned:
        return "its elements are not aligned"
    return None if array.dtype.isnative else "its bytes are not in this machine's order"


def fixed_type(shape: Any, dtype: DTypeLike) -> tuple[tuple[int, ...], DType]:
    """Checks the shape and dtype that a caller asks for."""
    try:
        tensor = TensorType.of([shape] if isinstance(shape, int | np.integer) else shape, dtype)
    except (ModelError, TypeError) as error:
        raise InputError(f"cannot make a tensor of shape {shape!r}: {error}") from None
    if not tensor.is_static:
        raise InputError(f"every axis needs a number, got {shape!r}")
    return tensor.shape_at({}), tensor.dtype


def aligned_empty(shape: Any, dtype: DTypeLike = "float32") -> Array:
    """An uninitialised NumPy array that starts on a page, and that devices can share."""
    extents, element = fixed_type(shape, dtype)
    return Buffer.on_host(math.prod(extents) * element.itemsize, _PAGE).array(0, extents, element)
