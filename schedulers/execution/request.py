"""One call of `run`, and the record of everything that it holds."""

from collections.abc import Callable, Mapping, Sequence

from flowengine.devices.device import Device
from flowengine.devices.memory.pool import Lease
from flowengine.devices.memory.reservation import Reservation
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.execution import nesting
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.planning.task import Task
from flowengine.schedulers.routing.engine_context import EngineContext
from flowengine.schedulers.routing.groups import Member, on_following
from flowengine.schedulers.routing.router import Router
from flowengine.schedulers.tracing.trace import Owner


class Request(Work):
    """Holds an admission slot, device slots, routes and memory. `release` gives all of them back.

    Each is noted here before it is taken, so it does not matter where the request's life stopped.
    """

    __slots__ = (
        "callers",
        "context",
        "memberships",
        "on_following",
        "outer_reservation",
        "runs",
        "slots",
    )

    def __init__(
        self,
        engine: EngineContext,
        priority: float,
        timeout: float | None,
        leases: Sequence[Lease],
        require_open: Callable[[], object],
    ) -> None:
        cancellation = Cancellation(timeout, engine.tracer.clock)
        Work.__init__(self, engine, cancellation, leases, require_open)
        # Among equal priorities the older request goes first, so started work drains.
        rank = -priority, next(engine.request_numbers)
        self.context = JobContext(rank, cancellation, engine.tracer.clock)
        self.callers = nesting.callers.get()
        self.outer_reservation: Reservation | None = None  # if a custom layer started this request
        self.slots: dict[JobContext, PrioritySemaphore] = {}  # held, or waited for
        self.memberships: list[Member] = []  # of groups that run in lock-step
        self.on_following = on_following.get()
        self.runs: list[GraphRun] = []

    @property
    def priority(self) -> float:
        return -self.context.rank[0]

    def join_callers(self) -> None:
        """It stops when they do. Within a custom layer it takes that request's place."""
        for caller in self.callers:
            if caller.is_active:
                self.cancellation.follow(caller.cancellation)
        if task := nesting.calling_task(self.engine):
            self.outer_reservation = task.reservation
            urgency, number = self.context.rank
            self.context.rank = min(urgency, task.context.rank[0]), number
            task.queue.leave(task.context)  # which this request may need

    def release(self) -> None:
        if self.memberships:
            for member in self.memberships.copy():
                self.engine.groups.leave(member)
        if self.slots:
            for context, queue in self.slots.copy().items():
                queue.leave(context)
        for run in self.runs[::-1]:
            run.settle()
        self.engine.admission.leave(self.context)
        for caller in self.callers:
            caller.cancellation.listeners.discard(self.cancellation.cancel)
        Work.release(self)


class GraphRun:
    """A request's run of its model, or of one body of an If or a Loop: its route and its memory."""

    __slots__ = ("busy", "is_body", "owners", "reservation", "router", "sizes")

    def __init__(
        self, request: Request, router: Router, sizes: Sizes, outer: "GraphRun | None" = None
    ) -> None:
        self.router, self.sizes, self.is_body = router, sizes, outer is not None
        self.reservation: Reservation = Reservation(
            "the request",
            request.context.rank,
            router.compiled.weights,
            outer.reservation if outer else request.outer_reservation,
        )
        self.busy: dict[Device, float] | None = None  # seconds of computing, if the router asks
        self.owners: Mapping[Task, Owner] = {}  # of the tasks that were traced
        request.runs.append(self)

    @property
    def owner(self) -> Owner:
        """What its spans are filed under."""
        number = self.reservation.rank[1]
        return Owner(self.router.compiled.model, number, sizes=tuple(self.sizes.items()))

    def settle(self) -> None:
        """Gives back the route and the memory. No device may be using them any more."""
        engine = self.router.engine
        engine.budget.settle(self.reservation)
        if engine.backlog:
            engine.backlog.settle(self)
