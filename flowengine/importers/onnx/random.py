"""Converters for ONNX's random operators.

Runs share no state. So a node with a seed draws the same numbers in every run, and one without
draws new ones. Each round of a loop draws its own.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.random import SFC64, Generator, RandomState

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.activation import softmax
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import full, shape_value
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import known_number
from flowengine.layers.terms import apply
from flowengine.ops.sizes import Dims
from flowengine.ops.types import BOOL, FLOAT32, FLOAT64, Array, DType, TensorType, require

Seed: TypeAlias = int | list[int] | None
Draw: TypeAlias = Callable[[Seed, Array], Array]


def _seed_of(seed: float | None, rounds: Sequence[Array]) -> Seed:
    if seed is None:
        return None
    key = int(seed) if seed == int(seed) else int(np.float32(seed).view(np.uint32))
    words = [number % 2**32 for number in (key, *map(int, rounds))]
    return words if rounds else words[0]


def _generator(seed: Seed) -> Generator:
    return Generator(SFC64(seed))


def _random(
    node: Node, draw: Draw, operand: Value, result: TensorType, seed: float | None
) -> Value:
    def call(array: Array, *rounds: Array) -> list[Array]:
        return [draw(_seed_of(seed, rounds), array)]

    return on_host("random", call, [operand, *node.rounds], [result], is_pure=False)[0]


def _drawn(node: Node, draw: Draw, dims: Dims, dtype: DType, seed: float | None) -> Value:
    return _random(node, draw, shape_value(node.graph, dims), TensorType(dtype, dims), seed)


def _like(x: Value | None, shape: Sequence[int], dtype: int) -> tuple[Dims, DType]:
    usual = FLOAT32 if x is None else x.dtype
    return tuple(shape) if x is None else x.dims, dtype_of(dtype) if dtype else usual


@converts("RandomNormal", "RandomNormalLike")
def random_normal(
    node: Node,
    x: Value | None = None,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Value:
    def draw(key: Seed, size: Array) -> Array:
        return _generator(key).normal(mean, scale, size)

    return _drawn(node, draw, *_like(x, shape, dtype), seed)


@converts("RandomUniform", "RandomUniformLike")
def random_uniform(
    node: Node,
    x: Value | None = None,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: Sequence[int] = (),
) -> Value:
    def draw(key: Seed, size: Array) -> Array:
        return low + (high - low) * np.asarray(_generator(key).random(size))

    return _drawn(node, draw, *_like(x, shape, dtype), seed)


@converts("Bernoulli")
def bernoulli(node: Node, x: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    def draw(key: Seed, chances: Array) -> Array:
        return np.asarray(_generator(key).random(chances.shape) < chances)

    ones = _random(node, draw, wide(x), TensorType(BOOL, x.dims), seed)
    return cast(ones, dtype_of(dtype) if dtype else x.dtype)


@converts("Multinomial")
def multinomial(
    node: Node, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    def draw(key: Seed, chances: Array) -> Array:
        """Bisects each row's running sums, for the first that exceeds a random share of its sum."""
        sums = chances.cumsum(1, FLOAT64)
        targets = _generator(key).random((len(sums), sample_size)) * sums[:, -1:]
        passed, last = np.zeros(targets.shape, int), sums.shape[1] - 1
        for bit in reversed(range(last.bit_length())):
            further = np.minimum(passed + 2**bit, last)
            passed = np.where(np.take_along_axis(sums, further - 1, 1) <= targets, further, passed)
        return passed

    require(x.rank == 2, f"needs (batch, classes), got {x.type}")
    result = TensorType(dtype_of(dtype), (x.dims[0], sample_size))
    return _random(node, draw, softmax(wide(x)), result, seed)


@converts("Dropout")
def dropout(
    node: Node,
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
) -> list[Value]:
    """`ratio` and `seed` concern only training."""
    if training_mode is None or known_number(training_mode) == 0:
        return [x, full(node.graph, x.dims, 1, BOOL if node.opset >= 10 else x.dtype)]
    share = wide(ratio) if isinstance(ratio, Value) else node.constant(0.5, FLOAT32)
    share = apply("where", training_mode, share, 0)
    # The standard's cases expect the numbers of NumPy's older and slower generator.
    chances = _drawn(node, lambda key, size: RandomState(key).random(size), x.dims, FLOAT64, seed)
    kept = chances >= cast(share, FLOAT64)
    y = wide(x)
    y = y * cast(kept, y.dtype) / cast(1 - share, y.dtype)
    return [cast(y, x.dtype), kept]
