"""Visits a row's elements best first, as TopK and non-maximum suppression need.

A row is cut into blocks, and a block's *leader* is its best element that has not been visited. One
kernel finds the first leaders. `BestFirst` keeps them in a binary heap: it takes the root, and
scans that block again for its next leader. So a row costs one pass of vectors, and then a short
scan for each element that is asked for, whatever the order of the data.

On a GPU a team shares a long row instead (ranking_team.py), unless TopK wants many of its elements.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div
from flowengine.ops.types import BOOL, FLOAT32, INT32, INT64, DType

_BLOCK = 64  # longer blocks make a smaller heap, and a longer scan for each visit
NOWHERE = 2**63 - 1  # the position of the leader of a block that has no element left
_INFINITY_BITS = 0x7F800000


class Entry(NamedTuple):
    """An element of a row: an integer that is higher the better it is, and its position."""

    key: Var
    position: Var

    def precedes(self, other: "Entry") -> Var:
        is_tie = self.key.equals(other.key)
        return (self.key > other.key) | (is_tie & (self.position < other.position))

    def where(self, condition: Var, otherwise: "Entry") -> "Entry":
        select = condition.k.select
        return Entry(*(select(condition, a, b) for a, b in zip(self, otherwise, strict=True)))


@dataclass(frozen=True)
class Order:
    """How the elements of rows of `width` are ranked. Among equals the first is the best."""

    width: Dim
    largest: bool
    nan_is_largest: bool  # or else it is the smallest

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.width, _BLOCK)

    @staticmethod
    def key_dtype(dtype: DType) -> DType:
        return INT64 if dtype == INT64 else INT32

    def block_count(self, k: Builder) -> Index:
        return (k.size(self.width) + (_BLOCK - 1)) // _BLOCK

    def keys(self, x: Var) -> Var:
        k = x.k
        if x.dtype == FLOAT32:  # the bits of magnitudes are in order, and both zeros become 0
            bits, limits = k.reinterpret(x, INT32), np.iinfo(INT32)
            magnitude = bits & limits.max
            x = k.select(bits < 0, -magnitude, magnitude)
            nan = limits.max if self.nan_is_largest else limits.min
            x = k.select(magnitude > _INFINITY_BITS, nan, x)
        return x if self.largest else x ^ -1

    def leader(self, row: Pointer, block: Var, after: Entry | None = None) -> Entry:
        """The block's best element, or the best of those that come after one of its elements."""
        k, dtype, start = row.k, self.key_dtype(row.dtype), block * _BLOCK

        def within_block(position: Var) -> Var:
            return position if dtype == INT64 else k.convert(position, dtype)

        keys, offsets = k.cell(np.iinfo(dtype).min, dtype, k.lanes), k.cell(_BLOCK, dtype, k.lanes)
        length = k.minimum(k.size(self.width) - start, _BLOCK)
        for column, count in k.vectors(length):
            places = k.lane_numbers(dtype, k.lanes) + within_block(column)
            entry = Entry(self.keys(k.widen(row.load(start + column, k.lanes, count))), places)
            best = Entry(keys.get(), offsets.get())
            wins = entry.precedes(best)
            if count is not None:
                wins &= k.first_lanes(count)
            if after is not None:
                wins &= Entry(after.key, within_block(after.position - start)).precedes(entry)
            best = entry.where(wins, best)
            keys.set(best.key)
            offsets.set(best.position)
        key = k.fold(keys.get(), k.maximum)
        offset = k.fold(k.select(keys.get().equals(key), offsets.get(), _BLOCK), k.minimum)
        return Entry(key, k.select(offset < _BLOCK, start + k.as_index(offset), NOWHERE))


@dataclass(frozen=True)
class LeadersKernel(Kernel):
    """Finds each block's first leader. The pointers are the keys, the positions and x.

    A fourth may give a threshold. A block that has nothing so high then gets no leader.
    """

    order: Order
    rows: Dim

    def items(self, target: Target) -> Dim:
        return self.rows * self.order.blocks

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        keys, positions, x, *thresholds = pointers
        width = k.size(self.order.width)
        row, block = unravel(item, [self.order.block_count(k)])
        x, start = x + row * width, block * _BLOCK
        reaches = k.cell(not thresholds, BOOL, k.lanes)
        for threshold in map(Pointer.load, thresholds):
            keys.store(item, k.var(np.iinfo(keys.dtype).min, keys.dtype))
            positions.store(item, k.var(NOWHERE))
            for column, count in k.vectors(k.minimum(width - start, _BLOCK)):
                reaches.set(reaches.get() | (x.load(start + column, k.lanes, count) >= threshold))
        with k.when(k.any(reaches.get())):
            leader = self.order.leader(x, block)
            keys.store(item, leader.key)
            positions.store(item, leader.position)


class BestFirst:
    """One row's heap of leaders. The pointers are those of the `LeadersKernel` that has run."""

    def __init__(self, order: Order, row: Var, pointers: Sequence[Pointer]) -> None:
        keys, positions, x = pointers
        self._k, self._order, self._size = row.k, order, order.block_count(row.k)
        self._keys, self._positions = keys + row * self._size, positions + row * self._size
        self.row = x + row * row.k.size(order.width)

    def positions(self, count: Index) -> Iterator[tuple[Var, Var]]:
        """Emits a loop over the ranks and the positions of the row's `count` best elements."""
        k, parents = self._k, self._size // 2
        for step in k.range(parents):
            node = parents - 1 - step
            self._sift_down(node, self._load(node))
        for rank in k.range(count):
            best = self._load(0)
            with k.when(best.position.equals(NOWHERE)):
                k.leave()
            yield rank, best.position
            with k.when(rank + 1 < count):
                self._sift_down(0, self._order.leader(self.row, best.position // _BLOCK, best))

    def _sift_down(self, start: Index, entry: Entry) -> None:
        """Puts the entry at node `start`, or as far below it as it belongs."""
        k = self._k
        node = k.cell(start)
        with k.forever():
            left = 2 * node.get() + 1
            with k.when(left >= self._size):
                k.leave()
            right = k.minimum(left + 1, self._size - 1)
            first, second = self._load(left), self._load(right)
            goes_right = second.precedes(first)
            child = second.where(goes_right, first)
            with k.when(~child.precedes(entry)):
                k.leave()
            self._store(node.get(), child)
            node.set(k.select(goes_right, right, left))
        self._store(node.get(), entry)

    def _load(self, node: Index) -> Entry:
        return Entry(self._keys.load(node), self._positions.load(node))

    def _store(self, node: Var, entry: Entry) -> None:
        self._keys.store(node, entry.key)
        self._positions.store(node, entry.position)


@dataclass(frozen=True)
class RankingKernel(Kernel):
    """The kernel for Ranking. An item is a row. The pointers are the output, then `BestFirst`'s."""

    order: Order
    rows: Dim
    count: Dim

    def items(self, target: Target) -> Dim:
        return self.rows

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, count = pointers[0], k.size(self.count)
        for rank, position in BestFirst(self.order, item, pointers[1:]).positions(count):
            output.store(item * count + rank, position)
