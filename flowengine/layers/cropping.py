"""Cuts boxes out of pictures, each at one size, as a classifier after a detector needs them."""

from flowengine.layers.creation import full, positions, size_value
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import checked
from flowengine.layers.movement import Layout, Shape, as_dims, channels_last, move, pieces
from flowengine.layers.numbers import real
from flowengine.layers.terms import Term, trace
from flowengine.ops.resample import Resample
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, INT64, may_equal, require


@layer
def crop_and_resize(
    image: Value,
    boxes: Value,
    size: Shape,
    *,
    box_indices: Value | None = None,
    layout: Layout = "NHWC",
    name: str | None = None,
) -> Value:
    """A picture of `size`, which is (height, width), for each row of (top, left, bottom, right).

    It samples bilinearly, as TensorFlow's does: a coordinate of 0 is the first pixel, 1 is the
    last, and a sample outside the image is 0. The crops have the image's dtype and quantization,
    and integers round to the nearest. With several images, `box_indices` has each box's image.
    """
    require(image.rank == 4, f"the image must have rank 4, with a batch axis, got {image.type}")
    require(len(size) == 2, "the size must be (height, width)")
    corners = real(boxes)
    fits = boxes.rank == 2 and may_equal(boxes.dims[1], 4) and corners.dtype.kind == "f"
    require(fits, f"the boxes must be floats of shape (boxes, 4), got {boxes.type}")
    if box_indices is None:
        require(image.dims[0] == 1, "unless the batch is 1, box_indices must give each box's image")
        images = full(image.graph, boxes.dims[:1], 0, INT64)
    else:
        fits = box_indices.rank == 1 and may_equal(box_indices.dims[0], boxes.dims[0])
        require(fits, f"box_indices must have an entry for each box, got {box_indices.type}")
        images = checked(box_indices, image.dims[0], wraps=False)
    top, left, bottom, right = pieces(corners, 1, [1] * 4)
    height, width = as_dims(size, image)

    def crop(pixels: Value) -> Value:
        down = _places(top, bottom, height, pixels.dims[1])
        across = _places(left, right, width, pixels.dims[2])
        zero = image.quant.zero_point if image.quant else 0
        return move(Resample(zero), pixels, images, down, across)

    return channels_last(crop, image, layout)


def _places(starts: Value, ends: Value, count: Dim, extent: Dim) -> Value:
    """For each box, `count` evenly spaced positions in pixels. A lone one is in the middle."""

    def place(start: Term, end: Term, number: Term, gaps: Term, last: Term) -> Term:
        start, end = start.cast(FLOAT32), end.cast(FLOAT32)
        stepped = start * last + number * ((end - start) * last / gaps)
        # Rounding must not move the last sample off the picture, if the box ends at its edge.
        spaced = stepped.where(number < gaps, end * last)
        return spaced.where(gaps > 0, 0.5 * (start + end) * last)

    graph = starts.graph
    gaps, last = (size_value(graph, dim - 1, FLOAT32) for dim in (count, extent))
    return trace(place, starts, ends, positions(graph, count, dtype=FLOAT32), gaps, last)
