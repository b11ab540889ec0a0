"""A semaphore that threads and tasks share, and that admits waiters in order of rank."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from flowengine.devices.sync.cancellation import new_flag
from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.wait import Wait
from flowengine.devices.sync.wait_queue import PASSES, WaitQueue

T = TypeVar("T")
_MOST_LEVELS = 16  # of priority that have a place beyond the reserve. Ageing can fill half
_AGED_CANDIDATES = 32  # of the oldest waiters, among which one may be of a level with no holder
_REMEMBERED_GRANTS = 64  # a longer wait names its first blockers, and this many of its last


class PrioritySemaphore:
    """Lets `slots` holders in at once, by priority and then by deadline.

    With `reserve`, that many more may enter, if fewer than `slots` holders are as urgent.
    Beyond those, each priority can have one holder, so that lower ones cannot fill every place.

    A `preemptive` one belongs to the highest priority that wants it. It asks the other holders to
    leave, even if a slot is free, since the device's threads would be shared with them. Within a
    priority it asks those with later deadlines, if there is no room beside them. A holder always
    makes some progress before it leaves, and that is all that one which got in by ageing gets.
    """

    def __init__(self, name: str, slots: int, reserve: int = 0, preemptive: bool = False) -> None:
        self.name, self.slots = name, slots
        self.occupancy = new_flag()  # the number of holders, for native code
        self.is_crowded = new_flag()  # up while woken followers of a group wait for a core
        self._reserve, self._preemptive = reserve, preemptive
        self._holders: set[JobContext] = set()
        self._queue: WaitQueue[JobContext] = WaitQueue()
        self._waits: dict[JobContext, Wait] = {}  # of those in the queue
        # The requests that got slots while others waited: how many, and the newest.
        self._grants, self._granted = 0, deque[int](maxlen=_REMEMBERED_GRANTS)
        self._grants_before: dict[JobContext, int] = {}  # each waiter joined the queue
        self._overtaker: JobContext | None = None  # the waiter for which holders are stopping
        self._lock = threading.Lock()

    @property
    def holders(self) -> int:
        return len(self._holders)

    @property
    def waiters(self) -> int:
        return len(self._queue)

    def holder_numbers(self) -> tuple[int, ...]:
        return tuple([holder.rank.number for holder in self._holders.copy()])

    def is_overtaken_by(self, context: JobContext) -> bool:
        """Whether it has a higher priority than all the holders, and they would make way."""
        urgency = context.rank.urgency
        return self._preemptive and all(urgency < x.rank.urgency for x in self._holders.copy())

    def blockers_of(self, context: JobContext) -> tuple[int, ...]:
        """The requests that have held slots during its wait, which may not be over."""
        since = self._grants - self._grants_before.get(context, self._grants)
        return context.blocked_by + (tuple(self._granted.copy())[-since:] if since else ())

    def try_enter(self, context: JobContext) -> Wait | None:
        """None once it holds a slot. Until then it is in the queue: wait, and ask again.

        It raises if the context is cancelled. However it ends, `leave` must follow.
        """
        context.cancellation.check()
        with self._lock:
            if not self._holders and not self._waits:
                context.outranked[0], context.most_holders = 0, 1
                self._holders.add(context)
                self.occupancy[0] = 1
                return None
            if context in self._holders:
                return None
            is_new = context not in self._waits
            wait = self._waits[context] = Wait(context.cancellation)
            if is_new:
                context.outranked[0], context.most_holders = 0, 1
                context.blocked_by = self.holder_numbers()
                self._grants_before[context] = self._grants
                self._queue.add(context, context.rank)
                self._admit()
            return None if context in self._holders else wait

    def leave(self, context: JobContext) -> None:
        """Gives up its slot or its place in the queue, if it has one."""
        with self._lock:
            self._holders.discard(context)
            if self._waits:
                self._end_wait(context)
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
        while context := self._next():
            if context.gives_up and context not in self._holders and context.gives_up():
                self._queue.discard(context)  # its cancellation has woken it, and it will leave
                continue
            self._waits[context].wake()  # first, so that Ctrl-C cannot leave a holder asleep
            self._holders.add(context)
            self._end_wait(context)
            self._queue.serve(context)
            del self._waits[context]
            self._granted.append(context.rank.number)
            self._grants += 1
            for holder in self._holders if self._preemptive else ():
                holder.most_holders = max(holder.most_holders, len(self._holders))
        self.occupancy[0] = len(self._holders)
        if self._preemptive and self._holders:
            self._ask_to_leave()

    def _next(self) -> JobContext | None:
        """The waiter to let in. If an aged one has no room, the best may fit in the reserve.

        One that has waited for a holder to stop does not wait for an aged one as well.
        """
        best = self._queue.best
        if best is not self._overtaker or self._queue.passes >= 2 * PASSES:
            for aged in self._queue.aged(_AGED_CANDIDATES if self._reserve else 1):
                if self._has_room(aged, is_aged=True):
                    return aged
        if best is None or not self._has_room(best):
            return None
        is_outranked = any(holder.rank.urgency < best.rank.urgency for holder in self._holders)
        return None if self._preemptive and is_outranked else best

    def _has_room(self, context: JobContext, is_aged: bool = False) -> bool:
        if context in self._holders:  # Ctrl-C came as it was being let in
            return True
        count, rank = len(self._holders), context.rank
        if count >= self.slots:
            if not self._reserve:
                return False
            is_urgent = sum(holder.rank[:2] <= rank[:2] for holder in self._holders) < self.slots
            if all(holder.rank.level != rank.level for holder in self._holders):
                beyond = _MOST_LEVELS if is_urgent else _MOST_LEVELS // 2
                return (is_urgent or is_aged) and count < self.slots + self._reserve + beyond
            return is_urgent and count < self.slots + self._reserve
        if not self._preemptive:
            return True
        equals = [holder for holder in self._holders if holder.rank.urgency == rank.urgency]
        return all(len(equals) + 1 <= each.max_holders for each in (context, *equals))

    def _ask_to_leave(self) -> None:
        waiter = self._queue.best
        top = min(each.rank.urgency for each in (*self._holders, waiter) if each)
        for holder in self._holders:
            urgency, deadline, _ = holder.rank
            if waiter and waiter.rank[:2] < (urgency, deadline):
                self._overtaker = waiter
            elif urgency == top:
                continue
            holder.outranked[0] = 1
            if wake := holder.on_outranked:
                wake()

    def _end_wait(self, context: JobContext) -> None:
        context.blocked_by = self.blockers_of(context)
        self._grants_before.pop(context, None)
        if context is self._overtaker:
            self._overtaker = None
