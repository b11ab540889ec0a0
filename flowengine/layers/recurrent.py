"""The LSTM layer."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flowengine.layers import activation
from flowengine.layers.graph import Value, layer
from flowengine.layers.movement import expand_dims, stack, transpose, unstack
from flowengine.layers.numbers import real, stored
from flowengine.ops.quant import Quant
from flowengine.ops.reductions import LayerNorm
from flowengine.ops.types import require

_LAYER_NORM_EPSILON = 1e-8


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
    """One step of (batch, inputs), or a fixed number of them in (batch, time, inputs).

    Returns the output, then the last output state and cell state. States start at zero by default.
    With no input gate, that gate is one minus the forget gate (CIFG). A clip of 0 means none.
    Quantized operands are computed in float32, and the cell state is returned as float32.
    """
    require(x.rank in (2, 3), "the input must be (batch, inputs) or (batch, time, inputs)")
    require(cell_gate.peephole is None, "the cell gate has no peephole")
    require(min(cell_clip, projection_clip) >= 0, "a clip must not be negative")
    require(projection is not None or projection_bias is None, "projection_bias needs a projection")
    forget, candidate, expose = map(_gate, (forget_gate, cell_gate, output_gate))
    admit = input_gate and _gate(input_gate)
    project = projection and _matrix(projection)

    def state(given: Value | None, axis: int) -> Value:
        size = forget_gate.recurrent_weights.type.shape_at({})[axis]
        return real(given or x.graph.constant(np.zeros((1, size), np.float32)))

    h, c, outputs = state(output_state, 1), state(cell_state, 0), []
    for step in unstack(real(x) if x.rank == 3 else expand_dims(real(x), 1), 1):
        kept = activation.sigmoid(forget(step, h, c))
        admitted = activation.sigmoid(admit(step, h, c)) if admit else 1 - kept
        c = _clipped(kept * c + admitted * cell_activation(candidate(step, h, c)), cell_clip)
        h = activation.sigmoid(expose(step, h, c)) * cell_activation(c)
        if project is not None:
            h = h @ project if projection_bias is None else h @ project + real(projection_bias)
            h = _clipped(h, projection_clip)
        outputs.append(stored(h, x, quant))
        h = real(outputs[-1]) if x.quant else h  # the next step sees the rounded state
    output = stack(outputs, 1) if x.rank == 3 else outputs[0]
    return output, outputs[-1], c if x.quant else stored(c, x, None)


def _matrix(weights: Value) -> Value:
    require(weights.rank == 2 and weights.type.is_static, "weights must be matrices of fixed shape")
    return transpose(real(weights), (1, 0))


def _gate(gate: LstmGate) -> Callable[[Value, Value, Value], Value]:
    """What a gate sums, as a function of the input and the two states."""
    from_input, from_state = _matrix(gate.input_weights), _matrix(gate.recurrent_weights)
    bias, peephole, scale = (value and real(value) for value in gate[2:])

    def total(x: Value, h: Value, c: Value) -> Value:
        y = x @ from_input + h @ from_state
        y = y if peephole is None else y + peephole * c
        if scale is not None:
            y = y.graph.emit(LayerNorm(None, _LAYER_NORM_EPSILON), y) * scale
        return y if bias is None else y + bias

    return total


def _clipped(x: Value, limit: float) -> Value:
    return activation.bounded_relu(x, limit, -limit) if limit else x
