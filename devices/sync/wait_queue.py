"""A queue of waiters in order of rank, in which nobody starves."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from flowengine.devices.sync.job_context import Rank

T = TypeVar("T")

# Counting passes, not seconds, makes ageing the same for any scale of priorities or of run times.
PASSES = 16


class WaitQueue(Generic[T]):
    """The oldest waiter goes first once more urgent ones have passed it `PASSES` times in a row."""

    def __init__(self) -> None:
        self._entries: OrderedDict[T, tuple[Rank, int, T]] = OrderedDict()  # oldest first
        self._ranked: list[tuple[Rank, int, T]] = []
        self._arrivals = itertools.count()
        self.passes = 0

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[T]:
        aged = list(self.aged(1))
        yield from aged
        yield from (waiter for _, _, waiter in self._ranked if waiter not in aged)

    def aged(self, count: int) -> Iterator[T]:
        """So many of the oldest waiters, if it is their turn."""
        return itertools.islice(self._entries, count if self.passes >= PASSES else 0)

    @property
    def best(self) -> T | None:
        return self._ranked[0][2] if self._ranked else None

    def add(self, waiter: T, rank: Rank) -> None:
        entry = self._entries[waiter] = rank, next(self._arrivals), waiter
        bisect.insort(self._ranked, entry)

    def serve(self, waiter: T) -> None:
        (rank, *_), (oldest, *_) = self._entries[waiter], next(iter(self._entries.values()))
        is_passing = (rank.urgency, rank.deadline) < (oldest.urgency, oldest.deadline)
        self.passes = self.passes + 1 if is_passing else 0
        self.discard(waiter)

    def discard(self, waiter: T) -> None:
        if entry := self._entries.get(waiter):
            if waiter is next(iter(self._entries)):
                self.passes = 0
            position = bisect.bisect_left(self._ranked, entry)
            if self._ranked[position : position + 1] == [entry]:
                del self._ranked[position]
            del self._entries[waiter]
