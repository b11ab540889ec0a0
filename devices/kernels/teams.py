"""Teams: work items that share one reduction, and combine their parts through local memory.

A GPU needs thousands of items, so it cannot leave a long sum to one. On a CPU every team is a
single item, and nothing here adds to its code. Where the driver has subgroups, each of those
combines its own items' parts first.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from flowengine.devices.kernels import functions
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Count, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim, ceil_div, known_divisor
from flowengine.ops.types import FLOAT32, INT32, INT64, DType

_BUSY_ITEMS = 16384  # enough for a large GPU. With more, teams would only add barriers
_SUBGROUP = 32  # items whose loads a GPU joins, if their addresses are neighbours
_SHORT_ROW = 8  # vectors. A shorter row is left to one item
_FEW_TERMS = 32  # likewise, of a reduction whose neighbours read the neighbouring vectors
_FAN_IN = 16  # parts that one item combines


@dataclass(frozen=True)
class Team:
    """How a kernel's items are divided: `size` of them share each *task*, such as a row.

    A work group holds `abreast` teams, whose items alternate. That suits tasks which lie side by
    side in memory, such as the channels of a pool.
    """

    size: int = 1
    abreast: int = 1

    @staticmethod
    def along(target: Target, tasks: Dim, width: Dim, rows: Dim = 1) -> Team:
        """For tasks that each reduce `rows` contiguous rows of `width` elements."""
        vectors = rows * ceil_div(width, target.lanes)
        if isinstance(vectors, int) and vectors < _SHORT_ROW:
            return Team()
        return Team(_size(target, max(_BUSY_ITEMS // _at_least(tasks), _SUBGROUP), vectors))

    @staticmethod
    def across(target: Target, tasks: Dim, terms: Dim) -> Team:
        """For tasks that each reduce `terms` vectors, which lie beside those of the next task."""
        size = _size(target, _BUSY_ITEMS // _at_least(tasks), terms)
        if size == 1 or (isinstance(terms, int) and terms < _FEW_TERMS):
            return Team()
        return Team(size, min(target.team // size, _SUBGROUP))

    @property
    def group(self) -> int:
        return self.size * self.abreast

    def items(self, tasks: Dim) -> Dim:
        return (
            tasks * self.size if self.abreast == 1 else ceil_div(tasks, self.abreast) * self.group
        )


@dataclass(frozen=True)
class TeamKernel(Kernel):
    """A kernel whose groups hold its teams."""

    team: Team

    has_bounded_indices = True

    @property
    def group(self) -> int:
        return self.team.group


def _at_least(count: Dim) -> int:
    return max(known_divisor(count), 1)


def _size(target: Target, wanted: int, terms: Dim) -> int:
    """A power of two, so that few sizes need compiling, unless the device allows less."""
    most = min(wanted, terms) if isinstance(terms, int) else wanted
    return min(2 ** math.ceil(math.log2(max(most, 1))), target.team)


def _of_subgroup(own: Var, combine: Callable[[Var, Var], Var]) -> Var | None:
    """The values of the item's subgroup combined, or None if the target has no way to do that."""
    k = own.k
    plain: dict[object, str] = {operator.add: "add", k.maximum: "max", k.minimum: "min"}
    keeping_nan: dict[object, str] = {functions.maximum: "max", functions.minimum: "min"}
    operation = plain.get(combine) or keeping_nan.get(combine)
    if not (k.target.has_subgroups and operation and own.dtype in (FLOAT32, INT32, INT64)):
        return None
    result = k.reduce_subgroup(operation, own)
    if combine in keeping_nan and own.dtype == FLOAT32:
        nan_or_zero = k.reduce_subgroup("add", k.select(own.equals(own), 0, own))
        result = k.select(nan_or_zero.equals(0), result, nan_or_zero)
    return result


