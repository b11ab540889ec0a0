"""Gives each tensor of a model a slot in each memory that uses it, and notes all its uses."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flowengine.devices.device import Device, Program
from flowengine.devices.memory.buffers import Memory
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.inline import flattened
from flowengine.schedulers.planning.lifetimes import Slot, Use
from flowengine.schedulers.planning.stages import Segment, Stage, Step, memory_of


@dataclass(frozen=True, eq=False)
class Port:
    """An input or output in one memory. It has a buffer to itself, which may be the caller's.

    An output that appends to an input has one port with it, whose value is the output.
    """

    key: int
    value: Value
    device: Device  # the first to use it there
    input_name: str | None
    output_names: tuple[str, ...]
    first_step: Step | None
    appended_output: str | None = None  # the one that begins with the input's bytes


class Access(NamedTuple):
    """One read or write of a tensor."""

    value: Value
    device: Device
    use: Use
    writer: Workload | None  # None for a read, for scratch, and for a copy


def accesses_in(segment: Segment, number: int, program: Program) -> Iterator[Access]:
    """In order. `number` is the segment's among the steps of its stage."""
    for position, outer in enumerate(segment.workloads):
        for inner, workload in enumerate(() if outer.is_view else flattened([outer])):
            use = Use(number, position, inner)
            for value in (*workload.inputs, *program.scratch(workload)):
                yield Access(value.storage, segment.device, use, None)
            for value in workload.outputs:
                yield Access(value, segment.device, use, workload)


class Slots:
    """The slots and ports of all a model's stages. A slot belongs to the first stage to use it."""

    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Stage],
        programs: Mapping[Segment, Program],
        host: Device,
        keys: Iterator[int],
    ) -> None:
        """`keys` supplies the keys of buffers."""
        self.of_stage: dict[Stage, dict[Device, list[Slot]]] = {stage: {} for stage in stages}
        self.ports: dict[Stage, list[Port]] = {stage: [] for stage in stages}
        self.ports_used: dict[Step, set[int]] = {s: set() for stage in stages for s in stage.steps}
        # The host gives each deferred node's result a buffer, as it computes it.
        self.decided = {v: next(keys) for s in stages for w in s.deferred for v in w.outputs}

        self._keys = keys
        self._inputs = {value: name for name, value in graph.inputs.items()}
        self._outputs: dict[Value, tuple[str, ...]] = defaultdict(tuple)
        for name, value in graph.outputs.items():
            self._outputs[value.storage] += (name,)
        self._appends = {graph.outputs[y]: (graph.inputs[x], y) for y, x in graph.appends.items()}
        self._homes: dict[tuple[Value, Memory | None], tuple[Stage, Slot]] = {}
        for stage in stages:
            for access in _accesses(stage, programs, host):
                self._note(stage, access)
        del self._keys, self._inputs, self._outputs, self._appends, self._homes

    def _note(self, stage: Stage, access: Access) -> None:
        value, device, use, writer = access
        memory = memory_of(device)
        if value.is_constant or (memory is None and value in self.decided):
            return
        step = stage.steps[use.step] if use.step < len(stage.steps) else None
        if (value, memory) in self._homes:
            home, slot = self._homes[value, memory]
            slot.uses.append(use if home is stage else Use(len(home.steps), 0))
            slot.rewritten = use if writer else slot.rewritten
        else:
            slot = Slot(value, [use], writer)
            if value in self._inputs or value in self._outputs:
                slot.port = self._add_port(stage, access, step)
            self._homes[value, memory] = stage, slot
            self.of_stage[stage].setdefault(device, []).append(slot)
        if step and slot.port is not None:
            self.ports_used[step].add(slot.port)

    def _add_port(self, stage: Stage, access: Access, step: Step | None) -> int:
        value, device, _, writer = access
        ports, outputs = self.ports[stage], self._outputs.get(value, ())
        if writer and value in self._appends:
            start, output = self._appends[value]
            for number, port in enumerate(ports):
                if port.value is start and memory_of(port.device) is memory_of(device):
                    names = port.input_name, outputs
                    ports[number] = Port(port.key, value, device, *names, step, output)
                    return port.key
        key = next(self._keys)
        ports.append(Port(key, value, device, self._inputs.get(value), outputs, step))
        return key


def _accesses(stage: Stage, programs: Mapping[Segment, Program], host: Device) -> Iterator[Access]:
    for number, step in enumerate(stage.steps):
        if isinstance(step, Segment):
            yield from accesses_in(step, number, programs[step])
        elif step.has_work:
            for device in (step.source, step.target):
                yield Access(step.value, device or host, Use(number, 0), None)
    for workload in stage.deferred:
        for value in workload.inputs:
            yield Access(value.storage, host, Use(len(stage.steps), 0), None)
