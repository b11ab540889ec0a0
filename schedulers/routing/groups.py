"""Groups of requests that run in lock-step, and the rules for who joins which.

A group's first request is its *leader*. It queues for the device as any request does, and its
thread runs the whole group. The others are *followers*: they wait until the leader frees them.
Each request has its own position in the program, so one that is freed early goes on elsewhere.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from flowengine.devices.device import LockstepJob
from flowengine.devices.sync.cancellation import Flag, new_flag
from flowengine.devices.sync.job_context import JobContext, Rank
from flowengine.devices.sync.wait import Wait
from flowengine.devices.sync.work_group import WorkGroup

# A group stands still while a newcomer catches up. These bound that, in passes over the weights:
# for one newcomer, and for all. The first is over a half, so that two groups of requests that keep
# coming back will merge, whatever their phases.
_MAX_DISTANCE = 0.6
_MAX_DELAY = 1.0
_QUIET_RUNS = 8  # in a row, after which a lone request saves the 10 µs that leading a group takes

# A request that was made in this context calls it, from any thread, when it becomes a follower.
on_following: ContextVar[Callable[[], object] | None] = ContextVar("on_following", default=None)


class StreamWindow(NamedTuple):
    """How many items a stream may have in flight, and how many more if those are followers."""

    items: int
    followers: int = 0
    is_on_demand: bool = False  # whether even the first item waits until a result is asked for


class Stretch(NamedTuple):
    """A time in which a group computed without a change."""

    start: float
    end: float
    ranks: list[Rank]  # of its members
    most_holders: int  # of the device's queue, meanwhile


class Member:
    """One request's place in one group."""

    def __init__(
        self,
        job: LockstepJob,
        context: JobContext,
        workers: WorkGroup[object],
        crowded: Flag,
        thread: int | None,
    ) -> None:
        """The request gives nothing back while `workers` has members. A leader can be one.

        `thread` is None for a task of an event loop, which can only follow.
        """
        self.job, self.context, self.workers, self.crowded = job, context, workers, crowded
        self.thread, self.progress = thread, partial(job.progress, context.state)
        self.freed, self.has_left = Wait(context.cancellation), False
        self.stretches: list[Stretch] = []


class Group:
    """Requests of one program and one priority. Only its leader removes members."""

    def __init__(self, leader: Member) -> None:
        self.leader, self.members = leader, [leader]
        self.has_newcomer, self.is_open = new_flag(), True
        self._delay = 0.0

    def admit(self, new: Member) -> bool:
        """Adds a follower, if it suits the group and is near enough."""
        leader, members = self.leader, self.members.copy()
        if new.job.program is not leader.job.program or new.thread == leader.thread:
            return False  # on the leader's own thread, such as in a signal handler, it cannot wait
        own_rank, rank = new.context.rank, leader.context.rank
        if own_rank.urgency != rank.urgency or own_rank.deadline < rank.deadline:
            return False  # since the group queues as its leader does
        if new.job.load + sum([each.job.load for each in members]) > 1:
            return False
        own = new.progress()
        others = [each.progress() for each in members]
        delay = self._delay + max(min(others) - own, 0)
        if abs(max(others) - own) > _MAX_DISTANCE or delay > _MAX_DELAY:
            return False
        self._delay, self.has_newcomer[0] = delay, 1
        self.members.append(new)
        return True


class Groups:
    """An engine's groups. Each method may be repeated, as `devices/sync/cleanup.py` requires."""

    def __init__(self) -> None:
        self._groups: dict[Member, Group] = {}  # by leader, the oldest first
        self._quiet_runs = 0
        self._waking: set[Member] = set()  # followers that are free, and whose threads have not run
        self._lock = threading.Lock()

    def expect_company(self, is_alone: bool) -> bool:
        """Whether a request should be in a group. One that is alone may only be the first back."""
        self._quiet_runs = self._quiet_runs + 1 if is_alone else 0
        return self._quiet_runs <= _QUIET_RUNS

    def join(self, member: Member) -> Group | None:
        """The first group that admits it, or else a new one if it can lead. `leave` must follow."""
        with self._lock:
            for group in self._groups.copy().values():
                if group.is_open and group.admit(member):
                    return group
            if member.thread is None:
                return None
            group = self._groups[member] = Group(member)
            return group

    def hold(self, group: Group) -> list[Member]:
        """The members to run next, the leader first. Their memory stays until they are freed."""
        with self._lock:
            group.has_newcomer[0] = 0
            leader, *followers = group.members
        held = [leader]
        for each in followers:
            if each.workers.join(each) and not each.context.cancellation.flag[0]:
                held.append(each)
            else:
                self._free(each)
                group.members.remove(each)
        return held

    def let_go(self, group: Group, held: list[Member]) -> None:
        """Ends a hold, and frees the followers that have no more to do."""
        for each in held[1:]:
            each.workers.leave(each)
            if each.job.is_over(each.context) or each.context.cancellation.flag[0]:
                self._free(each)
                group.members.remove(each)

    def leave(self, member: Member) -> None:
        """A leader ends its group. A follower is dropped by its leader, at the next `hold`."""
        with self._lock:
            member.has_left = True
            self._waking.discard(member)
            member.crowded[0] = bool(self._waking)
            if group := self._groups.get(member):
                group.is_open = False
        if group:
            for each in group.members[1:]:
                self._free(each)
            self._groups.pop(member, None)

    def _free(self, follower: Member) -> None:
        """The device leaves a core free until the follower's thread has run.

        Otherwise the first request back could keep all the cores for a pass of its own, while the
        rest of its group had yet to wake.
        """
        with self._lock:
            if not follower.has_left:
                self._waking.add(follower)
                follower.crowded[0] = 1
        follower.workers.leave(follower)
        follower.freed.wake()
