"""Plans: one stage of a schedule, with numbers for its sizes. Executors see nothing else."""

from __future__ import annotations

import html
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from flowengine.devices.memory.budget import BufferSpec
from flowengine.devices.memory.buffers import Buffers, Location
from flowengine.devices.memory.spaces import Memory
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Sizes, evaluate, names_in
from flowengine.ops.types import Array
from flowengine.schedulers.inspection.describe import Description, as_dag
from flowengine.schedulers.inspection.dot import as_dot
from flowengine.schedulers.inspection.text import PlanText
from flowengine.schedulers.planning.schedule import Schedule
from flowengine.schedulers.planning.stages import Segment, Step, Transfer, memory_of
from flowengine.schedulers.planning.task import Task, transfer_task

if TYPE_CHECKING:
    import networkx as nx

_CACHED_PLANS = 256  # for each model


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
        self.arenas = [
            BufferSpec(arenas[device].key, device.memory, layout.nbytes)
            for device, layout in self.layouts.items()
            if layout.spans
        ]
        self.ports = [(p, evaluate(p.value.type.nbytes, sizes)) for p in schedule.ports[self.stage]]
        self.output_shapes = {  # those that are known by now
            name: value.type.shape_at(sizes)
            for name, value in schedule.outputs.items()
            if names_in(value.dims) <= sizes.keys()
        }

        self.locations: dict[Memory | None, dict[Value, Location]] = {
            memory: dict(parent.locations[memory]) if parent else {}
            for memory in (None, *map(memory_of, schedule.devices))
        }
        self.locations[None].update({v: Location(key) for v, key in schedule.decided.items()})
        for device, layout in self.layouts.items():
            self.locations[memory_of(device)].update(layout.locations)
        self.tasks = {step: self._task(step) for step in self.stage.steps}

    @property
    def dag(self) -> nx.DiGraph[Any]:
        """A read-only DAG of the model's segments, transfers and deferred nodes."""
        return as_dag(self.schedule)

    def to_dict(self) -> dict[str, Any]:
        """Where everything runs and why, what is transferred, and the memory. Ready for JSON."""
        return Description(self.schedule, self.stage, self.sizes, self.layouts).as_dict()

    def describe(self, *, full: bool = False) -> str:
        """A readable table. Unless it is `full`, long lists and names are cut short."""
        return "\n".join(PlanText(self.to_dict(), full).lines())

    def to_dot(self) -> str:
        """The workloads' DAG for Graphviz, coloured by device."""
        return as_dot(self.to_dict())

    def __str__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.describe())}</pre>"

    def host_view(self, value: Value, buffers: Buffers) -> Array:
        if value.storage in self.schedule.host_constants:
            buffer, offset = self.schedule.host_constants[value.storage]
        else:
            key, offset = self.locations[None][value.storage]
            buffer = buffers[key]
        return buffer.array(offset, value.type.shape_at(self.sizes), value.type.stored)

    def _task(self, step: Step) -> Task | None:
        if not step.has_work:
            return None
        return self._copy(step) if isinstance(step, Transfer) else self._compute(step)

    def _compute(self, segment: Segment) -> Task:
        device, first, last = segment.device, segment.workloads[0], segment.workloads[-1]
        job = self.schedule.programs[segment].bind(self.sizes, self.locations[memory_of(device)])
        name = first.name if first is last else f"{first.name} .. {last.name}"
        return Task(name, "compute", device, device.compute_queue, job)

    def _copy(self, transfer: Transfer) -> Task:
        is_upload, value = memory_of(transfer.target) is not None, transfer.value
        device = transfer.target if is_upload else transfer.source
        assert device is not None
        memory = device.memory
        key, offset = self.locations[memory][value]

        def copy(buffers: Buffers) -> None:
            array = self.host_view(value, buffers)
            if is_upload:
                memory.upload(array, buffers[key], offset)
            else:
                memory.download(buffers[key], offset, array)
            memory.count_copy(array.nbytes)

        nbytes = evaluate(value.type.nbytes, self.sizes)
        return transfer_task(value.name, device, is_upload, nbytes, copy)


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
