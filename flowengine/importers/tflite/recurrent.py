"""Converters for TFLite's recurrent operators, which update their states in variable tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from flowengine import layers
from flowengine.importers.tflite.node import Node, converts, recurrent_activation, signed_weights
from flowengine.layers.graph import Value
from flowengine.layers.integer_lstm import IntegerLstm
from flowengine.layers.numbers import quantized, real
from flowengine.layers.recurrent import rnn_cell, run_cell
from flowengine.layers.svdf import svdf
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import FLOAT32, require

Operands: TypeAlias = Sequence[Value | None]
# One direction of a network. It takes the input, the weights, and the positions of its states among
# the node's inputs, which it updates. Its input and result are (batch, time, features).
Direction: TypeAlias = Callable[[Value, Operands, Sequence[int]], Value]

_LSTM_WEIGHTS = 17  # 4 for the input, 4 recurrent, 3 peepholes, 4 biases, 2 for the projection
_GATES = "input", "forget", "cell", "output"
_RELU, _TANH = 1, 4  # in ActivationFunctionType


def _signed(x: Value, operands: Operands) -> Operands:
    return [operand and signed_weights(x.dtype, operand) for operand in operands]


def _for_any_batch(state: Value) -> Value:
    """An initial state is one number, repeated. As a scalar it also fits another batch."""
    if state.data is None or any(state.data.strides) or not state.data.size:
        return state
    return state.graph.constant(state.data.flat[0], quant=state.quant)


def _states(operands: Operands, positions: Sequence[int]) -> list[Value]:
    """The positions are among a node's inputs, of which `operands` are those after the first."""
    states = [state for position in positions if (state := operands[position - 1])]
    require(len(states) == len(positions), "a state is missing")
    return list(map(_for_any_batch, states))


def _swapped(x: Value, is_needed: bool) -> Value:
    """Between (batch, time, features) and (time, batch, features)."""
    return layers.transpose(x, (1, 0, 2)) if is_needed else x


def _lstm(
    node: Node,
    operands: Operands,
    x: Value,
    weights: Operands,
    states: Sequence[int],
    norms: Operands = (None,) * 4,
    *,
    function: int,
    clips: tuple[float, float],
) -> Value:
    peepholes = (*weights[8:10], None, weights[10])
    admit, forget, cell, output = (
        layers.LstmGate(a, b, *rest) if a and b else None
        for a, b, *rest in zip(
            weights[:4], weights[4:8], weights[11:15], peepholes, norms, strict=True
        )
    )
    if not (forget and cell and output):
        raise ModelError("a gate's weights are missing")
    h, c = _states(operands, states)
    if x.dtype == "int8" and len(node.intermediates) == len(_GATES) + 1:
        if function != _TANH:
            raise UnsupportedError("an integer LSTM must have TANH as its activation")
        gates = admit, forget, cell, output
        y, h, c = _integer_lstm(node, x, h, c, gates, weights[15:], clips)
    else:
        y, h, real_c = layers.lstm(
            x,
            h,
            c,
            input_gate=admit,
            forget_gate=forget,
            cell_gate=cell,
            output_gate=output,
            projection=weights[15],
            projection_bias=weights[16],
            cell_clip=clips[0],
            projection_clip=clips[1],
            cell_activation=recurrent_activation(function),
            quant=node.quant,
        )
        c = quantized(real_c, c.dtype, c.quant) if c.quant else real_c
    node.assign(states[0], h)
    node.assign(states[1], c)
    return y


def _integer_lstm(
    node: Node,
    x: Value,
    h: Value,
    c: Value,
    gates: Sequence[layers.LstmGate | None],
    projection: Operands,
    clips: tuple[float, float],
) -> tuple[Value, Value, Value]:
    """Its intermediate tensors have the scales of its gates' sums, and of its hidden result."""
    require(x.quant is not None and x.rank in (2, 3), f"needs codes of rank 2 or 3, got {x.type}")
    *sums, hidden = (tensor.quant for tensor in node.intermediates)
    present = {name: gate for name, gate in zip(_GATES, gates, strict=True) if gate}
    weights, bias = projection
    network = IntegerLstm(
        present, dict(zip(_GATES, sums, strict=True)), hidden, weights, bias, *clips
    )
    y, h, c = network.run(_swapped(x, True) if x.rank == 3 else layers.expand_dims(x, 0), h, c)
    return _swapped(y, True) if x.rank == 3 else layers.squeeze(y, [0]), h, c


