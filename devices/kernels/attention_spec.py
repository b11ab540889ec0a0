"""What the kernels for Attention share: the extents and strides, and the rules for a score."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.functions import FormulaEmitter
from flowengine.devices.kernels.indexing import dot
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.ops.formula import Formula
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import FLOAT32

BLOCK = 64  # keys that are scored together. More would need less rescaling, but skip fewer


@dataclass(frozen=True)
class Heads:
    """Where a tensor's rows start: its strides along the batch, the heads and the positions."""

    strides: Dims
    repeats: int = 1  # how many of the queries' heads share each of its own

    def offset(self, k: Builder, sample: Var, head: Var, position: Var) -> Var:
        return dot(k, [sample, head // self.repeats, position], self.strides)


@dataclass(frozen=True)
class AttentionSpec:
    """One attention. Its heads are in `groups`, each of which shares its keys and values."""

    batch: Dim
    groups: Dim
    heads: int  # in a group
    queries: Dim
    keys: Dim
    depth: int  # features of Q and K
    width: int  # features of V
    tensors: tuple[Heads, ...]  # the result, Q, K and V
    scale: float  # of the queries. With a softcap, that divides it
    softcap: float
    zeroes: str
    bias: Formula | None
    bias_strides: tuple[Dims, ...]  # each operand's, along the batch, heads, queries and keys
    has_sinks: bool
    hiding: float

    def biases(
        self, operands: Sequence[Pointer], place: Sequence[Var], keys: Var
    ) -> Iterator[tuple[Var, Var]]:
        """Loops over the vectors of one query's bias, from a (sample, head, query, key) on.

        It gives each one's first key, counted from there. Lanes past `keys` are minus infinity.
        """
        k = keys.k
        rows = [
            (pointer + dot(k, place, strides), k.size(strides[3]))
            for pointer, strides in zip(operands, self.bias_strides, strict=True)
        ]
        for key, count in k.vectors(keys):
            loaded = [row.load_strided(key * step, step, k.lanes, count) for row, step in rows]
            bias = self.bias.run(FormulaEmitter(k), loaded) if self.bias else 0
            bias = k.var(bias, FLOAT32, k.lanes)
            yield key, bias if count is None else k.select(k.first_lanes(count), bias, -math.inf)

    def capped(self, product: Var) -> Var:
        if not self.softcap:
            return product
        return FormulaEmitter(product.k).call("tanh", [product], FLOAT32) * self.softcap

    def biased(self, score: Var, bias: Var) -> Var:
        bias = score.k.var(bias, FLOAT32, score.lanes)
        return score.k.select(bias <= self.hiding, bias, score + bias)


def shift_for(peak: Var) -> Var:
    """What is subtracted from the scores, given the largest. Two infinities would give NaN."""
    return peak.k.select(peak.equals(-math.inf), 0, peak)


def with_sink(total: Var, sink: Var, peak: Var) -> Var:
    """The total of a query's weights, and of its sink's. If that overflows, the result is zero."""
    return total + functions.exp(sink - shift_for(peak))


def gives_zeros(zeroes: str, total: Var, keys: Index) -> Var:
    """Whether a query whose weights have this total gives zeros, as a sum over no keys does."""
    k = total.k
    if zeroes == "none":
        return k.var(k.var(keys).equals(0), lanes=total.lanes)
    return total.equals(0) if zeroes == "masked" else ~(total > 0)
