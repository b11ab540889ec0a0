"""Convolutions, and transposed ones. `products.py` says how quantized operands are computed."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from flowengine.layers.creation import zeros
from flowengine.layers.graph import Value, layer
from flowengine.layers.known import settled
from flowengine.layers.movement import (
    Layout,
    Shape,
    as_dims,
    channel_axis,
    channels_last,
    concat,
    cut,
    expand,
    transpose,
    transposed,
    view,
)
from flowengine.layers.numbers import relabelled
from flowengine.layers.products import Operands, operands_of
from flowengine.layers.spatial import PaddingOption, PerAxis, window_for
from flowengine.ops.dense import Conv
from flowengine.ops.movement import axis_last
from flowengine.ops.quant import Quant
from flowengine.ops.sizes import Dim, ceil_div, evaluate, maximum
from flowengine.ops.types import may_equal, require
from flowengine.ops.window import Window


def convolve(
    x: Value,
    weights: Value,
    bias: Value | None,
    window: Window,
    groups: int = 1,
    quant: Quant | None = None,
) -> Value:
    """`x` is (batch, *spatial, in), and the weights are (out, *kernel, in / groups)."""
    given = operands_of(x, weights, bias, 0)
    return given.finish(given.window_sums(Conv(None, window, groups)), x, quant)


class _Phases(NamedTuple):
    """Along one axis of a transposed convolution, neighbouring phases that have the same taps.

    Output `block * stride + phase` sums the input pixels `block - delay - n * dilation`.
    """

    phases: range
    taps: int  # how many each phase has
    delay: int
    dilation: int
    first: int  # the first phase's first tap
    step: int  # from one of a phase's taps to its next


def _phases_of(kernel: int, stride: int, dilation: int) -> list[_Phases]:
    step = stride // math.gcd(stride, dilation)
    firsts = {tap * dilation % stride: tap for tap in range(min(step, kernel))}

    def pattern(phase: int) -> tuple[int, int, int]:
        """Neighbours with one pattern have consecutive first taps, so one slice has them all."""
        if (tap := firsts.get(phase)) is None:
            return 0, 0, 0
        return len(range(tap, kernel, step)), tap * dilation // stride, tap - phase

    found = []
    for (taps, delay, shift), group in itertools.groupby(range(stride), pattern):
        first, *others = group
        phases = range(first, first + 1 + len(others))
        found.append(_Phases(phases, taps, delay, step * dilation // stride, first + shift, step))
    return found


def convolve_transposed(
    x: Value,
    weights: Value,
    bias: Value | None,
    window: Window,
    cuts: Sequence[tuple[Dim, Dim]],
    groups: int = 1,
    quant: Quant | None = None,
) -> Value:
    """The operands are as for `convolve`. `cuts` has the result's start and extent on each axis.

    The full result is made of blocks, one stride wide, and a place in a block is a phase. Each
    phase is an ordinary convolution with some of the taps. So no zeros are multiplied, and a NaN
    reaches only the outputs that its kernel covers.
    """
    require(weights.dims[1:-1] == window.kernel, "the weights do not match the kernel size")
    given, count = operands_of(x, weights, bias, 0), len(window.kernel)
    given = given._replace(weights=relabelled(settled(given.weights), None))
    blocks = [
        (start // stride, ceil_div(start + extent, stride) - start // stride)
        for (start, extent), stride in zip(cuts, window.strides, strict=True)
    ]
    axes = list(map(_phases_of, window.kernel, window.strides, window.dilations))
    is_strided = max(window.strides) > 1

    def joined(chosen: tuple[_Phases, ...]) -> Value:
        """As (batch, blocks, phases, blocks, phases, ..., out)."""
        if len(chosen) == count:
            return _convolve_phases(given, chosen, blocks, groups, is_strided, x, quant)
        parts = [joined((*chosen, each)) for each in axes[len(chosen)]]
        return parts[0] if len(parts) == 1 else concat(parts, 2 + 2 * len(chosen))

    spatial = (length * stride for (_, length), stride in zip(blocks, window.strides, strict=True))
    y = view(joined(()), (x.dims[0], *spatial, weights.dims[0]), "pixels")
    crops = {
        1 + axis: (start - blocks[axis][0] * window.strides[axis], 1, extent)
        for axis, (start, extent) in enumerate(cuts)
    }
    return cut(y, crops, "crop")


def _convolve_phases(
    given: Operands,
    chosen: Sequence[_Phases],
    blocks: Sequence[tuple[Dim, Dim]],
    groups: int,
    is_direct: bool,
    like: Value,
    quant: Quant | None,
) -> Value:
    """One convolution, with a filter for each group, chosen phase and output channel."""
    count, batch, outputs = len(chosen), like.dims[0], given.weights.dims[0]
    sides, lengths = [len(each.phases) for each in chosen], [length for _, length in blocks]
    woven = (batch, *itertools.chain(*zip(lengths, sides, strict=True)), outputs)
    if not all(each.taps for each in chosen):  # a stride that is wider than the kernel leaves gaps
        biases = given.bias or zeros(like.graph, outputs, given.sum_dtype)
        return expand(given.finish(biases, like, quant), woven)

    kernel, dilations = (tuple(getattr(p, n) for p in chosen) for n in ("taps", "dilation"))
    padding, crops = [], {}
    for axis, (each, (first, length)) in enumerate(zip(chosen, blocks, strict=True), 1):
        before = each.delay + (each.taps - 1) * each.dilation - first
        after = first + length - each.delay - like.dims[axis]
        padding.append((maximum(before, 0), maximum(after, 0)))
        crops[axis] = (maximum(-before, 0), 1, length)
    window = Window(kernel, (1,) * count, dilations, tuple(padding))
    phased = given.repeated(math.prod(sides), groups)
    phased = phased._replace(weights=_phase_filters(given.weights, chosen, groups))
    sums = phased.window_sums(Conv(None, window, groups, is_direct=is_direct))
    y = cut(phased.finish(sums, like, quant), crops, "crop")
    y = view(y, (batch, *lengths, groups, *sides, outputs // groups), "blocks")
    order = [axis for n in range(count) for axis in (1 + n, count + 2 + n)]
    return view(transposed(y, (0, *order, count + 1, 2 * count + 2), "weave"), woven, "blocks")


def _phase_filters(weights: Value, chosen: Sequence[_Phases], groups: int) -> Value:
    """From (out, *kernel, in) to (groups * phases * out / groups, *taps, in), last tap first."""
    outputs, *_, depth = weights.dims
    y = view(weights, (groups, outputs // groups, *weights.dims[1:]))
    for number, each in enumerate(chosen):
        axis, last = 2 + 2 * number, each.first + (each.taps - 1) * each.step
        before, after = y.dims[:axis], y.dims[axis + 1 :]
        rows = [
            cut(y, {axis: (last + phase, -each.step, each.taps)})
            for phase in range(len(each.phases))
        ]
        y = view(concat(rows, axis), (*before, len(rows), each.taps, *after))
    y = transpose(y, (0, *range(2, y.rank - 1, 2), 1, *range(3, y.rank - 1, 2), y.rank - 1))
    copies = math.prod(len(each.phases) for each in chosen)
    return view(y, (outputs * copies, *(each.taps for each in chosen), depth))


def _filters(weights: Value, layout: str, rank: int) -> tuple[Value, tuple[int, ...]]:
    """The weights with their input channels last, and their kernel's size."""
    require(
        weights.rank == rank and weights.type.is_static,
        f"the weights must have a fixed shape of rank {rank}",
    )
    if channel_axis(layout) == 1:
        weights = transpose(weights, axis_last(rank, 1))
    return weights, weights.type.shape_at({})[1:-1]


