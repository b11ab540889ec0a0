"""Layers that move blocks of pixels between the spatial axes and the batch or the channels."""

import functools
import operator
from collections.abc import Sequence

from flowengine.layers import indexing
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import (
    Layout,
    Pairs,
    as_pairs,
    channels_last,
    reshape,
    transpose,
)
from flowengine.layers.padding import pad
from flowengine.ops.movement import inverse
from flowengine.ops.sizes import Dim, product
from flowengine.ops.types import may_equal, require


def _divided(extent: Dim, block: int) -> Dim:
    require(block > 0, "a block's size must be positive")
    require(may_equal(extent // block * block, extent), f"{extent} is not a multiple of {block}")
    return extent // block


@layer
def space_to_depth(
    x: Value, block_size: int, *, layout: Layout = "NHWC", name: str | None = None
) -> Value:
    def rearrange(x: Value) -> Value:
        batch, height, width, channels = x.dims
        rows, columns = _divided(height, block_size), _divided(width, block_size)
        blocks = reshape(x, (batch, rows, block_size, columns, block_size, channels))
        return reshape(
            transpose(blocks, (0, 1, 3, 2, 4, 5)), (batch, rows, columns, block_size**2 * channels)
        )

    return channels_last(rearrange, x, layout)


@layer
def depth_to_space(
    x: Value, block_size: int, *, layout: Layout = "NHWC", name: str | None = None
) -> Value:
    def rearrange(x: Value) -> Value:
        batch, rows, columns, depth = x.dims
        channels = _divided(_divided(depth, block_size), block_size)
        blocks = reshape(x, (batch, rows, columns, block_size, block_size, channels))
        shape = (batch, rows * block_size, columns * block_size, channels)
        return reshape(transpose(blocks, (0, 1, 3, 2, 4, 5)), shape)

    return channels_last(rearrange, x, layout)


def pixel_shuffle(x: Value, block_size: int) -> Value:
    """`depth_to_space` of NHWC, for a depth that lists each channel's whole block in turn."""
    batch, rows, columns, depth = x.dims
    channels = _divided(_divided(depth, block_size), block_size)
    blocks = reshape(x, (batch, rows, columns, channels, block_size, block_size))
    shape = (batch, rows * block_size, columns * block_size, channels)
    return reshape(transpose(blocks, (0, 1, 4, 2, 5, 3)), shape)


def pixel_unshuffle(x: Value, block_size: int) -> Value:
    """The inverse of `pixel_shuffle`."""
    batch, height, width, channels = x.dims
    rows, columns = _divided(height, block_size), _divided(width, block_size)
    blocks = reshape(x, (batch, rows, block_size, columns, block_size, channels))
    shape = (batch, rows, columns, channels * block_size**2)
    return reshape(transpose(blocks, (0, 1, 3, 5, 2, 4)), shape)


@layer
def space_to_batch_nd(
    x: Value,
    block_shape: Sequence[int],
    padding: Pairs | None = None,
    *,
    layout: Layout = "NHWC",
    name: str | None = None,
) -> Value:
    count = len(block_shape)

    def rearrange(x: Value) -> Value:
        padded = x if padding is None else pad(x, [(0, 0), *as_pairs(padding, count, x), (0, 0)])
        batch, *spatial, channels = padded.dims
        outer = list(map(_divided, spatial, block_shape))
        pairs = [extent for pair in zip(outer, block_shape, strict=True) for extent in pair]
        blocks = transpose(reshape(padded, (batch, *pairs, channels)), _blocks_first(count))
        return reshape(blocks, (batch * product(block_shape), *outer, channels))

    return channels_last(rearrange, x, layout, count + 2)


@layer
def batch_to_space_nd(
    x: Value,
    block_shape: Sequence[int],
    crops: Pairs | None = None,
    *,
    layout: Layout = "NHWC",
    name: str | None = None,
) -> Value:
    count = len(block_shape)

    def rearrange(x: Value) -> Value:
        batch, *outer, channels = x.dims
        batch = functools.reduce(_divided, block_shape, batch)
        blocks = transpose(
            reshape(x, (*block_shape, batch, *outer, channels)), inverse(_blocks_first(count))
        )
        whole = reshape(blocks, (batch, *map(operator.mul, outer, block_shape), channels))
        if crops is None:
            return whole
        pairs = [(0, 0), *as_pairs(crops, count, x), (0, 0)]
        sizes = [dim - a - b for dim, (a, b) in zip(whole.dims, pairs, strict=True)]
        require(-1 not in sizes, "the crops are larger than the result")
        return indexing.slice(whole, [before for before, _ in pairs], sizes)

    return channels_last(rearrange, x, layout, count + 2)


def _blocks_first(count: int) -> tuple[int, ...]:
    """From (batch, outer, block, ..., channels) to (blocks, batch, outers, channels)."""
    return (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1)
