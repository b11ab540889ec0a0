"""Runs one stage's tasks: each waits for a slot of its device's queue, and then does its job."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TypeVar

from flowengine.devices.errors import DeviceError
from flowengine.devices.sync.cancellation import Interrupted
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.wait import Wait
from flowengine.schedulers.execution import lockstep, nesting, rerouting
from flowengine.schedulers.execution.effects import Branch, OnThread, Parallel, Steps
from flowengine.schedulers.execution.port_binding import StageTasks
from flowengine.schedulers.execution.request import GraphRun, Request
from flowengine.schedulers.execution.waits import wait_for_slot
from flowengine.schedulers.planning.task import Task

T = TypeVar("T")


def run_stage(request: Request, run: GraphRun, stage: StageTasks) -> Steps[None]:
    """Runs the tasks here, on one thread, or side by side, whichever is worth its hand-offs."""
    if request.engine.tracer.is_on and not run.is_body:
        _number_tasks(request, run, stage)
    needs_one_thread = stage.is_chain and not request.engine.has_simulation
    if (needs_one_thread and not request.is_awaited) or (
        stage.is_short and not stage.would_wait(request.context)
    ):
        return in_order(request, run, stage.prerequisites, request.context)
    if needs_one_thread:
        first, *others = stage.prerequisites
        if first.may_join_group and not others and lockstep.wants_group(request, first):
            return _in_group(request, run, first, request.context, True, is_in_event_loop=True)
        return _on_thread(in_order(request, run, stage.prerequisites, request.context))
    if len(stage.prerequisites) == 1 and next(iter(stage.prerequisites)).is_simulated:
        return in_order(request, run, stage.prerequisites, request.context)
    return in_parallel(request, run, stage)


def in_order(
    request: Request, run: GraphRun, tasks: Collection[Task], context: JobContext
) -> Steps[None]:
    """Runs the tasks one after another. A job that is outranked stops early, and queues again."""
    tracer, buffers = request.engine.tracer, run.reservation.buffers
    suspects = request.engine.health.suspects
    for task in tasks:
        if task.may_join_group and lockstep.wants_group(request, task):
            is_only = context is request.context and sum(t.kind == "compute" for t in tasks) == 1
            yield from _in_group(request, run, task, context, is_only, is_in_event_loop=False)
            continue
        queue = request.slots[context] = task.queue
        context.state = None
        while True:
            try:
                if wait := queue.try_enter(context):
                    yield from _wait_in_queue(request, run, task, context, wait)
                if suspects and task.device in suspects:
                    rerouting.before_job(request, run, task.device)
                is_timed = tracer.is_on or run.busy is not None or request.waiting_time
                if is_timed or task.is_simulated or task.calls_python:
                    yield from _timed_job(request, run, task, context)
                else:
                    task.job(buffers, context)
            except DeviceError as error:
                rerouting.after_failure(request, run, [task.device], error, task.kind == "compute")
                raise
            finally:
                queue.leave(context)
            if context.is_finished:
                break
        del request.slots[context]


def _in_group(
    request: Request,
    run: GraphRun,
    task: Task,
    context: JobContext,
    is_only_task: bool,
    is_in_event_loop: bool,
) -> Steps[None]:
    request.slots[context] = task.queue
    enter = partial(_enter_queue, request, run, task, context)
    yield from lockstep.run_in_group(
        request, run, task, context, enter, is_only_task, is_in_event_loop
    )
    del request.slots[context]


def _enter_queue(request: Request, run: GraphRun, task: Task, context: JobContext) -> Steps[None]:
    if wait := task.queue.try_enter(context):
        yield from _wait_in_queue(request, run, task, context, wait)


def _wait_in_queue(
    request: Request, run: GraphRun, task: Task, context: JobContext, first: Wait
) -> Steps[None]:
    place = task.name, task.device.name, task.queue.name
    return wait_for_slot(request, run, task.queue, context, first, place)


def _on_thread(steps: Steps[None]) -> Steps[None]:
    yield OnThread(steps)


def in_parallel(request: Request, run: GraphRun, stage: StageTasks) -> Steps[None]:
    """Each task starts when the last of its prerequisites ends, so devices and copies overlap."""
    ended = {task: itertools.count(1) for task in stage.prerequisites}  # `next` is atomic
    first = (task for task, earlier in stage.prerequisites.items() if not earlier)
    yield Parallel([_branch(request, run, stage, ended, task) for task in first])


def _branch(
    request: Request,
    run: GraphRun,
    stage: StageTasks,
    ended: Mapping[Task, Iterator[int]],
    task: Task,
) -> Branch:
    """`ended` counts how many of each task's prerequisites have ended."""
    context = request.branch_context()
    steps = in_order(request, run, [task], context)
    yield from steps if task.is_simulated else _on_thread(steps)
    return [
        _branch(request, run, stage, ended, later)
        for later in stage.followers[task]
        if next(ended[later]) == len(stage.prerequisites[later])
    ]


