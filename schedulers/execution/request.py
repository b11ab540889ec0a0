"""One run of a model: its buffers, and the parts of running it that both executors share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowengine.devices.device import Device
from flowengine.devices.memory.budget import BufferSpec, Reservation
from flowengine.devices.memory.buffers import Buffer, Data
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext, Rank
from flowengine.ops.control import ControlOp, Run, Runs
from flowengine.ops.graph import Workload
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Size, Sizes
from flowengine.ops.types import Array
from flowengine.schedulers.execution.port_binding import PortBinding, StageResources
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.task import Task
from flowengine.schedulers.routing.route import Route
from flowengine.schedulers.routing.router import Booking, Router
from flowengine.schedulers.tracing.trace import Owner


class Output(NamedTuple):
    data: Data
    device: Device
    lease: Lease | None  # if it stays on the device


Outputs: TypeAlias = dict[str, Output]  # all but those that went into the caller's memory


@dataclass(eq=False)
class Request:
    number: int
    priority: float
    router: Router
    inputs: Mapping[str, Data]
    into: Mapping[str, Data]
    keep_on_device: bool
    sizes: Sizes
    cancellation: Cancellation
    outer: Request | None = None  # whose If or Loop this runs a body for
    uncounted: int = 0  # bytes of deferred nodes' results, which its next claim will include

    def __post_init__(self) -> None:
        compiled = self.router.compiled
        self.budget, self.tracer = compiled.budget, compiled.tracer
        # Among equal priorities the older request goes first, so started work drains.
        self.rank: Rank = -self.priority, self.number
        self.reservation = Reservation("the request", self.rank, compiled.weights)
        self.reservation.outer = self.outer.reservation if self.outer else None
        self._booking: Booking | None = None
        self._busy: dict[Device, float] = defaultdict(float)
        self._has_succeeded = False
        self._owners: dict[Task, Owner] = {}  # of the tasks that were traced
        self._called = self.tracer.clock()

    def settle(self) -> None:
        """Gives back the route and the memory. No device may be using them any more."""
        self.budget.settle(self.reservation)
        self.router.settle(self, self._booking, self._busy if self._has_succeeded else {})

    def known_plan(self) -> StagePlan | None:
        """The first plan, if that takes no measuring, predicting or laying out."""
        return (
            self._route().planner.cached(self.sizes)
            if self.router.is_ready_for(self.sizes)
            else None
        )

    def first_plan(self) -> StagePlan:
        return self._route().planner.plan(self.sizes)

    def provide(self, plan: StagePlan) -> StageResources:
        """Blocks until the stage has its memory."""
        provisions, since = self._provisions(plan), self.tracer.clock()
        if self.budget.provide(self.reservation, provisions.needs, self.cancellation):
            self._note_wait("memory", "host", "memory", since)
        return provisions

    async def async_provide(self, plan: StagePlan) -> StageResources:
        provisions, since = self._provisions(plan), self.tracer.clock()
        if await self.budget.async_provide(self.reservation, provisions.needs, self.cancellation):
            self._note_wait("memory", "host", "memory", since)
        return provisions

    def context(self) -> JobContext:
        tracer = self.tracer
        return JobContext(self.rank, self.cancellation, tracer.clock, None, tracer.per_workload)

    def note_admission(self, context: JobContext) -> None:
        if context.has_waited:
            self._note_wait("admission", "host", "admission", self._called)

    def begin(self, task: Task, context: JobContext, since: float) -> float:
        """Comes before one turn of the task's job. `since` is when it asked for the slot."""
        if context.has_waited:
            self._note_wait(task.name, task.device.name, task.queue.name, since)
        context.timings = [] if self.tracer.is_on else None
        return context.clock()

    def end(self, task: Task, context: JobContext, start: float) -> None:
        """Comes after it, however it ended. `start` is what `begin` returned."""
        if task.kind == "compute":
            self._busy[task.device] += (context.clock() - start) / context.company
        if context.timings is not None:
            names = task.name, task.kind, task.device.name, task.queue.name
            self.tracer.record(
                *names, self._owners.get(task) or self._owner, start, context.timings
            )

    def perform(self, task: Task, context: JobContext, since: float) -> None:
        """One turn of a job that blocks. The caller holds the slot."""
        start = self.begin(task, context, since)
        try:
            task.job(self.reservation.buffers, context)
        finally:
            self.end(task, context, start)

    def deciding(self, plan: StagePlan) -> Generator[Request, Outputs, StagePlan]:
        """Runs a finished plan's deferred nodes, and returns the child plan that they decide.

        For each run of a body it yields a request, which the executor must run and answer.
        """
        sizes, buffers = dict(plan.sizes), self.reservation.buffers
        for workload in plan.stage.deferred:
            op = workload.op.bind(plan.sizes)
            assert isinstance(op, DeferredOp)
            inputs = [
                plan.host_view(value, buffers).astype(value.dtype, copy=False)
                for value in workload.inputs
            ]
            if isinstance(op, ControlOp):
                needed = {name: plan.sizes[name] for name in sorted(workload.op.size_names)}
                outputs = yield from self._running_bodies(workload, op.runs(inputs), needed)
            else:
                outputs = workload.evaluate(inputs, plan.sizes)
            with workload.blaming_inputs():
                sizes |= op.sizes_from(outputs)
            for value, array in zip(workload.outputs, outputs, strict=True):
                self.uncounted += array.nbytes
                buffers[plan.schedule.slots.decided[value]] = Buffer.of(
                    np.require(array, None, ["C", "A"])
                )
        return self._route().planner.plan(sizes, plan)

    def _running_bodies(
        self, workload: Workload, runs: Runs, outer_sizes: Sizes
    ) -> Generator[Request, Outputs, list[Array]]:
        answer: Any = None
        while True:
            self.cancellation.check()
            try:
                with workload.blaming_inputs():
                    run = runs.send(answer)
            except StopIteration as end:
                return list(end.value)
            outputs = yield self._for_body(run, outer_sizes)
            answer = [outputs[name].data for name in run.body.outputs]

    def _for_body(self, run: Run, outer_sizes: Sizes) -> Request:
        (body, arrays, kept), sizes = run, dict(outer_sizes)
        for value, array in zip(body.inputs.values(), arrays, strict=True):
            for dim, extent in zip(value.dims, array.shape, strict=True):
                if isinstance(dim, Size) and not dim.names <= sizes.keys():
                    sizes[str(dim)] = extent  # of a state whose shape changes from round to round
        inputs, router = dict(zip(body.inputs, arrays, strict=True)), self.router.bodies[body]
        return replace(
            self,
            router=router,
            inputs=inputs,
            into={},
            keep_on_device=False,
            sizes=sizes,
            outer=self,
            uncounted=self.uncounted + kept,
        )

    def outputs(self, plan: StagePlan) -> Outputs:
        """They share memory with nothing else: no input, no constant and no other output."""
        outputs = {}
        for name, (key, device) in self._boundary.results.items():
            buffer, lease = self.reservation.buffers[key], None
            if self.keep_on_device:
                self.budget.keep(self.reservation, device.memory, buffer.nbytes)
                lease = Lease(partial(self.budget.give_back, device.memory, buffer.nbytes))
            data = buffer.data(plan.output_shapes[name], plan.schedule.outputs[name].dtype)
            outputs[name] = Output(data, device, lease)
        self._has_succeeded = True
        return outputs

    def _note_wait(self, name: str, device: str, queue: str, since: float) -> None:
        self.tracer.record(name, "wait", device, queue, self._owner, since)

    def _provisions(self, plan: StagePlan) -> StageResources:
        if not plan.depth:
            self._boundary = PortBinding(plan.schedule, self.inputs, self.into, self.keep_on_device)
            self.reservation.claims_again = bool(plan.stage.deferred)
        provisions = self._boundary.provisions(plan)
        if self.uncounted:
            host, nbytes, self.uncounted = plan.schedule.host.memory, self.uncounted, 0
            provisions.needs.append(BufferSpec(-1, host, nbytes, is_pooled=False, exists=True))
        self.reservation.buffers.update(provisions.given)
        if self.tracer.is_on and not self.outer:
            self._number_tasks(provisions.prerequisites(plan))
        return provisions

    @property
    def _owner(self) -> Owner:
        return Owner(self.router.compiled.model, self.number, sizes=tuple(self.sizes.items()))

    def _number_tasks(self, prerequisites: Mapping[Task, Iterable[Task]]) -> None:
        """A stage's first tasks follow the last ones of the stage before."""
        followed = {number for owner in self._owners.values() for number in owner.after}
        last = tuple(number for number in range(len(self._owners)) if number not in followed)
        numbers = {task: number for number, task in enumerate(prerequisites, len(self._owners))}
        for task, earlier in prerequisites.items():
            after = tuple(numbers[each] for each in earlier) or last
            self._owners[task] = self._owner._replace(task=numbers[task], after=after)

    def _route(self) -> Route:
        """A request keeps the route that it starts on."""
        if self._booking is None:
            self.router.placer.start(
                self.sizes, self.rank, self.cancellation, self.reservation.outer
            )
            data = [*self.inputs.values(), *self.into.values()]
            self._booking = self.router.choose(self.sizes, self, self.priority, data)
        return self._booking.route
