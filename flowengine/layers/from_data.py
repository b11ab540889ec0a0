"""Layers whose axes come from data, or depend on it, so that each run reads them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from flowengine.layers.conditions import is_equal
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import decide
from flowengine.layers.movement import view
from flowengine.ops.errors import RankChanged
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import INT64, Array, TensorType, axis_in, may_equal, require

# Reduces some axes, and keeps them with extent 1.
Reducer: TypeAlias = Callable[[Value, Sequence[int]], Value]
# Gives new extents from the old ones and some axes.
AxesRule: TypeAlias = Callable[[Dims, Array], list[Dim]]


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
    split = partial(_kept_and_reduced, not dropped, none_means_all)
    sizes = decide(x.graph, "read_axes", split, 3 * x.rank - dropped, axes, dims=x.dims)
    y = reduce(view(x, sizes[: 2 * x.rank]), range(1, 2 * x.rank, 2))
    return view(y, sizes[2 * x.rank :], "squeeze")


def _kept_and_reduced(keeps_axes: bool, none_means_all: bool, dims: Dims, axes: Array) -> list[Dim]:
    """A kept and a reduced extent for each axis, and then the extents of the result."""
    chosen = distinct_axes(axes, len(dims)) or range(len(dims) * none_means_all)
    pairs = [(1, dim) if axis in chosen else (dim, 1) for axis, dim in enumerate(dims)]
    result = [pair[0] for axis, pair in enumerate(pairs) if keeps_axes or axis not in chosen]
    return [*(extent for pair in pairs for extent in pair), *result]


def spread_pads(pads: Value, axes: Value, rank: int) -> Value:
    """From the widths before some axes and then after them, makes the same list for all axes."""
    result = TensorType(INT64, (2 * rank,))
    return on_host("spread_pads", partial(_spread_pads, rank), [pads, axes], [result])[0]


def _spread_pads(rank: int, pads: Array, axes: Array) -> list[Array]:
    every = np.zeros((2, rank), INT64)
    every[:, distinct_axes(axes, rank)] = pads.reshape(2, axes.size)
    return [every.ravel()]


def view_by_data(x: Value, rule: AxesRule, axes: Value, rank: int) -> Value:
    """The same elements, with the `rank` extents that one of the rules below gives."""
    return view(x, decide(x.graph, "read_axes", rule, rank, axes, dims=x.dims))


def with_axis(dims: Dims, axis: Array) -> list[Dim]:
    """Inserts exactly one extent of 1."""
    place = axis_in(axis.item(), len(dims) + 1)
    return [*dims[:place], 1, *dims[place:]]


def with_axes(dims: Dims, axes: Array) -> list[Dim]:
    """Inserts extents of 1, which are at these axes of the result."""
    result = list(dims)
    for axis in sorted(distinct_axes(axes, len(dims) + axes.size)):
        result.insert(axis, 1)
    return result


def without_axes(dims: Dims, axes: Array) -> list[Dim]:
    """Removes these extents, which must be 1."""
    chosen = distinct_axes(axes, len(dims))
    require(all(may_equal(dims[a], 1) for a in chosen), f"cannot squeeze {chosen} of {dims}")
    return [dim for axis, dim in enumerate(dims) if axis not in chosen]


def squeeze_all(x: Value) -> Value:
    """Drops the axes of extent 1. Where data decides an extent, each run checks the assumption."""
    assumptions, node = x.graph.assumptions, str(x.graph.innermost.current_node)
    dropped = dict(assumptions.squeezed).get(node, ())
    from_data = [axis for axis, dim in enumerate(x.dims) if not assumptions.covers(dim)]
    kept = [
        dim
        for axis, dim in enumerate(x.dims)
        if not (axis in dropped if axis in from_data else assumptions.likely(is_equal(dim, 1)))
    ]
    if not from_data:
        return view(x, kept)
    check = partial(_check_squeeze, node, from_data, dropped)
    assumptions.checks_data = True
    [zero] = decide(x.graph, "check_squeeze", check, 1, dims=x.dims, is_check=True)
    # Adding the zero makes the result wait for the check.
    return view(x, [*kept[:-1], kept[-1] + zero]) if kept else view(view(x, [1 + zero]), [])


def _check_squeeze(
    node: str, axes: Sequence[int], dropped: tuple[int, ...], extents: Dims
) -> list[int]:
    """Among `axes`, just those that the graph has `dropped` must have extent 1."""
    if (ones := tuple(axis for axis in axes if extents[axis] == 1)) != dropped:
        raise RankChanged(node, ones)
    return [0]
