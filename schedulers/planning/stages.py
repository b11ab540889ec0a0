"""Cuts a placed graph into steps: segments, and the transfers between them.

A segment is a run of workloads on one device, submitted in one call. It ends where another device
needs one of its results, and where its next workload would have to wait for another device. So a
model on one device is one segment, and branches on different devices can overlap.
Under a timetable it also ends where an input or an output could be copied meanwhile. In a
pipeline it ends only with its stage, since there the overlap is between requests.

A stage is all the steps whose sizes become known at the same time. It ends with the deferred
workloads that decide the next stage's sizes. Most models have one stage.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from flowengine.devices.device import Device
from flowengine.devices.memory.buffers import Memory
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.schedulers.placement.candidates import Placement


@dataclass(eq=False)
class Segment:
    """A run of workloads on one device, and the steps that it waits for."""

    device: Device
    workloads: list[Workload] = field(default_factory=list)
    after: list[Step] = field(default_factory=list, repr=False)

    @property
    def has_work(self) -> bool:
        return not all(workload.is_view for workload in self.workloads)


@dataclass(eq=False)
class Transfer:
    """`source` or `target` is None for the host itself, where inputs and outputs are."""

    value: Value
    source: Device | None
    target: Device | None
    after: list[Step] = field(repr=False)
    at_boundary: bool  # whether it is needed depends on where the caller's tensor is

    @property
    def kind(self) -> Literal["import", "copy"]:
        return "import" if memory_of(self.source) is memory_of(self.target) else "copy"

    @property
    def reason(self) -> str:
        reasons = (end.memory.isolation for end in (self.source, self.target) if end)
        return next(filter(None, reasons), "both devices compute in host memory")

    @property
    def has_work(self) -> bool:
        return self.kind == "copy" and not self.at_boundary


Step: TypeAlias = Segment | Transfer


@dataclass(eq=False)
class Stage:
    """The steps whose sizes become known together, and the deferred workloads that end them."""

    workloads: list[Workload] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)  # each after those that it needs
    deferred: list[Workload] = field(default_factory=list)


def memory_of(device: Device | None) -> Memory | None:
    """The memory of a discrete device, or else None for host memory."""
    return device.memory if device and device.memory.isolation else None


def cut_into_stages(graph: Graph, placement: Placement) -> list[Stage]:
    numbers: dict[Workload, int] = {}
    placements = placement.choices
    stages: dict[int, Stage] = defaultdict(Stage, {0: Stage()})
    for workload in placement.order:
        earlier = graph.predecessors(workload)
        numbers[workload] = max((numbers[w] + (w not in placements) for w in earlier), default=0)
        stages[numbers[workload]].workloads.append(workload)
        if workload not in placements:  # even if nothing reads it, its result has to be returned
            stages.setdefault(numbers[workload] + 1, Stage())
    ordered = [stages[number] for number in range(len(stages))]
    cutter = _Cutter(placement, graph.outputs.values())
    for stage in ordered:
        cutter.cut(stage, graph.outputs.values() if stage is ordered[-1] else ())
    return ordered


class _Cutter:
    """Deals workloads into segments, in order, and adds the transfers that they need."""

    def __init__(self, placement: Placement, outputs: Iterable[Value]) -> None:
        self._devices = devices = {w: choice.device for w, choice in placement.choices.items()}
        self._is_timetabled, self._is_staged = placement.is_timetabled, placement.is_staged
        self._segments: dict[Workload | None, Segment] = {}
        self._transfers: dict[tuple[Value, Device | None], Transfer] = {}
        self._open: dict[Device, Segment] = {}
        self._steps: dict[Step, None] = {}  # of the current stage
        self._is_finishing = False  # all that is left to do is to fetch the outputs
        self._exported = {
            value.storage
            for workload, device in devices.items()
            for value in _reads(workload)
            if (producer := value.storage.producer) and devices.get(producer) is not device
        }
        if self._is_timetabled:
            self._exported |= {value.storage for value in outputs}

    def cut(self, stage: Stage, outputs: Iterable[Value]) -> None:
        self._open, self._steps = {}, {}
        for workload in stage.workloads:
            if workload in self._devices:
                self._assign(workload, self._devices[workload])
            else:
                stage.deferred.append(workload)
        for value in (v for workload in stage.deferred for v in workload.inputs):
            self._fetch(value.storage, None)
        self._is_finishing = not stage.deferred
        for value in outputs:
            self._fetch(value.storage, None)
        stage.steps = _in_order(self._steps)

    def _assign(self, workload: Workload, device: Device) -> None:
        needs = self._current(self._fetch(value.storage, device) for value in _reads(workload))
        segment = self._open.get(device)
        if workload.is_view:
            viewed = self._segments.get(workload.inputs[0].producer)
            if viewed in self._steps and viewed.device is device:
                segment = viewed
        if segment is None or any(self._would_delay(segment, step) for step in needs):
            segment = self._open[device] = Segment(device)
            if self._is_timetabled:
                own = (
                    s
                    for s in reversed(self._steps)
                    if isinstance(s, Segment) and s.device is device
                )
                segment.after += itertools.islice(own, 1)
            self._steps[segment] = None
        segment.workloads.append(workload)
        segment.after += [
            step for step in needs if step is not segment and step not in segment.after
        ]
        self._segments[workload] = segment
        if self._is_staged:
            self._open = self._open if workload.is_view else {device: segment}
        elif not self._exported.isdisjoint(workload.outputs):
            del self._open[device]

    def _would_delay(self, segment: Segment, step: Step) -> bool:
        is_new = isinstance(step, Transfer) and step not in segment.after
        return is_new and not self._is_staged and (bool(step.after) or self._is_timetabled)

    def _fetch(self, value: Value, target: Device | None) -> Step | None:
        """The step after which `target` can read the value. None means at once."""
        producer = self._segments.get(value.producer)
        source = producer.device if producer else None
        if value.is_constant or source is target:
            return producer
        if memory_of(source) and memory_of(target):
            return self._transfer((value, target), None, target, self._fetch(value, None))
        if memory_of(source):  # one download serves all the devices that use host memory
            return self._transfer((value, None), source, target, producer)
        if memory_of(target) or (source and target):
            return self._transfer((value, target), source, target, producer)
        return producer

    def _transfer(
        self,
        key: tuple[Value, Device | None],
        source: Device | None,
        target: Device | None,
        after: Step | None,
    ) -> Transfer:
        if key not in self._transfers:
            value, earlier = key[0], self._current([after])
            at_boundary = self._is_finishing or value.producer is None
            self._transfers[key] = Transfer(value, source, target, earlier, at_boundary)
            self._steps[self._transfers[key]] = None
        return self._transfers[key]

    def _current(self, steps: Iterable[Step | None]) -> list[Step]:
        """Those in the current stage. The earlier stages will have finished."""
        return [step for step in dict.fromkeys(steps) if step in self._steps]


def _reads(workload: Workload) -> tuple[Value, ...]:
    return () if workload.is_view else workload.inputs


def _in_order(steps: Collection[Step]) -> list[Step]:
    """A segment may have taken on a transfer that was made after it."""
    if len(steps) < 2:
        return list(steps)
    import networkx as nx

    numbers = {step: number for number, step in enumerate(steps)}
    dag: nx.DiGraph[Step] = nx.DiGraph()
    dag.add_nodes_from(numbers)
    dag.add_edges_from((earlier, step) for step in numbers for earlier in step.after)
    return list(
        nx.lexicographical_topological_sort(
            dag, lambda step: (bool(step.after) or isinstance(step, Segment), numbers[step])
        )
    )
