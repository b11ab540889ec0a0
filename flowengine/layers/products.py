"""Matrix products and convolutions of any operands, as sums that are ready to be scaled.

Two 8-bit operands sum exactly in int32. An integer bias has the scale of the input times the
weights. Other quantized operands, such as int16 inputs or the 8-bit weights of a float model, are
computed in float32.

The 8-bit kernels need constant weights, and one constant zero point for each operand. Any other
zero point is made up for afterwards:

    Σ (a - za)(b - zb) = Σ a·(b - zb) - za·Σ (b - zb)
    Σ a·(b - zb) = Σ a·b - zb·Σ a
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowengine.layers import numbers
from flowengine.layers.creation import constant, zeros
from flowengine.layers.graph import Value
from flowengine.layers.indexing import gather
from flowengine.layers.known import known_array, settled
from flowengine.layers.movement import expand, view
from flowengine.layers.numbers import real, relabelled, stored
from flowengine.layers.padding import padded
from flowengine.layers.reduction import reduce_sum
from flowengine.layers.terms import trace
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.quant import Quant
from flowengine.ops.types import FLOAT32, INT32, Array, DType, is_byte, may_equal, require
from flowengine.ops.window import Window

_BIAS_SCALE_TOLERANCE = 1e-3


class Operands(NamedTuple):
    """The operands of a product or a convolution, as floats, integers or plain 8-bit codes.

    For codes, `unit` is the scale of their sums: one, or one for each output channel.
    """

    x: Value
    weights: Value
    bias: Value | None
    zero_points: tuple[int, int] = (0, 0)
    unit: Array | None = None

    @property
    def sum_dtype(self) -> DType:
        return self.x.dtype if self.unit is None else INT32

    def matrix_sums(self) -> Value:
        if self.unit is None:
            sums = matmul(self.x, self.weights)
        else:
            sums = matrix_sums(self.x, self._zero(0), self.weights, self._zero(1))
        return sums if self.bias is None else sums + self.bias

    def window_sums(self, op: Conv) -> Value:
        if self.unit is None:
            return _convolved(op, self.x, self.weights, self.bias)
        return window_sums(op, self.x, self._zero(0), self.weights, self._zero(1), self.bias)

    def finish(self, sums: Value, like: Value, quant: Quant | None) -> Value:
        """The sums, in the dtype of `like`."""
        if self.unit is None:
            return stored(sums, like, quant)
        return numbers.requantized(sums, self.unit, like, quant)

    def repeated(self, copies: int, groups: int) -> Operands:
        """The bias and the scales for filters of which each group has `copies` sets."""
        bias, unit = self.bias, self.unit
        if bias is not None:
            each = view(bias, (groups, 1, bias.dims[0] // groups))
            bias = settled(view(expand(each, (copies, 1)), (copies * bias.dims[0],)))
        if unit is not None and unit.size > 1:
            unit = unit.reshape(groups, 1, -1).repeat(copies, 1).ravel()
        return self._replace(bias=bias, unit=unit)

    def _zero(self, operand: int) -> Value:
        return constant(self.x.graph, self.zero_points[operand], INT32)


def operands_of(x: Value, weights: Value, bias: Value | None, filter_axis: int) -> Operands:
    filters = weights.dims[filter_axis]
    require(bias is None or bias.dims == (filters,), f"the bias must have {filters} elements")
    if not (x.quant and weights.quant):
        require(not x.quant, "quantized inputs need quantized weights")
        require(bool(weights.quant) or weights.dtype == x.dtype, "the operands must have one dtype")
        return Operands(real(x), real(weights), bias and real(bias))

    require(
        weights.quant.axis in (None, filter_axis),
        "the weights' scales must be one for each output channel",
    )
    unit = numbers.scale_of(x.quant) * weights.quant.scales().astype(float).ravel()
    if bias is not None:
        require(
            bias.dtype.kind == "i" and bias.dtype.itemsize >= 4, "the bias must be int32 or int64"
        )
        fits = not bias.quant or np.allclose(bias.quant.scale, unit, _BIAS_SCALE_TOLERANCE, 0)
        require(fits, "the bias must have the scale of the input times the weights")
    if not (is_byte(x.dtype) and is_byte(weights.dtype)):
        scales = x.graph.constant(unit.astype(FLOAT32))
        return Operands(
            real(x), real(weights), bias and trace(lambda b, s: b.cast(FLOAT32) * s, bias, scales)
        )
    require(bias is None or bias.dtype == INT32, "the bias of 8-bit operands must be int32")
    zero_points = x.quant.zero_point, weights.quant.zero_point
    return Operands(x, weights, bias and relabelled(bias, None), zero_points, unit)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`, of floats or of 32 or 64-bit integers."""
    return _as_matrices(lambda left, right: a.graph.emit(MatMul(None), left, right), a, b)


