"""The trio executor: a task for each step, which waits for its predecessors, then for its device.

So independent branches, transfers and different requests all overlap. Whatever stops a request (a
failed step, a timeout, the engine closing, the caller's cancellation) stops new steps at once,
but the executor returns only when the devices have finished with the request's memory.
"""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import trio

from flowengine.devices.cancellation import Cancellation, Interrupted
from flowengine.devices.gate import threadsafe
from flowengine.schedulers.plan import Plan, Task
from flowengine.schedulers.request import Outputs, Request
from flowengine.schedulers.stages import Step

T = TypeVar("T")


async def run_concurrently(request: Request) -> Outputs:
    cancellation, remaining = request.cancellation, request.cancellation.remaining()
    with (
        trio.move_on_after(math.inf if remaining is None else remaining) as timeout,
        trio.CancelScope() as stop,
        cancellation.listening(threadsafe(stop.cancel)),
    ):
        async with request.admission.async_slot(request.rank):
            with request.memory():
                return await _run_stages(request)
    if timeout.cancelled_caught:
        raise cancellation.timeout_error()
    cancellation.check()
    raise AssertionError("the request stopped without a reason")


async def _run_stages(request: Request) -> Outputs:
    planner, cancellation = request.planner, request.cancellation
    await trio.lowlevel.checkpoint_if_cancelled()
    plan = planner.cached(request.sizes) or await _in_thread(
        partial(planner.plan, request.sizes), cancellation
    )
    while True:
        extra = request.provisions(plan)
        await request.budget.async_provide(request.account, extra.needs)
        await _run_together(request, [partial(_perform, request, task) for task in extra.arrivals])
        await _run_steps(request, plan)
        await _run_together(request, [partial(_perform, request, t) for t in extra.departures])
        if not plan.stage.deferred:
            return request.outputs(plan)
        plan = await _in_thread(partial(request.next_plan, plan), cancellation)


async def _run_steps(request: Request, plan: Plan) -> None:
    done = {step: trio.Event() for step in plan.tasks}

    async def run(step: Step) -> None:
        for earlier in step.after:
            await done[earlier].wait()
        if task := plan.tasks[step]:
            await _perform(request, task)
        done[step].set()

    await _run_together(request, [partial(run, step) for step in plan.tasks])


async def _perform(request: Request, task: Task) -> None:
    async with task.queue.async_slot(request.rank):
        await _in_thread(partial(request.perform, task), request.cancellation)


async def _run_together(request: Request, parts: Sequence[Callable[[], Awaitable[None]]]) -> None:
    async def run(part: Callable[[], Awaitable[None]]) -> None:
        try:
            await part()
        except (Exception, Interrupted) as error:
            # The first failure becomes the reason for which the whole request stops.
            request.cancellation.cancel(partial(_itself, error))

    if parts:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for part in parts:
                    nursery.start_soon(run, part)
    request.cancellation.check()


def _itself(error: BaseException) -> BaseException:
    return error


@trio.lowlevel.enable_ki_protection
async def _in_thread(function: Callable[[], T], cancellation: Cancellation) -> T:
    """If the task is cancelled, tells the function to stop, and waits until it has."""
    finished, outcomes = trio.Event(), []
    notify = threadsafe(finished.set)

    def deliver(outcome: Any) -> None:
        outcomes.append(outcome)
        notify()

    await trio.lowlevel.checkpoint_if_cancelled()
    trio.lowlevel.start_thread_soon(function, deliver, "flowengine-queue")
    try:
        await finished.wait()
    except BaseException:
        cancellation.cancel()
        with trio.CancelScope(shield=True):
            await finished.wait()
        raise
    result: T = outcomes.pop().unwrap()
    return result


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
