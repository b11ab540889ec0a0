"""Recognises GELU and LayerNorm where an exporter has spelt them out."""

import math
from collections.abc import Callable

from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.op import Op
from flowengine.ops.reductions import LayerNorm, Reduce
from flowengine.passes.rewrite import Rewriter, rewrite

# Exporters round constants such as the root of 2 to float32, some by way of a decimal.
_CONSTANT_TOLERANCE = 1e-6


class _NoMatch(Exception):
    """Raised as soon as the graph turns out not to match a pattern."""


class _Matcher:
    """Matches a pattern backwards from its last workload. `passed` lists the workloads matched."""

    def __init__(self, last: Workload) -> None:
        self.last = last
        self.passed: list[Workload] = []

    def producer(self, value: Value, name: str) -> Workload:
        workload = value.producer
        if workload is None or _name(workload) != name or workload.pin != self.last.pin:
            raise _NoMatch
        self.passed.append(workload)
        return workload

    def beside_number(self, value: Value, name: str) -> tuple[Value, float]:
        """The two operands of `name(x, number)`. A sum or product may have them swapped."""
        a, b = self.producer(value, name).inputs
        if name in ("add", "mul") and _number(b) is None:
            a, b = b, a
        number = _number(b)
        if number is None:
            raise _NoMatch
        return a, number

    def factors(self, value: Value) -> list[Value]:
        """The operands of a product, or else just the value."""
        is_product = _name(value.producer) == "mul"
        return list(self.producer(value, "mul").inputs) if is_product else [value]

    def row_mean_of(self, value: Value) -> Value:
        workload = self.producer(value, "reduce_mean")
        _expect(workload.op == Reduce("mean", (value.type.rank - 1,)))
        return workload.inputs[0]


def recognise_patterns(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        for pattern in _PATTERNS.get(_name(workload), ()):
            matcher = _Matcher(workload)
            try:
                op, x = pattern(matcher)
            except _NoMatch:
                continue
            if x.type == workload.outputs[0].type and x.dtype.kind == "f":
                return rewriter.add(op, [x], workload, *reversed(matcher.passed))
        return None

    rewrite(graph, rule)


def _gelu(matcher: _Matcher, nested: int) -> tuple[Elementwise, Value]:
    """x * 0.5 * (1 + erf(x / sqrt 2)), with the inner product as operand `nested` of the outer."""
    operands = matcher.last.inputs
    factors = [operands[1 - nested], *matcher.factors(operands[nested])]
    rest = [factor for factor in factors if not _is_about(_number(factor), 0.5)]
    _expect(len(factors) == 3 and len(rest) == 2)
    x, gate = rest if _comes_from_erf(rest[1]) else reversed(rest)
    erf, one = matcher.beside_number(gate, "add")
    [scaled] = matcher.producer(erf, "erf").inputs
    divides = _name(scaled.producer) == "div"
    argument, scale = matcher.beside_number(scaled, "div" if divides else "mul")
    _expect(argument is x and one == 1 and _is_about(scale, math.sqrt(2 if divides else 0.5)))
    return Elementwise(Formula.of("gelu", [x.dtype])), x


def _layer_norm(matcher: _Matcher) -> tuple[LayerNorm, Value]:
    """(x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon), along the last axis."""
    centred, deviation = matcher.last.inputs
    x, mean = matcher.producer(centred, "sub").inputs
    [padded] = matcher.producer(deviation, "sqrt").inputs
    variance, epsilon = matcher.beside_number(padded, "add")
    square = matcher.producer(matcher.row_mean_of(variance), "mul")
    _expect(matcher.row_mean_of(mean) is x and square.inputs == (centred, centred))
    return LayerNorm(None, epsilon), x


_PATTERNS: dict[str, list[Callable[[_Matcher], tuple[Op, Value]]]] = {
    "mul": [lambda matcher: _gelu(matcher, 0), lambda matcher: _gelu(matcher, 1)],
    "div": [_layer_norm],
}


def _name(workload: Workload | None) -> str:
    """What the workload does. A formula has a name only if it is one plain call."""
    if workload is not None and isinstance(workload.op, Elementwise):
        return workload.op.formula.plain_function or ""
    return workload.op.name if workload else ""


def _comes_from_erf(value: Value) -> bool:
    operands = value.producer.inputs if value.producer else ()
    return any(_name(v.producer) == "erf" for v in operands)


def _number(value: Value) -> float | None:
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def _is_about(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, rel_tol=_CONSTANT_TOLERANCE)


def _expect(condition: bool) -> None:
    if not condition:
        raise _NoMatch
