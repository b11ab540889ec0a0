"""Recognises attention where an exporter has spelt it out, and lets it compute its own mask."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowengine.ops.attention import HIDING, Attention
from flowengine.ops.dense import MatMul
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula, Instruction, Recorder
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Broadcast, Transpose, axis_last
from flowengine.ops.sizes import Dims
from flowengine.ops.types import BOOL, COMPUTE_DTYPES, FLOAT32
from flowengine.passes.matching import Matcher, NoMatch, expect, name_of, number_in
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite

_IS_NAN = Formula((FLOAT32,), (Instruction("equal", (0, 0), BOOL), Instruction("not", (1,), BOOL)))
# A mask is computed again for each head, so its formula must be short, and of quick functions.
_MAX_STEPS = 24
_QUICK = {"add", "sub", "mul", "neg", "abs", "min", "max", "cast", "where"}
_QUICK |= {"equal", "less", "less_equal", "and", "or", "not"}


class _Masking(NamedTuple):
    """A mask that is added to the scores, or flags that choose between the scores and `fill`."""

    operand: Value
    fill: float | None = None
    keeps_if_true: bool = True


class _Scores(Matcher):
    """Matches attention backwards from its second product, and notes what is done to the scores."""

    def __init__(self, rewriter: Rewriter, last: Workload) -> None:
        super().__init__(last)
        self._rewriter = rewriter
        self._masks: list[_Masking] = []  # from the last to the first
        self.op = Attention(((), (), ()), (), scale=1.0)
        scores = self._step(self._past_nan_guard(last.inputs[0]), "softmax").inputs[0]
        self.product = self._step(self._past_factors(self._past_masks(scores)), "matmul")

    def bias(self) -> tuple[Formula | None, list[Value]]:
        """What the masks would make of a score of 0, and their operands."""
        operands = [mask.operand for mask in self._masks]
        steps, bias = Recorder([x.dtype for x in operands]), None
        for position, (_, fill, keeps_if_true) in reversed(list(enumerate(self._masks))):
            if fill is None:
                bias = position if bias is None else steps.call("add", [bias, position])
                continue
            kept = steps.literal(np.zeros((), FLOAT32)) if bias is None else bias
            choices = kept, steps.literal(np.array(fill, FLOAT32))
            bias = steps.call("where", [position, *choices[:: 1 if keeps_if_true else -1]])
        return steps.formula() if operands else None, operands

    def _step(self, value: Value, name: str) -> Workload:
        """Scores that something else reads must be stored anyway."""
        expect(self._rewriter.private_producer(value) is not None or self._is_guarded(name))
        return self.producer(value, name)

    def _is_guarded(self, name: str) -> bool:
        return name == "softmax" and self.op.zeroes == "undefined"

    def _past_nan_guard(self, weights: Value) -> Value:
        """PyTorch's own attention puts zeros in place of a softmax that is not a number."""
        if name_of(weights.producer) != "where":
            return weights
        flags, zero, weights = self._step(weights, "where").inputs
        test = self._rewriter.private_producer(flags)
        expect(test is not None and (test.op, test.inputs) == (Elementwise(_IS_NAN), (weights,)))
        expect(number_in(zero) == 0)
        self.producer(flags, name_of(test))
        self.op = replace(self.op, zeroes="undefined")
        return weights

    def _past_masks(self, scores: Value) -> Value:
        while (name := name_of(scores.producer)) in ("add", "where"):
            *condition, a, b = self._step(scores, name).inputs
            is_first = _leads_to_product(a)
            scores, other = (a, b) if is_first else (b, a)
            if condition:
                fill = number_in(other)
                expect(fill is not None and fill < 0)
                self._masks.append(_Masking(condition[0], fill, is_first))
            else:
                self._masks.append(_Masking(other))
        # A fill such as -1e4 must take the score's place, and a sum with that bias must not.
        fills = [mask.fill for mask in self._masks if mask.fill is not None]
        self.op = replace(self.op, hiding=max([HIDING, *fills]))
        expect(self.op.hiding == HIDING or len(fills) == len(self._masks))
        return scores

    def _past_factors(self, scores: Value) -> Value:
        """Scores may be scaled, capped by a tanh, and scaled again."""
        scores, scale = self._unscaled(scores)
        if name_of(scores.producer) == "tanh":
            expect(scale > 0)
            scores, inner = self._unscaled(self._step(scores, "tanh").inputs[0])
            self.op, scale = replace(self.op, softcap=scale), scale * inner
        self.op = replace(self.op, scale=scale)
        return scores

    def _unscaled(self, scores: Value) -> tuple[Value, float]:
        scale = 1.0
        while scaling := scaling_of(scores):
            self._step(scores, name_of(scores.producer))
            scores, scale = scaling[0], scale * scaling[1]
        return scores, scale


def scaling_of(value: Value) -> tuple[Value, float] | None:
    """The tensor and the factor, if the value is a tensor times a finite number other than 0."""
    workload = value.producer
    if workload is None or (name := name_of(workload)) not in ("mul", "div"):
        return None
    x, other = workload.inputs
    if name == "mul" and number_in(other) is None:
        x, other = other, x
    number = number_in(other)
    if not number or not math.isfinite(number) or x.dims != value.dims:
        return None
    return x, number if name == "mul" else 1 / number


