"""Something that an engine does for a caller, and the worker threads that help with it."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from flowengine.devices import host
from flowengine.devices.errors import ClosedError, engine_closed
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation, Interrupted
from flowengine.devices.sync.threads import start_thread_soon
from flowengine.devices.sync.wait import Wait
from flowengine.devices.sync.work_group import WorkGroup
from flowengine.schedulers.routing.engine_context import EngineContext

T = TypeVar("T")


class Work:
    """A request, a load or a preparation. It owns all that it holds, until `end`.

    Closing the engine cancels it, and waits for it.
    """

    __slots__ = ("_leases", "_require_open", "cancellation", "engine", "is_awaited", "workers")

    def __init__(
        self,
        engine: EngineContext,
        cancellation: Cancellation,
        leases: Sequence[Lease] = (),
        require_open: Callable[[], object] | None = None,
    ) -> None:
        """`leases` are on memory that it uses. `require_open` raises if that has gone already."""
        if host.process_id() != engine.process:
            raise ClosedError("an engine's threads do not survive fork: open one in this process")
        self.engine, self.cancellation = engine, cancellation
        self.workers: WorkGroup[object] | None = None  # until it needs one
        self.is_awaited = False  # or else its caller's own thread can compute
        self._leases, self._require_open = leases, require_open

    def begin(self) -> None:
        if not self.engine.activity.join(self.cancellation):
            raise engine_closed()
        for lease in self._leases:
            lease.hold(self)
        if self._require_open:
            self._require_open()

    def end(self) -> Wait | None:
        """Gives back everything, unless workers are running. Then wait, and call it again.

        The last of those workers gives everything back too, in case nobody calls again.
        """
        if workers := self.workers:
            workers.is_closed = True
            if workers.members:
                self.cancellation.cancel()
                workers.close(self.release)
                return workers.closed()
        self.release()
        return None

    def release(self) -> None:
        for lease in self._leases:
            lease.let_go(self)
        self.engine.activity.leave(self.cancellation)
        if self.cancellation.flag[0]:
            self.cancellation.forget_reason()


class Worker(Generic[T]):
    """Calls a function on a cached thread, unless the work has ended by then."""

    def __init__(self, work: Work, function: Callable[[], T]) -> None:
        self.done = Wait()
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        workers = work.workers = work.workers or WorkGroup()

        def run() -> None:
            # The thread itself joins, so that nobody waits for one that Ctrl-C kept from starting.
            try:
                try:
                    if not workers.join(self):
                        raise Interrupted
                    self._results.append(function())
                finally:
                    workers.leave(self)
            except BaseException as error:
                self._errors.append(error)

        start_thread_soon(run, "flowengine-worker", self.done.wake)

    def result(self) -> T:
        """What the function returned or raised. Ask once, after `done`."""
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()
