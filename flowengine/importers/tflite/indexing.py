"""Converters for the TFLite operators that look elements up, place them, or find them."""

import numpy as np

from flowengine import layers
from flowengine.importers.tflite.node import (
    CONVERTERS,
    Converter,
    Node,
    converts,
    counted_from_zero,
    signed_weights,
)
from flowengine.layers import elements
from flowengine.layers.creation import constant, full, positions
from flowengine.layers.data_sizes import segment_count
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.layers.numbers import relabelled
from flowengine.layers.windows import scatter_windows
from flowengine.ops.sizes import Dim, minimum
from flowengine.ops.types import FLOAT32, INT32, axis_in, may_equal, require


@converts("GATHER")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank * (batch_dims < 0)
    return layers.gather(x, counted_from_zero(indices), axis, batch_dims=batch_dims)


@converts("GATHER_ND")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    return layers.gather_nd(x, counted_from_zero(indices))


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(node: Node, indices: Value, table: Value) -> Value:
    dtype = node.outputs[0].dtype
    table = signed_weights(dtype, table)
    is_hybrid = table.quant is not None and dtype.kind == "f"
    rows = layers.dequantize(table, dtype) if is_hybrid else table
    return layers.gather(rows, counted_from_zero(indices))


@converts("ONE_HOT")
def one_hot(node: Node, indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    on, off = (view(relabelled(each, None), ()) for each in (on, off))
    return elements.one_hot(indices, node.extent(depth, "the depth"), on, off, axis)


@converts("REVERSE_SEQUENCE")
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, seq_dim: int, batch_dim: int
) -> Value:
    return elements.reverse_sequence(
        x, lengths, axis_in(batch_dim, x.rank), axis_in(seq_dim, x.rank)
    )


@converts("WHERE")
def where(node: Node, x: Value) -> Value:
    return elements.non_zero(relabelled(x, None))


@converts("UNIQUE")
def unique(node: Node, x: Value, *, idx_out_type: int = 0) -> list[Value]:
    """`idx_out_type` repeats the second output's own."""
    require(x.rank == 1, f"needs a vector, got {x.type}")
    firsts, classes, _ = elements.unique(x, 0, is_sorted=False)
    return [layers.gather(x, firsts), layers.cast(classes, node.outputs[-1].dtype)]


@converts("BUCKETIZE")
def bucketize(node: Node, x: Value, *, boundaries: list[float]) -> Value:
    """The number of boundaries that are not above each element."""
    require(boundaries == sorted(boundaries), "the boundaries must be in order")
    limits = np.array(boundaries, FLOAT32)
    if x.dtype != FLOAT32:  # LiteRT compares integers with the boundaries as float32 too
        x = layers.cast(x, x.dtype if x.dtype.kind == "f" else FLOAT32)
    reached = ~(layers.expand_dims(x, -1) < constant(node.graph, limits, x.dtype))
    return layers.reduce_sum(layers.cast(reached, INT32), -1)


@converts("SPARSE_TO_DENSE")
def sparse_to_dense(node: Node, indices: Value, shape: Value, values: Value, rest: Value) -> Value:
    """Indices of rank 0 or 1 are positions in a vector. One value may serve all the indices."""
    dims = node.extents(shape, "sizes")
    tuples = indices if indices.rank == 2 else view(indices, (indices.type.size, 1))
    require(tuples.dims[1] == len(dims), f"indices {indices.type} do not fit rank {len(dims)}")
    background = layers.broadcast_to(view(relabelled(rest, None), ()), dims)
    updates = layers.broadcast_to(relabelled(values, None), tuples.dims[:1])
    return elements.scatter_tuples(background, counted_from_zero(tuples), updates)


def _segments(x: Value, ids: Value, count: Dim, reduction: str) -> Value:
    """An empty segment gives the reduction's neutral number, which is finite."""
    fits = ids.dtype == INT32 and 0 < ids.rank <= x.rank and all(map(may_equal, ids.dims, x.dims))
    require(fits, f"the segment ids must be int32 for the first axes of {x.type}, got {ids.type}")
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    neutral = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[reduction]
    rest = x.dims[ids.rank :]
    totals = full(x.graph, (count, *rest), neutral, x.dtype)
    # Negative ids are dropped, and those beyond the last segment are refused.
    largest = layers.maximum(ids, -1) + 1
    ids = layers.gather(positions(x.graph, count + 1), largest) - 1
    return scatter_windows(totals, {0: ids}, view(x, (*ids.dims, 1, *rest)), reduction)


@converts("SEGMENT_SUM")
def segment_sum(node: Node, x: Value, ids: Value) -> Value:
    return _segments(x, ids, segment_count(ids), "add")


def _unsorted_segments(reduction: str) -> Converter:
    def convert(node: Node, x: Value, ids: Value, count: Value) -> Value:
        return _segments(x, ids, node.extent(count, "the number of segments"), reduction)

    return convert


CONVERTERS.update(
    UNSORTED_SEGMENT_SUM=_unsorted_segments("add"),
    UNSORTED_SEGMENT_PROD=_unsorted_segments("mul"),
    UNSORTED_SEGMENT_MAX=_unsorted_segments("max"),
    UNSORTED_SEGMENT_MIN=_unsorted_segments("min"),
)


@converts("MATRIX_DIAG")
def matrix_diag(node: Node, diagonal: Value) -> Value:
    """Beside codes, the other elements are code 0."""
    require(diagonal.rank > 0, "needs at least one axis")
    zeros = full(node.graph, (*diagonal.dims, diagonal.dims[-1]), 0, diagonal.dtype)
    return matrix_set_diag(node, zeros, diagonal)


@converts("MATRIX_SET_DIAG")
def matrix_set_diag(node: Node, x: Value, diagonal: Value) -> Value:
    require(x.rank >= 2, f"needs matrices, got {x.type}")
    *batch, height, width = x.dims
    length = minimum(height, width)
    fits = diagonal.rank == x.rank - 1 and all(map(may_equal, diagonal.dims, (*batch, length)))
    require(fits, f"{diagonal.type} are not diagonals of {x.type}")
    diagonal = view(relabelled(diagonal, None), (*batch, 1, length))
    by_column = layers.pad(diagonal, [*[(0, 0)] * (x.rank - 1), (0, width - length)])
    is_on = layers.equal(positions(node.graph, height, 1), positions(node.graph, width))
    return layers.select(is_on, by_column, relabelled(x, None))
