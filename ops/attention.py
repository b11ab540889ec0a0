"""Scaled dot-product attention, and the rotary embedding of positions that often precedes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from flowengine.ops.composite import AddOp
from flowengine.ops.dense import MatMul, in_order
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.errors import CacheNotFull, InputError
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.graph import Value
from flowengine.ops.guards import equal, may_hold
from flowengine.ops.movement import (
    Broadcast,
    CheckIndices,
    Concat,
    Reshape,
    Slice,
    Transpose,
    axis_last,
)
from flowengine.ops.reductions import Reduce, Softmax
from flowengine.ops.sizes import Dim, Dims, product
from flowengine.ops.strided import Layout, StridedOp
from flowengine.ops.types import FLOAT32, DType, TensorType, format_shape, may_equal, require

T = TypeVar("T")

_LARGEST_HEAD = 256  # a kernel keeps a few arrays of this many vectors on its stack
HIDING = -1e30  # a bias this low hides its key, whatever the score is


@dataclass(frozen=True)
class Attention(StridedOp):
    """softmax(scale * Q Kᵀ + bias) V, for operands of shape (batch, heads, length, features).

    The batch may be left out. K and V may have fewer heads than Q: neighbours then share one.
    `bias` is a formula of the other inputs, which broadcast to (batch, heads, queries, keys). So a
    mask that follows from positions, as a causal one or a window does, is never stored.

    If it `has_sinks`, the last input has a *sink* for each head: the score of one more key, whose
    value is zero.
    """

    arity = 3
    scale: float
    softcap: float = 0  # if set, scores become softcap * tanh(score / softcap) before the bias
    bias: Formula | None = None
    # Which queries give zeros in place of NaN: those whose scores are all minus infinity, or
    # all those whose softmax is not a number.
    zeroes: Literal["none", "masked", "undefined"] = "none"
    has_sinks: bool = False
    hiding: float = HIDING  # a bias this low takes the score's place, even if that is NaN

    def bias_operands(self, inputs: Sequence[T]) -> Sequence[T]:
        return inputs[3 : len(inputs) - self.has_sinks]

    def can_read(self, layout: Layout) -> bool:
        """Only heads may be repeated."""
        return layout.strides[-1] == 1 and {*layout.repeats[:-3], *layout.repeats[-2:]} == {1}

    def suits_kernel(self, inputs: Sequence[TensorType]) -> bool:
        """The kernel needs float32, and fixed numbers of features and of heads in a group."""
        q, k, v = self.moved_types(inputs)[:3]
        is_fixed = all(
            isinstance(x.dims[-1], int) and 0 < x.dims[-1] <= _LARGEST_HEAD for x in (q, v)
        )
        return q.dtype == FLOAT32 and is_fixed and isinstance(heads_in_group(q, k), int)

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        q, k, v = self.moved_types(inputs)[:3]
        fits = q.rank == k.rank == v.rank in (3, 4) and q.dtype == k.dtype == v.dtype
        fits = fits and q.dtype.kind == "f" and may_equal(q.dims[-1], k.dims[-1])
        fits = fits and all(map(may_equal, (*q.dims[:-3], *v.dims[:-1]), k.dims[:-3] + k.dims))
        fits = fits and may_equal(heads_in_group(q, k) * k.dims[-3], q.dims[-3])
        require(fits, f"queries {q} do not fit keys {k} and values {v}")
        if self.has_sinks:
            fits = inputs[-1].rank == 1 and may_equal(inputs[-1].dims[0], q.dims[-3])
            require(fits, f"{q.dims[-3]} heads need a sink each, got {inputs[-1]}")
        for operand in self.bias_operands(inputs):
            _require_broadcast("a mask", operand, (*q.dims[:-1], k.dims[-2]))
        return [TensorType(q.dtype, in_order((*q.dims[:-1], v.dims[-1]), self.result_order))]

    def expand(self, add: AddOp, inputs: Sequence[Value]) -> list[Value]:
        (q, k, v), operands = self._moved(add, inputs)[:3], self.bias_operands(inputs)
        scores = _grouped_product(
            add, q, add(Transpose(axis_last(k.type.rank, k.type.rank - 2)), k)
        )
        scores = add(Elementwise(self._adjustment(q.dtype)), scores, *operands)
        weights = _with_sinks(add, scores, inputs[-1]) if self.has_sinks else add(Softmax(), scores)
        if self.zeroes == "undefined":
            weights = add(Elementwise(_without_nan(q.dtype)), weights)
        y = _grouped_product(add, weights, v)
        if self.zeroes == "masked":
            peaks = add(Reduce("max", (q.type.rank - 1,)), scores)
            y = add(Elementwise(_zero_if_masked(q.dtype)), y, peaks)
        return self._ordered(add, y)

    def _adjustment(self, dtype: DType) -> Formula:
        """From a product and the bias's operands to a score."""
        operands = self.bias.inputs if self.bias else ()
        steps = Recorder((dtype, *operands))
        factor = self.scale / (self.softcap or 1)
        score = steps.call("mul", [0, steps.literal(np.array(factor, dtype))])
        if self.softcap:
            cap = steps.literal(np.array(self.softcap, dtype))
            score = steps.call("mul", [steps.call("tanh", [score]), cap])
        if self.bias:
            bias = steps.include(self.bias, range(1, 1 + len(operands)))
            hides = steps.call("less_equal", [bias, steps.literal(np.array(self.hiding, dtype))])
            steps.call("where", [hides, bias, steps.call("add", [score, bias])])
        return steps.formula()

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        q, k, v = self.moved_types(inputs)[:3]
        return product(q.dims[:-1]) * k.dims[-2] * (2 * (q.dims[-1] + v.dims[-1]) + 16)


