"""What the blocking and async engines share: devices, admission, models, and closing."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from flowengine.devices import discovery, host
from flowengine.devices.background import giving_way
from flowengine.devices.cache_writer import EntryWriter
from flowengine.devices.device import Device
from flowengine.devices.errors import ClosedError, DeviceError, engine_closed
from flowengine.devices.host import return_free_memory
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation, Interrupted
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.devices.tensors.handle import Handles
from flowengine.inputs import as_count
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Graph
from flowengine.options import EngineOptions, LoadOptions, open_cache
from flowengine.schedulers.execution.items import ItemSource, current_item
from flowengine.schedulers.execution.nesting import calling_task
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.placement.candidates import Candidates
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.routing.backlog import Backlog
from flowengine.schedulers.routing.engine_context import EngineContext
from flowengine.schedulers.routing.groups import StreamWindow
from flowengine.schedulers.routing.health import Health
from flowengine.schedulers.routing.images import Image, RouterMaker
from flowengine.schedulers.routing.router import Router
from flowengine.schedulers.tracing.trace import MAX_SPANS, ModelLabel, Owner, Trace, Tracer

_NO_SPAN = nullcontext()
_FOLLOWERS_A_SLOT = 7  # in a stream's default window. More gain little, and each has a thread


class _Closable(Protocol):
    """A model, which closes with its engine."""

    def close(self) -> None: ...


class Compiled(NamedTuple):
    """A graph that is ready for requests."""

    router: Router
    lease: Lease  # on the weights, which `background` holds until the model closes
    background: Cancellation  # of what the model does by itself


class Runtime:
    """An open engine: its devices, its models, and the work that closing must wait for."""

    def __init__(
        self, options: EngineOptions, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        threads = as_count("threads", options.threads) or host.cores()
        max_requests = as_count("max_requests", options.max_requests)
        memory_limit = as_count("memory_limit", options.memory_limit)
        wanted = options.wanted_devices()
        discrete = options.discrete_names(wanted)
        unnamed = wanted if options.devices is None else []
        optional = [str(name) for name in unnamed if name not in ("cpu", *discrete)]
        self.cache = cache = open_cache(options.cache_dir, options.cache_limit)
        with host.collector_paused():  # a device imports its library
            self.devices = discovery.open_devices(wanted, threads, cache, discrete, optional)
        self.named = self.devices if "reference" in wanted else self.devices[:-1]
        self.budget = MemoryBudget([device.memory for device in self.devices], memory_limit)
        self.handles = Handles(self.devices, self.budget)
        # Enough for every device to be busy, with as many again transferring or ready to follow.
        usual = 2 * sum(device.compute_queue.slots for device in self.named)
        self.context = EngineContext(
            PrioritySemaphore("admission", max_requests or usual, 0 if max_requests else usual),
            self.budget,
            Health(self.devices),
            Tracer(clock),
            Backlog(clock) if len(self.named) > 1 else None,
            cache,
            any(options.simulated),
            all(options.simulated),
            counts_groups_as_one=max_requests is None,
        )
        self.writer = EntryWriter(cache, partial(_is_busy, self.context))
        self._models: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._threads: list[threading.Thread] = []
        self._lock = threading.RLock()
        # An engine that is never closed stops its threads when it is collected, or at exit.
        self._release = weakref.finalize(
            self, _release, self.context, self._threads, self.writer, self.devices
        )

    @property
    def is_busy(self) -> bool:
        return _is_busy(self.context)

    @property
    def in_flight(self) -> int:
        """How many requests are admitted, or wait to be."""
        return self.context.admission.holders + self.context.admission.waiters

    def leftovers(self) -> list[str]:
        """What a finished test should not have."""
        requests = self.in_flight
        tensors = [f"{tensor} unreleased" for tensor in self.handles.unreleased()]
        return [f"{requests} requests in flight"] * bool(requests) + tensors

    def loading(self) -> AbstractContextManager[None]:
        """An engine's first model delays no request, so it may load the quickest way."""
        return giving_way() if self._models else host.collector_paused()

    def compile(
        self, graph: Graph, options: LoadOptions, label: ModelLabel, cancellation: Cancellation
    ) -> tuple[Compiled, Image]:
        """Places and compiles a prepared graph. The caller must be a `Work` that has begun."""
        with self._new_model(options, label, cancellation) as (maker, lease, background):
            allowed = self.devices if options.fallback else self.named
            candidates = Candidates(graph, allowed, self.named).without(self.context.health.lost)
            self._require_working(candidates)
            router, image = maker.compile(candidates, cancellation)
        return_free_memory()
        return Compiled(router, lease, background), image

    def restore(
        self, image: Image, options: LoadOptions, label: ModelLabel, cancellation: Cancellation
    ) -> Compiled:
        """The same, from what `compile` gave in an earlier process."""
        with self._new_model(options, label, cancellation) as (maker, lease, background):
            return Compiled(maker.restore(image, cancellation), lease, background)

    def _require_working(self, candidates: Candidates) -> None:
        for device in self.context.health.lost:
            if candidates.on(device):
                raise self.context.health.error(device, "the model cannot do without it")
        for body in candidates.bodies.values():
            self._require_working(body)

    @contextmanager
    def _new_model(
        self, options: LoadOptions, label: ModelLabel, cancellation: Cancellation
    ) -> Iterator[tuple[RouterMaker, Lease, Cancellation]]:
        """If the block fails, all that it has stored is freed."""
        background, models = Cancellation(), list[CompiledModel]()
        with ExitStack() as on_failure:
            lease = Lease(partial(_free, models))
            weakref.finalize(lease, lease.end).atexit = False  # daemon threads may be running it
            lease.hold(background)  # which stands for the model
            on_failure.callback(lease.let_go, background)
            spawn = partial(self._in_background, lease, background)
            maker = RouterMaker(label, self.devices, options.placement, self.context, spawn, models)
            try:
                yield maker, lease, background
            except DeviceError as error:
                health = self.context.health
                for device in [each for each in self.named if each not in health.lost]:
                    health.examine(device, error)
                    if device in health.lost:
                        raise health.error(device, "loading again will leave it out") from error
                raise
            cancellation.check()
            on_failure.pop_all()

    def trace(self, per_workload: bool, max_spans: int) -> AbstractContextManager[Trace]:
        return self.context.tracer.trace(
            per_workload, as_count("max_spans", max_spans) or MAX_SPANS
        )

    def span(self, name: str) -> AbstractContextManager[None]:
        tracer = self.context.tracer
        return _user_span(tracer, str(name)) if tracer.is_on else _NO_SPAN

    def item_source(self, window: StreamWindow, deadline: object, tag: object) -> ItemSource:
        """Checks a stream's arguments."""
        if not (
            deadline is None or (isinstance(deadline, int | float | np.number) and deadline > 0)
        ):
            raise InputError(f"deadline must be a number of seconds above 0, got {deadline!r}")
        if not (tag is None or callable(tag)):
            raise InputError(f"a stream's tag must be a function of the item, got {tag!r}")
        seconds = None if deadline is None or deadline == math.inf else float(deadline)
        return ItemSource(self.context.tracer, window, seconds, tag)

    def window(self, max_in_flight: int | None) -> StreamWindow:
        """How many items a stream may have in flight."""
        if given := as_count("max_in_flight", max_in_flight):
            return StreamWindow(given)
        slots = self.context.admission.slots
        return StreamWindow(slots, _FOLLOWERS_A_SLOT * slots * self.context.counts_groups_as_one)

    def _in_background(
        self, lease: Lease, cancellation: Cancellation, function: Callable[[Cancellation], object]
    ) -> None:
        def run() -> None:
            work = Work(self.context, Cancellation())
            try:
                with suppress(ClosedError, Interrupted), giving_way():
                    work.begin()
                    work.cancellation.follow(cancellation)
                    function(work.cancellation)
                    return_free_memory()
            finally:
                lease.let_go(thread)
                work.end()

        thread = threading.Thread(target=run, name="flowengine-prepare", daemon=True)
        lease.hold(thread)
        with self._lock:
            self._threads[:] = [*(each for each in self._threads if each.is_alive()), thread]
            thread.start()

    def adopt(self, model: _Closable) -> None:
        with self._lock:
            self._models.add(model)

    def close(self) -> None:
        if host.process_id() != self.context.process:
            return
        activity = self.context.activity
        idle = activity.closed()
        _cancel(self.context)  # first, or the memory freed below could let a request through
        with self._lock:
            for model in list(self._models):
                model.close()
        self.handles.close()
        # A signal handler or a custom layer cannot wait for the request that it is running in.
        if threading.get_ident() in activity.members.copy().values() or calling_task(self.context):
            activity.close(self._release)
        else:
            idle.block()
            self._release()


