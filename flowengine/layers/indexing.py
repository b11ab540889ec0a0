"""Layers that select elements. Each result inherits its first input's quantization."""

from collections.abc import Sequence

from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import as_dims, cut, move, reshape, view
from flowengine.ops.movement import FAR, CheckIndices, Cut, Gather, Slice, cut_of
from flowengine.ops.sizes import Dim, Dims, maximum, minimum, product
from flowengine.ops.types import axis_in, may_equal, require


@layer
def slice(x: Value, begin: Sequence[Dim], size: Sequence[Dim], *, name: str | None = None) -> Value:
    """A size of -1 reaches to the end of its axis."""
    require(len(begin) == len(size) == x.rank, "needs a begin and a size for each axis")
    starts = as_dims(begin, x)
    counts = [
        dim - s if n == -1 else n
        for dim, s, n in zip(x.dims, starts, as_dims(size, x), strict=True)
    ]
    return move(Slice(starts, (1,) * x.rank, tuple(counts)), x)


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
            cuts[axis] = (first + x.dims[axis] * minimum(maximum(-first, 0), 1), 1, 1)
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
