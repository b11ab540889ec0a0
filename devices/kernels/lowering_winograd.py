"""Decides whether a convolution gains from Winograd's method, and in which form."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from flowengine.devices.kernels import winograd
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.indexing import Grid
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.lowering_int16 import int16_share
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import Product, Tile, Tiler, step_cycles
from flowengine.devices.kernels.winograd import Patches
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.dense import Conv
from flowengine.ops.formula import Formula
from flowengine.ops.graph import MOVE_COST, Value
from flowengine.ops.sizes import Dim, known_divisor, product
from flowengine.ops.types import FLOAT32, TensorType

# Costs are in multiply-adds.
WEIGHT_COST = 14  # to fetch a weight from memory, which the arithmetic can hide
_TRANSFORM_COST = 8  # to transform one channel at one point, in either direction
WORTHWHILE = 0.85  # Winograd is used below this share of the direct convolution's cost
_TYPICAL_SIDE = 40  # stands in for a picture's open extent
_BLOCK_SLOTS = range(12, 33)  # patches: fewer reuse a weight too seldom, more overflow the cache
_LEAST_BLOCKS = 4  # for the threads to share


def _typical_count(y: Value, size: int) -> int:
    batch, *sides, _ = y.dims
    extents = (side if isinstance(side, int) else _TYPICAL_SIDE for side in sides)
    return max(known_divisor(batch), 1) * math.prod(math.ceil(side / size) for side in extents)


def patch_size(op: Conv, x: Value, weights: Value, y: Value, target: Target) -> int | None:
    """The m of the cheapest F(m x m, 3 x 3), or None if the direct convolution should be used."""
    window, data = op.window, weights.storage.data
    fits = (window.kernel, window.strides, window.dilations, op.groups) == (
        (3, 3),
        (1, 1),
        (1, 1),
        1,
    )
    channels, filters = x.dims[-1], y.dims[-1]
    is_allowed = op.allow_winograd and not op.order and target.workspace
    if not (fits and is_allowed and data is not None and data.dtype == FLOAT32):
        return None
    if not (isinstance(channels, int) and isinstance(filters, int)):
        return None
    depth, width = (math.ceil(n / target.lanes) * target.lanes for n in (channels, filters))

    def cost(size: int) -> float:
        count = _typical_count(y, size)
        each = (
            channels * width * max(count, WEIGHT_COST) + _TRANSFORM_COST * (depth + width) * count
        )
        return (size + 2) ** 2 * each

    best = min(winograd.SIZES, key=cost)
    direct: float = 9 * channels * width * max(_typical_count(y, 1), WEIGHT_COST)
    if op.allow_16_bits and target.gains_from_int16:
        direct *= min(int16_share((3, 3 * channels), filters, target), 1)
    return best if cost(best) < WORTHWHILE * direct else None


def winograd_calls(
    op: Conv,
    size: int,
    tensors: Sequence[Value],
    writer: Writer,
    target: Target,
    tiler: Tiler,
    packed: Callable[[int], Value],
) -> list[Call]:
    """One blocked kernel if a block fits the workspace, or else a kernel for each of three phases.

    `tensors` are x, then the writer's. `packed` gives the weights in panels of a given width.
    """
    x, y, *_ = tensors
    channels, filters, points = x.dims[-1], y.dims[-1], (size + 2) ** 2
    patches = Patches(size, x.dims, y.dims, tuple(before for before, _ in op.window.padding), 0)
    count = _typical_count(y, size)

    def best_tile(rows: int) -> Tile:
        return next(iter(tiler(Product(FLOAT32, points, rows, (channels,), filters))))

    def products(slots: Dim, tile: Tile) -> tuple[Gemm, Value]:
        weights = packed(tile.width)
        batch = Grid.merged(
            (points,), (winograd.plane(slots, channels),), (product(weights.dims[1:]),)
        )
        strides = winograd.plane(slots, filters), filters, 1
        plain = Writer.over(Formula((FLOAT32,)), (points, slots, filters), strides)
        return Gemm(
            tile, batch, Grid.merged((slots,), (channels,)), (), (), channels, plain
        ), weights

    def bytes_for(slots: int) -> int:
        floats = points * (winograd.plane(slots, channels) + winograd.plane(slots, filters))
        return 4 * known_divisor(floats)

    def cycles(slots: int) -> float:
        tile = best_tile(slots)
        blocks = Product(FLOAT32, math.ceil(count / slots), slots, (channels,), filters).blocks(
            tile
        )
        return blocks * step_cycles(target, tile, tile.height * tile.vectors)

    choices = [
        n for n in _BLOCK_SLOTS if bytes_for(n) <= target.workspace and n * _LEAST_BLOCKS <= count
    ]
    if choices:
        slots = min(reversed(choices), key=cycles)
        gemm, weights = products(slots, best_tile(slots))
        kernel = winograd.BlockedWinograd(replace(patches, slots=slots), gemm, writer)
        return [Call(kernel, x, weights, *tensors[1:])]

    patches = replace(patches, slots=patches.count)
    gemm, weights = products(patches.count, best_tile(count))
    given, found = (
        Value("scratch", TensorType(FLOAT32, (points, winograd.plane(patches.count, width))))
        for width in (channels, filters)
    )
    return [
        Call(winograd.InputTransform(patches), given, x),
        Call(gemm, given, weights, found, work=2 * channels * found.type.size),
        Call(
            winograd.OutputTransform(patches, writer),
            found,
            *tensors[1:],
            work=MOVE_COST * found.type.size,
        ),
    ]
