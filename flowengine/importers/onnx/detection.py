"""Converters for the operators of object detectors."""

import math
from collections.abc import Sequence

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.conversion import cast
from flowengine.layers.data_sizes import clamped_size
from flowengine.layers.detection import corners_around, list_detections, ordered_corners, suppress
from flowengine.layers.graph import Value
from flowengine.layers.movement import pieces, view
from flowengine.layers.regions import region_align, region_max
from flowengine.ops.sizes import minimum
from flowengine.ops.types import INT64, may_equal, require


@converts("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    lowest: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    require(boxes.rank == scores.rank == 3, "the boxes and the scores must have rank 3")
    require(may_equal(boxes.dims[2], 4), f"boxes {boxes.type} must have 4 coordinates")
    count = clamped_size(view(most or node.constant(0, INT64), ()))
    corners = (
        corners_around(*pieces(boxes, 2, [2, 2])) if center_point_box else ordered_corners(boxes)
    )
    count = minimum(count, scores.dims[2])
    chosen = suppress(corners, scores, count, overlap or 0.0, lowest, is_strict=True)
    return list_detections(chosen)


@converts("RoiAlign")
@in_float32
def roi_align(
    node: Node,
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    mapping = coordinate_transformation_mode or (
        "half_pixel" if node.opset >= 16 else "output_half_pixel"
    )
    require(mapping in ("half_pixel", "output_half_pixel"), f"unknown transformation {mapping!r}")
    require(mode in ("avg", "max"), f"unknown mode {mode!r}")
    is_centred = mapping == "half_pixel"
    return region_align(
        x,
        rois * spatial_scale - 0.5 * is_centred,
        images,
        (output_height, output_width),
        "max" if mode == "max" else "mean",
        sampling_ratio,
        shortest_side=-math.inf if is_centred else 1,
    )


@converts("MaxRoiPool")
@in_float32
def max_roi_pool(
    node: Node, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    require(rois.rank == 2, f"the regions must be a matrix, got {rois.type}")
    require(len(pooled_shape) == 2, "the output needs a positive height and width")
    images, boxes = pieces(rois, 1, [1, 4])
    images, (height, width) = view(cast(images, INT64), rois.dims[:1]), pooled_shape
    return region_max(x, boxes * spatial_scale, images, (height, width))