@dataclass(frozen=True)
class Rotary(StridedOp):
    """Turns pairs of elements along the last axis: (a, b) to (a cos - b sin, b cos + a sin).

    A pair is two neighbours if `is_interleaved`, or else one element from each half. The cosines
    and the sines broadcast against x. They have an entry for each pair, or one for each element.
    """

    arity = 1
    is_interleaved: bool

    def paired(self, dims: Dims, width: Dim) -> Dims:
        """Splits an operand's last axis into the pairs and their members. `width` is that of x."""
        split = (width // 2, 2 if dims[-1] == width else 1)
        return (*dims[:-1], *(split if self.is_interleaved else split[::-1]))

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        x, *tables = self.moved_types(inputs)
        width = x.dims[-1]
        require(may_equal(width // 2 * 2, width), f"{x} does not divide into pairs")
        for table in tables:
            fits = table.dtype == x.dtype and table.rank > 0
            fits = fits and (table.dims[-1] == width or may_equal(table.dims[-1], width // 2))
            require(fits, f"the angles {table} do not fit {x}")
            _require_broadcast("the angles", table, (*x.dims[:-1], table.dims[-1]))
        return [TensorType(x.dtype, in_order(x.dims, self.result_order))]

    def expand(self, add: AddOp, inputs: Sequence[Value]) -> list[Value]:
        operands = self._moved(add, inputs)
        dims = operands[0].dims
        x, cosines, sines = (add(Reshape(self.paired(y.dims, dims[-1])), y) for y in operands)
        axis = x.type.rank - (1 if self.is_interleaved else 2)

        def call(function: str, *values: Value) -> Value:
            return add(Elementwise(Formula.of(function, [x.dtype] * len(values))), *values)

        a, b = (add(Slice.of(x.dims, {axis: (member, 1, 1)}), x) for member in (0, 1))
        partners = add(Concat(axis), call("neg", b), a)
        y = call("add", call("mul", x, cosines), call("mul", partners, sines))
        return self._ordered(add, add(Reshape(dims), y))

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 4 * outputs[0].size


@dataclass(frozen=True)
class Requirement(CheckIndices):
    """A check of indices that explains itself. With one entry, it requires flags to be zero."""

    explanation: str = ""

    def error(self, index: int, extent: int) -> InputError:
        return InputError(self.explanation)


class FullCache(Requirement):
    """The requirement that a cache is full. A run that breaks it goes to another variant."""

    def error(self, index: int, extent: int) -> InputError:
        return CacheNotFull()


def heads_in_group(q: TensorType, k: TensorType) -> Dim:
    """How many heads of the queries share one of the keys."""
    heads, groups = q.dims[-3], k.dims[-3]
    return 1 if heads == groups or groups == 0 else heads // groups


def _require_broadcast(what: str, x: TensorType, dims: Dims) -> None:
    pairs = zip(reversed(x.dims), reversed(dims), strict=False)
    fits = x.rank <= len(dims) and all(may_hold(equal(n, 1), equal(n, m)) for n, m in pairs)
    require(fits, f"{what} of shape {format_shape(x.dims)} cannot cover {format_shape(dims)}")


def _grouped_product(add: AddOp, a: Value, b: Value) -> Value:
    """Neighbouring heads of `a` share one of `b`, so they are just more rows."""
    rows = heads_in_group(a.type, b.type) * a.dims[-2]
    stacked = add(Reshape((*b.dims[:-2], rows, a.dims[-1])), a)
    return add(Reshape((*a.dims[:-1], b.dims[-1])), add(MatMul(None), stacked, b))


def _with_sinks(add: AddOp, scores: Value, sinks: Value) -> Value:
    """The softmax, without the share that the sinks take."""
    column = add(Broadcast((*scores.dims[:-1], 1)), add(Reshape((*sinks.dims, 1, 1)), sinks))
    last = scores.type.rank - 1
    weights = add(Softmax(), add(Concat(last), scores, column))
    return add(Slice.of(weights.dims, {last: (0, 1, scores.dims[last])}), weights)


def _without_nan(dtype: DType) -> Formula:
    steps = Recorder([dtype])
    steps.call("where", [steps.call("equal", [0, 0]), 0, steps.literal(np.zeros((), dtype))])
    return steps.formula()


def _zero_if_masked(dtype: DType) -> Formula:
    """It takes a result, and the largest score of its query."""
    steps = Recorder([dtype, dtype])
    is_masked = steps.call("equal", [1, steps.literal(np.array(-np.inf, dtype))])
    steps.call("where", [is_masked, steps.literal(np.zeros((), dtype)), 0])
    return steps.formula()
