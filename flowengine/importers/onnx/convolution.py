"""Converters for ONNX's convolutions.

ONNX is channels-first and the core is channels-last, so each spatial op stands between two
transposes. The layout pass cancels them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowengine.importers.onnx import integer_sums
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.windows import kernel_of, window_over
from flowengine.layers.graph import Value
from flowengine.ops.dense import Conv
from flowengine.ops.movement import Broadcast, Pad
from flowengine.ops.sizes import Dim, Dims, ceil_div, maximum, product
from flowengine.ops.types import Array, TensorType, may_equal, require
from flowengine.ops.window import Window


@converts("Conv")
@in_float32
def conv(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    kernel = kernel_of(x, weights, kernel_shape)
    op = Conv(None, window_over(x.dims, kernel, strides, dilations, pads, auto_pad), group)
    if (y := integer_sums.dequantized_convolution(node, op, x, weights, bias)) is not None:
        return y
    return integer_sums.convolve(node, op, x, weights, bias)


@converts("ConvTranspose")
@in_float32
def conv_transpose(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    """An ordinary convolution gives each input pixel a block of outputs, a stride wide.

    So no zeros are put between the pixels, and none are multiplied.
    """
    window = window_over(x.dims, kernel_of(x, weights, kernel_shape), strides, dilations, pads)
    require(weights.dims[2:] == window.kernel, "the weights do not match the kernel size")
    fits = group > 0 and may_equal(weights.dims[0] // group * group, x.dims[1])
    require(fits, f"weights {weights.type} in {group} groups do not fit {x.type}")
    cuts = _transposed_cuts(x.dims[2:], window, auto_pad, output_padding, output_shape)
    filters, count = weights.dims[1], len(window.kernel)
    phased, plain = _phased(node, node.settled(weights), window, group)

    # Block q of the full result is pixel q of a convolution that is padded by its whole reach.
    padding, crops = [], {}
    for axis, (first, size) in enumerate(cuts):
        stride, overhang = window.strides[axis], plain.reach[axis] - 1
        skipped = first // stride
        blocks = ceil_div(first + size, stride) - x.dims[2 + axis]
        padding.append((maximum(overhang - skipped, 0), maximum(blocks, 0)))
        crops[1 + axis] = (first - (overhang - padding[-1][0]) * stride, 1, size)
    if bias is not None:
        copies = Broadcast((group, math.prod(window.strides), filters))
        bias = node.rearrange(copies, node.reshape(bias, (group, 1, filters)))
        bias = node.reshape(bias, phased.dims[:1])
    op = Conv(None, replace(plain, padding=tuple(padding)), group)

    def convolve(cells: Value) -> Value:
        y = node.add(op, cells, phased, bias or integer_sums.zeros(node, phased.dims[0], x.dtype))
        batch, *blocks, _ = y.dims
        y = node.reshape(y, (batch, *blocks, group, *window.strides, filters), "blocks")
        woven = [axis for n in range(count) for axis in (1 + n, count + 2 + n)]
        y = node.transpose(y, (0, *woven, count + 1, 2 * count + 2), "weave")
        spatial = (extent * stride for extent, stride in zip(blocks, window.strides, strict=True))
        return node.cut(
            node.reshape(y, (batch, *spatial, group * filters), "pixels"), crops, "crop"
        )

    return node.along(x, 1, convolve)


def _transposed_cuts(
    spatial: Dims, window: Window, auto_pad: str, extra: Sequence[int], shape: Sequence[int]
) -> list[tuple[Dim, Dim]]:
    """For each axis, where the output starts in the full result, and its extent."""
    count, is_same = len(spatial), auto_pad in ("SAME_UPPER", "SAME_LOWER")
    require(is_same or auto_pad in ("NOTSET", "VALID", ""), f"unknown auto_pad {auto_pad!r}")
    require(len(extra) in (0, count), f"output_padding must have {count} entries")
    require(len(shape) in (0, count, count + 2), f"output_shape must have {count} entries")
    cuts: list[tuple[Dim, Dim]] = []
    for axis, extent in enumerate(spatial):
        stride, (before, after) = window.strides[axis], window.padding[axis]
        full = (extent - 1) * stride + window.reach[axis] + (extra[axis] if extra else 0)
        if shape or is_same:
            size = shape[axis - count] if shape else extent * stride
            spare = maximum(full - size, 0)
            cuts.append((spare // 2 if auto_pad == "SAME_UPPER" else spare - spare // 2, size))
        else:
            cuts.append((before, full - before - after))
    return cuts


def _phased(node: Node, weights: Value, window: Window, groups: int) -> tuple[Value, Window]:
    """From (in, out, *kernel) to a filter for each group, place in the block, and output."""
    channels, filters = weights.dims[:2]
    taps, dilations = [], []
    y = node.reshape(weights, (groups, channels // groups, filters, *window.kernel))
    for number, (stride, dilation) in enumerate(zip(window.strides, window.dilations, strict=True)):
        axis = 3 + 2 * number
        if stride > 1 and dilation > 1:
            y = _grown(
                node,
                node.reshape(y, (*y.dims[: axis + 1], 1, *y.dims[axis + 1 :])),
                axis + 1,
                dilation,
            )
            y = node.reshape(y, (*y.dims[:axis], y.dims[axis] * dilation, *y.dims[axis + 2 :]))
            y = node.cut(y, {axis: (0, 1, window.reach[number])})
        taps.append(-(-(window.reach if stride > 1 else window.kernel)[number] // stride))
        dilations.append(dilation if stride == 1 else 1)
        y = _grown(node, y, axis, taps[-1] * stride)
        y = node.reverse(
            node.reshape(y, (*y.dims[:axis], taps[-1], stride, *y.dims[axis + 1 :])), axis
        )
    y = node.transpose(y, (0, *range(4, y.rank, 2), 2, *range(3, y.rank, 2), 1))
    y = node.reshape(y, (groups * math.prod(window.strides) * filters, *taps, channels // groups))
    return y, Window(tuple(taps), (1,) * len(taps), tuple(dilations), window.no_padding)


def _grown(node: Node, x: Value, axis: int, extent: int) -> Value:
    padding = tuple((0, extent - dim if n == axis else 0) for n, dim in enumerate(x.dims))
    return x if x.dims[axis] == extent else node.rearrange(Pad(padding, 0), x)


@converts("Col2Im")
@in_float32
def col2im(
    node: Node,
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    def add_up(columns: Array, image: Array, block: Array) -> list[Array]:
        window = window_over((1, 1, *image.tolist()), block.tolist(), strides, dilations, pads)
        places = np.arange(image.prod()).reshape(1, *image, 1)
        targets = np.stack([cells.ravel() for _, cells in window.taps(places, -1)])
        y = np.zeros((places.size + 1, len(columns), columns.shape[1] // len(targets)), x.dtype)
        np.add.at(
            y, targets.ravel(), np.moveaxis(columns.reshape(*y.shape[1:], targets.size), 2, 0)
        )
        return [np.moveaxis(y[:-1], 0, 2).reshape(*y.shape[1:], *image)]  # the last is the padding

    require(x.rank == 3, f"the input must have rank 3, got {x.type}")
    channels = x.dims[1] // product(node.extents(block_shape, "sizes"))
    result = TensorType(x.dtype, (x.dims[0], channels, *node.extents(image_shape, "sizes")))
    return node.on_host("col2im", add_up, [x, image_shape, block_shape], [result])[0]
