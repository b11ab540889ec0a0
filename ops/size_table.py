"""A table of size expressions, in which each distinct one is stored and computed once.

A model mentions a size thousands of times, but has only a few dozen different ones. So compiled
code refers to a size by its *register*, which is its position in the table, and one short pass
over the table's instructions gives all the values for a request.
"""

import functools
import operator
from collections.abc import Callable, Iterable

import numpy as np

from flowengine.ops.guards import Guard
from flowengine.ops.sizes import FUNCTIONS, Dim, Factor, Sizes
from flowengine.ops.types import INT64, Array

_OPERATIONS: dict[str, Callable[[int, int], int]] = FUNCTIONS | {
    "add": operator.add,
    "mul": operator.mul,
    "equal": operator.eq,
    "at_least": operator.ge,
}
_IDENTITIES = {"add": 0, "mul": 1}
_LARGEST = 2**62  # beyond any memory, and still safe to add to


class SizeTable:
    """Expressions as straight-line code. Each method that adds one returns its register."""

    def __init__(self) -> None:
        self.initial: list[int] = []  # each constant in its register, and 0 in the others
        self.names: dict[str, int] = {}  # the register of each named size
        # Each is an operation, its two operands' registers, and its result's.
        self.instructions: list[tuple[Callable[[int, int], int], int, int, int]] = []
        self._results: dict[tuple[str, int, int], int] = {}
        self._constants: set[int] = set()
        self._registers: dict[Dim, int] = {}

    def add(self, dim: Dim) -> int:
        register = self._registers.get(dim)
        if register is None:
            if isinstance(dim, int):
                register = self._new_register(dim)
                self._constants.add(register)
            else:
                register = self.fold("add", (self._term(*term) for term in dim.terms), 0)
            self._registers[dim] = register
        return register

    def add_all(self, dims: Iterable[Dim]) -> Array:
        """The registers as an index into what `evaluate` returns."""
        return np.array([self.add(dim) for dim in dims], np.intp)

    def add_guards(self, guards: Iterable[Guard]) -> int:
        """A register that is 1 if all the guards hold, and otherwise 0."""
        zero = self.add(0)

        def holds(guard: Guard) -> int:
            tests = (
                self.apply("equal" if must_be_zero else "at_least", self.add(expression), zero)
                for expression, must_be_zero in guard
            )
            return self.fold("max", tests, 0)

        return self.fold("min", map(holds, guards), 1)

    def apply(self, operation: str, a: int, b: int) -> int:
        """The operation on two registers."""
        if a in self._constants and b in self._constants:
            return self.add(int(_OPERATIONS[operation](self.initial[a], self.initial[b])))
        if operation in _IDENTITIES and self.add(_IDENTITIES[operation]) in (a, b):
            return b if a == self.add(_IDENTITIES[operation]) else a
        if (operation, a, b) not in self._results:
            result = self._results[operation, a, b] = self._new_register(0)
            self.instructions.append((_OPERATIONS[operation], a, b, result))
        return self._results[operation, a, b]

    def select(self, flag: int, chosen: int, otherwise: int) -> int:
        """One of two registers, by a third that is 1 or 0."""
        negation = self.apply("equal", flag, self.add(0))
        return self.apply(
            "add", self.apply("mul", flag, chosen), self.apply("mul", negation, otherwise)
        )

    def fold(self, operation: str, registers: Iterable[int], if_none: int) -> int:
        """The operation over any number of registers. With none, it is the number `if_none`."""
        listed = list(registers) or [self.add(if_none)]
        return functools.reduce(functools.partial(self.apply, operation), listed)

    def numbers(self, sizes: Sizes) -> list[int]:
        """Every register's value."""
        values = self.initial.copy()
        for name, register in self.names.items():
            values[register] = sizes[name]
        for operation, a, b, result in self.instructions:
            values[result] = operation(values[a], values[b])
        return values

    def evaluate(self, sizes: Sizes) -> Array:
        """The same as an array. A value that would overflow is clipped, since no tensor has it."""
        values = self.numbers(sizes)
        try:
            return np.fromiter(values, INT64, len(values))
        except OverflowError:
            return np.array(values, object).clip(-_LARGEST, _LARGEST).astype(INT64)

    def _term(self, factors: Iterable[Factor], coefficient: int) -> int:
        registers = [self._factor(factor) for factor in factors]
        return self.fold("mul", [*registers, self.add(coefficient)], 1)

    def _factor(self, factor: Factor) -> int:
        if not isinstance(factor, str):
            return self.fold(factor.function, map(self.add, factor.arguments), 0)
        if factor not in self.names:
            self.names[factor] = self._new_register(0)
        return self.names[factor]

    def _new_register(self, value: int) -> int:
        self.initial.append(value)
        return len(self.initial) - 1
