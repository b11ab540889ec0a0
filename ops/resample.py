"""Bilinear sampling of pictures on grids, which crops and resizes them in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.guards import at_least, equal, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, INT64, Array, TensorType, may_equal, require

_LONGEST_SIDE = 2**24  # beyond it, float32 cannot name every pixel


@dataclass(frozen=True)
class Resample(Op):
    """Gives (grids, rows, columns, channels), in the dtype of the pictures.

    It takes channels-last pictures, the valid number of each grid's picture, and the grids'
    positions in pixels: (grids, rows) down the picture, and (grids, columns) across it. A sample
    that is not between the first pixel and the last is `fill`. Integers round to the nearest, and
    ties go up.
    """

    fill: int

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, images, down, across = inputs
        fits = [(each.rank, each.dtype) for each in inputs[1:]] == [(1, INT64), *[(2, FLOAT32)] * 2]
        fits = fits and all(may_equal(each.dims[0], images.dims[0]) for each in (down, across))
        require(fits and x.rank == 4, f"the grids {down} and {across} do not fit {x}")
        is_short = x.dtype.kind in "iu" and x.dtype.itemsize <= 2  # so float32 holds it exactly
        require(is_short or x.dtype.kind == "f", "the pixels must be floats, or of 8 or 16 bits")
        result = x.with_dims((images.dims[0], down.dims[1], across.dims[1], x.dims[3]))
        pixels = x.dims[1] * x.dims[2]
        has_pixels = may_hold(at_least(pixels, 1), equal(result.size, 0))
        require(has_pixels, "an empty picture cannot be sampled")
        fits = all(may_hold(at_least(_LONGEST_SIDE, side)) for side in x.dims[1:3])
        require(fits, f"a picture's side can have at most {_LONGEST_SIDE} pixels")
        return [result]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, images, down, across = inputs
        if not x.size:
            return [np.full((*down.shape, across.shape[1], x.shape[3]), self.fill, x.dtype)]
        top, bottom, low_share, has_row = _neighbours(down[:, :, None], x.shape[1])
        left, right, right_share, has_column = _neighbours(across[:, None, :], x.shape[2])

        def along(row: Array) -> Array:
            a, b = (x[images[:, None, None], row, column] for column in (left, right))
            return _between(a, b, right_share)

        y = _between(along(top), along(bottom), low_share)
        y = y if x.dtype.kind == "f" else np.floor(y + 0.5)
        return [np.where((has_row & has_column)[..., None], y, self.fill).astype(x.dtype)]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 64 * outputs[0].size


def _neighbours(places: Array, extent: int) -> tuple[Array, Array, Array, Array]:
    """The pixels on either side of each place, the second's share, and whether it has any."""
    is_inside = (places >= 0) & (places <= extent - 1)
    places = np.where(is_inside, places, 0)
    before = np.floor(places)
    return before.astype(int), np.ceil(places).astype(int), places - before, is_inside


def _between(a: Array, b: Array, share: Array) -> Array:
    a, b = (each.astype(np.result_type(each, FLOAT32)) for each in (a, b))
    return np.asarray(a + (b - a) * share[..., None])
