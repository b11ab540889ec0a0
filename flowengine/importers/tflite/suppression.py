"""Converters for TFLite's non-maximum suppression of one class."""

from flowengine.importers.tflite.node import Node, converts
from flowengine.layers.creation import constant
from flowengine.layers.graph import Value
from flowengine.layers.soft_suppression import suppress_one_class
from flowengine.ops.types import FLOAT32


@converts("NON_MAX_SUPPRESSION_V5")
def suppress_softly(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value,
    overlap: Value,
    lowest: Value,
    sigma: Value,
) -> list[Value]:
    count = node.extent(most, "the number of boxes")
    return suppress_one_class(boxes, scores, count, overlap, lowest, sigma)


@converts("NON_MAX_SUPPRESSION_V4")
def suppress(
    node: Node, boxes: Value, scores: Value, most: Value, overlap: Value, lowest: Value
) -> list[Value]:
    sigma = constant(node.graph, 0, FLOAT32)
    indices, _, count = suppress_softly(node, boxes, scores, most, overlap, lowest, sigma)
    return [indices, count]
