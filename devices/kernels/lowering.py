"""Which workloads have kernels, and the calls that each one becomes."""

import numpy as np

from flowengine.devices.kernels.indexing import Grid, broadcast_strides, strides_of
from flowengine.devices.kernels.kernel import Call, Place
from flowengine.devices.kernels.language import Target
from flowengine.devices.kernels.lowering_dense import DenseLowering, constant_of, epilogue_writer
from flowengine.devices.kernels.movement import (
    BlendKernel,
    GatherKernel,
    IotaKernel,
    Map,
    PadKernel,
    ShapeKernel,
    TransposeKernel,
)
from flowengine.devices.kernels.reductions import (
    CumulativeKernel,
    ReduceKernel,
    RowNorm,
    RowSoftmax,
    team_for,
)
from flowengine.devices.kernels.rows import RowKernel
from flowengine.devices.kernels.tiles import Tiler
from flowengine.devices.kernels.windows import PoolKernel
from flowengine.ops.blend import Blend
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.elementwise import Elementwise, EpilogueOp
from flowengine.ops.formula import Formula, Literal
from flowengine.ops.graph import MOVE_COST, Value, Workload
from flowengine.ops.host import HostFunction
from flowengine.ops.inline import Assign, InlinedControl, LoadRow, Marker, StoreRow
from flowengine.ops.movement import Broadcast, Concat, Gather, Pad, Slice, Transpose
from flowengine.ops.op import Op
from flowengine.ops.ordering import Cumulative, Ranking, Scatter
from flowengine.ops.reductions import LayerNorm, Pool, Reduce, Softmax
from flowengine.ops.shapes import Iota, Shape
from flowengine.ops.sizes import Dim, Dims, product
from flowengine.ops.types import (
    COMPUTE_DTYPES,
    FLOAT32,
    INT32,
    INT64,
    NARROW_DTYPES,
    DType,
    TensorType,
    is_byte,
)

# Stands for the request's status words in a call. The program gives each such call its own two.
STATUS = Value("status", TensorType(INT64, (2,)))


def refusal(workload: Workload, target: Target) -> str | None:
    """Why the workload has no kernel, or None if it has one."""
    op = workload.op
    if workload.is_view or isinstance(op, Marker):
        return None
    if isinstance(op, InlinedControl):
        return next(filter(None, (refusal(step, target) for step in op.steps)), None)
    if isinstance(op, HostFunction | Ranking | Scatter):
        return f"no {op.name} kernel"
    dtypes = [value.dtype for value in workload.inputs + workload.outputs]
    formula = _formula_of(op)
    missing = sorted(formula.unusual_dtypes, key=str) if formula else []
    held = COMPUTE_DTYPES + target.narrow_dtypes
    stored = [value.type.stored for value in workload.inputs + workload.outputs]
    missing += [d for d in (*stored, *(formula.dtypes if formula else ())) if d not in held]
    if isinstance(op, Blend | Cumulative | EpilogueOp | Reduce | Softmax) and not _computes_in(
        workload, dtypes[0]
    ):
        missing.append(dtypes[0])
    return f"no {op.name} kernel for {missing[0]}" if missing else None


def _formula_of(op: Op) -> Formula | None:
    if isinstance(op, Elementwise):
        return op.formula
    return op.epilogue if isinstance(op, EpilogueOp) else None


def _computes_in(workload: Workload, dtype: DType) -> bool:
    match workload.op:
        case Conv() | MatMul():  # 8-bit weights are packed when the model is loaded
            return dtype in (FLOAT32, INT32) or (
                is_byte(dtype) and constant_of(workload.inputs[1]) is not None
            )
        case Pool():
            return dtype in (FLOAT32, INT32) or (dtype.kind != "f" and dtype in NARROW_DTYPES)
        case Reduce(kind) if kind != "mean":
            return dtype in COMPUTE_DTYPES
        case Cumulative():
            return dtype in COMPUTE_DTYPES
    return dtype == FLOAT32


class Lowering:
    """Lowers the workloads of one model."""

    def __init__(self, target: Target, tiler: Tiler) -> None:
        self._target = target
        self._dense = DenseLowering(target, tiler)

    @property
    def rearranged(self) -> list[Value]:
        """The constants that lowering has made."""
        return list(self._dense.weights.values())

    def calls(self, workload: Workload) -> list[Call]:
        if workload.is_view or isinstance(workload.op, Marker):
            return []
        inputs, [y] = workload.inputs, workload.outputs
        if y.type.size == 0:
            return []
        match workload.op:
            case Conv() as op:
                return self._dense.conv(op, inputs, y)
            case MatMul() as op:
                return self._dense.matmul(op, inputs, y)
            case Concat(axis):
                return _concat(axis, inputs, y)
            case _:
                return [_single_call(workload, self._target)]