def matrix_sums(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """`matmul` of 8-bit codes. The zero points broadcast, and do not vary along the depth."""
    graph = a.graph

    def multiply(left: Value, right: Value) -> Value:
        if right.data is None:
            return matmul(_centred(left, a_zero), _centred(right, b_zero))
        za, zb = _uniform(a_zero), _uniform(b_zero)
        sums = graph.emit(MatMul(None, (za or 0, zb or 0)), left, right)
        if zb is None:
            rows = reduce_sum(_centred(left, constant(graph, za or 0)), -1, keep_dims=True)
            sums = _less_product(sums, b_zero, rows)
        if za is None:
            columns = constant(graph, right.data.sum(-2, INT32, keepdims=True))
            depth = constant(graph, right.data.shape[-2], INT32)
            sums = _less_product(sums, a_zero, _less_product(columns, b_zero, depth))
        return sums

    require(is_byte(a.dtype) and is_byte(b.dtype), "the operands must have 8 bits")
    _require_shared(a, a_zero, a.rank - 1)
    _require_shared(b, b_zero, max(b.rank - 2, 0))
    return _as_matrices(multiply, a, settled(b))


def integer_convolution(
    x: Value,
    x_zero: Value,
    weights: Value,
    w_zero: Value,
    bias: Value | None,
    window: Window,
    groups: int,
) -> Value:
    """The int32 sums of channels-last 8-bit codes, whose zero points are tensors."""
    return window_sums(Conv(None, window, groups), x, x_zero, weights, w_zero, bias)


def window_sums(
    op: Conv, x: Value, x_zero: Value, weights: Value, w_zero: Value, bias: Value | None
) -> Value:
    """`x_zero` is one number, and `w_zero` broadcasts against the weights."""
    require(is_byte(x.dtype) and is_byte(weights.dtype), "the operands must have 8 bits")
    graph, weights, za, zb = x.graph, settled(weights), _uniform(x_zero), _uniform(w_zero)
    if weights.data is None:
        return _convolved(op, _centred(x, x_zero), _centred(weights, w_zero), bias)
    if zb is None:
        nought, (filters, *kernel) = constant(graph, 0, weights.dtype), weights.data.shape
        ones = constant(graph, np.ones((op.groups, *kernel), weights.dtype))
        sums = window_sums(op, x, x_zero, weights, nought, bias)
        totals = window_sums(op, x, x_zero, ones, nought, None)
        if 1 < op.groups < filters:
            owners = constant(graph, np.arange(filters) // (filters // op.groups))
            totals = gather(totals, owners, axis=-1)
        return _less_product(sums, view(w_zero, w_zero.dims[:1]), totals)
    if za is not None:
        return _convolved(replace(op, zero_points=(za, zb)), x, weights, bias)
    if op.window.padding != op.window.no_padding:
        x = padded(x, ((0, 0), *op.window.padding, (0, 0)), x_zero)
    window = replace(op.window, padding=op.window.no_padding)
    filter_sums = (weights.data.astype(INT32) - zb).sum(tuple(range(1, x.rank)), INT32)
    bias = _less_product(bias or constant(graph, 0, INT32), x_zero, constant(graph, filter_sums))
    return _convolved(replace(op, window=window, zero_points=(0, zb)), x, weights, bias)


def _convolved(op: Conv, x: Value, weights: Value, bias: Value | None) -> Value:
    bias = bias or zeros(x.graph, weights.dims[0], INT32 if is_byte(x.dtype) else x.dtype)
    return x.graph.emit(op, x, weights, bias)


def _as_matrices(multiply: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    """A vector takes part as a matrix of one row or column, and that axis is dropped again."""
    left = view(a, (1, *a.dims), "row") if a.rank == 1 else a
    right = view(b, (*b.dims, 1), "column") if b.rank == 1 else b
    y = multiply(left, right)
    rows = y.dims[-2:-1] if left is a else ()
    columns = y.dims[-1:] if right is b else ()
    return view(y, y.dims[:-2] + rows + columns, "squeeze")


def _centred(codes: Value, zero: Value) -> Value:
    return trace(lambda t, z: t.cast(INT32) - z.cast(INT32), codes, zero)


def _uniform(zero: Value) -> int | None:
    known = known_array(zero)
    return None if known is None or not known.size or np.ptp(known) else int(known.flat[0])


def _less_product(sums: Value, zero: Value, totals: Value) -> Value:
    return trace(lambda t, z, s: t - z.cast(INT32) * s, sums, zero, totals)


def _require_shared(x: Value, zero: Value, depth_axis: int) -> None:
    dims = (*[1] * (x.rank - zero.rank), *zero.dims)
    fits = len(dims) == x.rank > 0 and may_equal(dims[depth_axis], 1)
    fits = fits and all(
        may_equal(n, 1) or may_equal(n, m) for n, m in zip(dims, x.dims, strict=True)
    )
    require(fits, f"zero point {zero.type} does not fit {x.type}, or varies along its depth")
