"""TFLite's integer LSTM: int8 inputs, weights and outputs, with int16 gates and cell state.

It rounds and saturates where LiteRT does, for the reason that `fixed_point.py` gives. Only a layer
norm is computed in float32.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.layers.control import Round, scan
from flowengine.layers.conversion import cast
from flowengine.layers.creation import constant
from flowengine.layers.fixed_point import (
    ONE,
    codes_of,
    rescaled,
    saturated,
    scale_ratio,
    shifted,
    sigmoid_table,
    tanh_table,
)
from flowengine.layers.graph import Value
from flowengine.layers.indexing import gather
from flowengine.layers.known import settled
from flowengine.layers.movement import broadcast_to, concat, split, transpose
from flowengine.layers.normalisation import standardised
from flowengine.layers.numbers import relabelled, scale_of
from flowengine.layers.products import matrix_sums
from flowengine.layers.recurrent import LAYER_NORM_EPSILON, LstmGate
from flowengine.layers.terms import Term, trace
from flowengine.ops.quant import Quant
from flowengine.ops.types import FLOAT32, INT32, require

_INT8, _INT16 = np.dtype("int8"), np.dtype("int16")
_GATE_BITS = 3  # the integer bits of a gate's sum
_GATE_QUANT = Quant(2.0 ** (_GATE_BITS - 15))
_MOST_STATE_BITS = 6
_NORM_BIAS_STEPS = 1024  # a layer norm's bias has a scale this much finer than its weights'


@dataclass(frozen=True)
class IntegerLstm:
    """An integer LSTM's weights and options. With no input gate, that is 1 - the forget gate."""

    gates: Mapping[str, LstmGate]  # "input", "forget", "cell" and "output"
    sums: Mapping[str, Quant | None]  # of each gate's sum, if that goes to a layer norm
    hidden: Quant | None  # of the gated cell state, before any projection
    projection: Value | None
    projection_bias: Value | None
    cell_clip: float
    projection_clip: float

    def run(self, x: Value, output_state: Value, cell_state: Value) -> list[Value]:
        """Runs over (time, batch, inputs). Gives the outputs of all steps, then the last states.

        The states broadcast to the batch.
        """
        gates, graph = self.gates.values(), x.graph
        require(self.cell_clip >= 0 and self.projection_clip >= 0, "a clip must not be negative")
        fits = output_state.dtype == _INT8 and output_state.quant is not None
        require(fits, f"the output state must be quantized int8, got {output_state.type}")
        from_state = _matrix([gate.recurrent_weights for gate in gates])
        cells, width = self.gates["cell"].recurrent_weights.dims
        bits = _integer_bits(cell_state)
        tables = sigmoid_table(), tanh_table(_GATE_BITS), tanh_table(bits)
        sigmoid, gate_tanh, state_tanh = map(graph.constant, tables)

        def step(_: Value, states: Sequence[Value], shares: Sequence[Value]) -> Round:
            h, c = states
            terms = zip(shares, split(_product(h, from_state), len(gates)), strict=True)
            sums = {
                name: self._sum(name, *pair, h)
                for name, pair in zip(self.gates, terms, strict=True)
            }

            def opened(name: str, c: Value) -> Value:
                table = gate_tanh if name == "cell" else sigmoid
                return _looked_up(table, self._finished(name, sums[name], c))

            kept = opened("forget", c)
            admitted = (
                opened("input", c)
                if "input" in sums
                else trace(lambda t: ONE - t.cast(INT32), kept)
            )
            c = self._new_state(c, kept, admitted, opened("cell", c))
            h = self._output(opened("output", c), _looked_up(state_tanh, c), h)
            return Round([h, c], [h])

        products = split(_product(x, _matrix([gate.input_weights for gate in gates])), len(gates))
        shares = [self._share(name, y, x) for name, y in zip(self.gates, products, strict=True)]
        batch = x.dims[1]
        first = broadcast_to(output_state, (batch, width)), broadcast_to(cell_state, (batch, cells))
        *states, outputs = scan(step, first, shares)
        return [outputs, *states]

    def _ratio(self, name: str, weights: Value, operand: Value) -> float:
        """From a product's scale to that of the gate's sum."""
        quant = self.sums[name] if self.gates[name].layer_norm else _GATE_QUANT
        return scale_ratio(weights.quant, operand.quant, quant)

    def _share(self, name: str, product: Value, x: Value) -> Value:
        """The input's term of a gate's sum. It saturates before the others are added."""
        gate = self.gates[name]
        ratio = self._ratio(name, gate.input_weights, x)
        if gate.bias and not gate.layer_norm:
            product = product + relabelled(gate.bias, None)
        return trace(lambda t: saturated(rescaled(t, ratio), _INT16), product)

    def _sum(self, name: str, share: Value, product: Value, h: Value) -> Value:
        return _plus(share, product, self._ratio(name, self.gates[name].recurrent_weights, h))

    def _finished(self, name: str, total: Value, c: Value) -> Value:
        """A gate's sum after its peephole and its layer norm."""
        gate = self.gates[name]
        if gate.peephole:
            product = trace(lambda a, b: a.cast(INT32) * b.cast(INT32), gate.peephole, c)
            total = _plus(total, product, self._ratio(name, gate.peephole, c))
        if not gate.layer_norm:
            return total
        y = standardised(cast(total, FLOAT32), [1], LAYER_NORM_EPSILON)
        ratio = scale_ratio(gate.layer_norm.quant, Quant(1), _GATE_QUANT)

        def scaled(t: Term, weight: Term, bias: Term) -> Term:
            steps = t * weight.cast(FLOAT32) + bias.cast(FLOAT32) / _NORM_BIAS_STEPS
            return saturated(steps * ratio, _INT16).nearest()

        return trace(scaled, y, gate.layer_norm, gate.bias or constant(y.graph, 0, INT32))

    def _new_state(self, c: Value, kept: Value, admitted: Value, candidate: Value) -> Value:
        bits, limit = _integer_bits(c), _limit(self.cell_clip, c)

        def formula(*terms: Term) -> Term:
            old, forget, admit, new = (term.cast(INT32) for term in terms)
            total = saturated(shifted(forget * old, 15) + shifted(admit * new, 15 + bits), _INT16)
            return _clipped(total, limit).cast(_INT16)

        return trace(formula, c, kept, admitted, candidate, quant=c.quant)

    def _output(self, gate: Value, squashed: Value, like: Value) -> Value:
        """From the output gate and the tanh of the cell state, which have no integer bits."""
        quant = self.hidden or like.quant
        ratio = scale_ratio(Quant(2.0**-15), Quant(2.0**-15), quant)
        product = trace(lambda a, b: a.cast(INT32) * b.cast(INT32), gate, squashed)
        hidden = codes_of(product, ratio, _INT8, quant)
        if not self.projection:
            return relabelled(hidden, like.quant)
        sums = _product(hidden, _matrix([self.projection]))
        sums = sums + relabelled(self.projection_bias, None) if self.projection_bias else sums
        ratio = scale_ratio(self.projection.quant, quant, like.quant)
        y, limit = codes_of(sums, ratio, _INT8, like.quant), _limit(self.projection_clip, like)
        return trace(lambda t: _clipped(t.cast(INT32), limit).cast(_INT8), y, quant=like.quant)


