"""The trio executor: a task for each step, which waits for its predecessors, then for its device.

So independent branches and transfers overlap. Whatever stops a request (a failed step, a timeout,
the engine closing, the caller's cancellation) stops new steps at once, but the executor returns
only when the devices have finished with the request's memory.
"""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar, cast

import trio

from flowengine.devices.sync.cancellation import Interrupted
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.schedulers.execution.offload import in_thread
from flowengine.schedulers.execution.port_binding import StageResources
from flowengine.schedulers.execution.request import Outputs, Request
from flowengine.schedulers.execution.serial import next_plan
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.task import Task

T = TypeVar("T")


async def run_concurrently(request: Request, plan: StagePlan) -> Outputs:
    cancellation, remaining = request.cancellation, request.cancellation.remaining()
    token = trio.lowlevel.current_trio_token()

    def stop() -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(stopping.cancel)

    with (
        trio.move_on_after(math.inf if remaining is None else remaining) as timeout,
        trio.CancelScope() as stopping,
        cancellation.listening(stop),
    ):
        return await _run_stages(request, plan)
    if timeout.cancelled_caught:
        raise cancellation.timeout_error()
    cancellation.check()
    raise AssertionError("the request stopped without a reason")


async def _run_stages(request: Request, plan: StagePlan) -> Outputs:
    while True:
        await _run_stage(request, plan, await request.async_provide(plan))
        if not plan.stage.deferred:
            return request.outputs(plan)
        if request.router.has_simulation:
            plan = await _next_plan(request, plan)
        else:  # one hand-off serves all the rounds of a loop
            plan = await off_the_loop(request, partial(next_plan, request, plan))


async def _next_plan(request: Request, plan: StagePlan) -> StagePlan:
    deciding, outputs = request.deciding(plan), cast(Outputs, None)
    while True:
        try:
            inner = deciding.send(outputs)
        except StopIteration as end:
            return cast(StagePlan, end.value)
        try:
            outputs = await _run_stages(inner, await off_the_loop(inner, inner.first_plan))
        finally:
            inner.settle()


async def off_the_loop(request: Request, function: Callable[[], T]) -> T:
    """An engine of simulated devices starts no thread, so that a virtual clock can jump."""
    if request.router.is_threadless:
        return function()
    return await in_thread(function, request.cancellation)


async def _run_stage(request: Request, plan: StagePlan, extra: StageResources) -> None:
    prerequisites = extra.prerequisites(plan)
    done = {task: trio.Event() for task in prerequisites}
    last: dict[
        PrioritySemaphore, list[Task]
    ] = {}  # inputs arrive in the order in which they are needed
    for arrival in extra.arrivals.values():
        prerequisites[arrival], last[arrival.queue] = last.get(arrival.queue, []), [arrival]

    async def run(task: Task) -> None:
        for earlier in prerequisites[task]:
            await done[earlier].wait()
        try:
            await _perform(request, task)
            done[task].set()
        except (Exception, Interrupted) as error:
            # The first failure becomes the reason for which the whole request stops.
            request.cancellation.cancel(partial(_itself, error))

    with ungrouped():
        async with trio.open_nursery() as nursery:
            for task in prerequisites:
                nursery.start_soon(run, task)
    request.cancellation.check()


async def _perform(request: Request, task: Task) -> None:
    context = request.context()
    while True:
        since = context.clock()
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            await task.queue.async_enter(context)
            if task.is_simulated:
                await _simulate(request, task, context, since)
            else:
                await off_the_loop(request, partial(request.perform, task, context, since))
        finally:
            task.queue.leave(context)
        if context.is_finished:
            return


async def _simulate(request: Request, task: Task, context: JobContext, since: float) -> None:
    start = request.begin(task, context, since)
    try:
        await cast(Awaitable[None], task.job(request.reservation.buffers, context))
    finally:
        request.end(task, context, start)


def _itself(error: BaseException) -> BaseException:
    return error


@contextmanager
def ungrouped() -> Iterator[None]:
    """Lets a lone failure out of a nursery as itself."""
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) != 1:
            raise
        failure = group.exceptions[0]
    else:
        return
    raise failure
