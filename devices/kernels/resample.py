"""The kernel that samples pictures on grids. It reads only the pixels that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.devices.kernels.functions import cast
from flowengine.devices.kernels.indexing import split_spans, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, Dims, ceil_div
from flowengine.ops.types import FLOAT32, INT32, DType

_COLOURS = 4  # up to this many channels would leave most of a vector empty


class _Neighbours(NamedTuple):
    """The pixels on either side of positions along one axis, and the second one's share."""

    pixels: tuple[Var, Var]
    share: Var
    is_inside: Var

    @staticmethod
    def of(places: Var, extent: Index) -> "_Neighbours":
        k = places.k
        last = k.convert(k.var(extent) - 1, INT32)
        is_inside = (places >= 0) & (places <= k.convert(last, FLOAT32))
        places = k.select(is_inside, places, 0)
        before = k.minimum(k.convert(places, INT32), last)
        after = k.minimum(k.convert(k.apply("ceil", places), INT32), last)
        share = places - k.convert(before, FLOAT32)
        return _Neighbours((k.as_index(before), k.as_index(after)), share, is_inside)


@dataclass(frozen=True)
class ResampleKernel(Kernel):
    """The kernel for Resample. The pointers are the output, and then the op's inputs.

    An item is a span of one output row. Vectors cross the channels, or if those are few the pixels.
    """

    source: Dims
    result: Dims
    fill: int

    def items(self, target: Target) -> Dim:
        grids, rows, columns, _ = self.result
        return grids * rows * ceil_div(columns, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, images, down, across = pointers
        batch, height, width, channels = map(k.size, self.source)
        rows, columns = map(k.size, self.result[1:3])
        row, span = split_spans(item, columns)
        grid, _ = unravel(row, [rows])
        vertical = _Neighbours.of(down.load(row), height)
        lines = [x + (images.load(grid) * height + y) * width * channels for y in vertical.pixels]
        output, across = output + row * columns * channels, across + grid * columns
        # With no pictures, the number of this grid's has been reported as out of range.
        with k.when(k.var(batch) > 0):
            if isinstance(channels, int) and 0 < channels <= _COLOURS:
                self._emit_pixels(k, span, output, lines, across, vertical)
            else:
                self._emit_channels(k, span, output, lines, across, vertical)

    def _emit_pixels(
        self,
        k: Builder,
        span: Var,
        output: Pointer,
        lines: Sequence[Pointer],
        across: Pointer,
        vertical: _Neighbours,
    ) -> None:
        channels = self.source[3]
        assert isinstance(channels, int)
        for column, count in k.vectors(k.size(self.result[2]), span):
            sides = _Neighbours.of(across.load(column, k.lanes, count), k.size(self.source[2]))
            planes = []
            for channel in range(channels):
                corners = [(p + channel).gather(n * channels) for p in lines for n in sides.pixels]
                planes.append(self._blended(corners, sides, vertical))
            is_in_order = k.lanes == 1 or channels == 1
            for number, y in enumerate(planes if is_in_order else k.interleaved(planes)):
                first = number * k.lanes
                rest = None if count is None else k.minimum(count * channels - first, k.lanes)
                rest = None if rest is None else k.maximum(rest, 0)
                output.store(column * channels + first, _rounded(y, output.dtype), rest)

    def _emit_channels(
        self,
        k: Builder,
        span: Var,
        output: Pointer,
        lines: Sequence[Pointer],
        across: Pointer,
        vertical: _Neighbours,
    ) -> None:
        width, channels = map(k.size, self.source[2:])
        for column, _ in k.vectors(k.size(self.result[2]), span, lanes=1):
            sides = _Neighbours.of(across.load(column), width)
            pixels = [line + n * channels for line in lines for n in sides.pixels]
            for channel, count in k.vectors(channels):
                y = self._blended(
                    [p.load(channel, k.lanes, count) for p in pixels], sides, vertical
                )
                output.store(column * channels + channel, _rounded(y, output.dtype), count)

    def _blended(self, corners: Sequence[Var], sides: _Neighbours, vertical: _Neighbours) -> Var:
        k = sides.share.k
        a, b, c, d = (cast(corner, FLOAT32) for corner in corners)
        upper, lower = a + (b - a) * sides.share, c + (d - c) * sides.share
        y = k.select(sides.is_inside, upper + (lower - upper) * vertical.share, self.fill)
        return k.select(vertical.is_inside, y, self.fill)


def _rounded(y: Var, dtype: DType) -> Var:
    return cast(y if dtype.kind == "f" else y.k.apply("floor", y + 0.5), dtype)
