"""Support vector machines as libsvm defines them: kernels, one-against-one votes, and coupling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.layers.control import Round, loop, scan
from flowengine.layers.conversion import cast
from flowengine.layers.creation import constant, full
from flowengine.layers.elementwise import power
from flowengine.layers.graph import Value
from flowengine.layers.indexing import gather
from flowengine.layers.movement import concat, transposed, view
from flowengine.layers.products import matmul
from flowengine.layers.reduction import argmax, reduce_max, reduce_sum
from flowengine.layers.terms import apply, trace
from flowengine.ops import limits
from flowengine.ops.distances import SquaredDistances
from flowengine.ops.types import FLOAT32, INT64, Array, require

# libsvm's constants. It stops long before the coupling has converged, so they decide the result.
_LEAST_PROBABILITY = 1e-7
_TOLERANCE = 0.005  # divided by the number of classes
_MOST_ROUNDS = 100


def squared_distances(a: Value, b: Value) -> Value:
    """From each row of `a` to each row of `b`."""
    require(a.rank == b.rank == 2, f"the points must be matrices, got {a.type} and {b.type}")
    return a.graph.emit(SquaredDistances(), a, transposed(b, (1, 0)))


@dataclass(frozen=True)
class KernelFunction:
    """How alike two points are. `kind` is "linear", "poly", "rbf" or "sigmoid"."""

    kind: str
    gamma: float
    offset: float
    degree: float

    def weighted_sums(self, x: Value, vectors: Array, weights: Array) -> Value:
        """Σ kernel(row, vector) * weight, for each row of `x` and each column of `weights`."""
        graph = x.graph
        if self.kind == "linear":
            return matmul(x, constant(graph, vectors.T.astype(float) @ weights, FLOAT32))
        if self.kind == "rbf":
            distances = squared_distances(x, constant(graph, vectors))
            likeness = apply("exp", distances * -self.gamma)
        else:
            dots = matmul(x, constant(graph, vectors.T)) * self.gamma + self.offset
            likeness = power(dots, self.degree) if self.kind == "poly" else apply("tanh", dots)
        return matmul(likeness, constant(graph, weights))


def pair_weights(coefficients: Array, counts: Sequence[int]) -> Array:
    """The weight of each support vector for each pair of classes: (0, 1), (0, 2) ... (1, 2) ...

    Class i has `counts[i]` vectors, and each has a row of `coefficients` for each other class.
    """
    ends, pairs = np.cumsum([0, *counts]), len(counts) * (len(counts) - 1) // 2
    nbytes = max(int(ends[-1]), len(counts)) * pairs * FLOAT32.itemsize  # the votes take as much
    limits.require_within(nbytes, limits.SPARSE_BYTES, "the coefficients' dense size in bytes")
    weights = np.zeros((ends[-1], pairs), FLOAT32)
    for pair, (i, j) in enumerate(zip(*np.triu_indices(len(counts), 1), strict=True)):
        for own, row in ((i, j - 1), (j, i)):
            vectors = slice(ends[own], ends[own + 1])
            weights[vectors, pair] = coefficients[row, vectors]
    return weights


def most_voted(decisions: Value, classes: int) -> Value:
    """A pair votes for its first class if its decision is positive, and else for its second."""
    firsts, seconds = np.triu_indices(classes, 1)
    identity = np.eye(classes, dtype=FLOAT32)
    gains = constant(decisions.graph, identity[firsts] - identity[seconds])
    return argmax(matmul(cast(decisions > 0, FLOAT32), gains) + identity[seconds].sum(0))


def class_probabilities(decisions: Value, slopes: Array, offsets: Array, classes: int) -> Value:
    """Platt's sigmoid gives the odds within each pair, and coupling makes those agree."""
    graph, rows, pairs = decisions.graph, decisions.dims[0], len(slopes)
    wins = apply("sigmoid", -(decisions * slopes + offsets))
    wins = trace(lambda t: t.max(_LEAST_PROBABILITY).min(1 - _LEAST_PROBABILITY), wins)
    # From here the rows are the last axis, so that kernels fill their vectors with them.
    wins = transposed(wins, (1, 0))
    odds = concat([wins, 1 - wins, full(graph, (1, rows), 0, FLOAT32)], 0)
    places = np.full((classes, classes), 2 * pairs)
    firsts, seconds = np.triu_indices(classes, 1)
    places[firsts, seconds], places[seconds, firsts] = np.arange(2 * pairs).reshape(2, pairs)
    beats, loses = (gather(odds, constant(graph, each)) for each in (places, places.T))
    return transposed(_coupled(beats, loses, classes), (1, 0))


def _coupled(beats: Value, loses: Value, classes: int) -> Value:
    """Minimises pᵀQp by coordinate descent: the second method of Wu, Lin and Weng (2004).

    `beats[i, j]` is the probability that class i beats class j, and `loses` is its transpose.
    """
    graph, rows = beats.graph, beats.dims[2]
    identity = constant(graph, np.eye(classes, dtype=FLOAT32)[..., None])
    diagonal = reduce_sum(loses * loses, 1)
    q = identity * diagonal - beats * loses

    def sweep(_: Value, states: Sequence[Value], __: Sequence[Value]) -> Round:
        [p] = states
        qp = reduce_sum(q * p, 1)
        pqp = reduce_sum(p * qp, 0)
        is_unsettled = reduce_max(abs(qp - pqp), 0) >= _TOLERANCE / classes

        def descend(number: Value, states: Sequence[Value], entries: Sequence[Value]) -> Round:
            (p, qp, pqp), (unit, q_row, q_own) = states, entries
            qp_own = gather(qp, number)
            step = apply("where", is_unsettled, (pqp - qp_own) / q_own, 0)
            total = step + 1
            pqp = (pqp + step * (step * q_own + 2 * qp_own)) / total / total
            return Round([(p + step * unit) / total, (qp + step * q_row) / total, pqp], [])

        p = scan(descend, [p, qp, pqp], [identity, q, diagonal])[0]
        return Round([p], [], view(reduce_max(is_unsettled), ()))

    uniform = full(graph, (classes, rows), 1 / classes, FLOAT32)
    return loop(graph, sweep, [uniform], constant(graph, _MOST_ROUNDS, INT64), None)[0]
