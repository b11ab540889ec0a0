"""Converters for the com.microsoft operators of ONNX Runtime's dynamic quantization.

Their weights are quantized in the file, their activations in each run. Their results are floats.
"""

from typing import Any

from flowengine.importers.onnx import qlinear, recurrent
from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.qlinear import by_columns, matmul_integer
from flowengine.importers.onnx.quantization import (
    dynamic_quantize_linear,
)
from flowengine.layers.conversion import cast, wide
from flowengine.layers.graph import Value
from flowengine.layers.movement import transposed, view
from flowengine.ops.types import FLOAT32, INT32, require


@converts("com.microsoft.MatMulIntegerToFloat")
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
    unit = wide(qlinear.by_rows(a_scale)) * wide(by_columns(b_scale))
    y = cast(matmul_integer(node, a, b, a_zero, b_zero), FLOAT32) * unit
    return cast(y + wide(bias) if bias else y, a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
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


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(node: Node, x: Value, *operands: Any, **attributes: Any) -> list[Value]:
    """The weights are dequantized. The activations, which it would round to 8 bits, stay exact."""
    require(len(operands) == 11, "it takes 12 inputs")
    w, r, *usual, w_scale, w_zero, r_scale, r_zero = operands

    def weights(codes: Value, scale: Value, zero: Value) -> Value:
        step, centre = (view(n, (n.dims[0], 1, n.type.size // n.dims[0])) for n in (scale, zero))
        real = cast(cast(codes, INT32) - cast(centre, INT32), FLOAT32) * step
        return transposed(real, (0, 2, 1))

    matrices = weights(w, w_scale, w_zero), weights(r, r_scale, r_zero)
    return recurrent.lstm(node, x, *matrices, *usual, **attributes)
