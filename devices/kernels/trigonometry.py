"""The trigonometric functions. All but tan are spelt out, so that they work on whole vectors.

Each is within a few units in the last place of float32.
"""

import math

from flowengine.devices.kernels.language import Var
from flowengine.ops.types import FLOAT32, INT32

# A quarter turn, in parts. All but the last have 11 bits, so their products with a count of up to
# 2¹³ quarter turns are exact. Larger angles are left to the device's maths library.
_QUARTER_TURN = (1608 * 2**-10, 2029 * 2**-22, 1297 * 2**-34, 1443 * 2**-49, 6.123234e-17)
_LARGEST_ANGLE = 12_000
_SMALL_ANGLE, _TAN = 2.0**-6, (1.0, 1 / 3)  # below it, two terms of tan are exact in float32
# The odd functions have the coefficients of x³, x⁵ and so on, and cos those of 1, x² and so on.
# The first two are Taylor's. The others interpolate at Chebyshev's points, up to 1 and up to 1/2.
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(6))
_ATAN = (
    *(-0.333333231, 0.199986812, -0.142570449, 0.108657591),
    *(-0.0800968172, 0.0489143216, -0.0200267477, 0.00386673892),
)
_ASIN = (0.166666724, 0.0749885507, 0.0450013801, 0.0265545422, 0.0380850236)


def _odd_series(x: Var, coefficients: tuple[float, ...]) -> Var:
    return x.k.fma(x.k.polynomial(x * x, coefficients) * (x * x), x, x)


def _with_sign_of(x: Var, y: Var) -> Var:
    """`y`, negated where `x` has its sign bit set."""
    k = x.k
    return k.reinterpret(k.reinterpret(y, INT32) ^ (k.reinterpret(x, INT32) & -(2**31)), FLOAT32)


def _wave(name: str, x: Var) -> Var:
    """The sine or cosine of what is left of the angle after its whole quarter turns."""
    k, size = x.k, x.k.apply("abs", x)
    turns, rest = k.apply("rint", size * (2 / math.pi)), size
    for part in _QUARTER_TURN:
        rest = k.fma(turns, -part, rest)
    quadrant = k.convert(turns, INT32) + int(name == "cos")
    y = k.select((quadrant & 1).equals(0), _odd_series(rest, _SIN), k.polynomial(rest * rest, _COS))
    y = k.select((quadrant & 2).equals(0), y, -y)
    result = k.cell(y if name == "cos" else _with_sign_of(x, y), FLOAT32, x.lanes)
    with k.when(k.any(size > _LARGEST_ANGLE)):
        result.set(k.select(size > _LARGEST_ANGLE, k.apply(name, x), result.get()))
    return result.get()


def sin(x: Var) -> Var:
    return _wave("sin", x)


def cos(x: Var) -> Var:
    return _wave("cos", x)


def tan(x: Var) -> Var:
    """Near 0 it is a series: PoCL's own is wrong there if another lane holds a large number."""
    k = x.k
    return k.select(
        k.apply("abs", x) < _SMALL_ANGLE, x * k.polynomial(x * x, _TAN), k.apply("tan", x)
    )


def atan(x: Var) -> Var:
    """Beyond 1, atan(x) = π/2 - atan(1/x)."""
    k, size = x.k, x.k.apply("abs", x)
    angle = _odd_series(k.select(size > 1, 1 / size, size), _ATAN)
    return _with_sign_of(x, k.select(size > 1, math.pi / 2 - angle, angle))


def _near_or_far(x: Var) -> tuple[Var, Var]:
    """Whether |x| is beyond 1/2, and then acos |x|, or else asin |x|."""
    k, size = x.k, x.k.apply("abs", x)
    is_far = size > 0.5
    angle = _odd_series(k.select(is_far, k.apply("sqrt", (1 - size) * 0.5), size), _ASIN)
    return is_far, k.select(is_far, 2 * angle, angle)


def asin(x: Var) -> Var:
    is_far, angle = _near_or_far(x)
    return _with_sign_of(x, x.k.select(is_far, math.pi / 2 - angle, angle))


def acos(x: Var) -> Var:
    k, (is_far, angle) = x.k, _near_or_far(x)
    far = k.select(x < 0, math.pi - angle, angle)
    return k.select(is_far, far, math.pi / 2 - _with_sign_of(x, angle))
