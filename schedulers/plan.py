"""Plans: one stage of a schedule, with numbers for its sizes. Executors see nothing else."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import networkx as nx

from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device, DiscreteDevice, Job
from flowengine.devices.gate import Gate
from flowengine.devices.memory import Buffers, Location, host_view
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Sizes, evaluate
from flowengine.schedulers import describe
from flowengine.schedulers.schedule import Schedule
from flowengine.schedulers.stages import Segment, Step, Transfer, memory_of

_CACHED_PLANS = 256  # for each model


@dataclass(frozen=True)
class Task:
    """A step that has something to do, and the queue in which it waits for its turn."""

    name: str
    kind: Literal["compute", "transfer"]
    device: Device
    queue: Gate
    job: Job


class Plan:
    """What a model does for one set of input shapes. Requests share it, and never change it."""

    def __init__(self, schedule: Schedule, sizes: Sizes, parent: Plan | None = None) -> None:
        self.schedule = schedule
        self.sizes = sizes
        self.depth: int = parent.depth + 1 if parent else 0
        self.stage = schedule.stages[self.depth]
        for workload in self.stage.workloads:
            workload.check(sizes)

        arenas = schedule.arenas[self.stage]
        self.layouts = {device: arena.lay_out(sizes) for device, arena in arenas.items()}
        self.arenas = [(arenas[d].key, d, layout.nbytes) for d, layout in self.layouts.items()]
        self.results = [
            (schedule.own_buffers[value], evaluate(value.type.nbytes, sizes))
            for value in schedule.results[self.stage]
        ]

        self.locations: dict[DiscreteDevice | None, dict[Value, Location]] = {
            memory: dict(parent.locations[memory]) if parent else {}
            for memory in (None, *map(memory_of, schedule.devices))
        }
        self.locations[None].update({v: Location(key) for v, key in schedule.own_buffers.items()})
        for device, layout in self.layouts.items():
            for value, offset in layout.offsets.items():
                self.locations[memory_of(device)][value] = Location(arenas[device].key, offset)
        self.tasks = {step: self._task(step) for step in self.stage.steps}

    @property
    def dag(self) -> nx.DiGraph[Any]:
        """A read-only DAG of the model's segments, transfers and deferred nodes."""
        return describe.as_dag(self.schedule)

    def to_dict(self) -> dict[str, Any]:
        """Where everything runs and why, what is transferred, and the memory. Ready for JSON."""
        return describe.as_dict(self.schedule, self.sizes, self.layouts)

    def _task(self, step: Step) -> Task | None:
        if isinstance(step, Transfer):
            return self._copy(step) if step.kind == "copy" else None
        return None if all(workload.is_view for workload in step.workloads) else self._compute(step)

    def _compute(self, segment: Segment) -> Task:
        device, first, last = segment.device, segment.workloads[0], segment.workloads[-1]
        job = self.schedule.programs[segment].bind(self.sizes, self.locations[memory_of(device)])
        name = first.name if first is last else f"{first.name} .. {last.name}"
        return Task(name, "compute", device, device.compute_queue, job)

    def _copy(self, transfer: Transfer) -> Task:
        value, sizes, on_host = transfer.value, self.sizes, self.locations[None]
        device = memory_of(transfer.source) or memory_of(transfer.target)
        assert device is not None
        key, offset = self.locations[device][value]

        def upload(buffers: Buffers, cancellation: Cancellation) -> None:
            device.upload(host_view(value, sizes, on_host, buffers), buffers[key], offset)

        def download(buffers: Buffers, cancellation: Cancellation) -> None:
            device.download(buffers[key], offset, host_view(value, sizes, on_host, buffers))

        if device is transfer.target:
            return Task(value.name, "transfer", device, device.upload_queue, upload)
        return Task(value.name, "transfer", device, device.download_queue, download)


class Planner:
    """Makes a model's plans, and keeps the most recently used ones."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._lock = threading.Lock()

    def cached(self, sizes: Sizes, parent: Plan | None = None) -> Plan | None:
        key = _key(sizes, parent)
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
            return self._plans.get(key)

    def plan(self, sizes: Sizes, parent: Plan | None = None) -> Plan:
        """The first stage's plan, or the one after `parent`. `sizes` are all known so far."""
        plan = self.cached(sizes, parent)
        if plan is None:
            plan = Plan(self.schedule, sizes, parent)
            with self._lock:
                self._plans[_key(sizes, parent)] = plan
                if len(self._plans) > _CACHED_PLANS:
                    self._plans.popitem(last=False)
        return plan


def _key(sizes: Sizes, parent: Plan | None) -> Hashable:
    return parent and parent.depth, *sizes.items()
