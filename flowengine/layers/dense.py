"""Convolutions and matrix products.

With two 8-bit operands they sum in int32, and requantize as they store. An integer bias has the
scale of the input times the weights. Other quantized operands, such as int16 inputs or the 8-bit
weights of a float model, are computed in float32.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowengine.layers import host, indexing, numbers
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import (
    Layout,
    Shape,
    as_dims,
    channel_axis,
    channels_last,
    pad,
    reshape,
    reverse,
    transpose,
)
from flowengine.layers.numbers import real, stored
from flowengine.layers.spatial import PaddingOption, PerAxis, window_for
from flowengine.layers.terms import trace
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.movement import axis_last, inverse
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import evaluate, maximum
from flowengine.ops.types import FLOAT32, INT32, Array, broadcast_dims, is_byte, may_equal, require
from flowengine.ops.window import Window

_BIAS_SCALE_TOLERANCE = 1e-3


class _Operands(NamedTuple):
    """The operands of a MatMul or Conv, converted to what the op takes.

    If `unit` is set, the op's sums are integers, and `unit` is their scale.
    """

    x: Value
    weights: Value
    bias: Value | None
    zero_points: tuple[int, int] = (0, 0)
    unit: Array | None = None

    def finish(self, sums: Value, like: Value, quant: Quant | None) -> Value:
        if self.unit is None:
            return stored(sums, like, quant)
        return numbers.requantized(sums, self.unit, like, quant)


def _operands(x: Value, weights: Value, bias: Value | None, filter_axis: int) -> _Operands:
    filters = weights.dims[filter_axis]
    require(bias is None or bias.dims == (filters,), f"the bias must have {filters} elements")
    if not (x.quant and weights.quant):
        require(not x.quant, "quantized inputs need quantized weights")
        require(bool(weights.quant) or weights.dtype == x.dtype, "the operands must have one dtype")
        return _Operands(real(x), real(weights), bias and real(bias))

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
        return _Operands(
            real(x), real(weights), bias and trace(lambda b, s: b.cast(FLOAT32) * s, bias, scales)
        )
    require(bias is None or bias.dtype == INT32, "the bias of 8-bit operands must be int32")
    bias = bias and numbers.relabelled(bias, None)
    if weights.data is not None:
        return _Operands(x, weights, bias, (x.quant.zero_point, weights.quant.zero_point), unit)
    # The 8-bit kernels pack their weights at load, so these go through the int32 ones.
    a, b = (trace(lambda t, v=v: numbers.centred(t, v.quant), v) for v in (x, weights))
    return _Operands(a, b, bias, (0, 0), unit)


def _convolve(
    x: Value, weights: Value, bias: Value | None, window: Window, groups: int, quant: Quant | None
) -> Value:
    given = _operands(x, weights, bias, 0)
    dtype = given.x.dtype if given.unit is None else INT32
    bias = given.bias or x.graph.constant(np.zeros(evaluate(weights.dims[0], {}), dtype))
    sums = x.graph.emit(Conv(None, window, groups, given.zero_points), given.x, given.weights, bias)
    return given.finish(sums, x, quant)


def _filters(weights: Value, layout: str, rank: int) -> tuple[Value, tuple[int, ...]]:
    """The weights with their input channels last, and their kernel's size."""
    require(
        weights.rank == rank and weights.type.is_static,
        f"the weights must have a fixed shape of rank {rank}",
    )
    if channel_axis(layout) == 1:
        weights = transpose(weights, axis_last(rank, 1))
    return weights, weights.type.shape_at({})[1:-1]


@layer
def convolution2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    groups: int = 1,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are OHWI, or in the NCHW layout OIHW."""
    weights, kernel = _filters(weights, layout, 4)

    def convolve(y: Value) -> Value:
        return _convolve(
            y, weights, bias, window_for(y, kernel, stride, dilation, padding), groups, quant
        )

    return channels_last(convolve, x, layout)


@layer
def convolution3d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The input is NDHWC, and the weights are ODHWI."""
    weights, kernel = _filters(weights, "NHWC", 5)
    require(x.rank == 5, "the input must have rank 5")
    return _convolve(x, weights, bias, window_for(x, kernel, stride, dilation, padding), 1, quant)


@layer
def depthwise_convolution2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are 1HWO in both layouts. O is the input's channels times the multiplier."""
    require(
        weights.rank == 4 and weights.dims[0] == 1, "the weights must be (1, height, width, out)"
    )
    weights, kernel = _filters(transpose(weights, (3, 1, 2, 0)), "NHWC", 4)

    def convolve(y: Value) -> Value:
        groups = y.dims[-1]
        require(isinstance(groups, int), "the number of channels must be fixed")
        window = window_for(y, kernel, stride, dilation, padding)
        return _convolve(y, weights, bias, window, evaluate(groups, {}), quant)

    return channels_last(convolve, x, layout)


