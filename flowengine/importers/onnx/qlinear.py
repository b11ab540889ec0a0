"""Converters for ONNX's standard integer operators: the QLinear and Integer MatMul and Conv."""

from collections.abc import Sequence
from typing import Any

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.qdq import convolved_codes
from flowengine.importers.onnx.quantization import along, encoded, zero_of
from flowengine.importers.onnx.windows import kernel_of, window_over
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.layers.products import matrix_sums
from flowengine.layers.terms import trace
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import FLOAT32


def scalar(number: Value) -> Value:
    if number.type.size != 1:
        raise UnsupportedError(f"this scale or zero point must be one number, got {number.type}")
    return view(number, ())


def by_rows(numbers: Value) -> Value:
    """One number, one for each row as a vector, or a tensor that broadcasts as it is."""
    if numbers.type.size == 1:
        return view(numbers, ())
    return view(numbers, (*numbers.dims, 1)) if numbers.rank == 1 else numbers


def by_columns(numbers: Value) -> Value:
    return view(numbers, ()) if numbers.type.size == 1 else numbers


def requantized(sums: Value, scales: Sequence[Value], zero_point: Value) -> Value:
    """The scales are those of the two operands and the result, shaped to broadcast."""
    factor = trace(lambda x, w, y: x * w / y, *(cast(s, FLOAT32) for s in scales))
    return encoded(trace(lambda t, f: t.cast(FLOAT32) * f, sums, factor), zero_point)


@converts("MatMulInteger")
def matmul_integer(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = zero_of(node, a_zero, a.dtype), zero_of(node, b_zero, b.dtype)
    return matrix_sums(a, by_rows(a_zero), b, by_columns(b_zero))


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
    scales = by_rows(a_scale), by_columns(b_scale), by_rows(y_scale)
    return requantized(matmul_integer(node, a, b, a_zero, b_zero), scales, by_rows(y_zero))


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
    weights, kernel = kernel_of(x, weights, kernel_shape)
    window = window_over(x.dims, kernel, strides, dilations, pads, auto_pad)
    x_zero = scalar(zero_of(node, x_zero, x.dtype))
    w_zero = along(zero_of(node, w_zero, weights.dtype), weights, 0)
    return convolved_codes(x, x_zero, weights, w_zero, bias, window, group)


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
    scales = scalar(x_scale), along(w_scale, sums, 1), scalar(y_scale)
    return requantized(sums, scales, scalar(y_zero))
