"""Writes formulas as Python expressions, so that a layer's arithmetic is one workload."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.layers.graph import Value
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Recorder
from flowengine.ops.quant import ALMOST_HALF, Quant
from flowengine.ops.types import BOOL, INT32, DType, arithmetic_dtype, require


def _function(name: str, swapped: bool = False) -> Callable[..., Term]:
    def method(self: Term, *others: Term | float) -> Term:
        return self._record(name, *((*others, self) if swapped else (self, *others)))

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar in a formula that is being recorded. Python's operators on it append steps.

    A Python number that is combined with a term takes the term's dtype.
    """

    recorder: Recorder
    position: int

    __add__ = __radd__ = _function("add")
    __mul__ = __rmul__ = _function("mul")
    __sub__, __rsub__ = _function("sub"), _function("sub", swapped=True)
    __truediv__, __rtruediv__ = _function("div"), _function("div", swapped=True)
    __lt__, __gt__ = _function("less"), _function("less", swapped=True)
    __le__, __ge__ = _function("less_equal"), _function("less_equal", swapped=True)
    __and__, __or__ = _function("and"), _function("or")
    __neg__, __invert__ = _function("neg"), _function("not")
    equals, min, max = _function("equal"), _function("min"), _function("max")

    @property
    def dtype(self) -> DType:
        return self.recorder.formula().dtypes[self.position]

    def call(self, function: str, *others: Term | float) -> Term:
        return self._record(function, self, *others)

    def cast(self, dtype: DType) -> Term:
        if dtype == self.dtype:
            return self
        return Term(self.recorder, self.recorder.call("cast", [self.position], dtype))

    def where(self, condition: Term, otherwise: Term | float) -> Term:
        """This term where the condition holds."""
        return self._record("where", condition, self, otherwise)

    def number(self, value: float) -> Term:
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            fits = limits.min <= value <= limits.max and value == int(value)
            require(fits, f"{value} is not a number of {self.dtype}")
        with np.errstate(over="ignore"):
            return Term(self.recorder, self.recorder.literal(np.array(value, self.dtype)))

    def nearest(self) -> Term:
        """The nearest int32, with ties away from zero."""
        return (self + self.number(-ALMOST_HALF).where(self < 0, ALMOST_HALF)).cast(INT32)

    def sign(self) -> Term:
        """NaN and both zeros stay as they are."""
        return self.number(1).where(self > 0, (self.number(0) - 1).where(self < 0, self))

    def elu(self, alpha: float) -> Term:
        return (self.call("expm1") * alpha).where(self < 0, self)

    def softplus(self) -> Term:
        return self.max(0) + (-self.call("abs")).call("exp").call("log1p")

    def hard_sigmoid(self, slope: float, offset: float) -> Term:
        return (self * slope + offset).max(0).min(1)

    def floor_mod(self, divisor: Term) -> Term:
        """The exact remainder, with the sign of the divisor."""
        rest = self.call("fmod", divisor)
        moved = (rest + divisor).where((rest < 0).call("xor", divisor < 0), rest)
        return rest.number(-0.0).where(divisor < 0, 0).where(rest.equals(0), moved)

    def atan2(self, x: Term) -> Term:
        """The angle of the point (x, self), with the signs of zeros and infinities as in C."""
        rise, run = self.call("abs"), x.call("abs")
        slope = rise.min(run) / rise.max(run)
        angle = slope.where(~rise.equals(run), (rise > 0).cast(self.dtype)).call("atan")
        angle = (math.pi / 2 - angle).where(rise > run, angle)
        angle = (math.pi - angle).where(x._has_minus(), angle)
        return (-angle).where(self._has_minus(), angle)

    def _has_minus(self) -> Term:
        """Whether it is negative, or -0."""
        return (self < 0) | (1 / self < 0)

    def _record(self, function: str, *operands: Term | float) -> Term:
        positions = [(x if isinstance(x, Term) else self.number(x)).position for x in operands]
        return Term(self.recorder, self.recorder.call(function, positions))


def record(function: Callable[..., Term], values: Sequence[Value]) -> Elementwise:
    """The op that applies a function of terms to the values' elements as they are stored."""
    recorder = Recorder([value.dtype for value in values])
    result = function(*(Term(recorder, position) for position in range(len(values))))
    if result.position != len(recorder.formula().dtypes) - 1:  # a formula's result is its last step
        recorder.call("cast", [result.position], result.dtype)
    return Elementwise(recorder.formula())


def trace(function: Callable[..., Term], *values: Value, quant: Quant | None = None) -> Value:
    """Applies a function of terms to the values' elements as they are stored."""
    return values[0].graph.emit(record(function, values), *values, quant=quant)


def trace_later(function: Callable[..., Term], *values: Value) -> Value:
    """Like `trace`, but constant operands are left to the passes, which skip what nothing reads."""
    return values[0].graph.emit_all(record(function, values), *values)[0]


def compute(function: Callable[..., Term], *values: Value) -> Value:
    """Like `trace`, but narrow types are widened for it, and its result is narrowed again."""

    def formula(*terms: Term) -> Term:
        y = function(*(term.cast(arithmetic_dtype(term.dtype)) for term in terms))
        return y if y.dtype == BOOL else y.cast(values[0].dtype)

    return trace(formula, *values)


def apply(function: str, *operands: Value | float) -> Value:
    """Applies one of the scalar functions. Numbers take the last tensor operand's dtype."""
    like = [operand for operand in operands if isinstance(operand, Value)][-1]
    with np.errstate(over="ignore"):
        values = [
            x if isinstance(x, Value) else like.graph.constant(np.asarray(x, like.dtype))
            for x in operands
        ]
    if function == "where":
        return trace(lambda condition, a, b: a.where(condition, b), *values)
    return compute(lambda first, *others: first.call(function, *others), *values)
