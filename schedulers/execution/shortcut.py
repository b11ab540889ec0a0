"""The quickest way through the commonest plan: arrays in, one segment, and new arrays out.

What a request has worked out for arrays of some layout holds for all others like them. So those
skip the checks, the routing and the ports. They still pass both gates, and claim their memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from flowengine.devices.memory.budget import BufferSpec, MemoryBudget, Reservation
from flowengine.devices.memory.buffers import Buffer, layout_problem
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.types import Array
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.task import Task


def layout_of(inputs: Mapping[Any, Any]) -> Hashable | None:
    """All that a shortcut depends on. None unless they are plain arrays with aligned elements."""
    layout: list[Any] = []
    for name, x in inputs.items():
        if type(x) is not np.ndarray or not x.flags.aligned:
            return None
        layout += name, x.dtype, x.shape, x.strides
    return tuple(layout)


class Shortcut:
    def __init__(
        self, plan: StagePlan, task: Task, admission: PrioritySemaphore, budget: MemoryBudget
    ) -> None:
        self._task, self._admission, self._budget = task, admission, budget
        self._weights, self._needs = plan.schedule.weights, list(plan.arenas)
        self._inputs, keys = [], {}
        for port, nbytes in plan.ports:
            if port.input_name is not None:
                self._inputs.append((port.input_name, port.key))
            else:
                keys[port.output_names[0]] = port.key
                self._needs.append(
                    BufferSpec(port.key, port.device.memory, nbytes, is_pooled=False)
                )
        self._outputs = [
            (name, keys[name], plan.output_shapes[name], value.dtype)
            for name, value in plan.schedule.outputs.items()
        ]

    @staticmethod
    def through(
        plan: StagePlan,
        inputs: Mapping[str, Array],
        admission: PrioritySemaphore,
        budget: MemoryBudget,
    ) -> Shortcut | None:
        """None unless one task does it all, with nothing to copy before or after it."""
        tasks = list(filter(None, plan.tasks.values()))
        if plan.stage.deferred or len(tasks) != 1 or tasks[0].device.memory.isolation:
            return None
        own = [p for p, _ in plan.ports if p.input_name is None and len(p.output_names) == 1]
        if len(own) < len(plan.schedule.outputs) or any(map(layout_problem, inputs.values())):
            return None
        return Shortcut(plan, tasks[0], admission, budget)

    def run(self, inputs: Mapping[str, Array], context: JobContext) -> dict[str, Array]:
        reservation = Reservation("the request", context.rank, self._weights)
        queue, buffers = self._task.queue, reservation.buffers
        try:
            self._admission.enter(context)
            self._budget.provide(reservation, self._needs, context.cancellation)
            for name, key in self._inputs:
                buffers[key] = Buffer.of(inputs[name])
            while True:
                try:
                    queue.enter(context)
                    self._task.job(buffers, context)
                finally:
                    queue.leave(context)
                if context.is_finished:
                    break
            return {
                name: buffers[key].array(0, shape, dtype)
                for name, key, shape, dtype in self._outputs
            }
        finally:
            self._budget.settle(reservation)
            self._admission.leave(context)
