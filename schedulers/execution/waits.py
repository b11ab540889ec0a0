"""How a request waits for a slot or for memory, and what is noted about that wait."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.devices.sync.wait import Wait
from flowengine.schedulers.execution.effects import Steps
from flowengine.schedulers.execution.request import GraphRun, Request

Place: TypeAlias = tuple[str, str, str]  # the name, device and queue of the wait's span


def wait_for_slot(
    request: Request,
    run: GraphRun | None,
    queue: PrioritySemaphore,
    context: JobContext,
    first: Wait,
    place: Place | None = None,
) -> Steps[None]:
    """`first` is what `try_enter` has given. Without a place, the queue is one of the host's."""
    again, blocked_by = partial(queue.try_enter, context), partial(queue.blockers_of, context)
    place = place or (queue.name, "host", queue.name)
    return waiting(request, run, first, again, place, blocked_by)


def waiting(
    request: Request,
    run: GraphRun | None,
    first: Wait,
    again: Callable[[], Wait | None],
    place: Place,
    blocked_by: Callable[[], Iterable[int]],
) -> Steps[None]:
    """Waits until `again` gives no further wait. The time is a span, even if it is cancelled."""
    tracer, waiting_time = request.engine.tracer, request.waiting_time
    since = tracer.clock()
    if waiting_time:
        waiting_time.begin_wait()
    try:
        yield first
        while wait := again():
            yield wait
    finally:
        if waiting_time:
            waiting_time.end_wait()
        if tracer.is_on:
            (name, device, queue), owner = place, run.owner(request) if run else request.owner
            owner = owner._replace(blocked_by=blockers(request, blocked_by()))
            tracer.record(name, "wait", device, queue, owner, since)


def blockers(request: Request, numbers: Iterable[int]) -> tuple[int, ...]:
    """Each once, without the request itself and the engine's own work."""
    own = request.context.rank.number
    return tuple([number for number in dict.fromkeys(numbers) if number >= 0 and number != own])
