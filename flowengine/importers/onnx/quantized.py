"""Converters for ONNX's quantized operators. Their ties round to even.

Scales and zero points are operands here, not parts of a type. Where the weights and the zero
points are constants, a product runs in the 8-bit kernels, and otherwise in int32.
"""

from collections.abc import Callable, Sequence

import numpy as np

from flowengine.importers.onnx.arithmetic import multiply_matrices
from flowengine.importers.onnx.neural import convolution_window, convolve
from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.graph import Value
from flowengine.layers.terms import Term
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import evaluate
from flowengine.ops.types import FLOAT32, INT32, DType, axis_in, is_byte, may_equal, require

_ROUNDER = 1.5 * 2**23  # a float32 this large has no bits for a fraction


def _along(node: Node, numbers: Value, like: Value, axis: int) -> Value:
    """One number, or one for each slice of `like` along `axis`, shaped to broadcast."""
    if numbers.type.size == 1:
        return node.reshape(numbers, ())
    if numbers.rank > 1:
        raise UnsupportedError(f"a scale or zero point may vary along one axis, got {numbers.type}")
    axis = axis_in(axis, like.rank)
    fits = may_equal(numbers.dims[0], like.dims[axis])
    require(fits, f"{numbers.type} does not fit axis {axis} of {like.type}")
    return node.reshape(numbers, (*numbers.dims, *[1] * (like.rank - 1 - axis)))


def _refuse_blocks(block_size: int) -> None:
    if block_size:
        raise UnsupportedError("blocked quantization is not supported")


def _scalar(node: Node, number: Value) -> Value:
    if number.type.size != 1:
        raise UnsupportedError(f"this scale or zero point must be one number, got {number.type}")
    return node.reshape(number, ())


def _zero(node: Node, given: Value | None, dtype: DType) -> Value:
    require(given is None or given.dtype == dtype, f"the zero point must be {dtype}")
    return given or node.constant(0, dtype)


def _encoded(steps: Term, zero_point: Term) -> Term:
    require(zero_point.dtype.kind in "iu" and zero_point.dtype.itemsize <= 2, "codes are integers")
    limits, zero = np.iinfo(zero_point.dtype), zero_point.cast(FLOAT32)
    bounded = steps.max(float(limits.min) - zero).min(float(limits.max) - zero)
    return (bounded + _ROUNDER - _ROUNDER + zero).cast(zero_point.dtype)


def _centred(codes: Term, zero_point: Term) -> Term:
    return codes.cast(INT32) - zero_point.cast(INT32)


@converts("QuantizeLinear")
def quantize_linear(
    node: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    """`saturate` concerns only 8-bit floats."""
    _refuse_blocks(block_size)
    if scale.dtype != FLOAT32:
        raise UnsupportedError(f"scales of {scale.dtype} are not supported")
    usual = zero_point.dtype if zero_point else np.dtype("uint8")
    zero = _zero(node, zero_point, dtype_of(output_dtype) if output_dtype else usual)
    operands = (_along(node, numbers, x, axis) for numbers in (scale, zero))
    return node.trace(lambda t, s, z: _encoded(t.cast(FLOAT32) / s, z), x, *operands)


@converts("DequantizeLinear")
def dequantize_linear(
    node: Node,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
) -> Value:
    def real(codes: Term, step: Term, zero: Term) -> Term:
        return (_centred(codes, zero).cast(FLOAT32) * step.cast(FLOAT32)).cast(scale.dtype)

    _refuse_blocks(block_size)
    require(x.dtype.kind in "iu" and x.dtype.itemsize <= 4, f"{x.dtype} holds no codes")
    operands = (_along(node, n, x, axis) for n in (scale, _zero(node, zero_point, x.dtype)))
    return node.trace(real, x, *operands)


def _integer_operands(
    node: Node, x: Value, x_zero: Value, weights: Value, w_zero: Value, filter_axis: int
) -> tuple[Value, Value, tuple[int, int]]:
    """The operands of an integer product, and the zero points that it has yet to subtract."""
    require(is_byte(x.dtype) and is_byte(weights.dtype), "the operands must have 8 bits")
    x_zero = _scalar(node, _zero(node, x_zero, x.dtype))
    w_zero = _along(node, _zero(node, w_zero, weights.dtype), weights, filter_axis)
    if weights.data is None or x_zero.data is None or w_zero.data is None or np.ptp(w_zero.data):
        return node.trace(_centred, x, x_zero), node.trace(_centred, weights, w_zero), (0, 0)
    return x, weights, (int(x_zero.data), int(w_zero.data.flat[0]))


def _requantized(
    node: Node, sums: Value, scales: Sequence[Value], zero_point: Value, filter_axis: int
) -> Value:
    x_scale, w_scale, y_scale = (node.cast(scale, FLOAT32) for scale in scales)
    w_scale = _along(node, w_scale, sums, filter_axis)
    factor = node.trace(
        lambda x, w, y: x * w / y, _scalar(node, x_scale), w_scale, _scalar(node, y_scale)
    )
    zero = _scalar(node, zero_point)
    return node.trace(lambda t, f, z: _encoded(t.cast(FLOAT32) * f, z), sums, factor, zero)


@converts("QLinearConv")
def qlinear_conv(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = convolution_window(x, weights, kernel_shape, strides, dilations, pads, auto_pad)
    bias = bias or node.constant(np.zeros(evaluate(weights.dims[0], {})), INT32)
    x, weights, zero_points = _integer_operands(node, x, x_zero, weights, w_zero, 0)
    sums = convolve(node, Conv(None, window, group, zero_points), x, weights, bias)
    return _requantized(node, sums, (x_scale, w_scale, y_scale), y_zero, 1)


@converts("QLinearMatMul")
def qlinear_matmul(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    a, b, zero_points = _integer_operands(node, a, a_zero, b, b_zero, -1)
    sums = multiply_matrices(node, MatMul(None, zero_points), a, b)
    return _requantized(node, sums, (a_scale, b_scale, y_scale), y_zero, -1)


def _qlinear(function: str) -> Callable[..., Value]:
    def convert(
        node: Node,
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        x = dequantize_linear(node, a, _scalar(node, a_scale), a_zero)
        y = dequantize_linear(node, b, _scalar(node, b_scale), b_zero)
        zero = _zero(node, y_zero, a.dtype)
        return quantize_linear(node, node.apply(function, x, y), _scalar(node, y_scale), zero)

    return convert


converts("com.microsoft.QLinearAdd")(_qlinear("add"))
converts("com.microsoft.QLinearMul")(_qlinear("mul"))
