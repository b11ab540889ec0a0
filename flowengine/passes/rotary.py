"""Recognises the rotary embedding of positions, as the transformers library spells it out."""

from itertools import product

from flowengine.ops.attention import Rotary
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Concat, Slice
from flowengine.ops.types import FLOAT32
from flowengine.passes.matching import Matcher, NoMatch, expect, name_of
from flowengine.passes.rewrite import Rewriter, rewrite


def recognise_rotary(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if name_of(workload) != "add" or any(name_of(x.producer) != "mul" for x in workload.inputs):
            return None
        for steps in product((1, -1), repeat=3):
            matcher = Matcher(workload)
            try:
                inputs = _operands(matcher, *steps)
            except NoMatch:
                continue
            op = Rotary(((),), (), is_interleaved=False)
            return rewriter.add(op, inputs, workload, *reversed(matcher.passed))
        return None

    rewrite(graph, rule)


def _operands(matcher: Matcher, outer: int, first: int, second: int) -> list[Value]:
    """x * cosines + concat(-x[half:], x[:half]) * sines. A step of -1 swaps two operands."""
    straight, across = matcher.last.inputs[::outer]
    x, cosines = matcher.producer(straight, "mul").inputs[::first]
    partners, sines = matcher.producer(across, "mul").inputs[::second]
    joined, last = matcher.producer(partners, "concat"), x.type.rank - 1
    expect(joined.op == Concat(last) and len(joined.inputs) == 2)
    [upper], lower = matcher.producer(joined.inputs[0], "neg").inputs, joined.inputs[1]
    half = x.dims[last] // 2
    for part, start in (lower, 0), (upper, half):
        cut = matcher.producer(part, "slice")
        expect(cut.inputs == (x,) and cut.op == Slice.of(x.dims, {last: (start, 1, half)}))
    expect(x.dtype == FLOAT32 and x.type == matcher.last.outputs[0].type)
    expect(cosines.dims[-1:] == sines.dims[-1:] == x.dims[-1:] == (2 * half,))
    return [x, cosines, sines]
