"""Converters for the simple fused operators that ONNX Runtime's optimiser leaves in a model."""

from collections.abc import Sequence
from typing import Any

from flowengine import layers
from flowengine.importers.onnx import named_activations
from flowengine.importers.onnx.convolution import conv
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.normalisation import layer_normalization, rms_normalization
from flowengine.importers.onnx.products import gemm, matmul
from flowengine.layers.conversion import wide
from flowengine.layers.graph import Value
from flowengine.layers.movement import transposed, view
from flowengine.layers.terms import trace
from flowengine.ops.movement import axis_last
from flowengine.ops.sizes import product
from flowengine.ops.types import axis_in, require


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")
@in_float32
def bias_gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    return layers.gelu(x + bias if bias else x)


@converts("com.microsoft.FastGelu")
@in_float32
def fast_gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    return layers.gelu(x + bias if bias else x, approximate=True)


@converts("com.microsoft.QuickGelu")
@in_float32
def quick_gelu(node: Node, x: Value, *, alpha: float = 1.702) -> Value:
    return trace(lambda t: t * (t * alpha).call("sigmoid"), x)


def _activated(y: Value, name: str, parameters: Sequence[float]) -> Value:
    require(bool(name) or not parameters, "it has an activation's parameters, but no activation")
    return named_activations.activation(name, parameters)(y) if name else y


@converts("com.microsoft.FusedConv")
@in_float32
def fused_conv(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = conv(node, x, weights, bias, **window)
    return _activated(y + addend if addend else y, activation, activation_params)


@converts("com.microsoft.FusedGemm")
@in_float32
def fused_gemm(
    node: Node,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    """An activation's second parameter is its beta, or for Selu its gamma."""
    given = [n for n in (activation_beta, activation_gamma) if n is not None]
    if activation_alpha is not None:
        given.insert(0, activation_alpha)
    else:
        require(not given, "attribute 'activation_alpha' is missing")
    return _activated(gemm(node, a, b, c, **attributes), activation, given)


@converts("com.microsoft.BiasSoftmax")
@in_float32
def bias_softmax(
    node: Node, x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1
) -> Value:
    """A row is all the axes from `axis` on, and the bias may have fewer rows than `x`.

    Each of them serves a run of neighbouring rows in an inner broadcast. Otherwise they take turns.
    """
    axis = axis_in(axis, x.rank)
    width, count = product(x.dims[axis:]), product(bias.dims[: axis - x.rank])
    repeats = product(x.dims[:axis]) // count
    if is_inner_broadcast:
        rows = view(x, (count, repeats, width)) + view(bias, (count, 1, width))
    else:
        rows = view(x, (repeats, count, width)) + view(bias, (count, width))
    return view(layers.softmax(rows), x.dims)


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
@in_float32
def fused_matmul(
    node: Node,
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def turned(x: Value, swaps: int, rotates: int) -> Value:
        x = transposed(x, (*range(1, x.rank - 1), 0, x.rank - 1)) if rotates else x
        return transposed(x, axis_last(x.rank, x.rank - 2)) if swaps and x.rank > 1 else x

    y = matmul(node, turned(a, transA, transBatchA), turned(b, transB, transBatchB))
    return y if alpha == 1 else y * alpha


def _with_sum(node: Node, y: Value, total: Value) -> list[Value | None]:
    """The two outputs in between are statistics for training."""
    return [y, None, None, node.rounded(total, y.dtype)]


def _skipped(node: Node, x: Value, skip: Value, bias: Value | None) -> Value:
    total = node.unrounded(x) + node.unrounded(skip)
    return total + wide(bias) if bias else total


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    node: Node,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = _skipped(node, x, skip, bias)
    y = layer_normalization(node, total, scale, shift, epsilon=epsilon)[0]
    return _with_sum(node, node.rounded(y, x.dtype), total)


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    node: Node,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = _skipped(node, x, skip, bias)
    return _with_sum(node, rms_normalization(node, total, scale, epsilon=epsilon), total)
