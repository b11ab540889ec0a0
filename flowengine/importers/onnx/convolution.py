"""Converters for ONNX's convolutions.

ONNX is channels-first and the core is channels-last, so each spatial op stands between two
transposes. The layout pass cancels them.
"""

from collections.abc import Sequence

from flowengine.importers.onnx import qdq
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.windows import kernel_of, window_over
from flowengine.layers.convolution import convolve, convolve_transposed
from flowengine.layers.deformable import convolve_deformed
from flowengine.layers.graph import Value
from flowengine.layers.movement import along_last_axis, transposed, view
from flowengine.layers.spatial import overlap_add
from flowengine.ops.movement import axis_last
from flowengine.ops.sizes import Dim, Dims, maximum
from flowengine.ops.types import may_equal, require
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
    weights, kernel = kernel_of(x, weights, kernel_shape)
    window = window_over(x.dims, kernel, strides, dilations, pads, auto_pad)
    if (y := qdq.dequantized_convolution(node, x, weights, bias, window, group)) is not None:
        return y
    filters = transposed(weights, axis_last(weights.rank, 1), "weights")
    return along_last_axis(lambda cells: convolve(cells, filters, bias, window, group), x, 1)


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
    weights, kernel = kernel_of(x, weights, kernel_shape)
    window = window_over(x.dims, kernel, strides, dilations, pads)
    fits = group > 0 and may_equal(weights.dims[0] // group * group, x.dims[1])
    require(fits, f"weights {weights.type} in {group} groups do not fit {x.type}")
    cuts = _transposed_cuts(x.dims[2:], window, auto_pad, output_padding, output_shape)
    channels, outputs = weights.dims[:2]
    filters = view(weights, (group, channels // group, outputs, *kernel))
    filters = transposed(filters, axis_last(filters.rank, 1), "weights")
    filters = view(filters, (group * outputs, *kernel, channels // group))
    return along_last_axis(
        lambda y: convolve_transposed(y, filters, bias, window, cuts, group), x, 1
    )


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


@converts("DeformConv")
@in_float32
def deform_conv(
    node: Node,
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    def channels_last(operand: Value) -> Value:
        require(operand.rank == x.rank, f"{operand.type} must have the rank of {x.type}")
        return transposed(operand, axis_last(x.rank, 1), "to_last")

    weights, kernel = kernel_of(x, weights, kernel_shape)
    window = window_over(x.dims, kernel, strides, dilations, pads)
    operands = channels_last(weights), bias, channels_last(offsets), mask and channels_last(mask)
    return along_last_axis(
        lambda cells: convolve_deformed(cells, *operands, window, group, offset_group), x, 1
    )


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
    require(x.rank == 3, f"the input must have rank 3, got {x.type}")
    image, block = (node.extents(shape, "sizes") for shape in (image_shape, block_shape))
    require(len(image) == len(block) > 0, "the image and the block must have the same axes")
    steps = window_over((1, 1, *image), [1] * len(image), strides, dilations, pads)
    return overlap_add(x, tuple(image), tuple(block), steps)
