"""Marks the convolutions that a device may compute by Winograd's method."""

from dataclasses import replace

import numpy as np

from flowengine.ops.dense import Conv
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.types import FLOAT32, Array
from flowengine.passes.rewrite import Rewriter, rewrite


def mark_winograd(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        op = workload.op
        if not (isinstance(op, Conv) and op.groups == 1) or op.is_direct:
            return None
        if not (op.window.kernel == (3, 3) or op.window.is_along_rows):
            return None
        weights = workload.inputs[1].storage.data
        if weights is None or weights.dtype != FLOAT32 or _is_handcrafted(weights):
            return None
        return rewriter.add(replace(op, allow_winograd=True), workload.inputs, workload)

    rewrite(graph, rule)


def _is_handcrafted(weights: Array) -> bool:
    """Whether the weights look like a fixed filter that blurs, counts or dilates, not trained.

    What follows such a filter may rely on exact zeros and signs, which Winograd's rounding loses.
    """
    if weights.min(initial=0) == 0 or weights.max(initial=0) == 0:
        return True
    with np.errstate(all="ignore"):
        return all(not (each * 256 % 1).any() for each in weights)
