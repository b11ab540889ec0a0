"""Connects a request's arrays and handles to a plan's ports.

The caller's memory is used as it is wherever the devices can. Other inputs are copied in for
their stage, and other outputs are copied out in the last one.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter

import numpy as np

from flowengine.devices.device import Device
from flowengine.devices.errors import HandleError
from flowengine.devices.memory.buffers import (
    Buffer,
    Buffers,
    Data,
    DeviceArray,
    Memory,
    layout_problem,
)
from flowengine.devices.memory.copies import copy
from flowengine.devices.memory.pool import Lease
from flowengine.devices.memory.reservation import BufferSpec, Demand
from flowengine.devices.sync.job_context import JobContext
from flowengine.ops.sizes import evaluate
from flowengine.ops.types import DType, format_shape
from flowengine.schedulers.caching import remember
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.slots import Port
from flowengine.schedulers.planning.stages import Step, memory_of
from flowengine.schedulers.planning.task import HAND_OFF_SECONDS, Task, transfer_task

_CACHED_BINDINGS = 16  # for each plan
_LEAST_SPARE = 1 << 14  # bytes after a tensor that grows, so that it is seldom copied
_place_and_room = attrgetter("owner", "nbytes")


class CarriedTensors:
    """The buffers of a state, by input name, and a record of the next ones that a run has made.

    Each tensor lies at the start of its buffer. One that was appended to in place gets no new one.
    """

    __slots__ = (
        *("buffers", "by_output", "is_tight", "may_append"),
        *("new_buffers", "new_leases", "output_shapes"),
    )

    def __init__(
        self,
        buffers: Mapping[str, Buffer],
        by_output: Mapping[str, str],
        may_append: bool,
        is_tight: bool,
    ) -> None:
        """`by_output` names the input that each of the carried outputs feeds.

        If memory `is_tight`, a tensor that grows gets little room to spare.
        """
        self.is_tight = is_tight
        self.buffers, self.by_output, self.may_append = buffers, by_output, may_append
        self.new_buffers: dict[str, Buffer] = {}
        self.new_leases: dict[str, Lease] = {}
        self.output_shapes: Mapping[str, tuple[int, ...]] = {}

    @property
    def on_devices(self) -> dict[str, Data]:
        """The bytes that are not in host memory."""
        return {n: b.data((b.nbytes,), np.dtype("u1")) for n, b in self.buffers.items() if b.owner}

    def clear(self) -> None:
        self.buffers, self.new_buffers, self.new_leases = {}, {}, {}


class Tensors:
    """The caller's inputs, the memory that it gave for outputs, and its state if it has one."""

    __slots__ = ("binding_key", "carried", "inputs", "into", "keep_on_device")

    def __init__(
        self,
        inputs: Mapping[str, Data],
        into: Mapping[str, Data],
        keep_on_device: bool,
        carried: CarriedTensors | None = None,
    ) -> None:
        self.inputs, self.into, self.keep_on_device = inputs, into, keep_on_device
        self.carried = carried
        # All about them that a binding depends on, apart from what the plan already says.
        key: list[Hashable] = [keep_on_device]
        for data in inputs.values():
            key.append(_where(data))
        if into:
            key += [(name, _where(data), data.shape) for name, data in into.items()]
        if carried:
            key += carried.may_append, *map(_place_and_room, carried.buffers.values())
        self.binding_key = tuple(key)

    def input(self, name: str, plan: StagePlan) -> Data:
        if name in self.inputs or not self.carried:
            return self.inputs[name]
        kind = plan.schedule.inputs[name].type
        return self.carried.buffers[name].data(kind.shape_at(plan.sizes), kind.dtype)


def _where(data: Data) -> Hashable:
    """Its device's own memory, or else what keeps kernels from using the array as it is."""
    return layout_problem(data) if isinstance(data, np.ndarray) else data.owner


@dataclass(frozen=True, slots=True)
class Result:
    """An output in a buffer that the request allocates, and the caller keeps."""

    name: str
    key: int
    device: Device
    shape: tuple[int, ...]
    dtype: DType


class StageTasks:
    """All that one stage does, in an order that can be followed, with what each task waits for."""

    def __init__(self, prerequisites: dict[Task, list[Task]], is_chain: bool) -> None:
        self.prerequisites, self.is_chain = prerequisites, is_chain
        self.is_short = sum(task.seconds for task in prerequisites) < HAND_OFF_SECONDS
        self._queues = {task.queue for task in prerequisites}

    @cached_property
    def followers(self) -> dict[Task, list[Task]]:
        """For each task, those that wait for it."""
        found: dict[Task, list[Task]] = {task: [] for task in self.prerequisites}
        for task, earlier in self.prerequisites.items():
            for each in earlier:
                found[each].append(task)
        return found

    def would_wait(self, context: JobContext) -> bool:
        """For longer than it takes to overtake."""
        for queue in self._queues:
            if queue.occupancy[0] >= queue.slots and not queue.is_overtaken_by(context):
                return True
        return False


