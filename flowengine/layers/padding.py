"""Padding: with a constant, or by continuing the tensor beyond its edges."""

from typing import Literal

import numpy as np

from flowengine.layers.creation import full, positions, size_value
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import gather
from flowengine.layers.known import known_number
from flowengine.layers.movement import Pairs, as_pairs, concat, move, view
from flowengine.layers.terms import Term, trace
from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.movement import Pad
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, require
from flowengine.ops.window import Padding, require_padding


@layer
def pad(
    x: Value,
    padding: Pairs,
    value: float = 0,
    *,
    mode: Literal["constant", "reflect", "symmetric"] = "constant",
    name: str | None = None,
) -> Value:
    """`padding` has (before, after) for each axis. `value` is a real number, also beside codes."""
    pairs = as_pairs(padding, x.rank, x)
    if mode == "constant":
        with np.errstate(all="ignore"):
            fill = x.type.quantize(value) if x.quant else np.array(value).astype(x.dtype)
        require(
            bool(x.quant) or x.dtype.kind == "f" or fill == value,
            f"{value} is not a number of {x.dtype}",
        )
        return padded(x, pairs, fill.flat[0].item())
    require(mode in ("reflect", "symmetric"), f"unknown mode {mode!r}")
    for extent, pair in zip(x.dims, pairs, strict=True):
        widest = extent - (mode == "reflect")
        fits = all(width == 0 or may_hold(at_least(widest, width)) for width in pair)
        require(fits, f"a mirror image of {pair} elements does not fit an axis of {extent}")
    return continued(x, pairs, mode)


def padded(x: Value, padding: Padding, fill: Value | float) -> Value:
    """`fill` is one element as it is stored. It may come from data."""
    number = known_number(fill) if isinstance(fill, Value) else fill
    if number is not None:
        return move(Pad(padding, number), x)
    assert isinstance(fill, Value)
    extents = [1 if pair == (0, 0) else dim for dim, pair in zip(x.dims, padding, strict=True)]
    inside = padded(full(x.graph, extents, True, BOOL), padding, False)
    operands = inside, padded(x, padding, 0), view(fill, ())
    return trace(lambda is_inside, t, rest: t.where(is_inside, rest), *operands, quant=x.quant)


def continued(x: Value, padding: Padding, mode: str) -> Value:
    """Pads as NumPy does in its modes "edge", "wrap", "reflect" and "symmetric"."""
    require_padding(padding)
    for axis, (before, after) in enumerate(padding):
        if (before, after) != (0, 0):
            left = [_margin(x, axis, -before, before, mode)] if before != 0 else []
            right = [_margin(x, axis, x.dims[axis], after, mode)] if after != 0 else []
            x = concat([*left, x, *right], axis)
    return x


def _margin(x: Value, axis: int, start: Dim, count: Dim, mode: str) -> Value:
    """The entries at `count` positions from `start`, which lie outside the axis."""

    def source(offset: Term, first: Term, extent: Term) -> Term:
        at = first + offset
        if mode == "edge":
            return at.min(extent - 1).max(0)
        if mode == "wrap":
            return at.floor_mod(extent.max(1))
        period = (2 * extent - 2 if mode == "reflect" else 2 * extent).max(1)
        at = at.floor_mod(period)
        return at.min(period - at - int(mode == "symmetric"))

    sizes = (size_value(x.graph, dim) for dim in (start, x.dims[axis]))
    return gather(x, trace(source, positions(x.graph, count), *sizes), axis)
