"""What the blocking and async models share: their types, plans, requests, and closing."""

import itertools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from flowengine.arguments import Signature
from flowengine.devices.memory.buffers import Data
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.forms import Form, form_of
from flowengine.importers.interface import Given
from flowengine.inputs import as_shape, listed
from flowengine.ops.assumptions import Squeezed
from flowengine.ops.errors import FlowError, InputError, RankChanged
from flowengine.ops.sizes import Sizes
from flowengine.python_values import joined
from flowengine.schedulers.execution import blocking
from flowengine.schedulers.execution.effects import Call, Steps
from flowengine.schedulers.execution.life import Outputs, life
from flowengine.schedulers.execution.request import Request
from flowengine.schedulers.execution.rerouting import Rerouted
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.groups import StreamWindow
from flowengine.schedulers.routing.router import Router
from flowengine.variants import UNNAMED, Variants

if TYPE_CHECKING:
    from flowengine.schedulers.inspection.plan import Plan
    from flowengine.state import CarriedInputs, State, Turn

T = TypeVar("T")
Shapes: TypeAlias = Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None
_NUMBERS = int, float, np.number


class Retry(NamedTuple):
    """How a run starts again: on another route, or on a variant that assumes what the data says."""

    earlier: Request
    timeout: float | None
    squeezed: Squeezed

    @staticmethod
    def after(request: Request, last: "Retry | None", change: RankChanged | Rerouted) -> "Retry":
        squeezed = last.squeezed if last else ()
        if isinstance(change, RankChanged):
            if change.node in dict(squeezed):
                problem = "without axes, it would give different ranks within one run"
                raise InputError(f"the inputs do not fit node {change.node!r}: {problem}") from None
            squeezed = (*squeezed, (change.node, change.axes))
        cancellation = request.cancellation
        timeout = None if cancellation.timeout is None else cancellation.remaining()
        return Retry(request, timeout, squeezed)


