"""Converters for ONNX's standard integer operators: the QLinear and Integer MatMul and Conv."""

from collections.abc import Sequence
from typing import Any

from flowengine.importers.onnx.integer_sums import matrix_sums, window_sums
from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.quantization import along, encoded, zero_of
from flowengine.importers.onnx.windows import kernel_of, window_over
from flowengine.layers.graph import Value
from flowengine.ops.dense import Conv
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import FLOAT32


def scalar(node: Node, number: Value) -> Value:
    if number.type.size != 1:
        raise UnsupportedError(f"this scale or zero point must be one number, got {number.type}")
    return node.reshape(number, ())


def by_rows(node: Node, numbers: Value) -> Value:
    """One number, one for each row as a vector, or a tensor that broadcasts as it is."""
    if numbers.type.size == 1:
        return node.reshape(numbers, ())
    return node.reshape(numbers, (*numbers.dims, 1)) if numbers.rank == 1 else numbers


def by_columns(node: Node, numbers: Value) -> Value:
    return node.reshape(numbers, ()) if numbers.type.size == 1 else numbers


def requantized(node: Node, sums: Value, scales: Sequence[Value], zero_point: Value) -> Value:
    """The scales are those of the two operands and the result, shaped to broadcast."""
    factor = node.trace(lambda x, w, y: x * w / y, *(node.cast(s, FLOAT32) for s in scales))
    return encoded(node, node.trace(lambda t, f: t.cast(FLOAT32) * f, sums, factor), zero_point)


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = zero_of(node, a_zero, a.dtype), zero_of(node, b_zero, b.dtype)
    return matrix_sums(node, a, by_rows(node, a_zero), b, by_columns(node, b_zero))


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
    scales = by_rows(node, a_scale), by_columns(node, b_scale), by_rows(node, y_scale)
    return requantized(
        node, matmul_integer(node, a, b, a_zero, b_zero), scales, by_rows(node, y_zero)
    )


@converts("ConvInteger")
def conv_integer(
    node: Node,
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """Only QLinearConv gives it a bias."""
    kernel = kernel_of(x, weights, kernel_shape)
    op = Conv(None, window_over(x.dims, kernel, strides, dilations, pads, auto_pad), group)
    x_zero = scalar(node, zero_of(node, x_zero, x.dtype))
    w_zero = along(node, zero_of(node, w_zero, weights.dtype), weights, 0)
    return window_sums(node, op, x, x_zero, weights, w_zero, bias)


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
    **window: Any,
) -> Value:
    sums = conv_integer(node, x, weights, x_zero, w_zero, bias, **window)
    scales = scalar(node, x_scale), along(node, w_scale, sums, 1), scalar(node, y_scale)
    return requantized(node, sums, scales, scalar(node, y_zero))