def _timed_job(request: Request, run: GraphRun, task: Task, context: JobContext) -> Steps[None]:
    """Does the task's job, lets its simulated time pass, and notes how long it took."""
    tracer, buffers, cancellation = (
        request.engine.tracer,
        run.reservation.buffers,
        context.cancellation,
    )
    context.timings, context.per_workload = [] if tracer.is_on else None, tracer.per_workload
    call = partial(_as_caller, request, run, task, context) if task.calls_python else _directly
    start, delays = context.clock(), None
    if request.waiting_time:
        request.waiting_time.begin_job()
    try:
        delays = call(partial(task.job, buffers, context))
        while delays and (delay := call(partial(next, delays, None))):
            while wait := task.queue.try_enter(context):  # if it lent its slot to an inner run
                yield wait
            yield delay
            cancellation.check()
    finally:
        if delays:
            delays.close()
        if request.waiting_time:
            request.waiting_time.end_job(start, context.most_holders)
        if run.busy is not None and task.kind == "compute":
            seconds = (context.clock() - start) / context.most_holders
            run.busy[task.device] = run.busy.get(task.device, 0) + seconds
        if context.timings is not None:
            names = task.name, task.kind, task.device.name, task.queue.name
            tracer.record(
                *names, run.owners.get(task) or run.owner(request), start, context.timings
            )
        context.timings = None


def _directly(function: Callable[[], T]) -> T:
    return function()


def _as_caller(
    request: Request, run: GraphRun, task: Task, context: JobContext, function: Callable[[], T]
) -> T:
    """Calls code that may run a custom layer, which may itself run models."""
    caller = nesting.CallingTask(
        request.cancellation,
        engine=request.engine,
        reservation=run.reservation,
        queue=task.queue,
        context=context,
    )
    before, calling = nesting.callers.get(), request.engine.budget.calling
    token = calling.set(run.reservation)
    try:
        nesting.callers.set((*request.callers, caller))
        return function()
    except (Exception, Interrupted):
        request.cancellation.check()  # which is why an inner run stopped, if it is set
        raise
    finally:
        caller.is_active = False
        nesting.callers.set(before)
        calling.reset(token)


def _number_tasks(request: Request, run: GraphRun, stage: StageTasks) -> None:
    """For the trace's arrows. A stage's first tasks follow the last ones of the stage before."""
    owners, owner = dict(run.owners), run.owner(request)
    followed = {number for each in owners.values() for number in each.after}
    last = tuple(number for number in range(len(owners)) if number not in followed)
    numbers = {task: number for number, task in enumerate(stage.prerequisites, len(owners))}
    for task, earlier in stage.prerequisites.items():
        after = tuple(numbers[each] for each in earlier) or last
        owners[task] = owner._replace(task=numbers[task], after=after)
    run.owners = owners