@layer
def convolution2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    groups: int = 1,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are OHWI, or in the NCHW layout OIHW."""
    weights, kernel = _filters(weights, layout, 4)

    def apply(y: Value) -> Value:
        return convolve(
            y, weights, bias, window_for(y, kernel, stride, dilation, padding), groups, quant
        )

    return channels_last(apply, x, layout)


@layer
def convolution3d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The input is NDHWC, and the weights are ODHWI."""
    weights, kernel = _filters(weights, "NHWC", 5)
    require(x.rank == 5, "the input must have rank 5")
    return convolve(x, weights, bias, window_for(x, kernel, stride, dilation, padding), 1, quant)


@layer
def depthwise_convolution2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are 1HWO in both layouts. O is the input's channels times the multiplier."""
    require(
        weights.rank == 4 and weights.dims[0] == 1, "the weights must be (1, height, width, out)"
    )
    weights, kernel = _filters(transpose(weights, (3, 1, 2, 0)), "NHWC", 4)

    def apply(y: Value) -> Value:
        groups = y.dims[-1]
        require(isinstance(groups, int), "the number of channels must be fixed")
        window = window_for(y, kernel, stride, dilation, padding)
        return convolve(y, weights, bias, window, evaluate(groups, {}), quant)

    return channels_last(apply, x, layout)


@layer
def transpose_convolution2d(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    padding: PaddingOption = "valid",
    output_size: Shape | None = None,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The weights are as for `convolution2d`. Padding is cut off the result.

    "same" makes the result `stride` times the input, unless `output_size` says (height, width).
    """
    weights, _ = _filters(weights, layout, 4)
    require(output_size is None or len(output_size) == 2, "output_size must be (height, width)")

    def apply(y: Value) -> Value:
        return transpose_convolution(
            y,
            weights,
            bias,
            stride=stride,
            dilation=dilation,
            padding=padding,
            output_size=output_size,
            quant=quant,
        )

    return channels_last(apply, x, layout)


def transpose_convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    *,
    stride: PerAxis,
    dilation: PerAxis,
    padding: PaddingOption,
    output_size: Shape | None,
    quant: Quant | None,
) -> Value:
    """`transpose_convolution2d` of a channels-last tensor with any number of spatial axes."""
    weights, kernel = _filters(weights, "NHWC", x.rank)
    window = window_for(x, kernel, stride, dilation, padding)
    batch, *extents, channels = x.dims
    parts = zip(extents, window.strides, window.reach, window.padding, strict=True)
    sizes = [n * s if padding == "same" else (n - 1) * s + r - a - b for n, s, r, (a, b) in parts]
    sizes = sizes if output_size is None else list(as_dims(output_size, x))
    require(len(sizes) == len(extents), f"output_size must have {len(extents)} extents")
    window = window.padded_same(tuple(sizes)) if padding == "same" else window

    inputs = window.output_dims((batch, *sizes, channels))
    require(all(map(may_equal, inputs, extents)), f"an output of {sizes} does not fit the input")

    cuts = [(before, size) for (before, _), size in zip(window.padding, sizes, strict=True)]
    return convolve_transposed(x, weights, bias, window, cuts, 1, quant)
