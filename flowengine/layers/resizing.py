"""Resizing, one axis after another.

A small formula works out which positions every output reads, and with which weights, so that the
kernels serve any size.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np

from flowengine.layers import numbers
from flowengine.layers.conversion import cast
from flowengine.layers.creation import constant, positions, size_value
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import gather
from flowengine.layers.known import decide
from flowengine.layers.movement import Layout, Shape, as_dims, channels_last, expand
from flowengine.layers.numbers import real, stored
from flowengine.layers.reduction import reduce_sum
from flowengine.layers.terms import Term, trace
from flowengine.ops.blend import Blend
from flowengine.ops.quant import Quant
from flowengine.ops.resample import Resample
from flowengine.ops.sizes import Dim, Dims, maximum, minimum
from flowengine.ops.types import FLOAT32, INT32, Array, require


def scaled_extents(extents: Dims, scales: Value) -> list[Dim]:
    """Each extent times its own scale in float32, rounded down."""
    return decide(scales.graph, "read_scales", _floors, len(extents), scales, dims=extents)


def _floors(extents: Sequence[int], scales: Array) -> list[int]:
    require(bool(np.all((scales > 0) & np.isfinite(scales))), "scales must be positive")
    return [int(np.float32(n) * scale) for n, scale in zip(extents, scales, strict=True)]


def rounded_extents(extents: Dims, scale: Value) -> list[Dim]:
    """Each extent times the one scale in float32, rounded to the nearest with ties going up."""
    return decide(scale.graph, "read_scales", _nearest, len(extents), scale, dims=extents)


def _nearest(extents: Sequence[int], scale: Array) -> list[int]:
    return [int(np.float32(n) * scale + 0.5) for n in extents]


def taken(x: Value, axis: int, places: Value) -> Value:
    """The entries at these positions, less any fraction. Beyond the edge, the edge repeats."""
    last = size_value(x.graph, x.dims[axis] - 1, INT32)
    return gather(x, trace(lambda t, n: t.cast(INT32).min(n).max(0), places, last), axis)


def interpolated(
    x: Value,
    axis: int,
    places: Value,
    cubic: float | None = None,
    scale: Value | None = None,
    excludes_outside: bool = False,
) -> Value:
    """The entries at fractional positions, by the filter that `filter_weight` gives.

    A `scale` below 1 widens the filter, against aliasing. Beyond the edge, the edge repeats, unless
    `excludes_outside` gives those positions no weight.
    """
    graph, reach = x.graph, 1 if cubic is None else 2
    factor = scale or constant(graph, 1, FLOAT32)
    [side] = decide(graph, "read_scales", partial(_taps_on_a_side, reach), 1, factor)
    offsets = positions(graph, 2 * side, 1, FLOAT32) - size_value(graph, side - 1, FLOAT32)
    taps = trace(lambda t, offset: t.call("floor") + offset, places, offsets)
    weights = trace(lambda t, at, s: filter_weight((at - t) * s, cubic), places, taps, factor)
    if excludes_outside:
        last = size_value(graph, x.dims[axis] - 1, FLOAT32)
        weights = trace(lambda w, t, n: w.where((t >= 0) & (t <= n), 0), weights, taps, last)
    if excludes_outside or scale:
        weights = weights / reduce_sum(weights, 0, keep_dims=True)
    return graph.emit(Blend(axis), x, cast(taps, INT32), cast(weights, x.dtype))


def _taps_on_a_side(reach: int, _: Dims, scale: Array) -> list[int]:
    return [math.ceil(reach / scale.item())]


def filter_weight(distance: Term, cubic: float | None) -> Term:
    """A triangle, or with its coefficient Keys's cubic."""
    d = distance.call("abs")
    if cubic is None:
        return (1 - d).max(0)
    near = (d * (cubic + 2) - (cubic + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * cubic
    return near.where(d <= 1, far.where(d < 2, 0))


def _resampled(x: Value, down: Value, across: Value) -> Value:
    """Each picture at these positions, in one pass that never holds a whole picture as floats."""

    def grid(places: Value, extent: Dim) -> Value:
        last = size_value(x.graph, extent - 1, FLOAT32)
        inside = trace(lambda t, n: t.min(n).max(0), places, last)
        return expand(inside, (x.dims[0], 1))

    grids = grid(down, x.dims[1]), grid(across, x.dims[2])
    return x.graph.emit(Resample(0), x, positions(x.graph, x.dims[0]), *grids)


@layer
def resize(
    x: Value,
    size: Shape,
    method: Literal["bilinear", "nearest"] = "bilinear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """To `size`, which is (height, width). Positions are mapped as TensorFlow maps them.

    Plain integers of 8 or 16 bits are interpolated too, and round to the nearest.
    """
    require(method in ("bilinear", "nearest"), f"unknown method {method!r}")
    require(len(size) == 2, "the size must be (height, width)")
    both = align_corners and half_pixel_centers
    require(
        not both or method == "nearest", "align_corners and half_pixel_centers exclude each other"
    )
    centre = 0.5 if half_pixel_centers else 0.0

    extents = as_dims(size, x)

    def places(y: Value, axis: int) -> Value:
        count = extents[axis - 1]
        ends = minimum(maximum(count - 1, 0), 1) if align_corners else 0  # one pixel has no corners
        ratio = y.dims[axis] - ends, count - ends
        old, new = (size_value(y.graph, dim, FLOAT32) for dim in ratio)
        outputs = positions(y.graph, count, dtype=FLOAT32)
        return trace(lambda i, a, b: (i + centre) * (a / b), outputs, old, new)

    def along(y: Value, axis: int) -> Value:
        at = places(y, axis)
        if method == "bilinear":
            return interpolated(y, axis, at - centre)
        return taken(y, axis, trace(Term.nearest, at) if align_corners else at)

    def scale(y: Value) -> Value:
        return along(along(y, 2), 1)

    def scale_integers(y: Value) -> Value:
        return _resampled(y, places(y, 1) - centre, places(y, 2) - centre)

    if method == "bilinear" and x.dtype.kind != "f" and not x.quant:
        numbers.result_quant(x, quant)
        return channels_last(scale_integers, x, layout)
    if method == "bilinear":
        return stored(channels_last(scale, real(x), layout), x, quant)
    quant = numbers.result_quant(x, quant, inherits=True)
    return channels_last(scale, numbers.converted(x, x.dtype, quant), layout)
