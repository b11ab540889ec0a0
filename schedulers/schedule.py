"""What is decided once for a model: its steps, their programs, and where each tensor lives."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from flowengine.devices.device import Device, Program
from flowengine.devices.memory import Memory
from flowengine.ops.graph import Graph, Value, Workload, constants_in
from flowengine.ops.types import TensorType
from flowengine.schedulers.arena import Arena
from flowengine.schedulers.lifetimes import Slot, Use
from flowengine.schedulers.placement import Placement
from flowengine.schedulers.stages import Segment, Stage, Step, cut_into_stages, memory_of
from flowengine.schedulers.weights import Weights


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output in one memory. It has a buffer to itself, which may be the caller's."""

    key: int
    value: Value
    device: Device  # the first to use it there
    input_name: str | None
    output_names: tuple[str, ...]


class Schedule:
    def __init__(
        self,
        graph: Graph,
        placements: Mapping[Workload, Placement],
        output_types: Mapping[str, TensorType],
        host: Device,
        weights: Weights,
    ) -> None:
        """Takes over the graph, whose constants lose their data once the devices have stored it.

        `host` provides the host memory that no computing device does.
        """
        self.output_types = output_types  # as the model declares them: passes drop quantization
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self.placements, self.host, self.weights = placements, host, weights
        self.stages = cut_into_stages(graph, placements)
        self.segments = [s for stage in self.stages for s in stage.steps if isinstance(s, Segment)]
        self.devices = list(dict.fromkeys(segment.device for segment in self.segments))

        self.programs: dict[Segment, Program] = {}
        for device in self.devices:
            segments = [segment for segment in self.segments if segment.device is device]
            store = partial(weights.store, device.memory)
            programs = device.compile([segment.workloads for segment in segments], store)
            self.programs.update(zip(segments, programs, strict=True))
        deciding = [v for stage in self.stages for w in stage.deferred for v in w.inputs]
        read_by_host = constants_in([*self.outputs.values(), *deciding])
        self.host_constants = weights.store(host.memory, read_by_host)

        self._keys = itertools.count()
        # The host gives each deferred node's result a buffer, as it computes it.
        self.decided = {
            v: next(self._keys) for s in self.stages for w in s.deferred for v in w.outputs
        }
        self.ports: dict[Stage, list[Port]] = {stage: [] for stage in self.stages}
        self.arenas: dict[Stage, dict[Device, Arena]] = {}
        self._plan_memory()
        self.result_keys = {name: next(self._keys) for name in self.outputs}  # for outputs' copies
        for value in [*read_by_host, *constants_in(v for w in graph.workloads for v in w.inputs)]:
            value.data = None

    def device_of(self, value: Value) -> Device:
        producer = value.storage.producer
        return (
            self.placements[producer].device
            if producer and producer in self.placements
            else self.host
        )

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
                if value.data is not None or (memory is None and value in self.decided):
                    continue
                if (value, memory) in homes:
                    home, slot = homes[value, memory]
                    slot.uses.append(use if home is stage else Use(len(home.steps), 0))
                    continue
                slot = Slot(value, [use], writer)
                if value in inputs or value in outputs:
                    slot.port = next(self._keys)
                    names = inputs.get(value), outputs[value]
                    self.ports[stage].append(Port(slot.port, value, device, *names))
                homes[value, memory] = stage, slot
                slots[stage][device].append(slot)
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
            elif step.is_planned_copy:
                for device in (step.source, step.target):
                    yield step.value, device or self.host, Use(number, 0), None
        for workload in stage.deferred:
            for value in workload.inputs:
                yield value.storage, self.host, Use(len(stage.steps), 0), None


def _ancestors(stage: Stage) -> list[int]:
    numbers: dict[Step, int] = {step: number for number, step in enumerate(stage.steps)}
    masks: list[int] = []
    for step in stage.steps:
        mask = 0
        for earlier in map(numbers.__getitem__, step.after):
            mask |= masks[earlier] | 1 << earlier
        masks.append(mask)
    return [*masks, (1 << len(masks)) - 1]  # all of them precede what comes after the stage
