"""What passes between a queue, the job that holds one of its slots, and the request."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flowengine.devices.sync.cancellation import Cancellation, Flag, new_flag
from flowengine.ops.graph import Workload


class Rank(NamedTuple):
    """A request's place in every queue. The lowest goes first."""

    urgency: float  # minus the priority
    deadline: float = math.inf  # by the engine's clock
    number: int = -1  # the request's, or -1 for the engine's own work

    @property
    def level(self) -> tuple[float, bool]:
        """Within a priority, the requests that have no deadline are a level below the others."""
        return self.urgency, self.deadline == math.inf


class Timing(NamedTuple):
    """When a device began and ended some work, by the engine's clock."""

    workload: Workload | None  # None for all that was done while it held the slot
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

    times_bodies: bool = True  # or else an inlined If or Loop counts as one workload

    max_holders: float = math.inf  # of its priority, itself included, or it would miss its deadline
    # Asked when its turn comes. It says yes, and cancels the request, if that is too late.
    gives_up: Callable[[], bool] | None = None

    # The queue sets these.
    outranked: Flag = field(default_factory=new_flag)
    most_holders: int = 1  # the most jobs that held slots at once, this one included
    blocked_by: tuple[int, ...] = ()  # the requests that held slots while it last waited

    # The job sets these.
    state: Any = None  # what it needs to go on from where it stopped
    is_finished: bool = True
    on_outranked: Callable[[], object] | None = None  # wakes a job that sleeps instead of polling
