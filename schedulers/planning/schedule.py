"""A schedule: all that is decided once for one placement of a model, whatever its sizes.

That is its steps, their programs, the guards on its sizes, and where each tensor lives. Wherever a
size belongs it has a register of a size table. A plan is a stage of it with those filled in.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from flowengine.devices.device import Device
from flowengine.devices.memory.buffers import Memory
from flowengine.ops.graph import Value
from flowengine.ops.guard_table import GuardTable
from flowengine.ops.host import HostFunction
from flowengine.ops.inline import InlinedControl
from flowengine.ops.op import DeferredOp
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import names_in
from flowengine.schedulers.placement.candidates import Placement
from flowengine.schedulers.planning.arena import Arena
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.planning.slots import Slots
from flowengine.schedulers.planning.stages import Segment, Stage, Step, cut_into_stages, memory_of


class Schedule:
    """The model must have been compiled for each device that the placement gives a workload."""

    def __init__(self, compiled: CompiledModel, placement: Placement) -> None:
        graph, keys = compiled.graph, itertools.count()
        self.inputs, self.outputs, self.appends = graph.inputs, graph.outputs, graph.appends
        self.placement, self.host = placement, compiled.host
        self.host_constants = compiled.host_constants
        self.stages = cut_into_stages(graph, placement)
        self.segments = [s for stage in self.stages for s in stage.steps if isinstance(s, Segment)]
        self.devices = list(dict.fromkeys(segment.device for segment in self.segments))
        self.programs = {s: compiled.program(s.device, s.workloads) for s in self.segments}
        self.slots = Slots(graph, self.stages, self.programs, self.host, keys)
        self.result_keys = {name: next(keys) for name in self.outputs}  # for outputs' copies

        # A plan lists the tensors' locations in this order.
        placed: list[tuple[Value, Memory | None]] = [(value, None) for value in self.slots.decided]
        for by_device in self.slots.of_stage.values():
            placed += [(s.value, memory_of(d)) for d, slots in by_device.items() for s in slots]
        self.rows = {tensor: row for row, tensor in enumerate(placed)}
        self.tables = [StageTables(self, depth, keys) for depth in range(len(self.stages))]

    def device_of(self, value: Value) -> Device:
        producer, choices = value.storage.producer, self.placement.choices
        return choices[producer].device if producer and producer in choices else self.host


class StageTables:
    """One stage's guards, size expressions and arenas."""

    def __init__(self, schedule: Schedule, depth: int, keys: Iterator[int]) -> None:
        stage = schedule.stages[depth]
        self.guards = GuardTable(stage.workloads)
        self.sizes = sizes = SizeTable()
        ancestors = _ancestors(stage)
        self.is_chain = _is_chain(stage, ancestors)
        self.arenas = {
            device: Arena(next(keys), slots, ancestors, sizes, device.allows_aliases)
            for device, slots in schedule.slots.of_stage[stage].items()
        }
        self.ports = [
            (port, sizes.add(port.value.type.nbytes)) for port in schedule.slots.ports[stage]
        ]

        later = (w.op for each in schedule.stages[depth:] for w in each.deferred)
        unknown = {name for op in later if isinstance(op, DeferredOp) for name in op.defines}
        # The outputs whose shapes are known by this stage, by the registers of their extents.
        self.output_shapes: dict[tuple[int, ...], list[str]] = {}
        for name, value in schedule.outputs.items():
            if unknown.isdisjoint(names_in(value.dims)):
                self.output_shapes.setdefault(tuple(map(sizes.add, value.dims)), []).append(name)
        self.segments = {
            step: SegmentTables(schedule, step, sizes)
            for step in stage.steps
            if isinstance(step, Segment) and step.has_work
        }


class SegmentTables:
    """What a plan needs to make a task of one segment."""

    def __init__(self, schedule: Schedule, segment: Segment, sizes: SizeTable) -> None:
        first, last, memory = segment.workloads[0], segment.workloads[-1], memory_of(segment.device)
        self.name = first.name if first is last else f"{first.name} .. {last.name}"
        self.program = schedule.programs[segment]
        self.rows = np.array([schedule.rows[x, memory] for x in self.program.tensors], np.intp)

        computing = [workload for workload in segment.workloads if not workload.is_view]
        works = Counter(workload.work for workload in computing).items()
        terms = (sizes.apply("mul", sizes.add(work), sizes.add(count)) for work, count in works)
        self.work = sizes.fold("add", terms, 0)  # a register
        self.calls_python = any(isinstance(workload.op, HostFunction) for workload in computing)
        may_last = self.calls_python or any(
            isinstance(w.op, InlinedControl) and not w.op.is_bounded for w in computing
        )
        per_workload = segment.device.seconds_per_workload
        self.fixed_seconds = math.inf if may_last else per_workload * len(computing)


def _is_chain(stage: Stage, ancestors: Sequence[int]) -> bool:
    """Whether no two steps that have something to do could run at once."""
    working = [number for number, step in enumerate(stage.steps) if step.has_work]
    return all(ancestors[later] >> earlier & 1 for earlier, later in itertools.pairwise(working))


def _ancestors(stage: Stage) -> list[int]:
    """For each step, and for the stage's end, a bit mask of the steps that must precede it."""
    numbers: dict[Step, int] = {step: number for number, step in enumerate(stage.steps)}
    masks: list[int] = []
    for step in stage.steps:
        mask = 0
        for earlier in map(numbers.__getitem__, step.after):
            mask |= masks[earlier] | 1 << earlier
        masks.append(mask)
    return [*masks, (1 << len(masks)) - 1]
