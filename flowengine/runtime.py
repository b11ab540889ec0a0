"""What the blocking and async engines share: devices, admission, models, and closing."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from flowengine.devices import discovery
from flowengine.devices.budget import Budget
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device
from flowengine.devices.errors import ClosedError
from flowengine.devices.gate import Gate
from flowengine.devices.handle import Handles
from flowengine.devices.ledger import Lease
from flowengine.importers import Source
from flowengine.inputs import as_count, as_names
from flowengine.loading import LoadOptions, load_schedule, return_free_memory
from flowengine.ops.errors import InputError
from flowengine.schedulers.bridge import Bridge
from flowengine.schedulers.plan import Planner
from flowengine.schedulers.trace import Tracer
from flowengine.schedulers.weights import Weights


class _Closable(Protocol):
    def close(self) -> None: ...


@dataclass(frozen=True)
class EngineOptions:
    devices: Sequence[str] | None
    threads: int | None
    max_requests: int | None
    memory_limit: int | None
    cache_dir: str | os.PathLike[str] | None
    discrete: Sequence[str]


class Runtime:
    def __init__(self, options: EngineOptions) -> None:
        threads = as_count("threads", options.threads) or discovery.default_threads()
        max_requests = as_count("max_requests", options.max_requests)
        memory_limit = as_count("memory_limit", options.memory_limit)
        given = options.devices
        names = discovery.default_names() if given is None else as_names("devices", given)
        if not names:
            raise InputError("an engine needs at least one device")
        self.named = [discovery.canonical_name(name) for name in names]
        discrete = list(map(discovery.canonical_name, as_names("discrete", options.discrete)))
        for name in discrete:
            if name not in self.named or not name.startswith("opencl"):
                raise InputError(f"discrete must list OpenCL devices of the engine, got {name!r}")
        cache = Path(options.cache_dir or discovery.default_cache_dir())
        self.devices = discovery.open_devices(names, threads, cache, discrete)
        self.budget = Budget([device.memory for device in self.devices], memory_limit)
        self.handles = Handles(self.devices, self.budget)
        # Enough for every device to be busy, with as many again transferring or ready to follow.
        slots = sum(d.compute_queue.slots for d in self.devices if d.name in self.named)
        self.admission = Gate("admission", max_requests or 2 * slots)
        self.tracer = Tracer()
        self.bridge = Bridge()
        self.numbers = itertools.count()
        self._models: weakref.WeakSet[_Closable] = weakref.WeakSet()
        self._active: dict[Cancellation, int] = {}  # with the thread that waits for each
        self._process = os.getpid()
        self._release_when_idle = False
        self._changed = threading.Condition()
        self._closed = False
        # An engine that is never closed stops its threads when it is collected, or at exit.
        self._release = weakref.finalize(
            self, _release, self._active, self.bridge, self.devices, self.budget
        )

    def load(self, source: Source, options: LoadOptions) -> tuple[Planner, Lease]:
        """The lease is on the model's weights."""
        cancellation = Cancellation()
        weights = Weights(self.budget, cancellation)
        with self.working(cancellation), ExitStack() as on_failure:
            on_failure.callback(weights.free)
            schedule = load_schedule(source, options, self.devices, self.named, weights)
            cancellation.check()
            on_failure.pop_all()
        return_free_memory()
        return Planner(schedule), Lease(weights.free)

    def window(self, max_in_flight: int | None) -> int:
        """How many items a stream may have in flight."""
        return as_count("max_in_flight", max_in_flight) or self.admission.slots

    def adopt(self, model: _Closable) -> None:
        with self._changed:
            self._models.add(model)

    @contextmanager
    def working(self, cancellation: Cancellation) -> Iterator[None]:
        """Marks work that closing must cancel, and wait for."""
        if os.getpid() != self._process:
            raise ClosedError("an engine's threads do not survive fork: open one in this process")
        try:
            with self._changed:
                self._active[cancellation] = threading.get_ident()
                if self._closed:
                    raise _closed_error()
            yield
        finally:
            with self._changed:
                self._active.pop(cancellation, None)
                self._changed.notify_all()
                is_last = self._release_when_idle and not self._active
            if is_last:
                self._release()

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._changed:
            self._closed = True
            for model in list(self._models):
                model.close()
            self.handles.close()
            _cancel(self._active)
            # A signal handler cannot wait for the request that its own thread is running.
            if threading.get_ident() in self._active.values():
                self._release_when_idle = True
                return
            self._changed.wait_for(lambda: not self._active)
        self._release()


def _closed_error() -> ClosedError:
    return ClosedError("the engine is closed")


def _cancel(active: Iterable[Cancellation]) -> None:
    for cancellation in list(active):
        cancellation.cancel(_closed_error)


def _release(
    active: Iterable[Cancellation], bridge: Bridge, devices: Sequence[Device], budget: Budget
) -> None:
    _cancel(active)
    bridge.close()
    for device in devices:
        device.close()
        budget.give_back(device.memory, 0, empty_pool=True)
