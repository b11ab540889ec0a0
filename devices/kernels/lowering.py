"""The list of the ops that have kernels, and the calls that a workload of each becomes.

An op that is not listed is refused, so a new one falls back to `reference` until it has a kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from flowengine.devices.kernels import lowering_attention, lowering_ordering
from flowengine.devices.kernels.distances import DistanceKernel
from flowengine.devices.kernels.functions import is_transcendental
from flowengine.devices.kernels.indexing import Grid, broadcast_strides, strides_of
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.lookups import (
    BlendKernel,
    ByteTableKernel,
    CheckIndicesKernel,
    GatherColumnsKernel,
    GatherElementsKernel,
    GatherKernel,
)
from flowengine.devices.kernels.lowering_chain import chain_calls, has_chain_kernel
from flowengine.devices.kernels.lowering_dense import DenseLowering, constant_of, epilogue_writer
from flowengine.devices.kernels.movement import (
    IotaKernel,
    Map,
    PadKernel,
    ShapeKernel,
    TransposeKernel,
)
from flowengine.devices.kernels.recurrent import LstmCellKernel
from flowengine.devices.kernels.reductions import (
    CumulativeKernel,
    ReduceKernel,
    RowLogSoftmax,
    RowNorm,
    RowSoftmax,
)
from flowengine.devices.kernels.regions import RegionAlignKernel, RegionMaxKernel
from flowengine.devices.kernels.resample import ResampleKernel
from flowengine.devices.kernels.routines import Place, Status
from flowengine.devices.kernels.rows import RowKernel
from flowengine.devices.kernels.scatter import OverlapAddKernel, ScatterKernel, bands_for
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Team
from flowengine.devices.kernels.tiles import Tiler
from flowengine.devices.kernels.trees import TreeKernel
from flowengine.devices.kernels.windows import PeakPlacesKernel, PoolKernel, RowPoolKernel
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.attention import Attention, FullCache, Requirement, Rotary
from flowengine.ops.blend import Blend
from flowengine.ops.conv_chain import ConvChain
from flowengine.ops.dense import Conv, GatherColumns, MatMul, in_order
from flowengine.ops.distances import SquaredDistances
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula, Literal
from flowengine.ops.graph import MOVE_COST, Value, Workload
from flowengine.ops.inline import Assign, InlinedControl, LoadRow, Marker, StoreRow
from flowengine.ops.movement import (
    Broadcast,
    CheckIndices,
    Concat,
    Gather,
    GatherElements,
    Pad,
    Slice,
    Transpose,
    around,
)
from flowengine.ops.op import Op
from flowengine.ops.ordering import Cumulative, Ranking, Scatter
from flowengine.ops.overlap_add import OverlapAdd
from flowengine.ops.recurrent import LstmCell
from flowengine.ops.reductions import (
    LayerNorm,
    LogSoftmax,
    MappedReduce,
    PeakPlaces,
    Pool,
    Reduce,
    Softmax,
)
from flowengine.ops.regions import RegionAlign, RegionMax
from flowengine.ops.resample import Resample
from flowengine.ops.shapes import Iota, Shape
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate, product
from flowengine.ops.strided import StridedCopy
from flowengine.ops.suppression import Suppression
from flowengine.ops.trees import TreeEnsemble
from flowengine.ops.types import (
    COMPUTE_DTYPES,
    FLOAT32,
    INT32,
    INT64,
    NARROW_DTYPES,
    Array,
    DType,
    TensorType,
    is_byte,
)

STATUS = Status("status", TensorType(INT64, (2,)))


class Lowering:
    """Lowers the workloads of one model."""

    def __init__(self, target: Target, tiler: Tiler) -> None:
        self.target = target
        self.dense = DenseLowering(target, tiler)

    def calls(self, workload: Workload) -> list[Call]:
        op, outputs = workload.op, workload.outputs
        if workload.is_view or isinstance(op, Marker) or all(y.type.size == 0 for y in outputs):
            return []
        calls = _SUPPORTED[type(op)].lower(self, op, workload.inputs, *outputs)
        return [calls] if isinstance(calls, Call) else calls


# A function of the `Lowering`, the op, its inputs, and then each of its outputs.
Lower: TypeAlias = Callable[..., Call | list[Call]]
L = TypeVar("L", bound=Lower)
# Whether a kernel computes in a dtype, given the op and its inputs.
Accepts: TypeAlias = Callable[[DType, Any, Sequence[Value]], bool]


class _Support(NamedTuple):
    """How an op is lowered, and for which dtypes of its first input. None means any."""

    lower: Lower
    accepts: Accepts | None


_SUPPORTED: dict[type[Op], _Support] = {}


def lowers(kind: type[Op], accepts: Accepts | None = None) -> Callable[[L], L]:
    """Adds an op to the list."""

    def register(lower: L) -> L:
        _SUPPORTED[kind] = _Support(lower, accepts)
        return lower

    return register


def refusal(workload: Workload, target: Target) -> str | None:
    """Why the workload has no kernel, or None if it has one."""
    op, values = workload.op, workload.inputs + workload.outputs
    if workload.is_view or isinstance(op, Marker):
        return None
    if isinstance(op, InlinedControl):
        return next(filter(None, (refusal(step, target) for step in op.steps)), None)
    if type(op) not in _SUPPORTED:
        return f"no {op.name} kernel"
    if isinstance(op, ConvChain) and not has_chain_kernel(op, workload.inputs, target):
        return f"no room for the rows of a {op.name}"
    parts = op.convs if isinstance(op, ConvChain) else [op]
    formulas = [x for part in parts for x in vars(part).values() if isinstance(x, Formula)]
    missing = sorted({dtype for each in formulas for dtype in each.unusual_dtypes}, key=str)
    used = [value.type.stored for value in values] + [d for each in formulas for d in each.dtypes]
    missing += [dtype for dtype in used if dtype not in COMPUTE_DTYPES + target.narrow_dtypes]
    accepts = _SUPPORTED[type(op)].accepts
    if accepts and not accepts(values[0].dtype, op, workload.inputs):
        missing.append(values[0].dtype)
    return f"no {op.name} kernel for {missing[0]}" if missing else None


def _only(*dtypes: DType) -> Accepts:
    return lambda dtype, op, inputs: dtype in dtypes


def _multiplies(dtype: DType, op: Op, inputs: Sequence[Value]) -> bool:
    """8-bit weights are packed when the model is loaded, so they must be constant."""
    return dtype in (FLOAT32, INT32) or (is_byte(dtype) and constant_of(inputs[1]) is not None)


@lowers(Conv, _multiplies)
def _conv(lowering: Lowering, op: Conv, inputs: tuple[Value, ...], y: Value) -> list[Call]:
    return lowering.dense.conv(op, inputs, y)


@lowers(ConvChain)
def _conv_chain(lowering: Lowering, op: ConvChain, inputs: Sequence[Value], y: Value) -> list[Call]:
    return chain_calls(lowering.dense, op, inputs, y, lowering.target)


@lowers(MatMul, _multiplies)
def _matmul(lowering: Lowering, op: MatMul, inputs: tuple[Value, ...], y: Value) -> list[Call]:
    return lowering.dense.matmul(op, inputs, y)


@lowers(Shape)
def _shape(_: Lowering, op: Shape, inputs: Sequence[Value], y: Value) -> Call:
    return Call(ShapeKernel(op.dims), y)


@lowers(Iota)
def _iota(_: Lowering, op: Iota, inputs: Sequence[Value], y: Value) -> Call:
    return Call(IotaKernel(op.count), y)


@lowers(Elementwise)
def _elementwise(
    lowering: Lowering, op: Elementwise, inputs: Sequence[Value], y: Value
) -> Call | list[Call]:
    is_of_a_byte = len(inputs) == 1 and is_byte(inputs[0].dtype)
    if is_of_a_byte and lowering.target.unrolls and is_transcendental(op.formula):
        return _through_table(op.formula, inputs[0], y)
    reads = [broadcast_strides(value.dims, y.dims) for value in inputs]
    return Call(Map.over(op.formula, y.dims, strides_of(y.dims), *reads), y, *inputs)


def _through_table(formula: Formula, x: Value, y: Value) -> list[Call]:
    """Computes a slow function of one byte for all 256 codes, and then looks each element up."""
    codes = Value("codes", TensorType(x.dtype, (256,)), np.arange(256).astype(x.dtype))
    table = Value("scratch", y.type.with_dims((256,)))
    fill = Call(Map.over(formula, (256,), (1,), (1,)), table, codes)
    return [fill, Call(ByteTableKernel(y.type.size), y, x, table)]


@lowers(Assign)
def _assign(_: Lowering, op: Assign, inputs: Sequence[Value], y: Value) -> Call:
    return _copy(Place(inputs[0]), strides_of(y.dims), y)


@lowers(LoadRow)
def _load_row(_: Lowering, op: LoadRow, inputs: Sequence[Value], y: Value) -> Call:
    return Call(RowKernel(inputs[0].dims[0], y.type.size, writes_matrix=False), y, *inputs)


@lowers(StoreRow)
def _store_row(_: Lowering, op: StoreRow, inputs: Sequence[Value], y: Value) -> Call:
    x, number = inputs
    kernel = RowKernel(y.dims[0], x.type.size, writes_matrix=True)
    return Call(kernel, x, y, number, work=MOVE_COST * x.type.size)


@lowers(Broadcast)
def _broadcast(_: Lowering, op: Broadcast, inputs: Sequence[Value], y: Value) -> Call:
    return _copy(Place(inputs[0]), broadcast_strides(inputs[0].dims, y.dims), y)


@lowers(Slice)
def _slice(_: Lowering, op: Slice, inputs: Sequence[Value], y: Value) -> Call:
    [x], strides = inputs, strides_of(inputs[0].dims)
    first = sum(start * stride for start, stride in zip(op.starts, strides, strict=True))
    return _copy(Place(x, first), tuple(a * b for a, b in zip(op.steps, strides, strict=True)), y)


@lowers(StridedCopy)
def _strided_copy(_: Lowering, op: StridedCopy, inputs: Sequence[Value], y: Value) -> Call:
    [layout] = op.layouts([inputs[0].type])
    return _copy(Place(inputs[0], layout.offset), in_order(layout.strides, op.result_order), y)


@lowers(Pad)
def _pad(_: Lowering, op: Pad, inputs: Sequence[Value], y: Value) -> Call:
    [x] = inputs
    return Call(PadKernel.over(x.dims, op.padding, Literal.of(np.array(op.fill, x.dtype))), y, x)


@lowers(Gather)
def _gather(_: Lowering, op: Gather, inputs: Sequence[Value], y: Value) -> Call:
    x, indices = inputs
    outer, extent, width = around(x.dims, op.axis)
    if width == 1 and (repeats := _repeats(constant_of(indices), extent)):
        dims = (outer * extent, repeats)
        return Call(Map.over(Formula((y.dtype,)), dims, strides_of(dims), (1, 0)), y, x)
    return Call(GatherKernel(outer, extent, indices.type.size, width), y, x, indices, STATUS)


def _repeats(indices: Array | None, extent: Dim) -> int:
    """How often the indices name each entry in turn, as upsampling does, or 0 if they do not."""
    if indices is None or not isinstance(extent, int) or not 0 < extent <= indices.size:
        return 0
    count = indices.size // extent
    return count if np.array_equal(indices.ravel(), np.arange(extent).repeat(count)) else 0


@lowers(GatherColumns)
def _gather_columns(
    lowering: Lowering, op: GatherColumns, inputs: Sequence[Value], y: Value
) -> Call:
    matrix, indices = inputs
    panels = lowering.dense.panels_of(matrix)
    width = evaluate(panels.dims[-1], {})
    kernel = GatherColumnsKernel(op.form, matrix.dims[1], width, indices.type.size)
    return Call(kernel, y, panels, indices, STATUS)


@lowers(GatherElements)
def _gather_elements(_: Lowering, op: GatherElements, inputs: Sequence[Value], y: Value) -> Call:
    outer, picks, width = y.dims
    return Call(GatherElementsKernel(outer, inputs[0].dims[1], picks, width), y, *inputs, STATUS)


@lowers(CheckIndices)
@lowers(Requirement)
@lowers(FullCache)
def _check_indices(_: Lowering, op: CheckIndices, inputs: Sequence[Value], y: Value) -> Call:
    return Call(CheckIndicesKernel(y.type.size, op.count, op.wraps), y, *inputs, STATUS)


@lowers(Scatter)
def _scatter(_: Lowering, op: Scatter, inputs: Sequence[Value], y: Value) -> list[Call]:
    (x, rows, updates), (extent, width) = inputs, y.dims
    kernel = ScatterKernel(op.kind, extent, width, rows.type.size, bands_for(width))
    return [_copy(Place(x), broadcast_strides(x.dims, y.dims), y), Call(kernel, y, rows, updates)]


@lowers(OverlapAdd, _only(FLOAT32, INT32, INT64))
def _overlap_add(_: Lowering, op: OverlapAdd, inputs: Sequence[Value], y: Value) -> Call:
    return Call(OverlapAddKernel(op, y.dims[0], op.counts), y, *inputs)


@lowers(RegionAlign, _only(FLOAT32))
def _region_align(_: Lowering, op: RegionAlign, inputs: Sequence[Value], y: Value) -> Call:
    return Call(RegionAlignKernel(op, inputs[0].dims, y.dims[0]), y, *inputs)


@lowers(RegionMax, _only(FLOAT32))
def _region_max(_: Lowering, op: RegionMax, inputs: Sequence[Value], y: Value) -> Call:
    return Call(RegionMaxKernel(op, inputs[0].dims, y.dims[0]), y, *inputs)


@lowers(Ranking, _only(FLOAT32, INT32, INT64))
def _ranking(lowering: Lowering, op: Ranking, inputs: Sequence[Value], y: Value) -> list[Call]:
    return lowering_ordering.ranking(lowering.target, op, inputs[0], y)


@lowers(Suppression)
def _suppression(
    lowering: Lowering, op: Suppression, inputs: Sequence[Value], y: Value
) -> list[Call]:
    return lowering_ordering.suppression(lowering.target, op, inputs, y)


@lowers(Blend, _only(FLOAT32))
def _blend(_: Lowering, op: Blend, inputs: Sequence[Value], y: Value) -> Call:
    outer, extent, width = around(inputs[0].dims, op.axis)
    taps, picks = inputs[1].dims
    return Call(BlendKernel(outer, extent, picks, width, taps), y, *inputs)


@lowers(Resample)
def _resample(_: Lowering, op: Resample, inputs: Sequence[Value], y: Value) -> Call:
    return Call(ResampleKernel(inputs[0].dims, y.dims, op.fill), y, *inputs)


@lowers(Pool, _only(FLOAT32, INT32, *(dtype for dtype in NARROW_DTYPES if dtype.kind != "f")))
def _pool(lowering: Lowering, op: Pool, inputs: Sequence[Value], y: Value) -> Call:
    x, *operands = inputs
    vectors = product(y.dims[:-1]) * ceil_div(y.dims[-1], lowering.target.lanes)
    team = Team.across(lowering.target, vectors, product(op.window.kernel))
    if x.dims[2:] != (1,) or not op.window.is_compact or team.size > 1:
        writer = epilogue_writer(op.epilogue, y, operands)
        return Call(PoolKernel(op, x.dims, y.dims, writer, team), x, y, *operands)
    reads = (broadcast_strides(value.dims, y.dims)[:-1] for value in operands)
    writer = Writer.over(
        op.epilogue or Formula((y.dtype,)), y.dims[:-1], strides_of(y.dims[:-1]), *reads
    )
    return Call(RowPoolKernel(op, x.dims[0], x.dims[1], writer), x, y, *operands)


@lowers(PeakPlaces)
def _peak_places(_: Lowering, op: PeakPlaces, inputs: Sequence[Value], y: Value) -> Call:
    return Call(PeakPlacesKernel(op, inputs[0].dims, y.dims), y, *inputs)


@lowers(Cumulative, _only(*COMPUTE_DTYPES))
def _cumulative(lowering: Lowering, op: Cumulative, inputs: Sequence[Value], y: Value) -> Call:
    target, (outer, extent, width) = lowering.target, y.dims
    team = Team.across(target, outer * ceil_div(width, target.lanes), extent)
    return Call(CumulativeKernel(team, op.kind, outer, extent, width), y, *inputs)


@lowers(TreeEnsemble, _only(FLOAT32))
def _tree_ensemble(_: Lowering, op: TreeEnsemble, inputs: Sequence[Value], y: Value) -> Call:
    x, roots, weights = inputs[0], inputs[2], inputs[3]
    return Call(TreeKernel(op, x.dims[0], x.dims[1], roots.dims[0], weights.dims[1]), y, *inputs)


@lowers(SquaredDistances, _only(FLOAT32))
def _distances(_: Lowering, op: SquaredDistances, inputs: Sequence[Value], y: Value) -> Call:
    return Call(DistanceKernel(y.dims[0], inputs[0].dims[1], y.dims[1]), y, *inputs)


@lowers(Softmax, _only(FLOAT32))
@lowers(LogSoftmax, _only(FLOAT32))
def _softmax(lowering: Lowering, op: Op, inputs: Sequence[Value], y: Value) -> Call:
    team = Team.along(lowering.target, product(y.dims[:-1]), y.dims[-1])
    kernel = RowLogSoftmax if isinstance(op, LogSoftmax) else RowSoftmax
    return Call(kernel(team, product(y.dims[:-1]), y.dims[-1]), y, *inputs)


@lowers(LayerNorm, _only(FLOAT32))
def _layer_norm(lowering: Lowering, op: LayerNorm, inputs: Sequence[Value], y: Value) -> Call:
    x, *operands = inputs
    team = Team.along(lowering.target, product(x.dims[:-1]), x.dims[-1])
    writer = epilogue_writer(op.epilogue, y, operands)
    return Call(RowNorm(team, op.epsilon, op.centres, writer), x, y, *operands)


@lowers(Attention, lambda _, op, inputs: op.suits_kernel([x.type for x in inputs]))
def _attention(lowering: Lowering, op: Attention, inputs: Sequence[Value], y: Value) -> list[Call]:
    return lowering_attention.attention(op, inputs, y, lowering.target)


@lowers(Rotary, _only(FLOAT32))
def _rotary(_: Lowering, op: Rotary, inputs: Sequence[Value], y: Value) -> Call:
    return lowering_attention.rotary(op, inputs, y)


@lowers(LstmCell, _only(FLOAT32))
def _lstm_cell(_: Lowering, op: LstmCell, inputs: Sequence[Value], y: Value, state: Value) -> Call:
    sums, old = inputs
    return Call(LstmCellKernel(op, *y.dims), y, state, old, sums)


def _copy(source: Place, strides: Dims, y: Value) -> Call:
    return Call(Map.over(Formula((y.dtype,)), y.dims, strides_of(y.dims), strides), y, source)


@lowers(Transpose)
def _transpose(lowering: Lowering, op: Transpose, inputs: Sequence[Value], y: Value) -> Call:
    [x], target = inputs, lowering.target
    strides = in_order(strides_of(x.dims), op.order)
    grid = Grid.merged(y.dims, strides_of(y.dims), strides)
    (written, read), extents = grid.strides, grid.extents
    if not (target.unrolls and (x.dtype == FLOAT32 or is_byte(x.dtype)) and 1 in read[:-1]):
        return _copy(Place(x), strides, y)
    axis = read.index(1)
    if any(isinstance(n, int) and n < target.lanes // 2 for n in (extents[axis], extents[-1])):
        return _copy(Place(x), strides, y)
    others = Grid.merged(*(each[:axis] + each[axis + 1 : -1] for each in (extents, written, read)))
    return Call(TransposeKernel(others, extents[axis], extents[-1], written[axis], read[-1]), y, x)


@lowers(Concat)
def _concat(_: Lowering, op: Concat, inputs: Sequence[Value], y: Value) -> list[Call]:
    calls, strides, axis = [], strides_of(y.dims), op.axis
    position: Dim = 0
    for x in inputs:
        kernel = Map.over(Formula((y.dtype,)), x.dims, strides, strides_of(x.dims))
        calls.append(Call(kernel, Place(y, position * strides[axis]), x))
        position += x.dims[axis]
    return calls


def _reduces(dtype: DType, op: Reduce, inputs: Sequence[Value]) -> bool:
    return dtype == FLOAT32 if op.kind == "mean" else dtype in COMPUTE_DTYPES


@lowers(Reduce, _reduces)
def _reduce(lowering: Lowering, op: Reduce, inputs: Sequence[Value], y: Value) -> Call:
    return _mapped_reduce(lowering, MappedReduce(Formula((y.dtype,)), op), inputs, y)


@lowers(MappedReduce, lambda _, op, inputs: _reduces(op.formula.dtype, op.reduce, inputs))
def _mapped_reduce(
    lowering: Lowering, whole: MappedReduce, inputs: Sequence[Value], y: Value
) -> Call:
    [x], dims, op = inputs, inputs[0].dims, whole.reduce
    # The contiguous row is the longest run of trailing axes that are all kept, or all reduced.
    axes = [axis for axis, dim in enumerate(dims) if dim != 1]
    keeps_width = not axes or axes[-1] not in op.axes
    width: Dim = 1
    while axes and (axes[-1] not in op.axes) == keeps_width:
        width *= dims[axes.pop()]

    def grid(chosen: list[int]) -> Grid:
        strides = strides_of(dims)
        return Grid.merged(tuple(dims[a] for a in chosen), tuple(strides[a] for a in chosen))

    kept, reduced = (grid([a for a in axes if (a in op.axes) == side]) for side in (False, True))
    target = lowering.target
    if keeps_width:
        team = Team.across(target, kept.size * ceil_div(width, target.lanes), reduced.size)
    else:
        team = Team.along(target, kept.size, width, reduced.size)
    kernel = ReduceKernel(team, op.kind, whole.formula, kept, reduced, width, keeps_width)
    return Call(kernel, y, x)
