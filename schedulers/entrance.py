"""Where requests wait to be admitted, and are then given to an executor.

Until it is admitted a request holds no memory, no route, and in async code no thread.
"""

from functools import partial

import trio

from flowengine.devices.gate import Gate
from flowengine.schedulers.bridge import Bridge
from flowengine.schedulers.concurrent import off_the_loop, run_concurrently
from flowengine.schedulers.offload import awaited, in_thread
from flowengine.schedulers.request import Outputs, Request
from flowengine.schedulers.serial import run_serially


class Entrance:
    def __init__(self, slots: int, reserve: int) -> None:
        self.gate = Gate("admission", slots, reserve)
        self.bridge = Bridge()

    def run(self, request: Request) -> Outputs:
        turn = request.turn()
        since = turn.clock()
        with self.gate.slot(turn), request.resources():
            if turn.has_waited:
                request.note_wait("admission", "host", "admission", since)
            plan = request.first_plan()
            if plan.schedule.is_serial and not request.router.has_simulation:
                return run_serially(request, plan)
            return self.bridge.run(request, plan)

    async def run_async(self, request: Request) -> Outputs:
        """A plan with no branches costs one hand-off, to a thread that walks all of it."""
        turn, is_trio = request.turn(), trio.lowlevel.in_trio_task()
        since = turn.clock()
        if is_trio:
            await trio.lowlevel.checkpoint_if_cancelled()
        async with self.gate.async_slot(turn):
            with request.resources():
                if turn.has_waited:
                    request.note_wait("admission", "host", "admission", since)
                plan = request.known_plan() or await off_the_loop(request, request.first_plan)
                if plan.schedule.is_serial and not request.router.has_simulation:
                    return await in_thread(
                        partial(run_serially, request, plan), request.cancellation
                    )
                if is_trio:
                    return await run_concurrently(request, plan)
                return await awaited(
                    partial(self.bridge.submit, request, plan), request.cancellation
                )
