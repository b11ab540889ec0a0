"""The kernel for non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.ranking import BestFirst, Order
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, INT32


class Box(NamedTuple):
    """One box, or a vector of boxes."""

    top: Var
    left: Var
    bottom: Var
    right: Var

    @staticmethod
    def load(boxes: Pointer, position: Var) -> "Box":
        return Box(*(boxes.load(position * 4 + side) for side in range(4)))

    @property
    def area(self) -> Var:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: "Box") -> Var:
        """Intersection over union. It is 0 or NaN if either box is empty."""
        k = self.top.k
        height = k.minimum(self.bottom, other.bottom) - k.maximum(self.top, other.top)
        width = k.minimum(self.right, other.right) - k.maximum(self.left, other.left)
        shared = k.maximum(height, 0) * k.maximum(width, 0)
        return shared / (self.area + other.area - shared)


def passes(score: Var, threshold: Var, is_strict: bool) -> Var:
    return score > threshold if is_strict else score >= threshold


@dataclass(frozen=True)
class SuppressionKernel(Kernel):
    """The kernel for Suppression. An item is one class of one image.

    It visits the boxes best first, and tests each against vectors of those that it has kept. The
    pointers are the output, scratch memory for the kept boxes as (items, 4, most), the three of
    `BestFirst`, and then the op's boxes and thresholds.
    """

    order: Order
    images: Dim
    classes: Dim
    most: Dim
    is_strict: bool

    def items(self, target: Target) -> Dim:
        return self.images * self.classes

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, scratch, *ranked = pointers[:5]
        boxes, limit, *lowest = pointers[5:]
        width, most = k.size(self.order.width), k.size(self.most)
        output, boxes = output + item * most, boxes + item // k.size(self.classes) * width * 4
        sides = [scratch + (item * 4 + side) * most for side in range(4)]
        for column, count in k.vectors(most):
            output.store(column, k.var(-1, INT32, k.lanes), count)

        kept, candidates = k.cell(0), BestFirst(self.order, item, ranked)
        for _, position in candidates.positions(width):
            with k.when(kept.get() >= most):
                k.leave()
            score = candidates.row.load(position)
            for threshold in map(Pointer.load, lowest):
                with k.when(~passes(score, threshold, self.is_strict)):
                    k.leave()
            box = Box.load(boxes, position)
            with k.when(~_overlaps_any(box, sides, kept.get(), limit.load())):
                output.store(kept.get(), k.convert(position, INT32))
                for side, coordinate in zip(sides, box, strict=True):
                    side.store(kept.get(), coordinate)
                kept.set(kept.get() + 1)


def _overlaps_any(box: Box, sides: Sequence[Pointer], total: Var, limit: Var) -> Var:
    """Whether it overlaps one of the first `total` boxes in `sides` by more than the limit."""
    k = total.k
    found = k.cell(False, BOOL)
    for column, count in k.vectors(total):
        with k.when(~found.get()):
            others = Box(*(side.load(column, k.lanes, count) for side in sides))
            overlaps = others.overlap(box) > limit
            if count is not None:
                overlaps &= k.first_lanes(count)
            found.set(k.any(overlaps))
    return found.get()
