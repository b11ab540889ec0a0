"""Passes for the transposes that remain once `sink_transposes` has cancelled all that it can."""

from collections.abc import Sequence
from dataclasses import replace

from flowengine.ops.blend import Blend
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Gather, Reshape, Transpose, axis_last, inverse
from flowengine.ops.reductions import Pool
from flowengine.ops.sizes import Dims, product
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite

_SHORTEST_ROW = 48  # of a pool's results. Shorter ones leave too many lanes idle


def cancel_transposes(graph: Graph) -> None:
    """Resizes and pools in the model's own layout, where only they needed it channels-last."""

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if not isinstance(workload.op, Transpose):
            return None
        order, steps = inverse(workload.op.order), list[Workload]()
        step = rewriter.private_producer(workload.inputs[0])
        while step and _suits_either_layout(step, order):
            steps.insert(0, step)
            step = rewriter.private_producer(step.inputs[0])
        if not steps or not step or step.op != Transpose(order):
            return None
        if not (may_absorb(steps[0], step) and may_absorb(steps[-1], workload)):
            return None
        [x] = step.inputs
        for each in steps:
            if isinstance(each.op, Blend | Gather):
                op = replace(each.op, axis=order[each.op.axis])
                x = rewriter.add(op, [x, *each.inputs[1:]], each)
            else:  # each channel is a picture of its own
                planes = rewriter.add(Reshape((product(x.dims[:2]), *x.dims[2:], 1)), [x], each)
                y = rewriter.add(each.op, [planes], each)
                x = rewriter.add(Reshape((*x.dims[:2], *y.dims[1:-1])), [y], each)
        return x

    rewrite(graph, rule)


def _suits_either_layout(workload: Workload, order: tuple[int, ...]) -> bool:
    op, dims = workload.op, workload.outputs[0].dims
    if isinstance(op, Pool) and not op.epilogue and order == axis_last(len(order), 1):
        return isinstance(dims[-2], int) and dims[-2] >= _SHORTEST_ROW
    return isinstance(op, Blend) or (isinstance(op, Gather) and workload.inputs[1].type.rank == 1)


def merge_transposes(graph: Graph) -> None:
    """Joins two transposes with a reshape between them that only splits axes, or only joins them.

    A pixel shuffle of a channels-first tensor is then one copy, not three.
    """

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        outer = workload.op
        if not isinstance(outer, Transpose):
            return None
        view = rewriter.private_producer(workload.inputs[0])
        first = rewriter.private_producer(view.inputs[0]) if view and view.is_view else None
        if not view or not first or not isinstance(first.op, Transpose):
            return None
        if not may_absorb(workload, first):
            return None
        [x], before, after = first.inputs, view.inputs[0].dims, view.outputs[0].dims
        if parts := _parts(before, after):
            axes = [axis for own in inverse(first.op.order) for axis in parts[own]]
            x = rewriter.add(Reshape(tuple(after[axis] for axis in axes)), [x], view)
            order = tuple(map(axes.index, outer.order))
            return rewriter.add(Transpose(order), [x], workload, first)
        if parts := _parts(after, before):
            order = tuple(first.op.order[axis] for own in outer.order for axis in parts[own])
            y = rewriter.add(Transpose(order), [x], workload, first)
            return rewriter.add(Reshape(workload.outputs[0].dims), [y], view)
        return None

    rewrite(graph, rule)


def _parts(coarse: Dims, fine: Dims) -> Sequence[range]:
    """The axes of `fine` that each axis of `coarse` splits into, or nothing if one does not."""
    parts, end = [], 0
    for extent in coarse:
        start = end
        while end < len(fine) and (end == start or product(fine[start:end]) != extent):
            end += 1
        if product(fine[start:end]) != extent:
            return []
        parts.append(range(start, end))
    return parts if end == len(fine) else []
