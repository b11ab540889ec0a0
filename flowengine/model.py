"""What the blocking and async models share: their types, plans, requests, and closing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import numpy as np

from flowengine.arguments import Arguments
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.errors import ClosedError
from flowengine.devices.ledger import Lease
from flowengine.inputs import sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.types import TensorType
from flowengine.runtime import Runtime
from flowengine.schedulers.boundary import Boundary
from flowengine.schedulers.plan import Plan, Planner
from flowengine.schedulers.request import Request


class LoadedModel:
    def __init__(self, runtime: Runtime, planner: Planner, weights: Lease) -> None:
        schedule = planner.schedule
        self.inputs: Mapping[str, TensorType] = MappingProxyType(
            {n: v.type for n, v in schedule.inputs.items()}
        )
        self.outputs: Mapping[str, TensorType] = MappingProxyType(dict(schedule.output_types))
        self._runtime = runtime
        self._planner: Planner | None = planner
        self._weights = weights
        weights.hold(self)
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
        self._weights.let_go(self)

    def _open_planner(self) -> Planner:
        planner = self._planner
        if planner is None:
            raise ClosedError("the model, or its engine, is closed")
        return planner

    def _arguments(self, inputs: Any, into: Any) -> Arguments:
        self._open_planner()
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
        runtime, planner = self._runtime, self._open_planner()
        shapes = {name: data.shape for name, data in arguments.inputs.items()}
        sizes = sizes_of(shapes, self.inputs)
        return Request(
            next(runtime.numbers),
            float(priority),
            planner,
            Boundary(planner.schedule, arguments.inputs, arguments.into, bool(keep_on_device)),
            sizes,
            Cancellation(None if timeout is None else float(timeout)),
            runtime.admission,
            runtime.budget,
            runtime.tracer,
        )

    @contextmanager
    def _running(self, request: Request, arguments: Arguments) -> Iterator[None]:
        """Keeps the weights and the handles' memory, whoever closes or releases them meanwhile."""
        leases = [self._weights, *arguments.leases]
        with self._runtime.working(request.cancellation):
            try:
                for lease in leases:
                    lease.hold(request)
                self._open_planner()  # or else the weights may have gone before they were held
                yield
            finally:
                for lease in leases:
                    lease.let_go(request)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {dict(self.inputs)} -> {dict(self.outputs)}>"
