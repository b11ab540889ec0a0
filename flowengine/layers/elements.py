"""Reads and writes single elements or rows by their coordinates, and finds coordinates.

Most of these work out flat row numbers, and end in one Gather or one Scatter.
"""

from collections.abc import Sequence
from functools import partial
from typing import cast as as_type
from typing import get_args

import numpy as np

from flowengine.layers.conversion import cast, wide
from flowengine.layers.creation import full, positions, size_value
from flowengine.layers.elementwise import equal, select
from flowengine.layers.graph import Value, layer
from flowengine.layers.host import on_host
from flowengine.layers.indexing import checked, flat_rows, gather, rows_of
from flowengine.layers.movement import (
    along_last_axis,
    as_dims,
    cut,
    expand,
    expand_dims,
    move,
    pick,
    view,
)
from flowengine.layers.terms import apply, trace
from flowengine.ops.deferred import Declared
from flowengine.ops.movement import GatherElements, around
from flowengine.ops.ordering import Combination, Ranking, Scatter
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import BOOL, INT64, Array, axis_in, may_equal, require


@layer
def gather_nd(params: Value, indices: Value, *, name: str | None = None) -> Value:
    """The last axis of `indices` holds positions along the first axes of `params`."""
    require(indices.dims[-1:] != (0,), f"an index must have from 1 to {params.rank} positions")
    return gather_tuples(params, indices)


