"""What the blocking and async engines share: devices, admission, models, and closing."""

import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from flowengine.devices import discovery
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.device import Device
from flowengine.devices.gate import Gate
from flowengine.importers import Source
from flowengine.inputs import as_arrays, as_count, as_names, sizes_of
from flowengine.loading import LoadOptions, load_schedule
from flowengine.ops.errors import InputError
from flowengine.ops.types import TensorType
from flowengine.schedulers.bridge import Bridge
from flowengine.schedulers.errors import ClosedError
from flowengine.schedulers.plan import Plan, Planner
from flowengine.schedulers.request import Request
from flowengine.schedulers.trace import Tracer


class Runtime:
    def __init__(
        self,
        devices: Sequence[str] | None,
        threads: int | None,
        max_requests: int | None,
        cache_dir: str | os.PathLike[str] | None,
    ) -> None:
        threads, max_requests = as_count("threads", threads), as_count("max_requests", max_requests)
        names = discovery.default_names() if devices is None else as_names("devices", devices)
        if not names:
            raise InputError("an engine needs at least one device")
        self.named = [discovery.canonical_name(name) for name in names]
        cache = Path(cache_dir or discovery.default_cache_dir())
        self.devices = discovery.open_devices(names, threads or discovery.default_threads(), cache)
        # Enough for every device to be busy, with as many again transferring or ready to follow.
        slots = sum(d.compute_queue.slots for d in self.devices if d.name in self.named)
        self.admission = Gate("admission", max_requests or 2 * slots)
        self.tracer = Tracer()
        self.bridge = Bridge()
        self.numbers = itertools.count()
        self._models: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._active: dict[Cancellation, int] = {}  # with the thread that waits for each
        self._process = os.getpid()
        self._release_when_idle = False
        self._changed = threading.Condition()
        self._closed = False
        # An engine that is never closed stops its threads when it is collected, or at exit.
        self._release = weakref.finalize(self, _release, self._active, self.bridge, self.devices)

    def load(self, source: Source, options: LoadOptions) -> Planner:
        cancellation = Cancellation()
        with self.working(cancellation):
            planner = Planner(load_schedule(source, options, self.devices, self.named))
            cancellation.check()
            return planner

    def window(self, max_in_flight: int | None) -> int:
        """How many items a stream may have in flight."""
        return as_count("max_in_flight", max_in_flight) or self.admission.slots

    def adopt(self, model: "LoadedModel") -> None:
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


def _release(active: Iterable[Cancellation], bridge: Bridge, devices: Sequence[Device]) -> None:
    _cancel(active)
    bridge.close()
    for device in devices:
        device.close()


class LoadedModel:
    """What `Model` and `AsyncModel` have in common."""

    def __init__(self, runtime: Runtime, planner: Planner) -> None:
        schedule = planner.schedule
        self.inputs: Mapping[str, TensorType] = MappingProxyType(
            {n: v.type for n, v in schedule.inputs.items()}
        )
        self.outputs: Mapping[str, TensorType] = MappingProxyType(dict(schedule.output_types))
        self._runtime = runtime
        self._planner: Planner | None = planner
        runtime.adopt(self)

    def plan(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Plan:
        """What a run with these input shapes would do. Inputs of fixed shape may be left out."""
        if not isinstance(shapes, Mapping | None):
            raise InputError(f"shapes must be a dict from input names to shapes, got {shapes!r}")
        fixed = {
            name: tensor.shape_at({}) for name, tensor in self.inputs.items() if tensor.is_static
        }
        return self._open_planner().plan(sizes_of({**fixed, **(shapes or {})}, self.inputs))

    def close(self) -> None:
        """Frees the model's memory once its running requests end. It does not wait for them."""
        self._planner = None

    def _open_planner(self) -> Planner:
        planner = self._planner
        if planner is None:
            raise ClosedError("the model, or its engine, is closed")
        return planner

    def _request(self, inputs: Any, priority: float, timeout: float | None) -> Request:
        if not isinstance(priority, int | float | np.number) or priority != priority:
            raise InputError(f"priority must be a number, got {priority!r}")
        if timeout is not None and not (
            isinstance(timeout, int | float | np.number) and timeout >= 0
        ):
            raise InputError(f"timeout must be a number of seconds, or None, got {timeout!r}")
        runtime, planner = self._runtime, self._open_planner()
        arrays = as_arrays(inputs, self.inputs)
        sizes = sizes_of({name: array.shape for name, array in arrays.items()}, self.inputs)
        return Request(
            next(runtime.numbers),
            float(priority),
            planner,
            arrays,
            sizes,
            Cancellation(None if timeout is None else float(timeout)),
            runtime.admission,
            runtime.tracer,
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {dict(self.inputs)} -> {dict(self.outputs)}>"
