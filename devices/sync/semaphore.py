"""A semaphore that threads and tasks share, and that admits waiters in order of rank."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from flowengine.devices.sync.cancellation import new_flag
from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.wait import Wait
from flowengine.devices.sync.wait_queue import WaitQueue

T = TypeVar("T")


class PrioritySemaphore:
    """Lets `slots` holders in at once, the highest priority first.

    With `reserve`, that many more may enter, if fewer than `slots` holders are as urgent.

    A `preemptive` one belongs to the highest priority that wants it. It asks the other holders to
    leave, even if a slot is free, since the device's threads would be shared with them. A holder
    that got in by ageing is left to finish.
    """

    def __init__(self, name: str, slots: int, reserve: int = 0, preemptive: bool = False) -> None:
        self.name, self.slots = name, slots
        self.occupancy = new_flag()  # the number of holders, for native code
        self.is_crowded = new_flag()  # up while woken followers of a group wait for a core
        self._reserve, self._preemptive = reserve, preemptive
        self._holders: dict[JobContext, bool] = {}  # with whether it got in by ageing
        self._queue: WaitQueue[JobContext] = WaitQueue()
        self._waits: dict[JobContext, Wait] = {}  # of those in the queue
        self._lock = threading.Lock()

    @property
    def holders(self) -> int:
        return len(self._holders)

    @property
    def waiters(self) -> int:
        return len(self._queue)

    def try_enter(self, context: JobContext) -> Wait | None:
        """None once it holds a slot. Until then it is in the queue: wait, and ask again.

        It raises if the context is cancelled. However it ends, `leave` must follow.
        """
        context.cancellation.check()
        with self._lock:
            if not self._holders and not self._waits:
                context.outranked[0], context.most_holders = 0, 1
                self._holders[context], self.occupancy[0] = False, 1
                return None
            if context in self._holders:
                return None
            is_new = context not in self._waits
            wait = self._waits[context] = Wait(context.cancellation)
            if is_new:
                context.outranked[0], context.most_holders = 0, 1
                self._queue.add(context, context.rank)
                self._admit()
            return None if context in self._holders else wait

    def leave(self, context: JobContext) -> None:
        """Gives up its slot or its place in the queue, if it has one."""
        with self._lock:
            self._holders.pop(context, None)
            if self._waits:
                self._queue.discard(context)
                self._waits.pop(context, None)
                self._admit()
            self.occupancy[0] = len(self._holders)

    def call(self, context: JobContext, function: Callable[[], T]) -> T:
        """Blocks until there is a slot, and holds it while the function runs."""

        def inside() -> T:
            while wait := self.try_enter(context):
                wait.block()
            return function()

        return call_with_cleanup(inside, partial(self.leave, context))

    def _admit(self) -> None:
        while self._queue:
            context = self._queue.aged
            if not (is_aged := context is not None and self._has_room(context, True)):
                context = self._queue.best  # which may fit in the reserve
            if context is None or not self._has_room(context, is_aged):
                break
            self._waits[context].wake()  # first, so that Ctrl-C cannot leave a holder asleep
            self._holders[context] = is_aged
            self._queue.serve(context)
            del self._waits[context]
            for holder in self._holders if self._preemptive else ():
                holder.most_holders = max(holder.most_holders, len(self._holders))
        self.occupancy[0] = len(self._holders)
        if self._preemptive and (ordinary := self._ordinary()):
            best = min(context.rank for context in (*ordinary, self._queue.best) if context)
            for context in ordinary:
                context.outranked[0] |= context.rank[0] > best[0]

    def _has_room(self, context: JobContext, is_aged: bool) -> bool:
        if context in self._holders:  # Ctrl-C came as it was being let in
            return True
        if len(self._holders) >= self.slots:
            as_urgent = sum(holder.rank[0] <= context.rank[0] for holder in self._holders)
            return len(self._holders) < self.slots + self._reserve and as_urgent < self.slots
        if is_aged or not self._preemptive:
            return True
        return all(holder.rank[0] >= context.rank[0] for holder in self._ordinary())

    def _ordinary(self) -> list[JobContext]:
        return [context for context, is_aged in self._holders.items() if not is_aged]