def _single_call(workload: Workload, target: Target) -> Call:
    inputs, [y] = workload.inputs, workload.outputs
    if isinstance(workload.op, Shape):
        return Call(ShapeKernel(workload.op.dims), y)
    if isinstance(workload.op, Iota):
        return Call(IotaKernel(workload.op.count), y)
    x, strides = inputs[0], strides_of(inputs[0].dims)
    match workload.op:
        case Elementwise(formula):
            reads = [broadcast_strides(value.dims, y.dims) for value in inputs]
            return Call(Map.over(formula, y.dims, strides_of(y.dims), *reads), y, *inputs)
        case Assign():
            return _copy(Place(x), strides_of(y.dims), y)
        case LoadRow():
            return Call(RowKernel(x.dims[0], y.type.size, writes_matrix=False), y, *inputs)
        case StoreRow():
            kernel = RowKernel(y.dims[0], x.type.size, writes_matrix=True)
            return Call(kernel, x, y, inputs[1], work=MOVE_COST * x.type.size)
        case Broadcast():
            return _copy(Place(x), broadcast_strides(x.dims, y.dims), y)
        case Transpose(order):
            return _transpose(x, tuple(strides[axis] for axis in order), y, target)
        case Blend(axis):
            outer, width = product(x.dims[:axis]), product(x.dims[axis + 1 :])
            taps, picks = inputs[1].dims
            return Call(BlendKernel(outer, x.dims[axis], picks, width, taps), y, *inputs)
        case Slice(starts, steps):
            first = sum(start * stride for start, stride in zip(starts, strides, strict=True))
            return _copy(
                Place(x, first), tuple(a * b for a, b in zip(steps, strides, strict=True)), y
            )
        case Pad(padding, fill):
            return Call(PadKernel.over(x.dims, padding, Literal.of(np.array(fill, x.dtype))), y, x)
        case Gather(axis):
            outer, width = product(x.dims[:axis]), product(x.dims[axis + 1 :])
            return Call(
                GatherKernel(outer, x.dims[axis], inputs[1].type.size, width), y, *inputs, STATUS
            )
        case Pool() as op:
            writer = epilogue_writer(op.epilogue, y, inputs[1:])
            return Call(PoolKernel(op, x.dims, y.dims, writer), x, y, *inputs[1:])
        case Reduce() as op:
            return Call(_reducing(op, x.dims, target), y, x)
        case Cumulative(kind):
            return Call(CumulativeKernel(kind, *x.dims), y, x)
        case Softmax():
            team = team_for(target, x.dims[-1])
            return Call(RowSoftmax(team, product(x.dims[:-1]), x.dims[-1]), y, x)
        case LayerNorm(epilogue, epsilon):
            writer = epilogue_writer(epilogue, y, inputs[1:])
            return Call(RowNorm(team_for(target, x.dims[-1]), epsilon, writer), x, y, *inputs[1:])
    raise AssertionError(f"no lowering for {workload}")


def _copy(source: Place, strides: Dims, y: Value) -> Call:
    return Call(Map.over(Formula((y.dtype,)), y.dims, strides_of(y.dims), strides), y, source)


def _transpose(x: Value, strides: Dims, y: Value, target: Target) -> Call:
    grid = Grid.merged(y.dims, strides_of(y.dims), strides)
    (written, read), extents = grid.strides, grid.extents
    if not (target.unrolls and x.dtype == FLOAT32 and 1 in read[:-1]):
        return _copy(Place(x), strides, y)
    axis = read.index(1)
    if any(isinstance(n, int) and n < target.lanes // 2 for n in (extents[axis], extents[-1])):
        return _copy(Place(x), strides, y)
    others = Grid.merged(*(each[:axis] + each[axis + 1 : -1] for each in (extents, written, read)))
    return Call(TransposeKernel(others, extents[axis], extents[-1], written[axis], read[-1]), y, x)


def _concat(axis: int, inputs: tuple[Value, ...], y: Value) -> list[Call]:
    calls, strides = [], strides_of(y.dims)
    position: Dim = 0
    for x in inputs:
        kernel = Map.over(Formula((y.dtype,)), x.dims, strides, strides_of(x.dims))
        calls.append(Call(kernel, Place(y, position * strides[axis]), x))
        position += x.dims[axis]
    return calls


def _reducing(op: Reduce, dims: Dims, target: Target) -> ReduceKernel:
    # The contiguous row is the longest run of trailing axes that are all kept, or all reduced.
    axes = [axis for axis, dim in enumerate(dims) if dim != 1]
    keeps_width = not axes or axes[-1] not in op.axes
    width: Dim = 1
    while axes and (axes[-1] not in op.axes) == keeps_width:
        width *= dims[axes.pop()]

    def grid(chosen: list[int]) -> Grid:
        strides = strides_of(dims)
        return Grid.merged(tuple(dims[a] for a in chosen), tuple(strides[a] for a in chosen))

    kept, reduced = [a for a in axes if a not in op.axes], [a for a in axes if a in op.axes]
    team = 1 if keeps_width else team_for(target, width)
    return ReduceKernel(team, op.kind, grid(kept), grid(reduced), width, keeps_width)
