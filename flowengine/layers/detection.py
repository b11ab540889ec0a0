"""The last steps of object detectors: decoding boxes, and non-maximum suppression."""

import math
from collections.abc import Sequence

import numpy as np

from flowengine.layers.conversion import cast
from flowengine.layers.creation import constant, size_value
from flowengine.layers.elements import compress, gather_elements, top_k
from flowengine.layers.graph import Value, layer
from flowengine.layers.host import on_host
from flowengine.layers.indexing import gather
from flowengine.layers.movement import as_dims, concat, cut, expand, pieces, transposed, view
from flowengine.layers.numbers import real
from flowengine.layers.padding import padded
from flowengine.layers.reduction import reduce_max, reduce_sum
from flowengine.layers.terms import trace
from flowengine.ops.deferred import Declared
from flowengine.ops.sizes import Dim, maximum, minimum
from flowengine.ops.suppression import Suppression
from flowengine.ops.types import FLOAT32, INT64, Array, may_equal, require


def suppress(
    boxes: Value,
    scores: Value,
    most: Dim,
    overlap: Value | float,
    lowest: Value | float | None,
    *,
    is_strict: bool = False,
) -> Value:
    """Greedy non-maximum suppression, as `Suppression` defines it, with -1 after the last box."""
    thresholds = [
        view(real(x), ()) if isinstance(x, Value) else constant(boxes.graph, x, FLOAT32)
        for x in (overlap, lowest)
        if x is not None
    ]
    return boxes.graph.emit(Suppression(most, is_strict), real(boxes), real(scores), *thresholds)


@layer
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_boxes: int,
    *,
    iou_threshold: float = 0.5,
    score_threshold: float | None = None,
    name: str | None = None,
) -> Value:
    """The positions of the boxes that are kept, best first, as int64. Data decides how many.

    Boxes are rows of two opposite corners, and have a score each. As in TensorFlow, a box is kept
    if its score exceeds `score_threshold`, and its intersection over union with each better box
    that is kept is at most `iou_threshold`.
    """
    fits = (boxes.rank, scores.rank) == (2, 1) and all(
        map(may_equal, boxes.dims, (*scores.dims, 4))
    )
    require(fits, "the boxes must have shape (boxes, 4), and the scores (boxes,)")
    require(0 <= iou_threshold <= 1, "iou_threshold must be from 0 to 1")
    [count], [most] = scores.dims, as_dims([max_boxes], boxes)
    require(not isinstance(most, int) or most >= 0, "max_boxes must not be negative")
    corners = view(ordered_corners(view(real(boxes), (count, 4))), (1, count, 4))
    rows, most = view(scores, (1, 1, count)), minimum(most, count)
    chosen = suppress(corners, rows, most, iou_threshold, score_threshold, is_strict=True)
    return compress(cast(chosen, INT64), chosen >= 0)


def list_detections(chosen: Value) -> Value:
    """A row of (image, class, box) for each box that `suppress` has chosen."""
    result = Declared(INT64, ("count", 3))
    return on_host("list_detections", _list_detections, [chosen], [result])[0]


def _list_detections(chosen: Array) -> list[Array]:
    used = 1  # each row ends with its empty slots, of which there may be very many
    while used < chosen.shape[2] and chosen[..., used].max(initial=-1) >= 0:
        used *= 4
    chosen = chosen[..., :used]
    places = np.flatnonzero(chosen >= 0)
    images, labels, _ = np.unravel_index(places, chosen.shape)
    return [np.stack([images, labels, chosen.ravel()[places]], 1)]


def ordered_corners(boxes: Value) -> Value:
    """Boxes that are given by any two opposite corners, with the lower corner first."""
    a, b = pieces(boxes, boxes.rank - 1, [2, 2])
    return concat([trace(lambda s, t: s.min(t), a, b), trace(lambda s, t: s.max(t), a, b)])


def corners_around(centres: Value, sizes: Value) -> Value:
    return concat([centres - 0.5 * sizes, centres + 0.5 * sizes])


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

    offsets = cast(real(cut(box_encodings, {2: (0, 1, 4)})), FLOAT32)
    boxes = _decoded(offsets / np.asarray(scales, FLOAT32), cast(real(anchors), FLOAT32))
    table = cut(scores, {2: (scores.dims[2] - num_classes, 1, num_classes)})
    table = cast(real(table), FLOAT32)

    def survivors(rows: Value, most: int) -> Value:
        return suppress(boxes, rows, most, iou_threshold, score_threshold)

    if regular_nms:
        rows = transposed(table, (0, 2, 1))
        chosen = survivors(rows, min(detections_per_class, max_detections))
        found, labels, best = _best_of_all_classes(chosen, rows, max_detections)
    else:
        found = survivors(view(reduce_max(table, 2), (batch, 1, count)), max_detections)
        found = view(found, (batch, max_detections))
        best, labels = top_k(_rows_at(table, found), min(max_classes_per_detection, num_classes))

    def in_slots(x: Value) -> Value:
        """From (batch, detections, classes, ...) to the results' slots. The others are zero."""
        gaps = [(0, 0), (0, 0), (0, (1 if regular_nms else max_classes_per_detection) - x.dims[2])]
        x = padded(x, (*gaps, *[(0, 0)] * (x.rank - 3)), 0)
        x = view(x, (batch, x.dims[1] * x.dims[2], *x.dims[3:]))
        rest = max_detections * max_classes_per_detection - x.dims[1]
        return padded(x, ((0, 0), (0, rest), *[(0, 0)] * (x.rank - 2)), 0)

    each = expand(view(found, (batch, max_detections, 1)), best.dims)
    labels, best = (
        trace(lambda t, at: t.cast(FLOAT32).where(at >= 0, 0), x, each) for x in (labels, best)
    )
    total = reduce_sum(trace(lambda at: (at >= 0).cast(FLOAT32), found), 1)
    return [*map(in_slots, (_rows_at(boxes, each), labels, best)), total]


def _decoded(offsets: Value, anchors: Value) -> Value:
    (shifts, growths), (centres, sizes) = (
        pieces(x, x.rank - 1, [2, 2]) for x in (offsets, anchors)
    )
    grown = trace(lambda growth, size: growth.call("exp") * size, growths, sizes)
    return corners_around(shifts * sizes + centres, grown)


def _rows_at(x: Value, places: Value) -> Value:
    """Picks from each image's matrix. A place of -1 gives a row of zeros."""
    return gather(padded(x, ((0, 0), (0, 1), (0, 0)), 0), places, 1, batch_dims=1)


def _best_of_all_classes(chosen: Value, rows: Value, most: int) -> tuple[Value, Value, Value]:
    """The anchors of the `most` best survivors as (batch, most), with their classes and scores.

    Those two have a last axis of 1.
    """
    batch, classes, each = chosen.dims
    # An empty place gets a score of NaN, which ranks last among the smallest.
    scores = gather_elements(padded(rows, ((0, 0), (0, 0), (0, 1)), math.nan), chosen, 2)
    spare = ((0, 0), (0, maximum(most - classes * each, 0)))
    anchors = padded(view(chosen, (batch, classes * each)), spare, -1)
    negated, places = top_k(
        padded(view(-scores, (batch, classes * each)), spare, math.nan), most, largest=False
    )
    labels = places // size_value(chosen.graph, each)
    found = gather_elements(anchors, places, 1)
    return found, view(labels, (batch, most, 1)), view(-negated, (batch, most, 1))
