"""Layers that reduce axes. `axes` is one axis, several, or None for all."""

from collections.abc import Sequence, Sized
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from flowengine.layers.conversion import cast
from flowengine.layers.creation import positions
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import gather
from flowengine.layers.known import decide, known_number
from flowengine.layers.movement import cut, reverse, squeeze, view
from flowengine.layers.numbers import real, stored
from flowengine.layers.padding import padded
from flowengine.layers.terms import trace
from flowengine.ops.movement import FAR, around
from flowengine.ops.ordering import Cumulative
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import Reduce, Reduction
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import BOOL, INT32, INT64, Array, axis_in, require

Axes: TypeAlias = int | Sequence[int] | None


def _reduce(kind: Reduction, x: Value, axes: Axes, keep_dims: bool, quant: Quant | None) -> Value:
    listed = range(x.rank) if axes is None else axes if isinstance(axes, Sized) else [axes]
    chosen = tuple(sorted({axis_in(axis, x.rank) for axis in listed}))
    selects = kind in ("max", "min")
    require(selects or x.dtype != BOOL, f"a {kind} is not defined for bool")
    y = x.graph.emit(Reduce(kind, chosen), cast(x, INT32) if x.dtype == BOOL else real(x))
    if selects and y.dtype != x.dtype and x.dtype.kind != "f" and not x.quant:
        # What an empty axis gives is int32's extreme, and must become the narrow dtype's.
        low, high = (0, 1) if x.dtype == BOOL else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        y = trace(lambda t: t.max(low).min(high), y)
    return stored(y if keep_dims else squeeze(y, chosen), x, quant, inherits=selects)


@layer
def mean(
    x: Value,
    axes: Axes = None,
    *,
    keep_dims: bool = False,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    return _reduce("mean", x, axes, keep_dims, quant)


@layer
def reduce_sum(
    x: Value,
    axes: Axes = None,
    *,
    keep_dims: bool = False,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    return _reduce("sum", x, axes, keep_dims, quant)


@layer
def reduce_product(
    x: Value,
    axes: Axes = None,
    *,
    keep_dims: bool = False,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    return _reduce("product", x, axes, keep_dims, quant)


@layer
def reduce_max(
    x: Value,
    axes: Axes = None,
    *,
    keep_dims: bool = False,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    return _reduce("max", x, axes, keep_dims, quant)


@layer
def reduce_min(
    x: Value,
    axes: Axes = None,
    *,
    keep_dims: bool = False,
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    return _reduce("min", x, axes, keep_dims, quant)


@layer
def argmax(
    x: Value, axis: int = -1, *, dtype: DTypeLike = "int32", name: str | None = None
) -> Value:
    """Arm NN's ArgMinMax. Among equals it gives the first."""
    return _first_extreme("max", x, axis, dtype)


@layer
def argmin(
    x: Value, axis: int = -1, *, dtype: DTypeLike = "int32", name: str | None = None
) -> Value:
    return _first_extreme("min", x, axis, dtype)


def _first_extreme(kind: Reduction, x: Value, axis: int, dtype: DTypeLike) -> Value:
    require(np.dtype(dtype) in (INT32, INT64), "a position must be int32 or int64")
    axis = axis_in(axis, x.rank)
    require(x.dims[axis] != 0, "the axis is empty")
    x = cast(x, INT32) if x.dtype == BOOL else real(x)
    places = positions(x.graph, x.dims[axis], x.rank - 1 - axis, INT32)
    extreme = _reduce(kind, x, axis, True, None)
    # As in NumPy, a NaN counts as the extreme.
    found = trace(lambda t, e, at: at.where(t.equals(e) | ~t.equals(t), FAR), x, extreme, places)
    first = reduce_min(found, axis)
    if not isinstance(x.dims[axis], int):  # the lookup fails if the axis turns out to be empty
        first = gather(positions(x.graph, x.dims[axis], dtype=INT32), first)
    return cast(first, dtype)


def cumulative(
    x: Value, kind: Literal["add", "mul"], axis: Value, is_exclusive: bool, is_backwards: bool
) -> Value:
    """Running sums or products. An exclusive one leaves each element itself out of its total."""
    require(axis.type.size == 1, f"needs one axis, got {axis.type}")
    if (fixed := known_number(axis)) is not None:
        dims = _around_axis(x.dims, np.array(int(fixed)))
    else:
        dims = decide(x.graph, "read_axes", _around_axis, 3, axis, dims=x.dims)
    y = view(x, dims, "flatten")
    y = x.graph.emit(Cumulative(kind), reverse(y, [1]) if is_backwards else y)
    if is_exclusive:
        y = cut(padded(y, ((0, 0), (1, 0), (0, 0)), int(kind == "mul")), {1: (0, 1, dims[1])})
    return view(reverse(y, [1]) if is_backwards else y, x.dims, "unflatten")


def _around_axis(dims: Dims, axis: Array) -> list[Dim]:
    return list(around(dims, axis_in(axis.item(), len(dims))))
