"""Guards: the conditions on named sizes that a type rule can neither prove nor rule out.

A type rule asks `may_hold` wherever extents must agree. With numbers, that is a plain test. With
named sizes it answers "maybe", and within `recording` it also notes the condition, so that each
request can check it without running the rule again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from flowengine.ops.sizes import Dim, Sizes, evaluate, names_in, never_negative


class Condition(NamedTuple):
    """Says that an expression is zero, or else that it is at least zero."""

    expression: Dim
    must_be_zero: bool


Guard: TypeAlias = tuple[Condition, ...]  # at least one of them must hold

_recorded: ContextVar[list[Guard] | None] = ContextVar("recorded guards", default=None)


def equal(a: Dim, b: Dim) -> Condition:
    return Condition(0 if a == b else a - b, must_be_zero=True)


def at_least(a: Dim, b: Dim) -> Condition:
    return Condition(a - b, must_be_zero=False)


def may_hold(*alternatives: Condition) -> bool:
    """False only if none of the conditions can hold, whatever the named sizes are."""
    undecided = []
    for condition in alternatives:
        expression, must_be_zero = condition
        if expression == 0 or (not must_be_zero and never_negative(expression)):
            return True
        if not isinstance(expression, int):
            undecided.append(condition)
    if undecided and (guards := _recorded.get()) is not None:
        guards.append(tuple(undecided))
    return bool(undecided)


def fails(guard: Guard, sizes: Sizes) -> bool:
    """False too if it needs a size that is not among these."""
    if not names_in(guard) <= sizes.keys():
        return False
    values = ((evaluate(expression, sizes), must_be_zero) for expression, must_be_zero in guard)
    return not any(value == 0 if must_be_zero else value >= 0 for value, must_be_zero in values)


@contextmanager
def recording() -> Iterator[list[Guard]]:
    """Collects a guard for each "maybe" that `may_hold` gives within the block."""
    guards: list[Guard] = []
    token = _recorded.set(guards)
    try:
        yield guards
    finally:
        _recorded.reset(token)
