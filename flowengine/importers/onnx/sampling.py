"""The converter for GridSample."""

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.graph import Value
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
