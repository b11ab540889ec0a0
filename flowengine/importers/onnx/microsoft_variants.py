"""Converters for the com.microsoft operators that are early or varied forms of standard ones."""

from typing import Any

from flowengine.importers.onnx import indexing, pooling, sampling, slicing, tensors
from flowengine.importers.onnx.microsoft_qlinear import channels_first
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.graph import Value
from flowengine.layers.movement import view

converts("com.microsoft.GatherND")(indexing.gather_nd)
converts("com.microsoft.GridSample")(sampling.grid_sample_)
converts("com.microsoft.Trilu")(tensors.trilu)


@converts("com.microsoft.Range")
def range_(node: Node, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return tensors.range_(node, start, limit, delta or node.constant(1, start.dtype))


@converts("com.microsoft.ExpandDims")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return tensors.unsqueeze(node, x, view(axis, (1,)))


@converts("com.microsoft.Pad")
def pad(
    node: Node, x: Value, pads: Value, value: Value | None = None, *, mode: str = "constant"
) -> Value:
    return slicing.pad(node, x, view(pads, (pads.type.size,)), value, mode=mode)


@converts("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(node: Node, x: Value, **window: Any) -> Value:
    return channels_first(lambda planes: pooling.max_pool(node, planes, **window)[0], x, True)
