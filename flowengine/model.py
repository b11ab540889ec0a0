"""What the blocking and async models share: their types, plans, requests, and closing."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from flowengine.arguments import Arguments
from flowengine.devices.errors import ClosedError
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.inputs import sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import TensorType
from flowengine.runtime import Loaded, Runtime
from flowengine.schedulers.execution.request import Request
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.router import Router

Shapes: TypeAlias = Mapping[str, Sequence[int]] | None


class LoadedModel:
    def __init__(self, runtime: Runtime, loaded: Loaded) -> None:
        inputs = loaded.router.compiled.graph.inputs
        self.inputs: Mapping[str, TensorType] = MappingProxyType(
            {n: v.type for n, v in inputs.items()}
        )
        self.outputs: Mapping[str, TensorType] = MappingProxyType(dict(loaded.output_types))
        self._runtime = runtime
        self._router: Router | None = loaded.router
        self._weights, self._background = loaded.lease, loaded.background
        runtime.adopt(self)

    def close(self) -> None:
        """Frees the model's memory once its running requests end. It does not wait for them."""
        self._router = None
        self._background.cancel()
        self._weights.let_go(self._background)

    def _open_router(self) -> Router:
        router = self._router
        if router is None:
            raise ClosedError("the model, or its engine, is closed")
        return router

    def _sizes(self, shapes: Shapes) -> Sizes:
        if not isinstance(shapes, Mapping | None):
            raise InputError(f"shapes must be a dict from input names to shapes, got {shapes!r}")
        fixed = {
            name: tensor.shape_at({}) for name, tensor in self.inputs.items() if tensor.is_static
        }
        return sizes_of({**fixed, **(shapes or {})}, self.inputs)

    def _prepare(self, sizes: Sizes, measure: bool, cancellation: Cancellation) -> None:
        with self._working(cancellation):
            router = self._open_router()
            router.placer.finish(sizes, cancellation)
            if measure:
                schedule = router.choose(sizes, None, 0).route.schedule
                router.placer.measure(schedule, sizes, cancellation)

    def _plan(self, sizes: Sizes, cancellation: Cancellation) -> Plan:
        with self._working(cancellation):
            router = self._open_router()
            router.placer.start(sizes, ORDINARY, cancellation)
            return Plan(router.choose(sizes, None, 0).route.planner.plan(sizes))

    def _arguments(self, inputs: Any, into: Any) -> Arguments:
        self._open_router()
        return Arguments(self._runtime.handles, inputs, into, self.inputs, self.outputs)

    def _request(
        self, arguments: Arguments, keep_on_device: bool, priority: float, timeout: float | None
    ) -> Request:
        if not isinstance(priority, int | float | np.number) or priority != priority:
            raise InputError(f"priority must be a number, got {priority!r}")
        if timeout is not None and not (
            isinstance(timeout, int | float | np.number) and timeout >= 0
        ):
            raise InputError(f"timeout must be a number of seconds, or None, got {timeout!r}")
        runtime, router = self._runtime, self._open_router()
        shapes = {name: data.shape for name, data in arguments.inputs.items()}
        sizes = sizes_of(shapes, self.inputs)
        return Request(
            next(runtime.numbers),
            float(priority),
            router,
            arguments.inputs,
            arguments.into,
            bool(keep_on_device),
            sizes,
            Cancellation(None if timeout is None else float(timeout), runtime.tracer.clock),
        )

    def _working(
        self, cancellation: Cancellation, handles: Sequence[Lease] = ()
    ) -> AbstractContextManager[None]:
        """Keeps the weights and the handles' memory, whoever closes or releases them meanwhile.

        The block must first see that the model is open, or the weights may have gone already.
        """
        return self._runtime.working(cancellation, [self._weights, *handles])

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {dict(self.inputs)} -> {dict(self.outputs)}>"
