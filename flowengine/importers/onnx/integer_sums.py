"""Products and convolutions of 8-bit codes, for the quantized operators and for QDQ pairs.

The 8-bit kernels need constant weights, and one constant zero point for each operand. Any other
zero point is made up for afterwards:

    Σ (a - za)(b - zb) = Σ a·(b - zb) - za·Σ (b - zb)
    Σ a·(b - zb) = Σ a·b - zb·Σ a
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.node import Codes, Node
from flowengine.importers.onnx.slicing import padded_with
from flowengine.layers.graph import Value
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.movement import axis_last
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, INT32, DType, is_byte, may_equal, require


def zeros(node: Node, count: Dim, dtype: DType) -> Value:
    return (
        node.constant(np.zeros(count, dtype))
        if isinstance(count, int)
        else node.full([count], 0, dtype)
    )


def as_matrices(node: Node, multiply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A vector takes part as a matrix of one row or column, and that axis is dropped again."""
    left = node.reshape(a, (1, *a.dims), "row") if a.rank == 1 else a
    right = node.reshape(b, (*b.dims, 1), "column") if b.rank == 1 else b
    y = multiply(left, right)
    rows = y.dims[-2:-1] if left is a else ()
    columns = y.dims[-1:] if right is b else ()
    return node.reshape(y, y.dims[:-2] + rows + columns, "squeeze")


def convolve(node: Node, op: Conv, x: Value, weights: Value, bias: Value | None) -> Value:
    """Of channels-first operands."""
    weights = node.transpose(weights, axis_last(weights.rank, 1), "weights")
    bias = bias or zeros(node, weights.dims[0], INT32 if is_byte(x.dtype) else x.dtype)
    return node.along(x, 1, lambda cells: node.add(op, cells, weights, bias))


def _centred(node: Node, codes: Value, zero: Value) -> Value:
    return node.trace(lambda t, z: t.cast(INT32) - z.cast(INT32), codes, zero)


def _uniform(node: Node, zero: Value) -> int | None:
    known = node.array(zero)
    return None if known is None or not known.size or np.ptp(known) else int(known.flat[0])


def _less_product(node: Node, sums: Value, zero: Value, totals: Value) -> Value:
    return node.trace(lambda t, z, s: t - z.cast(INT32) * s, sums, zero, totals)


def _require_shared(x: Value, zero: Value, depth_axis: int) -> None:
    dims = (*[1] * (x.rank - zero.rank), *zero.dims)
    fits = len(dims) == x.rank > 0 and may_equal(dims[depth_axis], 1)
    fits = fits and all(
        may_equal(n, 1) or may_equal(n, m) for n, m in zip(dims, x.dims, strict=True)
    )
    require(fits, f"zero point {zero.type} does not fit {x.type}, or varies along its depth")


