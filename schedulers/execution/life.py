"""The life of a request: admission, a route, and then for each stage its memory and its tasks.

It is written once, as a generator of the effects in effects.py, for both drivers. It gives nothing
back on failure: the driver ends the `Request`, which does.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from flowengine.devices.device import Device
from flowengine.devices.errors import DeviceError
from flowengine.devices.memory.buffers import Data
from flowengine.devices.memory.pool import Lease
from flowengine.devices.memory.reservation import BufferSpec, Demand
from flowengine.devices.sync.wait import Wait
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import Array
from flowengine.schedulers.execution import rerouting, tasks
from flowengine.schedulers.execution.effects import Call, OnThread, Steps
from flowengine.schedulers.execution.port_binding import PortBinding, Tensors
from flowengine.schedulers.execution.request import GraphRun, Request
from flowengine.schedulers.execution.waits import wait_for_slot, waiting
from flowengine.schedulers.routing.router import Booking, Router

if TYPE_CHECKING:
    from flowengine.ops.control import Run


class DeviceOutput(NamedTuple):
    """An output that stays on its device, and counts against the budget until the lease ends."""

    data: Data
    device: Device
    lease: Lease


# Arrays, or else a DeviceOutput each. Those that went into the caller's memory are left out.
Outputs: TypeAlias = dict[str, Any]
_MEMORY = "memory", "host", "memory"
_NO_KEY = -1  # for bytes that are counted, and need no buffer


def life(
    request: Request,
    router: Router,
    sizes: Sizes,
    tensors: Tensors,
    outer: GraphRun | None = None,
    host_bytes: int = 0,
) -> Steps[Outputs]:
    """Runs a request's model, or within an `outer` run one body of an If or a Loop.

    Until it is admitted a request holds no memory, no route, and in async code no thread.
    `host_bytes` are in results of deferred nodes. The next claim counts them.
    """
    engine, cancellation = request.engine, request.cancellation
    if not outer:
        request.begin()
        if request.callers:
            request.join_callers()
    run = GraphRun(request, router, sizes, outer)
    reservation, budget = run.reservation, engine.budget
    # One that is a part of another would wait for a slot that its own caller holds.
    if not reservation.outer and (wait := engine.admission.try_enter(request.context)):
        yield from wait_for_slot(request, run, engine.admission, request.context, wait)

    if engine.backlog or engine.health.lost:
        route, forecast = yield from _choose_route(request, run, tensors)
    else:  # an engine of one working device has no choice
        route, forecast = router.placer.routes[0], None
    run.route = route
    plan, binding = route.planner.plan(sizes), None
    if engine.tracer.is_on and not outer:
        engine.tracer.record_plan(request.label.number, router.describer(plan))
    reservation.claims_again = bool(plan.stage.deferred)

    while True:
        binding = PortBinding.of(plan, tensors, binding)
        demand = binding.demand
        if host_bytes:
            results = BufferSpec(_NO_KEY, plan.schedule.host.memory, host_bytes, False, exists=True)
            demand = Demand([*demand.needs, results])
        try:
            if wait := budget.try_claim(reservation, demand, cancellation):
                again = partial(budget.try_claim, reservation, demand, cancellation)
                admitted = engine.admission.holder_numbers()
                yield from waiting(request, run, wait, again, _MEMORY, partial(tuple, admitted))
        except DeviceError as error:
            yield Call(partial(rerouting.after_failure, request, run, plan.schedule.devices, error))
            raise
        binding.share(tensors, reservation.buffers)

        yield from tasks.run_stage(request, run, binding.tasks(plan, tensors))
        if not plan.stage.deferred:
            break
        from flowengine.schedulers.execution import deferred  # which most models do not need

        steps = deferred.run_deferred(plan, reservation.buffers, partial(_run_body, request, run))
        needs_thread = not (engine.has_simulation or deferred.is_quick(plan))
        sizes, host_bytes = (yield OnThread(steps)) if needs_thread else (yield from steps)
        plan, run.sizes = route.planner.plan(sizes, plan), sizes

    if forecast and run.busy:
        router.learn(route, forecast, run.busy)
    outputs: Outputs = {}  # they share memory with no input, no constant and no other output
    for result in binding.results:
        buffer = reservation.buffers[result.key]
        outputs[result.name] = data = buffer.data(result.shape, result.dtype)
        if tensors.keep_on_device:
            lease = budget.keep(reservation, result.device.memory, buffer.nbytes)
            outputs[result.name] = DeviceOutput(data, result.device, lease)
    if carried := tensors.carried:
        carried.output_shapes = plan.output_shapes
        for (memory, _), keys in binding.next_values.items():
            nbytes = 0
            for name, key in keys.items():
                buffer = carried.new_buffers[name] = reservation.buffers[key]
                nbytes += buffer.nbytes
            lease = budget.keep(reservation, memory, nbytes)
            for name in keys:
                carried.new_leases[name] = lease
    if outer:  # which goes on, and may need the memory
        run.settle()
        request.runs.remove(run)
    return outputs


def _choose_route(request: Request, run: GraphRun, tensors: Tensors) -> Steps[Booking]:
    router, sizes, reservation = run.router, run.sizes, run.reservation
    if not router.is_ready_for(sizes):
        yield Call(
            partial(
                router.prepare, sizes, reservation.rank, request.cancellation, reservation.outer
            )
        )
    state = tensors.carried.on_devices if tensors.carried and request.engine.backlog else {}
    given = tensors.inputs, tensors.into, state
    route, forecast = router.choose(sizes, run, request.priority, given, request.avoided)
    if forecast:
        run.busy = {}
    return route, forecast


def _run_body(request: Request, outer: GraphRun, asked: "Run", sizes: Sizes) -> Steps[list[Array]]:
    if request.engine.has_simulation:  # so this may be an event loop, which other tasks need too
        yield Wait(seconds=0)
    request.cancellation.check()
    inputs: Mapping[str, Data] = dict(zip(asked.body.inputs, asked.inputs, strict=True))
    router, tensors = outer.router.bodies[asked.body], Tensors(inputs, {}, False)
    outputs = yield from life(request, router, sizes, tensors, outer, asked.kept)
    return [outputs[name] for name in asked.body.outputs]
