"""Converters for TFLite's shapes and data movement."""

from collections.abc import Sequence

import numpy as np

from flowengine import layers
from flowengine.importers.tflite.node import Node, activation, converts
from flowengine.layers.conversion import bit_cast
from flowengine.layers.creation import arange, full, shape_value
from flowengine.layers.from_data import squeeze_all, view_by_data, with_axis
from flowengine.layers.graph import Value
from flowengine.layers.numbers import relabelled
from flowengine.ops.types import broadcast_dims, require


@converts("SHAPE")
def shape_of(node: Node, x: Value, *, out_type: int = 0) -> Value:
    """`out_type` repeats the output's own."""
    return layers.cast(shape_value(node.graph, x.dims), node.outputs[0].dtype)


@converts("RANK")
def rank_of(node: Node, x: Value) -> Value:
    return node.graph.constant(np.int32(x.rank))


@converts("FILL")
def fill(node: Node, shape: Value, value: Value) -> Value:
    return layers.broadcast_to(layers.reshape(value, ()), node.extents(shape, "sizes"))


@converts("ZEROS_LIKE")
def zeros_like(node: Node, x: Value) -> Value:
    return full(node.graph, x.dims, 0, x.dtype)


@converts("RANGE")
def range_(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    return arange(start, limit, delta, rounds_steps=True)


@converts("RESHAPE")
def reshape(
    node: Node, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] = ()
) -> Value:
    if shape is not None and shape.rank == 1:
        return layers.reshape(x, node.reshape_target(x, shape, zero_copies=False))
    is_scalar = list(new_shape) == [0]  # as old converters wrote it
    return layers.reshape(x, () if is_scalar else new_shape)


@converts("SQUEEZE")
def squeeze(node: Node, x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return layers.squeeze(x, squeeze_dims) if squeeze_dims else squeeze_all(x)


@converts("EXPAND_DIMS")
def expand_dims(node: Node, x: Value, axis: Value) -> Value:
    if node.is_fixed(axis):
        return layers.expand_dims(x, node.integer(axis, "an axis"))
    return view_by_data(x, with_axis, axis, x.rank + 1)


@converts("DENSIFY")
def densify(node: Node, x: Value) -> Value:
    """A sparse constant is made dense as it is read."""
    return x


@converts("BITCAST")
def bitcast(node: Node, x: Value) -> Value:
    return bit_cast(x, node.outputs[0].dtype)


@converts("TRANSPOSE")
def transpose(node: Node, x: Value, order: Value) -> Value:
    return layers.transpose(x, node.integers(order, "axes"))


@converts("BROADCAST_TO")
def broadcast_to(node: Node, x: Value, shape: Value) -> Value:
    return layers.broadcast_to(x, node.extents(shape, "sizes"))


@converts("TILE")
def tile(node: Node, x: Value, multiples: Value) -> Value:
    return layers.tile(x, node.extents(multiples, "multiples"))


@converts("REVERSE_V2")
def reverse(node: Node, x: Value, axes: Value) -> Value:
    return layers.reverse(x, node.integers(axes, "axes"))


@converts("CONCATENATION")
def concatenation(
    node: Node, first: Value, *others: Value, axis: int = 0, fused_activation_function: int = 0
) -> Value:
    """Only uint8 codes are rescaled. LiteRT copies any others as they are."""
    parts = [
        x if x.dtype == "uint8" else relabelled(x, first.quant and node.quant)
        for x in (first, *others)
    ]
    y = layers.concat(parts, axis, quant=first.quant and node.quant)
    return activation(fused_activation_function)(y)


@converts("PACK")
def pack(node: Node, first: Value, *others: Value, values_count: int, axis: int) -> Value:
    require(values_count == 1 + len(others), "values_count is not the number of inputs")
    return layers.stack([first, *others], axis)


@converts("UNPACK")
def unpack(node: Node, x: Value, *, num: int, axis: int) -> list[Value]:
    require(num == len(node.outputs), "num is not the number of outputs")
    return [layers.squeeze(part, [axis]) for part in layers.split(x, num, axis)]


@converts("BROADCAST_ARGS")
def broadcast_args(node: Node, a: Value, b: Value) -> Value:
    dims = broadcast_dims([tuple(node.extents(shape, "sizes")) for shape in (a, b)])
    return layers.cast(shape_value(node.graph, dims), a.dtype)


@converts("SPACE_TO_DEPTH")
def space_to_depth(node: Node, x: Value, *, block_size: int) -> Value:
    return layers.space_to_depth(x, block_size)


@converts("DEPTH_TO_SPACE")
def depth_to_space(node: Node, x: Value, *, block_size: int) -> Value:
    return layers.depth_to_space(x, block_size)


@converts("SPACE_TO_BATCH_ND")
def space_to_batch(node: Node, x: Value, block: Value, paddings: Value) -> Value:
    return layers.space_to_batch_nd(x, node.integers(block, "blocks"), node.pairs(paddings))


@converts("BATCH_TO_SPACE_ND")
def batch_to_space(node: Node, x: Value, block: Value, crops: Value) -> Value:
    return layers.batch_to_space_nd(x, node.integers(block, "blocks"), node.pairs(crops))
