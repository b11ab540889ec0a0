"""The strides that stand for a chain of moves, against NumPy's own moves."""

import math

import numpy as np

from flowengine.ops.movement import Broadcast, Reshape, Slice, Transpose
from flowengine.ops.strided import layout_of
from flowengine.ops.types import INT64, TensorType


def random_move(random, shape):
    kind = random.integers(4)
    if kind == 0:
        return Transpose(tuple(random.permutation(len(shape)).tolist()))
    if kind == 1:
        return Broadcast(tuple(3 if n == 1 else n for n in shape))
    if kind == 2:
        axis, step = random.integers(len(shape)), int(random.choice([-1, 1, 2]))
        start = int(random.integers(shape[axis]))
        return Slice.of(shape, {axis: (start, step, len(range(shape[axis])[start::step]))})
    dims, rest = [], math.prod(shape)
    for _ in range(random.integers(4)):
        dims.append(math.gcd(rest, int(random.choice([1, 2, 3, 4, 6]))))
        rest //= dims[-1]
    return Reshape((*dims, rest))


def test_a_layout_finds_each_element():
    random, found = np.random.default_rng(0), []
    for _ in range(2000):
        x = source = np.arange(48).reshape(2, 1, 6, 4)
        moves = []
        for _ in range(random.integers(1, 5)):
            moves.append(random_move(random, x.shape))
            [x] = moves[-1].evaluate([x])
        if layout := layout_of(TensorType(INT64, source.shape), tuple(moves)):
            axes = zip(np.indices(x.shape), layout.repeats, layout.strides, strict=True)
            places = layout.offset + sum(index // repeats * step for index, repeats, step in axes)
            np.testing.assert_array_equal(places, x, str(moves))
            found.append(layout)
    assert len(found) > 1000 and any(max(layout.repeats) > 1 for layout in found)