def _rnn(
    node: Node,
    operands: Operands,
    x: Value,
    weights: Operands,
    states: Sequence[int],
    *,
    function: int,
) -> Value:
    from_input, from_state, bias = weights
    if not (from_input and from_state):
        raise ModelError("its weights are missing")
    require(x.dtype == FLOAT32 and x.rank == 3, f"needs float32 of rank 3, got {x.type}")
    cell = rnn_cell(from_input, from_state, bias, recurrent_activation(function))
    y, h = run_cell(cell, _swapped(x, True), _states(operands, states))
    node.assign(states[0], h)
    return _swapped(y, True)


def _both_ways(
    run: Direction,
    x: Value,
    second: Value | None,
    sides: Sequence[tuple[Operands, Sequence[int], Operands]],
    time_major: bool,
    merge_outputs: bool,
) -> list[Value]:
    """Each side has weights, its states' positions, and weights for the `second` input.

    With the last, both sides read both inputs. Without, the backward side reads only `second`.
    """
    results = []
    for is_backwards, (weights, states, extra) in enumerate(sides):
        source = second if second and is_backwards else x
        if second and any(extra):
            source = layers.concat([x, second])
            pairs = zip(weights, extra, strict=False)
            joined = [layers.concat([real(a), real(b)]) if a and b else a for a, b in pairs]
            weights = [*joined, *weights[len(extra) :]]
        time = [1] * is_backwards
        y = run(layers.reverse(_swapped(source, time_major), time), weights, states)
        results.append(_swapped(layers.reverse(y, time), time_major))
    return [layers.concat(results)] if merge_outputs else results


@converts("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(
    node: Node,
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool = False,
) -> Value:
    require(len(operands) in (19, 23), "needs 20 or 24 operands")
    given = _signed(x, operands)
    y = _lstm(
        node,
        operands,
        _swapped(x, time_major),
        given[:_LSTM_WEIGHTS],
        (18, 19),
        given[19:] or (None,) * 4,
        function=fused_activation_function,
        clips=(cell_clip, proj_clip),
    )
    return _swapped(y, time_major)


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    node: Node,
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
) -> list[Value]:
    require(len(operands) == 47 and x.rank == 3, "needs 48 operands, the first of rank 3")
    given = _signed(x, operands)
    sides = [
        (given[:_LSTM_WEIGHTS], (35, 36), given[39:43]),
        (given[_LSTM_WEIGHTS:34], (37, 38), given[43:]),
    ]
    run = partial(
        _lstm, node, operands, function=fused_activation_function, clips=(cell_clip, proj_clip)
    )
    return _both_ways(run, x, operands[38], sides, time_major, merge_outputs)


@converts("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    node: Node, x: Value, *operands: Value, fused_activation_function: int, time_major: bool
) -> Value:
    require(len(operands) == 4, "needs 5 operands")
    given = _signed(x, operands)
    y = _rnn(
        node, operands, _swapped(x, time_major), given[:3], [4], function=fused_activation_function
    )
    return _swapped(y, time_major)


@converts("RNN")
def rnn_step(node: Node, x: Value, *operands: Value, fused_activation_function: int) -> Value:
    require(x.rank == 2, f"needs (batch, features), got {x.type}")
    steps = layers.expand_dims(x, 0)
    y = rnn(
        node, steps, *operands, fused_activation_function=fused_activation_function, time_major=True
    )
    return layers.squeeze(y, [0])


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    node: Node,
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    merge_outputs: bool,
    time_major: bool,
) -> list[Value]:
    require(len(operands) == 11, "needs 12 operands")
    given = _signed(x, operands)
    sides = [(given[:3], [4], given[9:10]), (given[4:7], [8], given[10:])]
    run = partial(_rnn, node, operands, function=fused_activation_function)
    return _both_ways(run, x, operands[8], sides, time_major, merge_outputs)


@converts("SVDF")
def svdf_(
    node: Node,
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int,
    fused_activation_function: int,
) -> Value:
    """LiteRT's integer kernel demands RELU, but leaves that to the range of the result's codes."""
    if x.quant and fused_activation_function != _RELU:
        raise UnsupportedError("a quantized SVDF must have RELU as its fused activation")
    features, times = (signed_weights(x.dtype, each) for each in (feature_weights, time_weights))
    y, state = svdf(x, features, times, bias, _for_any_batch(state), rank, node.quant)
    node.assign(4, state)
    return y if x.quant else recurrent_activation(fused_activation_function)(y)
