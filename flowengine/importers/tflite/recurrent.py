"""Converters for TFLite's recurrent operators. Their states are variables, which start at zero."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from flowengine import layers
from flowengine.importers.tflite.node import Node, converts, recurrent_activation, signed_weights
from flowengine.layers.graph import Value
from flowengine.layers.numbers import real
from flowengine.layers.recurrent import rnn_cell, run_cell
from flowengine.ops.errors import ModelError
from flowengine.ops.types import FLOAT32, require

Operands: TypeAlias = Sequence[Value | None]

_LSTM_WEIGHTS = 17  # 4 for the input, 4 recurrent, 3 peepholes, 4 biases, 2 for the projection


def _operands(node: Node, x: Value, operands: Operands) -> Operands:
    """A variable becomes None, which the layers take for zeros of any batch size."""
    return [
        None if not (operand and tensor) or tensor.is_variable else signed_weights(x.dtype, operand)
        for operand, tensor in zip(operands, node.inputs[1:], strict=True)
    ]


def _swapped(x: Value, is_needed: bool) -> Value:
    """Between (batch, time, features) and (time, batch, features)."""
    return layers.transpose(x, (1, 0, 2)) if is_needed else x


def _lstm(
    node: Node,
    x: Value,
    weights: Operands,
    states: Operands,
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
    y, _, _ = layers.lstm(
        x,
        *states,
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
    return y


def _rnn(x: Value, weights: Operands, states: Operands, *, function: int) -> Value:
    """It takes and gives (batch, time, features), as `_lstm` does."""
    from_input, from_state, bias = weights
    if not (from_input and from_state):
        raise ModelError("its weights are missing")
    require(x.dtype == FLOAT32 and x.rank == 3, f"needs float32 of rank 3, got {x.type}")
    cell = rnn_cell(from_input, from_state, bias, recurrent_activation(function))
    return _swapped(run_cell(cell, _swapped(x, True), states)[0], True)


def _both_ways(
    run: Callable[[Value, Operands, Operands], Value],
    x: Value,
    second: Value | None,
    sides: Sequence[tuple[Operands, Operands, Operands]],
    time_major: bool,
    merge_outputs: bool,
) -> list[Value]:
    """Each side has weights, states, and weights for the `second` input.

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
    given = _operands(node, x, operands)
    y = _lstm(
        node,
        _swapped(x, time_major),
        given[:_LSTM_WEIGHTS],
        given[_LSTM_WEIGHTS:19],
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
    given = _operands(node, x, operands)
    sides = [
        (given[:_LSTM_WEIGHTS], given[34:36], given[39:43]),
        (given[_LSTM_WEIGHTS:34], given[36:38], given[43:]),
    ]
    run = partial(_lstm, node, function=fused_activation_function, clips=(cell_clip, proj_clip))
    return _both_ways(run, x, operands[38], sides, time_major, merge_outputs)


@converts("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(
    node: Node, x: Value, *operands: Value, fused_activation_function: int, time_major: bool
) -> Value:
    require(len(operands) == 4, "needs 5 operands")
    given = _operands(node, x, operands)
    y = _rnn(_swapped(x, time_major), given[:3], given[3:], function=fused_activation_function)
    return _swapped(y, time_major)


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
    given = _operands(node, x, operands)
    sides = [(given[:3], given[3:4], given[9:10]), (given[4:7], given[7:8], given[10:])]
    run = partial(_rnn, function=fused_activation_function)
    return _both_ways(run, x, operands[8], sides, time_major, merge_outputs)
