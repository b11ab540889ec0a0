"""Activations, and the other functions of one tensor."""

import math

import numpy as np

from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import along_last_axis
from flowengine.layers.numbers import pointwise, real, stored
from flowengine.layers.terms import Term, trace
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import LogSoftmax, Softmax
from flowengine.ops.types import INT32, require


@layer
def abs(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("abs"), x, quant=quant)


@layer
def ceil(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("ceil"), x, quant=quant)


@layer
def cos(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("cos"), x, quant=quant)


@layer
def exp(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("exp"), x, quant=quant)


@layer
def floor(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("floor"), x, quant=quant)


@layer
def log(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("log"), x, quant=quant)


@layer
def neg(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("neg"), x, quant=quant)


@layer
def sigmoid(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("sigmoid"), x, quant=quant)


@layer
def sin(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("sin"), x, quant=quant)


@layer
def sqrt(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t.call("sqrt"), x, quant=quant)


@layer
def rsqrt(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: 1 / t.call("sqrt"), x, quant=quant)


@layer
def square(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t * t, x, quant=quant)


@layer
def linear(
    x: Value, a: float = 1, b: float = 0, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    """a * x + b"""
    return pointwise(lambda t: t * a + b, x, quant=quant)


@layer
def tanh(
    x: Value, a: float = 1, b: float = 1, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    """a * tanh(b * x)"""
    return pointwise(lambda t: (t * b).call("tanh") * a, x, quant=quant)


@layer
def relu(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return bounded_relu(x, math.inf, quant=quant)


@layer
def bounded_relu(
    x: Value,
    upper: float = 6,
    lower: float = 0,
    *,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    require(lower <= upper, f"the lower bound {lower} is above the upper bound {upper}")

    def clamp(t: Term, low: float, high: float) -> Term:
        return t.max(low) if high == math.inf else t.max(low).min(high)

    if x.quant is None or x.quant.axis is not None or quant not in (None, x.quant):
        return pointwise(lambda t: clamp(t, lower, upper), x, quant=quant, inherits=True)
    low, high = x.type.quantize([lower, upper]).tolist()
    if (low, high) == (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max):
        return x
    return trace(lambda t: clamp(t.cast(INT32), low, high).cast(x.dtype), x, quant=x.quant)


@layer
def soft_relu(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    """log(1 + exp(x)), in a form that does not overflow."""
    return pointwise(Term.softplus, x, quant=quant)


@layer
def leaky_relu(
    x: Value, alpha: float = 0.01, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return pointwise(lambda t: (t * alpha).where(t < 0, t), x, quant=quant)


@layer
def prelu(x: Value, alpha: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t, slope: (t * slope).where(t < 0, t), x, alpha, quant=quant)


@layer
def elu(
    x: Value, alpha: float = 1, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return pointwise(lambda t: t.elu(alpha), x, quant=quant)


@layer
def hard_swish(x: Value, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return pointwise(lambda t: t * ((t + 3).max(0).min(6) * (1 / 6)), x, quant=quant)


@layer
def gelu(
    x: Value, *, approximate: bool = False, quant: Quant | None = None, name: str | None = None
) -> Value:
    """`approximate` selects the form with tanh."""

    def with_tanh(t: Term) -> Term:
        """(1 + tanh(u)) / 2 is sigmoid(2u), which keeps its digits for negative u."""
        return t * (t * (t * t * 0.044715 + 1) * math.sqrt(8 / math.pi)).call("sigmoid")

    return pointwise(with_tanh if approximate else lambda t: t.call("gelu"), x, quant=quant)


@layer
def softmax(
    x: Value,
    *,
    beta: float = 1,
    axis: int = -1,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """softmax(beta * x)"""
    y = along_last_axis(lambda rows: x.graph.emit(Softmax(), rows), _scaled(x, beta), axis)
    return stored(y, x, quant)


@layer
def log_softmax(
    x: Value,
    *,
    beta: float = 1,
    axis: int = -1,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    y = along_last_axis(lambda rows: x.graph.emit(LogSoftmax(), rows), _scaled(x, beta), axis)
    return stored(y, x, quant)


def _scaled(x: Value, beta: float) -> Value:
    return real(x) if beta == 1 else real(x) * beta
