"""Converters for RNN, GRU and LSTM, which translate each direction into a cell of the library."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flowengine import layers
from flowengine.importers.onnx.named_activations import activation, defaults_of
from flowengine.importers.onnx.node import Node, converts, in_float32
from flowengine.layers.graph import Value
from flowengine.layers.known import settled
from flowengine.layers.movement import pick, transposed
from flowengine.layers.recurrent import (
    Activation,
    Cell,
    Lstm,
    LstmGate,
    gru_cell,
    rnn_cell,
    run_cell,
)
from flowengine.ops.types import format_shape, may_equal, require


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    unused = iter(alphas), iter(betas)
    for name in names:
        yield activation(name, tuple(map(next, unused, defaults_of(name))))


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

    def clipping(self, function: Activation) -> Activation:
        """The activation of a gate, whose input is clipped first."""
        if (clip := self.clip) is None:
            return function
        return lambda x: function(layers.bounded_relu(x, clip, -clip))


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


class Direction(NamedTuple):
    """One direction's share of the operands and activations."""

    from_input: Value
    from_state: Value
    biases: Sequence[Value]  # none, or one for each of the two matrices
    peepholes: Value | None
    functions: Sequence[Activation]

    @property
    def bias(self) -> Value | None:
        return self.biases[0] + self.biases[1] if self.biases else None


def _layer(
    operands: Operands,
    settings: Settings,
    gates: int,
    activations: Sequence[str],
    cell_of: Callable[[Direction], Cell],
) -> list[Value]:
    """`activations` apply unless the node names others."""
    operands.check(settings, gates)
    x = transposed(operands.x, (1, 0, 2)) if settings.layout else operands.x

    def direction(number: int, is_backwards: bool) -> list[Value]:
        from_input, from_state = (
            pick(settled(w), 0, number) for w in (operands.from_input, operands.from_state)
        )
        biases = layers.split(pick(operands.biases, 0, number), 2) if operands.biases else []
        peepholes = operands.peepholes and pick(operands.peepholes, 0, number)
        functions = settings.functions(activations)[number]
        cell = cell_of(Direction(from_input, from_state, biases, peepholes, functions))
        initial = [state and pick(state, settings.layout, number) for state in operands.initial]
        return run_cell(cell, x, initial, operands.lengths, is_backwards)

    def joined(*parts: Value) -> Value:
        axis = parts[0].rank - 2
        y = layers.stack(parts, axis)
        return transposed(y, (axis + 1, *range(axis + 1), axis + 2)) if settings.layout else y

    return list(map(joined, *map(direction, range(2), _BACKWARDS[settings.direction])))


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
    def cell(own: Direction) -> Cell:
        return rnn_cell(own.from_input, own.from_state, own.bias, settings.clipping(*own.functions))

    settings = Settings(**attributes)
    return _layer(Operands(x, w, r, biases, lengths, [initial]), settings, 1, ["tanh"], cell)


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
    def cell(own: Direction) -> Cell:
        functions = list(map(settings.clipping, own.functions))
        return gru_cell(
            own.from_input, own.from_state, own.biases, functions, bool(linear_before_reset)
        )

    settings, operands = Settings(**attributes), Operands(x, w, r, biases, lengths, [initial])
    return _layer(operands, settings, 3, ["sigmoid", "tanh"], cell)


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
    def cell(own: Direction) -> Cell:
        def parts(stacked: Value | None, count: int) -> Sequence[Any]:
            return layers.split(stacked, count, 0) if stacked else [None] * count

        columns = (parts(each, 4) for each in (own.from_input, own.from_state, own.bias))
        admit, expose, forget, candidate = map(LstmGate, *columns, [*parts(own.peepholes, 3), None])
        gates = {"input": admit, "forget": forget, "cell": candidate, "output": expose}
        if input_forget:
            del gates["forget"]
        return Lstm(gates, [*map(settings.clipping, own.functions[:2]), own.functions[2]]).cell()

    settings = Settings(**attributes)
    operands = Operands(x, w, r, biases, lengths, [initial_h, initial_c], peepholes)
    return _layer(operands, settings, 4, ["sigmoid", "tanh", "tanh"], cell)
