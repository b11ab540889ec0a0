"""Converters for RNN, GRU and LSTM.

One product takes all the steps' inputs through their weights. Only the rest is a loop.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from flowengine.importers.onnx import bodies
from flowengine.importers.onnx.bodies import Round
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.importers.onnx.slicing import pieces
from flowengine.layers.graph import Value
from flowengine.layers.indexing import checked
from flowengine.layers.terms import Term
from flowengine.ops.dense import MatMul
from flowengine.ops.movement import Concat
from flowengine.ops.types import INT64, format_shape, may_equal, require

Activation: TypeAlias = Callable[[Term], Term]

# Each takes its input, then as many of alpha and beta as it has defaults for.
_ACTIVATIONS: dict[str, tuple[Callable[..., Term], tuple[float, ...]]] = {
    "relu": (lambda t: t.max(0), ()),
    "tanh": (lambda t: t.call("tanh"), ()),
    "sigmoid": (lambda t: t.call("sigmoid"), ()),
    "softsign": (lambda t: t / (t.call("abs") + 1), ()),
    "softplus": (Term.softplus, ()),
    "leakyrelu": (lambda t, a: (t * a).where(t < 0, t), (0.01,)),
    "thresholdedrelu": (lambda t, a: t.where(t > a, 0), (1.0,)),
    "elu": (Term.elu, (1.0,)),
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


_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Settings:
    """The attributes that all three operators have."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __post_init__(self) -> None:
        require(self.direction in _BACKWARDS, f"unknown direction {self.direction!r}")
        require(self.layout in (0, 1), f"unknown layout {self.layout}")
        require(self.clip is None or self.clip > 0, f"clip must be positive, got {self.clip}")

    @property
    def ways(self) -> int:
        return len(_BACKWARDS[self.direction])

    def functions(self, usual: Sequence[str]) -> list[list[Activation]]:
        """Each direction's activations."""
        names, count = self.activations or [*usual] * self.ways, len(usual)
        require(len(names) >= count * self.ways, f"needs {count} activations a direction")
        found = list(_activations(names, self.activation_alpha, self.activation_beta))
        return [found[number * count : (number + 1) * count] for number in range(self.ways)]


class Operands(NamedTuple):
    """The inputs of a recurrent node: X, W, R, B, sequence_lens, the initial states and P."""

    x: Value
    from_input: Value
    from_state: Value
    biases: Value | None
    lengths: Value | None
    initial: Sequence[Value | None]
    peepholes: Value | None = None

    def check(self, settings: Settings, gates: int) -> None:
        require(self.x.rank == self.from_state.rank == 3, "X and R must have rank 3")
        ways, batch, width = settings.ways, self.x.dims[1 - settings.layout], self.x.dims[2]
        hidden = settings.hidden_size or self.from_state.dims[2]
        state = (batch, ways, hidden) if settings.layout else (ways, batch, hidden)
        for name, operand, dims in (
            ("W", self.from_input, (ways, gates * hidden, width)),
            ("R", self.from_state, (ways, gates * hidden, hidden)),
            ("B", self.biases, (ways, 2 * gates * hidden)),
            ("sequence_lens", self.lengths, (batch,)),
            ("P", self.peepholes, (ways, 3 * hidden)),
            *(("an initial state", each, state) for each in self.initial),
        ):
            if operand is not None:
                fits = operand.rank == len(dims) and all(map(may_equal, operand.dims, dims))
                require(fits, f"{name} must have shape {format_shape(dims)}, got {operand.type}")


@dataclass(frozen=True)
class Direction:
    """What one direction's steps use."""

    number: int
    weights: Value  # from the state, as (hidden, gates * hidden)
    bias: Value | None  # of that product, if it could not be added beforehand
    functions: Sequence[Activation]
    clip: float | None

    def gate(self, function: int, t: Term) -> Term:
        clipped = t if self.clip is None else t.max(-self.clip).min(self.clip)
        return self.functions[function](clipped)


@dataclass(frozen=True)
class Cell:
    """What sets one of the operators apart."""

    # Gives the new states from a node, the direction, the step's share of the input, and the old.
    advance: Callable[[Node, Direction, Value, Sequence[Value]], list[Value]]
    gates: int
    activations: Sequence[str]  # unless the node names others
    keeps_bias_apart: bool = False


