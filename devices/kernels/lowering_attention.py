"""Lowers Attention to tiles of queries, and Rotary to one strided map."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from flowengine.devices.kernels.attention import AttentionKernel, Heads
from flowengine.devices.kernels.indexing import broadcast_strides, strides_of
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.movement import Map
from flowengine.devices.kernels.routines import Place
from flowengine.devices.kernels.target import Target
from flowengine.ops.attention import Attention, Rotary, StridedOp, heads_in_group
from flowengine.ops.dense import in_order
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.graph import Value
from flowengine.ops.movement import inverse
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate
from flowengine.ops.types import FLOAT32, TensorType

_NARROW = 1, 8  # a tile's vectors and height: enough sums that none waits for the one before


def attention(op: Attention, inputs: Sequence[Value], y: Value, target: Target) -> list[Call]:
    """Wide tiles take as many rows as fill them, and narrow ones the rest, such as a lone query."""
    types = [x.type for x in inputs]
    (q, k, v), layouts = op.moved_types(types)[:3], op.layouts(types)
    sharing = evaluate(heads_in_group(q, k), {}) or 1
    repeats = [
        layout.repeats[-3] * n for layout, n in zip(layouts, (1, sharing, sharing), strict=True)
    ]
    heads = math.gcd(*repeats[1:])
    batch, all_heads, queries, depth = _with_batch(q.dims, 1)
    groups, keys, width = all_heads // heads, k.dims[-2], evaluate(v.dims[-1], {})
    strides = [_result_strides(op, y), *(layout.strides for layout in layouts)]
    scores = batch, all_heads, queries, keys
    kernel = partial(
        AttentionKernel,
        batch=batch,
        groups=groups,
        heads=heads,
        queries=queries,
        keys=keys,
        depth=evaluate(depth, {}),
        width=width,
        tensors=tuple(map(Heads, (_with_batch(each, 0)[:3] for each in strides), [1, *repeats])),
        scale=op.scale,
        softcap=op.softcap,
        zeroes=op.zeroes,
        bias=op.bias,
        bias_strides=tuple(broadcast_strides(x.dims, scores) for x in inputs[3:]),
    )
    places = [Place(x, layout.offset) for x, layout in zip(inputs, layouts, strict=False)]

    def call(shape: tuple[int, int], first: Dim, tiles: Dim) -> Call:
        lanes = batch * groups * tiles * shape[0] * target.lanes
        work = lanes * (keys + target.lanes) * 2 * (depth + width)
        return Call(kernel(*shape, first, tiles), y, *places, *inputs[3:], work=work)

    rows, wide = queries * heads, _wide_tile(target)
    if wide is None:
        return [call(_NARROW, 0, ceil_div(rows, target.lanes))]
    whole = rows // (wide[0] * target.lanes)
    done = whole * wide[0] * target.lanes
    return [call(wide, 0, whole), call(_NARROW, done, ceil_div(rows - done, target.lanes))]


def _wide_tile(target: Target) -> tuple[int, int] | None:
    """A GPU has none, since it needs many items."""
    if target.team > 1:
        return None
    return (2, 8) if target.registers >= 32 else (3, 4)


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
