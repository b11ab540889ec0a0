"""Ensembles of decision trees, such as random forests and boosted trees."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim
from flowengine.ops.types import Array, TensorType, require

# The int32 columns of a node. It has a child for each way in which a feature can compare with its
# threshold, at column (x <= threshold) + 2 * (x >= threshold). So one rule serves every kind of
# test. The threshold's bits come last, and a float64 takes two columns.
MISSING, LESS, GREATER, EQUAL, FEATURE, THRESHOLD = range(6)

Aggregate: TypeAlias = Literal["add", "min", "max"]
NEUTRAL = {"add": 0.0, "min": np.inf, "max": -np.inf}
COMBINE = {"add": np.add, "min": np.minimum, "max": np.maximum}

_WALKS_AT_ONCE = 1 << 18  # bounds the memory of the NumPy definition
_COST_OF_A_WALK = 500  # about ten dependent loads, in the arithmetic that would take as long


@dataclass(frozen=True)
class TreeEnsemble(Op):
    """Walks each tree for each row of x, and combines the weights of the leaves that it reaches.

    Takes x, the nodes, the roots, each leaf's weights, and the target of each leaf's first weight.
    Its other weights are for the targets that follow. A root or a child is a node's number, or
    `~number` for a leaf. The tables are trusted: they must be in range, and have no cycle.
    """

    aggregate: Aggregate
    features: int  # how many columns of x the nodes need
    targets: int

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x = inputs[0]
        fits = may_hold(at_least(x.dims[1], self.features))
        require(fits, f"the trees read {self.features} features, but the input has {x.dims[1]}")
        return [x.with_dims((x.dims[0], self.targets))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        x, nodes, roots, weights, first_targets = inputs
        thresholds = np.ascontiguousarray(nodes[:, THRESHOLD:]).view(x.dtype).ravel()
        y = np.full((len(x), self.targets), NEUTRAL[self.aggregate], x.dtype)
        step = max(_WALKS_AT_ONCE // (len(roots) * weights.shape[1]), 1)
        for start in range(0, len(x), step):
            block = np.arange(start, min(start + step, len(x)))
            rows, places = block.repeat(len(roots)), np.tile(roots, len(block))
            walking = np.flatnonzero(places >= 0)
            while walking.size:
                at = places[walking]
                value, threshold = x[rows[walking], nodes[at, FEATURE]], thresholds[at]
                places[walking] = nodes[at, (value <= threshold) + 2 * (value >= threshold)]
                walking = walking[places[walking] >= 0]
            firsts = rows * self.targets + first_targets[~places]
            cells = firsts[:, None] + np.arange(weights.shape[1])
            COMBINE[self.aggregate].at(y.reshape(-1), cells.ravel(), weights[~places].ravel())
        return [y]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        x, _, roots, weights, _ = inputs
        return x.dims[0] * roots.size * (_COST_OF_A_WALK + weights.dims[1])
