"""Kernels that read at indices which come from a tensor: gathering and interpolation."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.functions import cast
from flowengine.devices.kernels.indexing import split_spans, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.movement import FAR
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import FLOAT32, INT32, INT64
from flowengine.ops.weight_formats import Blocks

_FEW_PICKS = 4  # up to this many elements are picked one by one, not as a vector
_FEW_TAPS = 4  # up to this many rows are addressed once for an item, not for each vector
_BAND = 32  # with up to this many picks of single elements, an item fills this many rows


def _lanes_for(target: Target, picks: Dim, width: Dim) -> int:
    return 1 if width == 1 and isinstance(picks, int) and picks <= _FEW_PICKS else target.lanes


def _checked(given: Var, extent: Index, status: Pointer, wraps: bool = True) -> Var:
    """Indices counted from the front. One that is out of range becomes 0.

    The first such index is reported in two status words: a flag, and the index itself.
    """
    k, given = given.k, cast(given, INT64)

    def is_bad(index: Var) -> Var:
        return (index < (-extent if wraps else 0)) | (index >= extent)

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
    wraps: bool

    def items(self, target: Target) -> Dim:
        return ceil_div(self.count, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, indices, status = pointers
        for column, count in k.vectors(k.size(self.count), item):
            given = indices.load(column, k.lanes, count)
            output.store(column, _checked(given, k.size(self.extent), status, self.wraps), count)


@dataclass(frozen=True)
class GatherKernel(Kernel):
    """The kernel for Gather: picks rows of (outer, extent, width) to give (outer, picks, width).

    Its vectors run along a row, or across the picks if a row is one element.
    """

    outer: Dim
    extent: Dim
    picks: Dim
    width: Dim

    def lanes(self, target: Target) -> int:
        return _lanes_for(target, self.picks, self.width)

    @property
    def band(self) -> int:
        """How many rows of single elements an item fills. Short rows share their indices' check."""
        return _BAND if isinstance(self.picks, int) and self.picks <= _BAND else 1

    def items(self, target: Target) -> Dim:
        if self.width == 1:
            return ceil_div(self.outer, self.band) * ceil_div(self.picks, target.span)
        return self.outer * self.picks * ceil_div(self.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, indices, status = pointers
        extent, picks, width = map(k.size, (self.extent, self.picks, self.width))
        has_entries = k.var(extent) > 0
        if self.width == 1:
            band, span = split_spans(item, picks)
            first = band * self.band
            rows = k.minimum(k.var(k.size(self.outer)) - first, self.band)
            for pick, count in k.vectors(picks, span):
                places = _checked(indices.load(pick, k.lanes, count), extent, status)
                with k.when(has_entries):
                    for offset in k.range(rows) if self.band > 1 else [0]:
                        picked = (x + (first + offset) * extent).gather(places)
                        output.store((first + offset) * picks + pick, picked, count)
            return
        row, span = split_spans(item, width)
        outer, pick = unravel(row, [picks])
        source = x + (outer * extent + _checked(indices.load(pick), extent, status)) * width
        with k.when(has_entries):
            for column, count in k.vectors(width, span):
                output.store(row * width + column, source.load(column, k.lanes, count), count)


@dataclass(frozen=True)
class GatherElementsKernel(GatherKernel):
    """The kernel for GatherElements, which has an index for each element of its output."""

    @property
    def band(self) -> int:
        return 1

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, indices, status = pointers
        extent, picks, width = map(k.size, (self.extent, self.picks, self.width))
        length = picks if self.width == 1 else width
        row, span = split_spans(item, length)
        x += (row if self.width == 1 else row // picks) * extent * width
        for column, count in k.vectors(length, span):
            places = _checked(indices.load(row * length + column, k.lanes, count), extent, status)
            if self.width != 1:
                own = k.minimum(k.lane_numbers(INT64, k.lanes) + column, width - 1)
                places = places * width + own
            with k.when(k.var(extent) > 0):
                output.store(row * length + column, x.gather(places), count)


@dataclass(frozen=True)
class GatherColumnsKernel(Kernel):
    """The kernel for GatherColumns, whose matrix is packed in panels. An item widens one block."""

    form: Blocks
    columns: Dim
    panel_width: int
    picks: Dim

    def lanes(self, target: Target) -> int:
        return 1

    def items(self, target: Target) -> Dim:
        return self.picks * self.form.count

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        (output, panels, indices, status), form, width = pointers, self.form, self.panel_width
        pick, number = unravel(item, [form.count])
        panel, column = unravel(_checked(indices.load(pick), k.size(self.columns), status), [width])
        block = panels + ((panel * form.count + number) * (form.words * width) + column)
        scale = k.reinterpret(block.load(), FLOAT32)
        zero = k.reinterpret(block.load(width), FLOAT32) if form.has_zero_points else form.middle
        for word in k.range(form.words - form.header):
            codes = block.load((form.header + word) * width)
            weights = output + (item * form.size + word * len(form.shifts))
            for step, shift in enumerate(form.shifts):
                code = k.convert(k.apply("shift_right", codes, shift) & form.mask, FLOAT32)
                weights.store(step, (code - zero) * scale)


@dataclass(frozen=True)
class ByteTableKernel(Kernel):
    """Looks bytes up in a table of 256 entries. The pointers are the output, x and the table."""

    count: Dim

    def items(self, target: Target) -> Dim:
        return ceil_div(self.count, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, table = pointers
        # Plain loads are faster than a gather, so a vector's worth of them is unrolled.
        for column, count in k.vectors(k.size(self.count), item):
            for lane in range(k.lanes) if count is None else k.range(count):
                code = k.as_index(x.load(column + lane)) & 255
                output.store(column + lane, table.load(code))


@dataclass(frozen=True)
class BlendKernel(Kernel):
    """The kernel for Blend, which resizes one axis: an output row is a weighted sum of input rows.

    It turns (outer, extent, width) into (outer, picks, width), reading `taps` rows for each pick.
    Its vectors run along a row, or across the picks if a row is one element.
    """

    outer: Dim
    extent: Dim
    picks: Dim
    width: Dim
    taps: Dim

    def items(self, target: Target) -> Dim:
        if self.width == 1:
            return self.outer * ceil_div(self.picks, target.span)
        return self.outer * self.picks * ceil_div(self.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        (self._emit_elements if self.width == 1 else self._emit_rows)(k, item, *pointers)

    def _emit_rows(self, k: Builder, item: Var, *pointers: Pointer) -> None:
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

    def _emit_elements(self, k: Builder, item: Var, *pointers: Pointer) -> None:
        output, x, places, weights = pointers
        extent, picks = k.size(self.extent), k.size(self.picks)
        outer, span = split_spans(item, picks)
        last = k.convert(k.minimum(extent - 1, FAR), INT32)
        for pick, count in k.vectors(picks, span):
            total = k.cell(0, x.dtype, k.lanes)
            for tap in k.range(k.size(self.taps)):
                place, weight = (
                    p.load(tap * picks + pick, k.lanes, count) for p in (places, weights)
                )
                cells = (x + outer * extent).gather(k.maximum(k.minimum(place, last), 0))
                total.set(k.fma(k.select(weight.equals(0), 0, cells), weight, total.get()))
            output.store(outer * picks + pick, total.get(), count)
