"""The serial executor: the cheap path for a blocking call, and the trio executor's oracle."""

from flowengine.schedulers.request import Outputs, Request


def run_serially(request: Request) -> Outputs:
    """Walks the plan on the calling thread, entering each device through its queue."""
    rank, cancellation = request.rank, request.cancellation
    with request.admission.slot(rank, cancellation), request.memory():
        plan = request.planner.plan(request.sizes)
        while True:
            extra = request.provisions(plan)
            request.budget.provide(request.account, extra.needs, cancellation)
            for task in filter(None, (*extra.arrivals, *plan.tasks.values(), *extra.departures)):
                with task.queue.slot(rank, cancellation):
                    request.perform(task)
            if not plan.stage.deferred:
                return request.outputs(plan)
            plan = request.next_plan(plan)
