"""The kernels that pool regions of pictures. An item is one bin, and vectors cross the channels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.indexing import split_spans, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.regions import RegionAlign, RegionOp
from flowengine.ops.sizes import Dim, Dims, ceil_div
from flowengine.ops.types import FLOAT32, INT64

_MOST_SAMPLES = 2**30


@dataclass(frozen=True)
class _RegionKernel(Kernel):
    """The pointers are the output, and then the op's inputs."""

    op: RegionOp
    source: Dims
    regions: Dim

    def items(self, target: Target) -> Dim:
        return self.regions * math.prod(self.op.bins) * ceil_div(self.source[3], target.span)

    def locate(self, number: Var, pointers: Sequence[Pointer]) -> tuple[Pointer, list["_Side"]]:
        """A bin's picture, and where the bin lies down it and across it."""
        k, (_, x, boxes, images) = number.k, pointers
        batch, height, width, channels = map(k.size, self.source)
        # A bad picture's number has been reported and replaced by 0, but there may be no picture 0.
        height = k.select(k.var(batch) > 0, height, 0)
        region, row, column = unravel(number, self.op.bins)
        left, top, right, bottom = (boxes.load(region * 4 + n) for n in range(4))
        down = _Side(top, bottom, row, self.op.bins[0], height)
        across = _Side(left, right, column, self.op.bins[1], width)
        return x + images.load(region) * height * width * channels, [down, across]


@dataclass(frozen=True)
class _Side:
    """One axis of a bin: its region's ends, its number among `bins`, and the picture's extent."""

    start: Var
    end: Var
    number: Var
    bins: int
    extent: Index


class _Samples:
    """The evenly spaced positions that RegionAlign reads along one side of a bin."""

    def __init__(self, op: RegionAlign, side: _Side) -> None:
        k = self._k = side.start.k
        size = k.maximum(side.end - side.start, op.shortest_side) / side.bins
        count = k.var(op.samples, FLOAT32) if op.samples else k.apply("ceil", size)
        is_usable = (count > 0) & (k.apply("abs", size) < math.inf) & (k.var(side.extent) > 0)
        self.count = k.select(is_usable, k.minimum(count, _MOST_SAMPLES), 0)
        self._origin, self._step = side.start + _real(side.number) * size, size / self.count
        self._extent = k.var(side.extent)
        self._first, self._end = k.var(0), k.convert(self.count, INT64)
        if not op.samples:  # they are over half a pixel apart, so few of them can be on the picture
            skipped = k.minimum((-2 - self._origin) / self._step, self.count)
            self._first = k.convert(k.select(skipped > 0, skipped, 0), INT64)
            self._end = k.minimum(self._end, self._first + 2 * side.extent + 8)

    def taps(self) -> Iterator[list[tuple[Var, Var]]]:
        """Emits a loop over the samples on the picture. Each is two pixels, with their weights."""
        k, last = self._k, self._extent - 1
        for number in k.range(self._first, self._end):
            place = self._origin + (_real(number) + 0.5) * self._step
            with k.when((place >= -1) & (place <= _real(self._extent))):
                place = k.minimum(k.maximum(place, 0), _real(last))
                low = k.minimum(k.convert(place, INT64), last)
                share = place - _real(low)
                yield [(low, 1 - share), (k.minimum(low + 1, last), share)]


def _real(index: Var) -> Var:
    return index.k.convert(index, FLOAT32)


@dataclass(frozen=True)
class RegionAlignKernel(_RegionKernel):
    """The kernel for RegionAlign."""

    op: RegionAlign

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        _, _, width, channels = map(k.size, self.source)
        number, span = split_spans(item, channels)
        picture, sides = self.locate(number, pointers)
        down, across = (_Samples(self.op, side) for side in sides)
        count, is_max = down.count * across.count, self.op.kind == "max"
        for channel, lanes in k.vectors(channels, span):
            total, taken = k.cell(-math.inf if is_max else 0, FLOAT32, k.lanes), k.cell(0)
            for rows in down.taps():
                for columns in across.taps():
                    taken.set(taken.get() + 1)
                    for (row, a), (column, b) in itertools.product(rows, columns):
                        at = (row * width + column) * channels + channel
                        term = picture.load(at, k.lanes, lanes) * (a * b)
                        total.set(
                            functions.maximum(total.get(), term) if is_max else total.get() + term
                        )
            if is_max:  # a sample that is off the picture is 0
                has_zero = _real(taken.get()) < k.maximum(count, 1)
                result = k.maximum(total.get(), k.select(has_zero, k.var(0, FLOAT32), -math.inf))
            else:
                result = total.get() / k.maximum(count, 1)
            pointers[0].store(number * channels + channel, result, lanes)


@dataclass(frozen=True)
class RegionMaxKernel(_RegionKernel):
    """The kernel for RegionMax."""

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        _, _, width, channels = map(k.size, self.source)
        number, span = split_spans(item, channels)
        picture, sides = self.locate(number, pointers)
        (top, bottom), (left, right) = bounds = list(map(_pixels_of, sides))
        start = k.select((top < bottom) & (left < right), k.var(-math.inf, FLOAT32), 0)
        for channel, count in k.vectors(channels, span):
            peak = k.cell(start, FLOAT32, k.lanes)
            for row, column in k.nested(bounds):
                cells = picture.load((row * width + column) * channels + channel, k.lanes, count)
                peak.set(functions.maximum(peak.get(), cells))
            pointers[0].store(number * channels + channel, peak.get(), count)


def _pixels_of(side: _Side) -> tuple[Var, Var]:
    """The range of the picture's pixels that a bin touches."""
    k, first = side.start.k, side.start.k.as_index(side.start)
    size = _real(k.maximum(k.as_index(side.end) - first + 1, 1)) / side.bins
    low = k.convert(k.apply("floor", _real(side.number) * size), INT64)
    high = k.convert(k.apply("ceil", _real(side.number + 1) * size), INT64)
    return k.maximum(first + low, 0), k.minimum(first + high, side.extent)