class LoadedModel:
    """A loaded model, apart from how its callers wait.

    `inputs`, `optional_inputs`, `outputs` and `carried` map names to types, which are nearly always
    tensors'.
    """

    def __init__(self, variants: Variants) -> None:
        whole = variants.interface
        inputs = {name: kind for name, kind in whole.inputs.items() if name not in whole.carried}
        self.name = variants.name
        self._interface = interface = replace(whole, inputs=inputs)
        self.inputs: Mapping[str, Any] = MappingProxyType(inputs)
        self.optional_inputs: Mapping[str, Any] = MappingProxyType(dict(interface.optional_inputs))
        self.outputs: Mapping[str, Any] = MappingProxyType(dict(variants.outputs))
        self.carried: Mapping[str, Any] = MappingProxyType(
            {name: whole.inputs[name] for name in whole.carried}
        )
        self._variants, self._runtime = variants, variants.runtime
        self._signature = Signature(self._runtime.handles, interface, list(self.outputs))
        self._stateless_runs = itertools.count(1)
        self._runtime.adopt(self)

    @property
    def has_devices(self) -> bool:
        """False once a device that the model cannot do without has been lost."""
        routers = self._variants.routers
        if routers:
            return any(router.can_run() for router in routers)
        return any(d not in self._runtime.context.health.lost for d in self._runtime.named)

    def new_state(self, initial: Mapping[str, Any] | None = None) -> "State":
        """A state for `run`, which starts from `initial`, the file's own values, or zeros.

        An axis that the model lengthens starts empty. Another open axis follows the first run.
        """
        return self._carried_inputs.new_state(initial)

    def close(self) -> None:
        """Frees the model's memory once its running requests end. It does not wait for them."""
        self._variants.close()

    @cached_property
    def _carried_inputs(self) -> "CarriedInputs":
        from flowengine.state import CarriedInputs  # which most models do not need

        return CarriedInputs(self._variants)

    def _turn(self, state: object) -> "Turn":
        """For a run that has a state, or whose model carries something."""
        if state is None:
            state = self.new_state()
            carry = self._variants.options.carry
            if next(self._stateless_runs) == 2 and carry != {}:
                advice = "" if carry else ". If that is meant, load it with carry={}"
                warnings.warn(
                    f"the model carries {listed(self.carried)} from run to run, but these runs "
                    f"each start from the beginning: pass state=model.new_state(){advice}",
                    stacklevel=3,
                )
        return self._carried_inputs.turn(state)

    def _window(self, max_in_flight: int | None, state: object) -> StreamWindow:
        """With a state, an item starts only when the result before it has been taken."""
        window = self._runtime.window(max_in_flight)
        return window if state is None else StreamWindow(1, is_on_demand=True)

    def _form(self, shapes: Shapes) -> Form:
        """A carried input that is left out has the shape with which it starts."""
        if self.carried and isinstance(shapes, Mapping | None):
            shapes = dict(shapes or {})
            held = {
                name: as_shape(name, shapes.pop(name)) for name in [*shapes] if name in self.carried
            }
            others = form_of(self._interface, shapes).shapes
            shapes |= self._carried_inputs.shapes(held, others)
        return form_of(self._variants.interface, shapes)

    def _preparation(self, shapes: Shapes, measure: bool) -> tuple[Work, Steps[None]]:
        def prepare(router: Router, sizes: Sizes, cancellation: Cancellation) -> None:
            router.placer.finish(sizes, cancellation)
            if measure:
                route, _ = router.choose(sizes, None, 0)
                router.placer.measure(route.schedule, sizes, cancellation)

        return self._work(shapes, prepare)

    def _plan(self, shapes: Shapes) -> "Plan":
        def plan(router: Router, sizes: Sizes, cancellation: Cancellation) -> "Plan":
            router.prepare(sizes, ORDINARY, cancellation)
            route, _ = router.choose(sizes, None, 0)
            return router.describer(route.planner.plan(sizes))()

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
        tag: object,
        turn: "Turn | None",
        retry: Retry | None,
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
        earlier, timeout, squeezed = retry or (None, timeout, ())
        request = Request(
            self._runtime.context,
            variants.label,
            float(priority),
            timeout,
            None if tag is None else str(tag),
            leases,
            variants.require_open,
            earlier,
        )

        key = (squeezed, key) if squeezed else key
        if not turn and (usual := variants.usual(key)):  # as `_life`, a few microseconds sooner
            (variant, sizes), router = usual
            leases.append(variant.lease)
            tensors = signature.tensors(inputs, into, keep_on_device, variant.outputs, leases)
            return request, life(request, router, sizes, tensors)
        return request, self._life(
            request, leases, names, squeezed, key, inputs, into, keep_on_device, turn
        )

    def _life(
        self,
        request: Request,
        leases: list[Lease],
        names: Given,
        squeezed: Squeezed,
        key: Hashable,
        inputs: dict[str, Data],
        into: Any,
        keep_on_device: bool,
        turn: "Turn | None",
    ) -> Steps[Outputs]:
        """A request's life, after finding its variant and before joining its outputs' parts."""
        held: Mapping[str, Sequence[int]] = {}
        if turn:
            held = yield from turn.wait(request, inputs)
            names, key = turn.given + names, (key, *held.values())
        if usual := self._variants.usual(key):
            (variant, sizes), router = usual
            leases.append(variant.lease)
        else:
            form = Form(names, {**held, **{n: x.shape for n, x in inputs.items()}}, squeezed)
            (variant, sizes), router = yield from self._variants.acquire(request, leases, form, key)
        carried = turn.tensors(variant, held) if turn else None
        tensors = self._signature.tensors(
            inputs, into, keep_on_device, variant.outputs, leases, carried
        )
        outputs = yield from life(request, router, sizes, tensors)
        variant.has_answered = True
        return outputs if variant.gives_numbers else joined(outputs, variant.outputs)

    def _failed(self, request: Request | None, error: BaseException) -> None:
        """Records how a run ended, and makes an error of the engine's own name the model."""
        if request:
            is_stopped = isinstance(error, TimeoutError) or not isinstance(error, Exception)
            request.record("cancelled" if is_stopped else "failed")
        is_own = isinstance(error, FlowError) or type(error) is TimeoutError
        if is_own and len(error.args) == 1 and self.name != UNNAMED:
            error.args = (f"{error.args[0]} (in model {self.name!r})",)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {dict(self.inputs)} -> {dict(self.outputs)}>"
