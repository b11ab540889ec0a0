"""What the blocking and async models share: their types, plans, requests, and closing."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np

from flowengine.arguments import Signature
from flowengine.devices.errors import ClosedError
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.inputs import sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import TensorType
from flowengine.runtime import Loaded, Runtime
from flowengine.schedulers.execution import blocking
from flowengine.schedulers.execution.effects import Steps
from flowengine.schedulers.execution.life import Outputs, life
from flowengine.schedulers.execution.request import Request
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.router import Router

Shapes: TypeAlias = Mapping[str, Sequence[int]] | None
_NUMBERS = int, float, np.number


class LoadedModel:
    """A loaded model, apart from how its callers wait."""

    def __init__(self, runtime: Runtime, loaded: Loaded) -> None:
        inputs = loaded.router.compiled.graph.inputs
        self.inputs: Mapping[str, TensorType] = MappingProxyType(
            {n: v.type for n, v in inputs.items()}
        )
        self.outputs: Mapping[str, TensorType] = MappingProxyType(dict(loaded.output_types))
        self._runtime = runtime
        self._signature = Signature(runtime.handles, self.inputs, self.outputs)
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

    def _preparation(self, shapes: Shapes, measure: bool) -> tuple[Work, Steps[None]]:
        sizes, work = self._sizes(shapes), self._work()

        def prepare() -> None:
            router = self._open_router()
            router.placer.finish(sizes, work.cancellation)
            if measure:
                route, _ = router.choose(sizes, None, 0)
                router.placer.measure(route.schedule, sizes, work.cancellation)

        return work, work.life_of(prepare)

    def _plan(self, shapes: Shapes) -> Plan:
        sizes, work = self._sizes(shapes), self._work()

        def plan() -> Plan:
            router = self._open_router()
            router.prepare(sizes, ORDINARY, work.cancellation)
            route, _ = router.choose(sizes, None, 0)
            return Plan(route.planner.plan(sizes))

        return blocking.run(work, work.life_of(plan))

    def _request(
        self, inputs: Any, into: Any, keep_on_device: bool, priority: float, timeout: float | None
    ) -> tuple[Request, Steps[Outputs]]:
        """A request that holds nothing yet, and its life."""
        router, leases = self._open_router(), [self._weights]
        tensors, sizes = self._signature.check(inputs, into, bool(keep_on_device), leases)
        if not isinstance(priority, _NUMBERS) or priority != priority:
            raise InputError(f"priority must be a number, got {priority!r}")
        if timeout is not None:
            if not (isinstance(timeout, _NUMBERS) and timeout >= 0):
                raise InputError(f"timeout must be a number of seconds, or None, got {timeout!r}")
            timeout = float(timeout)
        request = Request(router.engine, float(priority), timeout, leases, self._open_router)
        return request, life(request, router, sizes, tensors)

    def _work(self) -> Work:
        """Work other than a request. It keeps the weights, even if the model closes meanwhile."""
        return Work(self._runtime.context, Cancellation(), [self._weights], self._open_router)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {dict(self.inputs)} -> {dict(self.outputs)}>"
