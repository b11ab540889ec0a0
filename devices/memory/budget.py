"""One engine's memory: who holds how much of each device, and who waits for more.

A claim is granted on all its devices at once, so nobody holds one device's bytes while waiting for
another's. Only a request with deferred nodes claims twice. Under a limit those run one at a time,
and so never wait for each other. The body of an If or a Loop claims as a part of its request.

Claims are served by rank. One that has only running requests in its way holds back those behind
it. One that is *stuck* behind weights and handles does not, since the requests behind it may be
what leads to a release. If it stays stuck it fails, since the caller may be who holds them.

With no limit the system would promise any amount, and then kill the process. So a request's first
claim, if it is large, waits until it fits under a ceiling, and one that never could is refused.
"""

from __future__ import annotations

import math
import operator
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import sniffio

from flowengine.devices import host
from flowengine.devices.errors import OutOfMemoryError
from flowengine.devices.memory.buffers import Buffer
from flowengine.devices.memory.pool import DevicePool, MemoryUsage
from flowengine.devices.memory.spaces import Memory
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import Rank
from flowengine.devices.sync.signals import TaskSignal, ThreadSignal
from flowengine.devices.sync.wait_queue import WaitQueue

PATIENCE = 5.0  # seconds for which a stuck request waits
_CEILING = 0.5  # of the host's memory, for all requests
_LARGE = 1 << 24  # bytes
_BYTES = operator.attrgetter("nbytes")
_ALLOCATING: Rank = (-math.inf, -1)


class BufferSpec(NamedTuple):
    key: int
    memory: Memory
    nbytes: int
    is_pooled: bool = True  # or else the buffer may outlive the request
    exists: bool = False  # if so it is only counted, and gets no buffer


@dataclass(eq=False, slots=True)
class Reservation:
    """What one request, or one allocation, holds."""

    subject: str
    rank: Rank = _ALLOCATING
    weights: Mapping[Memory, int] = field(default_factory=dict)  # that it cannot do without
    claims_again: bool = False
    is_patient: bool = True  # or else it fails as soon as it is stuck
    buffers: dict[int, Buffer] = field(default_factory=dict)
    held: dict[Memory, int] = field(default_factory=lambda: defaultdict(int))
    pooled: list[BufferSpec] = field(default_factory=list)
    outer: Reservation | None = None  # the account of what runs this body

    @property
    def request(self) -> Reservation:
        return self.outer.request if self.outer else self

    def holding(self, memory: Memory) -> int:
        """The bytes that will not come back while it waits."""
        return self.held[memory] + (self.outer.holding(memory) if self.outer else 0)


@dataclass(eq=False)
class _Claim:
    reservation: Reservation
    needs: Sequence[BufferSpec]
    totals: Counter[Memory]
    wake: Callable[[], object]
    granted: bool = False


