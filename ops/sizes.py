"""Integer expressions over named sizes, so that a model is compiled once for all its shapes.

A `Size` is a polynomial in canonical form, so equal expressions compare equal. Its factors are
names, which stand for non-negative integers, and calls such as `min` that would not simplify.
Arithmetic returns a plain `int` whenever it can.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, reduce
from typing import Any, TypeAlias, TypeVar

Sizes: TypeAlias = Mapping[str, int]
Factor: TypeAlias = "str | _Call"
_Factors: TypeAlias = "tuple[Factor, ...]"
T = TypeVar("T")


def _quotient(a: int, b: int) -> int:
    return a // b if b else 0


def _first_other_than_one(*extents: int) -> int:
    return next((extent for extent in extents if extent != 1), 1)


FUNCTIONS: dict[str, Callable[..., int]] = {
    "div": _quotient,
    "min": min,
    "max": max,
    "broadcast": _first_other_than_one,
}


@dataclass(frozen=True)
class _Call:
    """One of `FUNCTIONS`, applied to expressions."""

    function: str
    arguments: Dims

    @cached_property
    def text(self) -> str:
        """Kept, because every sum sorts its factors by it."""
        return f"{self.function}({', '.join(map(str, self.arguments))})"

    def __str__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)  # a string remembers its hash, which saves a walk of the arguments


@dataclass(frozen=True)
class Size:
    """A sum of terms, each a coefficient times a product of factors."""

    terms: tuple[tuple[_Factors, int], ...]

    @staticmethod
    def named(name: str) -> Size:
        return Size((((name,), 1),))

    @cached_property
    def names(self) -> frozenset[str]:
        found: set[str] = set()
        for factors, _ in self.terms:
            for factor in factors:
                found |= {factor} if isinstance(factor, str) else names_in(factor.arguments)
        return frozenset(found)

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int):
            return _sum(self.terms + _terms(other))
        factors, first = self.terms[0]  # the constant term sorts first, if there is one
        rest, constant = (self.terms, 0) if factors else (self.terms[1:], first)
        constant += other
        return Size((((), constant), *rest) if constant else rest)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int):
            return _sum([(f + g, c * d) for f, c in self.terms for g, d in _terms(other)])
        if other == 1:
            return self
        return Size(tuple([(f, c * other) for f, c in self.terms])) if other else 0

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if self is other else self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        parts = []
        for factors, coefficient in reversed(self.terms):
            shown = factors if coefficient == 1 and factors else (coefficient, *factors)
            parts.append("*".join(map(str, shown)))
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Size
Dims: TypeAlias = tuple[Dim, ...]


def degree(dim: Dim) -> int:
    """The power of the named sizes with which it grows, at most."""
    if isinstance(dim, int):
        return 0
    return max(
        sum(1 if isinstance(f, str) else max(map(degree, f.arguments)) for f in factors)
        for factors, _ in dim.terms
    )


def evaluate(dim: Dim, sizes: Sizes) -> int:
    if isinstance(dim, int):
        return dim
    total = 0
    for factors, term in dim.terms:
        for factor in factors:
            if isinstance(factor, str):
                term *= sizes[factor]
            else:
                term *= FUNCTIONS[factor.function](*(evaluate(a, sizes) for a in factor.arguments))
        total += term
    return total


def substitute(dim: Dim, value_of: Callable[[str], Dim]) -> Dim:
    """The expression with another in the place of each name."""

    def replaced(factor: Factor) -> Dim:
        if isinstance(factor, str):
            return value_of(factor)
        arguments = [substitute(argument, value_of) for argument in factor.arguments]
        return reduce(_SIMPLIFIERS[factor.function], arguments)

    if isinstance(dim, int):
        return dim
    return sum(product(map(replaced, factors)) * coefficient for factors, coefficient in dim.terms)


def product(dims: Iterable[Dim]) -> Dim:
    number = 1
    total: Dim = 1
    for dim in dims:
        if isinstance(dim, Size):
            total = dim * total
        else:
            number *= dim
    return total * number


def ceil_div(a: Dim, b: int) -> Dim:
    return (a + (b - 1)) // b


def minimum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return a
    return b if never_negative(a - b) else _call("min", *sorted((a, b), key=str))


def maximum(a: Dim, b: Dim) -> Dim:
    if never_negative(b - a):
        return b
    return a if never_negative(a - b) else _call("max", *sorted((a, b), key=str))


def broadcast(a: Size, b: Size) -> Dim:
    """The extent to which two extents broadcast, given that they do."""
    extents = {*(_arguments(a, "broadcast") or [a]), *(_arguments(b, "broadcast") or [b])}
    for extent in list(extents):
        # min(n, 512) is 1 only where n is, so beside n it never decides the result.
        match _arguments(extent, "min"):
            case (int(limit), other) | (other, int(limit)) if limit > 1 and other in extents:
                extents.remove(extent)
    return extents.pop() if len(extents) == 1 else _call("broadcast", *sorted(extents, key=str))


def never_negative(dim: Dim) -> bool:
    """True only if that can be seen from the expression's form."""
    if isinstance(dim, int):
        return dim >= 0

    for factors, coefficient in _terms(dim):
        if coefficient < 0:
            return False
        for factor in factors:
            if not isinstance(factor, str):
                combine = any if factor.function == "max" else all
                if not combine(map(never_negative, factor.arguments)):
                    return False
    return True


