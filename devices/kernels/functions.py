"""The scalar functions of `ops.scalar`, in the kernel language.

exp, tanh and erf are spelt out, because a math library would be called once for every lane. Each
is within a few units in the last place of float32.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

from flowengine.devices.kernels import trigonometry
from flowengine.devices.kernels.language import Builder, Var
from flowengine.ops.formula import Formula
from flowengine.ops.scalar import LIBRARY_FUNCTIONS
from flowengine.ops.types import BOOL, FLOAT32, INT32, NARROW_DTYPES, Array, DType, compute_dtype

# Odd rational functions x * P(x²) / Q(x²), fitted for least relative error up to the limit past
# which float32 rounds the function to 1. Coefficients run from the constant term up.
_ERF_LIMIT = 3.9
_ERF_P = (1.12837915, 0.189667863, 0.0526682229, 0.00373839156, 0.000285063385, 2.06646734e-06)
_ERF_Q = (1.0, 0.501421548, 0.11381939, 0.0149143677, 0.00115738752, 3.82700217e-05)
_TANH_LIMIT = 9.0
_TANH_P = (0.999999979, 0.13381025, 0.00349558739, 2.06090715e-05, 1.33546486e-08)
_TANH_Q = (1.0, 0.467143406, 0.0258769793, 0.000328563367, 7.77655259e-07)
# The base 2 logarithm of the normal distribution's tail beyond x. Past the limit that counts as 0.
_TAIL_LIMIT = 7.0
_LOG_TAIL = (
    -1.0,
    -1.15112809,
    -0.458991948,
    -0.0531450166,
    0.00793632605,
    -0.000735714176,
    3.05927455e-05,
)
_EXP2 = (
    1.0,
    0.693146978,
    0.24022242,
    0.0555073376,
    0.00967151657,
    0.00132647369,
)  # from -1/2 to 1/2

_EXP_TAYLOR = tuple(1 / math.factorial(n) for n in range(8))
_EXPM1_TAYLOR = tuple(1 / math.factorial(n) for n in range(1, 10))
_EXP_LOWEST = -86.5  # below it the result is 0, since a subnormal would be slow to compute with
_EXP_HIGHEST = 89.0  # already overflows
_LN2_HIGH = 355 / 512  # so few bits that its product with the exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits


def _saturating(x: Var, limit: float, p: Sequence[float], q: Sequence[float]) -> Var:
    k, square = x.k, x * x
    ratio = x * x.k.polynomial(square, p) / x.k.polynomial(square, q)
    bounded = k.maximum(k.minimum(ratio, 1), -1)
    return k.select(x > limit, 1, k.select(x < -limit, -1, bounded))


def erf(x: Var) -> Var:
    return _saturating(x, _ERF_LIMIT, _ERF_P, _ERF_Q)


def exp(x: Var) -> Var:
    """2ⁿ · exp(r), where x = n · ln 2 + r and r is small."""
    k = x.k
    clamped = k.minimum(k.maximum(x, _EXP_LOWEST), _EXP_HIGHEST)
    shifted = k.fma(clamped, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = k.fma(n, _LN2_HIGH - math.log(2), k.fma(n, -_LN2_HIGH, clamped))
    # 2¹²⁸ is not a float32, so the power is built as 2ⁿ⁻¹ and doubled.
    half_power = k.reinterpret((k.reinterpret(shifted, INT32) + 126) << 23, FLOAT32)
    return k.select(x < _EXP_LOWEST, 0, x.k.polynomial(r, _EXP_TAYLOR) * 2 * half_power)


def expm1(x: Var) -> Var:
    """Near 0 it is exp's series without its first term, since subtracting 1 would lose digits."""
    near = x * x.k.polynomial(x, _EXPM1_TAYLOR)
    return x.k.select(x.k.apply("abs", x) < 0.5, near, exp(x) - 1)


def log1p(x: Var) -> Var:
    """The logarithm of the rounded sum, scaled by how much the rounding changed `x`."""
    total = x + 1
    corrected = x.k.apply("log", total) * (x / (total - 1))
    return x.k.select(total.equals(1) | total.equals(math.inf), x, corrected)


def _exp2(x: Var) -> Var:
    """Only for x from -126 to 127."""
    k, shifted = x.k, x + (_ROUNDER + 127)
    power = k.reinterpret(k.reinterpret(shifted, INT32) << 23, FLOAT32)
    return x.k.polynomial(x - (shifted - (_ROUNDER + 127)), _EXP2) * power


def exp_of_negative(x: Var) -> Var:
    """A faster `exp` for x <= 0. Its absolute error is as small, but its relative error is not."""
    return x.k.select(x < _EXP_LOWEST, 0, _exp2(x * (1 / math.log(2))))


