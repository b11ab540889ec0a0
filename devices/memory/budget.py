"""One engine's memory: who holds how much of each device, and who waits for more.

A claim is granted on all its devices at once, so nobody holds one device's bytes while waiting for
another's. Only a request with deferred nodes claims twice. Under a limit those run one at a time,
and so never wait for each other. The body of an If or a Loop, or a model that a custom layer runs,
claims as a part of its request.

Claims are served by rank. One that has only running requests in its way holds back those behind
it. One that is *stuck* behind weights and handles does not, since the requests behind it may be
what leads to a release. If it stays stuck it fails, since the caller may be who holds them.

With no limit the system would promise any amount, and then kill the process. So a request's first
claim, if it is large, waits until it fits under a ceiling, and one that never could is refused.

A device's own capacity is a limit too. Without `memory_limit` its requests are not made to run one
at a time, so two that both claim again may be stuck on each other, and then one of them fails.

The counts stay right under Ctrl-C, by the rules in devices/sync/cleanup.py.
"""

import math
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import sniffio

from flowengine.devices import host
from flowengine.devices.errors import OutOfMemoryError
from flowengine.devices.memory.buffers import Buffer, Memory
from flowengine.devices.memory.pool import DevicePool, Lease, MemoryUsage
from flowengine.devices.memory.reservation import BufferSpec, Claim, Demand, Reservation
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.sync.job_context import Rank
from flowengine.devices.sync.wait import Wait
from flowengine.devices.sync.wait_queue import WaitQueue

PATIENCE = 5.0  # seconds for which a stuck request waits
_CEILING = 0.5  # of the host's memory, for all requests
_LARGE = 1 << 24  # bytes
_ALLOCATING = Rank(-math.inf)


@dataclass(slots=True, eq=False)
class _Return:
    """Bytes of weights or of a handle that come back to a pool."""

    pool: DevicePool
    nbytes: int = 0
    empties_pool: bool = False


