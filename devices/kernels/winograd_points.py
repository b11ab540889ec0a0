"""The arithmetic of Winograd's method along one axis.

F(m, r) gives m outputs of a filter of r taps with m + r - 1 multiplications. The inputs and the
filter are evaluated as polynomials at that many points, and the outputs are interpolated back from
the products. The points are 0 if their count is even, then pairs of ±p, then infinity. A pair
shares its even and odd terms.
"""

from collections.abc import Sequence

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from flowengine.devices.kernels.language import Var
from flowengine.ops.types import Array

# The p of each pair, by the count of points. They are eighths that round little: those for 6 round
# about three times less than the usual 1 and 2.
_PAIRS = {
    4: (1.0,),
    5: (0.375, 1.25),
    6: (0.625, 1.5),
    7: (0.375, 0.875, 1.625),
    8: (0.5, 1.0, 2.0),
}


def _finite_points(count: int) -> list[float]:
    zero = [] if count % 2 else [0.0]
    return [*zero, *(sign * p for p in _PAIRS[count] for sign in (1, -1))]


def _vanishing(count: int, kept: float | None) -> list[float]:
    """The monic polynomial that is zero at every finite point but `kept`, lowest power first."""
    roots = [point for point in _finite_points(count) if point != kept]
    return list(map(float, polyfromroots(roots)))


def filter_transform(count: int, taps: int) -> Array:
    """The (points, taps) matrix that evaluates a filter."""
    finite = [
        point ** np.arange(taps) / polyval(abs(point), _vanishing(count, abs(point)))
        for point in _finite_points(count)
    ]
    return np.array([*finite, np.eye(taps)[-1]])


def evaluate(cells: Sequence[Var]) -> list[Var]:
    """From neighbouring inputs to their values at as many points."""
    count = len(cells)
    values = [] if count % 2 else [_combination(_vanishing(count, 0), cells)]
    for p in _PAIRS[count]:
        factors = _vanishing(count, p)
        even, odd = (_combination(factors[n::2], cells[n::2]) for n in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _combination(_vanishing(count, None), cells)]


def interpolate(size: int, products: Sequence[Var]) -> list[Var]:
    """From the products at each point to `size` neighbouring outputs."""
    count = len(products)
    *paired, at_infinity = products if count % 2 else products[1:]
    pairs = list(zip(paired[::2], paired[1::2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    first, *middle, last = (
        _combination([p**n for p in _PAIRS[count]], by_parity[n % 2]) for n in range(size)
    )
    return [first if count % 2 else first + products[0], *middle, last + at_infinity]


def _combination(factors: Sequence[float], terms: Sequence[Var]) -> Var:
    pairs = sorted(
        ((f, t) for f, t in zip(factors, terms, strict=False) if f), key=lambda p: p[0] != 1
    )
    (factor, total), *rest = pairs
    total = total if factor == 1 else total * factor
    for factor, term in rest:
        total = total + term if factor == 1 else total.k.fma(term, factor, total)
    return total
