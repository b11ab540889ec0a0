"""Describes the workloads inside Ifs and Loops, whether those are inlined or run by the host."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flowengine.devices.device import Device
from flowengine.ops.control import ControlOp
from flowengine.ops.graph import Workload
from flowengine.ops.inline import InlinedControl
from flowengine.ops.sizes import Dim, Sizes, evaluate, names_in
from flowengine.schedulers.inspection.stage_plans import GraphPlan
from flowengine.schedulers.placement.candidates import Candidates

_READS_DATA = "it reads a shape from data"
_INLINED = "its device runs its bodies with no help from the host"
_WITH_BODY = "placed with its body"


class Inner(NamedTuple):
    """A workload of a body."""

    workload: Workload
    within: Workload  # the nearest If or Loop around it
    graph: GraphPlan  # of the model or body in which it is placed
    placed: Workload  # itself, or the inlined node that it is placed with


def known(dim: Dim, sizes: Sizes) -> int | None:
    return evaluate(dim, sizes) if names_in(dim) <= sizes.keys() else None


def inner_workloads(node: Workload, graph: GraphPlan) -> Iterator[Inner]:
    """Those of a nested If or Loop follow that node."""
    if isinstance(node.op, InlinedControl):
        around: list[Workload] = []  # a nested node, once for each of its workloads still to come
        for each in node.op.body_workloads:
            yield Inner(each, around.pop() if around else node, graph, node)
            if isinstance(each.op, ControlOp):
                around += [each] * sum(len(body.workloads) for body in each.op.bodies)
    for body in node.op.bodies if isinstance(node.op, ControlOp) else ():
        for each in body.workloads:
            yield Inner(each, node, graph.bodies[body], each)
            yield from inner_workloads(each, graph.bodies[body])


def describe_inner(members: Sequence[Inner]) -> list[dict[str, Any]]:
    """They refer to each other by position, since two bodies may use the same name."""
    positions = {member.workload: number for number, member in enumerate(members)}
    described = []
    for workload, within, graph, placed in members:
        sizes, device = graph.stages[-1].sizes if graph.stages else {}, _device(placed, graph)
        types = ([v.type for v in values] for values in (workload.inputs, workload.outputs))
        costs = graph.costs.costs
        timed = None if workload.is_view or isinstance(workload.op, ControlOp) else device
        producers = (value.producer for value in workload.inputs if value.producer is not within)
        described.append(
            {
                **choice(placed, graph.costs.candidates),
                **({} if placed is workload else {"reason": _WITH_BODY}),
                "name": workload.name,
                "op": workload.op.name,
                "device": device.name if device else "host",
                "within": positions.get(within),
                "after": sorted({positions[each] for each in producers if each in positions}),
                "sources": list(workload.sources),
                "shape": [known(dim, sizes) for y in workload.outputs[:1] for dim in y.dims],
                **graph.rounding(workload, device),
                "operations": known(workload.op.cost(*types), sizes) if timed else 0,
                "seconds": costs.seconds(workload, timed, graph.costs.sizes) if timed else 0.0,
                "is_measured": not timed or costs.is_measured(workload, timed),
            }
        )
    return described


def choice(workload: Workload, candidates: Candidates) -> dict[str, Any]:
    """What is settled about a deferred node or a body's workload before a request gets there."""
    if workload in candidates.devices:
        devices, is_fallback = candidates.devices[workload], candidates.is_fallback(workload)
        usual = _INLINED if isinstance(workload.op, InlinedControl) else _WITH_BODY
        reason = candidates.forced(workload) or usual
    else:
        devices, is_fallback = [], False
        reason = "it runs graphs of its own" if isinstance(workload.op, ControlOp) else _READS_DATA
    return {
        "name": workload.name,
        "op": workload.op.name,
        "devices": [device.name for device in devices] or ["host"],
        "reason": reason,
        "is_fallback": is_fallback,
    }


def _device(workload: Workload, graph: GraphPlan) -> Device | None:
    """None for a deferred node. A body that has no plan yet is shown on its first device."""
    if workload not in graph.costs.candidates.devices:
        return None
    if graph.stages:
        return graph.stages[0].schedule.placement.choices[workload].device
    return graph.costs.candidates.nearest(workload, None)
