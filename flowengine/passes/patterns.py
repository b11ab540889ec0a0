"""Recognises GELU, hard swish, LayerNorm and RMS normalisation where they are spelt out."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.op import Op
from flowengine.ops.reductions import LayerNorm
from flowengine.ops.types import FLOAT32
from flowengine.passes.matching import Matcher, NoMatch, expect, name_of, number_in
from flowengine.passes.rewrite import Rewriter, rewrite

# Exporters round constants such as the root of 2 to float32, some by way of a decimal.
_CONSTANT_TOLERANCE = 1e-6


def recognise_patterns(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        for pattern in _PATTERNS.get(name_of(workload), ()):
            matcher = Matcher(workload)
            try:
                op, x = pattern(matcher)
            except NoMatch:
                continue
            if x.type == workload.outputs[0].type and x.dtype.kind == "f":
                return rewriter.add(op, [x], workload, *reversed(matcher.passed))
        return None

    rewrite(graph, rule)


def _gelu(matcher: Matcher, nested: int) -> tuple[Elementwise, Value]:
    """x * 0.5 * (1 + erf(x / sqrt 2)), with the inner product as operand `nested` of the outer."""
    operands = matcher.last.inputs
    factors = [operands[1 - nested], *matcher.factors(operands[nested])]
    rest = [factor for factor in factors if not _is_about(number_in(factor), 0.5)]
    expect(len(factors) == 3 and len(rest) == 2)
    x, gate = rest if _comes_from_erf(rest[1]) else reversed(rest)
    erf, one = matcher.beside_number(gate, "add")
    [scaled] = matcher.producer(erf, "erf").inputs
    divides = name_of(scaled.producer) == "div"
    argument, scale = matcher.beside_number(scaled, "div" if divides else "mul")
    expect(argument is x and one == 1 and _is_about(scale, math.sqrt(2 if divides else 0.5)))
    return Elementwise(Formula.of("gelu", [x.dtype])), x


def _hard_swish(matcher: Matcher) -> tuple[Elementwise, Value]:
    """x * clip(x + 3, 0, 6) / 6. A division takes longer than all the rest."""
    gated, six = matcher.last.inputs
    x, gate = matcher.producer(gated, "mul").inputs
    x, gate = (x, gate) if name_of(gate.producer) == "min" else (gate, x)
    raised, top = matcher.beside_number(gate, "min")
    shifted, bottom = matcher.beside_number(raised, "max")
    argument, three = matcher.beside_number(shifted, "add")
    expect(argument is x and x.dtype == FLOAT32)
    expect((three, bottom, top, number_in(six)) == (3, 0, 6, 6))
    recorder = Recorder([FLOAT32])
    step = 0
    for function, number in (("add", 3), ("max", 0), ("min", 6), ("mul", 1 / 6)):
        step = recorder.call(function, [step, recorder.literal(np.array(number, FLOAT32))])
    recorder.call("mul", [0, step])
    return Elementwise(recorder.formula()), x


def _layer_norm(matcher: Matcher) -> tuple[LayerNorm, Value]:
    """(x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon), along the last axis."""
    centred, deviation = matcher.last.inputs
    x, mean = matcher.producer(centred, "sub").inputs
    [padded] = matcher.producer(deviation, "sqrt").inputs
    variance, epsilon = matcher.beside_number(padded, "add")
    square = matcher.producer(matcher.row_mean_of(variance), "mul")
    expect(matcher.row_mean_of(mean) is x and square.inputs == (centred, centred))
    return LayerNorm(None, epsilon), x


def _rms_norm(matcher: Matcher, position: int) -> tuple[LayerNorm, Value]:
    """x / sqrt(mean(x²) + epsilon), or a product with the reciprocal. x is operand `position`."""
    x, root = matcher.last.inputs[position], matcher.last.inputs[1 - position]
    if name_of(matcher.last) == "mul":
        one, root = matcher.producer(root, "div").inputs
        expect(number_in(one) == 1)
    [padded] = matcher.producer(root, "sqrt").inputs
    mean, epsilon = matcher.beside_number(padded, "add")
    expect(matcher.producer(matcher.row_mean_of(mean), "mul").inputs == (x, x))
    return LayerNorm(None, epsilon, centres=False), x


_PATTERNS: dict[str, list[Callable[[Matcher], tuple[Op, Value]]]] = {
    "mul": [
        *(partial(_gelu, nested=nested) for nested in (0, 1)),
        *(partial(_rms_norm, position=position) for position in (0, 1)),
    ],
    "div": [_hard_swish, _layer_norm, partial(_rms_norm, position=0)],
}


def _comes_from_erf(value: Value) -> bool:
    operands = value.producer.inputs if value.producer else ()
    return any(name_of(v.producer) == "erf" for v in operands)


def _is_about(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, rel_tol=_CONSTANT_TOLERANCE)
