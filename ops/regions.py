"""Ops that pool regions of pictures into grids of one size, as two-stage detectors do."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from flowengine.ops.host import refusing_odd_data
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT64, Array, TensorType, may_equal, require


@dataclass(frozen=True)
class RegionOp(Op):
    """The base of ops that give (regions, *bins, channels).

    They take channels-last pictures, each region as (left, top, right, bottom) in pixels, and the
    valid number of each region's picture.
    """

    bins: tuple[int, int]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, boxes, images = inputs
        fits = (x.rank, boxes.rank, images.rank, images.dtype) == (4, 2, 1, INT64)
        fits = fits and all(map(may_equal, boxes.dims, (images.dims[0], 4)))
        require(fits, f"regions {boxes} of pictures {images} do not fit {x}")
        require(min(self.bins) > 0, "the output needs a positive height and width")
        return [x.with_dims((boxes.dims[0], *self.bins, x.dims[3]))]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 64 * outputs[0].size


@dataclass(frozen=True)
class RegionAlign(RegionOp):
    """Takes bilinear samples in each bin: `samples` along each side, or if that is 0 one a pixel.

    A maximum is taken over each sample's four weighted pixels, as ONNX Runtime takes it.
    """

    kind: Literal["mean", "max"]
    samples: int
    shortest_side: float

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, boxes, images = inputs
        y = np.zeros((len(boxes), *self.bins, x.shape[3]), x.dtype)
        with refusing_odd_data():
            for region, image, (left, top, right, bottom) in zip(y, images, boxes, strict=True):
                rows, down = self._taps(top, bottom, self.bins[0], x.shape[1])
                columns, across = self._taps(left, right, self.bins[1], x.shape[2])
                if rows.size and columns.size and x.size:
                    weights = down[:, :, None, None, None] * across[:, :, None]
                    terms = x[image, rows[:, :, None, None], columns] * weights
                    region[:] = terms.max((1, 3)) if self.kind == "max" else 4 * terms.mean((1, 3))
        return [y]

    def _taps(self, start: float, end: float, bins: int, extent: int) -> tuple[Array, Array]:
        """The pixels and weights along one axis, as (bins, taps)."""
        length = max(end - start, self.shortest_side)
        samples = (self.samples or max(math.ceil(length / bins), 0)) if math.isfinite(length) else 0
        steps = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)
        places = start + steps * length / bins
        is_near = (places >= -1) & (places <= extent)
        low, share = np.divmod(np.clip(places, 0, extent - 1), 1)
        pixels = np.concatenate([low, np.minimum(low + 1, extent - 1)], 1).astype(int)
        return pixels, np.concatenate([(1 - share) * is_near, share * is_near], 1)


@dataclass(frozen=True)
class RegionMax(RegionOp):
    """The largest pixel in each bin, or 0 if it has none. A region includes its int32 corners."""

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, boxes, images = inputs
        y = np.zeros((len(boxes), *self.bins, x.shape[3]), x.dtype)
        for region, image, (left, top, right, bottom) in zip(
            y, images, boxes.tolist(), strict=True
        ):
            rows, columns = _bins(top, bottom, self.bins[0]), _bins(left, right, self.bins[1])
            for (i, down), (j, across) in itertools.product(enumerate(rows), enumerate(columns)):
                if (cells := x[image, down, across]).size:
                    region[i, j] = cells.max((0, 1))
        return [y]


def _bins(first: int, last: int, count: int) -> list[slice]:
    size = np.float32(max(last - first + 1, 1)) / count
    ends = ((math.floor(n * size), math.ceil((n + 1) * size)) for n in range(count))
    return [slice(max(first + a, 0), max(first + b, 0)) for a, b in ends]
