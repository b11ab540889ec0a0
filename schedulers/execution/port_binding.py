"""Connects one request's arrays and handles to the plan's ports.

The caller's memory is used as it is wherever the devices can. Other inputs are copied in for
their stage, and other outputs are copied out in the last one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from flowengine.devices.device import Device
from flowengine.devices.errors import HandleError
from flowengine.devices.memory.budget import BufferSpec
from flowengine.devices.memory.buffers import Buffer, Buffers, Data, DeviceArray, layout_problem
from flowengine.devices.memory.spaces import copy
from flowengine.ops.sizes import evaluate
from flowengine.ops.types import format_shape
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.schedule import Schedule
from flowengine.schedulers.planning.slots import Port
from flowengine.schedulers.planning.stages import Step, memory_of
from flowengine.schedulers.planning.task import Task, transfer_task


class Result(NamedTuple):
    """A buffer that the request allocates, and the caller keeps."""

    key: int
    device: Device


@dataclass
class StageResources:
    """What one stage takes, besides its steps."""

    given: dict[int, Buffer] = field(default_factory=dict)
    needs: list[BufferSpec] = field(default_factory=list)
    arrivals: dict[int, Task] = field(default_factory=dict)  # by the port that each fills
    departures: dict[Task, Step | None] = field(default_factory=dict)  # with what each follows

    def prerequisites(self, plan: StagePlan) -> dict[Task, list[Task]]:
        """All the stage's tasks in order, each with those that it waits for."""
        found: dict[Task, list[Task]] = {task: [] for task in self.arrivals.values()}
        stands_for: dict[Step | None, list[Task]] = {}  # a step with no work passes its own on
        for step in plan.stage.steps:
            task = plan.tasks.get(step)
            ports = sorted(plan.schedule.slots.ports_used[step] & self.arrivals.keys())
            earlier = [each for before in step.after for each in stands_for[before]]
            earlier = list(dict.fromkeys([*earlier, *(self.arrivals[key] for key in ports)]))
            stands_for[step] = [task] if task else earlier
            if task:
                found[task] = earlier
        return found | {task: stands_for.get(step, []) for task, step in self.departures.items()}


class PortBinding:
    def __init__(
        self,
        schedule: Schedule,
        inputs: Mapping[str, Data],
        into: Mapping[str, Data],
        keep_on_device: bool,
    ) -> None:
        self.results: dict[str, Result] = {}
        self._keep_on_device = keep_on_device
        self._schedule, self._inputs, self._into = schedule, inputs, into
        self._unplaced = dict.fromkeys(schedule.outputs)
        self._ports: list[Port] = []

    def provisions(self, plan: StagePlan) -> StageResources:
        for name, target in self._into.items():
            shape = plan.output_shapes.get(name, target.shape)
            if shape != target.shape:
                raise HandleError(
                    f"into[{name!r}] must have shape {format_shape(shape)}, "
                    f"got {format_shape(target.shape)}"
                )
        provisions = StageResources(needs=list(plan.arenas))
        for port, nbytes in plan.ports:
            self._ports.append(port)
            if port.input_name is not None:
                self._bring_in(self._inputs[port.input_name], port, provisions)
            elif not any(self._place(name, port, nbytes, provisions) for name in port.output_names):
                provisions.needs.append(BufferSpec(port.key, port.device.memory, nbytes))
        if not plan.stage.deferred:
            for name in self._unplaced:
                self._copy_out(name, plan, provisions)
        return provisions

    def _bring_in(self, source: Data, port: Port, provisions: StageResources) -> None:
        if self._fits(source, port):
            provisions.given[port.key] = Buffer.of(source)
            return
        memory, dtype = port.device.memory, port.value.dtype

        def job(buffers: Buffers) -> None:
            copy(source, buffers[port.key].data(source.shape, dtype), memory)

        provisions.needs.append(BufferSpec(port.key, memory, source.nbytes))
        task = transfer_task(port.value.name, port.device, True, source.nbytes, job)
        provisions.arrivals[port.key] = task

    def _place(self, name: str, port: Port, nbytes: int, provisions: StageResources) -> bool:
        """Makes the port's buffer the output itself, if it is in the right memory."""
        if name not in self._unplaced:
            return False
        if name in self._into:
            if self._into[name].nbytes != nbytes or not self._fits(self._into[name], port):
                return False
            provisions.given[port.key] = Buffer.of(self._into[name])
        else:
            device = self._destination(name)
            if memory_of(device) is not memory_of(port.device):
                return False
            provisions.needs.append(BufferSpec(port.key, device.memory, nbytes, is_pooled=False))
            self.results[name] = Result(port.key, device)
        del self._unplaced[name]
        return True

    def _copy_out(self, name: str, plan: StagePlan, provisions: StageResources) -> None:
        value, shape = self._schedule.outputs[name], plan.output_shapes[name]
        device, key = self._destination(name), self._schedule.result_keys[name]
        given, wanted = self._into.get(name), memory_of(device)
        nbytes = evaluate(value.type.nbytes, plan.sizes)
        if given is None:
            provisions.needs.append(BufferSpec(key, device.memory, nbytes, is_pooled=False))
            self.results[name] = Result(key, device)
        else:
            wanted = given.owner if isinstance(given, DeviceArray) else None
        ports = [port for port in self._ports if name in port.output_names]
        nearest = min(ports, key=lambda port: memory_of(port.device) is not wanted, default=None)
        copier = nearest.device if nearest else device

        def job(buffers: Buffers) -> None:
            target = buffers[key].data(shape, value.dtype) if given is None else given
            copy(self._output_data(name, nearest, plan, buffers), target, copier.memory)

        task = transfer_task(value.name, copier, False, nbytes, job)
        provisions.departures[task] = nearest.first_step if nearest else None

    def _output_data(self, name: str, port: Port | None, plan: StagePlan, buffers: Buffers) -> Data:
        """An output is an input, or has been computed into a port, or is known to the host."""
        value, shape = self._schedule.outputs[name], plan.output_shapes[name]
        for input_name, each in self._schedule.inputs.items():
            if each is value.storage:
                return self._inputs[input_name].reshape(shape)
        return (
            buffers[port.key].data(shape, value.dtype) if port else plan.host_view(value, buffers)
        )

    def _destination(self, name: str) -> Device:
        device = self._schedule.device_of(self._schedule.outputs[name])
        return device if self._keep_on_device or not memory_of(device) else self._schedule.host

    def _fits(self, data: Data, port: Port) -> bool:
        """Whether all who use the port can use the memory as it is."""
        if not isinstance(data, DeviceArray):
            return not memory_of(port.device) and not layout_problem(data)
        # A device that shares host memory can hold a driver's buffer too, which no other can read.
        is_alone = len(self._schedule.devices) == len(self._schedule.stages) == 1
        return data.owner is port.device.memory and (is_alone or bool(memory_of(port.device)))