def _integer_bits(cell_state: Value) -> int:
    bits = 15 + math.log2(scale_of(cell_state.quant)) if cell_state.quant else -1
    fits = cell_state.dtype == _INT16 and abs(bits - round(bits)) < 1e-3
    rule = "int16, with a power of two from 2**-15 to 2**-9 as its scale"
    require(
        fits and 0 <= round(bits) <= _MOST_STATE_BITS,
        f"the cell state must be {rule}, got {cell_state.type}",
    )
    return round(bits)


def _matrix(parts: Sequence[Value]) -> Value:
    """Symmetric weights of (cells, inputs), as the plain codes of one (inputs, gates * cells)."""
    require(all(part.rank == 2 for part in parts), "weights must be matrices")
    require(len({part.dims for part in parts}) == 1, "the gates' weights must have one shape")
    fits = all(x.dtype == _INT8 and x.quant and not x.quant.zero_point for x in parts)
    require(fits, "the weights must be int8, with a scale and no zero point")
    return transpose(concat([settled(relabelled(part, None)) for part in parts], 0), (1, 0))


def _product(x: Value, matrix: Value) -> Value:
    assert x.quant is not None
    zero_point = constant(x.graph, x.quant.zero_point, INT32)
    return matrix_sums(x, zero_point, matrix, constant(x.graph, 0, INT32))


def _plus(total: Value, product: Value, ratio: float) -> Value:
    return trace(lambda t, term: saturated(t + rescaled(term, ratio), _INT16), total, product)


def _looked_up(table: Value, codes: Value) -> Value:
    return gather(table, trace(lambda t: t.cast(INT32) + 2**15, codes), axis=0)


def _limit(clip: float, like: Value) -> int:
    """A clip in codes. As in LiteRT, it takes no account of a zero point."""
    with np.errstate(over="ignore"):
        steps = float(np.float32(clip) / np.float32(scale_of(like.quant)))
    return int(min(steps, np.iinfo(like.dtype).max))


def _clipped(x: Term, limit: int) -> Term:
    return x.max(-limit).min(limit) if limit else x
