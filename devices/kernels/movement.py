"""Kernels that touch each element once: strided maps, padding and transposing."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from flowengine.devices.kernels.functions import length_of
from flowengine.devices.kernels.indexing import Grid, split_spans, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var, is_near
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.writer import Row, Writer
from flowengine.ops.formula import Formula, Literal
from flowengine.ops.sizes import Dim, Dims, ceil_div, product
from flowengine.ops.types import BOOL, INT32
from flowengine.ops.window import Padding

# Addressing a row this short costs more than processing it, so a longer axis becomes the row.
_SHORT_ROW = 4
_LONGEST_UNROLLED = 64  # instructions in a formula that is repeated for each element of such a row


@dataclass(frozen=True)
class Map(Kernel):
    """The elementwise kernel: applies a formula to strided tensors.

    With an empty formula it is a strided copy, which transposes, slices, broadcasts or
    concatenates.
    """

    writer: Writer
    # A short last axis is unrolled, and its results are interleaved. These are its extent, and
    # each tensor's stride along it.
    unrolled: int = 1
    unrolled_strides: Dims = ()

    has_bounded_indices = True

    @staticmethod
    def over(formula: Formula, dims: Dims, *strides: Dims) -> "Map":
        """`strides` are the output's, then each operand's."""
        grid = Grid.merged(dims, *strides)
        axes, last = [grid.extents, *grid.strides], grid.extents[-1]
        if len(grid.extents) == 1 or not _is_short(last) or _is_short(grid.extents[-2]):
            return Map(Writer.over(formula, *axes))
        if grid.strides[0][-2:] == (last, 1) and length_of(formula) <= _LONGEST_UNROLLED:
            writer = Writer.over(formula, *(each[:-1] for each in axes))
            return Map(writer, last, tuple(each[-1] for each in grid.strides))
        return Map(Writer.over(formula, *((*each[:-2], each[-1], each[-2]) for each in axes)))

    def items(self, target: Target) -> Dim:
        return self.writer.rows.size * ceil_div(self.writer.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        steps, width = self.writer.steps, k.size(self.writer.width)
        number, span = split_spans(item, width)
        row = self.writer.row(k, pointers, number)
        if self.unrolled > 1:
            self._emit_interleaved(k, row, span)
            return
        # Gathering a vector pays only if something is computed from it.
        only_moves = not self.writer.formula.steps and not is_near(steps[1])
        lanes = 1 if steps[0] != 1 or only_moves else k.lanes
        for column, count in k.vectors(width, span, lanes):
            row.write(column, count, lanes=lanes)

    def _emit_interleaved(self, k: Builder, row: Row, span: Var) -> None:
        def part(number: Index) -> Row:
            moved = zip(row.pointers, map(k.size, self.unrolled_strides), strict=True)
            return replace(row, pointers=[pointer + number * stride for pointer, stride in moved])

        for column, count in k.vectors(k.size(self.writer.width), span):
            if count is None:
                results = [part(n).compute(column, None) for n in range(self.unrolled)]
                for n, vector in enumerate(k.interleaved(results)):
                    row.pointers[0].store(column * self.unrolled + n * k.lanes, vector)
            else:
                for lane, number in k.nested([(0, count), (0, self.unrolled)]):
                    part(number).write(column + lane, None, lanes=1)


def _is_short(extent: Dim) -> TypeGuard[int]:
    return isinstance(extent, int) and extent <= _SHORT_ROW


@dataclass(frozen=True)
class PadKernel(Kernel):
    """The kernel for Pad: copies a tensor into a larger one, and sets the rest to `fill`."""

    inner: Dims
    outer: Dims
    before: Dims
    fill: Literal

    has_bounded_indices = True

    @staticmethod
    def over(dims: Dims, padding: Padding, fill: Literal) -> "PadKernel":
        """Trailing axes without padding join the axis before them, to make long rows."""
        last = max((axis for axis, pads in enumerate(padding) if pads != (0, 0)), default=0)
        dims, padding, unit = dims or (1,), padding or ((0, 0),), product(dims[last + 1 :])
        inner = (*dims[:last], dims[last] * unit)
        pads = (*padding[:last], (padding[last][0] * unit, padding[last][1] * unit))
        outer = tuple(dim + a + b for dim, (a, b) in zip(inner, pads, strict=True))
        return PadKernel((1, *inner), (1, *outer), (0, *(a for a, _ in pads)), fill)

    def items(self, target: Target) -> Dim:
        return product(self.outer[:-1]) * ceil_div(self.outer[-1], target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x = pointers
        *extents, width = map(k.size, self.outer)
        row, span = split_spans(item, width)
        inside, source = k.var(True, BOOL), k.var(0)
        for axis, index in enumerate(unravel(row, extents[1:])):
            index, extent = index - k.size(self.before[axis]), k.size(self.inner[axis])
            inside = inside & (index >= 0) & (index < extent)
            source = source * extent + index

        target, left = output + row * width, k.size(self.before[-1])
        fill = k.var(self.fill.value.item(), output.dtype, k.lanes)
        first, end = span * k.target.span, k.minimum((span + 1) * k.target.span, width)
        start = k.select(inside, k.minimum(k.maximum(first, left), end), end)
        stop = k.maximum(k.minimum(end, left + k.size(self.inner[-1])), start)
        x += source * k.size(self.inner[-1]) - left
        for low, high in ((first, start), (stop, end)):
            for column, count in k.vectors(high - low):
                target.store(low + column, fill, count)
        for column, count in k.vectors(stop - start):
            target.store(start + column, x.load(start + column, k.lanes, count), count)


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """A transpose that moves the last axis. Each item transposes one square block in registers."""

    others: Grid  # the output's strides, and the input's
    rows: Dim  # of the output. This axis is the input's last
    width: Dim
    output_pitch: Dim  # between rows
    input_pitch: Dim  # between what become columns

    def items(self, target: Target) -> Dim:
        return (
            self.others.size
            * ceil_div(self.rows, target.lanes)
            * ceil_div(self.width, target.lanes)
        )

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        rows, width = k.size(self.rows), k.size(self.width)
        squares = [(extent + (k.lanes - 1)) // k.lanes for extent in (rows, width)]
        matrix, down, across = unravel(item, squares)
        output, x = map(operator.add, pointers, self.others.offsets(k, matrix))
        top, left = down * k.lanes, across * k.lanes
        # Columns past the end repeat the last, and are not stored.
        starts = [k.minimum(left + n, width - 1) * k.size(self.input_pitch) for n in range(k.lanes)]
        lines = [k.cell(0, x.dtype, k.lanes) for _ in starts]
        for count in k.vector_at(top, rows):
            for line, start in zip(lines, starts, strict=True):
                line.set(x.load(start + top, k.lanes, count))
        square = k.transposed([line.get() for line in lines])
        for count in k.vector_at(left, width):
            for n, vector in enumerate(square):
                with k.when(top + n < rows):
                    output.store((top + n) * k.size(self.output_pitch) + left, vector, count)


@dataclass(frozen=True)
class ShapeKernel(Kernel):
    """The kernel for Shape: writes the run-time values of `dims` into a tensor."""

    dims: Dims

    def items(self, target: Target) -> Dim:
        return 1

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        for position, dim in enumerate(self.dims):
            pointers[0].store(position, k.var(k.size(dim)))


@dataclass(frozen=True)
class IotaKernel(Kernel):
    """The kernel for Iota: writes 0, 1, 2 and so on."""

    count: Dim

    def items(self, target: Target) -> Dim:
        return ceil_div(self.count, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        for column, count in k.vectors(k.size(self.count), item):
            pointers[0].store(
                column, k.lane_numbers(INT32, k.lanes) + k.convert(column, INT32), count
            )
