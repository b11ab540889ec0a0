"""Pools regions of channels-first pictures. A region is (left, top, right, bottom)."""

from typing import Literal

from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked
from flowengine.layers.movement import along_last_axis
from flowengine.layers.terms import Term, trace
from flowengine.ops.regions import RegionAlign, RegionMax, RegionOp
from flowengine.ops.types import require

_MOST_SAMPLES = 1024  # along a side of a bin. A request cannot be stopped within one bin
_FARTHEST = 2**29  # a corner beyond it is moved there, so that a region's sides fit in an int32


def _pooled(op: RegionOp, x: Value, boxes: Value, images: Value) -> Value:
    require(x.rank == 4, f"the pictures must have rank 4, got {x.type}")
    images = checked(images, x.dims[0], wraps=False)
    return along_last_axis(lambda cells: x.graph.emit(op, cells, boxes, images), x, 1)


def region_align(
    x: Value,
    boxes: Value,
    images: Value,
    bins: tuple[int, int],
    kind: Literal["mean", "max"],
    samples: int,
    shortest_side: float,
) -> Value:
    """`images` has the number of each region's picture. `RegionAlign` explains the rest."""
    require(0 <= samples <= _MOST_SAMPLES, f"needs 0 to {_MOST_SAMPLES} samples, got {samples}")
    return _pooled(RegionAlign(bins, kind, samples, shortest_side), x, boxes, images)


def region_max(x: Value, boxes: Value, images: Value, bins: tuple[int, int]) -> Value:
    """The largest pixel of each bin, once the corners have been rounded to whole pixels."""

    def corner(t: Term) -> Term:
        return t.where(t > -_FARTHEST, -_FARTHEST).min(_FARTHEST).nearest()

    return _pooled(RegionMax(bins), x, trace(corner, boxes), images)
