"""Converters for ONNX's random operators."""

from collections.abc import Sequence

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.onnx.protos import dtype_of
from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import full
from flowengine.layers.graph import Value
from flowengine.layers.known import known_number
from flowengine.layers.random import RandomSource
from flowengine.layers.terms import apply
from flowengine.ops.sizes import Dims
from flowengine.ops.types import BOOL, FLOAT32, FLOAT64, DType


def _source(node: Node, seed: float | None) -> RandomSource:
    return RandomSource(node.graph, seed, node.rounds)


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
    return _source(node, seed).normal(*_like(x, shape, dtype), mean, scale)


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
    return _source(node, seed).uniform(*_like(x, shape, dtype), low, high)


@converts("Bernoulli")
def bernoulli(node: Node, x: Value, *, dtype: int = 0, seed: float | None = None) -> Value:
    ones = _source(node, seed).flags(x)
    return cast(ones, dtype_of(dtype) if dtype else x.dtype)


@converts("Multinomial")
def multinomial(
    node: Node, x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Value:
    return _source(node, seed).classes(x, sample_size, dtype_of(dtype))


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
    kept = _source(node, seed).legacy_uniform(x.dims) >= cast(share, FLOAT64)
    y = wide(x)
    y = y * cast(kept, y.dtype) / cast(1 - share, y.dtype)
    return [cast(y, x.dtype), kept]
