"""`OrtValue`: an array in host memory, or a handle to a tensor on an OpenCL device."""

import math
import operator
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from flowengine.compat.descriptions import element_name
from flowengine.compat.engines import shared_engine
from flowengine.compat.errors import also, misuse
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import aligned_empty
from flowengine.devices.tensors.handle import Tensor
from flowengine.engine import Engine
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType, format_shape

ElementType: TypeAlias = DTypeLike | int  # NumPy's, or ONNX's number for it

_PACKED = re.compile(r"u?int[24]|float[46]_.*")  # ONNX Runtime keeps several of these in a byte


class OrtValue:
    """A model's input or output, which stays where it is between runs.

    On "cpu" it shares the memory of the array that it was made from. On "opencl" it is one of
    flowengine's tensor handles. A session may also give one that holds text, a sequence or a map.
    """

    __slots__ = ("_content", "_engine")

    def __init__(self, content: Any, engine: Engine | None = None) -> None:
        """Use the class methods. A handle comes with its engine, which must stay open."""
        self._content, self._engine = content, engine

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OSUT":
            found = getattr(numpy_obj, "dtype", type(numpy_obj).__name__)
            raise misuse(f"an OrtValue is made from a NumPy array of numbers, got {found}")
        value = cls(np.asarray(numpy_obj, order="C").view())
        return moved(value, device_named(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: Array, /, onnx_element_type: int
    ) -> "OrtValue":
        """The array's bytes, as elements of another type of the same size."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise misuse(f"the elements of {data.dtype} and of {dtype} differ in size")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> "OrtValue":
        """Its contents are not initialised."""
        dtype, device = dtype_of(element_type), device_named(device_type, device_id)
        if device == "cpu":
            return cls(aligned_empty(_extents(shape), dtype))
        engine = _engine_with(device)
        return cls(engine.device(device).allocate(_extents(shape), dtype), engine)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> "OrtValue":
        """Shares the memory of another library's contiguous tensor on the host."""
        array = np.from_dlpack(data)
        if not array.flags.c_contiguous:
            raise misuse("an OrtValue can share only a contiguous tensor")
        return cls(array)

    def numpy(self) -> Array:
        """The same memory on "cpu", and a copy on "opencl"."""
        tensor = self._tensor()
        return tensor.numpy() if isinstance(tensor, Tensor) else tensor.view()

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Copies in as many elements as it has, of its own type."""
        if not isinstance(data, np.ndarray | OrtValue):
            problem = f"update_inplace takes an array or an OrtValue, got {type(data).__name__}"
            raise also(InputError(problem), TypeError)
        target, array = self._tensor(), np.asarray(data)
        if (array.dtype, array.nbytes) != (target.dtype, target.nbytes):
            kinds = [f"{each.dtype}{format_shape(each.shape)}" for each in (target, array)]
            raise misuse(f"an OrtValue of {kinds[0]} cannot be updated from {kinds[1]}")
        if isinstance(target, Tensor):
            with target.map("w") as view:
                view[...] = array.reshape(target.shape)
        elif not target.flags.writeable:
            raise misuse("this OrtValue shares a read-only array, so it cannot be written to")
        else:
            target[...] = array.reshape(target.shape)

    def data_ptr(self) -> int:
        tensor = self._tensor()
        if isinstance(tensor, Tensor):
            raise misuse("an OrtValue on opencl has no address: bind the OrtValue itself")
        return tensor.ctypes.data

    def device_name(self) -> str:
        return "opencl" if isinstance(self._content, Tensor) else "cpu"

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            dtype = self._content[0].dtype if self._content else None
            return f"seq(tensor({element_name(dtype)}))"
        return f"tensor({element_name(self._tensor().dtype)})"

    def element_type(self) -> int:
        from onnx import helper  # which a session from the cache does not otherwise need

        return int(helper.np_dtype_to_tensor_dtype(self._tensor().dtype))

    def tensor_size_in_bytes(self) -> int:
        return self._tensor().nbytes

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, np.ndarray | Tensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        content = self._content
        return isinstance(content, list) and all(isinstance(x, np.ndarray) for x in content)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def _tensor(self) -> "Array | Tensor":
        if not isinstance(self._content, np.ndarray | Tensor):
            held = "nothing yet" if self._content is None else f"a {type(self._content).__name__}"
            raise misuse(f"this OrtValue is not a tensor: it holds {held}")
        return self._content

    def _for(self, engine: Engine | None) -> Any:
        """As that engine's models take it. Another engine's handle goes through the host."""
        is_foreign = self._engine is not None and self._engine is not engine
        return self._content.numpy() if is_foreign else self._content


def device_named(device_type: str, device_id: int) -> str:
    """flowengine's name for it."""
    if device_type not in ("cpu", "opencl"):
        raise misuse(f"flowengine has no device type {device_type!r}, only 'cpu' and 'opencl'")
    return "cpu" if device_type == "cpu" else f"opencl:{device_id}"


def moved(value: OrtValue, device: str) -> OrtValue:
    """On that device. It is copied unless it is there already."""
    content = value._content
    if device == "cpu":
        return OrtValue(value._for(None))
    if isinstance(content, Tensor) and content.device.name == device:
        return value
    engine = _engine_with(device)
    return OrtValue(engine.device(device).import_tensor(value.numpy(), copy=True), engine)


def at_address(address: int, element_type: ElementType, shape: Sequence[int]) -> OrtValue:
    """The caller's own memory on the host, which the caller must keep alive."""
    dtype, extents = dtype_of(element_type), _extents(shape)
    if not (nbytes := math.prod(extents) * dtype.itemsize):
        return OrtValue(np.empty(extents, dtype))
    if not (isinstance(address, int | np.integer) and address > 0):
        raise misuse(f"buffer_ptr must be the address of {nbytes} bytes, got {address!r}")
    layout = {"version": 3, "data": (int(address), False), "shape": (nbytes,), "typestr": "|u1"}
    block = np.asarray(SimpleNamespace(__array_interface__=layout))
    return OrtValue(np.ndarray(extents, dtype, block))


def dtype_of(element_type: ElementType) -> DType:
    try:
        if isinstance(element_type, int):
            from onnx import helper

            element_type = helper.tensor_dtype_to_np_dtype(element_type)
        dtype = np.dtype(element_type)
    except (KeyError, TypeError):
        raise misuse(f"{element_type!r} is not an element type of NumPy's or ONNX's") from None
    if element_type is None or dtype.kind in "OSUT":
        raise misuse(f"a buffer must hold numbers, got the element type {element_type!r}")
    if dtype.itemsize == 1 and _PACKED.fullmatch(dtype.name):
        raise misuse(
            f"flowengine cannot use a buffer of packed {dtype}: give an array of that type"
        )
    return dtype


def _extents(shape: Sequence[int]) -> tuple[int, ...]:
    extents = tuple(map(operator.index, shape))
    if extents and min(extents) < 0:
        raise misuse(f"a shape cannot have a negative extent, got {extents}")
    return extents


def _engine_with(device: str) -> Engine:
    """The one that sessions on that device use, unless they ask for a number of threads."""
    try:
        return shared_engine([device, "cpu"])
    except DeviceError as error:
        raise also(error, RuntimeError) from None
