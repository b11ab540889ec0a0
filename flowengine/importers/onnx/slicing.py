"""Converters that cut and pad."""

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.operands import Integers
from flowengine.layers.data_slices import require_one_length, slice_by_data
from flowengine.layers.from_data import spread_pads
from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, pieces
from flowengine.layers.padding import continued, padded
from flowengine.ops.movement import cut_of
from flowengine.ops.sizes import Dim, ceil_div, maximum
from flowengine.ops.types import INT64, axis_in, require


def _tensor(node: Node, operand: Integers) -> Value:
    return operand if isinstance(operand, Value) else node.constant(list(operand), INT64)


@converts("Slice")
def slice_(
    node: Node,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    if isinstance(starts, Value) and not starts.type.is_static:
        return _slice_by_data(node, x, starts, ends, axes, steps)
    count = node.length(starts, "starts")
    axes, steps = axes or range(count), steps or [1] * count
    if not all([*map(node.is_known, (starts, ends)), *map(node.is_fixed, (axes, steps))]):
        return _slice_by_data(node, x, starts, ends, axes, steps)
    require_one_length(node.length(each, "bounds") for each in (starts, ends, axes, steps))
    firsts, lasts = node.dims(starts, "starts"), node.dims(ends, "ends")
    bounds = zip(node.axes(axes, x.rank), firsts, lasts, node.integers(steps, "steps"), strict=True)
    cuts = {axis: cut_of(x.dims[axis], first, last, step) for axis, first, last, step in bounds}
    return cut(x, cuts)


def _slice_by_data(
    node: Node,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None,
    steps: Integers | None,
) -> Value:
    firsts, lasts = _tensor(node, starts), _tensor(node, ends)
    which, strides = (None if each is None else _tensor(node, each) for each in (axes, steps))
    operands = [v for v in (firsts, lasts, which, strides) if v is not None]
    require(all(v.rank == 1 for v in operands), "the bounds must be vectors")
    require_one_length(v.dims[0] for v in operands if isinstance(v.dims[0], int))
    is_fixed = axes is not None and node.is_fixed(axes)
    affected = node.axes(axes or (), x.rank) if is_fixed else list(range(x.rank))
    is_dense = node.is_fixed(steps) and set(node.integers(steps or (), "steps")) <= {1}
    return slice_by_data(x, affected, firsts, lasts, which, strides, is_dense=is_dense)


@converts("Split")
def split_(
    node: Node, x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    axis = axis_in(axis, x.rank)
    extent, parts = x.dims[axis], node.output_count
    require(num_outputs in (0, parts), f"num_outputs is {num_outputs}, but there are {parts}")
    counts = node.extents(split or (), "sizes")
    if not counts:
        counts = [ceil_div(extent, parts)] * parts
        if num_outputs:  # only this form lets the last part be smaller
            counts[-1] = extent - sum(counts[:-1])
    require(len(counts) == parts, f"{len(counts)} sizes do not fit {parts} outputs")
    return pieces(x, axis, counts)


@converts("Pad")
def pad(
    node: Node,
    x: Value,
    pads: Integers,
    constant_value: Value | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"unknown mode {mode!r}")
    widths = _widths(node, x.rank, pads, axes or range(x.rank))
    padding = tuple((maximum(before, 0), maximum(after, 0)) for before, after in widths)
    cropped = [axis for axis, pair in enumerate(widths) if pair != padding[axis]]
    starts = {axis: maximum(-widths[axis][0], 0) for axis in cropped}
    if mode == "constant":
        if constant_value is None or constant_value.type.size == 0:
            constant_value = node.constant(value, x.dtype)
        y = padded(x, padding, constant_value)
        return cut(y, {n: (starts[n], 1, x.dims[n] + sum(widths[n])) for n in cropped}, "crop")
    ends = {axis: x.dims[axis] - maximum(-widths[axis][1], 0) for axis in cropped}
    kept = cut(x, {n: (starts[n], 1, ends[n] - starts[n]) for n in cropped}, "crop")
    return continued(kept, padding, mode)


def _widths(node: Node, rank: int, pads: Integers, axes: Integers) -> list[tuple[Dim, Dim]]:
    """Before and after, for every axis. A negative width crops."""
    count = node.length(axes, "axes")
    require(node.length(pads, "pads") == 2 * count, f"pads must have {2 * count} entries")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    if node.is_fixed(axes):
        given = node.signed(pads, "pads")
        for axis, before, after in zip(node.axes(axes, rank), given, given[count:], strict=False):
            widths[axis] = before, after
        return widths
    every = spread_pads(_tensor(node, pads), _tensor(node, axes), rank)
    return _widths(node, rank, every, range(rank))
