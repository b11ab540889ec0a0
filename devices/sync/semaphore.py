"""A semaphore that threads and tasks share, and that admits waiters in order of rank."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.signals import TaskSignal, ThreadSignal
from flowengine.devices.sync.wait_queue import WaitQueue


class PrioritySemaphore:
    """With `reserve`, that many more may enter, if fewer than `slots` holders are as urgent.

    A `preemptive` gate belongs to the highest priority that wants it. It asks the other holders to
    leave, even if a slot is free, since the device's threads would be shared with them. A holder
    that got in by ageing is left to finish.
    """

    def __init__(self, name: str, slots: int, reserve: int = 0, preemptive: bool = False) -> None:
        self.name, self.slots = name, slots
        self.occupancy = ctypes.c_int64(0)  # the number of holders, for native code
        self._reserve, self._preemptive = reserve, preemptive
        self._holders: dict[JobContext, bool] = {}  # with whether it got in by ageing
        self._line: WaitQueue[JobContext] = WaitQueue()
        self._wakers: dict[JobContext, Callable[[], object]] = {}
        self._lock = threading.Lock()

    @property
    def holders(self) -> int:
        return len(self._holders)

    @property
    def waiters(self) -> int:
        return len(self._line)

    def enter(self, context: JobContext) -> None:
        """Blocks until it is the turn's time. Cancellation, or its timeout, ends the wait.

        However this ends, `leave` must follow.
        """
        if not self._enter_if_empty(context):
            signal = ThreadSignal()
            self._join(context, signal.set)
            while context not in self._holders:
                signal.wait(context.cancellation)
        context.cancellation.check()

    async def async_enter(self, context: JobContext) -> None:
        """The same for a task, whose own cancellation ends the wait too."""
        if not self._enter_if_empty(context):
            signal = TaskSignal()
            self._join(context, signal.set)
            while context not in self._holders:
                await signal.wait(context.cancellation)
        context.cancellation.check()

    @contextmanager
    def slot(self, context: JobContext) -> Iterator[None]:
        try:
            self.enter(context)
            yield
        finally:
            self.leave(context)

    def _enter_if_empty(self, context: JobContext) -> bool:
        context.outranked[0], context.company, context.has_waited = 0, 1, False
        with self._lock:
            if not self._holders:
                self._holders[context], self.occupancy.value = False, 1
            return context in self._holders

    def _join(self, context: JobContext, wake: Callable[[], object]) -> None:
        with self._lock:
            self._line.add(context, context.rank)
            self._admit()
            self.occupancy.value = len(self._holders)
            if context not in self._holders:
                self._wakers[context], context.has_waited = wake, True

    def leave(self, context: JobContext) -> None:
        """A job may give its slot up before it returns."""
        with self._lock:
            if context in self._holders:
                del self._holders[context]
            else:
                self._line.discard(context)
                self._wakers.pop(context, None)
            if self._line:
                self._admit()
            self.occupancy.value = len(self._holders)

    def _admit(self) -> None:
        while self._line:
            context = self._line.aged
            if not (is_aged := context is not None and self._has_room(context, True)):
                context = self._line.best  # which may fit in the reserve
            if context is None or not self._has_room(context, is_aged):
                break
            self._line.serve(context)
            self._holders[context] = is_aged
            for holder in self._holders if self._preemptive else ():
                holder.company = max(holder.company, len(self._holders))
            if wake := self._wakers.pop(context, None):
                wake()
        if self._preemptive and (ordinary := self._ordinary()):
            best = min(context.rank for context in (*ordinary, self._line.best) if context)
            for context in ordinary:
                context.outranked[0] |= context.rank[0] > best[0]

    def _has_room(self, context: JobContext, is_aged: bool) -> bool:
        if len(self._holders) >= self.slots:
            as_urgent = sum(holder.rank[0] <= context.rank[0] for holder in self._holders)
            return len(self._holders) < self.slots + self._reserve and as_urgent < self.slots
        if is_aged or not self._preemptive:
            return True
        return all(holder.rank[0] >= context.rank[0] for holder in self._ordinary())

    def _ordinary(self) -> list[JobContext]:
        return [context for context, is_aged in self._holders.items() if not is_aged]
