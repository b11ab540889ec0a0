"""Converters for ONNX's constants, shapes and rearrangements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from flowengine import layers
from flowengine.importers.onnx import qdq
from flowengine.importers.onnx.node import Node, converts, is_narrow_float
from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.operands import Integers
from flowengine.layers.blocks import pixel_shuffle, pixel_unshuffle
from flowengine.layers.conversion import cast
from flowengine.layers.creation import arange, positions, shape_value, size_value
from flowengine.layers.from_data import (
    AxesRule,
    squeeze_all,
    view_by_data,
    with_axes,
    without_axes,
)
from flowengine.layers.graph import Value
from flowengine.layers.movement import along_last_axis, expand, view
from flowengine.layers.terms import apply, trace
from flowengine.layers.text import AnyTensor, any_constant
from flowengine.ops.movement import FAR
from flowengine.ops.sizes import product
from flowengine.ops.text import TEXT
from flowengine.ops.types import FLOAT32, FLOAT64, INT32, INT64, Array, axis_in, require


@converts("Constant")
def constant_(
    node: Node,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> AnyTensor:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
        (value_string, TEXT),
        (value_strings, TEXT),
    ]
    given = [np.asarray(data, dtype) for data, dtype in forms if data is not None]
    require(len(given) == 1, "needs exactly one value")
    return any_constant(node.graph, given[0], node.name)


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Value:
    fill = node.constant(np.zeros((), FLOAT32) if value is None else value)
    return expand_(node, view(fill, ()), shape)


@converts("Range")
def range_(node: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if dtype_of(stash_type) == FLOAT64 and is_narrow_float(start.dtype):
        return cast(arange(*(cast(x, FLOAT64) for x in (start, limit, delta))), start.dtype)
    return arange(start, limit, delta)


@converts("EyeLike")
def eye_like(node: Node, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    require(x.rank == 2, f"needs a matrix, got {x.type}")
    rows, columns = (positions(node.graph, x.dims[n], 1 - n, INT32) for n in range(2))
    diagonal = trace(lambda i, j: (j - i).equals(max(-FAR, min(k, FAR))), rows, columns)
    return cast(diagonal, dtype_of(dtype) if dtype else x.dtype)


@converts("Trilu")
def trilu(node: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, f"needs matrices, got {x.type}")
    rows, columns = positions(node.graph, x.dims[-2], 1), positions(node.graph, x.dims[-1])
    shift = size_value(node.graph, 0) if k is None else view(k, ())
    kept = trace(lambda i, j, s: j - i >= s if upper else j - i <= s, rows, columns, shift)
    return apply("where", kept, x, 0)


@converts("Identity")
def identity(node: Node, x: Any) -> Any:
    return x


@converts("Shape")
def shape_of(node: Node, x: AnyTensor, *, start: int = 0, end: int | None = None) -> Value:
    return shape_value(node.graph, x.dims[start:end])


@converts("Size")
def size_of(node: Node, x: AnyTensor) -> Value:
    return size_value(node.graph, x.type.size)


@converts("Reshape")
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return view(x, node.reshape_target(x, shape, zero_copies=not allowzero))


@converts("Flatten")
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return view(x, (product(x.dims[:axis]), product(x.dims[axis:])))


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Integers) -> Value:
    return _by_axes(node, with_axes, x, axes, x.rank + node.length(axes, "axes"))


@converts("Squeeze")
def squeeze(node: Node, x: Value, axes: Integers | None = None) -> Value:
    if axes is None or not node.length(axes, "axes"):
        return squeeze_all(x)
    return _by_axes(node, without_axes, x, axes, x.rank - node.length(axes, "axes"))


def _by_axes(node: Node, rule: AxesRule, x: Value, axes: Integers, rank: int) -> Value:
    if isinstance(axes, Value) and not node.is_fixed(axes):
        return view_by_data(x, rule, axes, rank)
    return view(x, rule(x.dims, np.array(node.integers(axes, "axes"))))


@converts("Transpose")
def transpose(node: Node, x: Value, *, perm: Sequence[int] = ()) -> Value:
    return qdq.transposed_with_codes(node, x, tuple(perm or reversed(range(x.rank))))


@converts("Expand")
def expand_(node: Node, x: Value, shape: Value) -> Value:
    return expand(x, node.extents(shape, "sizes"))


@converts("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    return layers.tile(x, node.extents(repeats, "repeats"))


@converts("Concat")
def concat(node: Node, *inputs: Value, axis: int) -> Value:
    return layers.concat(inputs, axis)


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(mode in ("DCR", "CRD") and x.rank == 4, f"mode {mode!r} does not fit {x.type}")
    if mode == "DCR":
        return layers.depth_to_space(x, blocksize, layout="NCHW")
    return along_last_axis(lambda y: pixel_shuffle(y, blocksize), x, 1)


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(mode in ("DCR", "CRD") and x.rank == 4, f"mode {mode!r} does not fit {x.type}")
    if mode == "DCR":
        return layers.space_to_depth(x, blocksize, layout="NCHW")
    return along_last_axis(lambda y: pixel_unshuffle(y, blocksize), x, 1)