class PortBinding:
    """Which of a plan's ports use the caller's memory, and which need buffers and copies.

    It holds none of the caller's tensors, so requests whose tensors lie alike share it.
    """

    @staticmethod
    def of(plan: StagePlan, tensors: Tensors, earlier: PortBinding | None) -> PortBinding:
        """`earlier` is the binding of the stage before."""
        binding: PortBinding | None = plan.bindings.get(tensors.binding_key)
        if binding is None:
            binding = PortBinding(plan, tensors, earlier)
            remember(plan.bindings, tensors.binding_key, binding, _CACHED_BINDINGS)
        return binding

    def __init__(self, plan: StagePlan, tensors: Tensors, earlier: PortBinding | None) -> None:
        _require_shapes(plan, tensors.into)
        self._schedule = schedule = plan.schedule
        self._keep_on_device, carried = tensors.keep_on_device, tensors.carried
        self._carried_outputs = carried.by_output if carried else {}
        self._ports: list[Port] = [
            *(earlier._ports if earlier else ()),
            *(p for p, _ in plan.ports),
        ]
        self._unplaced: set[str] = set(earlier._unplaced if earlier else schedule.outputs)
        self._result_buffers: dict[str, tuple[int, Device]] = dict(
            earlier._result_buffers if earlier else {}
        )
        self._needs = list(plan.arenas)
        self._shared_inputs: list[tuple[int, str]] = []  # each with its port's key
        self._shared_targets: list[tuple[int, str]] = []
        self._shared_carried: list[tuple[int, str]] = []
        self._copied_in: list[Port] = []
        for port, nbytes in plan.ports:
            if carried and port.input_name is not None and port.input_name in carried.buffers:
                self._carry_in(port.input_name, carried, port, nbytes)
            elif port.input_name is not None:
                self._bring_in(port.input_name, tensors.inputs[port.input_name], port)
            elif not any(self._place(n, tensors.into, port, nbytes) for n in port.output_names):
                self._needs.append(BufferSpec(port.key, port.device.memory, nbytes))

        outputs = {} if plan.stage.deferred else schedule.outputs
        self._copied_out = [name for name in outputs if name in self._unplaced]
        for name in self._copied_out:
            if name not in tensors.into:
                nbytes = evaluate(outputs[name].type.nbytes, plan.sizes)
                self._allocate(name, schedule.result_keys[name], nbytes)
        self.results: list[Result] = []
        # The keys of the state's new buffers, by input name, in groups that are freed together: the
        # next run replaces them all, apart from those that it appends to.
        self.next_values: dict[tuple[Memory, str | None], dict[str, int]] = {}
        for name in [name for name in outputs if name in self._result_buffers]:
            key, device = self._result_buffers[name]
            if name in self._carried_outputs:
                group = device.memory, schedule.appends.get(name)
                self.next_values.setdefault(group, {})[self._carried_outputs[name]] = key
            else:
                shape, dtype = plan.output_shapes[name], outputs[name].dtype
                self.results.append(Result(name, key, device, shape, dtype))
        self.demand = Demand(self._needs)
        has_copies = self._copied_in or self._copied_out
        self._tasks = None if has_copies else _stage_tasks(plan, {}, {})

    def share(self, tensors: Tensors, buffers: dict[int, Buffer]) -> None:
        """Adds the caller's memory to a request's buffers."""
        for key, name in self._shared_inputs:
            buffers[key] = Buffer.of(tensors.inputs[name])
        for key, name in self._shared_targets:
            buffers[key] = Buffer.of(tensors.into[name])
        if carried := tensors.carried:
            for key, name in self._shared_carried:
                buffers[key] = carried.buffers[name]

    def tasks(self, plan: StagePlan, tensors: Tensors) -> StageTasks:
        return self._tasks or _stage_tasks(
            plan,
            {port.key: _copy_in(port, plan, tensors) for port in self._copied_in},
            dict(self._copy_out(name, plan, tensors) for name in self._copied_out),
        )

    def _bring_in(self, name: str, source: Data, port: Port) -> None:
        if self._fits(source, port):
            self._shared_inputs.append((port.key, name))
        else:
            self._needs.append(BufferSpec(port.key, port.device.memory, source.nbytes))
            self._copied_in.append(port)

    def _carry_in(self, name: str, carried: CarriedTensors, port: Port, nbytes: int) -> None:
        """If the port is also the tensor's next value, that is appended in place or given room."""
        buffer = carried.buffers[name]
        fits = self._reaches(buffer.owner, port)
        if output := port.appended_output:
            self._unplaced.remove(output)
            if not (fits and carried.may_append and nbytes <= buffer.nbytes):
                spare = nbytes // 8 if carried.is_tight else max(nbytes // 2, _LEAST_SPARE)
                room = min(nbytes + spare, port.device.memory.largest)
                self._allocate(output, port.key, max(room, nbytes))
                return self._copied_in.append(port)
        if fits:
            self._shared_carried.append((port.key, name))
        else:
            self._needs.append(BufferSpec(port.key, port.device.memory, nbytes))
            self._copied_in.append(port)

    def _place(self, name: str, into: Mapping[str, Data], port: Port, nbytes: int) -> bool:
        """Makes the port's buffer the output itself, if it is in the right memory."""
        if name not in self._unplaced:
            return False
        if name in into:
            if into[name].nbytes != nbytes or not self._fits(into[name], port):
                return False
            self._shared_targets.append((port.key, name))
        elif memory_of(self._destination(name)) is memory_of(port.device):
            self._allocate(name, port.key, nbytes)
        else:
            return False
        self._unplaced.remove(name)
        return True

    def _allocate(self, name: str, key: int, nbytes: int) -> None:
        device = self._destination(name)
        self._needs.append(BufferSpec(key, device.memory, nbytes, is_pooled=False))
        self._result_buffers[name] = key, device

    def _copy_out(self, name: str, plan: StagePlan, tensors: Tensors) -> tuple[Task, Step | None]:
        """The task, and the step that it follows."""
        value, shape = self._schedule.outputs[name], plan.output_shapes[name]
        device, key = self._destination(name), self._schedule.result_keys[name]
        given, wanted = tensors.into.get(name), memory_of(device)
        if given is not None:
            wanted = given.owner if isinstance(given, DeviceArray) else None
        ports = [port for port in self._ports if name in port.output_names]
        nearest = min(ports, key=lambda port: memory_of(port.device) is not wanted, default=None)
        copier, source = (
            nearest.device if nearest else device,
            partial(_source, name, nearest, plan),
        )

        def job(buffers: Buffers) -> None:
            target = buffers[key].data(shape, value.dtype) if given is None else given
            copy(source(tensors, buffers), target, copier.memory)

        task = transfer_task(
            value.name, copier, False, evaluate(value.type.nbytes, plan.sizes), job
        )
        return task, nearest.first_step if nearest else None

    def _destination(self, name: str) -> Device:
        device = self._schedule.device_of(self._schedule.outputs[name])
        stays = self._keep_on_device or name in self._carried_outputs or not memory_of(device)
        return device if stays else self._schedule.host

    def _fits(self, data: Data, port: Port) -> bool:
        """Whether all who use the port can use the memory as it is."""
        if isinstance(data, DeviceArray):
            return self._reaches(data.owner, port)
        return self._reaches(None, port) and not layout_problem(data)

    def _reaches(self, owner: Memory | None, port: Port) -> bool:
        """`owner` is that of a buffer, or None for host memory."""
        if owner is None:
            return not memory_of(port.device)
        # A device that shares host memory can hold a driver's buffer too, which no other can read.
        is_alone = len(self._schedule.devices) == len(self._schedule.stages) == 1
        return owner is port.device.memory and (is_alone or bool(memory_of(port.device)))


