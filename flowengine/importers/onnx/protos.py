"""Turns ONNX's tensors, types and attributes into NumPy and Python values."""

import functools
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, SparseTensorProto, TensorProto

from flowengine.importers.onnx.wire import TensorData
from flowengine.importers.sources import ModelFile
from flowengine.ops import limits
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.text import TEXT
from flowengine.ops.types import Array, DType, require

_REFUSED = (TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128)
# Files hold several elements of these types in a byte, while NumPy gives each a byte of its own.
_PACKED_BITS = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}


def dtype_of(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    if code in _REFUSED:
        kind = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"tensors of {kind} are not supported")
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))


def element_type(code: int) -> DType:
    """`dtype_of`, where text is allowed too."""
    return TEXT if code == TensorProto.STRING else dtype_of(code)


def code_of(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def array_of(tensor: TensorProto, data: TensorData) -> Array:
    """A read-only array."""
    try:
        array = _decoded(tensor, data)
    except (ModelError, ValueError) as error:
        raise ModelError(f"cannot read tensor {tensor.name!r}: {error}") from None
    array.flags.writeable = False
    return array


def find_external_data(tensors: Iterable[TensorProto], file: ModelFile | None) -> None:
    """Settles which files hold the tensors, even if those are not read until a request comes."""
    readers: dict[str, str] = {}  # the first tensor in each file
    for tensor in tensors:
        if tensor.data_location == TensorProto.EXTERNAL:
            readers.setdefault(_entries_of(tensor).get("location", ""), tensor.name)
    for location, name in readers.items():
        try:
            _external_path(location, file)
        except (ModelError, OSError, ValueError) as error:
            raise ModelError(f"cannot read tensor {name!r}: {error}") from None


def _entries_of(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _external_path(location: str, file: ModelFile | None) -> Path:
    if file is None:
        raise ModelError("it is in a separate file: load the model by its path")
    return file.data_file(location)


@functools.cache
def _layout(code: int) -> tuple[DType, int]:
    """The dtype of an element type's raw data, and the bits of one element."""
    dtype, kind = dtype_of(code), TensorProto.DataType.Name(code)
    bits = next((n for part, n in _PACKED_BITS.items() if part in kind), 8 * dtype.itemsize)
    return dtype if sys.byteorder == "little" else dtype.newbyteorder("<"), bits


def _decoded(tensor: TensorProto, data: TensorData) -> Array:
    if (given := data.given(tensor)) is not None:
        return given.view()
    code, shape = tensor.data_type, tuple(tensor.dims[:])
    dtype, bits = (TEXT, 0) if code == TensorProto.STRING else _layout(code)
    if shape and min(shape) < 0:
        raise ModelError(f"its shape {shape} has a negative extent")
    if dtype is TEXT:
        return np.array([string.decode() for string in tensor.string_data], TEXT).reshape(shape)
    nbytes = -(-math.prod(shape) * bits // 8)
    raw: bytes | memoryview
    if tensor.data_location == TensorProto.EXTERNAL:
        raw = _external_bytes(tensor, data.file, nbytes)
    elif tensor.HasField("raw_data"):
        raw = data.raw_data(tensor)
    else:
        count = len(tensor.int32_data)  # each holds one byte of a type with 2 or 4 bits
        require(bits > 4 or count == nbytes, f"it takes {nbytes} bytes, but it has {count}")
        return onnx.numpy_helper.to_array(tensor)
    if len(raw) != nbytes:
        raise ModelError(f"{dtype}{shape} takes {nbytes} bytes, but it has {len(raw)}")
    if bits % 8 == 0:
        return np.frombuffer(raw, dtype).reshape(shape)
    return onnx.numpy_helper.to_array(TensorProto(data_type=code, dims=shape, raw_data=bytes(raw)))


def _external_bytes(tensor: TensorProto, file: ModelFile | None, nbytes: int) -> bytes:
    entries = _entries_of(tensor)
    location = entries.get("location", "")
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", nbytes))
    require(offset >= 0 and length >= 0, "its offset and length must not be negative")
    try:
        path = _external_path(location, file)
        size, end = path.stat().st_size, offset + length
        require(end <= size, f"it needs bytes {offset} to {end} of {location!r}, which has {size}")
        with path.open("rb") as data:
            data.seek(offset)
            return data.read(length)
    except OSError as error:
        raise ModelError(f"cannot open {location!r}: {error.strerror}") from None


def require_dense_room(tensors: Iterable[SparseTensorProto]) -> None:
    nbytes = sum(math.prod(t.dims) * dtype_of(t.values.data_type).itemsize for t in tensors)
    limits.require_within(nbytes, limits.SPARSE_BYTES, "the sparse tensors' dense size in bytes")


def dense_array_of(sparse: SparseTensorProto, data: TensorData) -> Array:
    values, places = array_of(sparse.values, data), array_of(sparse.indices, data)
    require_dense_room([sparse])
    try:
        array = np.zeros(tuple(sparse.dims), values.dtype)
        axes, shape = ([places], [array.size]) if places.ndim == 1 else (places.T, array.shape)
        flat = np.ravel_multi_index(tuple(axes), shape)
        require(flat.shape == values.shape, f"it has {flat.size} places for {values.size} values")
        array.reshape(-1)[flat] = values
    except (MemoryError, ModelError, TypeError, ValueError) as error:
        raise ModelError(f"cannot read sparse tensor {sparse.values.name!r}: {error}") from None
    return array


def attribute_value(attribute: AttributeProto, data: TensorData) -> Any:
    match attribute.type:
        case AttributeProto.TENSOR:
            return array_of(attribute.t, data)
        case AttributeProto.SPARSE_TENSOR:
            return dense_array_of(attribute.sparse_tensor, data)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in attribute.strings]
    return onnx.helper.get_attribute_value(attribute)
