"""Merges the products that make an attention's queries, keys and values from one input.

Only products whose results are read through strides are merged, so that slicing the merged result
costs no copy. So it must run after `absorb_moves`, and that must run again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flowengine.ops.dense import MatMul
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Slice
from flowengine.ops.op import Op
from flowengine.ops.strided import StridedOp
from flowengine.ops.types import FLOAT32, Array
from flowengine.passes.matching import name_of
from flowengine.passes.precision import fits_float16
from flowengine.passes.rewrite import Rewriter, rewrite


class _Projection(NamedTuple):
    """A product with constant weights, and the sum with a constant bias if one follows it."""

    steps: tuple[Workload, ...]
    weights: Array
    bias: Array | None


def merge_projections(graph: Graph) -> None:
    groups, slices = _groups(graph), dict[Workload, Value]()

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if workload in groups:  # which is the first product of its group
            slices.update(_merged(rewriter, groups.pop(workload)))
        return slices.pop(workload, None)

    rewrite(graph, rule)


def _groups(graph: Graph) -> dict[Workload, list[_Projection]]:
    """The projections that share an input, by the first of their products."""
    readers: dict[Value, list[Workload | None]] = defaultdict(list)
    for value in graph.outputs.values():
        readers[value].append(None)
    for workload in graph.workloads:
        for value in workload.inputs:
            readers[value].append(workload)
    groups: dict[tuple[Value, Op, str | None, bool], list[_Projection]] = defaultdict(list)
    for workload in graph.workloads:
        op = workload.op
        is_plain = isinstance(op, MatMul) and op == MatMul(None, b_format=op.b_format)
        if is_plain and (projection := _projection(workload, readers)):
            # precision="fp16" would judge the merged weights as one.
            fits = projection.weights.dtype == FLOAT32 and fits_float16(projection.weights)
            groups[workload.inputs[0], op, workload.pin, fits].append(projection)
    return {group[0].steps[0]: group for group in groups.values() if len(group) > 1}


def _projection(
    product: Workload, readers: Mapping[Value, Sequence[Workload | None]]
) -> _Projection | None:
    """None unless it is read only in place. Shared weights stay, or they would be stored twice."""
    weights, [y] = product.inputs[1], product.outputs
    if weights.data is None or weights.data.ndim != 2 or len(readers[weights]) > 1:
        return None
    found = _Projection((product,), weights.data, None)
    match readers[y]:
        case [Workload() as total] if name_of(total) == "add" and total.pin == product.pin:
            bias = next((x.data for x in total.inputs if x.dims == y.dims[-1:]), None)
            if bias is not None:
                found, [y] = _Projection((product, total), weights.data, bias), total.outputs
    is_in_place = all(
        w and isinstance(w.op, StridedOp) and y not in w.inputs[w.op.arity :] for w in readers[y]
    )
    return found if is_in_place and y.dtype == FLOAT32 else None


def _merged(rewriter: Rewriter, group: Sequence[_Projection]) -> dict[Workload, Value]:
    """Adds one product for all. Returns the slice of it that replaces each one's last step."""
    products, constant = [each.steps[0] for each in group], rewriter.graph.constant
    x, first = products[0].inputs
    weights = constant(np.hstack([each.weights for each in group]), name=first.name)
    y = rewriter.add(products[0].op, [x, weights], *products)
    if sums := [step for each in group for step in each.steps[1:]]:
        parts = [np.zeros(p.weights.shape[1], FLOAT32) if p.bias is None else p.bias for p in group]
        bias = constant(np.concatenate(parts), name=sums[0].stem)
        y = rewriter.add(Elementwise(Formula.of("add", [FLOAT32] * 2)), [y, bias], *sums)
    slices, start = {}, 0
    for each in group:
        width, last = each.weights.shape[1], each.steps[-1]
        cut = Slice.of(y.dims, {y.type.rank - 1: (start, 1, width)})
        slices[last], start = rewriter.add(cut, [y], last, part="slice"), start + width
        each.steps[0].inputs = ()  # so that its weights are freed before the next are merged
    return slices
