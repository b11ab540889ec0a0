"""The converters for GridSample and AffineGrid."""

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.graph import Value
from flowengine.layers.sampling import affine_grid, grid_sample
from flowengine.ops.types import require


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


@converts("AffineGrid")
@in_float32
def affine_grid_(node: Node, theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    extents = node.extents(size, "sizes")
    require(len(extents) in (4, 5), f"size must have 4 or 5 entries, got {len(extents)}")
    return affine_grid(theta, tuple(extents[2:]), bool(align_corners))
