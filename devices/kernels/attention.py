"""The kernel for Attention, which never holds more than one block of scores.

An item takes a tile of queries through all the keys, a block at a time. It keeps each query's
largest score so far, and rescales its sums whenever that grows: an *online softmax*.

Each lane of a vector belongs to one query. So both products take K and V an element at a time, in
place and with no packing, and the softmax needs no sums across lanes. The heads that share their
keys are rows of the same tile, so those are read once for all of them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.attention_spec import (
    BLOCK,
    AttentionSpec,
    gives_zeros,
    shift_for,
    with_sink,
)
from flowengine.devices.kernels.gemm import add_outer_product
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Cell, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32

# Beside a score above the first, a key whose bias is below the second has a weight of exactly 0.
_UNMASKED, _MASKED = -1e30, -1e38


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    """Attention for some tiles of each group of heads.

    A group's rows are its queries in order, each with all of the group's heads. The pointers are
    the result, Q, K, V, the operands of the bias, and any sinks.
    """

    spec: AttentionSpec
    vectors: int  # of rows in a tile
    height: int  # how many keys, or features of V, a tile has in registers at once
    first: Dim  # the row at which the tiles start
    tiles: Dim

    def items(self, target: Target) -> Dim:
        return self.spec.batch * self.spec.groups * self.tiles

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        tile, keys = _Tile(self, item, pointers), k.size(self.spec.keys)
        tile.load_queries()
        for start in k.range(0, keys, BLOCK):
            count = k.minimum(keys - start, BLOCK)
            with k.when(tile.load_bias(start, count)):
                tile.score(start, count)
                tile.mix(start, count, tile.exponentiate(count))
        if self.spec.has_sinks:
            tile.add_sinks()
        tile.store_results()


class _Tile:
    """One item's rows, and the steps of its work.

    `_staged` holds a matrix with a line for each row, as memory has it. The other arrays are
    transposed: they have a line for each feature or key, with a lane for each row.
    """

    def __init__(self, kernel: AttentionKernel, item: Var, pointers: Sequence[Pointer]) -> None:
        k, spec = item.k, kernel.spec
        self._k, self._spec, self._height, self._pointers = k, spec, kernel.height, pointers
        self._span = span = kernel.vectors * k.lanes
        self._vectors = range(0, span, k.lanes)
        extents = [k.size(spec.groups), k.size(kernel.tiles)]
        self._sample, self._group, number = unravel(item, extents)
        self._top = number * span + k.size(kernel.first)
        self._rows = k.minimum(k.size(spec.queries) * spec.heads - self._top, span)

        unit = math.lcm(k.lanes, kernel.height)
        depth, width = (math.ceil(n / unit) * unit for n in (spec.depth, spec.width))
        self._pitch = max(depth, width, BLOCK)
        self._staged, self._sums = self._zeros(span * self._pitch), self._zeros(width * span)
        self._queries, self._scores, self._biases = (
            k.array(FLOAT32, lines * span) for lines in (depth, BLOCK, BLOCK)
        )
        self._peaks = [k.cell(-math.inf, FLOAT32, k.lanes) for _ in self._vectors]
        self._totals = [k.cell(0, FLOAT32, k.lanes) for _ in self._vectors]
        self._bias_operands = pointers[4 : 4 + len(spec.bias_strides)]
        self._rows_share_bias = all(each[1:3] == (0, 0) for each in spec.bias_strides)

    def load_queries(self) -> None:
        k, spec = self._k, self._spec
        for row in k.range(self._rows):
            query = self._pointers[1] + spec.tensors[1].offset(k, *self._place(row))
            for column, count in k.vectors(spec.depth):
                scaled = query.load(column, k.lanes, count) * spec.scale
                self._staged.store(row * self._pitch + column, scaled)
        _transpose(self._staged, self._pitch, self._span, spec.depth, self._queries, self._span)

    def load_bias(self, start: Var, keys: Var) -> Var:
        """Computes a block's bias, and says whether any of its keys can have a weight."""
        k, spec = self._k, self._spec
        if spec.bias is None:
            return keys > 0
        lacks_peak = k.any(self._peaks[0].get() < _UNMASKED)
        for peak in self._peaks[1:]:
            lacks_peak |= k.any(peak.get() < _UNMASKED)
        floor = k.select(lacks_peak, k.var(-math.inf, FLOAT32), _MASKED)

        seen = k.cell(0, FLOAT32, k.lanes)
        for row in k.range(1 if self._rows_share_bias else self._rows):
            for key, bias in spec.biases(self._bias_operands, (*self._place(row), start), keys):
                seen.set(k.select(bias <= floor, seen.get(), 1))
                self._staged.store(row * self._pitch + key, bias)
        return k.any(seen.get() > 0)

    def score(self, start: Var, keys: Var) -> None:
        """The products of the queries with a block of keys. Meanwhile its values are fetched."""
        k, spec, height = self._k, self._spec, self._height
        block, stride = self._readable(2, start, keys, spec.depth)
        values, value_stride = self._block(3, start)
        for top in k.range(0, keys, height):
            rows = [block + k.minimum(top + n, keys - 1) * stride for n in range(height)]
            products = self._accumulators()
            for feature in k.range(spec.depth):
                within = feature % height
                k.prefetch(values + ((top + within) * value_stride + (feature - within)))
                self._add_products(products, self._queries, feature, [x + feature for x in rows])
            self._store(self._scores, top, products, lambda _, __, product: product)

    def exponentiate(self, keys: Var) -> list[Var]:
        """Turns a block's products into weights. Returns what rescales the earlier blocks' sums."""
        k, spec = self._k, self._spec
        if spec.bias and not self._rows_share_bias:
            _transpose(self._staged, self._pitch, self._span, keys, self._biases, self._span)
        before = [peak.get() for peak in self._peaks]
        for key in k.range(keys):
            for lane, peak in zip(self._vectors, self._peaks, strict=True):
                peak.set(k.maximum(peak.get(), self._adjust_score(key, lane)))

        shifts = [shift_for(peak.get()) for peak in self._peaks]
        totals = [k.cell(0, FLOAT32, k.lanes) for _ in self._vectors]
        for key in k.range(keys):
            line = self._scores + key * self._span
            for lane, shift, total in zip(self._vectors, shifts, totals, strict=True):
                weight = functions.exp_of_negative(line.load(lane, k.lanes) - shift)
                line.store(lane, weight)
                total.set(total.get() + weight)

        factors = [functions.exp(old - new) for old, new in zip(before, shifts, strict=True)]
        for whole, factor, total in zip(self._totals, factors, totals, strict=True):
            whole.set(k.fma(whole.get(), factor, total.get()))
        return factors

    def mix(self, start: Var, keys: Var, factors: Sequence[Var]) -> None:
        """Adds a block's weighted values to the sums. Meanwhile the next keys are fetched."""
        k, spec, height = self._k, self._spec, self._height
        block, stride = self._readable(3, start, keys, spec.width)
        ahead, key_stride = self._block(2, start + BLOCK)

        def updated(old: Pointer, vector: int, product: Var) -> Var:
            return k.fma(old.load(0, k.lanes), factors[vector], product)

        for left in k.range(0, spec.width, height):
            features = [left + n for n in range(height)]
            if spec.width % height:
                features = [k.minimum(feature, spec.width - 1) for feature in features]
            columns, products = [block + feature for feature in features], self._accumulators()
            for key in k.range(keys):
                k.prefetch(ahead + (key * key_stride + left))
                self._add_products(products, self._scores, key, [x + key * stride for x in columns])
            self._store(self._sums, left, products, updated)

    def add_sinks(self) -> None:
        k, sinks = self._k, self._zeros(self._span)
        for row in k.range(self._rows):
            sinks.store(row, self._pointers[-1].load(self._place(row)[1]))
        for lane, total, peak in zip(self._vectors, self._totals, self._peaks, strict=True):
            total.set(with_sink(total.get(), sinks.load(lane, k.lanes), peak.get()))

    def store_results(self) -> None:
        k, spec = self._k, self._spec
        for lane, cell in zip(self._vectors, self._totals, strict=True):
            is_zero, factor = (
                gives_zeros(spec.zeroes, cell.get(), k.size(spec.keys)),
                1 / cell.get(),
            )
            for feature in k.range(spec.width):
                sums = self._sums + (feature * self._span + lane)
                sums.store(0, k.select(is_zero, 0, sums.load(0, k.lanes) * factor))
        _transpose(self._sums, self._span, spec.width, self._span, self._staged, self._pitch)
        for row in k.range(self._rows):
            result = self._pointers[0] + spec.tensors[0].offset(k, *self._place(row))
            for column, count in k.vectors(spec.width):
                result.store(column, self._staged.load(row * self._pitch + column, k.lanes), count)

    def _place(self, row: Var) -> tuple[Var, Var, Var]:
        """The sample, head and query of one of the tile's rows."""
        query, head = unravel(self._top + row, [self._spec.heads])
        return self._sample, self._group * self._spec.heads + head, query

    def _block(self, tensor: int, start: Var) -> tuple[Pointer, Index]:
        """Where a block of K or V starts, and the stride between its keys."""
        k, heads = self._k, self._spec.tensors[tensor]
        offset = heads.offset(k, self._sample, self._group * self._spec.heads, start)
        return self._pointers[tensor] + offset, k.size(heads.strides[2])

    def _readable(self, tensor: int, start: Var, keys: Var, width: int) -> tuple[Pointer, Index]:
        """As `_block`, but a core widens halves first: singly, they would be slow to convert."""
        k, (block, stride) = self._k, self._block(tensor, start)
        if not (block.is_halved and k.target.widens_first):
            return block, stride
        wide = k.array(FLOAT32, BLOCK * width)
        for key in k.range(keys):
            for column, count in k.vectors(width):
                loaded = block.load(key * stride + column, k.lanes, count)
                wide.store(key * width + column, loaded, count)
        return wide, width

    def _adjust_score(self, key: Var, lane: int) -> Var:
        """Caps a vector of products and adds their bias, in place."""
        k, spec, at = self._k, self._spec, key * self._span + lane
        score = spec.capped(self._scores.load(at, k.lanes))
        if spec.bias:
            is_shared = self._rows_share_bias
            bias = self._staged.load(key) if is_shared else self._biases.load(at, k.lanes)
            score = spec.biased(score, bias)
        if spec.softcap or spec.bias:
            self._scores.store(at, score)
        return score

    def _zeros(self, length: int) -> Pointer:
        k, array = self._k, self._k.array(FLOAT32, length)
        for at in k.range(0, length, k.lanes):
            array.store(at, k.var(0, FLOAT32, k.lanes))
        return array

    def _accumulators(self) -> list[list[Cell]]:
        k, lines = self._k, range(self._height)
        return [[k.cell(0, FLOAT32, k.lanes) for _ in self._vectors] for _ in lines]

    def _add_products(
        self, sums: Sequence[Sequence[Cell]], array: Pointer, line: Var, factors: Sequence[Pointer]
    ) -> None:
        """One step of a product: a line of an array, times each of `height` single elements."""
        k, source = self._k, array + line * self._span
        vectors = [source.load(lane, k.lanes) for lane in self._vectors]
        add_outer_product(k, sums, factors, vectors)

    def _store(
        self,
        array: Pointer,
        top: Var,
        sums: Sequence[Sequence[Cell]],
        finish: Callable[[Pointer, int, Var], Var],
    ) -> None:
        """`finish` gets each sum with its place in the array, and its vector's number."""
        corner = array + top * self._span
        for line, totals in enumerate(sums):
            for vector, total in enumerate(totals):
                place = corner + (line * self._span + vector * self._k.lanes)
                place.store(0, finish(place, vector, total.get()))


def _transpose(
    source: Pointer, pitch: int, lines: Index, columns: Index, target: Pointer, target_pitch: int
) -> None:
    """Both arrays must have room for whole squares of vectors."""
    k = source.k
    for top in k.range(0, lines, k.lanes):
        for left in k.range(0, columns, k.lanes):
            corner, image = source + (top * pitch + left), target + (left * target_pitch + top)
            square = [corner.load(n * pitch, k.lanes) for n in range(k.lanes)]
            for n, vector in enumerate(k.transposed(square)):
                image.store(n * target_pitch, vector)
