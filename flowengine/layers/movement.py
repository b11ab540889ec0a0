"""Layers that rearrange elements. Each result inherits its first input's quantization."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, Literal, TypeAlias

import numpy as np

from flowengine.layers import numbers
from flowengine.layers.graph import Value, layer
from flowengine.ops.movement import (
    Broadcast,
    Concat,
    Cut,
    Reshape,
    Slice,
    Transpose,
    axis_last,
    inverse,
)
from flowengine.ops.op import Op
from flowengine.ops.quant import Quant
from flowengine.ops.shapes import resolve_shape
from flowengine.ops.sizes import Dim, Dims, Size, names_in
from flowengine.ops.types import axis_in, broadcast_dims, format_shape, may_equal, require

Layout: TypeAlias = Literal["NHWC", "NCHW"]
Shape: TypeAlias = Sequence[int | Size | str]
Pairs: TypeAlias = Sequence[Sequence[Dim]]


def move(op: Op, x: Value, *others: Value, part: str = "") -> Value:
    """Adds an op that only moves codes about."""
    require(not x.quant or x.quant.axis is None, "a scale for each slice would not survive this")
    return x.graph.emit(op, x, *others, quant=x.quant, part=part)


def view(x: Value, dims: Iterable[Dim], part: str = "") -> Value:
    """`reshape`, to extents that are all given."""
    op = Reshape(tuple(dims))
    return x if op.dims == x.dims else move(op, x, part=part)


def transposed(x: Value, order: Iterable[int], part: str = "") -> Value:
    """`transpose`, for axes that are counted from the front."""
    axes, quant = tuple(order), x.quant
    if axes == tuple(range(x.rank)):
        return x
    if quant and quant.axis is not None:
        quant = Quant(quant.scale, quant.zero_point, axes.index(quant.axis))
    return x.graph.emit(Transpose(axes), x, quant=quant, part=part)


def cut(x: Value, cuts: Mapping[int, Cut], part: str = "") -> Value:
    """Takes a start, a step and a count for some axes, and keeps the others whole."""
    if all(each == (0, 1, x.dims[axis]) for axis, each in cuts.items()):
        return x
    if x.quant and x.quant.axis is not None and x.quant.axis not in cuts:
        return x.graph.emit(Slice.of(x.dims, cuts), x, quant=x.quant, part=part)
    return move(Slice.of(x.dims, cuts), x, part=part)


def pick(x: Value, axis: int, position: Dim) -> Value:
    """One entry along an axis, without that axis."""
    return view(cut(x, {axis: (position, 1, 1)}), x.dims[:axis] + x.dims[axis + 1 :])


def pieces(x: Value, axis: int, counts: Sequence[Dim]) -> list[Value]:
    """`split`, into extents that are all given."""
    extent = x.dims[axis]
    require(may_equal(sum(counts), extent), f"cannot split {extent} into {format_shape(counts)}")
    # Through a reshape, a sum that is only known for each shape is checked for each shape.
    x = view(x, (*x.dims[:axis], sum(counts), *x.dims[axis + 1 :]), "check")
    starts = itertools.accumulate(counts, initial=0)
    return [cut(x, {axis: (start, 1, n)}) for start, n in zip(starts, counts, strict=False)]


def expand(x: Value, dims: Iterable[Dim]) -> Value:
    """Broadcasts `x` and `dims` against each other."""
    return move(Broadcast(tuple(dims)), x)


def as_dims(shape: Shape, like: Value) -> Dims:
    """A name stands for an extent of `like`, or for a size that the graph's inputs have."""

    def dim(axis: Any) -> Dim:
        if isinstance(axis, str):
            declared = names_in(tuple(value.dims for value in like.graph.inputs.values()))
            known = {name: Size.named(name) for name in declared} | {str(d): d for d in like.dims}
            require(axis in known, f"no input has a size named {axis!r}")
            return known[axis]
        require(isinstance(axis, int | np.integer | Size), f"{axis!r} is not an integer")
        return axis if isinstance(axis, Size) else int(axis)

    return tuple(map(dim, shape))


def as_pairs(pairs: Pairs, count: int, like: Value) -> tuple[tuple[Dim, Dim], ...]:
    fits = len(pairs) == count and all(isinstance(pair, Sized) and len(pair) == 2 for pair in pairs)
    require(fits, f"needs {count} pairs of (before, after), got {pairs!r}")
    return tuple((a, b) for a, b in (as_dims(pair, like) for pair in pairs))


def along_last_axis(function: Callable[[Value], Value], x: Value, axis: int) -> Value:
    """Applies `function` with `axis` moved to the end."""
    order = axis_last(x.rank, axis_in(axis, x.rank))
    return transposed(function(transposed(x, order, "to_last")), inverse(order), "from_last")


def channel_axis(layout: str) -> int:
    require(layout in ("NHWC", "NCHW"), f"layout must be 'NHWC' or 'NCHW', got {layout!r}")
    return 1 if layout == "NCHW" else -1


