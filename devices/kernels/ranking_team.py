"""TopK and non-maximum suppression on a GPU, where a team of items shares a row.

The members own the row's elements in rotation, and each holds the best that it has left. In each
round the team takes the best of those, so there are only as many rounds as results.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.ranking import NOWHERE, Entry, Order
from flowengine.devices.kernels.suppression import Box, passes
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member, TeamKernel
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, INT32

# A box is ranked by one int64, so that a round needs one reduction. The high half is its score's
# key, and the low half counts back from this position, so that the first among equals wins.
_LAST = 2**31 - 1
_NO_BOX = -(2**63)


class _Best:
    """The best of the elements of a row that one member has been offered."""

    def __init__(self, order: Order, row: Pointer) -> None:
        self._k, self._order, self._row = row.k, order, row
        dtype = order.key_dtype(row.dtype)
        self._none = Entry(row.k.var(np.iinfo(dtype).min, dtype), row.k.var(NOWHERE))
        self._key, self._position = (row.k.cell(each, each.dtype) for each in self._none)

    def get(self) -> Entry:
        return Entry(self._key.get(), self._position.get())

    def set(self, entry: Entry) -> None:
        self._key.set(entry.key)
        self._position.set(entry.position)

    def clear(self) -> None:
        self.set(self._none)

    def offer(self, position: Var, after: Entry | None = None) -> None:
        """With `after`, an element counts only if it is ranked after that one."""
        entry = Entry(self._order.keys(self._k.widen(self._row.load(position))), position)
        wins = entry.precedes(self.get())
        self.set(entry.where(wins if after is None else wins & after.precedes(entry), self.get()))

    def of_team(self, team: Member) -> Entry:
        k, own = self._k, self.get()
        key = team.combine(own.key, k.maximum)
        position = team.combine(k.select(own.key.equals(key), own.position, NOWHERE), k.minimum)
        return Entry(key, position)


@dataclass(frozen=True)
class TeamRanking(TeamKernel):
    """The kernel for Ranking, with a team for each row. The pointers are the output and x.

    Only the owner of a round's winner needs a new best element. The whole team looks for that.
    """

    order: Order
    rows: Dim
    count: Dim

    has_bounded_indices = False  # NOWHERE needs 64 bits

    def items(self, target: Target) -> Dim:
        return self.team.items(self.rows)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width, count, size = k.size(self.order.width), k.size(self.count), self.team.size
        team = Member(item, self.team)
        output, row = pointers[0] + team.task * count, pointers[1] + team.task * width
        own, successor = _Best(self.order, row), _Best(self.order, row)
        for position in team.range(0, width):
            own.offer(position)
        for rank in k.range(count):
            winner = own.of_team(team)
            successor.clear()
            for start in team.range(0, width, size):
                position = start + winner.position % size
                with k.when(position < width):
                    successor.offer(position, after=winner)
            replacement = successor.of_team(team)
            with team.at_turn(winner.position):
                output.store(rank, winner.position)
                own.set(replacement)


@dataclass(frozen=True)
class TeamSuppression(TeamKernel):
    """The kernel for Suppression, with a team for each class of each image.

    Each round keeps the best box that is left, and the members drop those that overlap it. The
    pointers are the output, scratch flags that say which boxes are left, and the op's inputs.
    """

    order: Order
    images: Dim
    classes: Dim
    most: Dim
    is_strict: bool

    has_bounded_indices = False

    def items(self, target: Target) -> Dim:
        return self.team.items(self.images * self.classes)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, is_left, boxes, scores, overlap, *lowest = pointers
        width, most, team = k.size(self.order.width), k.size(self.most), Member(item, self.team)
        output, boxes = (
            output + team.task * most,
            boxes + team.task // k.size(self.classes) * width * 4,
        )
        is_left, scores = is_left + team.task * width, scores + team.task * width
        best, limit = k.cell(_NO_BOX), overlap.load()

        def decide(position: Var, stays: Var) -> None:
            is_left.store(position, stays)
            with k.when(stays):
                key = k.as_index(self.order.keys(scores.load(position)))
                best.set(k.maximum(best.get(), key * 2**32 + (_LAST - position)))

        for slot in team.range(0, most):
            output.store(slot, k.var(-1, INT32))
        for position in team.range(0, width):
            stays = k.var(True, BOOL)
            for threshold in map(Pointer.load, lowest):
                stays = passes(scores.load(position), threshold, self.is_strict)
            decide(position, stays)

        for slot in k.range(most):
            winner = team.combine(best.get(), k.maximum)
            with k.when(winner.equals(_NO_BOX)):
                k.leave()
            kept = _LAST - (winner & _LAST)
            with team.at_turn(slot):  # the member that wrote its -1
                output.store(slot, k.convert(kept, INT32))
            box = Box.load(boxes, kept)
            best.set(_NO_BOX)
            for position in team.range(0, width):
                with k.when(is_left.load(position)):
                    overlaps = box.overlap(Box.load(boxes, position)) > limit
                    decide(position, ~(overlaps | position.equals(kept)))
