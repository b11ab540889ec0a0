"""Reductions and slices whose axes or bounds come from data, so that each run reads them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from flowengine.layers.conditions import is_equal
from flowengine.layers.graph import Value
from flowengine.layers.known import decide
from flowengine.layers.movement import cut, view
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import Cut
from flowengine.ops.sizes import Dim, Dims, maximum
from flowengine.ops.types import Array, axis_in, require

# Reduces some axes, and keeps them with extent 1.
Reducer: TypeAlias = Callable[[Value, Sequence[int]], Value]


def distinct_axes(axes: Array, rank: int) -> list[int]:
    chosen = [axis_in(axis, rank) for axis in axes.ravel().tolist()]
    require(len(set(chosen)) == len(chosen), f"axes {chosen} name one axis twice")
    return chosen


def reduce_by_data(
    reduce: Reducer, x: Value, axes: Value, dropped: int, none_means_all: bool = False
) -> Value:
    """`dropped` is the number of axes, or 0 if they stay with extent 1.

    Each axis becomes a kept one and a reduced one. A run decides which has the extent.
    """
    require(dropped <= x.rank, f"there are more axes than {x.type} has")

    def split(dims: Dims, given: Array) -> list[Dim]:
        chosen = distinct_axes(given, len(dims)) or range(len(dims) * none_means_all)
        pairs = [(1, dim) if axis in chosen else (dim, 1) for axis, dim in enumerate(dims)]
        result = [pair[0] for axis, pair in enumerate(pairs) if not dropped or axis not in chosen]
        return [*(extent for pair in pairs for extent in pair), *result]

    sizes = decide(x.graph, "read_axes", split, 3 * x.rank - dropped, axes, dims=x.dims)
    y = reduce(view(x, sizes[: 2 * x.rank]), range(1, 2 * x.rank, 2))
    return view(y, sizes[2 * x.rank :], "squeeze")


def cut_by_data(
    x: Value,
    axes: Sequence[int],
    rule: Callable[..., Sequence[tuple[Dim, int, Dim]]],
    *operands: Value,
    is_dense: bool = False,
) -> Value:
    """`rule(extents, *operands)` gives a cut for each of `axes`. Dense ones have a step of 1."""

    def read(dims: Dims, *arrays: Array) -> list[Dim]:
        """For each axis a start, a count, and the step as a difference of two sizes."""
        return [
            n
            for start, step, count in rule(dims, *arrays)
            for n in (maximum(start, 0), count, max(step, 0), max(-step, 0))
        ]

    sizes = decide(x.graph, "read_bounds", read, 4 * len(axes), *operands, dims=x.dims)
    cuts: dict[int, Cut] = {}
    for number, axis in enumerate(axes):
        start, count, forwards, backwards = sizes[4 * number : 4 * number + 4]
        cuts[axis] = start, 1 if is_dense else forwards - backwards, count
    return cut(x, cuts)


def squeeze_all(x: Value) -> Value:
    """Drops the axes of extent 1. One that data decides stays, and a run in which it is 1 fails."""
    assumptions = x.graph.assumptions
    kept = [d for d in x.dims if not (assumptions.covers(d) and assumptions.likely(is_equal(d, 1)))]

    def check(extents: Dims) -> list[int]:
        if 1 in extents:
            raise UnsupportedError("without axes, Squeeze cannot drop an axis that data decides")
        return [0]

    if all(map(assumptions.covers, kept)):
        return view(x, kept)
    [zero] = decide(x.graph, "check_squeeze", check, 1, dims=tuple(kept))
    return view(x, [*kept[:-1], kept[-1] + zero])  # which makes the result wait for the check