def channels_last(
    function: Callable[[Value], Value], x: Value, layout: str, rank: int = 4
) -> Value:
    require(x.rank == rank, f"the input must have rank {rank}")
    return along_last_axis(function, x, channel_axis(layout))


@layer
def reshape(x: Value, shape: Shape, *, name: str | None = None) -> Value:
    """One extent may be -1, and is then worked out."""
    return view(x, resolve_shape(x.dims, as_dims(shape, x), zero_copies=False))


@layer
def expand_dims(x: Value, axis: int, *, name: str | None = None) -> Value:
    axis = axis_in(axis, x.rank + 1)
    return reshape(x, (*x.dims[:axis], 1, *x.dims[axis:]))


@layer
def squeeze(x: Value, axes: Sequence[int] | None = None, *, name: str | None = None) -> Value:
    """By default it drops every axis whose extent is fixed at 1."""
    ones = [axis for axis, dim in enumerate(x.dims) if dim == 1]
    chosen = ones if axes is None else [axis_in(axis, x.rank) for axis in axes]
    require(all(may_equal(x.dims[axis], 1) for axis in chosen), f"axes {chosen} are not all 1")
    return reshape(x, [dim for axis, dim in enumerate(x.dims) if axis not in chosen])


@layer
def transpose(x: Value, order: Sequence[int], *, name: str | None = None) -> Value:
    """Output axis `i` is input axis `order[i]`, as in NumPy."""
    axes = tuple(axis_in(axis, x.rank) for axis in order)
    require(sorted(axes) == list(range(x.rank)), f"{tuple(order)} is not a permutation of the axes")
    return transposed(x, axes)


@layer
def permute(x: Value, mapping: Sequence[int], *, name: str | None = None) -> Value:
    """Input axis `i` goes to position `mapping[i]`."""
    require(
        sorted(mapping) == list(range(x.rank)), f"{tuple(mapping)} is not a permutation of the axes"
    )
    return transpose(x, inverse(mapping))


@layer
def concat(
    inputs: Sequence[Value], axis: int = -1, *, quant: Quant | None = None, name: str | None = None
) -> Value:
    """Inputs that are quantized differently from the result are requantized."""
    first = inputs[0]
    quant = numbers.result_quant(first, quant, inherits=True)
    parts = [numbers.converted(x, first.dtype, quant) for x in inputs]
    return move(Concat(axis_in(axis, first.rank)), *parts)


@layer
def stack(inputs: Sequence[Value], axis: int = 0, *, name: str | None = None) -> Value:
    require(len({x.rank for x in inputs}) == 1, "the inputs must have one shape")
    return concat([expand_dims(x, axis) for x in inputs], axis)


@layer
def split(
    x: Value, sizes: int | Sequence[Dim], axis: int = -1, *, name: str | None = None
) -> list[Value]:
    """Arm NN's Splitter: into a number of equal parts, or parts of these sizes. One may be -1."""
    axis = axis_in(axis, x.rank)
    extent = x.dims[axis]
    if not isinstance(sizes, Sized):
        require(sizes > 0, "needs at least one part")
        sizes = [extent // int(sizes)] * sizes
    counts = list(as_dims(sizes, x))
    if -1 in counts:
        counts[counts.index(-1)] = extent - sum(counts) - 1
    return pieces(x, axis, counts)


@layer
def unstack(x: Value, axis: int = 0, *, name: str | None = None) -> list[Value]:
    count = x.dims[axis_in(axis, x.rank)]
    require(isinstance(count, int), f"the extent of axis {axis} must be fixed")
    assert isinstance(count, int)
    return [squeeze(part, [axis]) for part in split(x, count, axis)]


@layer
def reverse(x: Value, axes: Sequence[int], *, name: str | None = None) -> Value:
    chosen = [axis_in(axis, x.rank) for axis in axes]
    return cut(x, {axis: (x.dims[axis] - 1, -1, x.dims[axis]) for axis in chosen})


@layer
def broadcast_to(x: Value, shape: Shape, *, name: str | None = None) -> Value:
    dims = as_dims(shape, x)
    fits = x.rank <= len(dims) and all(map(may_equal, broadcast_dims([x.dims, dims]), dims))
    require(fits, f"cannot broadcast to {format_shape(dims)}")
    return reshape(expand(x, dims), dims)


@layer
def tile(x: Value, multiples: Sequence[Dim], *, name: str | None = None) -> Value:
    require(len(multiples) == x.rank, "needs one multiple for each axis")
    pairs = list(zip(as_dims(multiples, x), x.dims, strict=True))
    spread = reshape(x, [extent for _, dim in pairs for extent in (1, dim)])
    copies = broadcast_to(spread, [extent for pair in pairs for extent in pair])
    return reshape(copies, [count * dim for count, dim in pairs])
