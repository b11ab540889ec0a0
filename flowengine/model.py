"""What the blocking and async models share: their types, plans, requests, and closing."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from flowengine.arguments import Signature
from flowengine.devices.memory.buffers import Data
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.forms import Form, form_of
from flowengine.ops.assumptions import Squeezed
from flowengine.ops.errors import InputError, RankChanged
from flowengine.ops.sizes import Sizes
from flowengine.python_values import joined
from flowengine.schedulers.execution import blocking
from flowengine.schedulers.execution.effects import Call, Steps
from flowengine.schedulers.execution.life import Outputs, life
from flowengine.schedulers.execution.request import Request
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.router import Router
from flowengine.variants import Variants

if TYPE_CHECKING:
    from flowengine.schedulers.inspection.plan import Plan

T = TypeVar("T")
Shapes: TypeAlias = Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None
_NUMBERS = int, float, np.number


class LoadedModel:
    """A loaded model, apart from how its callers wait.

    `inputs`, `optional_inputs` and `outputs` map names to types, which are nearly always tensors'.
    """

    def __init__(self, variants: Variants) -> None:
        interface = variants.interface
        self.inputs: Mapping[str, Any] = MappingProxyType(dict(interface.inputs))
        self.optional_inputs: Mapping[str, Any] = MappingProxyType(dict(interface.optional_inputs))
        self.outputs: Mapping[str, Any] = MappingProxyType(dict(variants.outputs))
        self._variants, self._runtime = variants, variants.runtime
        self._signature = Signature(self._runtime.handles, interface, list(self.outputs))
        self._runtime.adopt(self)

    def close(self) -> None:
        """Frees the model's memory once its running requests end. It does not wait for them."""
        self._variants.close()

    def _form(self, shapes: Shapes) -> Form:
        return form_of(self._variants.interface, shapes)

    def _preparation(self, shapes: Shapes, measure: bool) -> tuple[Work, Steps[None]]:
        def prepare(router: Router, sizes: Sizes, cancellation: Cancellation) -> None:
            router.placer.finish(sizes, cancellation)
            if measure:
                route, _ = router.choose(sizes, None, 0)
                router.placer.measure(route.schedule, sizes, cancellation)

        return self._work(shapes, prepare)

    def _plan(self, shapes: Shapes) -> "Plan":
        from flowengine.schedulers.inspection.plan import Plan  # which a run does not need

        def plan(router: Router, sizes: Sizes, cancellation: Cancellation) -> "Plan":
            router.prepare(sizes, ORDINARY, cancellation)
            route, _ = router.choose(sizes, None, 0)
            return Plan(route.planner.plan(sizes), router.compiled, router.placer.cost_table)

        return blocking.run(*self._work(shapes, plan))

    def _work(
        self, shapes: Shapes, function: Callable[[Router, Sizes, Cancellation], T]
    ) -> tuple[Work, Steps[T]]:
        """Work other than a request. It keeps the weights, even if the model closes meanwhile."""
        form, variants, leases = self._form(shapes), self._variants, list[Lease]()
        work = Work(self._runtime.context, Cancellation(), leases, variants.require_open)

        def steps() -> Steps[T]:
            (_, sizes), router = yield from variants.acquire(work, leases, form)
            result: T = yield Call(lambda: function(router, sizes, work.cancellation))
            return result

        return work, steps()

    def _request(
        self,
        given: Any,
        into: Any,
        keep_on_device: bool,
        priority: float,
        timeout: float | None,
        squeezed: Squeezed,
    ) -> tuple[Request, Steps[Outputs]]:
        """A request that holds nothing yet, and its life."""
        variants, signature = self._variants, self._signature
        variants.require_open()
        leases: list[Lease] = []
        inputs, names, key = signature.check(given, leases)
        if not isinstance(priority, _NUMBERS) or priority != priority:
            raise InputError(f"priority must be a number, got {priority!r}")
        if timeout is not None:
            if not (isinstance(timeout, _NUMBERS) and timeout >= 0):
                raise InputError(f"timeout must be a number of seconds, or None, got {timeout!r}")
            timeout = float(timeout)
        context = self._runtime.context
        request = Request(context, float(priority), timeout, leases, variants.require_open)

        key = (squeezed, key) if squeezed else key
        if usual := variants.usual(key):  # `_life` would do the same, a few microseconds slower
            (variant, sizes), router = usual
            leases.append(variant.lease)
            tensors = signature.tensors(inputs, into, keep_on_device, variant.outputs, leases)
            return request, life(request, router, sizes, tensors)
        form = Form(names, {name: data.shape for name, data in inputs.items()}, squeezed)
        return request, self._life(request, leases, form, key, inputs, into, keep_on_device)

    def _life(
        self,
        request: Request,
        leases: list[Lease],
        form: Form,
        key: Hashable,
        inputs: dict[str, Data],
        into: Any,
        keep_on_device: bool,
    ) -> Steps[Outputs]:
        """A request's life, after finding its variant and before joining its outputs' parts."""
        (variant, sizes), router = yield from self._variants.acquire(request, leases, form, key)
        tensors = self._signature.tensors(inputs, into, keep_on_device, variant.outputs, leases)
        outputs = yield from life(request, router, sizes, tensors)
        variant.has_answered = True
        return outputs if variant.gives_numbers else joined(outputs, variant.outputs)

    @staticmethod
    def _next_attempt(
        request: Request, squeezed: Squeezed, change: RankChanged
    ) -> tuple[float | None, Squeezed]:
        """The timeout and the Squeezes with which to run a request again, after this change."""
        if change.node in dict(squeezed):
            problem = "without axes, it would give different ranks within one run"
            raise InputError(f"the inputs do not fit node {change.node!r}: {problem}") from None
        cancellation = request.cancellation
        timeout = None if cancellation.timeout is None else cancellation.remaining()
        return timeout, (*squeezed, (change.node, change.axes))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {dict(self.inputs)} -> {dict(self.outputs)}>"
