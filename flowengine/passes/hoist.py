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
    if not (channels := _channels_of(workload)):
        return None
    [x] = [each for each in workload.inputs if each.data is None]
    moves, source = list[Workload](), rewriter.private_producer(x)
    while source and source.pin == workload.pin and _keeps_channels(source, channels):
        moves.append(source)
        source = rewriter.private_producer(source.inputs[0])
    if not (source and isinstance(source.op, Conv)) or all(move.is_view for move in moves):
        return None
    result, filters = source.outputs[0], source.outputs[0].dims[-1]
    if source.pin != workload.pin or not isinstance(filters, int) or filters % channels:
        return None

    def operand(x: Value) -> Value:
        """A constant is repeated, until it has an element for each filter."""
        if x.data is None:
            return result
        return rewriter.graph.constant(np.resize(x.data, filters), name=x.name)

    moved = rewriter.add(workload.op, list(map(operand, workload.inputs)), workload)
    for move in reversed(moves):
        moved = rewriter.add(move.op, [moved], move)
    return moved


def _channels_of(workload: Workload) -> int | None:
    """How long its constants are, if it maps one tensor with constants along the last axis."""
    computed = [x.type for x in workload.inputs if x.data is None]
    if not isinstance(workload.op, Elementwise) or computed != [workload.outputs[0].type]:
        return None
    constants = [x.data for x in workload.inputs if x.data is not None]
    if any(each.size not in (1, *each.shape[-1:]) for each in constants):
        return None
    return max((each.size for each in constants), default=1)


def _keeps_channels(move: Workload, channels: int) -> bool:
    """Whether it moves each element by a multiple of `channels`, so that it keeps its constants."""
    if not isinstance(move.op, Transpose):
        return isinstance(move.op, Reshape)
    order, last = move.op.order, move.inputs[0].dims[-1]
    is_kept = order[-1] == len(order) - 1 and isinstance(last, int) and last % channels == 0
    return channels == 1 or is_kept
