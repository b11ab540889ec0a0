"""Describes all the arenas of a request: those of each stage, and of each body's stages."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from flowengine.ops.control import ControlOp
from flowengine.ops.graph import Workload
from flowengine.ops.inline import flattened
from flowengine.schedulers.inspection.stage_plans import GraphPlan
from flowengine.schedulers.planning.arena import Layout
from flowengine.schedulers.planning.lifetimes import Use
from flowengine.schedulers.planning.plan import StagePlan
from flowengine.schedulers.planning.stages import Segment

# For each workload of a body, its outermost If or Loop and its position in that node's `inner`.
Positions = Mapping[Workload, tuple[str, int]]


def describe_arenas(
    graph: GraphPlan, positions: Positions, within: str | None = None
) -> Iterator[dict[str, Any]]:
    for plan in graph.stages:
        for device, layout in plan.layouts.items():
            if layout.nbytes and layout.spans:
                place = {"device": device.name, "within": within, "stage": plan.depth}
                yield place | _arena(plan, layout, positions)
    for node in graph.costs.candidates.graph.workloads:
        for body in node.op.bodies if isinstance(node.op, ControlOp) else ():
            yield from describe_arenas(graph.bodies[body], positions, node.name)


def most_held(graph: GraphPlan) -> Counter[str]:
    """The most bytes of arenas that a request holds at once, on each device.

    It keeps each stage's arenas to its end, and a body's only while that body runs.
    """
    held, most = Counter[str](), Counter[str]()
    for plan in graph.stages:
        held.update({d.name: layout.nbytes for d, layout in plan.layouts.items() if layout.spans})
        most |= held
        for node in plan.stage.deferred:
            for body in node.op.bodies if isinstance(node.op, ControlOp) else ():
                most |= held + most_held(graph.bodies[body])
    return most


def _arena(plan: StagePlan, layout: Layout, positions: Positions) -> dict[str, Any]:
    """Lives are counted in the steps that use the arena, including those inside an inlined node."""
    uses = sorted({use for slot in layout.spans for use in slot.uses})
    numbers = {use: number for number, use in enumerate(uses)}
    steps = [_step_at(plan, use, positions) for use in uses]
    peak, most_live = layout.peak()
    tensors = []
    for slot, (start, end) in layout.spans.items():
        first, last = numbers[slot.uses[0]], numbers[slot.uses[-1]]
        writer = steps[first][1] or slot.value.producer
        node, inner = positions.get(writer, (writer.name, None)) if writer else (None, None)
        tensors.append(
            {
                "name": slot.value.name,
                "dtype": str(slot.value.type.stored),
                "shape": list(slot.value.type.shape_at(plan.sizes)),
                "workload": node,
                "inner": inner,
                **{"offset": start, "bytes": end - start, "first": first, "last": last},
            }
        )
    return {
        "arena": layout.nbytes,
        "lower_bound": most_live,
        "unshared": layout.unshared,
        "steps": [name for name, _ in steps],
        "peak": numbers.get(peak, 0),
        "tensors": tensors,
    }


def _step_at(plan: StagePlan, use: Use, positions: Positions) -> tuple[str, Workload | None]:
    """What happens at that moment: its name, and its workload unless it is a copy or the end."""
    if use.step == len(plan.stage.steps):
        return "the end of the stage", None
    step = plan.stage.steps[use.step]
    if not isinstance(step, Segment):
        return f"copying {step.value.name}", None
    outer = step.workloads[use.position]
    inner = list(flattened([outer]))[use.inner]
    return inner.name, inner if inner in positions else outer
