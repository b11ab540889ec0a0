"""Converters for the optimisers of ai.onnx.preview.training. Each makes one step of descent.

They take a learning rate and the number of steps so far. Then come all the tensors to optimise, all
their gradients, and all of each kind of state. The results are the new tensors and states.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.layers.terms import Term, trace
from flowengine.ops.types import require

_DOMAIN = "ai.onnx.preview.training"
# The defaults are float32, as attributes are. That shows in the fifth digit of `1 - beta`.
_ALPHA, _BETA, _EPSILON = np.array([0.9, 0.999, 1e-6], np.float32).tolist()


def _for_each_tensor(
    step: Callable[..., Sequence[Value]],
    rate: Value,
    count: Value,
    operands: Sequence[Value],
    states: int,
    decay: float,
) -> list[Value]:
    """Calls `step(rate, count, x, gradient, *states)`, with the weight decay in the gradient."""
    tensors, rest = divmod(len(operands), 2 + states)
    require(not rest, f"after R and T it needs {2 + states} inputs for each tensor")
    require(rate.type.size == count.type.size == 1, "R and T must each be one number")
    results = []
    for first in range(tensors):
        x, gradient, *others = operands[first::tensors]
        same = all(each.dtype == x.dtype for each in (gradient, *others))
        require(same, "a tensor, its gradient and its states must have one dtype")
        numbers = (cast(view(number, ()), x.dtype) for number in (rate, count))
        results.append(step(*numbers, x, x * decay + gradient, *others))
    return [y for kind in zip(*results, strict=True) for y in kind]


@converts(f"{_DOMAIN}.Adagrad")
def adagrad(
    node: Node,
    rate: Value,
    count: Value,
    *operands: Value,
    decay_factor: float = 0.0,
    epsilon: float = _EPSILON,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def step(r: Value, t: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = squares + gradient * gradient
        slowed = r / (1 + t * decay_factor)
        return [x - slowed * gradient / (layers.sqrt(squares) + epsilon), squares]

    return _for_each_tensor(step, rate, count, operands, 1, norm_coefficient)


@converts(f"{_DOMAIN}.Adam")
def adam(
    node: Node,
    rate: Value,
    count: Value,
    *operands: Value,
    alpha: float = _ALPHA,
    beta: float = _BETA,
    epsilon: float = _EPSILON,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    def unbiased(r: Term, t: Term) -> Term:
        return (r * _filled(beta, t).call("sqrt") / _filled(alpha, t)).where(t > 0, r)

    def step(
        r: Value, t: Value, x: Value, gradient: Value, mean: Value, squares: Value
    ) -> list[Value]:
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        moved = x - trace(unbiased, r, t) * mean / (layers.sqrt(squares) + epsilon)
        return [moved * (1 - norm_coefficient_post), mean, squares]

    return _for_each_tensor(step, rate, count, operands, 2, norm_coefficient)


def _filled(decay: float, steps: Term) -> Term:
    """`1 - decay ** steps`: the weight that a running average has gathered since it was 0."""
    if decay > 0:  # in a form that keeps its digits when the decay is near 1
        return -(steps * math.log(decay)).call("expm1")
    return 1 - steps.number(decay).call("pow", steps)


@converts(f"{_DOMAIN}.Momentum")
def momentum(
    node: Node,
    rate: Value,
    count: Value,
    *operands: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    require(mode in ("standard", "nesterov"), f"unknown mode {mode!r}")

    def step(r: Value, t: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        velocity = velocity * alpha + gradient * trace(lambda n: n.number(beta).where(n > 0, 1), t)
        direction = gradient + velocity * alpha if mode == "nesterov" else velocity
        return [x - r * direction, velocity]

    return _for_each_tensor(step, rate, count, operands, 1, norm_coefficient)
