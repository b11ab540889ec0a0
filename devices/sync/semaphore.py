"""A semaphore that threads and tasks share, and that admits waiters in order of rank."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flowengine.devices.sync.job_context import Turn
from flowengine.devices.sync.signals import TaskSignal, ThreadSignal
from flowengine.devices.sync.wait_queue import Line


class Gate:
    """With `reserve`, that many more may enter, if fewer than `slots` holders are as urgent.

    A `preemptive` gate belongs to the highest priority that wants it. It asks the other holders to
    leave, even if a slot is free, since the device's threads would be shared with them. A holder
    that got in by ageing is left to finish.
    """

    def __init__(self, name: str, slots: int, reserve: int = 0, preemptive: bool = False) -> None:
        self.name, self.slots = name, slots
        self.occupancy = ctypes.c_int64(0)  # the number of holders, for native code
        self._reserve, self._preemptive = reserve, preemptive
        self._holders: dict[Turn, bool] = {}  # with whether it got in by ageing
        self._line: Line[Turn] = Line()
        self._wakers: dict[Turn, Callable[[], object]] = {}
        self._lock = threading.Lock()

    @property
    def holders(self) -> int:
        return len(self._holders)

    @property
    def waiters(self) -> int:
        return len(self._line)

    def enter(self, turn: Turn) -> None:
        """Blocks until it is the turn's time. Cancellation, or its timeout, ends the wait.

        However this ends, `leave` must follow.
        """
        if not self._enter_if_empty(turn):
            signal = ThreadSignal()
            self._join(turn, signal.set)
            while turn not in self._holders:
                signal.wait(turn.cancellation)
        turn.cancellation.check()

    async def async_enter(self, turn: Turn) -> None:
        """The same for a task, whose own cancellation ends the wait too."""
        if not self._enter_if_empty(turn):
            signal = TaskSignal()
            self._join(turn, signal.set)
            while turn not in self._holders:
                await signal.wait(turn.cancellation)
        turn.cancellation.check()

    @contextmanager
    def slot(self, turn: Turn) -> Iterator[None]:
        try:
            self.enter(turn)
            yield
        finally:
            self.leave(turn)

    def _enter_if_empty(self, turn: Turn) -> bool:
        turn.outranked.value, turn.company, turn.has_waited = 0, 1, False
        with self._lock:
            if not self._holders:
                self._holders[turn], self.occupancy.value = False, 1
            return turn in self._holders

    def _join(self, turn: Turn, wake: Callable[[], object]) -> None:
        with self._lock:
            self._line.add(turn, turn.rank)
            self._admit()
            self.occupancy.value = len(self._holders)
            if turn not in self._holders:
                self._wakers[turn], turn.has_waited = wake, True

    def leave(self, turn: Turn) -> None:
        """A job may give its slot up before it returns."""
        with self._lock:
            if turn in self._holders:
                del self._holders[turn]
            else:
                self._line.discard(turn)
                self._wakers.pop(turn, None)
            if self._line:
                self._admit()
            self.occupancy.value = len(self._holders)

    def _admit(self) -> None:
        while self._line:
            turn = self._line.aged
            if not (is_aged := turn is not None and self._has_room(turn, True)):
                turn = self._line.best  # which may fit in the reserve
            if turn is None or not self._has_room(turn, is_aged):
                break
            self._line.serve(turn)
            self._holders[turn] = is_aged
            for holder in self._holders if self._preemptive else ():
                holder.company = max(holder.company, len(self._holders))
            if wake := self._wakers.pop(turn, None):
                wake()
        if self._preemptive and (ordinary := self._ordinary()):
            best = min(turn.rank for turn in (*ordinary, self._line.best) if turn)
            for turn in ordinary:
                turn.outranked.value |= turn.rank[0] > best[0]

    def _has_room(self, turn: Turn, is_aged: bool) -> bool:
        if len(self._holders) >= self.slots:
            as_urgent = sum(holder.rank[0] <= turn.rank[0] for holder in self._holders)
            return len(self._holders) < self.slots + self._reserve and as_urgent < self.slots
        if is_aged or not self._preemptive:
            return True
        return all(holder.rank[0] >= turn.rank[0] for holder in self._ordinary())

    def _ordinary(self) -> list[Turn]:
        return [turn for turn, is_aged in self._holders.items() if not is_aged]
