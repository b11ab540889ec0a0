"""Random numbers, which are drawn on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from numpy.random import SFC64, Generator, RandomState
from numpy.typing import ArrayLike

from flowengine.layers.activation import softmax
from flowengine.layers.conversion import wide
from flowengine.layers.creation import shape_value
from flowengine.layers.graph import Graph, Value
from flowengine.layers.host import on_host
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import BOOL, FLOAT64, Array, DType, TensorType, require

Seed: TypeAlias = int | list[int] | None


@dataclass(frozen=True)
class RandomSource:
    """One node's source of random numbers.

    Runs share no state. So with a seed it draws the same numbers in every run, and without one it
    draws new ones. `rounds` are the iteration numbers of the loops around it: each draws its own.
    """

    graph: Graph
    seed: float | None
    rounds: Sequence[Value]

    def normal(self, dims: Dims, dtype: DType, mean: float = 0, scale: float = 1) -> Value:
        return self._filled(partial(_normal, mean, scale), dims, dtype)

    def uniform(self, dims: Dims, dtype: DType, low: float = 0, high: float = 1) -> Value:
        return self._filled(partial(_uniform, low, high), dims, dtype)

    def legacy_uniform(self, dims: Dims) -> Value:
        """From 0 to 1, by NumPy's older and slower generator, which ONNX's Dropout cases expect."""
        return self._filled(_legacy_uniform, dims, FLOAT64)

    def flags(self, chances: Value) -> Value:
        """Each is true with its own chance."""
        return self._filled(_flags, chances.dims, BOOL, wide(chances))

    def classes(self, logits: Value, count: Dim, dtype: DType) -> Value:
        """For each row, `count` positions, with the chances that its softmax gives them."""
        require(logits.rank == 2, f"needs (batch, classes), got {logits.type}")
        return self._filled(_classes, (logits.dims[0], count), dtype, softmax(wide(logits)))

    def _filled(
        self, draw: Callable[..., ArrayLike], dims: Dims, dtype: DType, *operands: Value
    ) -> Value:
        """`draw` takes a seed, the operands, and the shape of the result."""
        given = [*operands, shape_value(self.graph, dims)]
        call = partial(_draw_with_seed, draw, self.seed, len(given))
        result = TensorType(dtype, dims)
        return on_host("random", call, [*given, *self.rounds], [result], is_pure=False)[0]


def _draw_with_seed(
    draw: Callable[..., ArrayLike], seed: float | None, count: int, *arrays: Array
) -> list[ArrayLike]:
    """The first `count` arrays are for `draw`, and the others are the loops' iteration numbers."""
    return [draw(_seed_of(seed, arrays[count:]), *arrays[:count])]


def _normal(mean: float, scale: float, key: Seed, size: Array) -> ArrayLike:
    return _generator(key).normal(mean, scale, size)


def _uniform(low: float, high: float, key: Seed, size: Array) -> Array:
    return low + (high - low) * np.asarray(_generator(key).random(size))


def _legacy_uniform(key: Seed, size: Array) -> ArrayLike:
    return RandomState(key).random(size)


def _flags(key: Seed, chances: Array, size: Array) -> Array:
    return np.asarray(_generator(key).random(size) < chances)


def _classes(key: Seed, chances: Array, size: Array) -> Array:
    """Bisects a row's running sums, for the first that is above a share of the whole."""
    sums = chances.cumsum(1, FLOAT64)
    targets = _generator(key).random(size) * sums[:, -1:]
    passed, last = np.zeros(targets.shape, int), sums.shape[1] - 1
    for bit in reversed(range(last.bit_length())):
        ahead = np.minimum(passed + 2**bit, last)
        passed = np.where(np.take_along_axis(sums, ahead - 1, 1) <= targets, ahead, passed)
    return passed


def _generator(key: Seed) -> Generator:
    return Generator(SFC64(key))


def _seed_of(seed: float | None, rounds: Sequence[Array]) -> Seed:
    if seed is None:
        return None
    key = int(seed) if seed == int(seed) else int(np.float32(seed).view(np.uint32))
    words = [number % 2**32 for number in (key, *map(int, rounds))]
    return words if rounds else words[0]