def _leads_to_product(value: Value, depth: int = 6) -> bool:
    """Whether it is scores rather than a mask: a product of two tensors, and elementwise steps."""
    workload = value.producer
    if workload and isinstance(workload.op, Elementwise) and depth:
        return any(_leads_to_product(x, depth - 1) for x in workload.inputs)
    return name_of(workload) == "matmul"


def recognise_attention(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        try:
            return _attention(rewriter, workload) if workload.op == MatMul(None) else None
        except NoMatch:
            return None

    rewrite(graph, rule)


def _attention(rewriter: Rewriter, last: Workload) -> Value:
    scores, [y] = _Scores(rewriter, last), last.outputs
    (q, keys), v, rank = scores.product.inputs, last.inputs[1], y.type.rank
    expect(scores.product.op == MatMul(None) and rank in (3, 4))
    expect(all(x.type.rank == rank and x.dtype == FLOAT32 for x in (q, keys, v)))
    bias, operands = scores.bias()
    op = replace(scores.op, bias=bias)
    expect(op.suits_kernel([x.type.with_dims((*y.dims[:-2], *x.dims[-2:])) for x in (q, q, v)]))

    k = rewriter.add(Transpose(axis_last(rank, rank - 2)), [keys], last, part="keys")
    is_one_group = k.dims[-3] == v.dims[-3] == 1 and isinstance(y.dims[-3], int)
    groups = (*y.dims[:-3], 1 if is_one_group else y.dims[-3])
    # A mask may stretch a lone key, unless there are known to be as many keys as values.
    length = v.dims[-2] if k.dims[-2] == v.dims[-2] else last.inputs[0].dims[-1]
    wanted = (q, y.dims[:-1]), (k, (*groups, length)), (v, (*groups, v.dims[-2]))
    inputs = [_with_rows(rewriter, x, rows, last) for x, rows in wanted]
    return rewriter.add(op, [*inputs, *operands], last, *reversed(scores.passed))


def _with_rows(rewriter: Rewriter, x: Value, rows: Dims, like: Workload) -> Value:
    """Products and masks broadcast their operands, which Attention does not."""
    if x.dims[:-1] == rows:
        return x
    return rewriter.add(Broadcast((*rows, x.dims[-1])), [x], like, part="broadcast")


def absorb_masks(graph: Graph) -> None:
    """Moves the elementwise steps that make a queries-by-keys mask into the attention's bias."""

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        op, inputs = workload.op, workload.inputs
        if not isinstance(op, Attention) or op.bias is None:
            return None
        q, k = op.moved_types([x.type for x in inputs])[:2]
        mask = _Mask(workload, (*q.dims[:-1], k.dims[-2]), _MAX_STEPS - len(op.bias.steps))
        for operand in (operands := op.bias_operands(inputs)):
            mask.visit(operand)
        if not mask.inlined:
            return None
        op = replace(op, bias=mask.formula(op.bias, operands))
        sinks = inputs[3 + len(operands) :]
        return rewriter.add(op, [*inputs[:3], *mask.operands, *sinks], workload)

    rewrite(graph, rule)


class _Mask:
    """Divides what an attention's bias is made from into steps to repeat, and operands to read."""

    def __init__(self, attention: Workload, scores: Dims, most_steps: int) -> None:
        self.operands: list[Value] = []
        self.inlined: dict[Value, Workload] = {}  # each after those that it reads
        self._attention, self._scores, self._steps_left = attention, scores, most_steps

    def visit(self, value: Value) -> None:
        if value in self.inlined or value in self.operands:
            return
        workload = value.producer
        if workload and self._is_worth_inlining(workload, value.dims):
            self._steps_left -= len(_formula_of(workload).steps)
            for operand in workload.inputs:
                if number_in(operand) is None or isinstance(workload.op, Broadcast):
                    self.visit(operand)
            self.inlined[value] = workload
        else:
            self.operands.append(value)

    def formula(self, bias: Formula, inputs: Sequence[Value]) -> Formula:
        steps = Recorder([x.dtype for x in self.operands])
        positions = {x: position for position, x in enumerate(self.operands)}

        def position_of(x: Value) -> int:
            return positions[x] if x in positions or x.data is None else steps.literal(x.data)

        for value, workload in self.inlined.items():
            positions[value] = _formula_of(workload).run(
                steps, [*map(position_of, workload.inputs)]
            )
        result = bias.run(steps, [positions[x] for x in inputs])
        if result != len(steps.formula().dtypes) - 1:  # a formula's result is its last step
            steps.call("cast", [result], bias.dtype)
        return steps.formula()

    def _is_worth_inlining(self, workload: Workload, dims: Dims) -> bool:
        if len(dims) < 2 or 1 in dims[-2:] or not may_absorb(self._attention, workload):
            return False
        if isinstance(workload.op, Broadcast):  # unless it has extents to check
            return all(n in (1, m) for n, m in zip(dims[::-1], self._scores[::-1], strict=False))
        if not isinstance(workload.op, Elementwise):
            return False
        formula = workload.op.formula
        is_quick = _QUICK.issuperset(formula.functions) and set(formula.dtypes) <= {*COMPUTE_DTYPES}
        return is_quick and len(formula.steps) <= self._steps_left


def _formula_of(workload: Workload) -> Formula:
    """A broadcast passes its operand on."""
    op = workload.op
    return op.formula if isinstance(op, Elementwise) else Formula((workload.inputs[0].dtype,))
