"""Moves elementwise work back to a convolution, past the reshapes and transposes that follow it.

It can then be that convolution's epilogue. A transposed convolution is the usual case: it is an
ordinary one whose pixels are then interleaved.
"""

import numpy as np

from flowengine.ops.dense import Conv
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Reshape, Transpose
from flowengine.passes.rewrite import Rewriter, rewrite


def hoist_elementwise(graph: Graph) -> None:
    rewrite(graph, _hoisted)


def _hoisted(rewriter: Rewriter, workload: Workload) -> Value | None:
    if not isinstance(workload.op, Elementwise):
        return None
    computed, [y] = [x for x in workload.inputs if x.data is None], workload.outputs
    if len(computed) != 1 or computed[0].type != y.type:
        return None
    constants = [x.data for x in workload.inputs if x.data is not None]
    period = max((each.size for each in constants), default=1)
    if any(each.size not in (1, *each.shape[-1:]) for each in constants):
        return None

    moves, source = list[Workload](), rewriter.private_producer(computed[0])
    while source and source.pin == workload.pin and _keeps_channels(source, period):
        moves.append(source)
        source = rewriter.private_producer(source.inputs[0])
    if not (source and isinstance(source.op, Conv)) or all(move.is_view for move in moves):
        return None
    result, filters = source.outputs[0], source.outputs[0].dims[-1]
    if source.pin != workload.pin or not isinstance(filters, int) or filters % max(period, 1):
        return None

    def operand(x: Value) -> Value:
        if x.data is None:
            return result
        return rewriter.graph.constant(np.resize(x.data, filters), name=x.name)

    moved = rewriter.add(workload.op, list(map(operand, workload.inputs)), workload)
    for move in reversed(moves):
        moved = rewriter.add(move.op, [moved], move)
    return moved


def _keeps_channels(move: Workload, period: int) -> bool:
    """Whether it moves each element by a multiple of the period."""
    if not isinstance(move.op, Transpose):
        return isinstance(move.op, Reshape)
    order, last = move.op.order, move.inputs[0].dims[-1]
    is_kept = order[-1] == len(order) - 1 and isinstance(last, int) and last % max(period, 1) == 0
    return period == 1 or is_kept