@contextmanager
def _user_span(tracer: Tracer, name: str) -> Iterator[None]:
    item, start = current_item(), tracer.clock()
    try:
        yield
    finally:
        owner = Owner(tag=item.tag, item=item.number) if item else Owner()
        tracer.record(name, "user", "host", "user", owner, start)


def _is_busy(context: EngineContext) -> bool:
    return bool(context.activity.members)


def _free(compiled_models: list[CompiledModel]) -> None:
    for compiled in compiled_models.copy():
        compiled.free()
    compiled_models.clear()


def _cancel(context: EngineContext) -> None:
    for cancellation in context.activity.members.copy():
        cancellation.cancel(engine_closed)


def _release(
    context: EngineContext,
    threads: Sequence[threading.Thread],
    writer: EntryWriter,
    devices: Sequence[Device],
) -> None:
    _cancel(context)
    for thread in threads:  # a driver must not be compiling while the process exits
        if thread is not threading.current_thread():
            thread.join()
    try:
        if host.process_id() == context.process:
            writer.close()
    finally:  # even if Ctrl-C ends that wait
        with ExitStack() as each:  # and if a device fails to close
            for device in reversed(devices):
                each.callback(_close_device, context, device)


def _close_device(context: EngineContext, device: Device) -> None:
    try:
        device.close()
    except DeviceError:
        if device not in context.health.lost:  # which has been reported already
            raise
    finally:
        context.budget.empty_pool(device.memory)
