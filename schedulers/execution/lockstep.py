"""Runs a task in a group of requests that share their passes over the weights.

`routing/groups.py` says who joins which group. A request that finds none leads a group of one, and
starts at once.
"""

import threading
from collections.abc import Callable

from flowengine.devices.device import LockstepJob
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.work_group import WorkGroup
from flowengine.schedulers.execution.effects import OnThread, Steps
from flowengine.schedulers.execution.request import GraphRun, Request
from flowengine.schedulers.execution.waits import blockers
from flowengine.schedulers.planning.task import Task
from flowengine.schedulers.routing.groups import Group, Groups, Member, Stretch


def wants_group(request: Request, task: Task) -> bool:
    """A trace of each workload needs each request to stop after every one, and so to run alone."""
    engine = request.engine
    if engine.tracer.per_workload:
        return False
    is_alone = len(engine.activity.members) == 1 and not task.queue.occupancy[0]
    return engine.groups.expect_company(is_alone)


def run_in_group(
    request: Request,
    run: GraphRun,
    task: Task,
    context: JobContext,
    enter_queue: Callable[[], Steps[None]],
    is_only_task: bool,
    is_in_event_loop: bool = False,
) -> Steps[None]:
    """If a leader stops early, its followers form a new group, and go on from where they were.

    A follower only waits, so one that is in an event loop stays there. A leader needs a thread.
    """
    job, engine = task.job, request.engine
    assert isinstance(job, LockstepJob)
    job.begin(run.reservation.buffers, context)
    workers = request.workers = request.workers or WorkGroup()

    def take_part(thread: int | None) -> Steps[bool]:
        """Says whether it found a place in a group."""
        member, followed = Member(job, context, workers, task.queue.is_crowded, thread), None
        request.memberships.append(member)
        try:
            if not (group := engine.groups.join(member)):
                return False
            if group.leader is member:
                yield from _lead(engine.groups, group, task, enter_queue)
            else:
                followed = context.clock(), group.leader.context
                if is_only_task:
                    _make_room(request, run)
                yield member.freed
                context.cancellation.check()
            return True
        finally:
            engine.groups.leave(member)
            request.memberships.remove(member)
            if engine.tracer.is_on or run.busy is not None:
                _record(request, run, task, member, followed)

    def on_own_thread() -> Steps[None]:
        while not job.is_over(context):
            yield from take_part(threading.get_ident())

    if is_in_event_loop:
        while not job.is_over(context):
            if not (yield from take_part(None)):
                yield OnThread(on_own_thread())
    else:
        yield from on_own_thread()
    job.conclude(context)


def _lead(
    groups: Groups, group: Group, task: Task, enter_queue: Callable[[], Steps[None]]
) -> Steps[None]:
    """If it is outranked, the whole group queues again."""
    job, context = group.leader.job, group.leader.context
    while not job.is_over(context):
        try:
            yield from enter_queue()
            _compute(groups, group)
            while not (job.is_over(context) or context.outranked[0]):
                _compute(groups, group)
        finally:
            task.queue.leave(context)


def _compute(groups: Groups, group: Group) -> None:
    job, context = group.leader.job, group.leader.context
    held, start = groups.hold(group), context.clock()
    try:
        job.lead([each.context for each in held], group.has_newcomer)
    finally:
        ranks = [each.context.rank for each in held]
        stretch = Stretch(start, context.clock(), ranks, context.most_holders)
        for each in held:
            each.stretches.append(stretch)
    groups.let_go(group, held)


def _make_room(request: Request, run: GraphRun) -> None:
    """Under the default limits a group counts as one request, so a follower lets another in.

    A whole group has about the work, and so the memory, of one request of middling size. That says
    nothing of a request with more to compute afterwards, which therefore keeps its place.
    """
    if run.is_body or run.reservation.claims_again:
        return
    if request.engine.counts_groups_as_one:
        request.engine.admission.leave(request.context)
    if request.on_following:
        request.on_following()


def _record(
    request: Request,
    run: GraphRun,
    task: Task,
    member: Member,
    followed: tuple[float, JobContext] | None,
) -> None:
    """`followed` says since when it was a follower, and of which leader."""
    tracer, stretches = run.router.engine.tracer, member.stretches.copy()
    if run.busy is not None:
        seconds = sum((s.end - s.start) / s.most_holders / len(s.ranks) for s in stretches)
        run.busy[task.device] = run.busy.get(task.device, 0) + seconds
    if not (tracer.is_on and stretches):
        return
    place, whole = (task.device.name, task.queue.name), run.owner(request)
    owner = run.owners.get(task) or whole
    if followed and followed[0] < stretches[0].start:
        since, leader = followed
        behind = whole._replace(
            blocked_by=blockers(request, leader.blocked_by or [leader.rank.number])
        )
        waited = Timing(None, since, stretches[0].start)
        tracer.record(task.name, "wait", *place, behind, since, [waited])
    for start, end, ranks, _ in stretches:
        others = sorted(rank.number for rank in ranks if rank.number != owner.request)
        together = owner._replace(company=tuple(others))
        tracer.record(task.name, task.kind, *place, together, start, [Timing(None, start, end)])