def known_divisor(dim: Dim) -> int:
    """The largest integer that divides `dim` whatever the sizes are."""
    return math.gcd(*(coefficient for _, coefficient in _terms(dim)))


class WithoutSizes:
    """Marks a dataclass that never holds a `Size`, so that a search for sizes can skip it."""


def map_sizes(tree: T, function: Callable[[Size], Dim]) -> T:
    """Copies nested tuples and dataclasses, with `function` applied to every `Size` in them."""
    node: Any = tree
    if isinstance(node, Size):
        node = function(node)
    elif isinstance(node, tuple):
        node = tuple([map_sizes(item, function) for item in node])
    elif fields := _searched_fields(node.__class__):
        node = type(node)(*[map_sizes(getattr(node, name), function) for name in fields])
    result: T = node
    return result


def names_in(tree: object) -> set[str]:
    """The named sizes that nested tuples and dataclasses mention."""
    names: set[str] = set()
    pending: list[Any] = [tree]
    for node in pending:
        if isinstance(node, Size):
            names |= node.names
        elif isinstance(node, tuple):
            pending += node
        elif fields := _searched_fields(node.__class__):
            pending += [getattr(node, name) for name in fields]
    return names


@cache
def _searched_fields(kind: type) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind) or issubclass(kind, WithoutSizes):
        return ()
    return tuple(field.name for field in dataclasses.fields(kind))


def _terms(dim: Dim) -> tuple[tuple[_Factors, int], ...]:
    return dim.terms if isinstance(dim, Size) else (((), dim),)


def _sum(terms: Iterable[tuple[_Factors, int]]) -> Dim:
    merged: dict[_Factors, int] = {}
    for factors, coefficient in terms:
        ordered = tuple(sorted(factors, key=str)) if len(factors) > 1 else factors
        merged[ordered] = merged.get(ordered, 0) + coefficient
    constant = merged.pop((), 0)
    kept = [term for term in merged.items() if term[1]]
    if not kept:
        return constant
    if len(kept) > 1:
        kept.sort(key=lambda term: list(map(str, term[0])))
    return Size((((), constant), *kept) if constant else tuple(kept))


def _call(function: str, *arguments: Dim) -> Size:
    return Size((((_Call(function, arguments),), 1),))


def _arguments(dim: Dim, function: str) -> Dims:
    """The arguments of `dim` if it is just a call of `function`, or else none."""
    match _terms(dim):
        case (((_Call() as call,), 1),) if call.function == function:
            return call.arguments
    return ()


def _divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int) and b > 0:
        whole = _sum((factors, c // b) for factors, c in _terms(a))
        rest = _sum((factors, c % b) for factors, c in _terms(a))
        if isinstance(rest, int):
            return whole
        # Chains of strided layers stay flat: (n // p + k) // b is (n + k * p) // (p * b).
        offset = dict(rest.terms).get((), 0)
        match _arguments(rest - offset, "div"):
            case (inner, int(p)) if p > 0:
                return whole + _divide(inner + offset * p, p * b)
        return whole + _call("div", rest, b)
    if len(_terms(b)) == 1 and b != 0:
        [(factors, coefficient)] = _terms(b)
        divisor = Counter(factors)
        if coefficient > 0 and all(divisor <= Counter(f) for f, _ in _terms(a)):
            rest = _sum((tuple((Counter(f) - divisor).elements()), c) for f, c in _terms(a))
            return rest // coefficient
    return _call("div", a, b)


def _broadcast_any(a: Dim, b: Dim) -> Dim:
    if isinstance(a, Size) and isinstance(b, Size):
        return broadcast(a, b)
    return b if a == 1 or (isinstance(a, Size) and b != 1) else a


# `FUNCTIONS`, for arguments that may be expressions.
_SIMPLIFIERS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "div": lambda a, b: a // b if b else 0,
    "min": minimum,
    "max": maximum,
    "broadcast": _broadcast_any,
}
