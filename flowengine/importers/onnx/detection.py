"""Converters for the operators of object detectors. They run on the host, in NumPy."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.detection import survivors
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.ops.deferred import Declared
from flowengine.ops.types import FLOAT32, INT64, Array, TensorType, require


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
    def select(
        batch: Array, tables: Array, count: Array, limit: Array, least: Array
    ) -> list[Array]:
        fits = batch.shape == (len(tables), tables.shape[2], 4)
        require(fits, f"boxes {batch.shape} do not fit scores {tables.shape}")
        a, b = batch[..., :2], batch[..., 2:]
        a, b = (a - b / 2, a + b / 2) if center_point_box else (a, b)
        corners = np.concatenate([np.minimum(a, b), np.maximum(a, b)], -1)
        above = np.nextafter(least, np.inf).item()
        found = [
            (image, label, box)
            for image, label in np.argwhere((tables >= above).any(-1))
            for box in survivors(
                corners[image], tables[image, label], above, limit.item(), count.item()
            )
        ]
        return [np.reshape(found, (-1, 3))]

    require(boxes.rank == scores.rank == 3, "the boxes and the scores must have rank 3")
    options = [
        most or node.constant(0, INT64),
        overlap or node.constant(0, FLOAT32),
        lowest or node.constant(-math.inf, FLOAT32),
    ]
    result = Declared(INT64, ("count", 3))
    return on_host("non_max_suppression", select, [boxes, scores, *options], [result])[0]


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
