"""Converters for ONNX Runtime's operators on blocked channels, which `nchwc_layout.py` explains.

That module gives each node its `block_size`. Only the weights are really reordered here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flowengine.importers.onnx import pooling
from flowengine.importers.onnx.microsoft_fused import fused_conv
from flowengine.importers.onnx.nchwc_layout import DOMAIN
from flowengine.importers.onnx.node import Converter, Node, converts
from flowengine.importers.onnx.resize import resize
from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, transposed, view
from flowengine.layers.padding import padded
from flowengine.ops.sizes import ceil_div
from flowengine.ops.types import FLOAT32, require

_RESIZE_OPSET = 13  # one whose Resize has `coordinate_transformation_mode`


@converts(f"{DOMAIN}.ReorderInput")
def reorder_input(node: Node, x: Value, *, block_size: int, channels_last: int = 0) -> Value:
    require(x.rank == 4, f"the input must have rank 4, got {x.type}")
    x = transposed(x, (0, 3, 1, 2)) if channels_last else x
    spare = ceil_div(x.dims[1], block_size) * block_size - x.dims[1]
    return x if spare == 0 else padded(x, ((0, 0), (0, spare), (0, 0), (0, 0)), 0)


@converts(f"{DOMAIN}.ReorderOutput")
def reorder_output(
    node: Node, x: Value, *, block_size: int, channels: int, channels_last: int = 0
) -> Value:
    y = cut(x, {1: (0, 1, channels)})
    return transposed(y, (0, 2, 3, 1)) if channels_last else y


@converts(f"{DOMAIN}.Conv")
def conv(
    node: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    block_size: int,
    **attributes: Any,
) -> Value:
    """The filters go in blocks. So do their input channels, if there is a whole block of them."""
    require(weights.rank == 4 and weights.type.is_static, "the weights must be fixed, of rank 4")
    outputs, depth, *kernel = weights.type.shape_at({})
    inner = block_size if depth >= block_size else 1
    blocks = view(weights, (outputs // block_size, depth // inner, *kernel, inner, block_size))
    filters = view(transposed(blocks, (0, 5, 1, 4, 2, 3), "weights"), weights.dims)
    return fused_conv(node, x, filters, bias, addend, **attributes)


@converts(f"{DOMAIN}.Upsample")
def upsample(
    node: Node,
    x: Value,
    *,
    block_size: int,
    scales: Sequence[int],
    coordinate_transformation_mode: str = "asymmetric",
    mode: str = "nearest",
) -> Value:
    return resize(
        replace(node, opset=_RESIZE_OPSET),
        x,
        None,
        node.constant(scales, FLOAT32),
        coordinate_transformation_mode=coordinate_transformation_mode,
        mode=mode,
        nearest_mode="floor",
    )


def _by_channel(pool: Converter) -> Converter:
    """A pool treats each channel alone, so the blocks do not matter to it."""

    def convert(node: Node, x: Value, *, block_size: int, **window: Any) -> Any:
        return pool(node, x, **window)

    return convert


converts(f"{DOMAIN}.MaxPool")(_by_channel(pooling.max_pool))
converts(f"{DOMAIN}.AveragePool")(_by_channel(pooling.average_pool))
converts(f"{DOMAIN}.GlobalMaxPool")(_by_channel(pooling.global_max_pool))
converts(f"{DOMAIN}.GlobalAveragePool")(_by_channel(pooling.global_average_pool))
