"""Lays out the tensors of one device and stage in one buffer, which is called an arena.

Tensors that lie within each other form a *block*. Blocks, their sizes as expressions, and which of
them may not overlap are worked out once. Their offsets are chosen for a *capacity*, which is a size
for each block, and then serve all the requests that fit it.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from flowengine.devices.memory.buffers import Locations, aligned
from flowengine.ops.graph import Workload
from flowengine.ops.size_table import SizeTable
from flowengine.ops.types import INT64, Array
from flowengine.schedulers.planning.aliasing import Kind, find_aliases
from flowengine.schedulers.planning.lifetimes import Slot, Use, find_conflicts

_CACHED_CAPACITIES = 32
_MOST_SPARE = 2  # times what a request needs, for a capacity to serve it
_LARGEST_OFFSET = 2**62  # no larger arena can be allocated, so its offsets are never used


@dataclass(eq=False)
class _Block:
    """Bytes that are placed as one. They are in the arena, or else they are a port's buffer."""

    size: int  # a register
    key: int  # of the buffer
    conflicts: set[int] = field(default_factory=set)  # the numbers of blocks it may not overlap
    is_apart: bool = False  # if so its conflicts are not all known


class _Packing(NamedTuple):
    """The blocks' offsets for one capacity."""

    capacity: Array
    total: int  # of the capacity
    starts: Array
    nbytes: int


class Arena:
    """One arena, for all sizes. It adds its expressions to a table, whose values a layout takes."""

    def __init__(
        self,
        key: int,
        slots: Sequence[Slot],
        ancestors: Sequence[int],
        table: SizeTable,
        allows_aliases: bool,
    ) -> None:
        """`slots` are in order of first use. `ancestors` has a bit mask for each step."""
        self.key, self.slots = key, slots
        conflicts = find_conflicts([slot for slot in slots if slot.port is None], ancestors)
        self.aliases = find_aliases(slots, ancestors) if allows_aliases else {}
        self.holds = {slot: table.add_guards(alias.guards) for slot, alias in self.aliases.items()}
        self.lengths = table.add_all(slot.nbytes for slot in slots)

        self._blocks: list[_Block] = []
        places: dict[Slot, tuple[int, int]] = {}  # registers for its block's number, and its offset
        homes: dict[Slot, list[int]] = {}  # the arena's blocks in which it may lie
        for slot in self._parents_first():
            places[slot], homes[slot] = self._place(slot, places, homes, table)
        self._keep_apart(conflicts, homes)

        self._numbers, self._offsets = (
            np.array([places[s] for s in slots], np.intp).reshape(-1, 2).T
        )
        self._sizes = np.array([block.size for block in self._blocks], np.intp)
        self._keys = np.array([block.key for block in self._blocks], INT64)

    @cached_property
    def _packings(self) -> deque[_Packing]:
        return deque(maxlen=_CACHED_CAPACITIES)

    def lay_out(self, values: Array, roomier: Callable[[], Array] | None = None) -> Layout:
        """For the table's `values`. Without `roomier` it has no room to spare.

        With it, an earlier capacity serves if it is large enough and not much too large. A new one
        covers the values that `roomier` gives too, except the first: many models see only one size,
        and room to spare spreads their tensors over more of the cache.
        """
        needed = np.maximum(values[self._sizes], 0)
        packing = self._earlier(needed, _MOST_SPARE if roomier else 1)
        if packing is None:
            capacity = needed
            if roomier and self._packings:
                capacity = np.maximum(needed, roomier()[self._sizes])
            packing = _Packing(capacity, _total(capacity), *_pack(self._blocks, capacity.tolist()))
            self._packings.append(packing)
        numbers = values[self._numbers]
        locations = Locations(self._keys[numbers], packing.starts[numbers] + values[self._offsets])
        return Layout(self, values, locations, packing.nbytes)

    def _earlier(self, needed: Array, spare: float) -> _Packing | None:
        total = _total(needed)
        near = [each for each in self._packings.copy() if total <= each.total <= spare * total]
        near.sort(key=lambda each: each.total)
        return next((each for each in near if (each.capacity >= needed).all()), None)

    def _keep_apart(self, conflicts: dict[Slot, list[Slot]], homes: dict[Slot, list[int]]) -> None:
        """Turns the conflicts between slots into conflicts between the blocks that they lie in."""
        blocks = self._blocks
        for slot, earlier in conflicts.items():
            others = set(itertools.chain.from_iterable(map(homes.__getitem__, earlier)))
            for number in homes[slot]:
                blocks[number].conflicts |= others
                blocks[number].is_apart |= slot.is_apart
        for number, block in enumerate(blocks):
            block.conflicts.discard(number)
            for other in block.conflicts:
                blocks[other].conflicts.add(number)

    def _parents_first(self) -> Iterator[Slot]:
        seen: set[Slot] = set()
        for slot in self.slots:
            chain: list[Slot] = []
            link: Slot | None = slot
            while link and link not in seen:
                seen.add(link)
                chain.append(link)
                link = self.aliases[link].parent if link in self.aliases else None
            yield from reversed(chain)

    def _place(
        self,
        slot: Slot,
        places: dict[Slot, tuple[int, int]],
        homes: dict[Slot, list[int]],
        table: SizeTable,
    ) -> tuple[tuple[int, int], list[int]]:
        """Gives the slot a block, unless it always lies within its parent."""
        number, zero, alias = len(self._blocks), table.add(0), self.aliases.get(slot)
        if slot.port is not None:
            self._blocks.append(_Block(zero, slot.port))
            return (table.add(number), zero), []
        if alias is None:
            self._blocks.append(_Block(table.add(slot.nbytes), self.key))
            return (table.add(number), zero), [number]
        block, start = places[alias.parent]
        offset = table.apply("add", start, table.add(alias.offset))
        if not alias.guards:
            return (block, offset), homes[alias.parent]
        choose = partial(table.select, self.holds[slot])
        self._blocks.append(_Block(choose(zero, table.add(slot.nbytes)), self.key))
        place = choose(block, table.add(number)), choose(offset, zero)
        return place, [*homes[alias.parent], number]