def gather_tuples(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """`gather_nd`, within each entry of the first `batch_axes` axes, which both operands have."""
    return rows_of(x, *_tuple_rows(x, indices, batch_axes))


def scatter_tuples(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    """A copy of `x`, with the updates at the places that `gather_nd` would read."""
    return scatter_rows(x, *_tuple_rows(x, indices, 0), updates, reduction)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`."""
    require(x.rank == indices.rank, f"indices {indices.type} must have the rank of {x.type}")
    axis = axis_in(axis, x.rank)
    x = cut(x, {n: (0, 1, count) for n, count in enumerate(indices.dims) if n != axis})
    operands = (view(each, around(each.dims, axis)) for each in (x, indices))
    return view(move(GatherElements(), *operands), indices.dims)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none"
) -> Value:
    """A copy of `x`, with the updates at the places that `gather_elements` would read."""
    return scatter_rows(x, x.rank, _element_rows(x, indices, axis), updates, reduction)


def scatter_rows(
    x: Value, depth: int, rows: Value, updates: Value, reduction: str = "none"
) -> Value:
    """`rows` are valid flat positions along the first `depth` axes."""
    require(reduction in (*get_args(Combination), "mean"), f"unknown reduction {reduction!r}")
    expected = (*rows.dims, *x.dims[depth:])
    fits = updates.rank == len(expected) and all(map(may_equal, updates.dims, expected))
    require(fits, f"the updates must have shape {expected}, got {updates.type}")
    count, width = rows.type.size, product(x.dims[depth:])
    shapes = (product(x.dims[:depth]), width), (count,), (count, width)
    operands = map(view, (x, rows, updates), shapes)
    if reduction == "mean":
        return view(_scattered_mean(*operands), x.dims)
    op = Scatter(as_type(Combination, reduction))
    return view(x.graph.emit(op, *operands, quant=x.quant), x.dims)


def _scattered_mean(x: Value, rows: Value, updates: Value) -> Value:
    """Each row's mean with its updates. Integers round down, and their sums cannot overflow."""

    def added(start: Value, terms: Value) -> Value:
        return x.graph.emit(Scatter("add"), start, rows, terms)

    a, b = (
        cast(v, INT64) if v.dtype.kind in "biu" and v.dtype.itemsize < 8 else wide(v)
        for v in (x, updates)
    )
    counts = cast(added(*(full(x.graph, (v.dims[0], 1), 1, INT64) for v in (a, b))), a.dtype)
    if a.dtype.kind == "f":
        return cast(added(a, b) / counts, x.dtype)
    # Each term is divided first, and the remainders are added apart.
    divisors = gather(counts, rows)
    own, given = apply("floor_div", a, counts), apply("floor_div", b, divisors)
    rest = added(a - own * counts, b - given * divisors)
    return cast(added(own, given) + apply("floor_div", rest, counts), x.dtype)


@layer
def top_k(
    x: Value, k: Dim, axis: int = -1, largest: bool = True, *, name: str | None = None
) -> list[Value]:
    """The `k` best entries along an axis, best first, and their positions as int64.

    Ties keep their order, and NaN counts as the largest number.
    """
    [count] = as_dims([k], x)
    op = Ranking(count, largest)
    places = along_last_axis(lambda rows: x.graph.emit(op, rows), wide(x), axis)
    return [gather_elements(x, places, axis), places]


def non_zero(x: Value) -> Value:
    """The coordinates of the elements that are not zero, as (count, rank)."""
    result = Declared(INT64, ("count", x.rank))
    return on_host("non_zero", _non_zero, [cast(wide(x), BOOL)], [result])[0]


def _non_zero(x: Array) -> list[Array]:
    return [np.argwhere(x)]


@layer
def compress(x: Value, mask: Value, *, name: str | None = None) -> Value:
    """NumPy's `x[mask]`: a row for each place along the first axes of `x` where the mask holds.

    Data decides the number of rows, which may be none.
    """
    require(mask.dtype == BOOL, f"the mask must be bool, got {mask.type}")
    fits = mask.rank <= x.rank and all(map(may_equal, mask.dims, x.dims))
    require(fits, f"the mask must have the shape of the first axes of {x.type}, got {mask.type}")
    for axis, dim in enumerate(mask.dims):  # each view makes a run check one open extent
        x = view(x, (*x.dims[:axis], dim, *x.dims[axis + 1 :]), "check")
    return rows_of(x, mask.rank, true_places(mask))


def true_places(mask: Value) -> Value:
    """The flat positions at which a mask holds. One mask is read once, and so gives one size."""
    for workload in mask.graph.innermost.workloads:
        if workload.op.name == "true_places" and workload.inputs == (mask,):
            return as_type(Value, workload.outputs[0])
    return on_host("true_places", _true_places, [mask], [Declared(INT64, ("count",))])[0]


def _true_places(mask: Array) -> list[Array]:
    return [np.flatnonzero(mask)]


def unique(x: Value, axis: int, is_sorted: bool) -> list[Value]:
    """Finds the distinct entries along an axis, sorted or else in the order of their first places.

    It gives each one's first position, which of them each entry of `x` is, and their counts.
    """
    found, each = Declared(INT64, ("count",)), Declared(INT64, (x.dims[axis],))
    return on_host("unique", partial(_unique, axis, is_sorted), [wide(x)], [found, each, found])


def _unique(axis: int, is_sorted: bool, x: Array) -> list[Array]:
    _, firsts, classes, counts = np.unique(x, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[classes.ravel()], counts[order]]


def one_hot(indices: Value, count: Dim, on: Value, off: Value, axis: int) -> Value:
    """An index outside 0 to `count` gives `off` throughout."""
    axis = axis_in(axis, indices.rank + 1)
    classes = positions(indices.graph, count, indices.rank - axis, indices.dtype)
    return select(equal(expand_dims(indices, axis), classes), on, off)


def reverse_sequence(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """For each entry of the batch, reverses as many of its first steps as its length says."""
    require(batch_axis != time_axis, "the batch axis and the time axis must differ")
    depth, graph = max(batch_axis, time_axis) + 1, x.graph
    coordinates = [positions(graph, x.dims[axis], depth - 1 - axis) for axis in range(depth)]
    lengths = view(cast(lengths, INT64), coordinates[batch_axis].dims)
    mirrored = trace(lambda t, n: (n - 1 - t).where(t < n, t), coordinates[time_axis], lengths)
    coordinates[time_axis] = checked(mirrored, x.dims[time_axis])
    return rows_of(x, depth, flat_rows(x.dims, coordinates))


def _own_positions(x: Value, axis: int, count: Dim, trailing: int) -> Value:
    places = positions(x.graph, count, trailing)
    return places if count == x.dims[axis] else checked(places, x.dims[axis])


def _element_rows(x: Value, indices: Value, axis: int) -> Value:
    require(x.rank == indices.rank, f"indices {indices.type} must have the rank of {x.type}")
    axis = axis_in(axis, x.rank)
    coordinates = [
        checked(indices, x.dims[n]) if n == axis else _own_positions(x, n, count, x.rank - 1 - n)
        for n, count in enumerate(indices.dims)
    ]
    return flat_rows(x.dims, coordinates)


def _tuple_rows(x: Value, indices: Value, batch: int) -> tuple[int, Value]:
    """How many axes the index tuples and the batch cover, and the flat positions along those."""
    require(0 <= batch < indices.rank, f"indices {indices.type} have no axis after the batch")
    problem = f"the last extent of indices {indices.type} must be fixed"
    length = x.graph.assumptions.exact(indices.dims[-1], problem)
    require(batch + length <= x.rank, f"the last extent of {indices.type} does not fit {x.type}")
    shared = [_own_positions(x, n, indices.dims[n], indices.rank - 2 - n) for n in range(batch)]
    own = [checked(pick(indices, indices.rank - 1, n), x.dims[batch + n]) for n in range(length)]
    coordinates: Sequence[Value] = shared + own or [size_value(x.graph, 0)]
    rows = flat_rows(x.dims, coordinates)
    return batch + length, rows if length else expand(rows, indices.dims[:-1])
