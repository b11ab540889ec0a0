"""Deformable convolution: each tap of the kernel reads from a position that data shifts."""

import itertools
import math

import numpy as np

from flowengine.layers.conversion import cast
from flowengine.layers.convolution import convolve
from flowengine.layers.creation import constant, positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.indexing import flat_rows, rows_of
from flowengine.layers.movement import pick, transposed, view
from flowengine.layers.sampling import weighted
from flowengine.layers.terms import Term, trace
from flowengine.ops.movement import axis_last
from flowengine.ops.sizes import Dim, Dims, product
from flowengine.ops.types import INT64, format_shape, may_equal, require
from flowengine.ops.window import Window


def convolve_deformed(
    x: Value,
    weights: Value,
    bias: Value | None,
    offsets: Value,
    mask: Value | None,
    window: Window,
    groups: int = 1,
    offset_groups: int = 1,
) -> Value:
    """`x` and the weights are as for `convolve`, and the other operands are channels-last too.

    For each output pixel, `offsets` has a shift for each offset group, tap and spatial axis, in
    that order. `mask` has a factor for each offset group and tap. The input is interpolated
    linearly, and is 0 outside. An ordinary convolution then sums the samples of all taps.
    """
    graph, count, taps = x.graph, len(window.kernel), math.prod(window.kernel)
    (batch, *extents, channels), outputs = x.dims, window.output_dims(x.dims)
    fits = offset_groups > 0 and may_equal(channels // offset_groups * offset_groups, channels)
    require(fits, f"{channels} channels do not divide into {offset_groups} offset groups")
    pixels = (batch, *outputs)
    offsets = _by_taps(offsets, "offsets", pixels, (offset_groups, taps, count))
    shares = [_by_taps(mask, "mask", pixels, (offset_groups, taps))] if mask else []

    def neighbours(axis: int, extent: Dim) -> list[tuple[Value, Value]]:
        """Along one axis, the coordinates and weights of the pixels on both sides of a sample."""
        starts = positions(graph, outputs[axis], count + 1 - axis) * window.strides[axis]
        reach = np.indices(window.kernel)[axis].ravel() * window.dilations[axis]
        regular = starts + constant(graph, reach) - size_value(graph, window.padding[axis][0])
        operands = pick(offsets, offsets.rank - 1, axis), cast(regular, x.dtype)
        return [_neighbour(side, *operands, size_value(graph, extent, x.dtype)) for side in (0, 1)]

    cells = view(x, (batch, *extents, offset_groups, channels // offset_groups))
    entries, owners = positions(graph, batch, count + 2), positions(graph, offset_groups, 1)
    parts = []
    for corner in itertools.product(*map(neighbours, range(count), extents)):
        coordinates, factors = zip(*corner, strict=True)
        rows = flat_rows(cells.dims, [entries, *coordinates, owners])
        share = math.prod([*factors[1:], *shares], start=factors[0])
        rows, share = (_taps_first(each) for each in (rows, share))
        parts.append(weighted(rows_of(cells, count + 2, rows), view(share, (*share.dims, 1))))

    samples = view(sum(parts[1:], parts[0]), (batch, product(outputs), taps, channels))
    filters = view(weights, (weights.dims[0], 1, taps, weights.dims[-1]))
    over_taps = Window((1, taps), (1, 1), (1, 1), ((0, 0), (0, 0)))
    return view(convolve(samples, filters, bias, over_taps, groups), (*pixels, weights.dims[0]))


def _by_taps(operand: Value, what: str, pixels: Dims, parts: tuple[int, ...]) -> Value:
    """With its channels split into these parts."""
    wanted = (*pixels, math.prod(parts))
    fits = operand.rank == len(wanted) and all(map(may_equal, operand.dims, wanted))
    found = format_shape(operand.dims)
    require(fits, f"channels last, the {what} must have shape {format_shape(wanted)}, got {found}")
    for axis in range(1, operand.rank):  # a reshape checks only the size, so one for each axis
        operand = view(operand, (*wanted[:axis], *operand.dims[axis:]), "check")
    return view(operand, (*pixels, *parts))


def _taps_first(x: Value) -> Value:
    """From (..., offset groups, taps), so that each tap's channels end up side by side."""
    return transposed(x, axis_last(x.rank, x.rank - 2))


def _neighbour(side: int, shifts: Value, regular: Value, extent: Value) -> tuple[Value, Value]:
    """The pixel below (0) or above (1) each sample. One outside the input has no weight."""

    def if_inside(result: Term, pixel: Term, n: Term) -> Term:
        return result.where((pixel >= 0) & (pixel < n), 0)

    def coordinate(shift: Term, start: Term, n: Term) -> Term:
        pixel = start + shift.call("floor") + side
        return if_inside(pixel, pixel, n).cast(INT64)

    def weight(shift: Term, start: Term, n: Term) -> Term:
        whole = shift.call("floor")
        return if_inside(shift - whole if side else 1 - (shift - whole), start + whole + side, n)

    return trace(coordinate, shifts, regular, extent), trace(weight, shifts, regular, extent)
