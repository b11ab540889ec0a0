"""Converters that pick elements by their positions, or find positions."""

from typing import cast, get_args

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.operands import Integers
from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked
from flowengine.ops.deferred import Declared
from flowengine.ops.movement import Broadcast, Gather
from flowengine.ops.ordering import Combination, Ranking, Scatter
from flowengine.ops.sizes import Dim, Dims, product
from flowengine.ops.types import BOOL, INT64, Array, axis_in, may_equal, require


@converts("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.add(Gather(axis_in(axis, x.rank)), x, indices)


def flat_rows(node: Node, extents: Dims, coordinates: list[Value]) -> Value:
    """The row-major positions of valid coordinates, which broadcast against each other."""
    flat = coordinates[0] if coordinates else node.size(0)
    for extent, coordinate in zip(extents[1:], coordinates[1:], strict=False):
        flat = flat * node.size(extent) + coordinate
    return flat


def rows_of(node: Node, x: Value, depth: int, rows: Value) -> Value:
    """Looks up flat positions along the first `depth` axes."""
    return node.add(Gather(0), node.reshape(x, (product(x.dims[:depth]), *x.dims[depth:])), rows)


def scattered(
    node: Node, x: Value, depth: int, rows: Value, updates: Value, reduction: str = "none"
) -> Value:
    require(reduction in get_args(Combination), f"unknown reduction {reduction!r}")
    expected = (*rows.dims, *x.dims[depth:])
    fits = updates.rank == len(expected) and all(map(may_equal, updates.dims, expected))
    require(fits, f"the updates must have shape {expected}, got {updates.type}")
    count, width = rows.type.size, product(x.dims[depth:])
    shapes = (product(x.dims[:depth]), width), (count,), (count, width)
    operands = map(node.reshape, (x, rows, updates), shapes)
    return node.reshape(node.add(Scatter(cast(Combination, reduction)), *operands), x.dims)


def _own_positions(node: Node, count: Dim, extent: Dim, trailing: int) -> Value:
    positions = node.positions(count, trailing)
    return positions if count == extent else checked(positions, extent)


def _element_rows(node: Node, x: Value, indices: Value, axis: int) -> Value:
    require(x.rank == indices.rank, f"indices {indices.type} must have the rank of {x.type}")
    axis = axis_in(axis, x.rank)
    coordinates = [
        checked(indices, extent)
        if n == axis
        else _own_positions(node, count, extent, x.rank - 1 - n)
        for n, (count, extent) in enumerate(zip(indices.dims, x.dims, strict=True))
    ]
    return flat_rows(node, x.dims, coordinates)


@converts("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return rows_of(node, x, x.rank, _element_rows(node, x, indices, axis))


@converts("ScatterElements", "Scatter")
def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return scattered(node, x, x.rank, _element_rows(node, x, indices, axis), updates, reduction)


def _tuple_rows(node: Node, x: Value, indices: Value, batch: int) -> tuple[int, Value]:
    """How many axes the index tuples and the batch cover, and the flat positions along those."""
    length = indices.dims[-1] if 0 <= batch < indices.rank else None
    fits = isinstance(length, int) and batch + length <= x.rank
    require(fits, f"the last extent of indices {indices.type} must be fixed, and fit {x.type}")
    assert isinstance(length, int)
    shared = [
        _own_positions(node, indices.dims[axis], x.dims[axis], indices.rank - 2 - axis)
        for axis in range(batch)
    ]
    own = [
        checked(node.pick(indices, indices.rank - 1, n), x.dims[batch + n]) for n in range(length)
    ]
    rows = flat_rows(node, x.dims, shared + own)
    return batch + length, rows if length else node.add(Broadcast(indices.dims[:-1]), rows)


@converts("GatherND")
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return rows_of(node, x, *_tuple_rows(node, x, indices, batch_dims))


@converts("ScatterND")
def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return scattered(node, x, *_tuple_rows(node, x, indices, 0), updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    node: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = axis_in(axis, cache.rank)
    require(axis > 0 and mode in ("linear", "circular"), f"mode {mode!r} does not fit axis {axis}")
    extent, places = cache.dims[axis], node.positions(update.dims[axis])
    if starts is not None:
        places = places + node.reshape(starts, (cache.dims[0], *[1] * axis))
    if mode == "circular":
        places = places - places // node.size(extent) * node.size(extent)
    else:  # a negative start must not count from the end
        places = node.trace(lambda t, n: t.where(t >= 0, t - n), places, node.size(extent))
    others = [node.positions(cache.dims[n], axis - n) for n in range(axis)]
    rows = flat_rows(node, cache.dims, [*others, checked(places, extent)])
    return scattered(node, cache, axis + 1, rows, update)


@converts("ReverseSequence")
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    require({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "needs a batch axis and a time axis")
    time = node.positions(x.dims[time_axis], 1 - time_axis)
    lengths = node.reshape(lengths, (x.dims[batch_axis], *[1] * time_axis))
    mirrored = node.trace(lambda t, n: (n - 1 - t).where(t < n, t), time, lengths)
    coordinates = [
        checked(mirrored, x.dims[time_axis]),
        node.positions(x.dims[batch_axis], time_axis),
    ]
    return rows_of(node, x, 2, flat_rows(node, x.dims, coordinates[:: -1 if time_axis else 1]))


@converts("OneHot")
def one_hot(node: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis = axis_in(axis, indices.rank + 1)
    [count] = node.extents(node.reshape(node.cast(depth, INT64), ()), "classes")
    given = layers.expand_dims(node.cast(indices, INT64), axis)
    classes = node.positions(count, indices.rank - axis)
    hot = node.trace(
        lambda i, c, n: i.equals(c) | (i + n).equals(c), given, classes, node.size(count)
    )
    off, on = (node.pick(node.reshape(values, (2,)), 0, position) for position in range(2))
    return node.apply("where", hot, on, off)


@converts("TopK")
def top_k(
    node: Node, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """The results are always sorted, which the standard allows."""
    wanted: Integers = [k] if isinstance(k, int) else k
    [count], axis = node.extents(wanted, "k"), axis_in(axis, x.rank)
    places = node.along(
        node.wide(x), axis, lambda rows: node.add(Ranking(count, bool(largest)), rows)
    )
    return [gather_elements(node, x, places, axis=axis), places]


@converts("NonZero")
def non_zero(node: Node, x: Value) -> Value:
    def find(array: Array) -> list[Array]:
        return [np.argwhere(array).T]

    flags = node.cast(node.wide(x), BOOL)
    return node.on_host("non_zero", find, [flags], [Declared(INT64, (x.rank, "count"))])[0]


@converts("Compress")
def compress(node: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.rank == 1, f"the condition must be a vector, got {condition.type}")
    places = node.pick(non_zero(node, condition), 0, 0)
    if axis is None:
        return rows_of(node, x, x.rank, places)
    return gather(node, x, places, axis=axis)


@converts("Unique")
def unique(node: Node, x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    x = node.reshape(x, (x.type.size,)) if axis is None else x
    along = axis_in(axis or 0, x.rank)

    def find(array: Array) -> list[Array]:
        _, firsts, classes, counts = np.unique(
            array, True, True, True, along if x.rank > 1 else None
        )
        order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
        return [firsts[order], np.argsort(order)[classes.ravel()], counts[order]]

    found, each = Declared(INT64, ("count",)), Declared(INT64, (x.dims[along],))
    firsts, classes, counts = node.on_host("unique", find, [node.wide(x)], [found, each, found])
    return [gather(node, x, firsts, axis=along), firsts, classes, counts]
