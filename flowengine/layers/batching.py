"""Runs a graph that was made for a batch of 1 on any number of rows, each as if it were alone.

A value that differs from row to row keeps its rank, and has the rows folded into its first axis:
(1, 7, 7, 64) becomes (rows, 7, 7, 64), and (49, 64) becomes (49 * rows, 64). Most ops treat the
entries of that axis apart, and so stay as they are. The others work on (rows, *dims), which is
the same bytes. If some op can do neither, the whole graph becomes the body of a loop over the rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from flowengine.layers.control import Round, scan
from flowengine.layers.copying import Copies, Renaming, add_like, copy_workloads
from flowengine.layers.graph import Graph, Value
from flowengine.layers.movement import view
from flowengine.ops import graph as core
from flowengine.ops.blend import Blend
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.host import HostFunction
from flowengine.ops.movement import (
    Broadcast,
    CheckIndices,
    Concat,
    Gather,
    GatherElements,
    Pad,
    Reshape,
    Slice,
    Transpose,
)
from flowengine.ops.op import Op
from flowengine.ops.ordering import Cumulative, Ranking
from flowengine.ops.recurrent import LstmCell
from flowengine.ops.reductions import LayerNorm, LogSoftmax, Pool, Reduce, Softmax
from flowengine.ops.sizes import Dim, Dims, names_in


class _NeedsLoop(Exception):
    """An op cannot take all the rows at once."""


def copy_for_rows(
    source: Graph, graph: Graph, shared: Copies, batches: Copies, renaming: Renaming
) -> tuple[dict[str, Value], Copies]:
    """Gives the outputs, and the copies of such other values as there are outside a loop.

    The inputs are `shared` by all rows, or are `batches` with one number of rows. An output's first
    axis is the rows: in place of an extent of 1, or else in front of the others.
    """
    rows = next(iter(batches.values())).dims[0]
    batch = _Batch(graph, renaming, rows, set(batches))
    try:
        with graph.attempt():
            copies = copy_workloads(source, graph, shared | batches, renaming, batch.add)
            stacks = [batch.stacked(y, copies[y]) for y in source.outputs.values()]
    except _NeedsLoop:
        copies, stacks = {}, _in_loop(source, graph, shared, batches, renaming)
    outputs = (view(y, (rows, *y.dims[2:])) if y.dims[1:2] == (1,) else y for y in stacks)
    return dict(zip(source.outputs, outputs, strict=True)), copies


def _in_loop(
    source: Graph, graph: Graph, shared: Copies, batches: Copies, renaming: Renaming
) -> list[Value]:
    """Each output, as (rows, *dims)."""
    for name, y in source.outputs.items():
        if not names_in(y.dims) <= renaming.sizes.keys():
            raise UnsupportedError(
                f"it cannot be batched: data decides the shape of its output {name!r}, {y.type}, "
                "so the rows' results might not fit one tensor"
            )

    def step(number: Value, states: Sequence[Value], entries: Sequence[Value]) -> Round:
        inputs = shared | dict(zip(batches, entries, strict=True))
        copies = copy_workloads(source, graph.innermost, inputs, renaming)
        return Round([], [copies[y] for y in source.outputs.values()])

    scanned = [view(x, (x.dims[0], 1, *x.dims[1:])) for x in batches.values()]
    return scan(step, [], scanned, may_unroll=False)


class _Batch:
    """Copies workloads so that each takes all the rows at once."""

    def __init__(
        self, graph: Graph, renaming: Renaming, rows: Dim, varying: set[core.Value]
    ) -> None:
        self._graph, self._renaming, self._rows = graph, renaming, rows
        self._varying = varying  # the called graph's values that differ from row to row

    def add(self, workload: core.Workload, op: Op, inputs: Sequence[Value]) -> list[Value]:
        def emit(op: Op, *operands: Value) -> list[Value]:
            return add_like(self._graph, workload, self._renaming, op, operands)

        varies = [x in self._varying for x in workload.inputs]
        if isinstance(op, HostFunction) and not op.is_pure:  # each row needs a call of its own
            raise _NeedsLoop
        if not any(varies):
            return emit(op, *inputs)
        self._varying.update(workload.outputs)
        if any(y.quant and y.quant.axis is not None for y in workload.outputs):
            raise _NeedsLoop
        shapes, result = list(map(self._dims, workload.inputs)), self._dims(workload.outputs[0])
        folded = (self._rows * result[0], *result[1:]) if result else (self._rows,)
        if isinstance(op, Reshape):
            return emit(Reshape(folded), *inputs)
        if isinstance(op, Slice) and result[:1] == shapes[0][:1] and op.steps[:1] == (1,):
            return emit(replace(op, counts=folded), *inputs)
        if _keeps_rows_apart(op, shapes, varies, result):
            return emit(op, *inputs)

        operands = list(inputs)
        for place, (old, x) in enumerate(zip(workload.inputs, inputs, strict=True)):
            if isinstance(op, Elementwise | MatMul | Broadcast) and varies[place]:
                ones = (1,) * (len(result) - len(shapes[place]))
                operands[place] = self._moved(Reshape((self._rows, *ones, *shapes[place])), x)
            elif varies[place] or isinstance(op, Concat):
                operands[place] = self.stacked(old, x)
        [y] = emit(_after_rows_axis(op, self._rows, varies, result), *operands)
        return emit(Reshape(folded), y)

    def stacked(self, old: core.Value, x: Value) -> Value:
        """The copy of a value, as (rows, *dims)."""
        dims = (self._rows, *self._dims(old))
        return self._moved(Reshape(dims) if old in self._varying else Broadcast(dims), x)

    def _moved(self, op: Op, x: Value) -> Value:
        if x.quant and x.quant.axis is not None:
            raise _NeedsLoop
        return self._graph.emit(op, x, quant=x.quant, part="rows")

    def _dims(self, value: core.Value) -> Dims:
        return self._renaming.resized(value.dims)


def _keeps_rows_apart(op: Op, shapes: Sequence[Dims], varies: Sequence[bool], result: Dims) -> bool:
    """Whether each entry of the result's first axis comes from that entry of the varying inputs."""

    def is_aligned(dims: Dims, is_varying: bool) -> bool:
        """For an operand that is broadcast against the others."""
        if is_varying:
            return len(dims) == len(result) and dims[:1] == result[:1]
        return len(dims) < len(result) or dims[:1] in ((1,), ())

    only_first = not any(varies[1:])
    match op:
        case Elementwise():
            return all(map(is_aligned, shapes, varies))
        case MatMul() if _is_plain(op) and len(result) == 2:
            return only_first
        case MatMul() if _is_plain(op):
            return all(map(is_aligned, shapes, varies))
        case Conv(order=(), epilogue=None) | Pool(epilogue=None) | Cumulative() | CheckIndices():
            return only_first
        case Softmax() | LogSoftmax() | LayerNorm(epilogue=None) | Ranking():
            return len(result) > 1
        case GatherElements() | LstmCell():
            return all(varies)
        case Transpose():
            return op.order[:1] == (0,)
        case Reduce():
            return 0 not in op.axes
        case Concat():
            return op.axis > 0 and all(varies)
        case Pad():
            return op.padding[:1] == ((0, 0),)
        case Gather() if op.axis == 0:
            return not varies[0] and len(shapes[1]) > 0
        case Gather() | Blend():
            return op.axis > 0 and only_first
    return False


def _after_rows_axis(op: Op, rows: Dim, varies: Sequence[bool], result: Dims) -> Op:
    """The op for operands that have the rows as one more axis, in front."""
    match op:
        case Elementwise() | Softmax() | LogSoftmax() | LayerNorm(epilogue=None) | Ranking():
            return op
        case MatMul() if _is_plain(op):
            return op
        case Broadcast():
            return Broadcast((rows, *result))
        case Transpose():
            return Transpose((0, *(axis + 1 for axis in op.order)))
        case Reduce():
            return replace(op, axes=tuple(axis + 1 for axis in op.axes))
        case Slice():
            return Slice((0, *op.starts), (1, *op.steps), (rows, *op.counts))
        case Pad():
            return replace(op, padding=((0, 0), *op.padding))
        case Concat():
            return Concat(op.axis + 1)
        case Gather() if not varies[0] and op.axis == 0:
            return op
        case Gather() if not varies[1]:
            return Gather(op.axis + 1)
    raise _NeedsLoop


def _is_plain(op: MatMul) -> bool:
    return op.epilogue is None and not any((*op.orders, op.result_order))
