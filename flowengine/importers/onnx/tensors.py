"""Converters for ONNX's constants, shapes and rearrangements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flowengine import layers
from flowengine.importers.onnx import integer_sums
from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.onnx.reductions import distinct_axes
from flowengine.importers.operands import Integers
from flowengine.layers.graph import Value
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import Broadcast, Concat
from flowengine.ops.shapes import Shape
from flowengine.ops.sizes import Dim, Dims, ceil_div, maximum, product
from flowengine.ops.types import FLOAT32, FLOAT64, INT64, Array, axis_in, may_equal, require


@converts("Constant")
def constant(
    node: Node,
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = [
        (value, None),
        (sparse_value, None),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    ]
    given = [node.constant(data, dtype) for data, dtype in forms if data is not None]
    require(len(given) == 1, "needs exactly one value")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Value:
    fill = node.constant(np.zeros((), FLOAT32) if value is None else value)
    return expand(node, node.reshape(fill, ()), shape)


@converts("Range")
def range_(node: Node, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    bounds = [node.wide(node.reshape(x, ())) for x in (start, limit, delta)]
    if dtype_of(stash_type) == FLOAT64 and bounds[0].dtype != start.dtype:
        bounds = [node.cast(x, FLOAT64) for x in bounds]
    known = [node.whole_number(x) for x in bounds]
    first, last, step = known
    if first is not None and last is not None and isinstance(step, int) and step:
        count = ceil_div(maximum(last - first if step > 0 else first - last, 0), abs(step))
    else:
        [count] = node.decide("read_range", _length_of_range, 1, *bounds)
    steps = node.positions(count, dtype=bounds[0].dtype)
    y = node.apply("add", node.apply("mul", steps, bounds[2]), bounds[0])
    return node.cast(y, start.dtype)


def _length_of_range(_: Dims, start: Array, limit: Array, delta: Array) -> list[int]:
    require(bool(delta), "delta must not be 0")
    if start.dtype.kind != "f":
        return [len(range(start.item(), limit.item(), delta.item()))]
    steps = (limit - start).item() / delta.item()
    require(math.isfinite(steps), f"a range from {start} to {limit} by {delta} has no end")
    return [max(math.ceil(steps), 0)]


@converts("EyeLike")
def eye_like(node: Node, x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    require(x.rank == 2, f"needs a matrix, got {x.type}")
    rows, columns = node.positions(x.dims[0], 1), node.positions(x.dims[1])
    diagonal = node.trace(lambda i, j: (i + k).equals(j), rows, columns)
    return node.cast(diagonal, dtype_of(dtype) if dtype else x.dtype)


@converts("Trilu")
def trilu(node: Node, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    require(x.rank >= 2, f"needs matrices, got {x.type}")
    rows, columns = node.positions(x.dims[-2], 1), node.positions(x.dims[-1])
    shift = node.size(0) if k is None else node.reshape(k, ())
    kept = node.trace(lambda i, j, s: j - i >= s if upper else j - i <= s, rows, columns, shift)
    return node.apply("where", kept, x, 0)


@converts("Identity")
def identity(node: Node, x: Any) -> Any:
    return x


@converts("Shape")
def shape_of(node: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return node.add(Shape(x.dims[start:end]))


@converts("Size")
def size_of(node: Node, x: Value) -> Value:
    return node.size(x.type.size)


@converts("Reshape")
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return node.reshape(x, node.reshape_target(x, shape, zero_copies=not allowzero))


@converts("Flatten")
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else axis_in(axis, x.rank)
    return node.reshape(x, (product(x.dims[:axis]), product(x.dims[axis:])))


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Integers) -> Value:
    def inserted(dims: Dims, given: Array) -> list[Dim]:
        result = list(dims)
        for axis in sorted(distinct_axes(given, len(dims) + given.size)):
            result.insert(axis, 1)
        return result

    return node.reshape(x, _by_axes(node, inserted, x, axes, x.rank + node.length(axes, "axes")))


@converts("Squeeze")
def squeeze(node: Node, x: Value, axes: Integers | None = None) -> Value:
    def removed(dims: Dims, given: Array) -> list[Dim]:
        chosen = distinct_axes(given, len(dims))
        require(all(may_equal(dims[a], 1) for a in chosen), f"cannot squeeze {chosen} of {dims}")
        return [dim for axis, dim in enumerate(dims) if axis not in chosen]

    if axes is None or not node.length(axes, "axes"):
        return node.reshape(x, _not_ones(node, x))
    return node.reshape(x, _by_axes(node, removed, x, axes, x.rank - node.length(axes, "axes")))


def _not_ones(node: Node, x: Value) -> list[Dim]:
    """A rank cannot vary, so an open axis stays, and a run in which it is 1 is refused."""
    kept = [dim for dim in x.dims if dim != 1]

    def check(extents: Dims) -> list[int]:
        if 1 in extents:
            raise UnsupportedError("without axes, Squeeze cannot drop an axis whose extent varies")
        return [0]

    if x.type.is_static:
        return kept
    [zero] = node.decide("check_squeeze", check, 1, dims=tuple(kept))
    return [*kept[:-1], kept[-1] + zero]  # which makes the result wait for the check


def _by_axes(node: Node, rule: Any, x: Value, axes: Integers, rank: int) -> list[Dim]:
    if isinstance(axes, Value) and not node.is_fixed(axes):
        return node.decide("read_axes", rule, rank, axes, dims=x.dims)
    return list(rule(x.dims, np.array(node.integers(axes, "axes"))))


@converts("Transpose")
def transpose(node: Node, x: Value, *, perm: Sequence[int] = ()) -> Value:
    return integer_sums.transposed(node, x, tuple(perm or reversed(range(x.rank))))


@converts("Expand")
def expand(node: Node, x: Value, shape: Value) -> Value:
    return node.add(Broadcast(tuple(node.extents(shape, "sizes"))), x)


@converts("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    return layers.tile(x, node.extents(repeats, "repeats"))


@converts("Concat")
def concat(node: Node, *inputs: Value, axis: int) -> Value:
    return node.add(Concat(axis_in(axis, inputs[0].rank)), *inputs)


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    require(mode in ("DCR", "CRD") and x.rank == 4, f"mode {mode!r} does not fit {x.type}")
    if mode == "DCR":
        return layers.depth_to_space(x, blocksize, layout="NCHW")

    def rearrange(y: Value) -> Value:
        batch, rows, columns, depth = y.dims
        channels = depth // blocksize**2
        y = node.reshape(y, (batch, rows, columns, channels, blocksize, blocksize))
        y = node.transpose(y, (0, 1, 4, 2, 5, 3))
        return node.reshape(y, (batch, rows * blocksize, columns * blocksize, channels))

    return node.along(x, 1, rearrange)
