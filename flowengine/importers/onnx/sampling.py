"""Converters that sample pictures at positions from data: GridSample and DeformConv."""

from collections.abc import Sequence

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.windows import kernel_of, window_over
from flowengine.layers.deformable import deformable_convolution
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.layers.sampling import grid_sample


@converts("GridSample")
@in_float32
def grid_sample_(
    node: Node,
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    return grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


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
    window = window_over(x.dims, kernel_of(x, weights, kernel_shape), strides, dilations, pads)
    y = deformable_convolution(x, weights, offsets, mask, window, group, offset_group)
    return y + view(bias, (y.dims[1], *[1] * (y.rank - 2))) if bias else y
