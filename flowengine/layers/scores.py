"""Turns the raw scores of a classical model into probabilities. Scores are (rows, classes)."""

import math
from collections.abc import Callable

from flowengine.layers.activation import softmax
from flowengine.layers.graph import Value
from flowengine.layers.movement import concat
from flowengine.layers.reduction import reduce_max, reduce_sum
from flowengine.layers.terms import Term, apply, trace

_ZERO = 1e-7  # "softmax_zero" leaves out the scores that are no larger
_WINITZKI = 0.147


def _softmax_zero(scores: Value) -> Value:
    def weight(t: Term, largest: Term) -> Term:
        return (t - largest).call("exp").where(t.call("abs") > _ZERO, 0)

    weights = trace(weight, scores, reduce_max(scores, -1, keep_dims=True))
    return weights / reduce_sum(weights, -1, keep_dims=True)


def _probit(p: Term) -> Term:
    """The normal distribution's quantile, by Winitzki's approximation of the inverse of erf.

    It has only about three digits, but it is what ONNX Runtime computes.
    """
    x = 2 * p - 1
    log = (-(x * x)).call("log1p")
    middle, rest = 2 / (math.pi * _WINITZKI) + log / 2, log / -_WINITZKI
    root = (middle * middle + rest).call("sqrt")
    square = (rest / (root + middle)).where(middle > 0, root - middle)  # each without cancellation
    size = (2 * square).call("sqrt")
    return (-size).where(x < 0, size)


_TRANSFORMS: dict[str, Callable[[Value], Value]] = {
    "none": lambda scores: scores,
    "softmax": softmax,
    "logistic": lambda scores: apply("sigmoid", scores),
    "softmax_zero": _softmax_zero,
    "probit": lambda scores: trace(_probit, scores),
}


def transformed(scores: Value, transform: str) -> Value:
    """As in ONNX Runtime, only "probit" changes a model's score if it has just one."""
    return (
        scores if scores.dims[1] == 1 and transform != "probit" else _TRANSFORMS[transform](scores)
    )


def both_classes(score: Value, transform: str, is_probability: bool) -> Value:
    """The transformed scores of two classes, from a column with that of the second.

    The first gets what a probability leaves of 1, or else the opposite. As in ONNX Runtime, a
    softmax leaves them as they are.
    """
    other = 1 - score if is_probability and transform != "logistic" else -score
    scores = concat([other, score], 1)
    return scores if transform.startswith("softmax") else transformed(scores, transform)
