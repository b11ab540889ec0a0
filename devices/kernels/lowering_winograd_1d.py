"""Decides whether a convolution along a sequence gains from Winograd's method, and its blocks."""

import math
from dataclasses import replace

from flowengine.devices.kernels.lowering_winograd import WEIGHT_COST, WORTHWHILE
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import Product, Tiler
from flowengine.devices.kernels.winograd_1d import SHORT_TILE, Segments, SequenceWinograd
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.dense import Conv
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Dim, evaluate, known_divisor, maximum, minimum, names_in, product
from flowengine.ops.types import FLOAT32

# Costs are in multiply-adds.
_TRANSFORM_COST = 6  # to transform one channel at one point, in either direction
_TYPICAL_SIZE = 512  # stands in for a named size, so a sequence after strides counts as short
_MOST_SLOTS = 48  # patches in a block: more reuse each weight more, but leave fewer items to share
_LEAST_ITEMS = 12  # for the threads to share
_LEAST_FILTERS = 64  # in an item: with fewer, repeating the input's transform would cost too much
_LEAST_USES = 256  # multiplications of each transformed input, before another item repeats it


def sequence_winograd(
    op: Conv, x: Value, weights: Value, y: Value, writer: Writer, target: Target, tiler: Tiler
) -> SequenceWinograd | None:
    """The kernel, or None if the direct convolution should be used.

    Each row of a picture counts as a sequence, if the kernel is one pixel high. It is preferred to
    16-bit integers too, which are about as fast on many channels, and slower on few.
    """
    window, data = op.window, weights.storage.data
    if not (op.allow_winograd and op.groups == 1 and not op.order and target.workspace):
        return None
    if data is None or data.dtype != FLOAT32 or not window.is_along_rows:
        return None
    filters, channels = weights.dims[0], weights.dims[-1]
    if not (isinstance(channels, int) and isinstance(filters, int)):
        return None

    segments = Segments(window.kernel[-1], window.dilations[-1])
    depth, columns = segments.count * channels, max(filters, target.lanes)  # for whole vectors
    tiles = tiler(Product(FLOAT32, segments.points, _MOST_SLOTS, (depth,), columns))
    tile = next(t for t in tiles if t.lanes == target.lanes and t.height % SHORT_TILE == 0)
    kernel = SequenceWinograd(
        segments,
        sequences=product(x.dims[:-2]),
        length=x.dims[-2],
        outputs=y.dims[-2],
        patches=segments.patches(y.dims[-2]),
        padding=window.padding[-1][0],
        channels=channels,
        filters=filters,
        tile=tile,
        slots=_MOST_SLOTS // tile.height * tile.height,
        panels=math.ceil(min(_LEAST_USES / segments.count, filters) / tile.width),
        writer=writer,
    )
    while kernel.slots and kernel.workspace_bytes > target.workspace:
        kernel = replace(kernel, slots=kernel.slots - tile.height)
    if not kernel.slots:
        return None
    # A short sequence has few blocks, so its items take fewer panels each.
    spare = kernel.blocks * math.ceil(filters / tile.width) // _LEAST_ITEMS
    least = math.ceil(_LEAST_FILTERS / tile.width)
    kernel = replace(kernel, panels=minimum(maximum(spare, least), kernel.panels))
    return kernel if _share_of_direct(kernel, target) < WORTHWHILE else None


def _typical(extent: Dim) -> int:
    return evaluate(extent, dict.fromkeys(names_in(extent), _TYPICAL_SIZE))


def _share_of_direct(kernel: SequenceWinograd, target: Target) -> float:
    """The kernel's cost, as a share of the direct convolution's in float32."""
    segments, channels = kernel.segments, kernel.channels
    sequences = max(known_divisor(kernel.sequences), 1)
    outputs = _typical(kernel.outputs)
    patches = max(sequences * evaluate(segments.patches(outputs), {}) - segments.overhang, 1)
    blocks = math.ceil(patches / kernel.slots)
    depth, width = (math.ceil(n / target.lanes) for n in (channels, kernel.filters))
    shares = math.ceil(kernel.filters / (_typical(kernel.panels) * kernel.tile.width))

    products = segments.count * channels * width * max(patches, blocks * WEIGHT_COST)
    transforms = shares * depth * (patches + blocks * segments.overhang) + width * patches
    direct = segments.taps * channels * width * max(sequences * outputs, WEIGHT_COST)
    return segments.points * (products + _TRANSFORM_COST * transforms) / max(direct, 1)