def _require_shapes(plan: StagePlan, into: Mapping[str, Data]) -> None:
    for name, target in into.items():
        shape = plan.output_shapes.get(name, target.shape)
        if shape != target.shape:
            raise HandleError(
                f"into[{name!r}] must have shape {format_shape(shape)}, "
                f"got {format_shape(target.shape)}"
            )


def _copy_in(port: Port, plan: StagePlan, tensors: Tensors) -> Task:
    assert port.input_name is not None
    source = tensors.input(port.input_name, plan)

    def job(buffers: Buffers) -> None:
        copy(source, buffers[port.key].data(source.shape, port.value.dtype), port.device.memory)

    return transfer_task(port.value.name, port.device, True, source.nbytes, job)


def _source(
    name: str, port: Port | None, plan: StagePlan, tensors: Tensors, buffers: Buffers
) -> Data:
    """An output is an input, or has been computed into a port, or is known to the host."""
    value, shape = plan.schedule.outputs[name], plan.output_shapes[name]
    for input_name, each in plan.schedule.inputs.items():
        if each is value.storage:
            return tensors.input(input_name, plan).reshape(shape)
    return buffers[port.key].data(shape, value.dtype) if port else plan.host_view(value, buffers)


def _stage_tasks(
    plan: StagePlan, arrivals: Mapping[int, Task], departures: Mapping[Task, Step | None]
) -> StageTasks:
    """`arrivals` go by the key of the port that each fills. `departures` each follow a step."""
    found: dict[Task, list[Task]] = {}
    last: dict[Hashable, list[Task]] = {}
    for task in arrivals.values():  # inputs arrive in the order in which they are needed
        found[task], last[task.queue] = last.get(task.queue, []), [task]
    stands_for: dict[Step | None, list[Task]] = {}  # a step with no work passes its own on
    for step in plan.stage.steps:
        own = plan.tasks.get(step)
        ports = sorted(plan.schedule.slots.ports_used[step] & arrivals.keys())
        earlier = [each for before in step.after for each in stands_for[before]]
        earlier = list(dict.fromkeys([*earlier, *(arrivals[key] for key in ports)]))
        stands_for[step] = [own] if own else earlier
        if own:
            found[own] = earlier
    for task, after in departures.items():  # and those that would only queue do not take a thread
        found[task] = last.get((task.queue, after)) or stands_for.get(after, [])
        last[task.queue, after] = [task]
    return StageTasks(found, plan.is_chain)
