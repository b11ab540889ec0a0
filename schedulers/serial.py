"""The serial executor: the cheap path for a blocking call, and the trio executor's oracle."""

from flowengine.ops.types import Array
from flowengine.schedulers.request import Request


def run_serially(request: Request) -> dict[str, Array]:
    """Walks the plan on the calling thread, entering each device through its queue."""
    rank, cancellation = request.rank, request.cancellation
    with request.admission.slot(rank, cancellation), request.memory():
        plan = request.planner.plan(request.sizes)
        while True:
            request.provide_for(plan)
            for task in filter(None, plan.tasks.values()):
                with task.queue.slot(rank, cancellation):
                    request.perform(task)
            if not plan.stage.deferred:
                return request.outputs(plan)
            plan = request.next_plan(plan)
