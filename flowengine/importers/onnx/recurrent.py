"""Converters for RNN, GRU and LSTM.

One product takes all the steps' inputs through their weights. Only the rest is a loop.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from flowengine.importers.onnx import bodies
from flowengine.importers.onnx.bodies import Round
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.slicing import pieces
from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked
from flowengine.layers.terms import Term
from flowengine.ops.dense import MatMul
from flowengine.ops.movement import Concat
from flowengine.ops.types import INT64, may_equal, require

Activation: TypeAlias = Callable[[Term], Term]

# Each takes its input, then as many of alpha and beta as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (lambda t: t.max(0), ()),
    "tanh": (lambda t: t.call("tanh"), ()),
    "sigmoid": (lambda t: t.call("sigmoid"), ()),
    "softsign": (lambda t: t / (t.call("abs") + 1), ()),
    "softplus": (lambda t: t.max(0) + (-t.call("abs")).call("exp").call("log1p"), ()),
    "leakyrelu": (lambda t, a: (t * a).where(t < 0, t), (0.01,)),
    "thresholdedrelu": (lambda t, a: t.where(t > a, 0), (1.0,)),
    "elu": (lambda t, a: (t.call("expm1") * a).where(t < 0, t), (1.0,)),
    "affine": (lambda t, a, b: t * a + b, (1.0, 0.0)),
    "scaledtanh": (lambda t, a, b: (t * b).call("tanh") * a, (1.0, 1.0)),
    "hardsigmoid": (lambda t, a, b: (t * a + b).max(0).min(1), (0.2, 0.5)),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    unused = iter(alphas), iter(betas)
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"unknown activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = tuple(map(next, unused, defaults))
        yield lambda t, f=function, n=numbers: f(t, *n)  # type: ignore[misc]


@dataclass(frozen=True)
class Direction:
    """What one direction's steps use."""

    number: int
    weights: Value  # from the state, as (hidden, gates * hidden)
    bias: Value | None  # of that product, if it could not be added beforehand
    functions: Sequence[Activation]
    clip: float | None

    def gate(self, function: int, t: Term) -> Term:
        return self.functions[function](
            t if self.clip is None else t.max(-self.clip).min(self.clip)
        )


# A function of a node, the direction, the step's share from the input, and the states.
Cell: TypeAlias = Callable[[Node, Direction, Value, Sequence[Value]], list[Value]]


