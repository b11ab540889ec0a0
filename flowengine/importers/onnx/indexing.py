"""Converters that pick elements by their positions, or find positions."""

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers import elements, strings
from flowengine.layers.conversion import cast
from flowengine.layers.creation import positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked, flat_rows, rows_of
from flowengine.layers.movement import pick, transposed, view
from flowengine.layers.terms import trace
from flowengine.layers.text import AnyTensor, Text, moved
from flowengine.ops.types import INT64, axis_in, require


@converts("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return layers.gather(x, indices, axis)


@converts("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return elements.gather_elements(x, indices, axis)


@converts("ScatterElements", "Scatter")
def scatter_elements(
    node: Node, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return elements.scatter_elements(x, indices, updates, axis, reduction)


@converts("GatherND")
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return elements.gather_tuples(x, indices, batch_dims)


@converts("ScatterND")
def scatter_nd(
    node: Node, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    return elements.scatter_tuples(x, indices, updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    node: Node,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = axis_in(axis, cache.rank)
    require(axis > 0 and mode in ("linear", "circular"), f"mode {mode!r} does not fit axis {axis}")
    extent, places = cache.dims[axis], positions(node.graph, update.dims[axis])
    if starts is not None:
        places = places + view(starts, (cache.dims[0], *[1] * axis))
    if mode == "circular":
        places = places - places // size_value(node.graph, extent) * size_value(node.graph, extent)
    others = [positions(node.graph, cache.dims[n], axis - n) for n in range(axis)]
    rows = flat_rows(cache.dims, [*others, checked(places, extent, wraps=False)])
    return elements.scatter_rows(cache, axis + 1, rows, update)


@converts("ReverseSequence")
def reverse_sequence(
    node: Node, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    require({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "needs a batch axis and a time axis")
    return elements.reverse_sequence(x, lengths, batch_axis, time_axis)


@converts("OneHot")
def one_hot(node: Node, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    [count] = node.extents(view(cast(depth, INT64), ()), "classes")
    from_front = trace(
        lambda i, n: (i + n).where(i < 0, i), cast(indices, INT64), size_value(node.graph, count)
    )
    off, on = (pick(view(values, (2,)), 0, position) for position in range(2))
    return elements.one_hot(from_front, count, on, off, axis)


@converts("TopK")
def top_k(
    node: Node, x: Value, k: Value | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """The results are always sorted, which the standard allows."""
    [count] = node.extents([k] if isinstance(k, int) else k, "k")
    return elements.top_k(x, count, axis, bool(largest))


@converts("NonZero")
def non_zero(node: Node, x: Value) -> Value:
    return transposed(elements.non_zero(x), (1, 0))


@converts("Compress")
def compress(node: Node, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.rank == 1, f"the condition must be a vector, got {condition.type}")
    places = pick(elements.non_zero(condition), 1, 0)
    return rows_of(x, x.rank, places) if axis is None else layers.gather(x, places, axis)


@converts("Unique")
def unique(
    node: Node, x: AnyTensor, *, axis: int | None = None, sorted: int = 1
) -> list[AnyTensor]:
    x = moved(lambda data: view(data, (x.type.size,)), x) if axis is None else x
    along = axis_in(axis or 0, x.rank)
    keys = strings.ranks(x) if isinstance(x, Text) else x
    firsts, classes, counts = elements.unique(keys, along, bool(sorted))
    return [moved(layers.gather, x, firsts, along), firsts, classes, counts]
