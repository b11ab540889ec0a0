"""Winograd's convolution, for 3 x 3 kernels of stride 1.

The picture is cut into patches that each give m x m outputs. A patch and the kernel are evaluated
as polynomials at (m + 2)² points, where the convolution is one matrix product for each point, and
the outputs are interpolated back. With m = 4 that takes a quarter of the multiplications.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from flowengine.devices.kernels import winograd_points
from flowengine.devices.kernels.gemm import LINE, Gemm
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Count, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate
from flowengine.ops.types import FLOAT32, Array

SIZES = 2, 4  # the values of m


def transformed_weights(weights: Array, size: int) -> Array:
    """From (filters, 3, 3, channels) to a (channels, filters) matrix for each point."""
    along_axis = winograd_points.filter_transform(size + 2, 3)
    filters, _, _, channels = weights.shape
    taps = weights.transpose(1, 2, 3, 0).reshape(9, -1)
    matrices: Array = np.kron(along_axis, along_axis).astype(FLOAT32) @ taps
    return matrices.reshape(-1, channels, filters)


def _both_ways(
    function: Callable[[Sequence[Var]], list[Var]], side: int, load: Callable[[int, int], Var]
) -> list[list[Var]]:
    """Applies a function along each row of a square, and then down. The result is by columns."""
    rows = [function([load(i, j) for j in range(side)]) for i in range(side)]
    return [function(column) for column in zip(*rows, strict=True)]


def plane(slots: Dim, width: Dim) -> Dim:
    """The stride between two points' matrices. Padding keeps them in different cache sets."""
    return slots * width + LINE


