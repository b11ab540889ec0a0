"""The parts of an engine that all its models and requests share."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from flowengine.devices import host
from flowengine.devices.cache import DiskCache
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.devices.sync.work_group import WorkGroup
from flowengine.schedulers.routing.backlog import Backlog
from flowengine.schedulers.routing.groups import Groups
from flowengine.schedulers.routing.health import Health
from flowengine.schedulers.tracing.trace import Tracer


@dataclass(frozen=True, eq=False, slots=True)
class EngineContext:
    """What an engine lends to each of its models."""

    admission: PrioritySemaphore  # its holders are the requests that may run
    budget: MemoryBudget
    health: Health
    tracer: Tracer
    backlog: Backlog | None  # an engine of one device has no use for it
    cache: DiskCache
    has_simulation: bool
    is_threadless: bool  # all its devices are simulated
    counts_groups_as_one: bool  # for admission
    groups: Groups = field(default_factory=Groups)
    # The cancellation of each thing that the engine is doing. Closing stops them, and waits.
    activity: WorkGroup[Cancellation] = field(default_factory=WorkGroup)
    request_numbers: Iterator[int] = field(default_factory=itertools.count)
    process: int = field(default_factory=host.process_id)