class MemoryBudget:
    def __init__(self, memories: Iterable[Memory], limit: int | None) -> None:
        self.limit = limit
        self._pools = {memory: DevicePool(limit or math.inf) for memory in memories}
        self._ceiling = int(host.memory() * _CEILING)
        self._hosts = [memory for memory in self._pools if not memory.isolation]
        self._waiting: WaitQueue[_Claim] = WaitQueue()
        self._growing: Reservation | None = None
        self._returned: deque[tuple[Memory, int, bool]] = deque()
        self._lock = threading.Lock()

    def usage(self, memory: Memory) -> MemoryUsage:
        pool = self._pools[memory]
        with self._locked():
            in_use = pool.lasting + pool.running
            return MemoryUsage(in_use, pool.pooled, pool.peak, self.limit, memory.bytes_copied)

    def could_fit(self, needs: Iterable[BufferSpec]) -> bool:
        """Whether there would be room once the running requests have ended."""
        claim = _Claim(Reservation(""), (), _totals(needs), lambda: None)
        with self._locked():
            return self._stuck_on(claim) is None

    def provide(
        self, reservation: Reservation, needs: Sequence[BufferSpec], cancellation: Cancellation
    ) -> bool:
        """Blocks until there is room, and puts a buffer for each need into the account.

        Says whether it had to wait.
        """
        if not self._may_wait(reservation, needs):
            return self._provide_at_once(reservation, needs)
        signal, was_stuck = ThreadSignal(), False
        with self._claiming(reservation, needs, signal.set) as claim:
            waits = not claim.granted
            while not claim.granted:
                was_stuck = self._check_progress(claim, was_stuck)
                signal.wait(cancellation, PATIENCE)
        return waits

    async def async_provide(
        self, reservation: Reservation, needs: Sequence[BufferSpec], cancellation: Cancellation
    ) -> bool:
        """The same for a task, whose own cancellation ends the wait too."""
        if not self._may_wait(reservation, needs):
            return self._provide_at_once(reservation, needs)
        signal, was_stuck = TaskSignal(), False
        with self._claiming(reservation, needs, signal.set) as claim:
            waits = not claim.granted
            while not claim.granted:
                was_stuck = self._check_progress(claim, was_stuck)
                await signal.wait(cancellation, PATIENCE)
        return waits

    def settle(self, reservation: Reservation) -> None:
        """Takes back all that the account holds. No device may be using it any more."""
        with self._lock:
            for memory, nbytes in reservation.held.items():
                self._pools[memory].running -= nbytes
            for need in reservation.pooled:
                if need.key in reservation.buffers:
                    self._pools[need.memory].idle.append(reservation.buffers[need.key])
            reservation.held.clear()
            reservation.pooled.clear()
            reservation.buffers.clear()
            if self._growing is reservation:
                self._growing = None
            if self.limit or self._waiting:
                self._take_returns()
                self._admit()
        self._catch_up()

    def allocate(
        self, subject: str, memory: Memory, sizes: Sequence[int], cancellation: Cancellation
    ) -> list[Buffer]:
        """Buffers that count until `give_back`. It waits for running requests, but for no more."""
        reservation = Reservation(subject, is_patient=False)
        needs = [BufferSpec(key, memory, nbytes, False) for key, nbytes in enumerate(sizes)]
        try:
            if self.limit and _in_event_loop():  # waiting would stop the requests it waits for
                with self._claiming(reservation, needs, lambda: None) as claim:
                    if not claim.granted:
                        raise self._shortage(claim, memory, self._pools[memory].running)
            else:
                self.provide(reservation, needs, cancellation)
            self.keep(reservation, memory, sum(sizes))
            return [reservation.buffers[need.key] for need in needs]
        finally:
            self.settle(reservation)

    def keep(self, reservation: Reservation, memory: Memory, nbytes: int) -> None:
        """Lets some of the account's bytes outlive it, until `give_back`."""
        pool = self._pools[memory]
        with self._locked():
            reservation.held[memory] -= nbytes
            pool.running -= nbytes
            pool.lasting += nbytes

    def give_back(self, memory: Memory, nbytes: int, empty_pool: bool = False) -> None:
        """The collector may call this at any point, even while its thread holds the lock."""
        self._returned.append((memory, nbytes, empty_pool))
        self._catch_up()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with self._lock:
                self._take_returns()
                yield
                if self._waiting:
                    self._admit()
        finally:
            self._catch_up()

    def _catch_up(self) -> None:
        while self._returned and self._lock.acquire(blocking=False):
            try:
                self._take_returns()
                self._admit()
            finally:
                self._lock.release()

    def _take_returns(self) -> None:
        while self._returned:
            memory, nbytes, empty_pool = self._returned.popleft()
            self._pools[memory].lasting -= nbytes
            if empty_pool:
                self._pools[memory].idle.clear()

    @contextmanager
    def _claiming(
        self, reservation: Reservation, needs: Sequence[BufferSpec], wake: Callable[[], object]
    ) -> Iterator[_Claim]:
        """Queues a claim. When the block ends with it granted, allocates what the pools lacked."""
        claim = _Claim(reservation, needs, _totals(needs), wake)
        for memory, nbytes in claim.totals.items():
            needed, weights = (
                nbytes + reservation.holding(memory),
                reservation.weights.get(memory, 0),
            )
            if self.limit and needed + weights > self.limit:
                beside = f" beside {weights} bytes of weights" if weights else ""
                raise OutOfMemoryError(
                    f"{memory.name}: {reservation.subject} needs {needed} bytes{beside}, "
                    f"but memory_limit is {self.limit}"
                )
        try:
            with self._locked():
                if self._waiting or not self._try_grant(claim):
                    self._waiting.add(claim, reservation.rank)
            yield claim
        finally:
            if not claim.granted:
                with self._locked():
                    self._waiting.discard(claim)
        _allocate_the_rest(reservation, needs)

    def _provide_at_once(self, reservation: Reservation, needs: Sequence[BufferSpec]) -> bool:
        with self._lock:
            self._take_returns()
            self._grant(reservation, needs)
        _allocate_the_rest(reservation, needs)
        return False

    def _may_wait(self, reservation: Reservation, needs: Sequence[BufferSpec]) -> bool:
        if self.limit or not reservation.is_patient or sum(map(_BYTES, needs)) <= _LARGE:
            return bool(self.limit)
        held = sum(map(reservation.holding, self._hosts))
        if (needed := held + self._on_host(_totals(needs))) > self._ceiling:
            raise OutOfMemoryError(
                f"{reservation.subject} needs {needed} bytes. The limit is half of the host's "
                f"memory, {self._ceiling}, unless you set memory_limit."
            )
        return not held

    def _on_host(self, totals: Counter[Memory]) -> int:
        return sum(totals[memory] for memory in self._hosts)

    def _headroom(self) -> float:
        """What is left under the ceiling."""
        running = sum(self._pools[memory].running for memory in self._hosts)
        return math.inf if self.limit else max(self._ceiling - running, 0)

    def _admit(self) -> None:
        # A request's second claim goes before all others, since they may be waiting for it to end.
        for claim in sorted(
            self._waiting, key=lambda c: c.reservation.request is not self._growing
        ):
            if self._try_grant(claim):
                self._waiting.serve(claim)
                claim.wake()
            elif not self._awaits_turn(claim) and not self._stuck_on(claim):
                return

    def _awaits_turn(self, claim: _Claim) -> bool:
        request = claim.reservation.request
        return request.claims_again and self._growing not in (None, request)

    def _try_grant(self, claim: _Claim) -> bool:
        reservation, pools = claim.reservation, self._pools
        if self._awaits_turn(claim) or any(n > pools[m].room for m, n in claim.totals.items()):
            return False
        if self._on_host(claim.totals) > self._headroom():
            return False
        if self.limit and reservation.claims_again:
            self._growing = reservation.request
        self._grant(reservation, claim.needs)
        for memory in claim.totals:
            pools[memory].trim(min(pools[memory].room, self._headroom()))
        claim.granted = True
        return True

    def _grant(self, reservation: Reservation, needs: Sequence[BufferSpec]) -> None:
        pooled = []
        for need in needs:
            reservation.held[need.memory] += need.nbytes
            self._pools[need.memory].charge(need.nbytes)
            if need.is_pooled:
                pooled.append(need)
        for need in sorted(pooled, key=_BYTES, reverse=True) if pooled else ():
            self._draw_from_pool(reservation, need)

    def _draw_from_pool(self, reservation: Reservation, need: BufferSpec) -> None:
        pool = self._pools[need.memory]
        reservation.pooled.append(need)
        slack = math.inf
        if self.limit:  # where slack keeps others waiting, or counts against the next claim
            slack = 0 if reservation.request is self._growing else min(pool.room, need.nbytes)
        if buffer := pool.reuse(need.nbytes, slack):
            reservation.buffers[need.key] = buffer
            reservation.held[need.memory] += buffer.nbytes - need.nbytes
            pool.charge(buffer.nbytes - need.nbytes)

    def _stuck_on(self, claim: _Claim) -> Memory | None:
        """A device on which the claim would not fit even if all other requests ended."""
        for memory, nbytes in claim.totals.items():
            pool = self._pools[memory]
            if nbytes + claim.reservation.holding(memory) + pool.lasting > pool.limit:
                return memory
        return None

    def _check_progress(self, claim: _Claim, was_stuck: bool) -> bool:
        """Says whether the claim is stuck, and raises if it was at the last check too."""
        with self._locked():
            memory = None if claim.granted else self._stuck_on(claim)
        if memory and (was_stuck or not claim.reservation.is_patient):
            raise self._shortage(claim, memory, 0)
        return memory is not None

    def _shortage(self, claim: _Claim, memory: Memory, running: int) -> OutOfMemoryError:
        needed = claim.totals[memory] + claim.reservation.holding(memory)
        others = f", and running requests {running}" if running else ""
        return OutOfMemoryError(
            f"{memory.name}: {claim.reservation.subject} needs {needed} bytes, but memory_limit "
            f"is {self.limit}, of which weights and handles hold {self._pools[memory].lasting}"
            f"{others}. Release a handle, close a model, or raise the limit."
        )


def _totals(needs: Iterable[BufferSpec]) -> Counter[Memory]:
    totals: Counter[Memory] = Counter()
    for need in needs:
        totals[need.memory] += need.nbytes
    return totals


def _allocate_the_rest(reservation: Reservation, needs: Sequence[BufferSpec]) -> None:
    for need in needs:
        if not need.exists and need.key not in reservation.buffers:
            reservation.buffers[need.key] = need.memory.allocate(need.nbytes)


def _in_event_loop() -> bool:
    with suppress(sniffio.AsyncLibraryNotFoundError):
        return bool(sniffio.current_async_library())
    return False
