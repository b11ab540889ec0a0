"""Kernels that touch each element once: strided maps, padding and gathering."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.functions import cast
from flowengine.devices.kernels.indexing import Grid, split_spans, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Target, Var
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.formula import Formula, Literal
from flowengine.ops.sizes import Dim, Dims, ceil_div, product
from flowengine.ops.types import BOOL, INT64
from flowengine.ops.window import Padding

# Addressing a row this short costs more than processing it, so a longer axis becomes the row.
_SHORT_ROW = 4
_FEW_TAPS = 4  # up to this many rows are addressed once for an item, not for each vector


@dataclass(frozen=True)
class Map(Kernel):
    """The elementwise kernel: applies a formula to strided tensors.

    With an empty formula it is a strided copy, which transposes, slices, broadcasts or
    concatenates.
    """

    writer: Writer

    @staticmethod
    def over(formula: Formula, dims: Dims, *strides: Dims) -> "Map":
        """`strides` are the output's, then each operand's."""
        grid = Grid.merged(dims, *strides)
        axes = [grid.extents, *grid.strides]
        if (
            len(grid.extents) > 1
            and _is_short(grid.extents[-1])
            and not _is_short(grid.extents[-2])
        ):
            axes = [(*each[:-2], each[-1], each[-2]) for each in axes]
        return Map(Writer.over(formula, *axes))

    def items(self, target: Target) -> Dim:
        return self.writer.rows.size * ceil_div(self.writer.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        steps, width = self.writer.steps, k.size(self.writer.width)
        # Collecting strided elements into a vector pays only if something is computed from it.
        only_moves = not self.writer.formula.steps and steps[1] not in (0, 1)
        lanes = 1 if steps[0] != 1 or only_moves else k.lanes
        number, span = split_spans(item, width)
        row = self.writer.row(k, pointers, number)
        for column, count in k.vectors(width, span, lanes):
            row.write(column, count, lanes=lanes)


def _is_short(extent: Dim) -> bool:
    return isinstance(extent, int) and extent <= _SHORT_ROW


@dataclass(frozen=True)
class PadKernel(Kernel):
    """The kernel for Pad: copies a tensor into a larger one, and sets the rest to `fill`."""

    inner: Dims
    outer: Dims
    before: Dims
    fill: Literal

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


def _checked(given: Var, extent: Index, status: Pointer) -> Var:
    """Indices counted from the front. One that is out of range becomes 0.

    The first such index is reported in two status words: a flag, and the index itself.
    """
    k, given = given.k, cast(given, INT64)

    def is_bad(index: Var) -> Var:
        return (index < -extent) | (index >= extent)

    with k.when(k.any(is_bad(given))):
        lanes = k.array(INT64, given.lanes)
        lanes.store(0, given)
        for lane in k.range(given.lanes):
            with k.when(is_bad(lanes.load(lane))):  # noqa: SIM117
                with k.when(k.is_first_to_raise(status)):
                    status.store(1, lanes.load(lane))
    return k.select(is_bad(given), 0, k.select(given < 0, given + extent, given))


@dataclass(frozen=True)
class CheckIndicesKernel(Kernel):
    """The kernel for CheckIndices."""

    count: Dim
    extent: Dim

    def items(self, target: Target) -> Dim:
        return ceil_div(self.count, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, indices, status = pointers
        for column, count in k.vectors(k.size(self.count), item):
            given = indices.load(column, k.lanes, count)
            output.store(column, _checked(given, k.size(self.extent), status), count)


@dataclass(frozen=True)
class GatherKernel(Kernel):
    """The kernel for Gather: picks rows of (outer, extent, width) to give (outer, picks, width).

    Its vectors run along a row, or across the picks if a row is one element.
    """

    outer: Dim
    extent: Dim
    picks: Dim
    width: Dim

    def items(self, target: Target) -> Dim:
        if self.width == 1:
            return self.outer * ceil_div(self.picks, target.span)
        return self.outer * self.picks * ceil_div(self.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, indices, status = pointers
        extent, picks, width = map(k.size, (self.extent, self.picks, self.width))
        has_entries = k.var(extent) > 0
        if self.width == 1:
            outer, span = split_spans(item, picks)
            for pick, count in k.vectors(picks, span):
                places = _checked(indices.load(pick, k.lanes, count), extent, status)
                with k.when(has_entries):
                    output.store(outer * picks + pick, (x + outer * extent).gather(places), count)
            return
        row, span = split_spans(item, width)
        outer, pick = unravel(row, [picks])
        source = x + (outer * extent + _checked(indices.load(pick), extent, status)) * width
        with k.when(has_entries):
            for column, count in k.vectors(width, span):
                output.store(row * width + column, source.load(column, k.lanes, count), count)


@dataclass(frozen=True)
class BlendKernel(Kernel):
    """The kernel for Blend, which resizes one axis: an output row is a weighted sum of input rows.

    It turns (outer, extent, width) into (outer, picks, width), reading `taps` rows for each pick.
    """

    outer: Dim
    extent: Dim
    picks: Dim
    width: Dim
    taps: Dim

    def items(self, target: Target) -> Dim:
        return self.outer * self.picks * ceil_div(self.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, places, weights = pointers
        extent, picks, width, taps = map(k.size, (self.extent, self.picks, self.width, self.taps))
        row, span = split_spans(item, width)
        outer, pick = unravel(row, [picks])

        def source(tap: Index) -> tuple[Pointer, Var]:
            place = cast(places.load(tap * picks + pick), INT64)
            start = outer * extent + k.maximum(k.minimum(place, extent - 1), 0)
            return x + start * width, weights.load(tap * picks + pick)

        few = [*map(source, range(taps))] if isinstance(taps, int) and taps <= _FEW_TAPS else None
        for column, count in k.vectors(width, span):
            total = k.cell(0, x.dtype, k.lanes)
            for cells, weight in few or map(source, k.range(taps)):
                with k.when(~weight.equals(0)):
                    total.set(k.fma(cells.load(column, k.lanes, count), weight, total.get()))
            output.store(row * width + column, total.get(), count)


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
        return self.count

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        pointers[0].store(item, k.convert(item, pointers[0].dtype))
