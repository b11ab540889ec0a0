"""DetectionPostProcess: decodes an SSD's boxes, and suppresses those that overlap a better one."""

from collections.abc import Sequence

import numpy as np

from flowengine.layers.graph import Value, layer
from flowengine.layers.host import on_host
from flowengine.layers.numbers import real
from flowengine.ops.types import FLOAT32, Array, TensorType, may_equal, require


@layer
def detection_postprocess(
    box_encodings: Value,
    scores: Value,
    anchors: Value,
    *,
    num_classes: int,
    max_detections: int,
    score_threshold: float = 0,
    iou_threshold: float = 0.5,
    scales: Sequence[float] = (1, 1, 1, 1),
    regular_nms: bool = False,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    name: str | None = None,
) -> list[Value]:
    """Returns boxes as (top, left, bottom, right), classes, scores and a count, all float32.

    Encodings are (batch, anchors, 4), scores (batch, anchors, classes), and anchors (anchors, 4).
    Boxes and `scales` are in the order (y, x, h, w). One more score than `num_classes` means that
    the first is the background. Fast suppression ranks each anchor by its best class, and regular
    suppression treats each class apart. Entries past the count are zero.
    """
    require(
        (box_encodings.rank, scores.rank, anchors.rank) == (3, 3, 2), "the ranks must be 3, 3 and 2"
    )
    batch, count, depth = box_encodings.dims
    fits = all(map(may_equal, (batch, count, count, 4), (*scores.dims[:2], *anchors.dims)))
    require(
        fits and isinstance(depth, int) and depth >= 4,
        "the operands must have a row for each anchor",
    )
    require(
        scores.dims[2] in (num_classes, num_classes + 1),
        f"the scores are not for {num_classes} classes",
    )
    counts = (num_classes, max_detections, max_classes_per_detection, detections_per_class)
    require(min(counts) > 0, "the counts must be positive")
    require(len(scales) == 4 and min(scales) > 0, "needs four positive scales")
    require(0 < iou_threshold <= 1, "iou_threshold must be above 0, and at most 1")
    slots = max_detections * max_classes_per_detection

    def detect(boxes: Array, table: Array) -> tuple[list[tuple[int, int, int]], int]:
        """The (slot, anchor, class) of each detection, and how many boxes they have."""
        if regular_nms:
            pairs = [
                (anchor, label)
                for label, column in enumerate(table.T)
                for anchor in survivors(
                    boxes, column, score_threshold, iou_threshold, detections_per_class
                )
            ]
            best = sorted(pairs, key=lambda pair: -table[pair])[:max_detections]
            return [(slot, *pair) for slot, pair in enumerate(best)], len(best)
        kept = survivors(boxes, table.max(1), score_threshold, iou_threshold, max_detections)
        found = [
            (number * max_classes_per_detection + rank, anchor, int(label))
            for number, anchor in enumerate(kept)
            for rank, label in enumerate(
                np.argsort(-table[anchor], stable=True)[:max_classes_per_detection]
            )
        ]
        return found, len(kept)

    def compute(encodings: Array, tables: Array, priors: Array) -> list[Array]:
        results = [np.zeros((len(tables), *shape), FLOAT32) for shape in shapes]
        for image, table in enumerate(tables[..., -num_classes:]):
            boxes = _decode(encodings[image, :, :4] / np.asarray(scales, FLOAT32), priors)
            found, results[3][image] = detect(boxes, table)
            for slot, anchor, label in found:
                for result, value in zip(
                    results, (boxes[anchor], label, table[anchor, label]), strict=False
                ):
                    result[image, slot] = value
        return results

    shapes = [(slots, 4), (slots,), (slots,), ()]
    types = [TensorType(FLOAT32, (batch, *shape)) for shape in shapes]
    return on_host(
        "detection_postprocess", compute, [*map(real, (box_encodings, scores, anchors))], types
    )


def _decode(offsets: Array, anchors: Array) -> Array:
    centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = 0.5 * np.exp(offsets[:, 2:]) * anchors[:, 2:]
    return np.concatenate([centres - halves, centres + halves], 1)


def survivors(boxes: Array, scores: Array, lowest: float, overlap: float, most: int) -> list[int]:
    """Greedy non-maximum suppression. Returns the indices of the kept boxes, best first."""
    left = np.flatnonzero(scores >= lowest)
    left = left[np.argsort(-scores[left], stable=True)]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    kept: list[int] = []
    while left.size and len(kept) < most:
        best, left = left[0], left[1:]
        kept.append(int(best))
        sides = np.minimum(boxes[best, 2:], boxes[left, 2:]) - np.maximum(
            boxes[best, :2], boxes[left, :2]
        )
        shared = np.maximum(sides, 0).prod(1)
        left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
    return kept
