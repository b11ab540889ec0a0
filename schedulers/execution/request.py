"""One call of `run`, and the record of everything that it holds."""

import math
from collections.abc import Callable, Mapping, Sequence

from flowengine.devices.device import Device
from flowengine.devices.memory.pool import Lease
from flowengine.devices.memory.reservation import Reservation
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext, Rank
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.execution import nesting
from flowengine.schedulers.execution.items import current_item
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.planning.task import Task
from flowengine.schedulers.routing.engine_context import EngineContext
from flowengine.schedulers.routing.groups import Member, on_following
from flowengine.schedulers.routing.route import Route
from flowengine.schedulers.routing.router import Router
from flowengine.schedulers.tracing.records import RequestRecord
from flowengine.schedulers.tracing.trace import ModelLabel, Owner


class Request(Work):
    """Holds an admission slot, device slots, routes and memory. `release` gives all of them back.

    Each is noted here before it is taken, so it does not matter where the request's life stopped.
    """

    __slots__ = (
        "avoided",
        "callers",
        "context",
        "item",
        "label",
        "memberships",
        "on_following",
        "outer_reservation",
        "runs",
        "slots",
        "start",
        "tag",
        "waiting_time",
    )

    def __init__(
        self,
        engine: EngineContext,
        label: ModelLabel,
        priority: float,
        timeout: float | None,
        tag: str | None,
        leases: Sequence[Lease],
        require_open: Callable[[], object],
        earlier: "Request | None" = None,
    ) -> None:
        """`earlier` is the same call's last attempt, if it is starting again."""
        clock = engine.tracer.clock
        cancellation = Cancellation(timeout, clock)
        Work.__init__(self, engine, cancellation, leases, require_open)
        # Among equals the older request goes first, so started work drains.
        number = earlier.context.rank.number if earlier else next(engine.request_numbers)
        self.start: float | None = (
            earlier.start if earlier else clock() if engine.tracer.is_on else None
        )
        self.label, self.tag, self.waiting_time, deadline = label, tag, None, math.inf
        self.item = item = current_item()
        if item:
            item.add_request(number)
            self.tag = item.tag if tag is None else tag
            self.waiting_time, deadline = item.waiting_time, item.due
        self.context: JobContext = JobContext(
            Rank(-priority, deadline, number), cancellation, clock
        )
        if self.waiting_time:
            self.context.max_holders = self.waiting_time.max_holders
            self.context.gives_up = self.waiting_time.gives_up
        self.avoided: tuple[Route, ...] = earlier.avoided if earlier else ()  # they have failed it
        self.callers = nesting.callers.get()
        self.outer_reservation: Reservation | None = None  # if a custom layer started this request
        self.slots: dict[JobContext, PrioritySemaphore] = {}  # held, or waited for
        self.memberships: list[Member] = []  # of groups that run in lock-step
        self.on_following = on_following.get()
        self.runs: list[GraphRun] = []

    @property
    def priority(self) -> float:
        return -self.context.rank.urgency

    @property
    def owner(self) -> Owner:
        """What its spans are filed under."""
        return Owner(
            self.context.rank.number,
            self.label.number,
            model_name=self.label.name,
            tag=self.tag,
            priority=self.priority,
            item=self.item.number if self.item else None,
        )

    def branch_context(self) -> JobContext:
        """For a task that may run beside others of this request."""
        own = self.context
        return JobContext(
            own.rank,
            own.cancellation,
            own.clock,
            max_holders=own.max_holders,
            gives_up=own.gives_up,
        )

    def record(self, outcome: str) -> None:
        """Tells the open traces that it is "running", or how it ended, if one saw its call."""
        if self.start is not None:
            tracer, item = self.engine.tracer, self.item.number if self.item else None
            who = self.context.rank.number, *self.label, self.tag, self.priority, item
            tracer.record_request(RequestRecord(*who, self.start, tracer.clock(), outcome))

    def join_callers(self) -> None:
        """It stops when they do. Within a custom layer it takes that request's place."""
        for caller in self.callers:
            if caller.is_active:
                self.cancellation.follow(caller.cancellation)
        if task := nesting.calling_task(self.engine):
            self.outer_reservation = task.reservation
            own, outer = self.context.rank, task.context.rank
            self.context.rank = min(own, outer)._replace(number=own.number)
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
            caller.cancellation.listeners.discard(self.cancellation.stop_with_outer)
        Work.release(self)


class GraphRun:
    """A request's run of its model, or of one body of an If or a Loop: its route and its memory."""

    __slots__ = ("busy", "is_body", "owners", "reservation", "route", "router", "sizes")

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
        self.route: Route | None = None  # until it is chosen
        self.busy: dict[Device, float] | None = None  # seconds of computing, if the router asks
        self.owners: Mapping[Task, Owner] = {}  # of the tasks that were traced
        request.runs.append(self)

    def owner(self, request: Request) -> Owner:
        """What its spans are filed under."""
        return request.owner._replace(sizes=tuple(self.sizes.items()), is_body=self.is_body)

    def settle(self) -> None:
        """Gives back the route and the memory. No device may be using them any more."""
        engine = self.router.engine
        engine.budget.settle(self.reservation)
        if engine.backlog:
            engine.backlog.settle(self)
