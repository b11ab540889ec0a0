"""Converters for the TFLite operators that cut and pad."""

from flowengine import layers
from flowengine.importers.tflite.node import Node, converts
from flowengine.layers.data_slices import strided_slice_by_data
from flowengine.layers.graph import Value
from flowengine.layers.indexing import is_negative, or_rest
from flowengine.layers.movement import as_pairs, pick
from flowengine.layers.numbers import relabelled
from flowengine.layers.padding import padded
from flowengine.layers.windows import update_window
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import axis_in, require


@converts("SPLIT")
def split(node: Node, axis: Value, x: Value, *, num_splits: int) -> list[Value]:
    require(num_splits == len(node.outputs), "num_splits is not the number of outputs")
    return layers.split(x, num_splits, node.integer(axis, "axes"))


@converts("SPLIT_V")
def split_v(node: Node, x: Value, sizes: Value, axis: Value, *, num_splits: int) -> list[Value]:
    require(num_splits == len(node.outputs), "num_splits is not the number of outputs")
    chosen, counts = axis_in(node.integer(axis, "axes"), x.rank), node.signed(sizes, "sizes")
    if not node.is_known(sizes):
        rest = x.dims[chosen] - sum(counts) - 1
        counts = [or_rest(count, rest) for count in counts]
    return layers.split(x, counts, chosen)


@converts("PAD", "PADV2")
def pad(node: Node, x: Value, paddings: Value, value: Value | None = None) -> Value:
    """Beside codes, the value is one of the input's codes, or else the output's zero point."""
    if value is None:
        return layers.pad(node.same_codes(x), node.pairs(paddings))
    require(value.dtype == x.dtype, f"the value must be {x.dtype}, got {value.dtype}")
    return padded(x, as_pairs(node.pairs(paddings), x.rank, x), relabelled(value, None))


@converts("MIRROR_PAD")
def mirror_pad(node: Node, x: Value, paddings: Value, *, mode: int = 0) -> Value:
    require(mode in (0, 1), f"{mode} is no kind of mirror image")
    return layers.pad(x, node.pairs(paddings), mode="symmetric" if mode else "reflect")


@converts("SLICE")
def slice_(node: Node, x: Value, begin: Value, size: Value) -> Value:
    starts, counts = node.extents(begin, "bounds"), node.signed(size, "sizes")
    require(len(starts) == len(counts) == x.rank, "needs a begin and a size for each axis")
    if not node.is_known(size):
        counts = [or_rest(n, dim - s) for n, dim, s in zip(counts, x.dims, starts, strict=True)]
    return layers.slice(x, starts, counts)


@converts("STRIDED_SLICE")
def strided_slice(
    node: Node,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    """With `offset`, each end is a distance from its begin."""
    firsts = node.signed(begin, "bounds")
    axes = _indexed_axes(len(firsts), x.rank, ellipsis_mask, new_axis_mask)
    if not node.is_fixed(strides):
        if offset:
            raise UnsupportedError("strides from data are not supported beside option offset")
        ranges = {n: axis for n, axis in axes.items() if not shrink_axis_mask >> n & 1}
        x = strided_slice_by_data(x, ranges, (begin, end, strides), begin_mask, end_mask)
        done = sum(1 << entry for entry in ranges)
        lasts, steps = firsts, [1] * len(firsts)
        begin_mask, end_mask = begin_mask | done, end_mask | done
    else:
        lasts, steps = node.signed(end, "bounds"), node.integers(strides, "strides")
    for entry, axis in axes.items() if offset else ():
        # Counted from the front, so that the end is never taken for one that counts from the back.
        extent, first = x.dims[axis], firsts[entry]
        last = first + is_negative(first) * extent + lasts[entry]
        lasts[entry] = last - is_negative(last) * (extent + 1)
    return layers.strided_slice(
        x,
        firsts,
        lasts,
        steps,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


def _indexed_axes(count: int, rank: int, ellipsis_mask: int, new_axis_mask: int) -> dict[int, int]:
    """The input's axis for each entry of a strided slice that has one."""
    entries = [n for n in range(count) if not (ellipsis_mask | new_axis_mask) >> n & 1]
    require(len(entries) <= rank, f"{len(entries)} axes are indexed, of {rank}")
    skipped = rank - len(entries)
    return {
        entry: axis + skipped * bool(ellipsis_mask % (1 << entry))
        for axis, entry in enumerate(entries)
    }


@converts("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(node: Node, x: Value, update: Value, starts: Value) -> Value:
    fits = starts.dims == (x.rank,) and starts.dtype.kind == "i" and update.rank == x.rank
    require(fits, f"needs an update of rank {x.rank}, and as many integer starts")
    moved = [axis for axis in range(x.rank) if update.dims[axis] != x.dims[axis]]
    if not moved:
        return update
    return update_window(x, {axis: pick(starts, 0, axis) for axis in moved}, update)
