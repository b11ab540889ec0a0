"""Distances between points, which radial kernels and nearest neighbours are made of."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.guards import equal, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import Array, TensorType, require


@dataclass(frozen=True)
class SquaredDistances(Op):
    """The squared Euclidean distance from each row of one matrix to each column of another.

    It sums squared differences. A matrix product would be quicker, but |a|² - 2ab + |b|² loses
    the digits of points that are close to each other and far from the origin.
    """

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        a, b = inputs
        require(a.dtype == b.dtype, f"the points must have one dtype, got {a.dtype} and {b.dtype}")
        fits = may_hold(equal(a.dims[1], b.dims[0]))
        require(fits, f"points of {a.dims[1]} and of {b.dims[0]} features cannot be compared")
        return [a.with_dims((a.dims[0], b.dims[1]))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        a, b = inputs
        y = np.zeros((len(a), b.shape[1]), a.dtype)
        for column, row in zip(a.T, b, strict=True):
            y += np.square(column[:, None] - row)
        return [y]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 3 * inputs[0].dims[1] * outputs[0].size
