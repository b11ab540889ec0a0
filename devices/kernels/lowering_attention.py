"""Lowers Attention to the kernels for its number of queries, and Rotary to one strided map."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowengine.devices.kernels.attention import AttentionKernel
from flowengine.devices.kernels.attention_spec import BLOCK, AttentionSpec, Heads
from flowengine.devices.kernels.attention_step import STATISTICS, MergeKernel, StepKernel
from flowengine.devices.kernels.attention_team import TeamAttention
from flowengine.devices.kernels.indexing import broadcast_strides, strides_of
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.movement import Map
from flowengine.devices.kernels.routines import Place
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Team
from flowengine.ops.attention import Attention, Rotary, heads_in_group
from flowengine.ops.dense import in_order
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.graph import MOVE_COST, Value
from flowengine.ops.movement import inverse
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate, maximum, minimum
from flowengine.ops.strided import StridedOp
from flowengine.ops.types import FLOAT32, TensorType

_NARROW = 1, 8  # a tile's vectors and height: enough sums that none waits for the one before
_TEAM = 64  # of a GPU's items for a vector of queries, unless those would be too few
_FEW_TEAMS = 64


def attention(op: Attention, inputs: Sequence[Value], y: Value, target: Target) -> list[Call]:
    """If the number of queries is open, each run gives items only to the calls that suit it."""
    spec, layouts = _spec(op, inputs, y), op.layouts([x.type for x in inputs])
    places = [Place(x, layout.offset) for x, layout in zip(inputs, layouts, strict=False)]
    places += map(Place, inputs[3:])
    # It is 1 for one query with a cache, or else 0.
    is_step = minimum(spec.queries, 1) * maximum(2 - spec.queries, 0) * (spec.queries != spec.keys)
    if target.is_gpu:
        forms = (spec.queries - is_step, _TEAM), (is_step, target.team)
        return [_teams(spec, queries, most, y, places, target) for queries, most in forms]
    tiles = _tiles(spec, spec.queries - is_step, y, places, target)
    return [*tiles, *_step(spec, is_step, y, places)]


def _spec(op: Attention, inputs: Sequence[Value], y: Value) -> AttentionSpec:
    types = [x.type for x in inputs]
    (q, k, v), layouts = op.moved_types(types)[:3], op.layouts(types)
    sharing = evaluate(heads_in_group(q, k), {}) or 1
    repeats = [x.repeats[-3] * n for x, n in zip(layouts, (1, sharing, sharing), strict=True)]
    batch, heads, queries, depth = _with_batch(q.dims, 1)
    strides = [_result_strides(op, y), *(layout.strides for layout in layouts)]
    in_group, keys = math.gcd(*repeats[1:]), k.dims[-2]
    return AttentionSpec(
        batch=batch,
        groups=heads // in_group,
        heads=in_group,
        queries=queries,
        keys=keys,
        depth=evaluate(depth, {}),
        width=evaluate(v.dims[-1], {}),
        tensors=tuple(map(Heads, (_with_batch(each, 0)[:3] for each in strides), [1, *repeats])),
        scale=op.scale / (op.softcap or 1),
        softcap=op.softcap,
        zeroes=op.zeroes,
        bias=op.bias,
        bias_strides=tuple(
            broadcast_strides(x.dims, (batch, heads, queries, keys))
            for x in op.bias_operands(inputs)
        ),
        has_sinks=op.has_sinks,
        hiding=op.hiding,
    )


def _tiles(
    spec: AttentionSpec, queries: Dim, y: Value, places: Sequence[Place], target: Target
) -> list[Call]:
    """Wide tiles take as many rows as fill them, and narrow ones the rest."""

    def call(vectors: int, height: int, first: Dim, tiles: Dim) -> Call:
        rows = spec.batch * spec.groups * tiles * vectors * target.lanes
        work = rows * (spec.keys + target.lanes) * 2 * (spec.depth + spec.width)
        return Call(AttentionKernel(spec, vectors, height, first, tiles), y, *places, work=work)

    rows = queries * spec.heads
    vectors, height = _wide_tile(target)
    whole = rows // (vectors * target.lanes)
    done = whole * vectors * target.lanes
    return [
        call(vectors, height, 0, whole),
        call(*_NARROW, done, ceil_div(rows - done, target.lanes)),
    ]


def _teams(
    spec: AttentionSpec, queries: Dim, most: int, y: Value, places: Sequence[Place], target: Target
) -> Call:
    """The call for a GPU, with teams of up to `most` items unless there are only a few."""
    tiles = ceil_div(queries * spec.heads, target.lanes)
    count = spec.batch * spec.groups * tiles
    is_few = isinstance(count, int) and count < _FEW_TEAMS
    team = Team(target.team if is_few else min(most, target.team))
    work = count * target.lanes * spec.keys * 2 * (spec.depth + spec.width)
    return Call(TeamAttention(spec, team, tiles), y, *places, work=work)


def _wide_tile(target: Target) -> tuple[int, int]:
    return (4, 4) if target.registers >= 32 else (3, 4)


def _step(spec: AttentionSpec, is_step: Dim, y: Value, places: Sequence[Place]) -> list[Call]:
    batch, heads, blocks = (
        spec.batch * is_step,
        spec.groups * spec.heads,
        ceil_div(spec.keys, BLOCK),
    )
    dims = batch, heads, blocks, spec.width + STATISTICS
    partials = Value("scratch", TensorType(FLOAT32, dims))
    read = batch * spec.groups * spec.keys * (spec.depth + spec.width)
    merge = MergeKernel(
        batch, heads, blocks, spec.width, spec.tensors[0], spec.zeroes, spec.has_sinks
    )
    step = StepKernel(replace(spec, batch=batch, has_sinks=False), blocks)
    places, sinks = (places[:-1], places[-1:]) if spec.has_sinks else (places, [])
    return [
        Call(step, partials, *places, work=MOVE_COST * read),
        Call(merge, y, partials, *sinks, work=MOVE_COST * partials.type.size),
    ]


def rotary(op: Rotary, inputs: Sequence[Value], y: Value) -> Call:
    """The map's axes end with the pairs and their members. Partners are members read backwards."""
    x, *tables = inputs
    [layout], whole = op.layouts([x.type]), op.moved_types([x.type])[0].dims
    dims, width = op.paired(whole, whole[-1]), whole[-1]
    within, apart = strides_of(dims[-2:]), 1 if op.is_interleaved else width // 2
    backwards = (2, -1) if op.is_interleaved else (-apart, 1)
    signs = np.array([-1, 1], FLOAT32).reshape((1, 2) if op.is_interleaved else (2, 1))
    strides = [
        (*_result_strides(op, y)[:-1], *within),
        (*layout.strides[:-1], *within),
        (*layout.strides[:-1], *backwards),
        *(broadcast_strides(op.paired(table.dims, width), dims) for table in tables),
        broadcast_strides(signs.shape, dims),
    ]
    places = Place(x, layout.offset), Place(x, layout.offset + apart)
    constant = Value("signs", TensorType(FLOAT32, signs.shape), signs)
    return Call(Map.over(_turning(), dims, *strides), y, *places, *tables, constant)


def _turning() -> Formula:
    steps = Recorder([FLOAT32] * 5)
    x, partner, cosine, sine, sign = range(5)
    across = steps.call("mul", [steps.call("mul", [partner, sign]), sine])
    steps.call("add", [steps.call("mul", [x, cosine]), across])
    return steps.formula()


def _result_strides(op: StridedOp, y: Value) -> Dims:
    """Along the result's axes as they are before it is transposed."""
    return in_order(strides_of(y.dims), inverse(op.result_order))


def _with_batch(entries: Dims, default: Dim) -> Dims:
    return entries if len(entries) == 4 else (default, *entries)
