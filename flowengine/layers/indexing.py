"""Layers that select elements. Each result inherits its first input's quantization."""

from collections.abc import Sequence

from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import as_dims, move, reshape, unstack
from flowengine.ops.movement import FAR, Cut, Gather, Slice, cut_of
from flowengine.ops.shapes import Iota, Shape
from flowengine.ops.sizes import Dim, maximum, minimum, product
from flowengine.ops.types import INT64, DType, axis_in, may_equal, require


def counting(like: Value, count: Dim) -> Value:
    return like.graph.emit(Iota(count))


def size_value(like: Value, dim: Dim, dtype: DType) -> Value:
    """A size as a scalar tensor."""
    return cast(reshape(like.graph.emit(Shape((dim,))), ()), dtype)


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
    return reshape(move(Slice.of(x.dims, cuts), x), (*dims, *x.dims[axis:]))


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
    # Each (batch, outer) pair owns a run of rows in the flattened data.
    outer, picks = params.dims[batch_dims:axis], indices.dims[batch_dims:]
    runs = reshape(
        counting(params, product(params.dims[:axis])), (*batch, *outer, *[1] * len(picks))
    )
    within = reshape(checked(indices, params.dims[axis]), (*batch, *[1] * len(outer), *picks))
    rows = reshape(params, (product(params.dims[: axis + 1]), *params.dims[axis + 1 :]))
    return gather(rows, cast(runs, INT64) * size_value(params, params.dims[axis], INT64) + within)


@layer
def gather_nd(params: Value, indices: Value, *, name: str | None = None) -> Value:
    """The last axis of `indices` holds positions along the first axes of `params`."""
    depth = indices.dims[-1] if indices.rank else None
    fits = isinstance(depth, int) and 0 < depth <= params.rank
    require(fits, f"the last extent of the indices must be fixed, from 1 to {params.rank}")
    assert isinstance(depth, int)
    first, *others = map(checked, unstack(indices, -1), params.dims)
    for index, extent in zip(others, params.dims[1:], strict=False):
        first = first * size_value(params, extent, INT64) + index
    return gather(reshape(params, (product(params.dims[:depth]), *params.dims[depth:])), first)


def checked(indices: Value, extent: Dim) -> Value:
    """Looks each index up in its own axis, since a bad one could still give a valid flat index."""
    return cast(gather(counting(indices, extent), indices), INT64)
