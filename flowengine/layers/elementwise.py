"""Elementwise layers. All of them broadcast, and take a number or an array for one operand."""

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from flowengine.layers import numbers
from flowengine.layers.graph import Value, layer
from flowengine.layers.host import on_host
from flowengine.layers.known import known_number
from flowengine.layers.numbers import centred, encoded, is_byte_code, pointwise, scale_of
from flowengine.layers.terms import Term, trace
from flowengine.ops.errors import ModelError
from flowengine.ops.quant import Quant
from flowengine.ops.types import FLOAT32, Array, TensorType, broadcast_dims, require

Operand: TypeAlias = Value | ArrayLike
Function: TypeAlias = Callable[[Term, Term], Term]

# Two 8-bit operands are rescaled to a common int32 unit: the larger scale divided by this. Their
# sum then just fits.
_ALIGNMENT = 2**22
# Rounding a scale to those units must move the result by much less than one of its steps.
_FINEST_RESULT = 2**13
_MULTIPLIED_POWERS = 4


def _pair(a: Operand, b: Operand) -> tuple[Value, Value]:
    """Python numbers take the dtype of the other operand, or beside a quantized one float32."""
    like = a if isinstance(a, Value) else b
    assert isinstance(like, Value)

    def value(operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        given = np.asarray(operand)
        if isinstance(operand, np.ndarray) or given.dtype.kind not in "biuf":
            return like.graph.constant(given)
        with np.errstate(all="ignore"):
            data = given.astype(FLOAT32 if like.quant else like.dtype)
        if data.dtype.kind != "f" and not np.array_equal(data, given):
            raise ModelError(f"{operand!r} is not a number of {like.dtype}")
        return like.graph.constant(data)

    return value(a), value(b)


def _linear(
    function: Function, a: Operand, b: Operand, quant: Quant | None, inherits: bool = False
) -> Value:
    """A function that commutes with scaling, which 8-bit operands can compute in integers."""
    x, y = _pair(a, b)
    if not (is_byte_code(x) and is_byte_code(y)):
        return pointwise(function, x, y, quant=quant, inherits=inherits)
    unit = max(scale_of(x.quant), scale_of(y.quant)) / _ALIGNMENT
    p, q = (round(scale_of(value.quant) / unit) for value in (x, y))
    result = numbers.result_quant(x, quant, inherits)
    if scale_of(result) < unit * _FINEST_RESULT:
        return pointwise(function, x, y, quant=result)
    return _on_codes(lambda s, t: function(s * p, t * q), unit, x, y, result)


def _on_codes(function: Function, unit: float, x: Value, y: Value, quant: Quant | None) -> Value:
    """`function` takes int32 codes without their zero points, and gives a result in `unit`s."""
    assert quant is not None

    def formula(s: Term, t: Term) -> Term:
        exact = function(centred(s, x.quant), centred(t, y.quant))
        return encoded(exact.cast(FLOAT32) * (unit / scale_of(quant)), x.dtype, quant)

    return trace(formula, x, y, quant=quant)


@layer
def add(a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None) -> Value:
    return _linear(operator.add, a, b, quant)


@layer
def subtract(
    a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return _linear(operator.sub, a, b, quant)


@layer
def maximum(
    a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return _linear(Term.max, a, b, quant, inherits=True)


@layer
def minimum(
    a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return _linear(Term.min, a, b, quant, inherits=True)


@layer
def multiply(
    a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    x, y = _pair(a, b)
    if not (is_byte_code(x) and is_byte_code(y)):
        return pointwise(operator.mul, x, y, quant=quant)
    unit = scale_of(x.quant) * scale_of(y.quant)
    return _on_codes(operator.mul, unit, x, y, numbers.result_quant(x, quant))


@layer
def divide(a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None) -> Value:
    """Integers round towards zero."""
    return pointwise(operator.truediv, *_pair(a, b), quant=quant)


@layer
def floor_divide(
    a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return pointwise(lambda s, t: s.call("floor_div", t), *_pair(a, b), quant=quant)


@layer
def power(a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None) -> Value:
    x, y = _pair(a, b)
    exponent = known_number(y) if not y.quant and y.rank <= x.rank else None
    if exponent in range(1, _MULTIPLIED_POWERS + 1):
        factors = [numbers.real(x)] * int(exponent or 1)
        return numbers.stored(functools.reduce(multiply, factors), x, quant)
    if x.dtype.kind in "iu" and not x.quant:
        require(y.dtype.kind in "iu" and not y.quant, "an integer's exponent must be an integer")
        result = TensorType(x.dtype, broadcast_dims([x.dims, y.dims]))
        return on_host("integer_power", _integer_power, [x, y], [result])[0]
    return pointwise(lambda s, t: s.call("pow", t), x, y, quant=quant)


def _integer_power(x: Array, exponent: Array) -> list[Array]:
    """Exact, even beyond 2⁵³. A negative exponent gives the fraction, rounded towards zero."""
    powers = np.power(x.astype(np.uint64), np.abs(exponent).astype(np.uint64)).astype(x.dtype)
    return [np.where((exponent >= 0) | (np.abs(x) == 1), powers, 0)]


@layer
def squared_difference(
    a: Operand, b: Operand, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    return pointwise(lambda s, t: (difference := s - t) * difference, *_pair(a, b), quant=quant)


@layer
def equal(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(Term.equals, *_pair(a, b))


@layer
def not_equal(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(lambda s, t: ~s.equals(t), *_pair(a, b))


@layer
def less(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(operator.lt, *_pair(a, b))


@layer
def less_equal(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(operator.le, *_pair(a, b))


@layer
def greater(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(operator.gt, *_pair(a, b))


@layer
def greater_equal(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(operator.ge, *_pair(a, b))


@layer
def logical_and(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(operator.and_, *_pair(a, b))


@layer
def logical_or(a: Operand, b: Operand, *, name: str | None = None) -> Value:
    return pointwise(operator.or_, *_pair(a, b))


@layer
def logical_not(x: Value, *, name: str | None = None) -> Value:
    return pointwise(operator.invert, x)


@layer
def select(condition: Value, a: Operand, b: Operand, *, name: str | None = None) -> Value:
    """`a` where the condition holds, and elsewhere `b`."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        both = condition.graph.constant([*np.ravel(a).tolist(), *np.ravel(b).tolist()])
        a = condition.graph.constant(np.asarray(a, both.dtype))
    x, y = _pair(a, b)
    like = x if x.quant else y
    x, y = (numbers.converted(value, like.dtype, like.quant) for value in (x, y))
    return trace(lambda c, s, t: s.where(c, t), condition, x, y, quant=like.quant)
