"""Reads, writes and reduces windows: boxes of neighbouring elements, along any axes of a tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from flowengine.layers.conversion import cast
from flowengine.layers.creation import positions, size_value
from flowengine.layers.elements import scatter_rows
from flowengine.layers.graph import Value
from flowengine.layers.indexing import flat_rows, gather, rows_of
from flowengine.layers.movement import concat, cut, expand, expand_dims, view
from flowengine.layers.padding import padded
from flowengine.layers.terms import apply, trace
from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.sizes import Dim, Dims, maximum, product
from flowengine.ops.types import INT64, format_shape, require

# For some axes, where each window starts: integers that all have one shape, that of the batch.
# Along any other axis the windows start at 0.
Starts: TypeAlias = Mapping[int, Value]


def gather_windows(x: Value, starts: Starts, sizes: Dims) -> Value:
    """The windows as (*batch, *sizes). One that reaches outside `x` is moved back inside."""
    coordinates = _coordinates(x, _clamped(x, starts, sizes), sizes)
    return rows_of(x, len(coordinates), flat_rows(x.dims, coordinates))


def update_window(x: Value, starts: Starts, update: Value) -> Value:
    """A copy of `x`, with `update` in the window that `gather_windows` would read."""
    coordinates = _coordinates(x, _clamped(x, starts, update.dims), update.dims)
    return scatter_rows(x, len(coordinates), flat_rows(x.dims, coordinates), update)


def scatter_windows(x: Value, starts: Starts, updates: Value, reduction: str) -> Value:
    """Applies (*batch, *sizes) updates to a copy of `x`. Those that fall outside are dropped."""
    coordinates = _coordinates(x, starts, updates.dims[updates.rank - x.rank :])
    depth = len(coordinates)
    count, rest = product(x.dims[:depth]), x.dims[depth:]
    rows, spare = flat_rows(x.dims, coordinates), size_value(x.graph, count)
    for coordinate, extent in zip(coordinates, x.dims, strict=False):
        operands = rows, coordinate, size_value(x.graph, extent), spare
        rows = trace(lambda row, at, n, other: row.where((at >= 0) & (at < n), other), *operands)
    # One more row takes the dropped updates.
    table = padded(view(x, (count, *rest)), ((0, 1), *[(0, 0)] * len(rest)), 0)
    table = scatter_rows(table, 1, rows, updates, reduction)
    return view(cut(table, {0: (0, 1, count)}), x.dims)


def dilated(x: Value, factors: Sequence[int], fill: Value) -> Value:
    """Spreads the elements `factors` apart, with `fill` between them."""
    require(len(factors) == x.rank and min(factors, default=1) > 0, "needs a factor for each axis")
    for axis, factor in enumerate(factors):
        if factor > 1:
            before, extent, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
            gaps = expand(view(fill, ()), (*before, extent, factor - 1, *after))
            x = concat([expand_dims(x, axis + 1), gaps], axis + 1)
            x = view(x, (*before, extent * factor, *after))
            x = cut(x, {axis: (0, 1, maximum((extent - 1) * factor + 1, 0))})
    return x


def reduce_windows(
    reduce: Callable[[Value, int], Value],
    x: Value,
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """Reduces each window that fits into `x`, one axis after another. `reduce` drops an axis."""
    fits = len(sizes) == len(strides) == len(dilations) == x.rank
    positive = min((*sizes, *strides, *dilations), default=1) > 0
    require(fits and positive, "needs a positive size, stride and dilation for each axis")
    for axis, (size, stride, dilation) in enumerate(zip(sizes, strides, dilations, strict=True)):
        if (size, stride) != (1, 1):
            count = maximum(x.dims[axis] - (size - 1) * dilation - 1 + stride, 0) // stride
            places = positions(x.graph, count, 1) * stride + positions(x.graph, size) * dilation
            x = reduce(gather(x, places, axis), axis + 1)
    return x


def _clamped(x: Value, starts: Starts, sizes: Dims) -> Starts:
    _require_fit(x, sizes)
    return {
        axis: apply(
            "min",
            apply("max", cast(start, INT64), 0),
            size_value(x.graph, x.dims[axis] - sizes[axis]),
        )
        for axis, start in starts.items()
    }


def _require_fit(x: Value, sizes: Dims) -> None:
    fits = len(sizes) == x.rank > 0
    fits = fits and all(may_hold(at_least(*pair)) for pair in zip(x.dims, sizes, strict=True))
    require(fits, f"a window of {format_shape(sizes)} does not fit {x.type}")


def _coordinates(x: Value, starts: Starts, sizes: Dims) -> list[Value]:
    """Those of the windows' elements, along as many first axes as the windows do not span."""
    _require_fit(x, sizes)
    partial = [axis for axis, size in enumerate(sizes) if size != x.dims[axis]]
    depth = max([0, *starts, *partial]) + 1

    def along(axis: int, size: Dim) -> Value:
        steps = positions(x.graph, size, depth - 1 - axis)
        if axis not in starts:
            return steps
        return view(cast(starts[axis], INT64), (*starts[axis].dims, *[1] * depth)) + steps

    return [along(axis, size) for axis, size in enumerate(sizes[:depth])]
