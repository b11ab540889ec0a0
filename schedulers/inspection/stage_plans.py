"""Finds the plans that follow a model's first stage: its later stages, and its bodies' stages.

Where data decides their sizes, they are those of the largest recent request that got so far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from flowengine.devices.device import Device
from flowengine.ops.control import ControlOp
from flowengine.ops.conv_chain import ConvChain
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Body, Workload
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Sizes, names_in
from flowengine.schedulers.placement.timetable import CostTable
from flowengine.schedulers.planning.plan import Planner, StagePlan


class GraphPlanners(NamedTuple):
    """Where the plans and the predicted times of a model, or of one body, come from."""

    planners: Sequence[Planner]  # one for each route. A body may have none until it has run
    costs: Callable[[Sizes], CostTable]
    bodies: Mapping[Body, GraphPlanners]  # of the Ifs and Loops that the host runs
    in_int16: Callable[[], set[tuple[Workload, Device]]]


class GraphPlan(NamedTuple):
    """The plans of a model or a body, for as many of its stages as have known sizes."""

    stages: list[StagePlan]
    costs: CostTable
    bodies: dict[Body, GraphPlan]
    in_int16: set[tuple[Workload, Device]]

    def rounding(self, workload: Workload, device: Device | None) -> dict[str, Any]:
        """What precision="fast" has made of a product, under the keys of `plan.to_dict()`."""
        op = workload.op
        if not (
            isinstance(op, Conv | ConvChain | MatMul) and (op.allow_16_bits or op.is_sensitive)
        ):
            return {"multiplies_in": None, "is_sensitive": False}
        factors = "int16" if (workload, device) in self.in_int16 else "float32"
        return {"multiplies_in": factors, "is_sensitive": op.is_sensitive}

    @property
    def is_complete(self) -> bool:
        has_all = bool(self.stages) and not self.stages[-1].stage.deferred
        return has_all and all(body.is_complete for body in self.bodies.values())


def plan_of_model(first: StagePlan, source: GraphPlanners) -> GraphPlan:
    stages = _from_stage(first, source)
    return _with_bodies(stages, source.costs(first.sizes), source)


def _with_bodies(stages: list[StagePlan], costs: CostTable, source: GraphPlanners) -> GraphPlan:
    sizes = stages[-1].sizes if stages else {}
    bodies = {
        body: _plan_of_body(workload, body, sizes, source.bodies[body])
        for workload in costs.candidates.graph.workloads
        if isinstance(workload.op, ControlOp)
        for body in workload.op.bodies
    }
    return GraphPlan(stages, costs, bodies, source.in_int16())


def _plan_of_body(node: Workload, body: Body, outer: Sizes, source: GraphPlanners) -> GraphPlan:
    sizes = {name: outer[name] for name in sorted(node.op.size_names) if name in outer}
    first = _largest(source.planners, 0, sizes)
    needed = node.op.size_names | names_in(tuple(x.dims for x in body.inputs.values()))
    if first is None and source.planners and needed <= sizes.keys():
        with suppress(InputError):  # a branch may not fit these sizes, and is then never taken
            first = source.planners[0].plan(sizes)
    stages = _from_stage(first, source) if first else []
    return _with_bodies(stages, source.costs(stages[-1].sizes if stages else sizes), source)


def _from_stage(first: StagePlan, source: GraphPlanners) -> list[StagePlan]:
    planners = [each for each in source.planners if each.schedule is first.schedule]
    stages = [first]
    while (last := stages[-1]).stage.deferred:
        following = _largest(planners, last.depth + 1, last.sizes)
        ops = (workload.op for workload in last.stage.deferred)
        needs_data = any(isinstance(op, DeferredOp) and op.defines for op in ops)
        if planners and not (following or needs_data):
            with suppress(InputError):
                following = planners[0].plan(last.sizes, last)
        if following is None:
            break
        stages.append(following)
    return stages


def _largest(planners: Iterable[Planner], depth: int, sizes: Sizes) -> StagePlan | None:
    """Of the plans that requests have needed for this stage, and that agree with `sizes`."""
    plans = (
        plan
        for planner in planners
        for plan in planner.recent_plans()
        if plan.depth == depth and sizes.items() <= plan.sizes.items()
    )
    return max(plans, key=_extent, default=None)


def _extent(plan: StagePlan) -> tuple[int, int]:
    return sum(each.unshared for each in plan.layouts.values()), sum(plan.sizes.values())