def matrix_sums(node: Node, a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """The zero points broadcast against their operands, and do not vary along the depth."""

    def multiply(left: Value, right: Value) -> Value:
        if right.data is None:
            return node.add(
                MatMul(None), _centred(node, left, a_zero), _centred(node, right, b_zero)
            )
        za, zb = _uniform(node, a_zero), _uniform(node, b_zero)
        sums = node.add(MatMul(None, (za or 0, zb or 0)), left, right)
        if zb is None:
            rows = layers.reduce_sum(
                _centred(node, left, node.constant(za or 0)), -1, keep_dims=True
            )
            sums = _less_product(node, sums, b_zero, rows)
        if za is None:
            columns = node.constant(right.data.sum(-2, INT32, keepdims=True))
            depth = node.constant(right.data.shape[-2], INT32)
            sums = _less_product(node, sums, a_zero, _less_product(node, columns, b_zero, depth))
        return sums

    require(is_byte(a.dtype) and is_byte(b.dtype), "the operands must have 8 bits")
    _require_shared(a, a_zero, a.rank - 1)
    _require_shared(b, b_zero, max(b.rank - 2, 0))
    return as_matrices(node, multiply, a, node.settled(b))


def window_sums(
    node: Node, op: Conv, x: Value, x_zero: Value, weights: Value, w_zero: Value, bias: Value | None
) -> Value:
    """`x_zero` is one number, and `w_zero` broadcasts against the weights."""
    require(is_byte(x.dtype) and is_byte(weights.dtype), "the operands must have 8 bits")
    weights, za, zb = node.settled(weights), _uniform(node, x_zero), _uniform(node, w_zero)
    if weights.data is None:
        return convolve(node, op, _centred(node, x, x_zero), _centred(node, weights, w_zero), bias)
    if zb is None:
        nought, (filters, *kernel) = node.constant(0, weights.dtype), weights.data.shape
        ones = node.constant(np.ones((op.groups, *kernel), weights.dtype))
        sums = window_sums(node, op, x, x_zero, weights, nought, bias)
        totals = window_sums(node, op, x, x_zero, ones, nought, None)
        if 1 < op.groups < filters:
            owners = node.constant(np.arange(filters) // (filters // op.groups))
            totals = layers.gather(totals, owners, axis=1)
        return _less_product(node, sums, node.reshape(w_zero, w_zero.dims[:-1]), totals)
    if za is not None:
        return convolve(node, replace(op, zero_points=(za, zb)), x, weights, bias)
    if op.window.padding != op.window.no_padding:
        padding = ((0, 0), *op.window.padding, (0, 0))
        x = node.along(x, 1, lambda cells: padded_with(node, cells, padding, x_zero))
    plain = replace(
        op, window=replace(op.window, padding=op.window.no_padding), zero_points=(0, zb)
    )
    totals = (weights.data.astype(INT32) - zb).sum(tuple(range(1, x.rank)), INT32)
    bias = _less_product(node, bias or node.constant(0, INT32), x_zero, node.constant(totals))
    return convolve(node, plain, x, weights, bias)


def _operands(node: Node, x: Value, weights: Value, axis: int) -> tuple[Codes, Codes] | None:
    """Their codes, if `x` has one scale, and the weights are constant with a scale a filter."""
    a, b = node.origins.codes.get(x), node.origins.codes.get(weights)
    if not a or not b or a.scale.rank or a.zero_point.rank or not node.is_fixed(b.codes):
        return None
    filters = (weights.dims[axis], *[1] * (weights.rank - 1 - axis))

    def fits(numbers: Value) -> bool:
        leading, rest = numbers.dims[: -len(filters)], numbers.dims[-len(filters) :]
        return not numbers.rank or (rest == filters and set(leading) <= {1})

    return (a, b) if fits(b.scale) and fits(b.zero_point) else None


def _real(node: Node, sums: Value, unit: Value) -> Value:
    return node.trace(lambda t, scale: t.cast(FLOAT32) * scale, sums, unit)


def dequantized_product(node: Node, a: Value, b: Value) -> Value | None:
    """The product from the operands' codes, if both were dequantized and that is possible."""
    if b.rank < 2 or not (pair := _operands(node, a, b, b.rank - 1)):
        return None
    x, w = pair
    sums = matrix_sums(node, x.codes, x.zero_point, w.codes, w.zero_point)
    return _real(node, sums, x.scale * node.reshape(w.scale, w.scale.dims[-1:]))


def dequantized_convolution(
    node: Node, op: Conv, given: Value, weights: Value, bias: Value | None
) -> Value | None:
    if not (pair := _operands(node, given, weights, 0)):
        return None
    x, w = pair
    sums = window_sums(node, op, x.codes, x.zero_point, w.codes, w.zero_point, None)
    y = _real(node, sums, x.scale * node.reshape(w.scale, w.scale.dims[:-1]))
    return y + node.reshape(bias, (y.dims[1], *[1] * (y.rank - 2))) if bias else y


def transposed(node: Node, x: Value, order: Sequence[int], part: str = "") -> Value:
    """A transpose that keeps track of the codes which its input was dequantized from."""
    y = node.transpose(x, order, part)
    if source := node.origins.codes.get(x):

        def move(value: Value) -> Value:
            whole = node.reshape(value, (*[1] * (x.rank - value.rank), *value.dims))
            return node.transpose(whole, order, part) if value.rank else value

        node.origins.codes[y] = Codes(*map(move, (source.codes, source.scale, source.zero_point)))
    return y
