"""One run of a model: its buffers, and the parts of running it that both executors share."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device
from flowengine.devices.gate import Gate, Rank
from flowengine.devices.memory import Buffer, host_view
from flowengine.ops.graph import Value
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array
from flowengine.schedulers.plan import Plan, Planner, Task
from flowengine.schedulers.trace import Tracer


@dataclass(eq=False)
class Request:
    number: int
    priority: float
    planner: Planner
    inputs: Mapping[str, Array]
    sizes: Sizes
    cancellation: Cancellation
    admission: Gate
    tracer: Tracer
    _buffers: dict[int, Buffer] = field(default_factory=dict, init=False)
    _arenas: list[tuple[Device, Buffer]] = field(default_factory=list, init=False)

    @property
    def rank(self) -> Rank:
        """Among equal priorities the older request goes first, so started work drains."""
        return -self.priority, self.number

    @contextmanager
    def memory(self) -> Iterator[None]:
        """Holds the request's memory. No device may be using it when the block ends."""
        schedule = self.planner.schedule
        try:
            for name, array in self.inputs.items():
                self._buffers[schedule.own_buffers[schedule.inputs[name]]] = Buffer.of_array(array)
            yield
        finally:
            self._buffers.clear()
            while self._arenas:
                device, arena = self._arenas.pop()
                device.arenas.give_back(arena)

    def provide_for(self, plan: Plan) -> None:
        for key, nbytes in plan.results:
            self._buffers[key] = Buffer.on_host(nbytes)
        for key, device, nbytes in plan.arenas:
            self._buffers[key] = device.arenas.take(nbytes)
            self._arenas.append((device, self._buffers[key]))

    def perform(self, task: Task) -> None:
        """Blocks until the task is done. The caller holds a slot of the task's queue."""
        start = time.perf_counter()
        try:
            task.job(self._buffers, self.cancellation)
        finally:
            names = task.name, task.kind, task.device.name, task.queue.name
            self.tracer.record(*names, self.number, start)

    def next_plan(self, plan: Plan) -> Plan:
        """Runs a finished plan's deferred nodes, and gets the child plan that they decide."""
        sizes = dict(plan.sizes)
        for workload in plan.stage.deferred:
            assert isinstance(workload.op, DeferredOp)
            inputs = [self._view(plan, value) for value in workload.inputs]
            outputs = workload.evaluate(inputs, plan.sizes)
            sizes |= workload.op.sizes_from(outputs)
            for value, array in zip(workload.outputs, outputs, strict=True):
                self._buffers[plan.schedule.own_buffers[value]] = Buffer.of_array(array)
        return self.planner.plan(sizes, plan)

    def outputs(self, plan: Plan) -> dict[str, Array]:
        """Arrays that share memory with nothing else: no input, no constant and no other output."""
        outputs, taken = {}, set()
        for name, value in plan.schedule.outputs.items():
            array, storage = self._view(plan, value), value.storage
            outputs[name] = array.copy() if storage.producer is None or storage in taken else array
            taken.add(storage)
        return outputs

    def _view(self, plan: Plan, value: Value) -> Array:
        return host_view(value, plan.sizes, plan.locations[None], self._buffers)
