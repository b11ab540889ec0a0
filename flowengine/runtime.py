"""What the blocking and async engines share: devices, admission, models, and closing."""

import itertools
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

from flowengine.devices import discovery, host
from flowengine.devices.cache import CodeCache
from flowengine.devices.device import Device
from flowengine.devices.errors import ClosedError
from flowengine.devices.memory.budget import MemoryBudget
from flowengine.devices.memory.pool import Lease
from flowengine.devices.simulated import SimulatedDevice
from flowengine.devices.sync.cancellation import Cancellation, Interrupted
from flowengine.devices.tensors.handle import Handles
from flowengine.importers import Source
from flowengine.inputs import as_count, as_names
from flowengine.loading import LoadOptions, load_graph, return_free_memory
from flowengine.ops.errors import InputError
from flowengine.ops.types import TensorType
from flowengine.schedulers.execution.admission import Admission
from flowengine.schedulers.execution.bridge import Bridge
from flowengine.schedulers.placement.candidates import Candidates
from flowengine.schedulers.planning.compiled import CompiledModel
from flowengine.schedulers.routing.auto_placer import AutoPlacer, EngineContext, InBackground
from flowengine.schedulers.routing.backlog import Backlog
from flowengine.schedulers.routing.router import Router
from flowengine.schedulers.tracing.trace import MAX_SPANS, Trace, Tracer


class _Closable(Protocol):
    def close(self) -> None: ...


@dataclass(frozen=True)
class EngineOptions:
    devices: Sequence[str | SimulatedDevice] | None
    threads: int | None
    max_requests: int | None
    memory_limit: int | None
    cache_dir: str | os.PathLike[str] | None
    discrete: Sequence[str]

    @cached_property
    def listed(self) -> list[object]:
        """`devices` is read once, since it may be an iterator."""
        if isinstance(self.devices, Iterable) and not isinstance(self.devices, str):
            return list(self.devices)
        return [self.devices]

    @property
    def simulated(self) -> list[bool]:
        return [isinstance(each, SimulatedDevice) for each in self.listed]


class Loaded(NamedTuple):
    router: Router
    output_types: Mapping[str, TensorType]
    lease: Lease  # on the weights
    background: Cancellation  # of what the model does by itself


