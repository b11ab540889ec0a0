"""The serial executor: cheap for a plan with no branches, and the trio executor's oracle."""

from collections.abc import Iterable
from functools import partial
from typing import cast

from flowengine.schedulers.execution.offload import in_thread
from flowengine.schedulers.execution.port_binding import StageResources
from flowengine.schedulers.execution.request import Outputs, Request
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.task import Task


def run_serially(request: Request, plan: StagePlan) -> Outputs:
    """Walks the plan on the calling thread, entering each device through its queue."""
    while True:
        perform(request, _in_order(plan, request.provide(plan)))
        if not plan.stage.deferred:
            return request.outputs(plan)
        plan = next_plan(request, plan)


async def await_serially(request: Request, plan: StagePlan) -> Outputs:
    """The same, with one hand-off for each stage.

    Only the tasks go to the thread. Python objects that two cores take turns with are slow.
    """
    while True:
        tasks = _in_order(plan, await request.async_provide(plan))
        await in_thread(partial(perform, request, tasks), request.cancellation)
        if not plan.stage.deferred:
            return request.outputs(plan)
        plan = await in_thread(partial(next_plan, request, plan), request.cancellation)


def next_plan(request: Request, plan: StagePlan) -> StagePlan:
    """Runs the stage's deferred nodes, and any bodies that they have, on the calling thread."""
    deciding, outputs = request.deciding(plan), cast(Outputs, None)
    while True:
        try:
            inner = deciding.send(outputs)
        except StopIteration as end:
            return cast(StagePlan, end.value)
        try:
            outputs = run_serially(inner, inner.first_plan())
        finally:
            inner.settle()


def perform(request: Request, tasks: Iterable[Task]) -> None:
    for task in tasks:
        context = request.context()
        while True:
            since = context.clock()
            try:
                task.queue.enter(context)
                request.perform(task, context, since)
            finally:
                task.queue.leave(context)
            if context.is_finished:
                break


def _in_order(plan: StagePlan, extra: StageResources) -> list[Task]:
    return [*extra.arrivals.values(), *filter(None, plan.tasks.values()), *extra.departures]
