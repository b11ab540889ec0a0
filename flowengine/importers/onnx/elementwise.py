"""Converters for ONNX's arithmetic, logic and activations."""

import functools
import math

import ml_dtypes
import numpy as np

from flowengine import layers
from flowengine.importers.onnx.node import CONVERTERS, Converter, Node, converts, in_float32
from flowengine.layers import strings
from flowengine.layers.conversion import cast, wide
from flowengine.layers.graph import Value
from flowengine.layers.known import known_number
from flowengine.layers.movement import view
from flowengine.layers.terms import Term, apply, compute, trace
from flowengine.layers.text import AnyTensor
from flowengine.ops.types import FLOAT32, FLOAT64, INT64, require

_EXACT_IN_FLOAT32 = 2**24


def _direct(function: str) -> Converter:
    return in_float32(lambda node, *inputs: apply(function, *inputs))


def _exact(function: str, order: int = 1) -> Converter:
    """Converts a discontinuous function, which must see a narrow float after its rounding."""
    return lambda node, *inputs: apply(function, *inputs[::order])


def _variadic(function: str) -> Converter:
    return in_float32(
        lambda node, *inputs: functools.reduce(functools.partial(apply, function), inputs)
    )


_SAME_NAME = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cos Cosh Div Erf Exp Expm1 Log Log1p
Mul Neg Not Or Sigmoid Sin Sinh Sqrt Sub Tan Tanh Xor"""
CONVERTERS.update({operator: _direct(operator.lower()) for operator in _SAME_NAME.split()})
CONVERTERS.update(
    BitwiseAnd=_direct("and"),
    BitwiseOr=_direct("or"),
    BitwiseXor=_direct("xor"),
    Ceil=_exact("ceil"),
    Floor=_exact("floor"),
    Round=_exact("rint"),
    Less=_exact("less"),
    LessOrEqual=_exact("less_equal"),
    Greater=_exact("less", -1),
    GreaterOrEqual=_exact("less_equal", -1),
    Max=_variadic("max"),
    Min=_variadic("min"),
    Sum=_variadic("add"),
)


@converts("Equal")
def equal(node: Node, a: AnyTensor, b: AnyTensor) -> Value:
    if isinstance(a, Value) and isinstance(b, Value):
        return apply("equal", a, b)
    return strings.equal(a, b)


@converts("Where")
def where(node: Node, condition: Value, a: Value, b: Value) -> Value:
    if not {a, b} & node.origins.floats.keys():
        return apply("where", condition, a, b)
    return node.rounded(apply("where", condition, *map(node.unrounded, (a, b))), a.dtype)


@converts("Mean")
@in_float32
def mean(node: Node, *inputs: Value) -> Value:
    return apply("div", CONVERTERS["Sum"](node, *inputs), len(inputs))


@converts("BitwiseNot")
def bitwise_not(node: Node, x: Value) -> Value:
    return apply("xor", x, node.constant(~np.zeros((), x.dtype)))


@converts("BitShift")
def bit_shift(node: Node, x: Value, count: Value, *, direction: str) -> Value:
    require(direction in ("LEFT", "RIGHT"), f"unknown direction {direction!r}")
    return apply(f"shift_{direction.lower()}", x, count)


@converts("Mod")
def mod(node: Node, a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod or a.dtype.kind == "u":
        return apply("fmod", a, b)
    if a.dtype.kind == "i":  # in steps that shape arithmetic can follow
        return apply("sub", a, apply("mul", apply("floor_div", a, b), b))
    return compute(Term.floor_mod, a, b)


@converts("Pow")
@in_float32
def power(node: Node, x: Value, exponent: Value) -> Value:
    if x.dtype.kind != "f" and exponent.dtype.kind == "f":
        return cast(power(node, cast(x, FLOAT64), exponent), x.dtype)
    if x.dtype.kind != "f":
        return layers.power(x, exponent)
    y = layers.power(x, cast(exponent, x.dtype))
    if exponent.dtype.kind == "f" or abs(known_number(exponent) or math.inf) < _EXACT_IN_FLOAT32:
        return y
    # A large odd exponent becomes even as a float, so the sign comes from the integer.
    is_odd = trace(lambda n: n.cast(INT64).call("and", 1).equals(1), exponent)
    return trace(lambda p, t, odd: (-p.call("abs")).where(odd & (t < 0), p), y, x, is_odd)


@converts("Reciprocal")
@in_float32
def reciprocal(node: Node, x: Value) -> Value:
    return apply("div", 1, x)


@converts("Sign")
def sign(node: Node, x: Value) -> Value:
    return compute(Term.sign, x)


@converts("IsNaN")
def is_nan(node: Node, x: Value) -> Value:
    return trace(lambda t: ~t.equals(t), wide(x))


@converts("IsInf")
def is_inf(node: Node, x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low = -math.inf if detect_negative else math.nan
    high = math.inf if detect_positive else math.nan
    return trace(lambda t: t.equals(low) | t.equals(high), wide(x))


@converts("Relu")
@in_float32
def relu(node: Node, x: Value) -> Value:
    return layers.relu(x)


@converts("PRelu")
@in_float32
def prelu(node: Node, x: Value, slope: Value) -> Value:
    return layers.prelu(x, slope)


@converts("LeakyRelu")
@in_float32
def leaky_relu(node: Node, x: Value, *, alpha: float = 0.01) -> Value:
    return layers.leaky_relu(x, alpha)


@converts("Elu")
@in_float32
def elu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    return layers.elu(x, alpha)


@converts("Selu")
@in_float32
def selu(
    node: Node, x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    """The standard's function body loses the digits of small results, or needs float64."""
    return trace(lambda t: t.elu(alpha) * gamma, x)


@converts("Celu")
@in_float32
def celu(node: Node, x: Value, *, alpha: float = 1.0) -> Value:
    """The standard's function body would give a scalar an axis."""
    return trace(lambda t: ((t / alpha).call("expm1") * alpha).where(t < 0, t), x)


@converts("Softplus")
@in_float32
def softplus(node: Node, x: Value) -> Value:
    return layers.soft_relu(x)


@converts("Clip")
def clip(
    node: Node, x: Value, min: Value | float | None = None, max: Value | float | None = None
) -> Value:
    """A missing bound is the largest finite number: before opset 11, that of float32."""
    y = node.unrounded(x)
    if y.dtype.kind == "f":
        largest = float(ml_dtypes.finfo(FLOAT32 if node.opset < 11 else x.dtype).max)
        min, max = -largest if min is None else min, largest if max is None else max
    for function, bound in (("max", min), ("min", max)):
        if isinstance(bound, Value):
            bound = view(node.unrounded(bound), (), "bound")
        if bound is not None:
            y = apply(function, y, bound)
    return node.rounded(y, x.dtype)


@converts("HardSigmoid")
@in_float32
def hard_sigmoid(node: Node, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return trace(lambda t: t.hard_sigmoid(alpha, beta), x)


@converts("HardSwish")
@in_float32
def hard_swish(node: Node, x: Value) -> Value:
    return layers.hard_swish(x)


@converts("Gelu")
@in_float32
def gelu(node: Node, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"unknown approximation {approximate!r}")
    return layers.gelu(x, approximate=approximate == "tanh")
