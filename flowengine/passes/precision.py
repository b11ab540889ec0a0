"""Half precision: some float32 tensors are stored as float16. All arithmetic stays in float32.

Halved are the weights and results of float products, and whatever is computed from those. So
masks, positions and other numbers that do not come from a product keep their range, as do sums,
the model's inputs and outputs, and weights that would overflow.
"""

from dataclasses import replace

import numpy as np

from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.host import HostFunction
from flowengine.ops.movement import Reshape
from flowengine.ops.reductions import Reduce
from flowengine.ops.types import FLOAT16, FLOAT32

_WIDENING = Elementwise(Formula.of("cast", [FLOAT16], FLOAT32))


def store_halves(graph: Graph) -> None:
    """Changes the graph in place. No pass may follow, since passes know nothing of storage."""
    outputs = {value.storage for value in graph.outputs.values()}
    twins: dict[Value, Value] = {}
    for workload in graph.workloads:
        is_product = isinstance(workload.op, Conv | MatMul) and workload.inputs[0].dtype == FLOAT32
        if is_product:
            x, weights, *others = workload.inputs
            workload.inputs = (
                x,
                twins.get(weights) or twins.setdefault(weights, _halved(weights)),
                *others,
            )
        if workload.op == _WIDENING and workload.outputs[0] not in outputs:
            workload.op = Reshape(workload.outputs[0].dims)  # the bytes are right as they are
        for value in workload.outputs:
            wanted = is_product or _follows_halves(workload)
            if wanted and value.dtype == FLOAT32 and value not in outputs:
                value.type = replace(value.type, is_halved=True)


def _follows_halves(workload: Workload) -> bool:
    if isinstance(workload.op, Reduce | HostFunction):
        return False
    if workload.is_view:
        return workload.inputs[0].type.stored == FLOAT16
    return any(value.type.is_halved for value in workload.inputs)


def _halved(weights: Value) -> Value:
    data = weights.storage.data
    if data is None or not weights.type.is_static:
        return weights
    with np.errstate(over="ignore"):
        halves = data.astype(FLOAT16).reshape(weights.type.shape_at({}))
    if np.isinf(halves).any():
        return weights
    return Value(weights.name, replace(weights.type, is_halved=True), halves)