class MemoryBudget:
    """Counts each device's bytes, and makes claims wait while there is no room for them."""

    def __init__(self, memories: Iterable[Memory], limit: int | None) -> None:
        self.limit = limit
        self._pools = {m: DevicePool(min(limit or math.inf, m.capacity)) for m in memories}
        self._ceiling = int(host.memory() * _CEILING)
        self._hosts = [memory for memory in self._pools if not memory.isolation]
        self._waiting: WaitQueue[Claim] = WaitQueue()
        self._may_have_waiters = False
        self._growing: Reservation | None = None  # the one request that may claim again
        self._leased: dict[_Return, object] = {}  # each with the weak references to its lease
        self._returned: dict[_Return, object] = {}  # and not yet counted. Only the keys matter
        self._lock = threading.Lock()
        # Set while a custom layer runs, so that its allocations do not wait for its own request.
        self.calling: ContextVar[Reservation | None] = ContextVar("calling", default=None)

    def usage(self, memory: Memory) -> MemoryUsage:
        pool = self._pools[memory]
        with self._lock:
            self._update()
            in_use = pool.lasting + pool.running
            usage = MemoryUsage(in_use, pool.pooled, pool.peak, self.limit, memory.bytes_copied)
        self._catch_up()
        return usage

    def could_fit(self, needs: Iterable[BufferSpec]) -> bool:
        """Whether there would be room once the running requests have ended."""
        self._catch_up()
        return self._stuck_on(Claim(Reservation("", _ALLOCATING, {}), Demand(needs))) is None

    def try_claim(
        self, reservation: Reservation, demand: Demand, cancellation: Cancellation
    ) -> Wait | None:
        """None once the reservation has a buffer for each need. Until then wait, and ask again.

        However it ends, `settle` must follow.
        """
        queues: object = self.limit or (
            demand.nbytes > _LARGE and self._may_wait(reservation, demand)
        )
        if not queues:
            with self._lock:
                if self._returned:
                    self._update()
                queues = demand.bounded and self._is_crowded(reservation, demand)
                if not queues:
                    self._grant(reservation, demand)
        if queues and (wait := self._queue(reservation, demand, cancellation)):
            return wait
        buffers = reservation.buffers
        for need in demand.needs:
            if need.key not in buffers and not need.exists:
                buffers[need.key] = need.memory.allocate(need.nbytes)
        return None

    def claim(self, reservation: Reservation, demand: Demand, cancellation: Cancellation) -> None:
        """Blocks until `try_claim` succeeds."""
        while wait := self.try_claim(reservation, demand, cancellation):
            wait.block()

    def settle(self, reservation: Reservation) -> None:
        """Takes back all that the reservation holds. No device may be using it any more."""
        held, pooled, buffers = reservation.held, reservation.pooled, reservation.buffers
        with self._lock:
            for memory in held:
                self._pools[memory].running -= held[memory]
                held[memory] = 0
            while pooled:
                need = pooled.pop()
                if need.key in buffers:
                    self._pools[need.memory].idle.append(buffers[need.key])
            buffers.clear()
            reservation.claims_again = False
            if self._growing is reservation:
                self._growing = None
            if self._may_have_waiters:
                if reservation.claim:
                    self._waiting.discard(reservation.claim)
                self._update()
            reservation.claim = None
        if self._returned:
            self._catch_up()

    def allocate(
        self,
        subject: str,
        memory: Memory,
        sizes: Sequence[int],
        cancellation: Cancellation,
        exists: bool = False,
    ) -> tuple[list[Buffer], Lease]:
        """Buffers that count until the lease ends. It waits for running requests, and no more.

        If the memory `exists` already, it is only counted.
        """
        reservation = Reservation(subject, _ALLOCATING, {}, self.calling.get(), is_patient=False)
        demand = Demand(BufferSpec(key, memory, n, False, exists) for key, n in enumerate(sizes))

        def take() -> tuple[list[Buffer], Lease]:
            while wait := self.try_claim(reservation, demand, cancellation):
                if _in_event_loop():  # waiting would stop the requests that it waits for
                    raise self._shortage(reservation, demand, memory, self._pools[memory].running)
                wait.block()
            buffers = [reservation.buffers[need.key] for need in demand.needs if not exists]
            return buffers, self.keep(reservation, memory, demand.nbytes)

        return call_with_cleanup(take, partial(self.settle, reservation))

    def keep(self, reservation: Reservation, memory: Memory, nbytes: int) -> Lease:
        """Lets some of the reservation's bytes outlive it, until the lease ends or is collected."""
        pool, held = self._pools[memory], reservation.held
        lease = Lease(partial(self._give_back, later := _Return(pool)))
        # The newer reference is called first. It runs no Python code, so Ctrl-C cannot skip it.
        # The older one is for claims that wait, which they do for these bytes only under a limit.
        self._leased[later] = (
            pool.limit < sys.maxsize and weakref.ref(lease, lambda _: self._catch_up()),
            weakref.ref(lease, partial(self._returned.__setitem__, later)),
        )
        with self._lock:
            held[memory] = held.get(memory, 0) - nbytes
            pool.running -= nbytes
            pool.lasting += nbytes
            later.nbytes = nbytes
            if self._may_have_waiters:
                self._update()
        if self._returned:
            self._catch_up()
        return lease

    def empty_pool(self, memory: Memory) -> None:
        """Drops the idle buffers."""
        self._give_back(_Return(self._pools[memory], empties_pool=True))

    def _give_back(self, returned: _Return) -> None:
        """It may be called at any point, even while its thread holds the lock, and repeated."""
        self._returned[returned] = None
        self._catch_up()

    def _catch_up(self) -> None:
        """Whoever holds the lock meanwhile does this after releasing it."""
        while self._returned and not self._lock.locked():
            with self._lock:
                self._update()

    def _update(self) -> None:
        """Takes in what has been returned, and grants the claims that now fit."""
        while self._returned:
            for returned in self._returned.copy():
                returned.pool.lasting -= returned.nbytes
                returned.nbytes = 0
                if returned.empties_pool:
                    returned.pool.idle.clear()
                self._leased.pop(returned, None)
                del self._returned[returned]
        if not self._may_have_waiters:
            return
        # Later claims of running requests go first, since all others may be waiting for those.
        is_held_back = False
        for claim in sorted(self._waiting, key=self._is_first_claim):
            if is_held_back and self._is_first_claim(claim):
                break
            if claim.is_granted or self._try_grant(claim):
                if claim.wait:
                    claim.wait.wake()
                self._waiting.serve(claim)
            elif not self._awaits_turn(claim) and not self._stuck_on(claim):
                is_held_back = True
        self._may_have_waiters = bool(self._waiting)

    def _is_first_claim(self, claim: Claim) -> bool:
        reservation = claim.reservation
        return not (reservation.outer or reservation.held or reservation is self._growing)

    def _is_crowded(self, reservation: Reservation, demand: Demand) -> bool:
        """Whether a claim has to queue for a device's own capacity, or is queueing already."""
        return (
            self._may_have_waiters
            or reservation.claim is not None
            or any(demand.totals[memory] > self._pools[memory].room for memory in demand.bounded)
        )

    def _queue(
        self, reservation: Reservation, demand: Demand, cancellation: Cancellation
    ) -> Wait | None:
        cancellation.check()
        with self._lock:
            if not (claim := reservation.claim):
                self._require_possible(reservation, demand)
                claim = reservation.claim = Claim(reservation, demand)
                self._may_have_waiters = True
                self._waiting.add(claim, reservation.rank)
            claim.wait = wait = Wait(cancellation, PATIENCE)
            self._update()
            if claim.is_granted:
                reservation.claim = None
            stuck_on = None if claim.is_granted else self._stuck_on(claim)
        self._catch_up()
        if stuck_on and (claim.was_stuck or not reservation.is_patient):
            others = self._pools[stuck_on].running - reservation.holding(stuck_on)
            is_later = reservation.outer or reservation.held
            raise self._shortage(reservation, demand, stuck_on, others if is_later else 0)
        claim.was_stuck = stuck_on is not None
        return wait if reservation.claim else None

    def _require_possible(self, reservation: Reservation, demand: Demand) -> None:
        for need in demand.needs:
            if not need.exists:
                need.memory.require_allocation(need.nbytes)
        for memory, nbytes in demand.totals.items():
            needed = nbytes + reservation.holding(memory)
            weights = reservation.weights.get(memory, 0)
            if needed + weights > self._pools[memory].limit:
                beside = f" beside {weights} bytes of weights" if weights else ""
                raise OutOfMemoryError(
                    f"{memory.name}: {reservation.subject} needs {needed} bytes{beside}, "
                    f"but {self._limit_on(memory)}"
                )

    def _limit_on(self, memory: Memory) -> str:
        if self._pools[memory].limit == self.limit:
            return f"memory_limit is {self.limit}"
        return f"the device has {memory.capacity}"

    def _may_wait(self, reservation: Reservation, demand: Demand) -> bool:
        """For a large claim on an engine that has no limit."""
        if not reservation.is_patient:
            return False
        held = sum(map(reservation.holding, self._hosts))
        if (
            not reservation.claim
            and (needed := held + self._on_host(demand.totals)) > self._ceiling
        ):
            raise OutOfMemoryError(
                f"{reservation.subject} needs {needed} bytes. The limit is half of the host's "
                f"memory, {self._ceiling}, unless you set memory_limit."
            )
        return bool(reservation.claim) or not held

    def _on_host(self, totals: Mapping[Memory, int]) -> int:
        return sum(totals.get(memory, 0) for memory in self._hosts)

    def _headroom(self) -> float:
        """What is left under the ceiling."""
        running = sum(self._pools[memory].running for memory in self._hosts)
        return math.inf if self.limit else max(self._ceiling - running, 0)

    def _awaits_turn(self, claim: Claim) -> bool:
        request = claim.reservation.outermost
        return request.claims_again and self._growing not in (None, request)

    def _try_grant(self, claim: Claim) -> bool:
        request, totals, pools = claim.reservation.outermost, claim.demand.totals, self._pools
        if self._awaits_turn(claim) or any(n > pools[m].room for m, n in totals.items()):
            return False
        reservation = claim.reservation
        obeys_ceiling = reservation.is_patient and not any(map(reservation.holding, pools))
        if obeys_ceiling and self._on_host(totals) > self._headroom():
            return False
        if self.limit and request.claims_again:
            self._growing = request
        claim.is_granted = True
        self._grant(claim.reservation, claim.demand)
        for memory in totals:
            pools[memory].trim(min(pools[memory].room, self._headroom()))
        return True

    def _grant(self, reservation: Reservation, demand: Demand) -> None:
        for memory, nbytes in demand.totals.items():
            self._pools[memory].charge(reservation.held, memory, nbytes)
        for need in demand.pooled:
            pool = self._pools[need.memory]
            if not self.limit:
                slack = pool.room if demand.bounded else math.inf
            else:  # where slack keeps others waiting, or counts against the next claim
                is_growing = reservation.outermost is self._growing
                slack = 0 if is_growing else min(pool.room, need.nbytes)
            reservation.pooled.append(need)
            if buffer := pool.reuse(need.nbytes, slack):
                reservation.buffers[need.key] = buffer
                if spare := buffer.nbytes - need.nbytes:
                    pool.charge(reservation.held, need.memory, spare)
        for memory in demand.bounded:
            self._pools[memory].trim(self._pools[memory].room)

    def _stuck_on(self, claim: Claim) -> Memory | None:
        """A device on which the claim would not fit even if all requests ended that can.

        Requests that claim more than once can each hold memory that the others wait for.
        """
        own = claim.reservation
        queued = self._waiting if own.outer or own.held else ()
        others = {each.reservation.outermost: each.reservation for each in queued}
        waiting = (others | {own.outermost: own}).values()
        for memory, nbytes in claim.demand.totals.items():
            pool = self._pools[memory]
            if nbytes + sum(each.holding(memory) for each in waiting) + pool.lasting > pool.limit:
                return memory
        return None

    def _shortage(
        self, reservation: Reservation, demand: Demand, memory: Memory, running: int
    ) -> OutOfMemoryError:
        needed = demand.totals.get(memory, 0) + reservation.holding(memory)
        others = f", and running requests {running}" if running else ""
        pool = self._pools[memory]
        advice = ", or raise the limit" if pool.limit == self.limit else ""
        return OutOfMemoryError(
            f"{memory.name}: {reservation.subject} needs {needed} bytes, but "
            f"{self._limit_on(memory)}, of which weights and handles hold {pool.lasting}"
            f"{others}. Release a handle, close a model or a state{advice}."
        )


def _in_event_loop() -> bool:
    with suppress(sniffio.AsyncLibraryNotFoundError):
        return bool(sniffio.current_async_library())
    return False
