"""Converters for the operators of object detectors."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.detection import corners_around, ordered_corners, suppress
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import decide
from flowengine.layers.movement import pieces, view
from flowengine.ops.deferred import Declared
from flowengine.ops.sizes import minimum
from flowengine.ops.types import INT64, Array, TensorType, may_equal, require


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
    def listed(chosen: Array) -> list[Array]:
        places = np.flatnonzero(chosen >= 0)
        images, labels, _ = np.unravel_index(places, chosen.shape)
        return [np.stack([images, labels, chosen.ravel()[places]], 1)]

    require(boxes.rank == scores.rank == 3, "the boxes and the scores must have rank 3")
    require(may_equal(boxes.dims[2], 4), f"boxes {boxes.type} must have 4 coordinates")
    limit = view(most or node.constant(0, INT64), ())
    [count] = decide(node.graph, "read_limit", lambda _, n: [max(n.item(), 0)], 1, limit)
    corners = (
        corners_around(*pieces(boxes, 2, [2, 2])) if center_point_box else ordered_corners(boxes)
    )
    count = minimum(count, scores.dims[2])
    chosen = suppress(corners, scores, count, overlap or 0.0, lowest, is_strict=True)
    return on_host("list_detections", listed, [chosen], [Declared(INT64, ("count", 3))])[0]


def _regions(x: Value, rois: Value, shape: Sequence[int]) -> TensorType:
    require(x.rank == 4 and rois.rank == 2, f"regions {rois.type} do not fit {x.type}")
    require(len(shape) == 2 and min(shape) > 0, "the output needs a positive height and width")
    return TensorType(x.dtype, (rois.dims[0], x.dims[1], *shape))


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
    """A maximum is taken over each sample's four weighted pixels, as ONNX Runtime takes it."""
    mapping = coordinate_transformation_mode or (
        "half_pixel" if node.opset >= 16 else "output_half_pixel"
    )
    require(mapping in ("half_pixel", "output_half_pixel"), f"unknown transformation {mapping!r}")
    require(mode in ("avg", "max"), f"unknown mode {mode!r}")

    def taps(start: float, end: float, bins: int, extent: int) -> tuple[Array, Array]:
        """The pixels and weights along one axis, as (bins, taps)."""
        length = end - start if mapping == "half_pixel" else max(end - start, 1)
        samples = sampling_ratio or max(math.ceil(length / bins), 0)
        steps = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)
        places = start + steps * length / bins
        is_near = (places >= -1) & (places <= extent)
        low, share = np.divmod(np.clip(places, 0, extent - 1), 1)
        pixels = np.concatenate([low, np.minimum(low + 1, extent - 1)], 1).astype(int)
        return pixels, np.concatenate([(1 - share) * is_near, share * is_near], 1).astype(x.dtype)

    def align(batch: Array, boxes: Array, which: Array) -> list[Array]:
        require(bool(np.all(which >= 0)), "a batch index is negative")
        y = np.zeros((len(boxes), output_height, output_width, batch.shape[1]), batch.dtype)
        cells = np.ascontiguousarray(np.moveaxis(batch, 1, -1))
        scaled = boxes * spatial_scale - 0.5 * (mapping == "half_pixel")
        for region, image, (left, top, right, bottom) in zip(y, which, scaled, strict=True):
            rows, down = taps(top, bottom, output_height, batch.shape[2])
            columns, across = taps(left, right, output_width, batch.shape[3])
            if rows.size and columns.size:
                weights = down[:, :, None, None, None] * across[:, :, None]
                weighted = cells[image, rows[:, :, None, None], columns] * weights
                region[:] = weighted.max((1, 3)) if mode == "max" else 4 * weighted.mean((1, 3))
        return [np.moveaxis(y, -1, 1)]

    result = _regions(x, rois, (output_height, output_width))
    return on_host("roi_align", align, [x, rois, images], [result])[0]


@converts("MaxRoiPool")
@in_float32
def max_roi_pool(
    node: Node, x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    def bins(first: int, last: int, count: int) -> list[slice]:
        size = np.float32(max(last - first + 1, 1)) / count
        ends = ((math.floor(n * size), math.ceil((n + 1) * size)) for n in range(count))
        return [slice(max(first + a, 0), max(first + b, 0)) for a, b in ends]

    def pool(batch: Array, boxes: Array) -> list[Array]:
        require(bool(np.all(boxes[:, 0] >= 0)), "a batch index is negative")
        y = np.zeros((len(boxes), batch.shape[1], *pooled_shape), batch.dtype)
        scaled = boxes[:, 1:] * spatial_scale
        rounded = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int).tolist()
        for region, image, (left, top, right, bottom) in zip(y, boxes[:, 0], rounded, strict=True):
            rows, columns = bins(top, bottom, pooled_shape[0]), bins(left, right, pooled_shape[1])
            for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
                if (cells := batch[int(image), :, down, across]).size:
                    region[:, i, j] = cells.max((1, 2))
        return [y]

    return on_host("max_roi_pool", pool, [x, rois], [_regions(x, rois, pooled_shape)])[0]
