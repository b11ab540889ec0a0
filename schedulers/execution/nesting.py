"""How a request knows that a stream's function, or a custom layer, has started it.

The callers are kept in a context variable. A thread that the user's code starts sees them only if
it is given a copy of the context.
"""

from contextvars import ContextVar
from dataclasses import dataclass

from flowengine.devices.memory.reservation import Reservation
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.schedulers.routing.engine_context import EngineContext


@dataclass(eq=False)
class Caller:
    """A stream or a request that is running the user's code. It stops what that code starts."""

    cancellation: Cancellation
    is_active: bool = True


@dataclass(eq=False, kw_only=True)
class CallingTask(Caller):
    """A request's task whose custom layer is running. Runs that it starts become a part of it."""

    engine: EngineContext
    reservation: Reservation
    queue: PrioritySemaphore
    context: JobContext  # with which it holds a slot of that queue


callers: ContextVar[tuple[Caller, ...]] = ContextVar("callers", default=())  # outermost first


def calling_task(engine: EngineContext) -> CallingTask | None:
    """The innermost task of this engine that is waiting for the code that asks."""
    for caller in reversed(callers.get()):
        if isinstance(caller, CallingTask) and caller.is_active and caller.engine is engine:
            return caller
    return None
