"""Pooling, and the window options that it shares with convolution."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from flowengine.layers import numbers
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import (
    Layout,
    Pairs,
    as_pairs,
    channels_last,
    move,
    view,
)
from flowengine.layers.numbers import real, stored
from flowengine.layers.padding import pad
from flowengine.layers.terms import trace
from flowengine.ops.overlap_add import OverlapAdd
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import PeakPlaces, Pool
from flowengine.ops.sizes import Dims, maximum, product
from flowengine.ops.types import require
from flowengine.ops.window import Window

PerAxis: TypeAlias = int | Sequence[int]
PaddingOption: TypeAlias = Literal["same", "valid"] | Pairs


def window_for(
    x: Value, kernel: PerAxis, stride: PerAxis, dilation: PerAxis, padding: PaddingOption
) -> Window:
    """A window over a channels-last tensor."""
    count = x.rank - 2

    def per_axis(option: PerAxis) -> tuple[int, ...]:
        each = np.broadcast_to(option, count) if np.ndim(option) == 0 else np.ravel(option)
        return tuple(map(operator.index, each))

    window = Window(per_axis(kernel), per_axis(stride), per_axis(dilation), ((0, 0),) * count)
    if not isinstance(padding, str):
        return replace(window, padding=as_pairs(padding, count, x))
    require(
        padding in ("same", "valid"), f"padding must be 'same', 'valid' or pairs, got {padding!r}"
    )
    return window.padded_same(x.dims[1:-1]) if padding == "same" else window


def pool(
    x: Value,
    kind: Literal["max", "mean"],
    window: Window,
    *,
    ceil: bool = False,
    counts_padding: bool = False,
    quant: Quant | None = None,
) -> Value:
    """Pools a channels-last tensor.

    `ceil` keeps a partial last window if it has a real cell. With `counts_padding` the window's
    padding takes part as zeros. A window that has no cell gives the lowest number, or a NaN mean.
    """
    counted = window.padding if counts_padding else window.no_padding
    window, emit = window.for_pooling(x.dims[1:-1], ceil), x.graph.emit
    if kind == "max":
        pairs = zip(window.padding, counted, strict=True)
        rest = tuple((a - c, b - d) for (a, b), (c, d) in pairs)
        cells = pad(x, [(0, 0), *counted, (0, 0)]) if counts_padding else x
        op = Pool(None, "max", replace(window, padding=rest), window.no_padding)
        if x.dtype.kind == "f":
            return stored(emit(op, real(cells)), x, quant)
        return numbers.converted(move(op, cells), x.dtype, numbers.result_quant(x, quant, True))
    if x.quant and numbers.is_byte_code(x):
        steps = emit(Pool(None, "mean", window, counted, x.quant.zero_point), x)
        return numbers.requantized(steps, numbers.scale_of(x.quant), x, quant)
    return stored(emit(Pool(None, "mean", window, counted), real(x)), x, quant)


def peak_places(x: Value, window: Window, is_column_major: bool = False) -> Value:
    """Which pixel of its channels-last picture each result of a max pool comes from."""
    return x.graph.emit(PeakPlaces(window, is_column_major), x)


def overlap_add(x: Value, image: Dims, block: Dims, steps: Window) -> Value:
    """Sums (batch, channels x cells of a block, blocks) into (batch, channels, *image).

    `steps` has the strides, the dilations and the padding. Its kernel is not used.
    """
    batch, channels = x.dims[0], x.dims[1] // maximum(product(block), 1)
    planes = view(x, (batch * channels, product(block), x.dims[2]))
    op = OverlapAdd(image, block, steps.strides, steps.dilations, steps.padding)
    return view(x.graph.emit(op, planes), (batch, channels, *image))


@layer
def pooling2d(
    x: Value,
    kind: Literal["max", "average", "l2"],
    size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: PaddingOption = "valid",
    ceil: bool = False,
    count_padding: bool = False,
    layout: Layout = "NHWC",
    quant: Quant | None = None,
    name: str | None = None,
) -> Value:
    """The stride defaults to the size. "l2" is the root of the mean square.

    `ceil` keeps a partial last window if it has a real cell. With `count_padding` the padding takes
    part as zeros, in a maximum too.
    """
    require(
        kind in ("max", "average", "l2"), f"kind must be 'max', 'average' or 'l2', got {kind!r}"
    )

    def apply(y: Value) -> Value:
        window = window_for(y, size, size if stride is None else stride, 1, padding)
        pooled = partial(pool, window=window, ceil=ceil, counts_padding=count_padding)
        if kind == "l2":
            return stored(trace(lambda t: t.call("sqrt"), pooled(real(y) ** 2, "mean")), y, quant)
        return pooled(y, "max" if kind == "max" else "mean", quant=quant)

    return channels_last(apply, x, layout)
