"""What passes between a queue, the job that holds one of its slots, and the executor."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from flowengine.devices.sync.cancellation import Cancellation
from flowengine.ops.graph import Workload

Rank: TypeAlias = tuple[float, int]  # minus the priority, then the request's number: lowest first


class Timing(NamedTuple):
    workload: Workload | None  # None for all that was done in the turn
    start: float
    end: float


@dataclass(eq=False, slots=True)
class JobContext:
    """One job's hold on a queue. If outranked it makes some progress, stops, and queues again."""

    rank: Rank
    cancellation: Cancellation
    clock: Callable[[], float] = time.perf_counter
    timings: list[Timing] | None = None  # if wanted, a job adds what the device itself measured
    per_workload: bool = False  # whether it must add one for each workload

    # The queue sets these.
    outranked: ctypes.c_int64 = field(default_factory=ctypes.c_int64)
    has_waited: bool = False
    company: int = 1  # the most jobs that held slots at once, this one included

    # The job sets these.
    position: int = 0  # where its next turn starts
    is_finished: bool = True

    def stop_at(self, position: int, end: int) -> None:
        self.position, self.is_finished = position, position == end