def gelu(x: Var) -> Var:
    """Computed from the normal distribution's tail, since 1 + erf loses digits for negative x."""
    k = x.k
    distance, ramp = k.apply("abs", x), k.maximum(x, 0)
    near = k.fma(-distance, _exp2(x.k.polynomial(distance, _LOG_TAIL)), ramp)
    return k.select(distance < _TAIL_LIMIT, near, ramp)


def maximum(a: Var, b: Var) -> Var:
    return _keeping_nan(a.k.maximum(a, b), b)


def minimum(a: Var, b: Var) -> Var:
    return _keeping_nan(a.k.minimum(a, b), b)


def _keeping_nan(result: Var, b: Var) -> Var:
    """Propagates a NaN in `b`. `result` already has one that was in the first operand.

    The compiler drops the test where `b` is a literal.
    """
    return b.k.select(b.equals(b), result, b) if b.dtype == FLOAT32 else result


def _divide(a: Var, b: Var) -> Var:
    if a.dtype == FLOAT32:
        return a / b
    # The hardware traps on 0, and on -1 under the lowest integer. Multiplying suits both.
    traps = b.equals(0) | b.equals(-1)
    return a.k.select(traps, a * b, a / a.k.select(traps, 1, b))


def _floor_divide(a: Var, b: Var) -> Var:
    quotient = _divide(a, b)
    if a.dtype == FLOAT32:
        return a.k.apply("floor", quotient)
    rest = a - quotient * b
    return a.k.select(((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0)), quotient - 1, quotient)


def _remainder(a: Var, b: Var) -> Var:
    """It has the sign of `a`. For integers it is 0 where `b` is."""
    if a.dtype == FLOAT32:
        return a.k.apply("fmod", a, b)
    return a.k.select(b.equals(0), 0, a - _divide(a, b) * b)


def _shift(direction: str, a: Var, count: Var) -> Var:
    """A count outside the type's bits leaves only what the sign fills in."""
    k, last = a.k, 8 * a.dtype.itemsize - 1
    fits = (count >= 0) & (count <= last)
    shifted = k.apply(direction, a, k.select(fits, count, last))
    return k.select(fits, shifted, 0) if direction == "shift_left" else shifted


def _absolute(x: Var) -> Var:
    return x.k.apply("abs", x) if x.dtype == FLOAT32 else x.k.select(x < 0, -x, x)


def cast(x: Var, dtype: DType) -> Var:
    if dtype in NARROW_DTYPES:
        return x.k.convert(cast(x, compute_dtype(dtype)), dtype)
    x = x.k.widen(x)
    if x.dtype == dtype:
        return x
    if x.dtype == BOOL:
        return x.k.select(x, x.k.var(1, dtype), 0)
    return ~x.equals(0) if dtype == BOOL else x.k.convert(x, dtype)


_ONE_INSTRUCTION = {"add", "sub", "mul", "div", "min", "max", "neg", "cast", "less", "where"}
_LONG = 20
_TRANSCENDENTAL = {
    *("exp", "expm1", "log", "log1p", "pow", "tanh", "sigmoid", "erf", "gelu"),
    *("sin", "cos", "asin", "acos", "atan", *LIBRARY_FUNCTIONS),
}

# Functions built from primitives. Any other is itself a primitive, which each printer implements.
_COMPOSED: dict[str, Callable[..., Var]] = {
    "div": _divide,
    "floor_div": _floor_divide,
    "fmod": _remainder,
    "shift_left": partial(_shift, "shift_left"),
    "shift_right": partial(_shift, "shift_right"),
    "min": minimum,
    "max": maximum,
    "abs": _absolute,
    "exp": exp,
    "expm1": expm1,
    "log1p": log1p,
    "erf": erf,
    "tanh": lambda x: _saturating(x, _TANH_LIMIT, _TANH_P, _TANH_Q),
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "gelu": gelu,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "tan": trigonometry.tan,
    "where": lambda condition, a, b: condition.k.select(condition, a, b),
}


def is_transcendental(formula: Formula) -> bool:
    """Whether it calls a function that takes a series, or the device's maths library."""
    return not _TRANSCENDENTAL.isdisjoint(formula.functions)


def length_of(formula: Formula) -> int:
    """Roughly how many instructions the formula takes."""
    return sum(1 if name in _ONE_INSTRUCTION else _LONG for name in formula.functions)


class FormulaEmitter:
    """The interpreter that makes `Formula.run` emit kernel code."""

    def __init__(self, k: Builder) -> None:
        self._k = k

    def literal(self, value: Array) -> Var:
        return self._k.var(value.item(), value.dtype)

    def call(self, function: str, operands: Sequence[Var], dtype: DType) -> Var:
        if function == "cast":
            return cast(operands[0], dtype)
        if function in _COMPOSED:
            return _COMPOSED[function](*operands)
        return self._k.apply(function, *operands)
