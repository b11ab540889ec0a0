"""A tensor of the file as LiteRT shows it: its dictionary of details, and a constant's elements."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from flowengine.importers.tflite.model import Tensor
from flowengine.importers.tflite.outline import TYPE_NAMES, DeclaredTensor
from flowengine.importers.tflite.sparsity import Level, Sparsity
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import Array

Details: TypeAlias = dict[str, Any]

# What LiteRT reports for the types that NumPy lacks.
_STAND_INS = {"string": "bytes", "resource": "object", "variant": "object", "uint4": "uint8"}
_STAND_INS |= dict.fromkeys(("int4", "int2", "float8_e4m3fn", "float8_e5m2"), "int8")


def element_type(tensor: DeclaredTensor) -> type[np.generic]:
    if tensor.type_name == "bfloat16" or tensor.type_name not in TYPE_NAMES:
        raise UnsupportedError(f"tensors of {tensor.type_name} are not supported")
    scalar: type[np.generic] = np.dtype(_STAND_INS.get(tensor.type_name, tensor.type_name)).type
    return scalar


def details_of(
    tensor: DeclaredTensor, index: int, shape: Sequence[int], compresses_zero_points: bool
) -> Details:
    """`shape` is the one that the tensor has now. All the arrays are the caller's own."""
    scales = tensor.scales.astype(np.float32)
    zero_points = tensor.zero_points.astype(np.int32)
    if len(set(zero_points.tolist())) <= 1:  # a file may have one for all the scales, or none
        count = min(len(scales), 1) if compresses_zero_points else len(scales)
        zero_points = np.full(count, zero_points[0] if len(zero_points) else 0, np.int32)
    return {
        "name": tensor.name,
        "index": index,
        "shape": _int32(shape),
        "shape_signature": _int32(tensor.shape_signature or shape),
        "dtype": element_type(tensor),
        "quantization": (float(scales[0]), int(zero_points[0])) if len(scales) == 1 else (0.0, 0),
        "quantization_parameters": {
            "scales": scales,
            "zero_points": zero_points,
            "quantized_dimension": tensor.quantized_axis if len(scales) else 0,
            "block_size": 0,  # the outline refuses blocked quantization
        },
        "sparsity_parameters": _sparsity(tensor.sparsity) if tensor.sparsity else {},
    }


def constant_of(tensor: DeclaredTensor) -> Array:
    """Read-only. Of a sparse tensor, LiteRT gives only the elements that are stored."""
    if tensor.sparsity:
        return np.frombuffer(tensor.raw, element_type(tensor))
    raw = tensor.raw.data
    return Tensor(tensor.name, tensor.shape, tensor.type_name, None, raw, False, None).data


def _sparsity(sparsity: Sparsity) -> Details:
    def level(each: Level) -> Details:
        if each.segments is None or each.indices is None:
            return {"format": 0, "dense_size": each.size}
        segments, indices = _int32(each.segments), _int32(each.indices)
        return {"format": 1, "array_segments": segments, "array_indices": indices}

    return {
        "traversal_order": _int32(sparsity.order),
        "block_map": _int32(sparsity.blocked),
        "dim_metadata": list(map(level, sparsity.levels)),
    }


def _int32(numbers: Sequence[int] | Array) -> Array:
    return np.array(numbers, np.int32)
