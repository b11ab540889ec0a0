"""What is decided once for a model: its steps, their programs, and where each tensor lives."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from flowengine.devices.device import Device
from flowengine.devices.memory.spaces import Memory
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.placement.candidates import Placement
from flowengine.schedulers.placement.timetable import CostTable
from flowengine.schedulers.planning.arena import Arena
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.planning.lifetimes import Slot, Use
from flowengine.schedulers.planning.stages import Segment, Stage, Step, cut_into_stages, memory_of


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output in one memory. It has a buffer to itself, which may be the caller's."""

    key: int
    value: Value
    device: Device  # the first to use it there
    input_name: str | None
    output_names: tuple[str, ...]
    first_step: Step | None


class Schedule:
    def __init__(
        self, compiled: CompiledModel, placement: Placement, table: Callable[[Sizes], CostTable]
    ) -> None:
        """The library must have compiled every workload on the device that it is placed on."""
        self.inputs, self.outputs = compiled.graph.inputs, compiled.graph.outputs
        self.placement, self.host = placement, compiled.host
        self.host_constants, self.weights = compiled.host_constants, compiled.weights
        self.model, self.table = compiled.model, table
        self.stages = cut_into_stages(compiled.graph, placement)
        self.segments = [s for stage in self.stages for s in stage.steps if isinstance(s, Segment)]
        self.devices = list(dict.fromkeys(segment.device for segment in self.segments))
        self.programs = {s: compiled.program(s.device, s.workloads) for s in self.segments}
        self.is_serial = all(map(_is_chain, self.stages))

        self._keys = itertools.count()
        # The host gives each deferred node's result a buffer, as it computes it.
        self.decided = {
            v: next(self._keys) for s in self.stages for w in s.deferred for v in w.outputs
        }
        self.ports: dict[Stage, list[Port]] = {stage: [] for stage in self.stages}
        self.ports_read: dict[Step, set[int]] = {s: set() for g in self.stages for s in g.steps}
        self.arenas: dict[Stage, dict[Device, Arena]] = {}
        self._plan_memory()
        self.result_keys = {name: next(self._keys) for name in self.outputs}  # for outputs' copies

    def device_of(self, value: Value) -> Device:
        producer, choices = value.storage.producer, self.placement.choices
        return choices[producer].device if producer and producer in choices else self.host

    def _plan_memory(self) -> None:
        inputs = {value: name for name, value in self.inputs.items()}
        outputs: dict[Value, tuple[str, ...]] = defaultdict(tuple)
        for name, value in self.outputs.items():
            outputs[value.storage] += (name,)

        slots: dict[Stage, dict[Device, list[Slot]]] = {s: defaultdict(list) for s in self.stages}
        homes: dict[tuple[Value, Memory | None], tuple[Stage, Slot]] = {}
        for stage in self.stages:
            for value, device, use, writer in self._accesses(stage):
                memory = memory_of(device)
                if value.is_constant or (memory is None and value in self.decided):
                    continue
                step = stage.steps[use.step] if use.step < len(stage.steps) else None
                if (value, memory) in homes:
                    home, slot = homes[value, memory]
                    slot.uses.append(use if home is stage else Use(len(home.steps), 0))
                else:
                    slot = Slot(value, [use], writer)
                    if value in inputs or value in outputs:
                        slot.port = next(self._keys)
                        names = inputs.get(value), outputs[value]
                        self.ports[stage].append(Port(slot.port, value, device, *names, step))
                    homes[value, memory] = stage, slot
                    slots[stage][device].append(slot)
                if step and slot.port is not None:
                    self.ports_read[step].add(slot.port)
        for stage in self.stages:
            ancestors = _ancestors(stage)
            self.arenas[stage] = {
                device: Arena(next(self._keys), members, ancestors)
                for device, members in slots[stage].items()
            }

    def _accesses(self, stage: Stage) -> Iterator[tuple[Value, Device, Use, Workload | None]]:
        """Each use of a tensor, in order: on which device, when, and the workload if it writes."""
        for number, step in enumerate(stage.steps):
            if isinstance(step, Segment):
                for position, workload in enumerate(step.workloads):
                    if not workload.is_view:
                        use = Use(number, position)
                        for value in (*workload.inputs, *self.programs[step].scratch(workload)):
                            yield value.storage, step.device, use, None
                        for value in workload.outputs:
                            yield value, step.device, use, workload
            elif step.has_work:
                for device in (step.source, step.target):
                    yield step.value, device or self.host, Use(number, 0), None
        for workload in stage.deferred:
            for value in workload.inputs:
                yield value.storage, self.host, Use(len(stage.steps), 0), None


def _is_chain(stage: Stage) -> bool:
    """Whether no two steps that have something to do could run at once."""
    ancestors = _ancestors(stage)
    working = [number for number, step in enumerate(stage.steps) if step.has_work]
    return all(ancestors[later] >> earlier & 1 for earlier, later in itertools.pairwise(working))


def _ancestors(stage: Stage) -> list[int]:
    numbers: dict[Step, int] = {step: number for number, step in enumerate(stage.steps)}
    masks: list[int] = []
    for step in stage.steps:
        mask = 0
        for earlier in map(numbers.__getitem__, step.after):
            mask |= masks[earlier] | 1 << earlier
        masks.append(mask)
    return [*masks, (1 << len(masks)) - 1]  # all of them precede what comes after the stage
