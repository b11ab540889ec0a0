"""Converters for the StableHLO operators that LiteRT runs, and TFLite's own parts of them."""

from collections.abc import Callable, Sequence

from flowengine import layers
from flowengine.importers.tflite.node import CONVERTERS, Converter, Node, converts
from flowengine.layers import windows
from flowengine.layers.graph import Value
from flowengine.layers.movement import cut, pick, view
from flowengine.layers.numbers import relabelled
from flowengine.layers.padding import padded
from flowengine.layers.terms import apply
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import inverse
from flowengine.ops.types import BOOL, require

# The ways to combine two elements, by the operators that a subgraph may have for them.
_COMBINATIONS = {
    "ADD": "add",
    "STABLEHLO_ADD": "add",
    "MUL": "mul",
    "STABLEHLO_MULTIPLY": "mul",
    "MAXIMUM": "max",
    "STABLEHLO_MAXIMUM": "max",
    "LOGICAL_OR": "max",
    "MINIMUM": "min",
    "STABLEHLO_MINIMUM": "min",
    "LOGICAL_AND": "min",
}
_REDUCE_FUNCTIONS = {1: "add", 2: "mul", 3: "min", 4: "max", 5: "min", 6: "max"}  # 5: all, 6: any
_FOR_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "add": layers.reduce_sum,
    "mul": layers.reduce_product,
    "max": layers.reduce_max,
    "min": layers.reduce_min,
}


def _combined(function: str, a: Value, b: Value) -> Value:
    """As in LiteRT, codes count as plain integers in all of these operators."""
    return apply(_FOR_BOOL.get(function, function) if a.dtype == BOOL else function, a, b)


def _binary(function: str) -> Converter:
    return lambda node, a, b: _combined(function, a, b)


CONVERTERS.update(
    STABLEHLO_ADD=_binary("add"),
    STABLEHLO_MULTIPLY=_binary("mul"),
    STABLEHLO_MAXIMUM=_binary("max"),
    STABLEHLO_MINIMUM=_binary("min"),
    STABLEHLO_AND=_binary("and"),
    STABLEHLO_SHIFT_LEFT=_binary("shift_left"),
)


def _combination(node: Node, subgraph: int) -> str:
    """What a subgraph does with its two inputs. "none" means that it gives the second."""
    body = node.model.subgraphs[subgraph]
    inputs, outputs = ([number for _, number in ends] for ends in (body.inputs, body.outputs))
    require(len(inputs) == 2 and len(outputs) == 1, "its subgraph must make one tensor of two")
    if outputs == inputs[1:]:
        return "none"
    if len(body.operators) == 1:
        [only] = body.operators
        is_plain = sorted(only.inputs) == sorted(inputs) and only.outputs == outputs
        is_plain = is_plain and not only.options.get("fused_activation_function")
        if is_plain and only.kind in _COMBINATIONS:
            return _COMBINATIONS[only.kind]
    raise UnsupportedError("its subgraph must be one sum, product, maximum or minimum")


def _padded(x: Value, fill: Value, lows: Sequence[int], highs: Sequence[int]) -> Value:
    """A negative width crops."""
    require(len(lows) == len(highs) == x.rank, "needs two widths for each axis")
    pairs = list(zip(lows, highs, strict=True))
    y = padded(x, tuple((max(low, 0), max(high, 0)) for low, high in pairs), fill)
    crops = {n: (max(-a, 0), 1, x.dims[n] + a + b) for n, (a, b) in enumerate(pairs)}
    return cut(y, crops, "crop")


@converts("DILATE")
def dilate(node: Node, x: Value, factors: Value, fill: Value) -> Value:
    x, fill = relabelled(x, None), relabelled(fill, None)
    return windows.dilated(x, node.integers(factors, "dilations"), fill)


@converts("STABLEHLO_PAD")
def pad(
    node: Node,
    x: Value,
    fill: Value,
    *,
    edge_padding_low: Sequence[int],
    edge_padding_high: Sequence[int],
    interior_padding: Sequence[int],
) -> Value:
    x, fill = relabelled(x, None), relabelled(fill, None)
    x = windows.dilated(x, [gap + 1 for gap in interior_padding], fill)
    return _padded(x, fill, edge_padding_low, edge_padding_high)


