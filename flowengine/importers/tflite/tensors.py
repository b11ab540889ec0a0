"""Converters for TFLite's shapes and data movement."""

from collections.abc import Sequence

import numpy as np

from flowengine import layers
from flowengine.importers.tflite.node import Node, activation, converts, signed_weights
from flowengine.layers import elements
from flowengine.layers.creation import arange, shape_value
from flowengine.layers.graph import Value
from flowengine.layers.movement import as_pairs
from flowengine.layers.numbers import relabelled
from flowengine.layers.padding import padded
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import Dim
from flowengine.ops.types import broadcast_dims, require


def _pairs(node: Node, operand: Value) -> list[list[Dim]]:
    dims = node.dims(operand, "paddings")
    return [dims[start : start + 2] for start in range(0, len(dims), 2)]


@converts("SHAPE")
def shape_of(node: Node, x: Value, *, out_type: int = 0) -> Value:
    """`out_type` repeats the output's own."""
    return layers.cast(shape_value(node.graph, x.dims), node.outputs[0].dtype)


@converts("RANK")
def rank_of(node: Node, x: Value) -> Value:
    return node.graph.constant(np.int32(x.rank))


@converts("FILL")
def fill(node: Node, shape: Value, value: Value) -> Value:
    return layers.broadcast_to(layers.reshape(value, ()), node.dims(shape, "sizes"))


@converts("ZEROS_LIKE")
def zeros_like(node: Node, x: Value) -> Value:
    return layers.broadcast_to(node.graph.constant(np.zeros((), x.dtype)), x.dims)


@converts("RANGE")
def range_(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    return arange(start, limit, delta)


@converts("RESHAPE")
def reshape(
    node: Node, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape is not None and shape.rank == 1:
        return layers.reshape(x, node.reshape_target(x, shape, zero_copies=False))
    return layers.reshape(
        x, () if list(new_shape) == [0] else new_shape
    )  # an old way to say scalar


@converts("SQUEEZE")
def squeeze(node: Node, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    # Without axes, the output's declared rank shows whether an open axis is meant to stay.
    stays = len(node.outputs[0].shape) == x.rank - x.dims.count(1)
    if not (squeeze_dims or x.type.is_static or stays):
        raise UnsupportedError(f"without axes, the rank of the squeezed {x.type} would vary")
    return layers.squeeze(x, squeeze_dims or None)


@converts("EXPAND_DIMS")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    return layers.expand_dims(x, node.integer(axis, "axes"))


@converts("TRANSPOSE")
def transpose(node: Node, x: Value, order: Value) -> Value:
    return layers.transpose(x, node.integers(order, "axes"))


@converts("BROADCAST_TO")
def broadcast_to(node: Node, x: Value, shape: Value) -> Value:
    return layers.broadcast_to(x, node.dims(shape, "sizes"))


@converts("TILE")
def tile(node: Node, x: Value, multiples: Value) -> Value:
    return layers.tile(x, node.dims(multiples, "multiples"))


@converts("REVERSE_V2")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    return layers.reverse(x, node.integers(axes, "axes"))


@converts("CONCATENATION")
def concatenation(
    node: Node, first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    y = layers.concat([first, *others], axis, quant=first.quant and node.quant)
    return activation(fused_activation_function)(y)


@converts("PACK")
def pack(node: Node, first: Value, *others: Value, values_count: int, axis: int) -> Value:
    require(values_count == 1 + len(others), "values_count is not the number of inputs")
    return layers.stack([first, *others], axis)


@converts("UNPACK")
def unpack(node: Node, x: Value, *, num: int, axis: int) -> list[Value]:
    require(num == len(node.outputs), "num is not the number of outputs")
    return [layers.squeeze(part, [axis]) for part in layers.split(x, num, axis)]


@converts("SPLIT")
def split(node: Node, axis: Value, x: Value, *, num_splits: int) -> list[Value]:
    require(num_splits == len(node.outputs), "num_splits is not the number of outputs")
    return layers.split(x, num_splits, node.integer(axis, "axes"))


@converts("SPLIT_V")
def split_v(node: Node, x: Value, sizes: Value, axis: Value, *, num_splits: int) -> list[Value]:
    require(num_splits == len(node.outputs), "num_splits is not the number of outputs")
    return layers.split(x, node.dims(sizes, "sizes"), node.integer(axis, "axes"))


@converts("PAD", "PADV2")
def pad(node: Node, x: Value, paddings: Value, value: Value | None = None) -> Value:
    """Beside codes, the value is one of the input's codes."""
    if value is None:
        return layers.pad(x, _pairs(node, paddings))
    require(value.dtype == x.dtype, f"the value must be {x.dtype}, got {value.dtype}")
    return padded(x, as_pairs(_pairs(node, paddings), x.rank, x), relabelled(value, None))


@converts("MIRROR_PAD")
def mirror_pad(node: Node, x: Value, paddings: Value, *, mode: int = 0) -> Value:
    return layers.pad(x, _pairs(node, paddings), mode="symmetric" if mode else "reflect")


@converts("SLICE")
def slice_(node: Node, x: Value, begin: Value, size: Value) -> Value:
    return layers.slice(x, node.dims(begin, "bounds"), node.dims(size, "sizes"))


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
) -> Value:
    return layers.strided_slice(
        x,
        node.dims(begin, "bounds"),
        node.dims(end, "bounds"),
        node.integers(strides, "strides"),
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


@converts("GATHER")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    return layers.gather(x, indices, axis, batch_dims=batch_dims + indices.rank * (batch_dims < 0))


@converts("EMBEDDING_LOOKUP")
def embedding_lookup(node: Node, indices: Value, table: Value) -> Value:
    table = signed_weights(node.outputs[0].dtype, table)
    is_hybrid = table.quant is not None and node.outputs[0].dtype.kind == "f"
    return layers.gather(layers.dequantize(table) if is_hybrid else table, indices)


@converts("ONE_HOT")
def one_hot(node: Node, indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    [count] = node.extents(depth, "depths")
    return elements.one_hot(indices, count, on, off, axis)


@converts("BROADCAST_ARGS")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    dims = broadcast_dims([tuple(node.dims(shape, "sizes")) for shape in (a, b)])
    return layers.cast(shape_value(node.graph, dims), a.dtype)


@converts("GATHER_ND")
def gather_nd(node: Node, x: Value, indices: Value) -> Value:
    return layers.gather_nd(x, indices)


@converts("SPACE_TO_DEPTH")
def space_to_depth(node: Node, x: Value, *, block_size: int) -> Value:
    return layers.space_to_depth(x, block_size)


@converts("DEPTH_TO_SPACE")
def depth_to_space(node: Node, x: Value, *, block_size: int) -> Value:
    return layers.depth_to_space(x, block_size)


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node, x: Value, block: Value, paddings: Value) -> Value:
    return layers.space_to_batch_nd(x, node.integers(block, "blocks"), _pairs(node, paddings))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node, x: Value, block: Value, crops: Value) -> Value:
    return layers.batch_to_space_nd(x, node.integers(block, "blocks"), _pairs(node, crops))
