"""What is decided once for a model: its steps, their programs, and what may share memory."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from flowengine.devices.device import Device, DiscreteDevice, Program
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.types import TensorType
from flowengine.schedulers.arena import Arena, Slot, Use
from flowengine.schedulers.placement import Placement
from flowengine.schedulers.stages import Segment, Stage, Step, cut_into_stages, memory_of


class Schedule:
    def __init__(
        self,
        graph: Graph,
        placements: Mapping[Workload, Placement],
        output_types: Mapping[str, TensorType],
    ) -> None:
        self.output_types = output_types  # as the model declares them: passes drop quantization
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.placements = placements
        self.stages = cut_into_stages(graph, placements)
        self.segments = [s for stage in self.stages for s in stage.steps if isinstance(s, Segment)]
        self.devices = list(dict.fromkeys(segment.device for segment in self.segments))

        self.programs: dict[Segment, Program] = {}
        for device in self.devices:
            segments = [segment for segment in self.segments if segment.device is device]
            programs = device.compile([segment.workloads for segment in segments])
            self.programs.update(zip(segments, programs, strict=True))

        # What the caller gives or keeps, or the host itself reads, has a host buffer of its own.
        self._keys = itertools.count()
        self.own_buffers: dict[Value, int] = {}
        deferred = [
            v for stage in self.stages for w in stage.deferred for v in w.inputs + w.outputs
        ]
        for value in (*self.inputs.values(), *self.outputs.values(), *deferred):
            if value.storage.data is None:
                self.own_buffers[value.storage] = next(self._keys)
        # For each stage: those of them that its steps write, and an arena for each device.
        self.results: dict[Stage, list[Value]] = {}
        self.arenas: dict[Stage, dict[Device, Arena]] = {}
        self._plan_memory()

    def _plan_memory(self) -> None:
        slots: dict[Stage, dict[Device, list[Slot]]] = {s: defaultdict(list) for s in self.stages}
        homes: dict[tuple[Value, DiscreteDevice | None], tuple[Stage, Slot]] = {}
        for stage in self.stages:
            self.results[stage] = []
            for number, step in enumerate(stage.steps):
                for value, device, position, writes in self._accesses(step):
                    key, use = (value, memory_of(device)), Use(number, position)
                    if key in homes:
                        home, slot = homes[key]
                        slot.uses.append(use if home is stage else Use(len(home.steps), 0))
                    elif not writes:
                        continue
                    elif device is None or (key[1] is None and value in self.own_buffers):
                        self.own_buffers.setdefault(value, next(self._keys))
                        self.results[stage].append(value)
                    else:
                        homes[key] = stage, Slot(value, [use])
                        slots[stage][device].append(homes[key][1])
        for stage in self.stages:
            ancestors = _ancestors(stage)
            self.arenas[stage] = {
                device: Arena(next(self._keys), members, ancestors)
                for device, members in slots[stage].items()
            }

    def _accesses(self, step: Step) -> Iterator[tuple[Value, Device | None, int, bool]]:
        """What the step touches: (tensor, on which device, when in the step, whether it writes)."""
        if isinstance(step, Segment):
            for position, workload in enumerate(step.workloads):
                if not workload.is_view:
                    for value in workload.inputs:
                        yield value.storage, step.device, position, False
                    for value in (*workload.outputs, *self.programs[step].scratch(workload)):
                        yield value, step.device, position, True
        elif step.kind == "copy":
            yield step.value, step.source, 0, False
            yield step.value, step.target, 0, True


def _ancestors(stage: Stage) -> list[int]:
    numbers = {step: number for number, step in enumerate(stage.steps)}
    masks: list[int] = []
    for step in stage.steps:
        mask = 0
        for earlier in map(numbers.__getitem__, step.after):
            mask |= masks[earlier] | 1 << earlier
        masks.append(mask)
    return masks