def _total(sizes: Array) -> int:
    return int(sum(sizes.tolist()))


def _pack(blocks: Sequence[_Block], sizes: Sequence[int]) -> tuple[Array, int]:
    """The blocks' offsets, and their end. The largest goes first, each as low as it can."""
    starts, ends, top = [0] * len(blocks), [0] * len(blocks), 0
    order = sorted(range(len(blocks)), key=sizes.__getitem__, reverse=True)
    for number in sorted(order, key=[block.is_apart for block in blocks].__getitem__):
        if size := sizes[number]:
            block = blocks[number]
            start = aligned(top) if block.is_apart else 0
            for other in sorted(filter(ends.__getitem__, block.conflicts), key=starts.__getitem__):
                if start + size <= starts[other]:
                    break
                if ends[other] > start:
                    start = ends[other]
            starts[number], ends[number] = start, aligned(start + size)
            if start + size > top:
                top = start + size
    return np.array(starts if top < _LARGEST_OFFSET else [0] * len(blocks), INT64), top


@dataclass(frozen=True, eq=False)
class Layout:
    """An arena at one set of sizes. All but its fields are worked out only for inspection."""

    arena: Arena
    values: Array  # of the size table
    locations: Locations  # of the arena's slots
    nbytes: int

    @cached_property
    def spans(self) -> dict[Slot, tuple[int, int]]:
        """The start and end of each tensor that is in the arena, and not in a port."""
        keys, starts = (each.tolist() for each in self.locations)
        lengths = self.values[self.arena.lengths].clip(0).tolist()
        return {
            slot: (start, start + length)
            for slot, key, start, length in zip(
                self.arena.slots, keys, starts, lengths, strict=True
            )
            if key == self.arena.key
        }

    @property
    def shared(self) -> dict[Workload, Kind]:
        """The workloads that leave their data where it is, or overwrite an input."""
        aliases = self.arena.aliases.items()
        return {a.workload: a.kind for slot, a in aliases if self.values[self.arena.holds[slot]]}

    @property
    def unshared(self) -> int:
        """What the tensors would take with no reuse."""
        return sum(aligned(end - start) for start, end in self.spans.values())

    def most_live(self, step: int | None = None) -> int:
        """The most bytes live at once, ever or in one step, if steps run in the stage's order."""
        return self.peak(step)[1]

    def peak(self, step: int | None = None) -> tuple[Use, int]:
        """The first moment at which the most bytes are live, and those bytes."""
        when, most = Use(step or 0, 0), 0
        live: list[Slot] = []
        coming = sorted(self.spans, key=lambda slot: slot.uses[0], reverse=True)
        moments = {slot.uses[0] for slot in coming if step in (None, slot.uses[0].step)}
        for now in sorted(moments | {when}):
            while coming and coming[-1].uses[0] <= now:
                live.append(coming.pop())
            live = [other for other in live if other.uses[-1] >= now]
            covered = reached = 0
            for start, end in sorted(self.spans[other] for other in live):
                covered += max(end - max(start, reached), 0)
                reached = max(reached, end)
            if covered > most:
                when, most = now, covered
        return when, most
