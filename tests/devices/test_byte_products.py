"""8-bit products against NumPy's exact sums, for each sign, zero point and end of a row."""

import numpy as np
import pytest

from tests.support.nets import Net, assert_matches

# Of A and of B: the type and zero point, and then the product's rows, depth and columns.
CASES = [
    ("int8", 0, "int8", 0, 7, 48, 19),
    ("int8", -128, "uint8", 255, 3, 31, 5),
    ("uint8", 255, "int8", 0, 5, 28, 16),
    ("uint8", 3, "uint8", 99, 1, 41, 33),
    ("uint8", 0, "int8", -7, 2, 2, 1),
]


def codes(net, dtype, shape):
    """Most are the type's extremes, at which a sum of two products overflows 16 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    anything = net.random.integers(low, high + 1, shape)
    return np.choose(net.random.integers(0, 4, shape), [low, low, high, anything]).astype(dtype)


@pytest.mark.parametrize("a_type, a_zero, b_type, b_zero, rows, depth, columns", CASES)
def test_the_sums_are_exact(any_tiling, a_type, a_zero, b_type, b_zero, rows, depth, columns):
    net = Net()
    a, b = codes(net, a_type, (rows, depth)), codes(net, b_type, (depth, columns))
    x = net.input(a.shape, a_type, values=a)
    y = net.MatMulInteger(x, b, np.array(a_zero, a_type), np.array(b_zero, b_type))
    expected = (a.astype("int32") - a_zero) @ (b.astype("int32") - b_zero)
    assert_matches(any_tiling.load(net.model(y), fallback=False).run(net.feed), {y: expected})
