"""SVDF: a convolution over time, factored into filters over features and filters over time.

It takes one frame a run. Its state holds each feature filter's latest results, oldest first.
"""

import numpy as np

from flowengine.layers.fixed_point import codes_of, scale_ratio
from flowengine.layers.graph import Value
from flowengine.layers.movement import broadcast_to, concat, cut, transpose, view
from flowengine.layers.numbers import centred, real, relabelled, stored
from flowengine.layers.products import operands_of
from flowengine.layers.reduction import reduce_sum
from flowengine.layers.terms import Term, trace
from flowengine.ops.quant import Quant
from flowengine.ops.types import INT32, require

_RATIOS = np.dtype("float64")  # what LiteRT divides this operator's scales in


def svdf(
    x: Value,
    feature_weights: Value,
    time_weights: Value,
    bias: Value | None,
    state: Value,
    rank: int,
    quant: Quant | None,
) -> tuple[Value, Value]:
    """Gives the (batch, units) result and the next state. Each unit sums `rank` filters.

    `x` is (batch, inputs), the weights are (filters, inputs) and (filters, memory), and the state
    broadcasts to (batch, filters * memory).
    """
    fits = x.rank == feature_weights.rank == time_weights.rank == 2
    require(fits, "the input and both weights must be matrices")
    batch, (filters, memory) = x.dims[0], time_weights.dims
    require(feature_weights.dims[0] == filters, f"both weights must have {filters} filters")
    require(
        rank > 0 and filters // rank * rank == filters,
        f"rank {rank} does not divide {filters} filters",
    )
    require(memory != 0, "the filters over time are empty")
    units = filters // rank
    require(bias is None or bias.dims == (units,), f"the bias must have {units} elements")
    require(bool(x.quant) == bool(state.quant), "the input or the state is quantized, but not both")

    product = operands_of(x, transpose(feature_weights, (1, 0)), None, 1)
    if x.quant:
        require(product.unit is not None, "a quantized input and its weights must have 8 bits")
        ratio = scale_ratio(x.quant, feature_weights.quant, state.quant, _RATIOS)
        newest = codes_of(product.matrix_sums(), ratio, state.dtype, state.quant)
    else:
        newest = stored(product.matrix_sums(), state, None)
    old = view(broadcast_to(state, (batch, filters * memory)), (batch, filters, memory))
    window = concat([cut(old, {2: (1, 1, memory - 1)}), view(newest, (batch, filters, 1))])

    def unit_sums(terms: Value) -> Value:
        return reduce_sum(view(terms, (batch, units, rank * memory)), -1)

    def times(a: Term, b: Term) -> Term:
        return centred(a, state.quant) * centred(b, time_weights.quant)

    if x.quant:
        require(bias is None or bias.dtype == INT32, "the bias of a quantized SVDF must be int32")
        ratio = scale_ratio(state.quant, time_weights.quant, quant, _RATIOS)
        sums = unit_sums(trace(times, window, time_weights))
        y = codes_of(sums + relabelled(bias, None) if bias else sums, ratio, x.dtype, quant)
    else:
        sums = unit_sums(real(window) * real(time_weights))
        y = stored(sums + real(bias) if bias else sums, x, quant)
    return y, view(window, (batch, filters * memory))