@dataclass(frozen=True)
class Patches:
    """How a picture is divided into Winograd patches, and the code that transforms one patch."""

    size: int  # m
    source: Dims
    result: Dims
    padding: Dims  # above, and to the left
    slots: Dim  # patches in a matrix

    @property
    def side(self) -> int:
        return self.size + 2

    @property
    def count(self) -> Dim:
        batch, height, width, _ = self.result
        return batch * ceil_div(height, self.size) * ceil_div(width, self.size)

    def extents(self, k: Builder) -> list[Index]:
        batch, height, width, _ = map(k.size, self.result)
        return [batch, *((extent + (self.size - 1)) // self.size for extent in (height, width))]

    def corner(self, k: Builder, number: Var) -> tuple[Var, Var, Var]:
        """The image, and the first output's row and column."""
        image, down, across = unravel(number, self.extents(k)[1:])
        return image, down * self.size, across * self.size

    def pixels(self, k: Builder, number: Var, x: Pointer) -> Pointer:
        """Where a patch's first input is, or would be if it is padding."""
        _, height, width, channels = map(k.size, self.source)
        image, top, left = self.corner(k, number)
        above, before = map(k.size, self.padding)
        return x + ((image * height + top - above) * width + left - before) * channels

    def pitch(self, k: Builder, width: Index) -> Index:
        return k.size(self.slots) * width + LINE

    def evaluate(self, k: Builder, number: Var, x: Pointer, slot: Pointer) -> None:
        """Emits the input transform of one patch, into its slot in each point's matrix."""
        _, height, width, channels = map(k.size, self.source)
        _, top, left = self.corner(k, number)
        rows, columns = (
            [first + (n - k.size(pad)) for n in range(self.side)]
            for first, pad in zip((top, left), self.padding, strict=True)
        )
        x = self.pixels(k, number, x)
        has_row = [(row >= 0) & (row < height) for row in rows]
        has_column = [(column >= 0) & (column < width) for column in columns]

        def transform(channel: Var, count: Count) -> None:
            def load(i: int, j: int) -> Var:
                cell = k.cell(0, FLOAT32, k.lanes)
                with k.when(has_row[i] & has_column[j]):
                    cell.set(x.load((i * width + j) * channels + channel, k.lanes, count))
                return cell.get()

            for j, column in enumerate(_both_ways(winograd_points.evaluate, self.side, load)):
                for i, value in enumerate(column):
                    slot.store(
                        (i * self.side + j) * self.pitch(k, channels) + channel, value, count
                    )

        for channel, count in k.vectors(channels):
            transform(channel, count)

    def interpolate(
        self, k: Builder, number: Var, slot: Pointer, writer: Writer, outputs: Sequence[Pointer]
    ) -> None:
        """Emits the output transform of one patch, followed by the epilogue."""
        _, height, width, filters = map(k.size, self.result)
        image, top, left = self.corner(k, number)
        inside = [
            (0, k.minimum(n - first, self.size)) for n, first in ((height, top), (width, left))
        ]
        cells = k.array(FLOAT32, self.size**2 * k.lanes)  # so that the epilogue is emitted once

        def transform(channel: Var, count: Count) -> None:
            def load(i: int, j: int) -> Var:
                at = (i * self.side + j) * self.pitch(k, filters) + channel
                return slot.load(at, k.lanes, count)

            along_axis = partial(winograd_points.interpolate, self.size)
            for j, column in enumerate(_both_ways(along_axis, self.side, load)):
                for i, value in enumerate(column):
                    cells.store((i * self.size + j) * k.lanes, value)
            for row, across in k.nested(inside):
                pixel = (image * height + top + row) * width + left + across
                value = cells.load((row * self.size + across) * k.lanes, k.lanes)
                writer.row(k, outputs, pixel).write(channel, count, value)

        for channel, count in k.vectors(filters):
            transform(channel, count)


@dataclass(frozen=True)
class InputTransform(Kernel):
    """Winograd's first phase as a kernel of its own. An item transforms one patch of the input.

    The pointers are the points' matrices, and x.
    """

    patches: Patches

    def items(self, target: Target) -> Dim:
        return self.patches.count

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        matrices, x = pointers
        self.patches.evaluate(k, item, x, matrices + item * k.size(self.patches.source[-1]))


@dataclass(frozen=True)
class OutputTransform(Kernel):
    """Winograd's last phase as a kernel of its own. An item computes one patch of the output.

    The pointers are the points' products, then the writer's.
    """

    patches: Patches
    writer: Writer

    def items(self, target: Target) -> Dim:
        return self.patches.count

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        slot = pointers[0] + item * k.size(self.patches.result[-1])
        self.patches.interpolate(k, item, slot, self.writer, pointers[1:])


@dataclass(frozen=True)
class BlockedWinograd(Kernel):
    """All three of Winograd's phases in one kernel: input transform, GEMM and output transform.

    An item is a block of patches that stays in the cache. The pointers are x, the packed weights,
    then the writer's.
    """

    patches: Patches
    products: Gemm
    writer: Writer

    def items(self, target: Target) -> Dim:
        return (self.patches.count + self.patches.slots - 1) // self.patches.slots

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        x, weights, *outputs = pointers
        patches, slots = self.patches, k.size(self.patches.slots)
        channels, filters = k.size(patches.source[-1]), k.size(patches.result[-1])
        given, found = (
            k.workspace(patches.side**2 * patches.pitch(k, n)) for n in (channels, filters)
        )
        first, last = item * slots, math.prod(patches.extents(k)) - 1
        for slot in k.range(slots):  # those past the end repeat the last
            patches.evaluate(k, k.minimum(first + slot, last), x, given + slot * channels)
        ahead = patches.pixels(k, k.minimum(first + slots, last), x)
        self.products.emit_all(k, [given, weights, found], partial(self._prefetch, k, ahead))
        for slot in k.range(k.minimum(last + 1 - first, slots)):
            patches.interpolate(k, first + slot, found + slot * filters, self.writer, outputs)

    def _prefetch(self, k: Builder, pixels: Pointer, tile: Var) -> None:
        """Each tile of the products fetches a part of the next block's input."""
        patches, (_, _, width, channels) = self.patches, self.patches.source
        lines = evaluate(ceil_div(patches.slots * patches.size * channels, LINE), {})
        each = math.ceil(lines * patches.side / evaluate(self.products.items(k.target), {}))
        for n in k.range(tile * each, (tile + 1) * each):
            line, row = unravel(n, [patches.side])
            k.prefetch(pixels + (row * k.size(width) * k.size(channels) + line * LINE))
