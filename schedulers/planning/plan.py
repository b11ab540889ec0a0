"""Plans: one stage of a schedule, with numbers for its sizes. A request runs one for each stage."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from flowengine.devices.device import Device, LockstepJob
from flowengine.devices.memory.buffers import Buffers, Locations, Memory
from flowengine.devices.memory.reservation import BufferSpec
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Sizes, evaluate
from flowengine.ops.types import Array
from flowengine.schedulers.caching import remember
from flowengine.schedulers.planning.arena import Layout
from flowengine.schedulers.planning.schedule import Schedule, StageTables
from flowengine.schedulers.planning.stages import Segment, Step, Transfer, memory_of
from flowengine.schedulers.planning.task import HAND_OFF_SECONDS, Task, transfer_task

# For each schedule. A plan takes about 300 bytes for each workload, so a large model keeps fewer.
_CACHED_PLANS, _FEWEST_PLANS, _CACHED_WORKLOADS = 256, 16, 20_000
_SIGNIFICANT_BITS = 3  # so a size is rounded up by less than a quarter
_LARGEST_ROUNDED_ARENA = 1 << 28  # beside the work that fills a larger one, a layout costs nothing


def rounded_up(sizes: Sizes) -> Sizes:
    """The largest sizes of the same bucket, which nearby sizes have in common."""
    return {
        name: size + -size % (1 << max(size.bit_length() - _SIGNIFICANT_BITS, 0))
        for name, size in sizes.items()
    }


class StagePlan:
    """What one stage does at given sizes. Requests share it, and never change it."""

    def __init__(
        self, schedule: Schedule, sizes: Sizes, parent: StagePlan | None, is_tight: bool
    ) -> None:
        """`parent` is the plan of the stage before. A tight plan's arenas have no room to spare."""
        self.schedule, self.sizes = schedule, sizes
        self.depth: int = parent.depth + 1 if parent else 0
        self.stage, tables = schedule.stages[self.depth], schedule.tables[self.depth]
        self.is_chain = tables.is_chain
        tables.guards.check(sizes)
        values = tables.sizes.evaluate(sizes)
        numbers: list[int] = values.tolist()

        roomier = None if is_tight else lambda: tables.sizes.evaluate(rounded_up(sizes))
        self.layouts = _layouts(tables, values, roomier)
        self.arenas = [
            BufferSpec(layout.arena.key, device.memory, layout.nbytes)
            for device, layout in self.layouts.items()
            if (layout.locations.buffers == layout.arena.key).any()
        ]
        self.ports = [(port, numbers[nbytes]) for port, nbytes in tables.ports]
        self.output_shapes: dict[str, tuple[int, ...]] = {}
        for dims, names in tables.output_shapes.items():
            self.output_shapes |= dict.fromkeys(names, tuple([numbers[dim] for dim in dims]))

        earlier = parent.locations if parent else Locations.apart(schedule.slots.decided.values())
        parts = earlier, *(layout.locations for layout in self.layouts.values())
        self.locations: Locations = Locations(*map(np.concatenate, zip(*parts, strict=True)))
        self.tasks: dict[Step, Task] = {
            step: self._copy(step) if isinstance(step, Transfer) else self._compute(step, numbers)
            for step in self.stage.steps
            if step.has_work
        }
        self.bindings: dict[Hashable, Any] = {}  # a cache of the ways that requests use its ports

    @cached_property
    def fits_allocations(self) -> bool:
        """Whether no buffer is beyond the largest allocation of a device that can reach it."""
        buffers = [(arena.memory, arena.nbytes) for arena in self.arenas]
        buffers += [(port.device.memory, nbytes) for port, nbytes in self.ports]
        return all(
            nbytes <= device.memory.largest
            for memory, nbytes in buffers
            for device in self.schedule.devices
            if memory_of(device) is (memory if memory.isolation else None)
        )

    def location(self, value: Value, memory: Memory | None) -> tuple[int, int]:
        """The key of the tensor's buffer, and its byte offset. None is host memory."""
        row = self.schedule.rows[value.storage, memory]
        return int(self.locations.buffers[row]), int(self.locations.offsets[row])

    def host_view(self, value: Value, buffers: Buffers) -> Array:
        if value.storage in self.schedule.host_constants:
            buffer, offset = self.schedule.host_constants[value.storage]
        else:
            key, offset = self.location(value, None)
            buffer = buffers[key]
        return buffer.array(offset, value.type.shape_at(self.sizes), value.type.stored)

    def _compute(self, segment: Segment, numbers: list[int]) -> Task:
        device, tables = segment.device, self.schedule.tables[self.depth].segments[segment]
        job = tables.program.bind(self.sizes, self.locations.select(tables.rows))
        seconds = tables.fixed_seconds + numbers[tables.work] * device.seconds_per_operation
        return Task(
            tables.name,
            "compute",
            device,
            device.compute_queue,
            job,
            seconds,
            device.is_simulated,
            tables.calls_python,
            may_join_group=isinstance(job, LockstepJob) and seconds >= HAND_OFF_SECONDS,
        )

    def _copy(self, transfer: Transfer) -> Task:
        is_upload, value = memory_of(transfer.target) is not None, transfer.value
        device = transfer.target if is_upload else transfer.source
        assert device is not None
        memory = device.memory
        key, offset = self.location(value, memory)

        def copy(buffers: Buffers) -> None:
            array = self.host_view(value, buffers)
            if is_upload:
                memory.upload(array, buffers[key], offset)
            else:
                memory.download(buffers[key], offset, array)
            memory.count_copy(array.nbytes)

        nbytes = evaluate(value.type.nbytes, self.sizes)
        return transfer_task(value.name, device, is_upload, nbytes, copy)


def _layouts(
    tables: StageTables, values: Array, roomier: Callable[[], Array] | None
) -> dict[Device, Layout]:
    layouts = {device: arena.lay_out(values, roomier) for device, arena in tables.arenas.items()}
    for device, each in layouts.items():
        if each.nbytes > min(_LARGEST_ROUNDED_ARENA, device.memory.largest):
            layouts[device] = each.arena.lay_out(values)
    return layouts


class Planner:
    """Makes a schedule's plans, and keeps them for the next request of the same sizes."""

    def __init__(self, schedule: Schedule, is_tight: bool) -> None:
        self.schedule, self._is_tight = schedule, is_tight
        self._plans: dict[Hashable, StagePlan] = {}
        fitting = _CACHED_WORKLOADS // max(len(schedule.placement.order), 1)
        self._most = min(max(fitting, _FEWEST_PLANS * len(schedule.stages)), _CACHED_PLANS)

    def plan(self, sizes: Sizes, parent: StagePlan | None = None) -> StagePlan:
        """The first stage's plan, or the one after `parent`. `sizes` are all known so far."""
        key = parent and parent.depth, *sizes.items()
        plan = self._plans.get(key)
        if plan is None:
            plan = StagePlan(self.schedule, sizes, parent, self._is_tight)
            remember(self._plans, key, plan, self._most)
        return plan

    def recent_plans(self) -> list[StagePlan]:
        return list(self._plans.copy().values())
