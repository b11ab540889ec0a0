import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from flowengine.ops import sizes
from flowengine.ops.sizes import Size

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
]
trees = st.recursive(
    st.sampled_from("ab") | st.integers(-9, 9),
    lambda inner: (
        st.tuples(st.sampled_from(OPERATIONS), inner, inner)
        | st.tuples(st.just((operator.floordiv,) * 2), inner, st.integers(1, 9))
    ),
    max_leaves=12,
)


def fold(tree, side, leaf):
    if isinstance(tree, tuple):
        return tree[0][side](fold(tree[1], side, leaf), fold(tree[2], side, leaf))
    return leaf(tree) if isinstance(tree, str) else tree


@settings(max_examples=500, deadline=None, derandomize=True)
@given(trees, st.integers(0, 50), st.integers(0, 50))
def test_simplifying_never_changes_a_value(tree, a, b):
    known = {"a": a, "b": b}
    symbolic, expected = fold(tree, 0, Size.named), fold(tree, 1, known.get)
    assert sizes.evaluate(symbolic, known) == expected
    assert expected >= 0 or not sizes.never_negative(symbolic)


def test_equal_expressions_compare_equal():
    a, b = Size.named("a"), Size.named("b")
    assert (a + 1) * b - b == b * a
    assert (a * b * 384) // (a * 12) == 32 * b
    assert a - a == 0
    assert ((a + 1) // 2 + 1) // 2 == (a + 3) // 4
    assert sizes.broadcast(a, sizes.minimum(a, 512)) == a


@settings(max_examples=200, deadline=None, derandomize=True)
@given(trees, st.integers(-3, 3))
def test_arithmetic_with_a_number_gives_the_canonical_form(tree, number):
    size, other = fold(tree, 0, Size.named), Size.named("c")
    assert size + number == (size + (other + number)) - other
    assert size * number == size * (other + number) - size * other
