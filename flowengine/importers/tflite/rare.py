"""Converters for the TFLite operators that run on the host: a model has one or two at most."""

from flatbuffers import flexbuffers

from flowengine import layers
from flowengine.importers.tflite.node import CONVERTERS, Converter, Node, converts
from flowengine.importers.tflite.tables import PARSE_ERRORS
from flowengine.layers import elements, signals
from flowengine.layers.creation import full
from flowengine.layers.graph import Value
from flowengine.layers.numbers import relabelled
from flowengine.ops.errors import ModelError, UnsupportedError


@converts("TOPK_V2")
def top_k(node: Node, x: Value, k: Value) -> list[Value]:
    [count] = node.extents(k, "counts")
    values, places = elements.top_k(x, count)
    return [values, layers.cast(places, node.outputs[-1].dtype)]


@converts("SCATTER_ND")
def scatter_nd(node: Node, indices: Value, updates: Value, shape: Value) -> Value:
    """Adds the updates into zeros."""
    zeros = full(node.graph, node.extents(shape, "sizes"), 0, updates.dtype)
    return elements.scatter_tuples(zeros, indices, relabelled(updates, None), "add")


@converts("RFFT2D")
def rfft2d(node: Node, x: Value, lengths: Value) -> Value:
    return signals.rfft2d(x, node.integers(lengths, "lengths"))


def _part_of_complex(part: signals.ComplexPart) -> Converter:
    return lambda node, x: signals.part_of_complex(x, part)


CONVERTERS.update(
    COMPLEX_ABS=_part_of_complex("complex_abs"),
    REAL=_part_of_complex("real"),
    IMAG=_part_of_complex("imag"),
)


@converts("TFLite_Detection_PostProcess")
def detection_postprocess(
    node: Node, boxes: Value, scores: Value, anchors: Value, *, custom: bytes
) -> list[Value]:
    try:
        options = dict(flexbuffers.Loads(custom))
        scales = [float(options.pop(f"{axis}_scale")) for axis in "yxhw"]
        classes, detections = int(options.pop("num_classes")), int(options.pop("max_detections"))
        per_box = int(options.pop("max_classes_per_detection"))
        per_class = int(options.pop("detections_per_class", 100))
        lowest, overlap = (float(options.pop(f"nms_{kind}_threshold")) for kind in ("score", "iou"))
        regular = bool(options.pop("use_regular_nms", False))
    except (*PARSE_ERRORS, RecursionError):
        raise ModelError("its options are damaged or incomplete") from None
    # Names that begin with an underscore are the converter's notes to itself.
    if unknown := [option for option in options if not str(option).startswith("_")]:
        raise UnsupportedError(f"option {unknown[0]!r} is not supported")
    return layers.detection_postprocess(
        boxes,
        scores,
        anchors,
        num_classes=classes,
        max_detections=detections,
        score_threshold=lowest,
        iou_threshold=overlap,
        scales=scales,
        regular_nms=regular,
        max_classes_per_detection=per_box,
        detections_per_class=per_class,
    )
