"""Recurrent networks: the plain one, the GRU and the LSTM.

One product takes all the steps' inputs through their weights. Only the rest is a loop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from flowengine.layers import activation
from flowengine.layers.bodies import as_formula
from flowengine.layers.control import Round, scan
from flowengine.layers.conversion import cast
from flowengine.layers.creation import full, positions, size_value, zeros
from flowengine.layers.graph import Value, layer
from flowengine.layers.indexing import checked
from flowengine.layers.known import settled
from flowengine.layers.movement import (
    broadcast_to,
    concat,
    expand,
    expand_dims,
    reverse,
    split,
    squeeze,
    transpose,
    view,
)
from flowengine.layers.normalisation import standardised
from flowengine.layers.numbers import real, stored
from flowengine.layers.products import matmul
from flowengine.layers.terms import apply
from flowengine.ops.quant import Quant
from flowengine.ops.recurrent import LstmCell
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT64, require

LAYER_NORM_EPSILON = 1e-8

Activation: TypeAlias = Callable[[Value], Value]


class Cell(NamedTuple):
    """One kind of step, with its weights."""

    from_input: Value  # as (inputs, gates * cells)
    bias: Value | None  # of that product
    widths: Sequence[Dim]  # of the states. The first state is the output
    advance: Callable[[Value, Sequence[Value]], list[Value]]  # from that product and the states


def run_cell(
    cell: Cell,
    x: Value,
    initial: Sequence[Value | None],
    lengths: Value | None = None,
    is_backwards: bool = False,
) -> list[Value]:
    """Runs over (time, batch, inputs). Gives the outputs of all steps, and then the last states.

    Past a sequence's length its states stay and its outputs are 0. With no steps its states are 0.
    """
    graph, (steps, batch, _) = x.graph, x.dims
    shares = matmul(x, cell.from_input)
    scanned = [shares if cell.bias is None else shares + cell.bias]
    if lengths is not None:
        lengths = cast(lengths, INT64)
        # As an index, a negative length would count from the end.
        lengths = apply("where", lengths < 0, size_value(graph, steps + 1), lengths)
        lengths = view(checked(lengths, steps + 1), (batch, 1))
        scanned.append(positions(graph, steps, 2) < lengths)

    def step(_: Value, old: Sequence[Value], entries: Sequence[Value]) -> Round:
        new = cell.advance(entries[0], old)
        if lengths is None:
            return Round(new, new[:1])
        kept = [apply("where", entries[1], *pair) for pair in zip(new, old, strict=True)]
        return Round(kept, [apply("where", entries[1], new[0], 0)])

    def in_turn(sequence: Value) -> Value:
        return reverse(sequence, [0]) if is_backwards else sequence

    states = [
        broadcast_to(given, (batch, width)) if given else full(graph, (batch, width), 0, x.dtype)
        for given, width in zip(initial, cell.widths, strict=True)
    ]
    *states, outputs = scan(step, states, list(map(in_turn, scanned)))
    if lengths is not None:
        states = [apply("where", lengths > 0, state, 0) for state in states]
    return [in_turn(outputs), *states]


def rnn_cell(
    input_weights: Value, recurrent_weights: Value, bias: Value | None, function: Activation
) -> Cell:
    """h = function(x @ input_weights.T + h @ recurrent_weights.T + bias)"""
    from_state = _matrix([recurrent_weights])

    def advance(share: Value, states: Sequence[Value]) -> list[Value]:
        return [function(matmul(states[0], from_state) + share)]

    return Cell(_matrix([input_weights]), bias, from_state.dims[:1], advance)


def gru_cell(
    input_weights: Value,
    recurrent_weights: Value,
    biases: Sequence[Value],
    functions: Sequence[Activation],
    resets_product: bool,
) -> Cell:
    """The weights' rows are those of the update gate, the reset gate and the candidate.

    `biases` are none, or one for each of the two matrices. `functions` are for the gates and for
    the candidate. The reset gate scales the state, or with `resets_product` the state's product.
    """
    gate, candidate = functions
    from_state = _matrix([recurrent_weights])
    width = from_state.dims[0]
    for_gates, for_candidate = split(from_state, [2 * width, width])

    def advance(share: Value, states: Sequence[Value]) -> list[Value]:
        [h], (to_update, to_reset, to_new) = states, split(share, 3)
        if resets_product:
            recalled = matmul(h, from_state)
            by_update, by_reset, by_new = split(recalled + biases[1] if biases else recalled, 3)
            by_new = gate(to_reset + by_reset) * by_new
        else:
            by_update, by_reset = split(matmul(h, for_gates), 2)
            by_new = matmul(gate(to_reset + by_reset) * h, for_candidate)
        update = gate(to_update + by_update)
        return [(1 - update) * candidate(to_new + by_new) + update * h]

    bias = None if not biases else biases[0] if resets_product else biases[0] + biases[1]
    return Cell(_matrix([input_weights]), bias, [width], advance)


class LstmGate(NamedTuple):
    """The weights of one gate of an LSTM.

    The two matrices are (cells, inputs) and (cells, outputs). The rest have one entry for each
    cell.
    """

    input_weights: Value
    recurrent_weights: Value
    bias: Value | None = None
    peephole: Value | None = None
    layer_norm: Value | None = None


@dataclass(frozen=True)
class Lstm:
    """An LSTM's weights and options. Without its input or its forget gate, that is 1 - the other.

    `functions` are for the gates, for the candidate, and for the cell state on its way out.
    """

    gates: dict[str, LstmGate]  # "input", "forget", "cell" and "output"
    functions: Sequence[Activation]
    cell_clip: float = 0
    finish: Activation = lambda h: h  # what turns the gated cell state into the output

    def cell(self) -> Cell:
        gates = self.gates.values()
        from_state = _matrix([gate.recurrent_weights for gate in gates])
        graph, dtype = from_state.graph, from_state.dtype
        cells = self.gates["cell"].recurrent_weights.dims[0]
        biases = [
            real(gate.bias) if gate.bias and not gate.layer_norm else zeros(graph, cells, dtype)
            for gate in gates
        ]
        state, output = (
            as_formula(graph, equation, [dtype] * (len(gates) + 1))
            for equation in (self._new_state, self._output)
        )

        def advance(share: Value, states: Sequence[Value]) -> list[Value]:
            h, c = states
            sums = matmul(h, from_state) + share
            if state and output:
                h, c = graph.emit_all(LstmCell(state, output), sums, c)
            else:  # a peephole, a normalisation, or an activation that is not elementwise
                totals = split(sums, len(gates))
                c = self._new_state(*totals, c)
                h = self._output(*totals, c)
            return [self.finish(h), c]

        from_input = _matrix([gate.input_weights for gate in gates])
        bias = concat([view(expand(each, (1, cells)), [cells]) for each in biases])
        return Cell(from_input, bias, [from_state.dims[0], cells], advance)

    def _new_state(self, *operands: Value) -> Value:
        """From each gate's sum, and the old cell state."""
        opened = {
            name: self._gate(name, operands) for name in ("input", "forget") if name in self.gates
        }
        admitted = opened.get("input") or 1 - opened["forget"]
        kept = opened.get("forget") or 1 - opened["input"]
        return _clipped(
            kept * operands[-1] + admitted * self._gate("cell", operands), self.cell_clip
        )

    def _output(self, *operands: Value) -> Value:
        """From each gate's sum, and the new cell state."""
        return self._gate("output", operands) * self.functions[2](operands[-1])

    def _gate(self, name: str, operands: Sequence[Value]) -> Value:
        gate, y = self.gates[name], operands[list(self.gates).index(name)]
        y = y + real(gate.peephole) * operands[-1] if gate.peephole else y
        if gate.layer_norm:
            y = standardised(y, [y.rank - 1], LAYER_NORM_EPSILON) * real(gate.layer_norm)
            y = y + real(gate.bias) if gate.bias else y
        return self.functions[name == "cell"](y)