def _gates(node: Node, x: Value, count: int) -> list[Value]:
    return pieces(node, x, x.rank - 1, [x.dims[-1] // count] * count)


def _product(node: Node, a: Value, b: Value) -> Value:
    return node.add(MatMul(None), a, b)


def _matrix(node: Node, weights: Value, direction: int) -> Value:
    return node.transpose(node.pick(node.settled(weights), 0, direction), (1, 0))


def _layer(node: Node, cell: Cell, operands: Operands, settings: Settings) -> list[Value]:
    operands.check(settings, cell.gates)
    x = node.transpose(operands.x, (1, 0, 2)) if settings.layout else operands.x
    (steps, batch, _), lengths = x.dims, operands.lengths
    if lengths is not None:
        lengths = node.cast(lengths, INT64)
        # As an index, a negative length would count from the end.
        lengths = node.apply("where", lengths < 0, node.size(steps + 1), lengths)
        lengths = node.reshape(checked(lengths, steps + 1), (batch, 1))
    operands = operands._replace(x=x, lengths=lengths)
    directions = [_direction(node, cell, operands, settings, n) for n in range(settings.ways)]

    def joined(*parts: Value) -> Value:
        axis = parts[0].rank - 2
        widened = (node.reshape(p, (*p.dims[:axis], 1, *p.dims[axis:])) for p in parts)
        y = node.add(Concat(axis), *widened)
        return node.transpose(y, (axis + 1, *range(axis + 1), axis + 2)) if settings.layout else y

    return list(map(joined, *directions))


def _direction(
    node: Node, cell: Cell, operands: Operands, settings: Settings, number: int
) -> list[Value]:
    """Its outputs at all steps, and its last states."""
    x, lengths, hidden = operands.x, operands.lengths, operands.from_state.dims[2]
    steps, batch, _ = x.dims
    shares, apart = _product(node, x, _matrix(node, operands.from_input, number)), None
    if operands.biases is not None:
        first, second = _gates(node, node.pick(operands.biases, 0, number), 2)
        if cell.keeps_bias_apart:
            shares, apart = shares + first, second
        else:
            shares = shares + (first + second)
    functions = settings.functions(cell.activations)[number]
    weights = _matrix(node, operands.from_state, number)
    own = Direction(number, weights, apart, functions, settings.clip)

    def step(inner: Node, _: Value, old: Sequence[Value], entries: Sequence[Value]) -> Round:
        new = cell.advance(inner, own, entries[0], old)
        if lengths is None:
            return Round(new, new[:1])
        # Past its sequence's end, a state stays and the output is 0.
        kept = [inner.apply("where", entries[1], *pair) for pair in zip(new, old, strict=True)]
        return Round(kept, [inner.apply("where", entries[1], new[0], 0)])

    def in_turn(sequence: Value) -> Value:
        return node.reverse(sequence, 0) if _BACKWARDS[settings.direction][number] else sequence

    states = [
        node.full((batch, hidden), 0, x.dtype)
        if given is None
        else node.reshape(node.pick(given, settings.layout, number), (batch, hidden))
        for given in operands.initial
    ]
    scanned = [shares] if lengths is None else [shares, node.positions(steps, 2) < lengths]
    *states, outputs = bodies.scan(node, step, states, list(map(in_turn, scanned)))
    if lengths is not None:
        states = [node.apply("where", lengths > 0, state, 0) for state in states]
    return [in_turn(outputs), *states]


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
    def advance(inner: Node, own: Direction, share: Value, states: Sequence[Value]) -> list[Value]:
        recalled = _product(inner, states[0], own.weights)
        return [inner.trace(lambda a, b: own.gate(0, a + b), recalled, share)]

    operands = Operands(x, w, r, biases, lengths, [initial])
    return _layer(node, Cell(advance, 1, ["tanh"]), operands, Settings(**attributes))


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
    def advance(inner: Node, own: Direction, share: Value, states: Sequence[Value]) -> list[Value]:
        [h], (to_update, to_reset, to_new) = states, _gates(inner, share, 3)
        if linear_before_reset:
            recalled = _product(inner, h, own.weights)
            recalled = recalled if own.bias is None else inner.apply("add", recalled, own.bias)
            by_update, by_reset, by_new = _gates(inner, recalled, 3)
            by_new = inner.trace(lambda a, b, t: own.gate(0, a + b) * t, to_reset, by_reset, by_new)
        else:
            for_update, for_reset, for_new = split(own.weights)
            by_update, by_reset = _product(inner, h, for_update), _product(inner, h, for_reset)
            kept = inner.trace(lambda a, b, t: own.gate(0, a + b) * t, to_reset, by_reset, h)
            by_new = _product(inner, kept, for_new)

        def blend(a: Term, b: Term, c: Term, d: Term, old: Term) -> Term:
            update = own.gate(0, a + b)
            return (1 - update) * own.gate(1, c + d) + update * old

        return [inner.trace(blend, to_update, by_update, to_new, by_new, h)]

    split = functools.cache(lambda weights: _gates(node, weights, 3))  # once, for all the steps
    cell = Cell(advance, 3, ["sigmoid", "tanh"], keeps_bias_apart=bool(linear_before_reset))
    return _layer(node, cell, Operands(x, w, r, biases, lengths, [initial]), Settings(**attributes))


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
    def advance(inner: Node, own: Direction, share: Value, states: Sequence[Value]) -> list[Value]:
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
            retained = 1 - admitted if input_forget else own.gate(0, f)
            return retained * old + admitted * own.gate(1, g)

        def show(o: Term, state: Term) -> Term:
            return own.gate(0, o) * own.functions[2](state)

        admit, forget = peeping(admit, peeps[0], c), peeping(forget, peeps[2], c)
        c = inner.trace(remember, admit, forget, candidate, c)
        return [inner.trace(show, peeping(expose, peeps[1], c), c), c]

    cell = Cell(advance, 4, ["sigmoid", "tanh", "tanh"])
    operands = Operands(x, w, r, biases, lengths, [initial_h, initial_c], peepholes)
    return _layer(node, cell, operands, Settings(**attributes))
