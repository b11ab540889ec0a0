"""Non-maximum suppression, which keeps the best of each cluster of overlapping boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, evaluate
from flowengine.ops.types import FLOAT32, INT32, Array, TensorType, may_equal, require


@dataclass(frozen=True)
class Suppression(Op):
    """Greedy suppression, for each class of each image.

    It takes boxes as (images, count, 4), with the lower corner first, and scores as (images,
    classes, count). Then come two scalars: the intersection over union that two kept boxes may
    have, and optionally the score that a box must reach, or exceed if `is_strict`.

    It gives the positions of the kept boxes as (images, classes, most): the best first, and then
    -1. Among equal scores the first wins, and NaN comes last.
    """

    most: Dim
    is_strict: bool

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        boxes, scores, *thresholds = inputs
        require(all(x.dtype == FLOAT32 for x in inputs), "suppression needs float32 operands")
        require(boxes.rank == scores.rank == 3, "the boxes and the scores must have rank 3")
        images, classes, count = scores.dims
        fits = all(map(may_equal, boxes.dims, (images, count, 4)))
        require(fits, f"boxes {boxes} do not fit scores {scores}")
        require(may_hold(at_least(np.iinfo(INT32).max, count)), f"{count} boxes are too many")
        require(all(x.rank == 0 for x in thresholds), "each threshold must be a scalar")
        return [TensorType(INT32, (images, classes, self.most))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        boxes, scores, overlap, *lowest = inputs
        chosen = np.full((*scores.shape[:2], evaluate(self.most, {})), -1, INT32)
        passes = np.greater if self.is_strict else np.greater_equal
        for image, label in np.ndindex(*scores.shape[:2]):
            row = scores[image, label]
            left = np.flatnonzero(passes(row, *lowest)) if lowest else np.arange(len(row))
            left = left[np.argsort(-row[left], stable=True)]
            for slot in range(chosen.shape[2]):
                if not left.size:
                    break
                chosen[image, label, slot], left = left[0], left[1:]
                best = boxes[image, chosen[image, label, slot]]
                left = left[~(overlaps(best, boxes[image, left]) > overlap)]
        return [chosen]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 16 * inputs[1].size + 1000 * outputs[0].size


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = np.maximum(sides, 0).prod(1)
    own, theirs = ((x[..., 2:] - x[..., :2]).prod(-1) for x in (box, others))
    return np.asarray(shared / (own + theirs - shared))