@layer
def lstm(
    x: Value,
    output_state: Value | None = None,
    cell_state: Value | None = None,
    *,
    input_gate: LstmGate | None,
    forget_gate: LstmGate,
    cell_gate: LstmGate,
    output_gate: LstmGate,
    projection: Value | None = None,
    projection_bias: Value | None = None,
    cell_clip: float = 0,
    projection_clip: float = 0,
    cell_activation: Callable[[Value], Value] = activation.tanh,
    quant: Quant | None = None,
    name: str | None = None,
) -> tuple[Value, Value, Value]:
    """One step of (batch, inputs), or any number of them in (batch, time, inputs).

    Returns the output, then the last output state and cell state. States start at zero by default.
    With no input gate, that gate is one minus the forget gate (CIFG). A clip of 0 means none.
    Quantized operands are computed in float32, and the cell state is returned as float32.
    """
    require(x.rank in (2, 3), "the input must be (batch, inputs) or (batch, time, inputs)")
    require(cell_gate.peephole is None, "the cell gate has no peephole")
    require(min(cell_clip, projection_clip) >= 0, "a clip must not be negative")
    require(projection is not None or projection_bias is None, "projection_bias needs a projection")
    project = projection and _matrix([projection])

    def finish(h: Value) -> Value:
        if project is not None:
            h = h @ project if projection_bias is None else h @ project + real(projection_bias)
            h = _clipped(h, projection_clip)
        return real(stored(h, x, quant)) if x.quant else h  # the next step sees the rounded state

    gates = {"forget": forget_gate, "cell": cell_gate, "output": output_gate}
    gates = {"input": input_gate, **gates} if input_gate else gates
    functions = activation.sigmoid, cell_activation, cell_activation
    steps = transpose(real(x), (1, 0, 2)) if x.rank == 3 else expand_dims(real(x), 0)
    initial = [state and real(state) for state in (output_state, cell_state)]
    y, h, c = run_cell(Lstm(gates, functions, cell_clip, finish).cell(), steps, initial)
    y = transpose(y, (1, 0, 2)) if x.rank == 3 else squeeze(y, [0])
    return stored(y, x, quant), stored(h, x, quant), c if x.quant else stored(c, x, None)


def _matrix(parts: Sequence[Value]) -> Value:
    """Weights of (cells, inputs) for each gate, as one matrix of (inputs, gates * cells)."""
    require(all(part.rank == 2 for part in parts), "weights must be matrices")
    rows = [settled(real(part)) for part in parts]
    require(len({part.dims for part in rows}) == 1, "the gates' weights must have one shape")
    return transpose(rows[0] if len(rows) == 1 else concat(rows, 0), (1, 0))


def _clipped(x: Value, limit: float) -> Value:
    return activation.bounded_relu(x, limit, -limit) if limit else x
