"""Converters that cut and pad."""

from collections.abc import Iterable

import numpy as np

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.operands import Integers
from flowengine.layers.from_data import cut_by_data, distinct_axes
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.movement import cut, pieces
from flowengine.layers.padding import continued, padded
from flowengine.ops.movement import cut_of
from flowengine.ops.sizes import Dim, Dims, ceil_div, maximum
from flowengine.ops.types import INT64, Array, TensorType, axis_in, require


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
    _require_one_length(node.length(each, "bounds") for each in (starts, ends, axes, steps))
    firsts, lasts = node.dims(starts, "starts"), node.dims(ends, "ends")
    bounds = zip(node.axes(axes, x.rank), firsts, lasts, node.integers(steps, "steps"), strict=True)
    cuts = {axis: cut_of(x.dims[axis], first, last, step) for axis, first, last, step in bounds}
    return cut(x, cuts)


def _require_one_length(lengths: Iterable[int]) -> None:
    require(len(set(lengths)) <= 1, "starts, ends, axes and steps must have one length")


def _slice_by_data(
    node: Node,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None,
    steps: Integers | None,
) -> Value:
    """Even the number of bounds may vary. With no axes they are then for the first few."""
    operands = [_tensor(node, each) for each in (starts, ends, axes, steps) if each is not None]
    require(all(v.rank == 1 for v in operands), "the bounds must be vectors")
    _require_one_length(v.dims[0] for v in operands if isinstance(v.dims[0], int))
    is_fixed = axes is not None and node.is_fixed(axes)
    affected = node.axes(axes or (), x.rank) if is_fixed else list(range(x.rank))

    def cuts(dims: Dims, firsts: Array, lasts: Array, *more: Array) -> list[tuple[Dim, int, Dim]]:
        _require_one_length(map(len, (firsts, lasts, *more)))
        which = np.arange(len(firsts)) if axes is None else more[0]
        strides = [1] * len(firsts) if steps is None else more[-1].tolist()
        bounds = zip(firsts.tolist(), lasts.tolist(), strides, strict=True)
        given = dict(zip(distinct_axes(which, len(dims)), bounds, strict=True))
        return [cut_of(dims[a], *given.get(a, (0, dims[a], 1))) for a in affected]

    is_dense = node.is_fixed(steps) and set(node.integers(steps or (), "steps")) <= {1}
    return cut_by_data(x, affected, cuts, *operands, is_dense=is_dense)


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

    def spread(numbers: Array, which: Array) -> list[Array]:
        every = np.zeros((2, rank), INT64)
        every[:, distinct_axes(which, rank)] = numbers.reshape(2, count)
        return [every.ravel()]

    result = TensorType(INT64, (2 * rank,))
    [every] = on_host("spread_pads", spread, [_tensor(node, pads), _tensor(node, axes)], [result])
    return _widths(node, rank, every, range(rank))
