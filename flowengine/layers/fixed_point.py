"""The fixed-point arithmetic of TFLite's integer recurrent operators, with each of its roundings.

Elsewhere a result may be one step from LiteRT's. A recurrent network feeds that step back to
itself, where it can grow from run to run. So these functions give the very same integers.

An int16 with `n` integer bits stands for `code / 2**(15 - n)`.
"""

import functools
import math

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.numbers import scale_of
from flowengine.layers.terms import Term, trace
from flowengine.ops.quant import Quant
from flowengine.ops.types import FLOAT32, INT32, INT64, Array, DType, require

ONE = 2**15 - 1  # as near as an int16 with no integer bits comes
_CODES = np.arange(-(2**15), 2**15)  # in the order of a table's entries


def shifted(x: Term, bits: int) -> Term:
    """x / 2**bits, to the nearest integer, with ties away from zero."""
    if bits == 0:
        return x
    return (x + (1 << bits - 1) - (x < 0).cast(x.dtype)).call("shift_right", bits)


def scale_ratio(
    a: Quant | None, b: Quant | None, result: Quant | None, dtype: DType = FLOAT32
) -> float:
    """What takes a product of two codes to the result's scale, worked out in this dtype."""
    require(bool(a and b and result), "an operand or an inner result has no scale")
    first, second, divisor = np.array([scale_of(quant) for quant in (a, b, result)], dtype)
    with np.errstate(all="ignore"):
        return float(first * second / divisor)


def rescaled(x: Term, scale: float, limit: int = 2**30) -> Term:
    """An int32 times a scale that has a 31-bit mantissa. Mantissa and exponent each round.

    The usual limit keeps the result small enough that a code can be added to it.
    """
    mantissa, exponent = math.frexp(scale)
    require(math.isfinite(scale) and exponent < 31, f"the scales have a ratio of {scale}")
    factor, raised = round(mantissa * 2**31), max(exponent, 0)
    bits = 31 - raised
    product = (x.cast(INT64) * factor + 2 ** (bits - 1)).call("shift_right", bits)
    return shifted(product, min(raised - exponent, 62)).max(-limit - 1).min(limit).cast(INT32)


def saturated(x: Term, dtype: DType) -> Term:
    """Limits a number to the range of a narrower type."""
    return x.max(np.iinfo(dtype).min).min(np.iinfo(dtype).max)


def codes_of(sums: Value, ratio: float, dtype: DType, quant: Quant | None) -> Value:
    """From int32 sums, whose scale is `ratio` times the result's."""
    zero = quant.zero_point if quant else 0
    if dtype == INT32:  # which has no zero point
        return trace(lambda t: rescaled(t, ratio, np.iinfo(INT32).max), sums, quant=quant)
    return trace(
        lambda t: saturated(rescaled(t, ratio) + zero, dtype).cast(dtype), sums, quant=quant
    )


@functools.cache
def sigmoid_table() -> Array:
    """For each int16 with 3 integer bits, from the lowest, its sigmoid with none."""
    upper = _doubled(_two_over_one_plus(_exp(-np.abs(_CODES), 3)), 1)
    return _table(np.select([_CODES > 0, _CODES < 0], [upper, ONE - upper], 2**14))


@functools.cache
def tanh_table(integer_bits: int) -> Array:
    """For each int16 with these integer bits, from the lowest, its tanh with none."""
    # tanh(x) = 2 / (1 + exp(-2x)) - 1, and one more integer bit doubles what a code stands for.
    ratio = _two_over_one_plus(_exp(-np.abs(_CODES), integer_bits + 1))
    return _table(np.sign(_CODES) * _doubled(ratio - _code(1, 2), 2))


def _table(codes: Array) -> Array:
    table = codes.astype(np.int16)
    table.flags.writeable = False
    return table


def _code(number: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(number, 15 - integer_bits))


def _times(a: Array, b: Array | int) -> Array:
    """The product has the integer bits of both factors."""
    product: Array = a * b + 2**14
    return product >> 15


def _halved(x: Array, times: int) -> Array:
    halved: Array = (x + 2 ** (times - 1) - (x < 0)) >> times
    return halved


def _doubled(x: Array, times: int) -> Array:
    doubled: Array = np.clip(x << times, -ONE - 1, ONE)
    return doubled


def _exp(x: Array, integer_bits: int) -> Array:
    """Of x <= 0. Its remainder in [-1/4, 0) takes a Taylor series, and each higher bit a factor."""
    quarter = _code(1 / 4, integer_bits)
    rest = x % quarter - quarter
    d = (rest << integer_bits) + _code(1 / 8)  # the series is about -1/8
    d2 = _times(d, d)
    tail = _times(_halved(_times(d2, d2), 2) + _times(d2, d), _code(1 / 3))
    middle = _code(math.exp(-1 / 8))
    y = np.minimum(middle + _times(d + _halved(tail + d2, 1), middle), ONE)
    quarters = (rest - x) // quarter
    for bit in range(integer_bits + 2):
        y = np.where(quarters >> bit & 1, _times(y, _code(math.exp(-(2**bit) / 4))), y)
    return np.where(x == 0, ONE, y)


def _two_over_one_plus(x: Array) -> Array:
    """Of x in [0, 1], by three steps of Newton's method. The result has 2 integer bits."""
    divisor = _halved(x + ONE, 1)
    y = _code(48 / 17, 2) + _times(divisor, _code(-32 / 17, 2))
    for _ in range(3):
        y = y + _doubled(_times(y, _code(1, 2) - _times(divisor, y)), 2)
    return y