def _gates(node: Node, x: Value, count: int) -> list[Value]:
    return pieces(node, x, x.rank - 1, [x.dims[-1] // count] * count)


def _product(node: Node, a: Value, b: Value) -> Value:
    return node.add(MatMul(None), a, b)


def _layer(
    node: Node,
    cell: Cell,
    usual: Sequence[str],
    gates: int,
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    keeps_bias_apart: bool = False,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Value]:
    x, from_input, from_state, biases, lengths = operands
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(
        direction
    )
    require(backwards is not None, f"unknown direction {direction!r}")
    assert backwards is not None
    require(x.rank == from_input.rank == from_state.rank == 3, "X, W and R must have rank 3")
    x = node.transpose(x, (1, 0, 2)) if layout else x
    (steps, batch, _), hidden = x.dims, from_state.dims[2]
    fits = may_equal(hidden, hidden_size or hidden) and all(
        may_equal(w.dims[0], len(backwards)) and may_equal(w.dims[1], gates * hidden)
        for w in (from_input, from_state)
    )
    require(fits, f"weights {from_input.type} and {from_state.type} do not fit the attributes")
    names = activations or [*usual] * len(backwards)
    functions = list(_activations(names, activation_alpha, activation_beta))
    require(
        len(names) >= len(usual) * len(backwards), f"needs {len(usual)} activations a direction"
    )
    scanned = []
    if lengths is not None:
        lengths = node.reshape(checked(node.cast(lengths, INT64), steps + 1), (batch, 1))
        scanned.append(node.positions(steps, 2) < lengths)

    def run(number: int, is_reversed: bool) -> list[Value]:
        w, r = (
            node.transpose(node.pick(node.settled(m), 0, number), (1, 0))
            for m in (from_input, from_state)
        )
        shares, apart = _product(node, x, w), None
        if biases is not None:
            first, apart = _gates(node, node.pick(biases, 0, number), 2)
            shares, apart = (
                (shares + first, apart) if keeps_bias_apart else (shares + (first + apart), None)
            )
        own = Direction(number, r, apart, functions[number * len(usual) :], clip)

        def step(inner: Node, _: Value, old: Sequence[Value], entries: Sequence[Value]) -> Round:
            new, output = (states := cell(inner, own, entries[0], old)), states[0]
            if lengths is not None:  # past its sequence's end, a state stays and the output is 0
                new = [
                    inner.apply("where", entries[1], *pair) for pair in zip(new, old, strict=True)
                ]
                output = inner.apply("where", entries[1], output, 0)
            return Round(new, [output])

        states = [
            node.full((batch, hidden), 0, x.dtype)
            if given is None
            else node.reshape(node.pick(given, int(bool(layout)), number), (batch, hidden))
            for given in initial
        ]
        sequences = [node.reverse(s, 0) if is_reversed else s for s in (shares, *scanned)]
        *states, outputs = bodies.scan(node, step, states, sequences)
        if lengths is not None:
            states = [node.apply("where", lengths > 0, state, 0) for state in states]
        return [node.reverse(outputs, 0) if is_reversed else outputs, *states]

    results = []
    for parts in zip(*map(run, range(len(backwards)), backwards), strict=True):
        axis = parts[0].rank - 2
        y = node.add(
            Concat(axis), *(node.reshape(p, (*p.dims[:axis], 1, batch, hidden)) for p in parts)
        )
        results.append(node.transpose(y, (axis + 1, *range(axis + 1), axis + 2)) if layout else y)
    return results


@converts("RNN")
@in_float32
def rnn(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def cell(inner: Node, own: Direction, share: Value, states: Sequence[Value]) -> list[Value]:
        recalled = _product(inner, states[0], own.weights)
        return [inner.trace(lambda a, b: own.gate(0, a + b), recalled, share)]

    return _layer(node, cell, ["tanh"], 1, (x, w, r, biases, lengths), [initial], **attributes)


@converts("GRU")
@in_float32
def gru(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell(inner: Node, own: Direction, share: Value, states: Sequence[Value]) -> list[Value]:
        [h], (to_update, to_reset, to_new) = states, _gates(inner, share, 3)
        if linear_before_reset:
            recalled = _product(inner, h, own.weights)
            recalled = recalled if own.bias is None else inner.apply("add", recalled, own.bias)
            by_update, by_reset, by_new = _gates(inner, recalled, 3)
            by_new = inner.trace(lambda a, b, t: own.gate(0, a + b) * t, to_reset, by_reset, by_new)
        else:
            for_update, for_reset, for_new = split[own.number]
            by_update, by_reset = _product(inner, h, for_update), _product(inner, h, for_reset)
            kept = inner.trace(lambda a, b, t: own.gate(0, a + b) * t, to_reset, by_reset, h)
            by_new = _product(inner, kept, for_new)

        def blend(a: Term, b: Term, c: Term, d: Term, old: Term) -> Term:
            update = own.gate(0, a + b)
            return (1 - update) * own.gate(1, c + d) + update * old

        return [inner.trace(blend, to_update, by_update, to_new, by_new, h)]

    matrices = node.transpose(node.settled(r), (0, 2, 1))
    split = [_gates(node, node.pick(matrices, 0, n), 3) for n in range(1 + (r.dims[0] == 2))]
    operands, is_apart = (x, w, r, biases, lengths), bool(linear_before_reset)
    return _layer(node, cell, ["sigmoid", "tanh"], 3, operands, [initial], is_apart, **attributes)


@converts("LSTM")
@in_float32
def lstm(
    node: Node,
    x: Value,
    w: Value,
    r: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell(inner: Node, own: Direction, share: Value, states: Sequence[Value]) -> list[Value]:
        h, c = states
        sums = inner.apply("add", _product(inner, h, own.weights), share)
        admit, expose, forget, candidate = _gates(inner, sums, 4)
        peeps = _gates(inner, inner.pick(peepholes, 0, own.number), 3) if peepholes else [None] * 3

        def peeping(total: Value, weights: Value | None, state: Value) -> Value:
            return (
                inner.trace(lambda t, p, s: t + p * s, total, weights, state) if weights else total
            )

        def remember(i: Term, f: Term, g: Term, old: Term) -> Term:
            admitted = own.gate(0, i)
            return (1 - admitted if input_forget else own.gate(0, f)) * old + admitted * own.gate(
                1, g
            )

        c = inner.trace(
            remember, peeping(admit, peeps[0], c), peeping(forget, peeps[2], c), candidate, c
        )
        h = inner.trace(
            lambda o, s: own.gate(0, o) * own.functions[2](s), peeping(expose, peeps[1], c), c
        )
        return [h, c]

    usual, operands = ["sigmoid", "tanh", "tanh"], (x, w, r, biases, lengths)
    return _layer(node, cell, usual, 4, operands, [initial_h, initial_c], **attributes)
