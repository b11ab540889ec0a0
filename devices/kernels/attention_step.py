"""The kernels for Attention with a single query, as in a decoder's step.

Its time goes into reading the cache. So the keys are divided among the items, which then read
memory in order whichever of its axes is outermost, and share the work evenly however few the heads.
Each item gives a *partial result* for each head: a block's weighted sum of values, its largest
score, and its total weight. A second kernel merges those.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.attention_spec import (
    BLOCK,
    AttentionSpec,
    Heads,
    gives_zeros,
    shift_for,
    with_sink,
)
from flowengine.devices.kernels.indexing import ravel, unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Count, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32

STATISTICS = 2  # numbers after the sums in a partial result
_AHEAD = 2  # an item prefetches the keys and values of the one so many after it
_LINE_BYTES = 64


@dataclass(frozen=True)
class StepKernel(Kernel):
    """Each item takes one block of keys for one group of heads.

    The pointers are the partial results, Q, K, V, and then the operands of the bias.
    """

    spec: AttentionSpec
    blocks: Dim

    def items(self, target: Target) -> Dim:
        return self.spec.batch * self.blocks * self.spec.groups

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        spec, blocks, groups = self.spec, k.size(self.blocks), k.size(self.spec.groups)
        sample, block, group = unravel(item, [blocks, groups])
        keys, values = self._rows(item, pointers)
        ahead, scores = self._rows(item + _AHEAD, pointers), k.array(FLOAT32, BLOCK)
        for member in k.range(spec.heads):
            head, query = group * spec.heads + member, k.var(0)
            count = self._load_bias(scores, pointers[4:], (sample, head, query, block * BLOCK))
            row = pointers[1] + spec.tensors[1].offset(k, sample, head, query)
            peak = self._score(scores, row, keys, count)
            total = _exponentiate(scores, count, peak)

            number = ravel([sample, head, block], [groups * spec.heads, blocks])
            result = pointers[0] + number * (spec.width + STATISTICS)
            parts = _parts(k, spec.width)
            sums = [k.cell(0, FLOAT32, k.lanes) for _ in parts]
            for key in k.range(count):
                self._prefetch(ahead, (member * BLOCK + key) // spec.heads)
                row, weight = values + key * k.size(spec.tensors[3].strides[2]), scores.load(key)
                for cell, (column, lanes) in zip(sums, parts, strict=True):
                    cell.set(k.fma(weight, row.load(column, k.lanes, lanes), cell.get()))
            for cell, (column, lanes) in zip(sums, parts, strict=True):
                result.store(column, cell.get(), lanes)
            result.store(spec.width, peak)
            result.store(spec.width + 1, total)

    def _rows(self, item: Var, pointers: Sequence[Pointer]) -> list[Pointer]:
        """An item's first key and first value."""
        k, spec = item.k, self.spec
        sample, block, group = unravel(item, [k.size(self.blocks), k.size(spec.groups)])
        place = sample, group * spec.heads, block * BLOCK
        return [pointers[n] + spec.tensors[n].offset(k, *place) for n in (2, 3)]

    def _prefetch(self, rows: Sequence[Pointer], key: Var) -> None:
        spec = self.spec
        for row, heads, width in zip(rows, spec.tensors[2:], (spec.depth, spec.width), strict=True):
            start = row + key * key.k.size(heads.strides[2])
            for column in range(0, width, _LINE_BYTES // row.stored.itemsize):
                key.k.prefetch(start + column)

    def _load_bias(self, scores: Pointer, operands: Sequence[Pointer], place: Sequence[Var]) -> Var:
        """Starts the scores as the bias. Returns the block's keys, or 0 if all are masked."""
        k = scores.k
        count = k.minimum(k.size(self.spec.keys) - place[3], BLOCK)
        seen = k.cell(0, FLOAT32, k.lanes)
        for key, bias in self.spec.biases(operands, place, count):
            scores.store(key, bias)
            seen.set(k.select(bias.equals(-math.inf), seen.get(), 1))
        return k.select(k.any(seen.get() > 0), count, 0)

    def _score(self, scores: Pointer, query: Pointer, keys: Pointer, count: Var) -> Var:
        """Adds the query's products with the keys to the scores, and returns the largest."""
        k, spec, parts = scores.k, self.spec, _parts(scores.k, self.spec.depth)
        vectors = [query.load(column, k.lanes, lanes) * spec.scale for column, lanes in parts]

        def products(key: Var) -> Var:
            row = keys + k.minimum(key, count - 1) * k.size(spec.tensors[2].strides[2])
            total = k.var(0, FLOAT32, k.lanes)
            for vector, (column, lanes) in zip(vectors, parts, strict=True):
                total = k.fma(vector, row.load(column, k.lanes, lanes), total)
            return total

        peaks = k.cell(-math.inf, FLOAT32, k.lanes)
        for key in k.range(0, count, k.lanes):
            totals = _totals([products(key + lane) for lane in range(k.lanes)])
            score = spec.biased(spec.capped(totals), scores.load(key, k.lanes))
            scores.store(key, score)
            peaks.set(k.maximum(peaks.get(), score))
        return k.fold(peaks.get(), k.maximum)


@dataclass(frozen=True)
class MergeKernel(Kernel):
    """Merges each head's partial results. The pointers are the result, those, and any sinks."""

    batch: Dim
    heads: Dim
    blocks: Dim
    width: int
    result: Heads
    zeroes: str
    has_sinks: bool

    def items(self, target: Target) -> Dim:
        return self.batch * self.heads

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        blocks, width, pitch = k.size(self.blocks), self.width, self.width + STATISTICS
        partials, parts = pointers[1] + item * blocks * pitch, _parts(k, width)
        peak = k.cell(-math.inf, FLOAT32)
        for block in k.range(blocks):
            peak.set(k.maximum(peak.get(), partials.load(block * pitch + width)))

        shift, total = shift_for(peak.get()), k.cell(0, FLOAT32)
        sums = [k.cell(0, FLOAT32, k.lanes) for _ in parts]
        for block in k.range(blocks):
            partial = partials + block * pitch
            factor = functions.exp(partial.load(width) - shift)
            total.set(k.fma(partial.load(width + 1), factor, total.get()))
            for cell, (column, lanes) in zip(sums, parts, strict=True):
                cell.set(k.fma(partial.load(column, k.lanes, lanes), factor, cell.get()))

        sample, head = unravel(item, [k.size(self.heads)])
        if self.has_sinks:
            total.set(with_sink(total.get(), pointers[2].load(head), peak.get()))
        result = pointers[0] + self.result.offset(k, sample, head, k.var(0))
        is_zero = gives_zeros(self.zeroes, k.var(total.get(), lanes=k.lanes), blocks)
        for cell, (column, lanes) in zip(sums, parts, strict=True):
            result.store(column, k.select(is_zero, 0, cell.get() / total.get()), lanes)


def _parts(k: Builder, width: int) -> list[tuple[int, Count]]:
    """The vectors that cover a row: where each starts, and how many of its lanes are real."""
    return [(n, width - n if n + k.lanes > width else None) for n in range(0, width, k.lanes)]


def _totals(vectors: Sequence[Var]) -> Var:
    """Lane `n` is the sum of the lanes of vector `n`. Each round adds neighbouring lanes."""
    k = vectors[0].k
    even, odd = (range(first, 2 * k.lanes, 2) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [k.shuffle(pair, even) + k.shuffle(pair, odd) for pair in pairs]
    return vectors[0]


def _exponentiate(scores: Pointer, count: Var, peak: Var) -> Var:
    """Turns the scores into weights, and returns their total."""
    k, shift = scores.k, shift_for(peak)
    totals = k.cell(0, FLOAT32, k.lanes)
    for key in k.range(0, count, k.lanes):
        weights = functions.exp_of_negative(scores.load(key, k.lanes) - shift)
        scores.store(key, weights)
        totals.set(totals.get() + weights)
    return k.fold(totals.get(), operator.add)
