"""Interpolation along one axis, which is what resizing is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.guards import at_least, equal, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT32, Array, TensorType, require


@dataclass(frozen=True)
class Blend(Op):
    """Each output along `axis` is a weighted sum of some of the input's entries.

    Takes x, and their positions and weights as (taps, outputs). Beyond the edge, the edge repeats.
    An entry with no weight adds nothing, even if it is NaN.
    """

    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, places, weights = inputs
        fits = (places.dtype, places.rank, places.dims) == (INT32, 2, weights.dims)
        require(fits and weights.dtype == x.dtype, f"{places} and {weights} do not fit {x}")
        count = places.dims[1]
        has_entries = may_hold(at_least(x.dims[self.axis], 1), equal(count, 0))
        require(has_entries, "an empty axis cannot be interpolated")
        return [x.with_dims((*x.dims[: self.axis], count, *x.dims[self.axis + 1 :]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, places, weights = inputs
        y = np.zeros((*x.shape[: self.axis], places.shape[1], *x.shape[self.axis + 1 :]), x.dtype)
        for positions, shares in zip(places, weights, strict=True):
            share = shares.reshape(len(shares), *[1] * (x.ndim - 1 - self.axis))
            y += np.where(share != 0, np.take(x, positions, self.axis, mode="clip") * share, 0)
        return [y]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 2 * inputs[1].dims[0] * outputs[0].size
