"""One run of a model: its buffers, and the parts of running it that both executors share."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from flowengine.devices.budget import Account, Budget
from flowengine.devices.buffers import Buffer, Data
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device
from flowengine.devices.gate import Gate, Rank
from flowengine.devices.ledger import Lease
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.boundary import Boundary, Provisions
from flowengine.schedulers.plan import Plan, Planner, Task
from flowengine.schedulers.trace import Tracer


class Output(NamedTuple):
    data: Data
    device: Device
    lease: Lease | None  # if it stays on the device


Outputs: TypeAlias = dict[str, Output]  # all but those that went into the caller's memory


@dataclass(eq=False)
class Request:
    number: int
    priority: float
    planner: Planner
    boundary: Boundary
    sizes: Sizes
    cancellation: Cancellation
    admission: Gate
    budget: Budget
    tracer: Tracer

    def __post_init__(self) -> None:
        schedule = self.planner.schedule
        self.account = Account(
            "the request", self.rank, schedule.weights.nbytes, len(schedule.stages) > 1
        )

    @property
    def rank(self) -> Rank:
        """Among equal priorities the older request goes first, so started work drains."""
        return -self.priority, self.number

    @contextmanager
    def memory(self) -> Iterator[None]:
        """Holds the request's memory. No device may be using it when the block ends."""
        try:
            yield
        finally:
            self.budget.settle(self.account)

    def provisions(self, plan: Plan) -> Provisions:
        """The budget has yet to provide for their `needs`."""
        provisions = self.boundary.provisions(plan)
        self.account.buffers.update(provisions.given)
        return provisions

    def perform(self, task: Task) -> None:
        """Blocks until the task is done. The caller holds a slot of the task's queue."""
        start = time.perf_counter()
        try:
            task.job(self.account.buffers, self.cancellation)
        finally:
            names = task.name, task.kind, task.device, task.queue.name
            self.tracer.record(*names, self.number, start)

    def next_plan(self, plan: Plan) -> Plan:
        """Runs a finished plan's deferred nodes, and gets the child plan that they decide."""
        sizes, buffers = dict(plan.sizes), self.account.buffers
        for workload in plan.stage.deferred:
            assert isinstance(workload.op, DeferredOp)
            inputs = [plan.host_view(value, buffers) for value in workload.inputs]
            outputs = workload.evaluate(inputs, plan.sizes)
            sizes |= workload.op.sizes_from(outputs)
            for value, array in zip(workload.outputs, outputs, strict=True):
                buffers[plan.schedule.decided[value]] = Buffer.of(array)
        return self.planner.plan(sizes, plan)

    def outputs(self, plan: Plan) -> Outputs:
        """They share memory with nothing else: no input, no constant and no other output."""
        outputs = {}
        for name, (key, device) in self.boundary.results.items():
            buffer, lease = self.account.buffers[key], None
            if self.boundary.keep_on_device:
                self.budget.keep(self.account, device.memory, buffer.nbytes)
                lease = Lease(partial(self.budget.give_back, device.memory, buffer.nbytes))
            data = buffer.data(plan.output_shapes[name], plan.schedule.outputs[name].dtype)
            outputs[name] = Output(data, device, lease)
        return outputs
