"""Layers that reduce axes. `axes` is one axis, several, or None for all."""

from collections.abc import Sequence
from typing import TypeAlias

from numpy.typing import DTypeLike

from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import counting
from flowengine.layers.movement import reshape, squeeze
from flowengine.layers.numbers import real, stored
from flowengine.layers.terms import trace
from flowengine.ops.movement import FAR
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import Reduce, Reduction
from flowengine.ops.types import BOOL, INT32, axis_in, require

Axes: TypeAlias = int | Sequence[int] | None


def _reduce(kind: Reduction, x: Value, axes: Axes, keep_dims: bool, quant: Quant | None) -> Value:
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    chosen = tuple(sorted({axis_in(axis, x.rank) for axis in listed}))
    selects = kind in ("max", "min")
    require(selects or x.dtype != BOOL, f"a {kind} is not defined for bool")
    y = x.graph.emit(Reduce(kind, chosen), cast(x, INT32) if x.dtype == BOOL else real(x))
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
    return cast(_first_extreme("max", x, axis), dtype)


@layer
def argmin(
    x: Value, axis: int = -1, *, dtype: DTypeLike = "int32", name: str | None = None
) -> Value:
    return cast(_first_extreme("min", x, axis), dtype)


def _first_extreme(kind: Reduction, x: Value, axis: int) -> Value:
    axis = axis_in(axis, x.rank)
    require(x.dims[axis] != 0, "the axis is empty")
    x = cast(x, INT32) if x.dtype == BOOL else real(x)
    positions = reshape(counting(x, x.dims[axis]), (x.dims[axis], *[1] * (x.rank - 1 - axis)))
    extreme = _reduce(kind, x, axis, True, None)
    # As in NumPy, a NaN counts as the extreme.
    found = trace(lambda t, e, at: at.where(t.equals(e) | ~t.equals(t), FAR), x, extreme, positions)
    return reduce_min(found, axis)
