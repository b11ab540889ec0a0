"""Converters for TFLite's elementwise operators, conversions and reductions."""

import functools
from collections.abc import Callable

import numpy as np

from flowengine import layers
from flowengine.importers.tflite.node import CONVERTERS, Converter, Node, activation, converts
from flowengine.layers.fixed_point import codes_of
from flowengine.layers.from_data import reduce_by_data
from flowengine.layers.graph import Value
from flowengine.layers.numbers import centred, pointwise, real, relabelled, scale_of, stored
from flowengine.layers.reduction import cumulative
from flowengine.layers.terms import Term, apply, compute, trace
from flowengine.ops.types import INT32, is_byte, require

Layer = Callable[..., Value]


def _unary(function: Layer, *arguments: float) -> Converter:
    return lambda node, x: function(x, *arguments, quant=node.quant)


def _binary(function: Layer) -> Converter:
    def convert(node: Node, a: Value, b: Value, *, fused_activation_function: int = 0) -> Value:
        return activation(fused_activation_function)(function(a, b, quant=node.quant))

    return convert


def _predicate(function: Layer) -> Converter:
    return lambda node, a, b: function(a, b)


def _reduction(function: Layer) -> Converter:
    def convert(node: Node, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
        if x.rank and not node.is_fixed(axes):
            reduce = functools.partial(function, keep_dims=True, quant=node.quant)
            return reduce_by_data(reduce, x, axes, 0 if keep_dims else node.length(axes, "axes"))
        chosen = node.integers(axes, "axes") if x.rank else []
        return function(x, chosen, keep_dims=keep_dims, quant=node.quant)

    return convert


def _position(function: Layer) -> Converter:
    def convert(node: Node, x: Value, axis: Value, *, output_type: int = 0) -> Value:
        """`output_type` repeats the output's own."""
        return function(x, node.integer(axis, "an axis"), dtype=node.outputs[0].dtype)

    return convert


for _name in [
    "ABS",
    "CEIL",
    "COS",
    "ELU",
    "EXP",
    "FLOOR",
    "HARD_SWISH",
    "LOG",
    "LOG_SOFTMAX",
    "RELU",
    "RSQRT",
    "SIN",
    "SQRT",
    "SQUARE",
    "TANH",
]:
    CONVERTERS[_name] = _unary(getattr(layers, _name.lower()))
for _name in [
    "EQUAL",
    "GREATER",
    "GREATER_EQUAL",
    "LESS",
    "LESS_EQUAL",
    "LOGICAL_AND",
    "LOGICAL_OR",
    "NOT_EQUAL",
]:
    CONVERTERS[_name] = _predicate(getattr(layers, _name.lower()))
CONVERTERS.update(
    LOGISTIC=_unary(layers.sigmoid),
    RELU6=_unary(layers.bounded_relu, 6),
    RELU_0_TO_1=_unary(layers.bounded_relu, 1),
    RELU_N1_TO_1=_unary(layers.bounded_relu, 1, -1),
    LOGICAL_NOT=lambda node, x: layers.logical_not(x),
    ADD=_binary(layers.add),
    SUB=_binary(layers.subtract),
    MUL=_binary(layers.multiply),
    DIV=_binary(layers.divide),
    POW=_binary(layers.power),
    PRELU=_binary(layers.prelu),
    MAXIMUM=lambda node, a, b: layers.maximum(node.same_codes(a), node.same_codes(b)),
    MINIMUM=lambda node, a, b: layers.minimum(node.same_codes(a), node.same_codes(b)),
    SQUARED_DIFFERENCE=_binary(layers.squared_difference),
    MEAN=_reduction(layers.mean),
    SUM=_reduction(layers.reduce_sum),
    REDUCE_PROD=_reduction(layers.reduce_product),
    REDUCE_MAX=_reduction(layers.reduce_max),
    REDUCE_MIN=_reduction(layers.reduce_min),
    REDUCE_ANY=_reduction(layers.reduce_max),
    REDUCE_ALL=_reduction(layers.reduce_min),
    ARG_MAX=_position(layers.argmax),
    ARG_MIN=_position(layers.argmin),
)


@converts("ADD_N")
def add_n(node: Node, first: Value, *others: Value) -> Value:
    return functools.reduce(layers.add, others, first)


@converts("NEG")
def neg(node: Node, x: Value) -> Value:
    """Like FLOOR_DIV and FLOOR_MOD, it has no quantized form: codes count as plain integers."""
    return layers.neg(relabelled(x, None))


@converts("FLOOR_DIV")
def floor_div(node: Node, a: Value, b: Value) -> Value:
    return layers.floor_divide(relabelled(a, None), relabelled(b, None))


@converts("FLOOR_MOD")
def floor_mod(node: Node, a: Value, b: Value) -> Value:
    return compute(Term.floor_mod, a, b)


@converts("ATAN2")
def atan2(node: Node, y: Value, x: Value) -> Value:
    return pointwise(Term.atan2, y, x)


@converts("BITWISE_XOR")
def bitwise_xor(node: Node, a: Value, b: Value) -> Value:
    return apply("xor", a, b)


@converts("RIGHT_SHIFT")
def right_shift(node: Node, x: Value, count: Value) -> Value:
    """The count is clamped to the positions that the type has."""
    last = 8 * x.dtype.itemsize - 1
    return compute(lambda t, n: t.call("shift_right", n.max(0).min(last)), x, count)


@converts("CUMSUM")
def cumsum(
    node: Node, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    return stored(cumulative(real(x), "add", axis, exclusive, reverse), x, node.quant)


@converts("SIGN")
def sign(node: Node, x: Value) -> Value:
    return compute(Term.sign, x)


@converts("ROUND")
def round_(node: Node, x: Value) -> Value:
    """Ties go to even."""
    return apply("rint", x)


@converts("LEAKY_RELU")
def leaky_relu(node: Node, x: Value, *, alpha: float) -> Value:
    return layers.leaky_relu(x, alpha, quant=node.quant)


@converts("GELU")
def gelu(node: Node, x: Value, *, approximate: bool = False) -> Value:
    return layers.gelu(x, approximate=approximate, quant=node.quant)


@converts("SOFTMAX")
def softmax(node: Node, x: Value, *, beta: float) -> Value:
    """The probabilities of int8 scores may be int16."""
    if not (x.quant and node.quant):
        return layers.softmax(x, beta=beta, quant=node.quant)
    return layers.quantize(layers.softmax(real(x), beta=beta), node.quant, node.outputs[0].dtype)


@converts("SELECT_V2")
def select_v2(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return layers.select(condition, node.same_codes(a), node.same_codes(b))


@converts("SELECT")
def select(node: Node, condition: Value, a: Value, b: Value) -> Value:
    """Here a vector of conditions runs along the first axis."""
    if condition.rank == 1:
        condition = layers.reshape(condition, (*condition.dims, *[1] * a.rank)[: a.rank])
    return select_v2(node, condition, a, b)


@converts("CAST")
def cast(node: Node, x: Value) -> Value:
    """Floats that an integer type cannot hold go to its nearest end, and NaN to its highest."""
    x, dtype = relabelled(x, None), node.outputs[0].dtype
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return layers.cast(x, dtype)
    limits = np.iinfo(dtype)

    def saturated(t: Term) -> Term:
        fits = t < limits.max + 1  # a power of two, which unlike the limit is an exact float
        return t.max(limits.min).where(fits, 0).cast(dtype).where(fits, limits.max)

    return trace(saturated, real(x))


@converts("QUANTIZE")
def quantize(node: Node, x: Value) -> Value:
    """LiteRT's kernels all rescale wide codes in fixed point. They disagree about bytes."""
    require(node.quant is not None, "the output has no scale")
    assert node.quant is not None
    dtype = node.outputs[0].dtype
    is_wide = x.dtype in (np.int16, INT32) or (is_byte(x.dtype) and dtype == INT32)
    if not (x.quant and is_wide and x.quant.axis is node.quant.axis is None):
        return layers.quantize(x, node.quant, dtype)
    ratio = scale_of(x.quant) / scale_of(node.quant)
    return codes_of(trace(lambda codes: centred(codes, x.quant), x), ratio, dtype, node.quant)


@converts("DEQUANTIZE")
def dequantize(node: Node, x: Value) -> Value:
    dtype = node.outputs[0].dtype
    require(dtype.kind == "f", f"the output must be a float, got {dtype}")
    return layers.dequantize(x, dtype)


@converts("FAKE_QUANT")
def fake_quant(node: Node, x: Value, *, min: float, max: float, num_bits: int) -> Value:
    """Unlike the layer, it gives real numbers again, on a grid that is nudged to include 0."""
    require(min < max and 2 <= num_bits <= 16, "the range or the number of bits is invalid")
    top = 2**num_bits - 1
    # In float32, since a symmetric range puts 0 midway between two steps, where rounding decides.
    step = (np.float32(max) - np.float32(min)) / np.float32(top)
    scale, zero = float(step), float(-np.float32(min) / step)
    low = -scale * float(np.clip(np.floor(zero + 0.5), 0, top))
    steps = (layers.bounded_relu(x, low + top * scale, low) - low) / scale
    return layers.linear(layers.floor(steps + 0.5), scale, low)
