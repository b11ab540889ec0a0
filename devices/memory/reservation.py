"""What a request asks of the memory budget, and the record of what it has been given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flowengine.devices.memory.buffers import Buffer, Memory
from flowengine.devices.sync.job_context import Rank
from flowengine.devices.sync.wait import Wait


@dataclass(frozen=True, slots=True)
class BufferSpec:
    """One buffer that is needed."""

    key: int
    memory: Memory
    nbytes: int
    is_pooled: bool = True  # or else the buffer may outlive the request
    exists: bool = False  # if so it is only counted, and gets no buffer


class Demand:
    """The buffers that are claimed together, with their sums. Requests share it."""

    def __init__(self, needs: Iterable[BufferSpec]) -> None:
        self.needs = list(needs)
        self.totals: dict[Memory, int] = {}
        for need in self.needs:
            self.totals[need.memory] = self.totals.get(need.memory, 0) + need.nbytes
        self.nbytes = sum(self.totals.values())
        self.bounded = [memory for memory in self.totals if memory.is_bounded]
        pooled = (need for need in self.needs if need.is_pooled)
        self.pooled = sorted(pooled, key=lambda need: need.nbytes, reverse=True)


class Reservation:
    """The memory that one run of a graph, or one allocation, holds."""

    __slots__ = (
        *("buffers", "claim", "claims_again", "held", "is_patient"),
        *("outer", "pooled", "rank", "subject", "weights"),
    )

    def __init__(
        self,
        subject: str,
        rank: Rank,
        weights: Mapping[Memory, int],
        outer: Reservation | None = None,
        is_patient: bool = True,
    ) -> None:
        self.subject, self.rank = subject, rank
        self.weights = weights  # the bytes that it cannot do without
        self.outer = outer  # of the run that waits for this one
        self.is_patient = is_patient  # or else it fails as soon as it is stuck
        self.claims_again = False
        self.claim: Claim | None = None  # the one that it is waiting for
        self.buffers: dict[int, Buffer] = {}
        self.held: dict[Memory, int] = {}
        self.pooled: list[BufferSpec] = []

    @property
    def outermost(self) -> Reservation:
        return self.outer.outermost if self.outer else self

    def holding(self, memory: Memory) -> int:
        """The bytes that will not come back while it waits."""
        return self.held.get(memory, 0) + (self.outer.holding(memory) if self.outer else 0)


@dataclass(eq=False)
class Claim:
    """A demand that may have to wait for room."""

    reservation: Reservation
    demand: Demand
    wait: Wait | None = None
    is_granted: bool = False
    was_stuck: bool = False
