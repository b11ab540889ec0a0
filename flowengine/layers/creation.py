"""Tensors that are made from numbers and sizes: constants, shapes, fills and ranges."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from flowengine.layers.conversion import cast, wide
from flowengine.layers.graph import Graph, Value
from flowengine.layers.known import decide, known_size
from flowengine.layers.movement import expand, view
from flowengine.layers.terms import apply
from flowengine.ops.shapes import Iota, Shape
from flowengine.ops.sizes import Dim, Dims, ceil_div, maximum
from flowengine.ops.types import INT64, Array, DType, require


def constant(
    graph: Graph, data: Array | float | Sequence[float], dtype: DType | None = None
) -> Value:
    """It is named after the node that is being built."""
    with np.errstate(over="ignore"):
        return graph.constant(np.asarray(data, dtype), name=str(graph.innermost.current_node))


def full(graph: Graph, dims: Iterable[Dim], fill: float, dtype: DType) -> Value:
    return expand(constant(graph, fill, dtype), dims)


def zeros(graph: Graph, count: Dim, dtype: DType) -> Value:
    """A vector, which is a constant if its length is fixed."""
    if isinstance(count, int):
        return constant(graph, np.zeros(count, dtype))
    return full(graph, [count], 0, dtype)


def shape_value(graph: Graph, dims: Iterable[Dim]) -> Value:
    """Sizes as an int64 vector."""
    return graph.emit(Shape(tuple(dims)))


def size_value(graph: Graph, dim: Dim, dtype: DType = INT64) -> Value:
    """A size as a scalar."""
    if isinstance(dim, int):
        return constant(graph, dim, dtype)
    return cast(view(shape_value(graph, [dim]), ()), dtype)


def positions(graph: Graph, count: Dim, trailing: int = 0, dtype: DType = INT64) -> Value:
    """0, 1, 2 and so on, along an axis that has `trailing` more after it."""
    return view(cast(graph.emit(Iota(count)), dtype), (count, *[1] * trailing))


def arange(start: Value, limit: Value, delta: Value, *, rounds_steps: bool = False) -> Value:
    """From `start` in steps of `delta`, up to but without `limit`.

    With `rounds_steps`, floats count their steps in their own precision, and not in float64.
    """
    graph, bounds = start.graph, [wide(view(x, ())) for x in (start, limit, delta)]
    first, last, step = map(known_size, bounds)
    if first is not None and last is not None and isinstance(step, int) and step:
        count = ceil_div(maximum(last - first if step > 0 else first - last, 0), abs(step))
    else:
        [count] = decide(graph, "read_range", partial(_length_of_range, rounds_steps), 1, *bounds)
    steps = positions(graph, count, dtype=bounds[0].dtype)
    return cast(apply("add", apply("mul", steps, bounds[2]), bounds[0]), start.dtype)


def _length_of_range(
    rounds_steps: bool, _: Dims, start: Array, limit: Array, delta: Array
) -> list[int]:
    require(bool(delta), "delta must not be 0")
    if start.dtype.kind != "f":
        return [len(range(start.item(), limit.item(), delta.item()))]
    with np.errstate(over="ignore"):
        steps = ((limit - start) / (delta if rounds_steps else delta.astype(float))).item()
    require(math.isfinite(steps), f"a range from {start} to {limit} by {delta} has no end")
    return [max(math.ceil(steps), 0)]
