"""Non-maximum suppression of one class, in which an overlap may lower a score (Soft-NMS)."""

import numpy as np

from flowengine.layers.creation import size_value
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, INT32, Array, TensorType, may_equal, require


def soft_suppression(
    boxes: Value, scores: Value, most: Dim, overlap: Value, lowest: Value, sigma: Value
) -> list[Value]:
    """Returns `most` indices, best first, their scores, and how many count. The rest are zero.

    A box is two opposite corners, and needs a score above `lowest`. Each chosen box removes those
    whose intersection over union with it reaches `overlap`. Unless `sigma` is 0, it multiplies the
    scores of the others by exp(-iou² / (2 sigma)).
    """
    fits = (boxes.rank, scores.rank) == (2, 1) and all(
        map(may_equal, boxes.dims, (*scores.dims, 4))
    )
    require(fits, f"needs (n, 4) boxes and (n,) scores, got {boxes.type} and {scores.type}")
    operands = [boxes, scores, overlap, lowest, sigma]
    require(all(x.dtype == FLOAT32 for x in operands), "the operands must be float32")
    require(all(x.type.size == 1 for x in operands[2:]), "a threshold must be one number")
    types = [TensorType(INT32, (most,)), TensorType(FLOAT32, (most,)), TensorType(INT32, ())]
    return on_host("soft_suppression", _select, [size_value(boxes.graph, most), *operands], types)


def _select(most: Array, boxes: Array, scores: Array, *settings: Array) -> list[Array]:
    overlap, lowest, sigma = (setting.flat[0] for setting in settings)
    require(sigma >= 0, f"sigma must not be negative, got {sigma}")
    require(len(boxes) == len(scores), f"{len(boxes)} boxes have {len(scores)} scores")
    lows, highs = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (highs - lows).prod(1)
    chosen, ranks = np.zeros(most, INT32), np.zeros(most, FLOAT32)
    left = np.flatnonzero(scores > lowest)
    scores, count = scores[left], 0
    while left.size and count < most:
        place = scores.argmax()
        best = chosen[count] = left[place]
        ranks[count], count = scores[place], count + 1
        sides = np.minimum(highs[best], highs[left]) - np.maximum(lows[best], lows[left])
        shared = np.maximum(sides, 0).prod(1)
        ratios = np.where(shared > 0, shared / (areas[best] + areas[left] - shared), 0)
        if sigma:
            scores = scores * np.exp(-0.5 / sigma * ratios * ratios)
        stays = (ratios < overlap) & (scores > lowest) & (left != best)
        left, scores = left[stays], scores[stays]
    return [chosen, ranks, np.array(count)]
