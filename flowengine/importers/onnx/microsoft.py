"""Converters for the com.microsoft operators that ONNX Runtime's quantizers write."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flowengine.importers.onnx import elementwise, pooling, qlinear, recurrent, tensors
from flowengine.importers.onnx.node import CONVERTERS, C, Converter, Node, converts, in_float32
from flowengine.importers.onnx.products import matmul
from flowengine.importers.onnx.qlinear import by_columns, matmul_integer, scalar
from flowengine.importers.onnx.quantization import (
    dequantize_linear,
    dynamic_quantize_linear,
    quantize_linear,
    zero_of,
)
from flowengine.layers.graph import Value
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import axis_last, inverse
from flowengine.ops.types import FLOAT32, INT32, require


def _registers(operator: str) -> Callable[[C], C]:
    return converts(f"com.microsoft.{operator}")


def _real(node: Node, x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize_linear(node, x, scalar(node, scale), zero)


def _codes(node: Node, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return quantize_linear(node, y, scalar(node, scale), zero_of(node, zero, like.dtype))


def _channels_first(
    node: Node, function: Callable[[Value], Value], x: Value, is_last: int
) -> Value:
    if not is_last:
        return function(x)
    order = axis_last(x.rank, 1)
    y = function(node.transpose(x, inverse(order), "from_last"))
    return node.transpose(y, order, "to_last")


def _of_one(function: Converter) -> Converter:
    """The operator between a DequantizeLinear and a QuantizeLinear, which fuse into its kernel."""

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
        y = _channels_first(node, apply, _real(node, x, x_scale, x_zero), channels_last)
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
        y = node.apply(function, _real(node, a, a_scale, a_zero), _real(node, b, b_scale, b_zero))
        return _codes(node, y, y_scale, y_zero, a)

    return convert


def _softmax(node: Node, x: Value, *, opset: int, axis: int = -1) -> Value:
    y: Value = CONVERTERS["Softmax"](replace(node, opset=opset), x, axis=axis)
    return y


_registers("QLinearAdd")(_of_two("add"))
_registers("QLinearMul")(_of_two("mul"))
_registers("QLinearSigmoid")(_of_one(CONVERTERS["Sigmoid"]))
_registers("QLinearLeakyRelu")(_of_one(elementwise.leaky_relu))
_registers("QLinearSoftmax")(_of_one(_softmax))
_registers("QLinearAveragePool")(_of_one(pooling.average_pool))
_registers("QLinearGlobalAveragePool")(_of_one(pooling.global_average_pool))
_registers("QLinearReduceMean")(_of_one(CONVERTERS["ReduceMean"]))


@_registers("QLinearConv")
def qlinear_conv(
    node: Node, x: Value, *operands: Any, channels_last: int = 0, **window: Any
) -> Value:
    def convolve(cells: Value) -> Value:
        return qlinear.qlinear_conv(node, cells, *operands, **window)

    return _channels_first(node, convolve, x, channels_last)


@_registers("QLinearConcat")
def qlinear_concat(node: Node, y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    inputs = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    parts = (_codes(node, _real(node, *each), y_scale, y_zero, y_zero) for each in inputs)
    return tensors.concat(node, *parts, axis=axis)


@_registers("QLinearWhere")
def qlinear_where(node: Node, condition: Value, *operands: Value) -> Value:
    require(len(operands) == 8, "it takes 9 inputs")
    y = node.apply("where", condition, _real(node, *operands[:3]), _real(node, *operands[3:6]))
    return _codes(node, y, operands[6], operands[7], operands[0])


@_registers("QGemm")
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
    a, b = (node.transpose(x, (1, 0)) if turns else x for x, turns in ((a, transA), (b, transB)))
    sums = matmul_integer(node, a, b, a_zero, b_zero)
    sums, scales = (
        sums + c if c else sums,
        (scalar(node, a_scale) * alpha, by_columns(node, b_scale)),
    )
    if y_scale is None:
        return node.cast(sums, FLOAT32) * (scales[0] * scales[1])
    zero = scalar(node, zero_of(node, y_zero, a.dtype))
    return qlinear.requantized(node, sums, (*scales, scalar(node, y_scale)), zero)


@_registers("MatMulIntegerToFloat")
def matmul_integer_to_float(
    node: Node,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    unit = node.wide(qlinear.by_rows(node, a_scale)) * node.wide(by_columns(node, b_scale))
    y = node.cast(matmul_integer(node, a, b, a_zero, b_zero), FLOAT32) * unit
    return node.cast(y + node.wide(bias) if bias else y, a_scale.dtype)


@_registers("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    node: Node,
    a: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(node, a)
    return matmul_integer_to_float(node, codes, b, scale, b_scale, zero, b_zero, bias)


@_registers("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(node: Node, x: Value, *operands: Any, **attributes: Any) -> list[Value]:
    """The weights are dequantized. The activations, which it would round to 8 bits, stay exact."""
    require(len(operands) == 11, "it takes 12 inputs")
    w, r, *usual, w_scale, w_zero, r_scale, r_zero = operands

    def weights(codes: Value, scale: Value, zero: Value) -> Value:
        step, centre = (
            node.reshape(n, (n.dims[0], 1, n.type.size // n.dims[0])) for n in (scale, zero)
        )
        real = node.cast(node.cast(codes, INT32) - node.cast(centre, INT32), FLOAT32) * step
        return node.transpose(real, (0, 2, 1))

    matrices = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return recurrent.lstm(node, x, *matrices, *usual, **attributes)


@_registers("MatMulNBits")
@in_float32
def matmul_n_bits(
    node: Node,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """The weights are dequantized at load. `accuracy_level` allows less precision than that has."""
    packed, steps = node.array(b), node.array(scales)
    centres = np.array(2 ** (bits - 1), FLOAT32) if zeros is None else node.array(zeros)
    if packed is None or steps is None or centres is None or groups is not None or 8 % bits:
        raise UnsupportedError(
            "only constant weights of 2, 4 or 8 bits are supported, without g_idx"
        )

    def unpacked(data: Any) -> Any:
        fields = data.reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
        return fields.reshape(N, -1).astype(FLOAT32)

    steps = steps.reshape(N, -1, 1)
    if zeros is not None:
        rows = unpacked(centres) if centres.dtype == np.uint8 else centres.reshape(N, -1)
        centres = rows[:, : steps.shape[1], None]
    weights = ((unpacked(packed).reshape(N, -1, block_size) - centres) * steps).reshape(N, -1)
    y = matmul(node, a, node.constant(weights[:, :K].T))
    return y + bias if bias else y
