"""Ops whose result depends on the order of elements: running totals, ranks, and scattering."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, Dims, evaluate
from flowengine.ops.types import INT64, Array, TensorType, may_equal, require

Combination: TypeAlias = Literal["none", "add", "mul", "max", "min"]

_UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Cumulative(Op):
    """Running sums or products along the middle one of three axes."""

    kind: Literal["add", "mul"]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        require(x.rank == 3 and x.dtype.kind in "fiu", f"running totals are not defined for {x}")
        return [x.with_dims(x.dims)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x] = inputs
        return [_UFUNCS[self.kind].accumulate(x, 1, x.dtype)]


@dataclass(frozen=True)
class Ranking(Op):
    """The positions of the `count` best entries of each row, best first. Ties keep their order."""

    count: Dim
    largest: bool

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        [x] = inputs
        fits = may_hold(at_least(x.dims[-1], self.count))
        require(fits, f"cannot pick {self.count} of {x.dims[-1]} entries")
        return [TensorType(INT64, (*x.dims[:-1], self.count))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        [x], count = inputs, evaluate(self.count, {})
        keys = (-x if x.dtype.kind == "f" else ~x) if self.largest else x
        if not count or np.isnan(keys).any():  # NaN is the largest, and NumPy sorts it last
            return [np.lexsort((keys, np.isnan(keys) != self.largest))[..., :count]]
        # Only the winners are sorted: those better than the last one, and the first of its equals.
        last = np.partition(keys, count - 1)[..., count - 1 : count]
        better, equal = keys < last, keys == last
        wins = better | (equal & (equal.cumsum(-1) <= count - better.sum(-1, keepdims=True)))
        winners = wins.nonzero()[-1].reshape(*x.shape[:-1], count)
        order = np.argsort(np.take_along_axis(keys, winners, -1), stable=True)
        return [np.take_along_axis(winners, order, -1)]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 1000 * outputs[0].size


@dataclass(frozen=True)
class Scatter(Op):
    """Takes a matrix, valid numbers of its rows, and an update for each. It applies them in order.

    As in ONNX Runtime, "max" and "min" take the update wherever either of the two is NaN.
    """

    kind: Combination
    filled: Dims = ()  # the matrix's shape, if it is given as one element that fills it

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, rows, updates = inputs
        x = x.with_dims(self.filled) if self.filled else x
        fits = updates.dtype == x.dtype and all(
            map(may_equal, updates.dims, (*rows.dims, x.dims[1]))
        )
        require(fits, f"updates {updates} do not fit {rows.size} rows of {x}")
        return [x.with_dims(x.dims)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, rows, updates = inputs
        y = np.broadcast_to(x, [evaluate(n, {}) for n in self.filled] or x.shape).copy()
        if self.kind == "none":
            y[rows] = updates
        elif self.kind in ("max", "min") and x.dtype.kind == "f":
            # A NaN erases all that came before it, and gives way to whatever follows.
            turns, last_nan = np.arange(len(rows))[:, None], np.full(y.shape, -1)
            np.maximum.at(last_nan, rows, np.where(np.isnan(updates), turns, -1))
            y[last_nan >= 0] = np.nan
            later = np.where(turns > last_nan[rows], updates, np.nan)
            (np.fmax if self.kind == "max" else np.fmin).at(y, rows, later)
        else:
            _UFUNCS[self.kind].at(y, rows, updates)
        return [y]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 32 * inputs[2].size

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return () if self.filled else (0,)
