"""Layers that select elements. Each result inherits its first input's quantization."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from flowengine.layers.creation import positions, size_value
from flowengine.layers.data_sizes import signed_at, sizes_at
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import as_dims, cut, move, reshape, view
from flowengine.ops.movement import FAR, CheckIndices, Cut, Gather, Slice, cut_of
from flowengine.ops.sizes import Dim, Dims, maximum, minimum, product
from flowengine.ops.types import axis_in, may_equal, require

Bounds: TypeAlias = Value | Sequence[Dim | Value]


@layer
def slice(x: Value, begin: Bounds, size: Bounds, *, name: str | None = None) -> Value:
    """A size of -1 reaches to the end of its axis.

    Bounds may come from data: as a vector of integers, or as single ones among the numbers.
    """
    starts, counts = _bounds(begin, x, sizes_at), _bounds(size, x, signed_at)
    is_read = _from_data(size, x.rank)
    for axis, (dim, start) in enumerate(zip(x.dims, starts, strict=True)):
        if is_read[axis] or counts[axis] == -1:
            counts[axis] = or_rest(counts[axis], dim - start)
    return move(Slice(tuple(starts), (1,) * x.rank, tuple(counts)), x)


def _from_data(bounds: Bounds, rank: int) -> list[bool]:
    return [True] * rank if isinstance(bounds, Value) else [isinstance(n, Value) for n in bounds]


def _bounds(bounds: Bounds, x: Value, read: Callable[[Value, range], list[Dim]]) -> list[Dim]:
    found: list[Dim] = []
    for part in [bounds] if isinstance(bounds, Value) else bounds:
        if isinstance(part, Value):
            count = x.rank if part is bounds else 1
            fits = part.dtype.kind in "iu" and not part.quant and part.type.size == count
            require(fits, f"these bounds must be {count} plain integers, got {part.type}")
            found += read(part, range(count))
        else:
            found += as_dims([part], x)
    require(len(found) == x.rank, "needs a begin and a size for each axis")
    return found


def is_negative(number: Dim) -> Dim:
    """As 0 or 1, so that it also serves a number that only a run can tell."""
    return minimum(maximum(-number, 0), 1)


def or_rest(size: Dim, rest: Dim) -> Dim:
    """A size of -1 stands for the rest. A lower one stays negative, and so is refused."""
    return size + (is_negative(size) - is_negative(size + 1)) * (rest + 1)


@layer
def strided_slice(
    x: Value,
    begin: Sequence[Dim],
    end: Sequence[Dim],
    strides: Sequence[int] | None = None,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    name: str | None = None,
) -> Value:
    """Python's indexing, as TensorFlow encodes it. Bit `i` of a mask concerns entry `i`."""
    strides = [1] * len(begin) if strides is None else strides
    require(len(begin) == len(end) == len(strides), "begin, end and strides must have one length")
    require(ellipsis_mask.bit_count() <= 1, "there can be only one ellipsis")
    indexed = sum(not (ellipsis_mask | new_axis_mask) >> entry & 1 for entry in range(len(begin)))
    require(indexed <= x.rank, f"{indexed} axes are indexed, of {x.rank}")

    cuts: dict[int, Cut] = {}
    dims: list[Dim] = []
    axis = 0
    for entry, (first, last) in enumerate(zip(as_dims(begin, x), as_dims(end, x), strict=True)):
        bit, step = 1 << entry, int(strides[entry])
        if ellipsis_mask & bit:
            dims += x.dims[axis : axis + x.rank - indexed]
            axis += x.rank - indexed
            continue
        if new_axis_mask & bit:
            dims.append(1)
            continue
        if shrink_axis_mask & bit:
            first = 0 if begin_mask & bit else first
            cuts[axis] = (first + x.dims[axis] * is_negative(first), 1, 1)
        else:
            low, high = (0, FAR) if step > 0 else (FAR, -FAR)
            first, last = low if begin_mask & bit else first, high if end_mask & bit else last
            cuts[axis] = cut_of(x.dims[axis], first, last, step, lowest_start=-1)
            dims.append(cuts[axis][2])
        axis += 1
    return reshape(cut(x, cuts), (*dims, *x.dims[axis:]))


@layer
def gather(
    params: Value, indices: Value, axis: int = 0, *, batch_dims: int = 0, name: str | None = None
) -> Value:
    """The first `batch_dims` axes of the two operands are paired. Negative indices wrap round."""
    axis = axis_in(axis, params.rank)
    if not batch_dims:
        return move(Gather(axis), params, indices)
    batch = params.dims[:batch_dims]
    fits = 0 < batch_dims <= min(axis, indices.rank) and all(map(may_equal, batch, indices.dims))
    require(fits, f"the operands do not share {batch_dims} batch axes before axis {axis}")
    outer, picks = params.dims[batch_dims:axis], indices.dims[batch_dims:]
    # Each (batch, outer) pair owns a run of rows in the flattened data.
    runs = positions(params.graph, product(params.dims[:axis]))
    runs = view(runs, (*batch, *outer, *[1] * len(picks)))
    within = view(checked(indices, params.dims[axis]), (*batch, *[1] * len(outer), *picks))
    return rows_of(params, axis + 1, flat_rows((runs.type.size, params.dims[axis]), [runs, within]))


def rows_of(x: Value, depth: int, rows: Value) -> Value:
    """Looks up flat positions along the first `depth` axes."""
    return gather(view(x, (product(x.dims[:depth]), *x.dims[depth:])), rows)


def flat_rows(extents: Dims, coordinates: Sequence[Value]) -> Value:
    """The row-major positions of valid int64 coordinates, which broadcast against each other."""
    flat, *others = coordinates
    for extent, coordinate in zip(extents[1:], others, strict=False):
        flat = flat * size_value(flat.graph, extent) + coordinate
    return flat


def checked(indices: Value, extent: Dim, wraps: bool = True) -> Value:
    """Checks each index against its own axis, since a bad one could give a valid flat index."""
    return indices.graph.emit(CheckIndices(extent, wraps), indices)
