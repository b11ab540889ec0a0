"""Depthwise convolution and pooling. Vectors run across the channels, unless there is only one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.indexing import ravel, split_spans, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import SHORT, Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member, Team
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.reductions import PeakPlaces, Pool, identity_of
from flowengine.ops.sizes import Dim, Dims, ceil_div, product
from flowengine.ops.types import FLOAT32, INT32, INT64, compute_dtype, is_byte
from flowengine.ops.window import Window

_STRIP_LENGTHS = (8, 7, 6, 5, 4)  # longer strips reuse more loads; 4 just hides the latency
_UNROLLED_CELLS = 9  # a pool's window of at most so many is read without a loop


def _taps_within(window: Window, axis: int, start: Var, extent: Index) -> tuple[Var, Var]:
    """The range of taps that fall in [0, extent), when tap 0 falls on `start`."""
    k, dilation = start.k, window.dilations[axis]
    first = (k.maximum(-start, 0) + (dilation - 1)) // dilation
    last = (k.maximum(extent - start, 0) + (dilation - 1)) // dilation
    return first, k.minimum(last, window.kernel[axis])


def _start(window: Window, axis: int, output: Var) -> Var:
    return output * window.strides[axis] - output.k.size(window.padding[axis][0])


def _add_product(total: Var, cell: Var, weight: Var, weights: Pointer) -> Var:
    """Centred bytes fit in 16 bits, and x86 multiplies pairs of those faster than 32 bits."""
    k = total.k
    if weights.dtype == SHORT and k.target.has_pmaddubsw:
        return k.apply("dot_shorts", total, cell, weight & 0xFFFF)  # whose second product is 0
    return k.fma(k.widen(cell), weight, total)


@dataclass(frozen=True)
class Depthwise(Kernel):
    """Two-dimensional depthwise convolution. An item is a strip of pixels in one output row.

    The pointers are x, weights as (height, width, channels), then the writer's. Narrow
    integers are widened as they are loaded, and the weights have lost their zero point already.
    """

    window: Window
    source: Dims
    result: Dims
    zero_point: int
    writer: Writer

    has_bounded_indices = True

    @property
    def strip(self) -> int:
        width = self.result[2]
        if not isinstance(width, int):
            return _STRIP_LENGTHS[0]
        return min(width, min(_STRIP_LENGTHS, key=lambda n: math.ceil(width / n) * (n + 1)))

    def lanes(self, target: Target) -> int:
        return target.lanes_for(self.result[-1])

    def items(self, target: Target) -> Dim:
        batch, height, width, channels = self.result
        return batch * height * ceil_div(width, self.strip) * ceil_div(channels, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        x, weights, *outputs = pointers
        _, height, width, channels = map(k.size, self.result)
        place, span = split_spans(item, channels)
        image, y, number = unravel(place, [height, (width + (self.strip - 1)) // self.strip])
        corner = image, y, number * self.strip
        self.emit_strip(k, partial(self.row_of, x, image), weights, outputs, corner, width, span)

    def row_of(self, x: Pointer, image: Var, y: Var) -> Pointer:
        _, height, width, channels = map(x.k.size, self.source)
        return x + (image * height + y) * width * channels

    def emit_strip(
        self,
        k: Builder,
        input_row: Callable[[Var], Pointer],
        weights: Pointer,
        outputs: Sequence[Pointer],
        corner: tuple[Var, Var, Var],
        end: Index,
        span: Var | None = None,
    ) -> None:
        """The strip that starts at this image, row and column. It is cut off at column `end`."""
        window, strip, taps = self.window, self.strip, self.window.kernel[1]
        _, height, width, channels = map(k.size, self.source)
        _, out_height, out_width, _ = map(k.size, self.result)
        image, y, start = corner
        top, left = _start(window, 0, y), _start(window, 1, start)
        first, last = _taps_within(window, 0, top, k.select(k.var(width) > 0, height, 0))
        stored = input_row(top).dtype
        dtype = compute_dtype(stored)
        # Arm multiplies 16 bits into 32 faster than 32 bits, and centred bytes fit.
        held = np.dtype("int16") if k.target.is_neon and is_byte(stored) else dtype

        # Each input column is loaded once a row, for all the (pixel, tap) pairs that fall on it.
        users: dict[int, list[tuple[int, int]]] = {}
        for pixel in range(strip):
            for tap in range(taps):
                offset = pixel * window.strides[1] + tap * window.dilations[1]
                users.setdefault(offset, []).append((pixel, tap))

        for channel, count in k.vectors(channels, span):
            sums = [k.cell(0, dtype, k.lanes) for _ in range(strip)]
            for tap_y in k.range(first, last):
                row = input_row(top + tap_y * window.dilations[0])
                row_weights = [
                    k.widen(weights.load((tap_y * taps + tap) * channels + channel, k.lanes, count))
                    for tap in range(taps)
                ]
                for offset, pairs in sorted(users.items()):
                    column, cells = left + offset, k.cell(0, held, k.lanes)
                    with k.when((column >= 0) & (column < width)):
                        loaded = k.widen(row.load(column * channels + channel, k.lanes, count))
                        centred = loaded - self.zero_point
                        cells.set(centred if held == dtype else k.convert(centred, held))
                    for pixel, tap in pairs:
                        total = sums[pixel]
                        total.set(_add_product(total.get(), cells.get(), row_weights[tap], weights))
            for pixel, total in enumerate(sums):
                out_x = start + pixel
                with k.when(out_x < end):
                    out_row = (image * out_height + y) * out_width + out_x
                    self.writer.row(k, outputs, out_row).write(channel, count, total.get())


@dataclass(frozen=True)
class PoolKernel(Kernel):
    """Max and mean pooling. A team takes an output pixel. The pointers are x, then the writer's."""

    op: Pool
    source: Dims
    result: Dims
    writer: Writer
    team: Team

    @property
    def has_bounded_indices(self) -> bool:
        """It counts a window's cells, which may be mostly padding."""
        return math.prod(self.op.window.kernel) < 2**30

    @property
    def group(self) -> int:
        return self.team.group

    def lanes(self, target: Target) -> int:
        return target.lanes_for(self.result[-1])

    def items(self, target: Target) -> Dim:
        return self.team.items(product(self.result[:-1]) * ceil_div(self.result[-1], target.span))

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        x, *outputs = pointers
        window, is_max = self.op.window, self.op.kind == "max"
        _, *extents, channels = map(k.size, self.source)
        spans = (channels + (k.target.span - 1)) // k.target.span
        team = Member(item, self.team, math.prod(map(k.size, self.result[:-1])) * spans)
        pixel, span = unravel(team.task, [spans])
        image, *position = unravel(pixel, [k.size(dim) for dim in self.result[1:-1]])
        starts = [_start(window, axis, index) for axis, index in enumerate(position)]

        for channel, count in team.span(channels, span):
            total = k.cell(identity_of(self.op.kind, x.dtype), compute_dtype(x.dtype), k.lanes)
            for places in self._cells(k, team, starts):
                cell = ravel([image, *places], extents)
                value = (
                    k.widen(x.load(cell * channels + channel, k.lanes, count)) - self.op.zero_point
                )
                total.set(_pooled(self.op, total.get(), value))
            whole = team.combine(total.get(), partial(_pooled, self.op))
            result = functions.cast(whole, x.dtype if is_max else FLOAT32)
            if not is_max:
                result = result / self._divisor(k, starts, extents)
            with team.leading():
                self.writer.row(k, outputs, pixel).write(channel, count, result)

    def _cells(self, k: Builder, team: Member, starts: Sequence[Var]) -> Iterator[Sequence[Var]]:
        """Goes through the window's cells that are not padding, and gives each one's position."""
        window, extents = self.op.window, [k.size(dim) for dim in self.source[1:-1]]
        if k.target.unrolls and self._can_unroll:
            axes = [
                [start + offset for offset in range(0, reach, step)]
                for start, reach, step in zip(starts, window.reach, window.dilations, strict=True)
            ]
            for axis, extent in enumerate(extents):
                if window.padding[axis] != (0, 0):
                    axes[axis] = [k.minimum(k.maximum(at, 0), extent - 1) for at in axes[axis]]
            yield from itertools.product(*axes)
            return
        bounds = [_taps_within(window, axis, starts[axis], n) for axis, n in enumerate(extents)]
        for taps in team.nested(bounds):
            yield [a + tap * d for a, tap, d in zip(starts, taps, window.dilations, strict=True)]

    @property
    def _can_unroll(self) -> bool:
        """In place of padding, a maximum may read the nearest cell again, if its window has it."""
        window = self.op.window
        axes = zip(window.kernel, window.dilations, window.padding, self.source[1:-1], strict=True)
        return math.prod(window.kernel) <= _UNROLLED_CELLS and all(
            pads == (0, 0)
            or (
                (self.op.kind, dilation) == ("max", 1)
                and (isinstance(extent, int) and extent > 0)
                and all(isinstance(pad, int) and pad < taps for pad in pads)
            )
            for taps, dilation, pads, extent in axes
        )

    def _divisor(self, k: Builder, starts: Sequence[Var], extents: Sequence[Index]) -> Var:
        cells = k.var(1)
        for axis, counted in enumerate(self.op.counted):
            before, after = map(k.size, counted)
            extent = before + extents[axis] + after
            first, last = _taps_within(self.op.window, axis, starts[axis] + before, extent)
            cells = cells * k.maximum(last - first, 0)
        return k.convert(cells, FLOAT32)