class Member:
    """One item's view of its team. The members take a task's terms in rotation.

    Every item of the group must reach each `combine` and `scan`, so none may be inside a branch.
    """

    def __init__(self, item: Var, team: Team, tasks: Index | None = None) -> None:
        """With `tasks`, the teams that only fill the last group repeat a task, and do not lead."""
        self._k, self._team, self._tasks = item.k, team, tasks if team.abreast > 1 else None
        self._shared: dict[tuple[DType, int], Pointer] = {}
        self.task = item
        self.number: Index = 0  # within its team
        if team.size > 1:
            group, self.number, self._seat = unravel(item, [team.size, team.abreast])
            self.task = self._own_task = group * team.abreast + self._seat
            if self._tasks is not None:
                self.task = self._k.minimum(self.task, self._tasks - 1)

    def leading(self) -> AbstractContextManager[None]:
        """A branch that one item takes for each task."""
        if isinstance(self.number, int):
            return nullcontext()
        leads = self.number.equals(0)
        return self._k.when(
            leads if self._tasks is None else leads & (self._own_task < self._tasks)
        )

    def at_turn(self, turn: Index) -> AbstractContextManager[None]:
        """A branch for the member to whom that round of a shared loop would fall."""
        if isinstance(self.number, int):
            return nullcontext()
        return self._k.when(self.number.equals(turn % self._team.size))

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Var]:
        """Its share of a loop.

        All members go round as often, and skip the body where they are past the end. Otherwise PoCL
        would miscompile any loop inside this one.
        """
        k, size = self._k, self._team.size
        if size == 1:
            yield from k.range(start, stop, step)
            return
        for first in k.range(start, stop, size * step):
            own = first + self.number * step
            with k.when(own < stop):
                yield own

    def chunk(self, extent: Index) -> Iterator[Var]:
        """Its share of a loop, as consecutive rounds. A team that repeats a task gets none."""
        k, size = self._k, self._team.size
        if size == 1:
            yield from k.range(extent)
            return
        length = (extent + (size - 1)) // size
        stop = extent if self._tasks is None else k.select(self._own_task < self._tasks, extent, 0)
        for step in k.range(length):
            own = self.number * length + step
            with k.when(own < stop):
                yield own

    def rounds(self, extent: Index, steps: int) -> Iterator[tuple[Var, int]]:
        """Its share of an unrolled inner loop, and of the rest: each round's start and length."""
        whole = 0 if steps == 1 else extent // steps * steps
        if whole != 0:
            for start in self._k.range(self.number * steps, whole, self._team.size * steps):
                yield start, steps
        if steps == 1 or extent % steps != 0:
            yield from ((start, 1) for start in self.range(whole, extent))

    def nested(self, bounds: Sequence[tuple[Index, Index]]) -> Iterator[tuple[Var, ...]]:
        """Its share of one loop inside another for each (start, stop)."""
        k = self._k
        if self._team.size == 1:
            yield from k.nested(bounds)
            return
        extents = [k.maximum(stop - start, 0) for start, stop in bounds]
        for flat in self.range(0, math.prod(extents)):
            steps = unravel(flat, extents[1:])
            yield tuple(start + step for (start, _), step in zip(bounds, steps, strict=True))

    def vectors(self, width: Index) -> Iterator[tuple[Var, Count]]:
        """Its share of a row."""
        k = self._k
        if self._team.size == 1:
            yield from k.vectors(width)
            return
        for column in self.range(0, width, k.lanes):
            for count in k.vector_at(column, width):
                yield column, count

    def vector_at(self, column: Var, width: Index) -> Iterator[Count]:
        """As `Builder.vector_at`, for the whole team's vector. A team gets there with no branch."""
        k = self._k
        if self._team.size == 1:
            yield from k.vector_at(column, width)
        else:
            yield None if width % k.lanes == 0 else k.minimum(width - column, k.lanes)

    def span(self, width: Index, span: Var) -> Iterator[tuple[Var, Count]]:
        """As `Builder.vectors`, for the whole team's span, which on a GPU is one vector."""
        k = self._k
        if self._team.size == 1:
            yield from k.vectors(width, span)
            return
        assert k.target.span == k.lanes
        column = span * k.lanes
        yield from ((column, count) for count in self.vector_at(column, width))

    def combine(self, own: Var, combine: Callable[[Var, Var], Var]) -> Var:
        """Combines the members' values, lane by lane. Each member receives the same result."""
        k, team, lanes = self._k, self._team, own.lanes
        if isinstance(self.number, int):
            return own
        parts, pitch = self._parts(own), team.abreast * lanes

        def combined(first: Index, stop: Index, step: int) -> Var:
            total = k.cell(parts.load(first * pitch, lanes), own.dtype, lanes)
            for other in k.rolled_range(first + step, stop, step):
                total.set(combine(total.get(), parts.load(other * pitch, lanes)))
            return total.get()

        # Only a team that has its group to itself is sure to own each of its subgroups.
        if team.abreast == 1 and (part := _of_subgroup(own, combine)) is not None:
            number, count, is_first = k.subgroup()
            with k.when(is_first):
                parts.store(number * pitch, part)
            k.barrier()
            total = combined(0, count, 1)
        else:
            parts.store(self.number * pitch, own)
            k.barrier()
            if team.size > _FAN_IN:
                with k.when(self.number < _FAN_IN):
                    parts.store(self.number * pitch, combined(self.number, team.size, _FAN_IN))
                k.barrier()
            total = combined(0, min(team.size, _FAN_IN), 1)
        k.barrier()  # before the array is used again
        return total

    def fold(self, vector: Var, combine: Callable[[Var, Var], Var]) -> Var:
        """Combines all lanes of all members into a scalar."""
        return self.combine(self._k.fold(vector, combine), combine)

    def scan(self, own: Var, combine: Callable[[Var, Var], Var], identity: float) -> Var:
        """Combines the values of the members before it, lane by lane, in doubling steps."""
        k, parts, pitch = self._k, self._parts(own), self._team.abreast * own.lanes

        def from_earlier(value: Var, distance: Index) -> Var:
            parts.store(self.number * pitch, value)
            k.barrier()
            other = parts.load(k.maximum(self.number - distance, 0) * pitch, own.lanes)
            k.barrier()
            return k.select(k.var(self.number) >= distance, other, identity)

        total = k.cell(own, own.dtype, own.lanes)
        for level in k.range((self._team.size - 1).bit_length()):
            total.set(combine(from_earlier(total.get(), k.var(1) << level), total.get()))
        return from_earlier(total.get(), 1)

    def _parts(self, like: Var) -> Pointer:
        """The team's local memory for such values. A member's place is `abreast` after the last."""
        key = like.dtype, like.lanes
        if key not in self._shared:
            self._shared[key] = self._k.local_array(like.dtype, self._team.group * like.lanes)
        return self._shared[key] + self._seat * like.lanes