def _reduced(kind: str, x: Value, initial: Value, *window: Sequence[int]) -> Value:
    if kind not in _REDUCTIONS:
        raise UnsupportedError("a window can only be reduced to a sum, product, maximum or minimum")
    y = windows.reduce_windows(_REDUCTIONS[kind], relabelled(x, None), *window)
    return _combined(kind, y, view(initial, ()))


@converts("REDUCE_WINDOW")
def reduce_window(
    node: Node,
    x: Value,
    initial: Value,
    sizes: Value,
    strides: Value,
    dilations: Value,
    *,
    reduce_function: int,
) -> Value:
    window = (node.integers(each, "windows") for each in (sizes, strides, dilations))
    return _reduced(_REDUCE_FUNCTIONS.get(reduce_function, "none"), x, initial, *window)


@converts("STABLEHLO_REDUCE_WINDOW")
def reduce_padded_window(
    node: Node,
    x: Value,
    initial: Value,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    base_dilations: Sequence[int],
    window_dilations: Sequence[int],
    padding: Sequence[int],
    body_subgraph_index: int,
) -> Value:
    ones, padding = [1] * x.rank, padding or [0, 0] * x.rank
    x, initial = relabelled(x, None), relabelled(initial, None)
    x = windows.dilated(x, base_dilations or ones, initial)
    x = _padded(x, initial, padding[::2], padding[1::2])
    window = window_dimensions, window_strides or ones, window_dilations or ones
    return _reduced(_combination(node, body_subgraph_index), x, initial, *window)


def _starts(x: Value, indices: Value, vector_axis: int, axes: Sequence[int]) -> windows.Starts:
    """Along `vector_axis`, which they may lack, the indices have a start for each of `axes`."""
    indices = layers.expand_dims(indices, -1) if vector_axis == indices.rank else indices
    fits = 0 <= vector_axis < indices.rank and indices.dims[vector_axis] == len(axes) > 0
    fits = fits and indices.dtype.kind in "iu" and len(set(axes) & set(range(x.rank))) == len(axes)
    require(fits, f"indices {indices.type} do not fit axes {axes} of {x.type}")
    return {axis: pick(indices, vector_axis, number) for number, axis in enumerate(axes)}


def _batch_first(rank: int, window_axes: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(rank) if axis not in window_axes), *window_axes]


@converts("STABLEHLO_GATHER")
def gather(
    node: Node,
    x: Value,
    indices: Value,
    *,
    offset_dims: Sequence[int],
    collapsed_slice_dims: Sequence[int],
    start_index_map: Sequence[int],
    index_vector_dim: int,
    slice_sizes: Sequence[int],
) -> Value:
    starts = _starts(x, indices, index_vector_dim, start_index_map)
    y = windows.gather_windows(x, starts, tuple(slice_sizes))
    y = layers.squeeze(y, [y.rank - x.rank + axis for axis in collapsed_slice_dims])
    return layers.transpose(y, inverse(_batch_first(y.rank, offset_dims)))


@converts("STABLEHLO_SCATTER")
def scatter(
    node: Node,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    update_window_dims: Sequence[int],
    inserted_window_dims: Sequence[int],
    scatter_dims_to_operand_dims: Sequence[int],
    index_vector_dim: int,
    update_computation_subgraph_index: int,
) -> Value:
    reduction = _combination(node, update_computation_subgraph_index)
    starts = _starts(x, indices, index_vector_dim, scatter_dims_to_operand_dims)
    updates = layers.transpose(updates, _batch_first(updates.rank, update_window_dims))
    batch_rank = updates.rank - len(update_window_dims)
    for axis in sorted(inserted_window_dims):
        updates = layers.expand_dims(updates, batch_rank + axis)
    return windows.scatter_windows(x, starts, updates, reduction)
