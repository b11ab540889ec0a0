"""Deformable convolution: each tap of each window is moved by an offset that comes from data.

One Blend interpolates all the taps, and one matrix product applies the weights.
"""

import itertools
import math

import numpy as np

from flowengine.layers.conversion import cast
from flowengine.layers.creation import constant, positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.movement import pick, transposed, view
from flowengine.layers.products import matmul
from flowengine.layers.terms import Term, trace
from flowengine.ops.blend import Blend
from flowengine.ops.movement import axis_last, inverse
from flowengine.ops.sizes import Dims, product
from flowengine.ops.types import INT32, format_shape, may_equal, require
from flowengine.ops.window import Window


def deformable_convolution(
    x: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    window: Window,
    groups: int,
    offset_groups: int,
) -> Value:
    """All tensors are channels-first. The picture is 0 beyond its edges.

    The channels of `mask` are (offset groups, taps), and those of `offsets` (offset groups, taps,
    spatial axes).
    """
    (batch, channels, *spatial), filters, taps = x.dims, weights.dims[0], math.prod(window.kernel)
    fits = min(groups, offset_groups) > 0 and may_equal(weights.dims[1] * groups, channels)
    fits = fits and may_equal(channels // offset_groups * offset_groups, channels)
    require(fits, f"weights {weights.type} and the groups do not fit {x.type}")
    outputs = window.output_dims((batch, *spatial, channels))

    def by_tap(given: Value, each: int) -> Value:
        """As (batch, offset groups, taps, each, *outputs)."""
        wanted = (batch, offset_groups * taps * each, *outputs)
        is_right = given.rank == x.rank and all(map(may_equal, given.dims, wanted))
        require(is_right, f"{given.type} must have shape {format_shape(wanted)}")
        return view(given, (batch, offset_groups, taps, each, *outputs))

    places, shares = _corners(x.dims, by_tap(offsets, len(spatial)), window)
    shares = shares * pick(by_tap(mask, 1), 3, 0) if mask else shares
    # From (corners, batch, offset groups, taps, *outputs), so that a window's samples are a row.
    order = (0, 1, *range(4, shares.rank), 3, 2)
    operands = (
        view(transposed(v, order), (v.dims[0], product(v.dims[1:]))) for v in (places, shares)
    )
    cells = view(x, (batch * offset_groups, channels // offset_groups, product(spatial)))
    rows = view(transposed(cells, (0, 2, 1)), (cells.dims[0] * cells.dims[2], cells.dims[1]))
    samples = x.graph.emit(Blend(0), rows, *operands)

    pixels, depth = batch * product(outputs), weights.dims[1]
    columns = transposed(view(samples, (pixels, taps, groups, depth)), (2, 0, 1, 3))
    matrices = transposed(view(weights, (groups, filters // groups, depth, taps)), (0, 3, 2, 1))
    y = matmul(
        view(columns, (groups, pixels, taps * depth)),
        view(matrices, (groups, taps * depth, filters // groups)),
    )
    y = view(transposed(y, (1, 0, 2)), (batch, *outputs, filters))
    return transposed(y, inverse(axis_last(y.rank, 1)))


def _corners(dims: Dims, offsets: Value, window: Window) -> tuple[Value, Value]:
    """The pixels round each sample, and their weights, as (corners, *the offsets of one axis).

    The pixels are numbered through (batch, offset groups, *spatial).
    """
    graph, dtype, count = offsets.graph, offsets.dtype, len(window.kernel)
    batch, groups, _, _, *outputs = offsets.dims
    places = view(
        positions(graph, batch * groups, dtype=INT32), (batch, groups, *[1] * (count + 1))
    )
    shares = constant(graph, 1, dtype)
    corners = np.array(list(itertools.product((0, 1), repeat=count)))
    cells = np.indices(window.kernel).reshape(count, -1, *[1] * count)
    for axis, extent in enumerate(dims[2:]):
        starts = positions(graph, outputs[axis], count - 1 - axis, dtype) * window.strides[axis]
        starts = starts - size_value(graph, window.padding[axis][0], dtype)
        at = starts + constant(graph, cells[axis] * window.dilations[axis], dtype)
        at = at + pick(offsets, 3, axis)
        side = constant(graph, corners[:, axis].reshape(-1, *[1] * at.rank), dtype)
        operands = at, side, size_value(graph, extent, dtype)
        places = places * size_value(graph, extent, INT32) + cast(trace(_pixel, *operands), INT32)
        shares = shares * trace(_share, *operands)
    return places, shares


def _pixel(at: Term, side: Term, extent: Term) -> Term:
    pixel = at.call("floor") + side
    return pixel.where((pixel >= 0) & (pixel < extent), 0)


def _share(at: Term, side: Term, extent: Term) -> Term:
    pixel = at.call("floor") + side
    return (1 - (at - pixel).call("abs")).where((pixel >= 0) & (pixel < extent), 0)
