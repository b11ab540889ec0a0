"""Pooling and resizing, and the window options that they share with convolution."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from flowengine.layers import activation, numbers
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import counting, gather, size_value
from flowengine.layers.movement import (
    Layout,
    Pairs,
    Shape,
    as_dims,
    as_pairs,
    channels_last,
    move,
    pad,
)
from flowengine.layers.numbers import real, stored
from flowengine.layers.terms import Term, trace
from flowengine.ops.blend import Blend
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import Pool
from flowengine.ops.sizes import Dim, maximum
from flowengine.ops.types import FLOAT32, INT32, require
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

    def pool(x: Value) -> Value:
        window = window_for(x, size, size if stride is None else stride, 1, padding)
        counted = window.padding if count_padding else window.no_padding
        window, emit = window.for_pooling(x.dims[1:-1], ceil), x.graph.emit
        if kind == "max":
            rest = tuple(
                (a - c, b - d) for (a, b), (c, d) in zip(window.padding, counted, strict=True)
            )
            cells = pad(x, [(0, 0), *counted, (0, 0)]) if count_padding else x
            op = Pool(None, "max", replace(window, padding=rest), window.no_padding)
            if not x.quant:
                return stored(emit(op, real(cells)), x, quant)
            return numbers.converted(move(op, cells), x.dtype, quant or x.quant)
        if kind == "average" and x.quant and numbers.is_byte_code(x):
            steps = emit(Pool(None, "mean", window, counted, x.quant.zero_point), x)
            return numbers.requantized(steps, numbers.scale_of(x.quant), x, quant)
        cells = activation.square(real(x)) if kind == "l2" else real(x)
        means = emit(Pool(None, "mean", window, counted), cells)
        return stored(activation.sqrt(means) if kind == "l2" else means, x, quant)

    return channels_last(pool, x, layout)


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
    """To `size`, which is (height, width). Positions are mapped as TensorFlow maps them."""
    require(method in ("bilinear", "nearest"), f"unknown method {method!r}")
    require(len(size) == 2, "the size must be (height, width)")
    both = align_corners and half_pixel_centers
    require(
        not both or method == "nearest", "align_corners and half_pixel_centers exclude each other"
    )
    centre = 0.5 if half_pixel_centers else 0.0

    def along(y: Value, axis: int, count: Dim) -> Value:
        extent = y.dims[axis]
        ratio = (extent - 1, maximum(count - 1, 1)) if align_corners else (extent, count)
        old, new = (size_value(y, dim, FLOAT32) for dim in ratio)
        where = trace(
            lambda i, a, b: (i.cast(FLOAT32) + centre) * (a / b), counting(y, count), old, new
        )

        if method == "nearest":
            last = size_value(y, extent - 1, INT32)

            def nearest(t: Term, end: Term) -> Term:
                return (t.nearest() if align_corners else t).cast(INT32).min(end).max(0)

            return gather(y, trace(nearest, where, last), axis)
        sides = y.graph.constant(np.array([[0], [1]], FLOAT32))
        taps = trace(lambda t, side: (t - centre).call("floor") + side, where, sides)
        shares = trace(lambda t, tap: 1 - (t - centre - tap).call("abs"), where, taps)
        return y.graph.emit(Blend(axis), y, cast(taps, INT32), cast(shares, y.dtype))

    def scale(y: Value) -> Value:
        height, width = as_dims(size, x)
        return along(along(y, 2, width), 1, height)

    if method == "bilinear":
        require(bool(x.quant) or x.dtype.kind == "f", "only floats and codes can be interpolated")
        return stored(channels_last(scale, real(x), layout), x, quant)
    quant = numbers.result_quant(x, quant, inherits=True)
    return channels_last(scale, numbers.converted(x, x.dtype, quant), layout)
