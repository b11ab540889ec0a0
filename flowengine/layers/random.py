"""Random numbers, which are drawn on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import RandomState

from flowengine.layers.conversion import wide
from flowengine.layers.creation import shape_value
from flowengine.layers.graph import Graph, Value
from flowengine.layers.host import on_host
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import Array, DType, TensorType, require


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
        return self._filled(lambda g, size: g.normal(mean, scale, size), dims, dtype)

    def uniform(self, dims: Dims, dtype: DType, low: float = 0, high: float = 1) -> Value:
        return self._filled(lambda g, size: g.uniform(low, high, size), dims, dtype)

    def classes(self, logits: Value, count: Dim, dtype: DType) -> Value:
        """For each row, `count` positions, with the chances that its softmax gives them."""

        def draw(generator: RandomState, rows: Array, size: Array) -> Array:
            noise = generator.gumbel(size=(*size, rows.shape[1]))
            return np.asarray((rows[:, None] + noise).argmax(-1))

        require(logits.rank == 2, f"needs (batch, classes), got {logits.type}")
        return self._filled(draw, (logits.dims[0], count), dtype, wide(logits))

    def _filled(
        self, draw: Callable[..., Array], dims: Dims, dtype: DType, *operands: Value
    ) -> Value:
        """`draw` takes a generator, the operands, and the shape of the result."""
        given = [*operands, shape_value(self.graph, dims)]
        seed, count = self.seed, len(given)

        def call(*arrays: Array) -> list[Array]:
            return [draw(_generator(seed, arrays[count:]), *arrays[:count])]

        result = TensorType(dtype, dims)
        return on_host("random", call, [*given, *self.rounds], [result], is_pure=False)[0]


def _generator(seed: float | None, rounds: Sequence[Array]) -> RandomState:
    if seed is None:
        return RandomState()
    key = int(seed) if seed == int(seed) else int(np.float32(seed).view(np.uint32))
    words = [number % 2**32 for number in (key, *map(int, rounds))]
    return RandomState(words if rounds else words[0])
