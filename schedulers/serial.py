"""The serial executor: cheap for a plan with no branches, and the trio executor's oracle."""

from flowengine.schedulers.plan import Plan
from flowengine.schedulers.request import Outputs, Request
from flowengine.schedulers.task import Task


def run_serially(request: Request, plan: Plan) -> Outputs:
    """Walks the plan on the calling thread, entering each device through its queue."""
    while True:
        extra, since = request.provisions(plan), request.tracer.clock()
        if request.budget.provide(request.account, extra.needs, request.cancellation):
            request.note_wait("memory", "host", "memory", since)
        for task in (*extra.arrivals.values(), *plan.tasks.values(), *extra.departures):
            if task:
                perform(request, task)
        if not plan.stage.deferred:
            return request.outputs(plan)
        plan = request.next_plan(plan)


def perform(request: Request, task: Task) -> None:
    turn = request.turn()
    while True:
        since = turn.clock()
        with task.queue.slot(turn), request.performing(task, turn, since):
            task.job(request.account.buffers, turn)
        if turn.is_finished:
            return