class Runtime:
    def __init__(
        self, options: EngineOptions, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        threads = as_count("threads", options.threads) or host.cores()
        max_requests = as_count("max_requests", options.max_requests)
        memory_limit = as_count("memory_limit", options.memory_limit)
        wanted = _wanted_devices(options)
        discrete = list(map(discovery.canonical_name, as_names("discrete", options.discrete)))
        for name in discrete:
            if name not in wanted or not name.startswith("opencl"):
                raise InputError(f"discrete must list OpenCL devices of the engine, got {name!r}")
        if not isinstance(options.cache_dir, str | os.PathLike | None):
            raise InputError(f"cache_dir must be a path, or None, got {options.cache_dir!r}")
        cache = Path(options.cache_dir or discovery.default_cache_dir()).expanduser()
        self.devices = discovery.open_devices(wanted, threads, cache, discrete)
        self._named = self.devices[: len(wanted)]
        self.budget = MemoryBudget([device.memory for device in self.devices], memory_limit)
        self.handles = Handles(self.devices, self.budget)
        # Enough for every device to be busy, with as many again transferring or ready to follow.
        usual = 2 * sum(device.compute_queue.slots for device in self._named)
        self.admission = Admission(max_requests or usual, reserve=0 if max_requests else usual)
        self.tracer = Tracer(clock)
        self.engine_context = EngineContext(
            Backlog(clock) if len(wanted) > 1 else None,
            CodeCache(cache / "costs"),
            any(options.simulated),
            all(options.simulated),
        )
        self.numbers = itertools.count()
        self._models: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._active: dict[Cancellation, int] = {}  # with the thread that waits for each
        self._threads: list[threading.Thread] = []
        self._process = os.getpid()
        self._release_when_idle = False
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._closed = False
        # An engine that is never closed stops its threads when it is collected, or at exit.
        parts = self._active, self._threads, self.admission.bridge, self.devices, self.budget
        self._release = weakref.finalize(self, _release, *parts)

    @property
    def is_busy(self) -> bool:
        return bool(self._active)

    @property
    def in_flight(self) -> int:
        """How many requests are admitted, or wait to be."""
        return self.admission.semaphore.holders + self.admission.semaphore.waiters

    def leftovers(self) -> list[str]:
        """What a finished test should not have."""
        requests = self.in_flight
        tensors = [f"{tensor} unreleased" for tensor in self.handles.unreleased()]
        return [f"{requests} requests in flight"] * bool(requests) + tensors

    def load(self, source: Source, options: LoadOptions) -> Loaded:
        cancellation, background = Cancellation(), Cancellation()
        with self.working(cancellation), ExitStack() as on_failure:
            graph, types = load_graph(source, options, self.devices)
            compiled_models: list[CompiledModel] = []
            lease = Lease(partial(_free, compiled_models))
            lease.hold(background)  # which stands for the model
            on_failure.callback(lease.let_go, background)
            spawn = partial(self._in_background, lease, background)
            choices = Candidates(
                graph, self.devices if options.fallback else self._named, self._named
            )
            router = self._router(choices, options.placement, compiled_models, spawn, cancellation)
            cancellation.check()
            on_failure.pop_all()
        return_free_memory()
        return Loaded(router, types, lease, background)

    def _router(
        self,
        choices: Candidates,
        policy: str,
        compiled_models: list[CompiledModel],
        spawn: InBackground,
        cancellation: Cancellation,
    ) -> Router:
        """The body of each If and Loop is placed and compiled as a model of its own."""
        near = next(device for device in self.devices if not device.memory.isolation)
        weights = compiled_models[0].weights if compiled_models else Counter()
        compiled_models.append(
            compiled := CompiledModel(choices.graph, near, self.budget, self.tracer, weights)
        )
        bodies = {
            body: self._router(inner, policy, compiled_models, spawn, cancellation)
            for body, inner in choices.bodies.items()
        }
        around = self.engine_context
        placer = AutoPlacer(policy, choices, compiled, around, spawn, cancellation)
        return Router(placer, around, bodies)

    def trace(self, per_workload: bool, max_spans: int) -> AbstractContextManager[Trace]:
        return self.tracer.trace(per_workload, as_count("max_spans", max_spans) or MAX_SPANS)

    def window(self, max_in_flight: int | None) -> int:
        """How many items a stream may have in flight."""
        return as_count("max_in_flight", max_in_flight) or self.admission.semaphore.slots

    def _in_background(
        self, lease: Lease, cancellation: Cancellation, work: Callable[[Cancellation], object]
    ) -> None:
        def run() -> None:
            try:
                with suppress(ClosedError, Interrupted), self.working(cancellation):
                    work(cancellation)
                    return_free_memory()
            finally:
                lease.let_go(thread)

        thread = threading.Thread(target=run, name="flowengine-prepare", daemon=True)
        lease.hold(thread)
        with self._lock:
            self._threads[:] = [*(each for each in self._threads if each.is_alive()), thread]
            thread.start()

    def adopt(self, model: _Closable) -> None:
        with self._lock:
            self._models.add(model)

    def working(self, cancellation: Cancellation, leases: Sequence[Lease] = ()) -> "_Working":
        """Marks work that closing must cancel, and wait for. Meanwhile it holds the leases."""
        return _Working(self, cancellation, leases)

    def begin(self, cancellation: Cancellation) -> None:
        if os.getpid() != self._process:
            raise ClosedError("an engine's threads do not survive fork: open one in this process")
        with self._lock:
            self._active[cancellation] = threading.get_ident()  # first: a signal handler may close
            is_closed = self._closed
        if is_closed:
            self.end(cancellation)
            raise _closed_error()

    def end(self, cancellation: Cancellation) -> None:
        with self._lock:
            self._active.pop(cancellation, None)
            if self._closed:
                self._changed.notify_all()
            is_last = self._release_when_idle and not self._active
        if is_last:
            self._release()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = True
            _cancel(self._active)  # first, or the memory freed below could let a request through
            for model in list(self._models):
                model.close()
            self.handles.close()
            # A signal handler cannot wait for the request that its own thread is running.
            if threading.get_ident() in self._active.values():
                self._release_when_idle = True
                return
            self._changed.wait_for(lambda: not self._active)
        self._release()


class _Working:
    """A class, since a generator would add a tenth to the shortest run."""

    __slots__ = ("_cancellation", "_leases", "_runtime")

    def __init__(
        self, runtime: Runtime, cancellation: Cancellation, leases: Sequence[Lease]
    ) -> None:
        self._runtime, self._cancellation, self._leases = runtime, cancellation, leases

    def __enter__(self) -> None:
        self._runtime.begin(self._cancellation)
        for lease in self._leases:
            lease.hold(self._cancellation)

    def __exit__(self, *exception: object) -> None:
        try:
            for lease in self._leases:
                lease.let_go(self._cancellation)
        finally:
            self._runtime.end(self._cancellation)


def _wanted_devices(options: EngineOptions) -> list[str | SimulatedDevice]:
    listed = discovery.default_names() if options.devices is None else options.listed
    if not all(isinstance(each, str | SimulatedDevice) for each in listed):
        raise InputError(f"devices must be a list of names, got {options.devices!r}")
    given = [d if isinstance(d, SimulatedDevice) else discovery.canonical_name(d) for d in listed]
    wanted: list[str | SimulatedDevice] = list(dict.fromkeys(given))
    names = [each if isinstance(each, str) else each.name for each in wanted]
    if not wanted:
        raise InputError("an engine needs at least one device")
    if len(set(names)) < len(names):
        raise InputError(f"each device needs a name of its own, got {names}")
    return wanted


def _free(compiled_models: Iterable[CompiledModel]) -> None:
    for compiled in compiled_models:
        compiled.free()


def _closed_error() -> ClosedError:
    return ClosedError("the engine is closed")


def _cancel(active: Iterable[Cancellation]) -> None:
    for cancellation in list(active):
        cancellation.cancel(_closed_error)


def _release(
    active: Iterable[Cancellation],
    threads: Sequence[threading.Thread],
    bridge: Bridge,
    devices: Sequence[Device],
    budget: MemoryBudget,
) -> None:
    _cancel(active)
    for thread in threads:  # a driver must not be compiling while the process exits
        if thread is not threading.current_thread():
            thread.join()
    bridge.close()
    for device in devices:
        device.close()
        budget.give_back(device.memory, 0, empty_pool=True)
