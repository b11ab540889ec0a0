"""A line of waiters in order of rank, in which nobody starves."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

from flowengine.devices.sync.job_context import Rank

T = TypeVar("T")

# Counting turns, not seconds, makes ageing the same for any scale of priorities or of run times.
PASSES = 16


class WaitQueue(Generic[T]):
    """The oldest waiter goes first once higher priorities pass it `PASSES` times in a row."""

    def __init__(self) -> None:
        self._ranks: OrderedDict[T, Rank] = OrderedDict()  # oldest first
        self._ranked: list[T] = []
        self._passes = 0

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[T]:
        aged = self.aged
        if aged is not None:
            yield aged
        yield from (waiter for waiter in self._ranked if waiter is not aged)

    @property
    def aged(self) -> T | None:
        return next(iter(self._ranks), None) if self._passes >= PASSES else None

    @property
    def best(self) -> T | None:
        return self._ranked[0] if self._ranked else None

    def add(self, waiter: T, rank: Rank) -> None:
        self._ranks[waiter] = rank
        bisect.insort(self._ranked, waiter, key=self._ranks.__getitem__)

    def serve(self, waiter: T) -> None:
        is_passing = self._ranks[waiter][0] < next(iter(self._ranks.values()))[0]
        self._passes = self._passes + 1 if is_passing else 0
        self.discard(waiter)

    def discard(self, waiter: T) -> None:
        if waiter in self._ranks:
            if waiter is next(iter(self._ranks)):
                self._passes = 0
            first = bisect.bisect_left(
                self._ranked, self._ranks[waiter], key=self._ranks.__getitem__
            )
            del self._ranked[self._ranked.index(waiter, first)], self._ranks[waiter]
