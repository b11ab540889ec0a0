"""Turns ONNX's tensors, types and attributes into NumPy and Python values."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, ValueInfoProto
from onnx.external_data_helper import uses_external_data

from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import Array, DType

_DTYPES = {
    getattr(TensorProto, name): np.dtype(name.lower())
    for name in ["BOOL", "FLOAT16", "DOUBLE"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
} | {TensorProto.FLOAT: np.dtype("float32")}


def dtype_of(code: int) -> DType:
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    raise UnsupportedError(
        f"tensors of {TensorProto.DataType.Name(code).lower()} are not supported"
    )


def array_of(tensor: TensorProto, folder: Path | None) -> Array:
    """`folder` is where external data lives, if the model came from a file."""
    dtype_of(tensor.data_type)
    if folder is None and uses_external_data(tensor):
        raise ModelError(
            f"tensor {tensor.name!r} is in a separate file: load the model by its path"
        )
    try:
        return onnx.numpy_helper.to_array(tensor, str(folder or ""))
    except (ValueError, OSError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read tensor {tensor.name!r}: {error}") from None


def input_type(info: ValueInfoProto) -> tuple[list[int | str], DType]:
    """An input's shape and dtype. An open axis with no name is named after its place."""
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        raise UnsupportedError(f"input {info.name!r} must be a tensor of known rank")
    shape: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            unnamed = dim.dim_param in ("", "?", "None", "-1")
            shape.append(f"{info.name}[{axis}]" if unnamed else str(dim.dim_param))
    return shape, dtype_of(tensor.elem_type)


def attribute_value(attribute: AttributeProto, folder: Path | None) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return array_of(attribute.t, folder)
    if attribute.type == AttributeProto.STRING:
        return attribute.s.decode(errors="replace")
    return onnx.helper.get_attribute_value(attribute)
