"""A size table gives the values that its expressions have."""

import itertools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowengine.ops import sizes
from flowengine.ops.guards import at_least, equal
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import Size

A, B, C = map(Size.named, "abc")


def divide(a, b):
    return 0 if b == 0 else a // b


def broadcast(a, b):
    return sizes.broadcast(a, b) if isinstance(a, Size) and isinstance(b, Size) else a


OPERATIONS = [operator.add, operator.sub, operator.mul, sizes.minimum, sizes.maximum]
OPERATIONS += [divide, broadcast]
expressions = st.recursive(
    st.sampled_from([A, B, C]) | st.integers(-9, 9) | st.sampled_from([2**31 - 1, -(2**40)]),
    lambda inner: st.builds(lambda f, a, b: f(a, b), st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
extents = st.integers(0, 3) | st.integers(0, 1000) | st.integers(0, 2**40)


def clipped(number):
    return max(-(2**62), min(number, 2**62))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(expressions, min_size=1, max_size=4), extents, extents, extents)
def test_registers_hold_the_values_of_their_expressions(dims, a, b, c):
    table, known = SizeTable(), {"a": a, "b": b, "c": c}
    registers = table.add_all(dims)
    found = table.evaluate(known)[registers].tolist()
    assert list(map(clipped, found)) == [clipped(sizes.evaluate(dim, known)) for dim in dims]


@pytest.mark.parametrize(
    "dim, a, b, expected",
    [
        ((A - 10) // 3, 2, 0, -3),
        ((A - 10) // B, 2, 3, -3),
        (A // (B - 5), 7, 3, -4),
        (A // (B + 1 - A), 3, 2, 0),
        (sizes.ceil_div(A - B, 4), 1, 8, -1),
        (sizes.broadcast(A, B), 1, 0, 0),
        (A * B + 1, 2**30, 2**30, 2**60 + 1),
        ((A * A * A + 1) // (B * B + 1), 2**30, 2**30, 2**30 - 1),
        (A * B, 2**40, 2**40, 2**62),
        (-A * B, 2**40, 2**40, -(2**62)),
    ],
    ids=str,
)
def test_division_rounds_down_and_only_results_are_clipped(dim, a, b, expected):
    table = SizeTable()
    register = table.add(dim)
    values = table.evaluate({"a": a, "b": b})
    assert (values[register], values.dtype) == (expected, "int64")


def test_a_shared_part_is_computed_once():
    table = SizeTable()
    whole, count = table.add((A * B + 1) // 2), len(table.instructions)
    assert table.add((1 + B * A) // 2) == whole
    table.add_all([A * B + 1, A * B, A, 7])
    assert len(table.instructions) == count == 3


def test_guards_need_one_condition_each_and_can_select_a_value():
    table = SizeTable()
    flag = table.add_guards([(equal(A, B), equal(A, 1)), (at_least(B, 2),)])
    chosen = table.select(flag, table.add(A - 5), table.add(B))
    always, never = table.add_guards([]), table.add_guards([()])
    for a, b in itertools.product(range(4), repeat=2):
        holds = a in (b, 1) and b >= 2
        values = table.evaluate({"a": a, "b": b})[[flag, chosen, always, never]]
        assert values.tolist() == [holds, a - 5 if holds else b, 1, 0]
