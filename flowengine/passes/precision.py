"""The precisions other than "exact". "fast" only marks the products, and each device decides.

Under "fp16", some float32 tensors are stored as float16, and all arithmetic stays in float32.
It applies to the weights and results of float MatMuls and Convs, and to whatever is computed from
those. These stay float32: the model's inputs and outputs, weights outside float16's range, and the
tensors that most often leave that range, which are probabilities and those on either side of a
reduction.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from flowengine.ops.control import ControlOp
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.distances import SquaredDistances
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula
from flowengine.ops.graph import Body, Graph, Value, Workload
from flowengine.ops.host import HostFunction
from flowengine.ops.movement import Reshape
from flowengine.ops.op import DeferredOp
from flowengine.ops.ordering import Scatter
from flowengine.ops.reductions import MappedReduce, Reduce, Softmax
from flowengine.ops.trees import TreeEnsemble
from flowengine.ops.types import FLOAT16, FLOAT32, Array
from flowengine.ops.weight_formats import Blocks
from flowengine.passes.vocoders import before_waveforms

_WIDENING = Elementwise(Formula.of("cast", [FLOAT16], FLOAT32))
_KEEPING_FLOAT32 = (
    DeferredOp,
    HostFunction,
    MappedReduce,
    Reduce,
    Scatter,
    SquaredDistances,
    TreeEnsemble,
)


def allow_16_bits(graph: Body, is_sensitive: bool = False) -> None:
    """Lets devices multiply in 16 bits, in the float products of the graph and its bodies.

    Those whose errors a vocoder would magnify are marked as sensitive instead.
    """
    sensitive = set(graph.workloads) if is_sensitive else before_waveforms(graph)
    for workload in graph.workloads:
        op, is_exact = workload.op, workload in sensitive
        form = op.b_format if isinstance(op, MatMul) else None
        multiplies_bytes = isinstance(form, Blocks) and form.quantizes_input
        if isinstance(op, Conv | MatMul) and _is_product(workload) and not multiplies_bytes:
            workload.op = replace(op, allow_16_bits=not is_exact, is_sensitive=is_exact)
        for body in op.bodies if isinstance(op, ControlOp) else ():
            allow_16_bits(body, is_exact)


def store_halves(graph: Graph) -> None:
    """Changes the graph in place. No pass may follow, since passes know nothing of storage."""
    kept = {value.storage for value in graph.outputs.values()}
    _view_float16_as_halves(graph, kept)
    kept |= _kept_for_their_range(graph)
    # Weak, so that float32 weights are freed as soon as their last reader has the halves.
    halved: WeakKeyDictionary[Value, Value] = WeakKeyDictionary()
    computed: set[Value] = set()  # the halves that come from products
    for workload in graph.workloads:
        is_product = _is_product(workload)
        if is_product:
            x, weights, *others = workload.inputs
            if weights not in halved:
                halved[weights] = _halved(weights)
            workload.inputs = (x, halved[weights], *others)
        if workload.is_view:
            if workload.inputs[0].type.is_halved:
                _halve(workload.outputs[0])
        elif is_product or not computed.isdisjoint(value.storage for value in workload.inputs):
            for value in workload.outputs:
                if value.dtype == FLOAT32 and value not in kept:
                    computed.add(_halve(value))


def _is_product(workload: Workload) -> bool:
    return isinstance(workload.op, Conv | MatMul) and workload.inputs[0].dtype == FLOAT32


def _halve(value: Value) -> Value:
    value.type = replace(value.type, is_halved=True)
    return value


def _view_float16_as_halves(graph: Graph, outputs: set[Value]) -> None:
    """A cast from float16 has nothing to do, if its result is stored as halves."""
    for workload in graph.workloads:
        if workload.op == _WIDENING and workload.outputs[0] not in outputs:
            workload.op = Reshape(_halve(workload.outputs[0]).dims)


def _kept_for_their_range(graph: Graph) -> set[Value]:
    kept: set[Value] = set()
    for workload in graph.workloads:
        for value in (value.storage for value in workload.inputs):
            source = value.producer.op if value.producer else None
            is_squared = isinstance(workload.op, Reduce) and isinstance(source, Elementwise)
            if is_squared or (isinstance(source, Softmax) and not _is_product(workload)):
                kept.add(value)
        if isinstance(workload.op, _KEEPING_FLOAT32):
            kept.update(workload.outputs)
    return kept


def fits_float16(weights: Array) -> bool:
    limits, largest = np.finfo(FLOAT16), max(weights.max(initial=0), -weights.min(initial=0))
    return bool(float(limits.smallest_normal) <= largest <= float(limits.max))


def _halved(weights: Value) -> Value:
    data = weights.storage.data
    if data is None or not weights.type.is_static or weights.dtype != FLOAT32:
        return weights
    if not fits_float16(data):
        return weights
    halves = data.astype(FLOAT16).reshape(weights.type.shape_at({}))
    return Value(weights.name, replace(weights.type, is_halved=True), halves)
