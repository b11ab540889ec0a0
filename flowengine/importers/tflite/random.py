"""Converters for TFLite's random operators."""

from flowengine.importers.tflite.node import Node, converts
from flowengine.layers.graph import Value
from flowengine.layers.random import RandomSource
from flowengine.ops.types import FLOAT32

_SEED_FACTOR = 1_000_003  # makes one seed of the two


def _source(node: Node, seed: int, seed2: int) -> RandomSource:
    """Two seeds of 0 mean none."""
    combined = (seed * _SEED_FACTOR + seed2) % 2**32
    return RandomSource(node.graph, combined if seed or seed2 else None, node.rounds)


@converts("RANDOM_STANDARD_NORMAL")
def random_normal(node: Node, shape: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    return _source(node, seed, seed2).normal(tuple(node.extents(shape, "sizes")), FLOAT32)


@converts("RANDOM_UNIFORM")
def random_uniform(node: Node, shape: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    return _source(node, seed, seed2).uniform(tuple(node.extents(shape, "sizes")), FLOAT32)


@converts("MULTINOMIAL")
def multinomial(node: Node, logits: Value, count: Value, *, seed: int = 0, seed2: int = 0) -> Value:
    draws = node.extent(count, "the number of samples")
    return _source(node, seed, seed2).classes(logits, draws, node.outputs[0].dtype)
