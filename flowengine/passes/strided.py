"""Folds the moves around Attention and Rotary into them, so that no operand is copied."""

from dataclasses import replace
from typing import NamedTuple

from flowengine.ops.attention import Attention
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Concat, Transpose
from flowengine.ops.strided import Move, Moves, StridedCopy, StridedOp, layout_of
from flowengine.passes.attention import scaling_of
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite

_LARGEST_FACTOR = 1e9  # so that the product of all of them is a normal float32


class _Source(NamedTuple):
    """A tensor that gives an operand, once it has been moved and multiplied by `factor`."""

    value: Value
    moves: Moves
    factor: float = 1.0
    passed: tuple[Workload, ...] = ()  # the workloads that did that


def absorb_moves(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if isinstance(workload.op, StridedOp):
            return _reading_sources(rewriter, workload, workload.op)
        if isinstance(workload.op, Transpose):
            return _writing_in_order(rewriter, workload, workload.op.order)
        return None

    rewrite(graph, rule)
    _copy_new_entries_once(graph)


def _copy_new_entries_once(graph: Graph) -> None:
    """What joins an attention's cache may be sliced and transposed first. One copy does it all."""
    read = (x for w in graph.workloads if isinstance(w.op, Attention) for x in w.inputs[1:3])
    joins = (x.producer for x in read if x.producer and isinstance(x.producer.op, Concat))
    entries = {x.producer for join in joins for x in join.inputs}

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if workload not in entries or not isinstance(workload.op, Transpose):
            return None
        op = StridedCopy(((workload.op,),), ())
        x, moves, _, passed = _furthest_source(workload, op, 0)
        if not passed:
            return None
        return rewriter.add(replace(op, moves=(moves,)), [x], workload, *passed)

    if entries:
        rewrite(graph, rule)


def _reading_sources(rewriter: Rewriter, workload: Workload, op: StridedOp) -> Value | None:
    sources = [_furthest_source(workload, op, position) for position in range(op.arity)]
    if not any(source.passed for source in sources):
        return None
    op = replace(op, moves=tuple(source.moves for source in sources))
    if isinstance(op, Attention):
        op = replace(op, scale=op.scale * sources[0].factor * sources[1].factor)
    inputs = [*(source.value for source in sources), *workload.inputs[op.arity :]]
    return rewriter.add(op, inputs, workload, *(each for s in sources for each in s.passed))


def _furthest_source(reader: Workload, op: StridedOp, position: int) -> _Source:
    """A number that multiplies the queries or the keys can join the attention's scale."""
    found = [_Source(reader.inputs[position], op.moves[position])]
    while (step := found[-1].value.producer) and may_absorb(reader, step):
        value, moves, factor, passed = found[-1]
        if isinstance(step.op, Move):
            found.append(_Source(step.inputs[0], (step.op, *moves), factor, (*passed, step)))
        elif isinstance(op, Attention) and position < 2 and (scaling := scaling_of(value)):
            if not 1 / _LARGEST_FACTOR < abs(factor * scaling[1]) < _LARGEST_FACTOR:
                break
            found.append(_Source(scaling[0], moves, factor * scaling[1], (*passed, step)))
        else:
            break
    for source in reversed(found):
        if (layout := layout_of(source.value.type, source.moves)) and op.can_read(layout):
            return source
    return found[0]


def _writing_in_order(
    rewriter: Rewriter, transpose: Workload, order: tuple[int, ...]
) -> Value | None:
    writer = rewriter.private_producer(transpose.inputs[0])
    if writer is None or not isinstance(op := writer.op, StridedOp):
        return None
    if order[-1] != len(order) - 1 or not may_absorb(writer, transpose):
        return None
    order = tuple(op.result_order[axis] for axis in order) if op.result_order else order
    return rewriter.add(replace(op, result_order=order), writer.inputs, writer, transpose)
