"""The activations that an attribute can name, as in a recurrent layer or a fused convolution."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from flowengine.layers.graph import Value
from flowengine.layers.terms import Term, trace
from flowengine.ops.types import require

# Each takes its input, then as many numbers as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (lambda t: t.max(0), ()),
    "tanh": (lambda t: t.call("tanh"), ()),
    "sigmoid": (lambda t: t.call("sigmoid"), ()),
    "softsign": (lambda t: t / (t.call("abs") + 1), ()),
    "softplus": (Term.softplus, ()),
    "leakyrelu": (lambda t, a: (t * a).where(t < 0, t), (0.01,)),
    "thresholdedrelu": (lambda t, a: t.where(t > a, 0), (1.0,)),
    "elu": (Term.elu, (1.0,)),
    "selu": (lambda t, a, gamma: t.elu(a) * gamma, (1.6732632, 1.050701)),
    "affine": (lambda t, a, b: t * a + b, (1.0, 0.0)),
    "scaledtanh": (lambda t, a, b: (t * b).call("tanh") * a, (1.0, 1.0)),
    "parametricsoftplus": (lambda t, a, b: (t * b).softplus() * a, (1.0, 1.0)),
    "hardsigmoid": (Term.hard_sigmoid, (0.2, 0.5)),
    "hardswish": (lambda t: t * t.hard_sigmoid(1 / 6, 0.5), ()),
    "clip": (lambda t, low, high: t.max(low).min(high), (-math.inf, math.inf)),
}


def defaults_of(name: str) -> tuple[float, ...]:
    """The usual value of each of its parameters."""
    require(name.lower() in _ACTIVATIONS, f"unknown activation {name!r}")
    return _ACTIVATIONS[name.lower()][1]


def activation(name: str, parameters: Sequence[float]) -> Callable[[Value], Value]:
    """Parameters that are left off the end take their defaults."""
    defaults, given = defaults_of(name), len(parameters)
    require(given <= len(defaults), f"{name} takes {len(defaults)} parameters, got {given}")
    function, _ = _ACTIVATIONS[name.lower()]
    return partial(trace, lambda t: function(t, *parameters, *defaults[given:]))
