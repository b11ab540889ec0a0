"""Non-maximum suppression of one class, in which an overlap may lower a score (Soft-NMS)."""

import numpy as np

from flowengine.layers.creation import size_value
from flowengine.layers.detection import ordered_corners, suppress
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.indexing import gather
from flowengine.layers.known import known_number
from flowengine.layers.movement import view
from flowengine.layers.padding import padded
from flowengine.layers.reduction import reduce_sum
from flowengine.layers.terms import trace
from flowengine.ops.sizes import Dim
from flowengine.ops.suppression import overlaps
from flowengine.ops.types import FLOAT32, INT32, Array, TensorType, may_equal, require

_JUST_BELOW_ONE = 1 - 2.0**-24  # times a positive float32, it gives the next lower one


def suppress_one_class(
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
    settings = [overlap, lowest, sigma]
    require(all(x.dtype == FLOAT32 for x in (boxes, scores, *settings)), "needs float32 operands")
    require(all(x.type.size == 1 for x in settings), "a threshold must be one number")
    [count], graph = scores.dims, boxes.graph
    corners = ordered_corners(view(boxes, (count, 4)))
    if known_number(sigma) == 0:
        allowed = trace(lambda t: (t * _JUST_BELOW_ONE).where(t > 0, -1), overlap)
        rows = view(corners, (1, count, 4)), view(scores, (1, 1, count))
        chosen = view(suppress(*rows, most, allowed, lowest, is_strict=True), (most,))
        best = gather(padded(scores, ((0, 1),), 0), chosen)  # -1 picks the padding
    else:
        types = [TensorType(INT32, (most,)), TensorType(FLOAT32, (most,))]
        operands = [size_value(graph, most), corners, scores, *settings]
        chosen, best = on_host("soft_suppression", _select, operands, types)
    total = reduce_sum(trace(lambda at: (at >= 0).cast(INT32), chosen))
    return [trace(lambda at: at.max(0), chosen), best, total]


def _select(most: Array, boxes: Array, scores: Array, *settings: Array) -> list[Array]:
    """Gives the indices, with -1 after the last, and the scores that they had when chosen."""
    overlap, lowest, sigma = (setting.flat[0] for setting in settings)
    require(sigma >= 0, f"sigma must not be negative, got {sigma}")
    chosen, best = np.full(most, -1, INT32), np.zeros(most, FLOAT32)
    left = np.flatnonzero(scores > lowest)
    scores = scores[left]
    for slot in range(most):
        if not left.size:
            break
        chosen[slot], best[slot] = left[scores.argmax()], scores.max()
        ratios = np.nan_to_num(overlaps(boxes[chosen[slot]], boxes[left]))  # two empty boxes give 0
        if sigma:
            scores = scores * np.exp(-0.5 / sigma * ratios * ratios)
        stays = (ratios < overlap) & (scores > lowest) & (left != chosen[slot])
        left, scores = left[stays], scores[stays]
    return [chosen, best]