@layer
def transpose_convolution2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    output_size: Shape | None = None,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are as for `convolution2d`. Padding is cut off the result.

    "same" makes the result `stride` times the input, unless `output_size` says (height, width).
    """
    weights, kernel = _filters(weights, layout, 4)

    def convolve(y: Value) -> Value:
        window = window_for(y, kernel, stride, dilation, padding)
        batch, *extents, channels = y.dims
        parts = zip(extents, window.strides, window.reach, window.padding, strict=True)
        sizes = [
            n * s if padding == "same" else (n - 1) * s + r - a - b for n, s, r, (a, b) in parts
        ]
        sizes = sizes if output_size is None else list(as_dims(output_size, x))
        require(len(sizes) == 2, "output_size must be (height, width)")
        window = window.padded_same(tuple(sizes)) if padding == "same" else window

        inputs = window.output_dims((batch, *sizes, channels))
        require(
            all(map(may_equal, inputs, extents)), f"an output of {sizes} does not fit the input"
        )

        # It is a convolution with the flipped kernel, over an input with zeros between its pixels.
        down, across = window.strides
        cells = reshape(y, (batch, extents[0], 1, extents[1], 1, channels))
        cells = pad(cells, [(0, 0), (0, 0), (0, down - 1), (0, 0), (0, across - 1), (0, 0)])
        spread = reshape(cells, (batch, extents[0] * down, extents[1] * across, channels))
        pads, starts = [], []
        for extent, size, reach, (cut, _) in zip(
            spread.dims[1:], sizes, window.reach, window.padding, strict=False
        ):
            pads.append((maximum(reach - 1 - cut, 0), maximum(size + cut - extent, 0)))
            starts.append(maximum(cut - (reach - 1), 0))
        plain = replace(window, strides=(1, 1), padding=tuple(pads))
        result = _convolve(spread, reverse(weights, (1, 2)), bias, plain, 1, quant)
        return indexing.slice(result, (0, *starts, 0), (-1, *sizes, -1))

    return channels_last(convolve, x, layout)


def _multiply(a: Value, b: Value, bias: Value | None = None) -> tuple[Value, _Operands]:
    require(min(a.rank, b.rank) >= 2, "both operands must have at least two axes")
    given = _operands(a, b, bias, b.rank - 1)
    sums = a.graph.emit(MatMul(None, given.zero_points), given.x, given.weights)
    return sums if given.bias is None else sums + given.bias, given


@layer
def fully_connected(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are (out, in). An input with another last extent is cut into rows of `in`."""
    require(weights.rank == 2, "the weights must be (out, in)")
    if x.rank < 2 or not may_equal(x.dims[-1], weights.dims[1]):
        x = reshape(x, (-1, weights.dims[1]))
    sums, given = _multiply(x, transpose(weights, (1, 0)), bias)
    return given.finish(sums, x, quant)


@layer
def batch_matmul(
    x: Value,
    y: Value,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    adjoint_x: bool = False,
    adjoint_y: bool = False,
    layout: str | None = None,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """Multiplies the last two axes, or in a channels-last layout the two before the last.

    The other axes are aligned on the right, and broadcast. An adjoint is the adjugate.
    """
    layouts = (None, "NCHW", "NCDHW", "NHWC", "NDHWC")
    require(layout in layouts, f"layout must be one of {layouts}")
    matrices_last = layout is None or not layout.endswith("C")

    def prepared(operand: Value, transposed: bool, adjoint: bool) -> Value:
        require(not (transposed and adjoint), "an operand cannot be both transposed and adjoint")
        require(operand.rank >= 3 - matrices_last, "an operand has too few axes for the layout")
        order = list(range(operand.rank) if matrices_last else _channels_forward(operand.rank))
        order[-2:] = order[:-3:-1] if transposed else order[-2:]
        operand = transpose(operand, order)
        return host.adjugate(real(operand)) if adjoint else operand

    a, b = prepared(x, transpose_x, adjoint_x), prepared(y, transpose_y, adjoint_y)
    sums, given = _multiply(*(map(real, (a, b)) if adjoint_x or adjoint_y else (a, b)))
    result = given.finish(sums, x, quant)
    return result if matrices_last else transpose(result, inverse(_channels_forward(result.rank)))


def _channels_forward(rank: int) -> tuple[int, ...]:
    return (*range(rank - 3), rank - 1, rank - 3, rank - 2)


@layer
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """alpha * a @ b + beta * c"""
    y, given = _multiply(a, b)
    if given.unit is not None:
        y = trace(
            lambda t, unit: t.cast(FLOAT32) * unit, y, a.graph.constant(given.unit.astype(FLOAT32))
        )
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        fits = c.rank <= y.rank and all(map(may_equal, broadcast_dims([y.dims, c.dims]), y.dims))
        require(fits, "c must broadcast to the shape of the product")
        y = y + (real(c) if beta == 1 else real(c) * beta)
    return stored(y, a, quant)
