"""The kernel that samples pictures on grids. It reads only the pixels that it needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.devices.kernels.functions import cast
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, Dims, ceil_div
from flowengine.ops.types import FLOAT32, INT64

_COLOURS = 4  # up to this many channels fit one short vector


class _Neighbours(NamedTuple):
    """The pixels on either side of a position along one axis, and the second one's share."""

    before: Var
    after: Var
    share: Var
    is_inside: Var

    @staticmethod
    def of(place: Var, extent: Index) -> "_Neighbours":
        k, last = place.k, place.k.var(extent) - 1
        is_inside = (place >= 0) & (place <= k.convert(last, FLOAT32))
        place = k.select(is_inside, place, 0)
        before = k.minimum(k.convert(place, INT64), last)
        share = place - k.convert(before, FLOAT32)
        after = k.minimum(before + k.select(share > 0, 1, 0), last)
        return _Neighbours(before, after, share, is_inside)


@dataclass(frozen=True)
class ResampleKernel(Kernel):
    """The kernel for Resample. An item is a span of one output row, and vectors cross the channels.

    The pointers are the output, and then the op's inputs.
    """

    source: Dims
    result: Dims
    fill: int

    def lanes(self, target: Target) -> int:
        channels = self.source[3]
        if not isinstance(channels, int) or channels > _COLOURS:
            return target.lanes
        return 1 if channels == 1 else min(target.lanes, _COLOURS)

    def items(self, target: Target) -> Dim:
        grids, rows, columns, _ = self.result
        return grids * rows * ceil_div(columns, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, x, images, down, across = pointers
        batch, height, width, channels = map(k.size, self.source)
        rows, columns, span = k.size(self.result[1]), k.size(self.result[2]), k.target.span
        row, part = unravel(item, [(columns + (span - 1)) // span])
        grid, _ = unravel(row, [rows])
        # A bad picture's number has been reported and replaced by 0, but there may be no picture 0.
        vertical = _Neighbours.of(down.load(row), k.select(k.var(batch) > 0, height, 0))
        top, bottom = (
            x + (images.load(grid) * height + each) * width * channels for each in vertical[:2]
        )
        for column in k.range(part * span, k.minimum((part + 1) * span, columns)):
            left, right, share, is_inside = _Neighbours.of(
                across.load(grid * columns + column), width
            )
            for channel, count in k.vectors(channels):
                sample = k.cell(self.fill, FLOAT32, k.lanes)
                with k.when(is_inside & vertical.is_inside):
                    a, b, c, d = (
                        cast(line.load(side * channels + channel, k.lanes, count), FLOAT32)
                        for line in (top, bottom)
                        for side in (left, right)
                    )
                    upper, lower = a + (b - a) * share, c + (d - c) * share
                    sample.set(upper + (lower - upper) * vertical.share)
                y = sample.get() if x.dtype.kind == "f" else k.apply("floor", sample.get() + 0.5)
                output.store((row * columns + column) * channels + channel, cast(y, x.dtype), count)
