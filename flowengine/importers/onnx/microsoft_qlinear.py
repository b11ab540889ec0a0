"""Converters for the com.microsoft operators of ONNX Runtime's static quantization.

These are QGemm and the QLinear family, which take a scale and a zero point beside each tensor.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from flowengine.importers.onnx import elementwise, pooling, qlinear, tensors
from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, converts
from flowengine.importers.onnx.qlinear import by_columns, matmul_integer, scalar
from flowengine.importers.onnx.quantization import (
    dequantize_linear,
    quantize_linear,
    zero_of,
)
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.movement import transposed
from flowengine.layers.terms import apply
from flowengine.ops.movement import axis_last, inverse
from flowengine.ops.types import FLOAT32, is_byte, require


def _real(node: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize_linear(node, x, scalar(scale), zero)


def _codes(node: Node, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize_linear(node, y, scalar(scale), zero_of(node, zero, like.dtype))


def channels_first(function: Callable[[Value], Value], x: Value, is_last: int) -> Value:
    """Applies a function of channels-first tensors to one whose channels may be last."""
    if not is_last:
        return function(x)
    order = axis_last(x.rank, 1)
    y = function(transposed(x, inverse(order), "from_last"))
    return transposed(y, order, "to_last")


def _of_one(function: Converter) -> Converter:
    """The QLinear form of a unary converter: dequantize, apply, quantize. The passes fuse those."""

    def convert(
        node: Node,
        x: Value,
        x_scale: Value,
        x_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
        *,
        channels_last: int = 0,
        **attributes: Any,
    ) -> Value:
        apply = partial(function, node, **attributes)
        y = channels_first(apply, _real(node, x, x_scale, x_zero), channels_last)
        return _codes(node, y, y_scale, y_zero, x)

    return convert


def _of_two(function: str) -> Converter:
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
        y = apply(function, _real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero))
        return _codes(node, y, y_scale, y_zero, a)

    return convert


def _softmax(node: Node, x: Value, *, opset: int, axis: int = -1) -> Value:
    y: Value = CONVERTERS["Softmax"](replace(node, opset=opset), x, axis=axis)
    return y


converts("com.microsoft.QLinearAdd")(_of_two("add"))
converts("com.microsoft.QLinearMul")(_of_two("mul"))
converts("com.microsoft.QLinearSigmoid")(_of_one(CONVERTERS["Sigmoid"]))
converts("com.microsoft.QLinearLeakyRelu")(_of_one(elementwise.leaky_relu))
converts("com.microsoft.QLinearSoftmax")(_of_one(_softmax))
converts("com.microsoft.QLinearAveragePool")(_of_one(pooling.average_pool))
converts("com.microsoft.QLinearReduceMean")(_of_one(CONVERTERS["ReduceMean"]))


@converts("com.microsoft.QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    node: Node,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
) -> Value:
    """It averages the codes themselves, and dequantizes only the result."""
    require(is_byte(x.dtype), f"needs 8-bit codes, got {x.type}")
    average = partial(pooling.global_average_pool, node)
    codes = channels_first(average, cast(x, FLOAT32), channels_last)
    centred = codes - cast(scalar(zero_of(node, x_zero, x.dtype)), FLOAT32)
    return _codes(node, centred * scalar(x_scale), y_scale, y_zero, x)


@converts("com.microsoft.QLinearConv")
def qlinear_conv(
    node: Node, x: Value, *operands: Any, channels_last: int = 0, **window: Any
) -> Value:
    def convolve(cells: Value) -> Value:
        return qlinear.qlinear_conv(node, cells, *operands, **window)

    return channels_first(convolve, x, channels_last)


@converts("com.microsoft.QLinearConcat")
def qlinear_concat(node: Node, y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    inputs = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    parts = (_codes(node, _real(node, *each), y_scale, y_zero, y_zero) for each in inputs)
    return tensors.concat(node, *parts, axis=axis)


@converts("com.microsoft.QLinearWhere")
def qlinear_where(node: Node, condition: Value, *operands: Value) -> Value:
    require(len(operands) == 8, "it takes 9 inputs")
    y = apply("where", condition, _real(node, *operands[:3]), _real(node, *operands[3:6]))
    return _codes(node, y, operands[6], operands[7], operands[0])


@converts("com.microsoft.QGemm")
def qgemm(
    node: Node,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = (transposed(x, (1, 0)) if turns else x for x, turns in ((a, transA), (b, transB)))
    sums = matmul_integer(node, a, b, a_zero, b_zero)
    sums, scales = (
        sums + c if c else sums,
        (scalar(a_scale) * alpha, by_columns(b_scale)),
    )
    if y_scale is None:
        return cast(sums, FLOAT32) * (scales[0] * scales[1])
    zero = scalar(zero_of(node, y_zero, a.dtype))
    return qlinear.requantized(sums, (*scales, scalar(y_scale)), zero)
