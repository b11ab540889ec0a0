"""Folds zero padding before a convolution, and BatchNorm after it, into the convolution.

Importers lower BatchNorm to a product and a sum per channel, so that is the form to look for.
"""

from dataclasses import replace

import numpy as np

from flowengine.ops.dense import Conv
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Pad
from flowengine.ops.types import Array
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite


def fold_into_convolutions(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if isinstance(workload.op, Conv):
            return _fold_padding(rewriter, workload, workload.op)
        op = workload.op
        if isinstance(op, Elementwise) and op.formula.plain_function in ("mul", "add"):
            a, b = workload.inputs
            return _fold_affine(rewriter, workload, a, b) or _fold_affine(rewriter, workload, b, a)
        return None

    rewrite(graph, rule)


def _fold_padding(rewriter: Rewriter, workload: Workload, conv: Conv) -> Value | None:
    pad = workload.inputs[0].producer
    if pad is None or not isinstance(pad.op, Pad) or not may_absorb(workload, pad):
        return None
    batch, *spatial, channels = pad.op.padding
    if pad.op.fill != conv.zero_points[0] or batch != (0, 0) or channels != (0, 0):
        return None
    pairs = zip(conv.window.padding, spatial, strict=True)
    window = replace(conv.window, padding=tuple((a + c, b + d) for (a, b), (c, d) in pairs))
    inputs = [pad.inputs[0], *workload.inputs[1:]]
    return rewriter.add(replace(conv, window=window), inputs, workload, pad)


def _fold_affine(rewriter: Rewriter, step: Workload, result: Value, operand: Value) -> Value | None:
    conv = rewriter.private_producer(result)
    if (
        conv is None
        or not isinstance(conv.op, Conv)
        or conv.op.epilogue
        or result.dtype.kind != "f"
    ):
        return None
    x, weights, bias = conv.inputs
    numbers = _per_channel(operand, result)
    if numbers is None or weights.data is None or bias.data is None or not may_absorb(conv, step):
        return None
    constant = rewriter.graph.constant
    if step.op.name == "add":
        bias = constant(bias.data + numbers, name=bias.name)
    else:
        with np.errstate(over="ignore"):
            scaled = weights.data * numbers.reshape(-1, *[1] * (weights.data.ndim - 1))
        if not _is_in_range(scaled):
            return None
        weights = constant(scaled, name=weights.name)
        bias = constant(bias.data * numbers, name=bias.name)
    conv.discard()  # so that its weights are freed before the next convolution's are scaled
    return rewriter.add(conv.op, [x, weights, bias], conv, step)


def _is_in_range(weights: Array) -> bool:
    """Whether none has overflowed, and not all have underflowed."""
    limits = np.finfo(weights.dtype)
    largest = max(weights.max(initial=0), -weights.min(initial=0))
    return bool(limits.smallest_normal <= largest <= limits.max)


def _per_channel(operand: Value, result: Value) -> Array | None:
    """The operand as a vector, if it is a finite constant that varies by channel at most."""
    data = operand.data
    if data is None or data.ndim > result.type.rank or any(n != 1 for n in data.shape[:-1]):
        return None
    fits = data.size in (1, result.dims[-1]) and np.isfinite(data).all()
    return data.reshape(-1) if fits else None
