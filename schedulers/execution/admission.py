"""Where requests wait to be admitted, and are then given to an executor.

Until it is admitted a request holds no memory, no route, and in async code no thread.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import cast

import trio

from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.types import Array
from flowengine.schedulers.execution.bridge import Bridge
from flowengine.schedulers.execution.concurrent import off_the_loop, run_concurrently
from flowengine.schedulers.execution.offload import awaited
from flowengine.schedulers.execution.request import Outputs, Request
from flowengine.schedulers.execution.serial import await_serially, run_serially
from flowengine.schedulers.execution.shortcut import Shortcut

_SHORTCUTS = 64  # for each model


class Admission:
    def __init__(self, slots: int, reserve: int) -> None:
        self.semaphore = PrioritySemaphore("admission", slots, reserve)
        self.bridge = Bridge()

    def run(self, request: Request) -> Outputs:
        context = request.context()
        try:
            self.semaphore.enter(context)
            request.note_admission(context)
            plan = request.first_plan()
            if all(t.is_chain for t in plan.schedule.tables) and not request.router.has_simulation:
                return run_serially(request, plan)
            return self.bridge.run(request, plan)
        finally:
            request.settle()
            self.semaphore.leave(context)

    def remember(self, request: Request, layout: Hashable) -> None:
        """Leaves a shortcut for requests like this one, which has succeeded."""
        router = request.router
        if router.may_take_shortcuts and layout not in router.shortcuts:
            if len(router.shortcuts) >= _SHORTCUTS:
                router.shortcuts.clear()
            inputs = cast(Mapping[str, Array], request.inputs)
            router.shortcuts[layout] = Shortcut.through(
                request.first_plan(), inputs, self.semaphore, request.budget
            )

    async def run_async(self, request: Request) -> Outputs:
        context, is_trio = request.context(), trio.lowlevel.in_trio_task()
        if is_trio:
            await trio.lowlevel.checkpoint_if_cancelled()
        try:
            await self.semaphore.async_enter(context)
            request.note_admission(context)
            plan = request.known_plan() or await off_the_loop(request, request.first_plan)
            if all(t.is_chain for t in plan.schedule.tables) and not request.router.has_simulation:
                return await await_serially(request, plan)
            if is_trio:
                return await run_concurrently(request, plan)
            return await awaited(partial(self.bridge.submit, request, plan), request.cancellation)
        finally:
            request.settle()
            self.semaphore.leave(context)
