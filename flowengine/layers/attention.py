"""Attention, its masks and its cache. Operands have the shape (batch, heads, length, features)."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from flowengine.layers.conversion import cast
from flowengine.layers.creation import constant, positions, size_value
from flowengine.layers.graph import Value
from flowengine.layers.movement import concat, cut, transposed, view
from flowengine.layers.terms import apply
from flowengine.ops.attention import Attention, Requirement
from flowengine.ops.formula import Formula
from flowengine.ops.sizes import Dim
from flowengine.ops.types import INT32, DType, may_equal, require


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None,
    scale: float | None,
    softcap: float = 0,
    sinks: Value | None = None,
) -> Value:
    """The scale is by default 1 / sqrt(features). A query that may see no key gives zeros."""
    if scale is None:
        q, scale = _with_usual_scale(q)
    formula = Formula((q.dtype,)) if bias else None
    op = Attention(((), (), ()), (), scale, max(softcap, 0), formula, "masked" if bias else "none")
    return q.graph.emit(replace(op, has_sinks=bool(sinks)), q, k, v, *filter(None, [bias, sinks]))


def _with_usual_scale(q: Value) -> tuple[Value, float]:
    """If the number of features is open, the queries are scaled first."""
    if isinstance(depth := q.dims[-1], int):
        return q, 1 / math.sqrt(max(depth, 1))
    return q / apply("sqrt", size_value(q.graph, depth, q.dtype)), 1


def by_heads(x: Value, heads: int) -> Value:
    """Splits (batch, length, heads * features). One that has its heads already is checked."""
    if x.rank == 4:
        require(may_equal(x.dims[1], heads or x.dims[1]), f"{x.type} does not have {heads} heads")
        return x
    require(heads > 0, f"the number of heads in {x.type} must be given, and be positive")
    return transposed(view(x, (*x.dims[:2], heads, x.dims[2] // heads)), (0, 2, 1, 3))


def joined_heads(x: Value) -> Value:
    """The inverse of `by_heads`."""
    batch, heads, length, features = x.dims
    return view(transposed(x, (0, 2, 1, 3)), (batch, length, heads * features))


def appended(past: Value | None, new: Value) -> tuple[Value, Value]:
    """The grown cache, twice: as the model gives it out, and as attention reads it.

    A model may leave open the cache's heads and features. The second has those of `new`.
    """
    if past is None:
        return new, new
    present = concat([past, new], 2)
    return present, cut(present, {axis: (0, 1, new.dims[axis]) for axis in (1, 3)})


def window_rules(
    q: Value, keys: Dim, offset: Value, before: int | None, after: int | None
) -> list[Value]:
    """Which keys lie at most so far before and after each query. The first is at key `offset`."""
    own = positions(q.graph, q.dims[2], 1, INT32) + cast(offset, INT32)
    ahead = positions(q.graph, keys, dtype=INT32) - own
    limits = [(ahead, after), (-ahead, before)]
    return [gap <= min(most, 2**31 - 1) for gap, most in limits if most is not None]


def masked_bias(bias: Value | None, rules: Sequence[Value], dtype: DType) -> Value | None:
    """What is added to the scores: the bias, and minus infinity wherever a rule is broken."""
    if not rules:
        return bias
    allowed = functools.reduce(Value.__and__, rules)
    return apply("where", allowed, bias or constant(allowed.graph, 0, dtype), -math.inf)


def required(lengths: Value, conditions: Value, requirement: Requirement) -> Value:
    """The lengths as they are, in a run where all the conditions hold. Any other run fails."""
    zeros = lengths.graph.emit(requirement, cast(~conditions, INT32))
    return lengths + cast(zeros, lengths.dtype)
