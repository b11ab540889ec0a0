"""Winograd's convolution along a sequence, for kernels of any length and dilation, of stride 1.

A *patch* is four outputs that lie one dilation apart. A kernel of more than five taps is cut into
*segments* of four. A patch's second segment then reads just what the next patch's first does, so
each patch is transformed once, and the products of all segments are summed before they are
interpolated. That takes about half of the direct convolution's multiplications.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.devices.kernels import winograd_points
from flowengine.devices.kernels.gemm import LINE, add_outer_product
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import Tile
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.sizes import Dim, ceil_div, minimum
from flowengine.ops.types import FLOAT32, Array

PATCH = 4  # outputs
SHORT_TILE = 2  # rows of the tile for a block's last few patches


@dataclass(frozen=True)
class Segments:
    """How a kernel's taps are cut into segments."""

    taps: int
    dilation: int

    @property
    def count(self) -> int:
        """The last may have one tap more than the others."""
        return math.ceil((self.taps - 1) / PATCH)

    @property
    def points(self) -> int:
        longest = max(min(self.taps, PATCH), self.taps - (self.count - 1) * PATCH)
        return PATCH + longest - 1

    @property
    def overhang(self) -> int:
        """How many patches further on a patch's last segment reads."""
        return (self.count - 1) * self.dilation

    def patches(self, outputs: Dim) -> Dim:
        """How many a sequence has, with the overhang."""
        steps = outputs // (PATCH * self.dilation)
        last = minimum(outputs - steps * (PATCH * self.dilation), self.dilation)
        return steps * self.dilation + last + self.overhang

    def transformed_weights(self, weights: Array) -> Array:
        """From (filters, ..., taps, channels) to (points * segments * channels, filters)."""
        one = winograd_points.filter_transform(self.points, self.points - PATCH + 1)
        transform = np.zeros((self.points, self.count, self.taps), FLOAT32)
        for tap in range(self.taps):
            segment = min(tap // PATCH, self.count - 1)
            transform[:, segment, tap] = one[:, tap - segment * PATCH]
        by_tap = np.moveaxis(weights, 0, -1).reshape(self.taps, -1)
        matrix: Array = transform.reshape(-1, self.taps) @ by_tap
        return matrix.reshape(-1, len(weights))


@dataclass(frozen=True)
class SequenceWinograd(Kernel):
    """An item computes a block of patches, for some panels of the filters, in its workspace.

    Patches are numbered by sequence, then by their first output. Each sequence ends with an
    overhang of patches that are only read. The pointers are x, the packed weights, then the
    writer's.
    """

    segments: Segments
    sequences: Dim
    length: Dim  # of x
    outputs: Dim  # of each sequence
    patches: Dim  # likewise, with the overhang
    padding: Dim  # before it
    channels: int
    filters: int
    tile: Tile
    slots: int  # the most patches in a block. The tile's height and SHORT_TILE divide it
    panels: Dim  # for each item
    writer: Writer

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.segments.points * (self._input_pitch + self._product_pitch)

    @property
    def _input_pitch(self) -> int:
        """From one point's matrix to the next. Padding keeps them in different cache sets."""
        return (self.slots + self.segments.overhang) * self.channels + LINE

    @property
    def _product_pitch(self) -> int:
        return self.slots * self.tile.width + LINE

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.sequences * self.patches, self.slots)

    def items(self, target: Target) -> Dim:
        panels = math.ceil(self.filters / self.tile.width)
        return self.blocks * ((panels + self.panels - 1) // self.panels)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        x, weights, *outputs = pointers
        segments, tile = self.segments, self.tile
        given, found = (
            k.workspace(segments.points * n) for n in (self._input_pitch, self._product_pitch)
        )
        # The blocks are made equal, to within one tile, since few of them may share the threads.
        patches = k.var(k.size(self.sequences) * k.size(self.patches))
        blocks = (patches + (self.slots - 1)) // self.slots
        tiles = (patches + (tile.height - 1)) // tile.height
        share, block = unravel(item, [blocks])
        first, end = (n * tiles // blocks * tile.height for n in (block, block + 1))
        count = k.minimum(end, patches - segments.overhang) - first
        with k.when(count > 0):
            for slot in k.range(count + (count & 1) + segments.overhang):
                self._evaluate(k, first + slot, x, given + slot * self.channels)
            corner = self._locate(k, first // segments.dilation * segments.dilation)
            panel_size = segments.points * segments.count * self.channels * tile.width
            panels = k.size(self.panels)
            last = k.minimum((share + 1) * panels, math.ceil(self.filters / tile.width))
            for panel in k.range(share * panels, last):
                left = panel * tile.width
                for done in self._multiply(k, count, given, weights + panel * panel_size, found):
                    self._prefetch(k, corner, done, left, x, outputs)
                for slot in k.range(count):
                    products = found + slot * tile.width
                    self._interpolate(k, first + slot, left, products, outputs)

    def _locate(self, k: Builder, patch: Var) -> tuple[Var, Var]:
        """A patch's sequence, and its first output there."""
        dilation = self.segments.dilation
        sequence, number = unravel(patch, [k.size(self.patches)])
        step, phase = unravel(number, [dilation])
        return sequence, step * (PATCH * dilation) + phase

    def _evaluate(self, k: Builder, patch: Var, x: Pointer, slot: Pointer) -> None:
        """Emits the input transform of one patch, into its slot in each point's matrix."""
        sequence, start = self._locate(k, patch)
        length, start = k.size(self.length), start - k.size(self.padding)
        x += (sequence * length + start) * self.channels
        offsets = [n * self.segments.dilation for n in range(self.segments.points)]
        is_real = sequence < k.size(self.sequences)
        is_inside = [is_real & (start + n >= 0) & (start + n < length) for n in offsets]
        for channel, count in k.vectors(self.channels):
            cells = [k.cell(0, FLOAT32, k.lanes) for _ in offsets]
            for cell, offset, condition in zip(cells, offsets, is_inside, strict=True):
                with k.when(condition):
                    cell.set(x.load(offset * self.channels + channel, k.lanes, count))
            for point, value in enumerate(winograd_points.evaluate([c.get() for c in cells])):
                slot.store(point * self._input_pitch + channel, value, count)

    def _multiply(
        self, k: Builder, rows: Var, given: Pointer, panel: Pointer, found: Pointer
    ) -> Iterator[Var]:
        """Emits each point's product with one panel. Its tiles take turns to fetch the next's.

        Before each whole tile it yields how many rows have been multiplied, over all points.
        """
        tile, segments, channels = self.tile, self.segments, self.channels
        depth, lines = segments.count * channels, math.ceil(tile.width / LINE)

        def multiply_tile(point: Var, top: Var, height: int) -> None:
            a = given + (point * self._input_pitch + top * channels)
            b = panel + point * (depth * tile.width)
            ahead = b + depth * tile.width + top // tile.height % lines * (depth * LINE)
            sums = [[k.cell(0, FLOAT32, k.lanes) for _ in tile.columns] for _ in range(height)]
            for segment, channel in k.nested([(0, segments.count), (0, channels)]):
                step = segment * channels + channel
                k.prefetch(ahead + step * LINE)
                column = a + (segment * (segments.dilation * channels) + channel)
                row = [b.load(step * tile.width + j, k.lanes) for j in tile.columns]
                add_outer_product(k, sums, [column + i * channels for i in range(height)], row)
            corner = found + (point * self._product_pitch + top * tile.width)
            for i, row_sums in enumerate(sums):
                for j, total in zip(tile.columns, row_sums, strict=True):
                    corner.store(i * tile.width + j, total.get())

        whole = rows // tile.height * tile.height
        for point in k.range(segments.points):
            for top in k.range(0, whole, tile.height):
                yield point * whole + top
                multiply_tile(point, top, tile.height)
            for top in k.range(whole, rows, SHORT_TILE):
                multiply_tile(point, top, SHORT_TILE)

    def _prefetch(
        self,
        k: Builder,
        corner: tuple[Var, Var],
        done: Var,
        left: Var,
        x: Pointer,
        outputs: Sequence[Pointer],
    ) -> None:
        """Fetches a few rows of the next block's x, and of this block's outputs and their operands.

        The transforms have too little arithmetic to hide those loads behind. `corner` is the
        block's sequence and first output.
        """
        sequence, start = corner
        steps = zip(self.writer.steps, self.writer.rows.strides, strict=True)
        streams = [n for n, (step, rows) in enumerate(steps) if step == 1 and rows[-1] != 0]
        for n in k.range(start + done, start + done + self.tile.height):
            ahead = x + (sequence * k.size(self.length) + n + PATCH * self.slots) * self.channels
            for channel in k.range(0, self.channels, LINE):
                k.prefetch(ahead + channel)
            row = self.writer.row(k, outputs, sequence * k.size(self.outputs) + n)
            for stream, column in itertools.product(streams, range(0, self.tile.width, LINE)):
                k.prefetch(row.pointers[stream] + (left + column))

    def _interpolate(
        self, k: Builder, patch: Var, left: Var, slot: Pointer, outputs: Sequence[Pointer]
    ) -> None:
        """Emits the output transform of one patch and one panel, followed by the epilogue."""
        tile, dilation, length = self.tile, self.segments.dilation, k.size(self.outputs)
        cells = k.array(FLOAT32, PATCH * tile.width)  # so that the epilogue is emitted once
        for column in k.range(0, tile.width, k.lanes):
            places = (n * self._product_pitch + column for n in range(self.segments.points))
            products = [slot.load(place, k.lanes) for place in places]
            for n, value in enumerate(winograd_points.interpolate(PATCH, products)):
                cells.store(n * tile.width + column, value)

        sequence, start = self._locate(k, patch)
        for number in k.range(PATCH):
            with k.when(start + number * dilation < length):
                row = self.writer.row(k, outputs, sequence * length + start + number * dilation)
                for column in k.range(0, tile.width, k.lanes):
                    for count in k.vector_at(left + column, self.filters):
                        value = cells.load(number * tile.width + column, k.lanes)
                        row.write(left + column, count, value)
