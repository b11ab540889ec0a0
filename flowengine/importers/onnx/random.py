"""Converters for ONNX's random operators.

Runs share no state. So a node with a seed draws the same numbers in every run, and one without
draws new ones. Each round of a loop draws its own.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.random import RandomState

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import full, shape_value
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import known_number
from flowengine.layers.terms import apply
from flowengine.ops.sizes import Dims
from flowengine.ops.types import BOOL, FLOAT32, FLOAT64, Array, DType, TensorType, require

Draw: TypeAlias = Callable[[RandomState, Array], Array]


def _generator(seed: float | None, rounds: Sequence[Array]) -> RandomState:
    if seed is None:
        return RandomState()
    key = int(seed) if seed == int(seed) else int(np.float32(seed).view(np.uint32))
    words = [number % 2**32 for number in (key, *map(int, rounds))]
    return RandomState(words if rounds else words[0])


def _random(
    node: Node, draw: Draw, operand: Value, result: TensorType, seed: float | None
) -> Value:
    def call(array: Array, *rounds: Array) -> list[Array]:
        return [draw(_generator(seed, rounds), array)]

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
    return _drawn(node, lambda g, size: g.normal(mean, scale, size), *_like(x, shape, dtype), seed)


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
    return _drawn(node, lambda g, size: g.uniform(low, high, size), *_like(x, shape, dtype), seed)


def _chances(node: Node, dims: Dims, seed: float | None) -> Value:
    return _drawn(node, lambda g, size: g.uniform(0, 1, size), dims, FLOAT64, seed)


@converts("Bernoulli")
def bernoulli(node: Node, x: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    ones = _chances(node, x.dims, seed) < cast(wide(x), FLOAT64)
    return cast(ones, dtype_of(dtype) if dtype else x.dtype)


@converts("Multinomial")
def multinomial(
    node: Node, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    def draw(generator: RandomState, logits: Array) -> Array:
        noise = generator.gumbel(size=(len(logits), sample_size, logits.shape[1]))
        return np.asarray((logits[:, None] + noise).argmax(-1))

    require(x.rank == 2, f"needs (batch, classes), got {x.type}")
    result = TensorType(dtype_of(dtype), (x.dims[0], sample_size))
    return _random(node, draw, wide(x), result, seed)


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
    kept = _chances(node, x.dims, seed) >= cast(share, FLOAT64)
    y = wide(x)
    y = y * cast(kept, y.dtype) / cast(1 - share, y.dtype)
    return [cast(y, x.dtype), kept]