@dataclass(frozen=True)
class RowPoolKernel(Kernel):
    """Pooling along the rows of (rows, extent, 1). With one channel, a vector's lanes are outputs.

    The pointers are x, then those of a writer whose rows are the output's.
    """

    op: Pool
    rows: Dim
    extent: Dim
    writer: Writer

    has_bounded_indices = True

    def items(self, target: Target) -> Dim:
        return self.rows * ceil_div(self.writer.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        x, *outputs = pointers
        op, extent, width = self.op, k.size(self.extent), k.size(self.writer.width)
        [taps], [stride], [dilation] = op.window.kernel, op.window.strides, op.window.dilations
        before, after = map(k.size, op.counted[0])
        number, span = split_spans(item, width)
        row, size = self.writer.row(k, outputs, number), k.size(self.rows) * extent
        identity, reach = identity_of(op.kind, x.dtype), op.window.reach[0] + (k.lanes - 1) * stride

        def lanes_within(first: Var, end: Index) -> Var:
            """Which lanes' cells lie from 0 up to `end`, if the first lane's is at `first`."""
            low, high = (
                k.minimum(k.maximum(n, 0), k.lanes * stride) for n in (-first, end - first)
            )
            steps = k.lane_numbers(INT32, k.lanes) * stride
            return (steps >= k.convert(low, INT32)) & (steps < k.convert(high, INT32))

        def cells_at(at: Var, is_within_tensor: bool) -> Var:
            """A lane that is off its row is not used, but it must still lie within the tensor."""
            if is_within_tensor:
                return x.load_strided(at, stride, k.lanes, None)
            places = k.lane_numbers(INT64, k.lanes) * stride + at
            return x.gather(k.maximum(k.minimum(places, size - 1), 0))

        for column, count in k.vectors(width, span):
            total = k.cell(identity, compute_dtype(x.dtype), k.lanes)
            start = _start(op.window, 0, column)
            at = number * extent + start
            fits = (at >= 0) & (at + reach <= size)
            for is_within_tensor, condition in ((True, fits), (False, ~fits & (k.var(size) > 0))):
                with k.when(condition):
                    for offset in k.range(0, taps * dilation, dilation):
                        value = k.widen(cells_at(at + offset, is_within_tensor)) - op.zero_point
                        value = k.select(lanes_within(start + offset, extent), value, identity)
                        total.set(_pooled(op, total.get(), value))
            result = functions.cast(total.get(), x.dtype if op.kind == "max" else FLOAT32)
            if op.kind == "mean":
                cells = k.cell(0, FLOAT32, k.lanes)
                for offset in k.range(0, taps * dilation, dilation):
                    counts = lanes_within(start + offset + before, before + extent + after)
                    cells.set(cells.get() + functions.cast(counts, FLOAT32))
                result = result / cells.get()
            row.write(column, count, result)


def _pooled(op: Pool, total: Var, value: Var) -> Var:
    return functions.maximum(total, value) if op.kind == "max" else total + value


@dataclass(frozen=True)
class PeakPlacesKernel(Kernel):
    """The kernel for PeakPlaces. An item is an output pixel."""

    op: PeakPlaces
    source: Dims
    result: Dims

    def items(self, target: Target) -> Dim:
        return product(self.result[:-1]) * ceil_div(self.result[-1], target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x = pointers
        window, (_, *extents, channels) = self.op.window, map(k.size, self.source)
        pixel, span = split_spans(item, channels)
        image, *position = unravel(pixel, [k.size(dim) for dim in self.result[1:-1]])
        starts = [_start(window, axis, index) for axis, index in enumerate(position)]
        bounds = [_taps_within(window, axis, starts[axis], n) for axis, n in enumerate(extents)]

        for channel, count in k.vectors(channels, span):
            peak, place = k.cell(0, compute_dtype(x.dtype), k.lanes), k.cell(-1, INT64, k.lanes)
            for taps in k.nested(bounds):
                at = [a + tap * d for a, tap, d in zip(starts, taps, window.dilations, strict=True)]
                cell = ravel([image, *at], extents)
                value, best = k.widen(x.load(cell * channels + channel, k.lanes, count)), peak.get()
                wins = (place.get() < 0) | (best.equals(best) & ~(value <= best))
                order = -1 if self.op.is_column_major else 1
                peak.set(k.select(wins, value, best))
                place.set(k.select(wins, ravel(at[::order], extents[::order][1:]), place.get()))
            output.store(pixel * channels + channel, place.get(), count)
