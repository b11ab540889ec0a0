"""A plan as plain data, and as a networkx DAG. Its text, DOT and HTML are made from that data."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flowengine.devices.device import Device
from flowengine.devices.memory.buffers import Memory
from flowengine.ops.conv_chain import ConvChain
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.graph import Value, Workload
from flowengine.ops.inline import InlinedControl
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Dim
from flowengine.schedulers.inspection.arenas import describe_arenas, most_held
from flowengine.schedulers.inspection.bodies import choice, describe_inner, inner_workloads, known
from flowengine.schedulers.inspection.stage_plans import GraphPlan
from flowengine.schedulers.placement.timetable import Timetable
from flowengine.schedulers.planning.schedule import Schedule
from flowengine.schedulers.planning.stages import Segment, Transfer

if TYPE_CHECKING:
    import networkx as nx


def as_dag(schedule: Schedule) -> nx.DiGraph[Any]:
    """A deferred node follows all the steps of its stage, and precedes all those of the next."""
    import networkx as nx

    dag: nx.DiGraph[Any] = nx.DiGraph()
    deciders: list[Any] = []
    for stage in schedule.stages:
        for step in stage.steps:
            dag.add_node(step, kind="segment" if isinstance(step, Segment) else "transfer")
            dag.add_edges_from((earlier, step) for earlier in step.after or deciders)
        last = [step for step in stage.steps if not dag.out_degree(step)]
        for workload in stage.deferred:
            dag.add_node(workload, kind="deferred")
            dag.add_edges_from((earlier, workload) for earlier in last or deciders)
        deciders = list(stage.deferred)
    nx.freeze(dag)
    return dag


class Description:
    """Writes the dict that `Plan.to_dict` returns."""

    def __init__(self, graph: GraphPlan, weights: Mapping[Memory, int]) -> None:
        plan, self._graph, self._table = graph.stages[0], graph, graph.costs
        self._schedule = schedule = plan.schedule
        self._layouts = layouts = plan.layouts
        self._stage, self._sizes = plan.stage, plan.sizes
        self._dag, self._weights = as_dag(schedule), weights
        deferred = filter(_is_decided_by_data, schedule.placement.order)
        self._inner = {node: list(inner_workloads(node, graph)) for node in deferred}
        self._assigned = schedule.placement.assigned
        self._numbers = {segment: number for number, segment in enumerate(schedule.segments)}
        self._shared = {w: kind for each in layouts.values() for w, kind in each.shared.items()}

    def as_dict(self) -> dict[str, Any]:
        schedule = self._schedule
        timetable = Timetable.of(self._table, self._assigned, self._assigned)
        holding = [device for device, layout in self._layouts.items() if layout.spans]
        positions = {
            member.workload: (node.name, number)
            for node, members in self._inner.items()
            for number, member in enumerate(members)
        }
        return {
            "placement": schedule.placement.policy,
            "inputs": [self._end(name, value) for name, value in schedule.inputs.items()],
            "outputs": [self._end(name, value) for name, value in schedule.outputs.items()],
            "workloads": [self._workload(workload) for workload in schedule.placement.choices],
            "segments": [self._segment(segment) for segment in schedule.segments],
            "transfers": [self._transfer(s) for s in self._dag if isinstance(s, Transfer)],
            "deferred": [self._deferred(node) for node in self._inner],
            "memory": {
                device.name: self._memory(device) for device in (*schedule.devices, *holding)
            },
            "weights": {memory.name: nbytes for memory, nbytes in self._weights.items() if nbytes},
            "tensors": self._tensors(),
            "arenas": list(describe_arenas(self._graph, positions)),
            "arena_bytes": dict(most_held(self._graph)),
            "has_all_arenas": self._graph.is_complete,
            "seconds": timetable.makespan,
            "is_measured": all(map(self._is_measured, self._assigned)),
            "critical_path": [workload.name for workload in timetable.critical_path()],
        }

    def _known(self, dim: Dim) -> int | None:
        return known(dim, self._sizes)

    def _shape(self, value: Value) -> list[int | None]:
        return [self._known(dim) for dim in value.dims]

    def _seconds(self, workload: Workload) -> float:
        device = self._assigned.get(workload)
        return self._table.seconds[workload][device] if device else 0.0

    def _is_measured(self, workload: Workload) -> bool:
        """What leaves its data in place has nothing to measure."""
        device, is_view = self._assigned.get(workload), self._shared.get(workload) == "view"
        return not device or is_view or self._table.costs.is_measured(workload, device)

    def _end(self, name: str, value: Value) -> dict[str, Any]:
        return {"name": name, "dtype": str(value.dtype), "shape": self._shape(value)}

    def _workload(self, workload: Workload) -> dict[str, Any]:
        device, reason = self._schedule.placement.choices[workload]
        rounding = self._graph.rounding(workload, device)
        is_rounded = rounding["multiplies_in"] == "int16"
        types = ([v.type for v in values] for values in (workload.inputs, workload.outputs))
        return {
            "name": workload.name,
            "op": workload.op.name,
            "device": device.name,
            "reason": reason,
            "is_fallback": self._table.candidates.is_fallback(workload),
            "sources": list(workload.sources),
            "after": _producers(workload),
            "shape": self._shape(workload.outputs[0]),
            "stored_as": str(workload.outputs[0].type.stored),
            "weights_stored_as": "int16" if is_rounded else _weight_format(workload),
            **rounding,
            "shares": "view" if workload.is_view else self._shared.get(workload),
            "operations": 0 if workload.is_view else self._known(workload.op.cost(*types)),
            "seconds": self._seconds(workload),
            "is_measured": self._is_measured(workload),
        }

    def _deferred(self, workload: Workload) -> dict[str, Any]:
        return {
            **choice(workload, self._table.candidates),
            "after": _producers(workload),
            "sources": list(workload.sources),
            "inner": describe_inner(self._inner[workload]),
        }

    def _segment(self, segment: Segment) -> dict[str, Any]:
        layout, steps = self._layouts.get(segment.device), self._stage.steps
        return {
            "device": segment.device.name,
            "workloads": [workload.name for workload in segment.workloads],
            "after": sorted(self._segments_before(segment)),
            "seconds": sum(map(self._seconds, segment.workloads)),
            "bytes": (layout.most_live(steps.index(segment)) if layout else 0)
            if segment in steps
            else None,
        }

    def _segments_before(self, node: Any) -> set[int]:
        found = (
            {self._numbers[each]} if each in self._numbers else self._segments_before(each)
            for each in self._dag.pred[node]
        )
        return set[int]().union(*found)

    def _transfer(self, step: Transfer) -> dict[str, Any]:
        ends = [end for end in (step.source, step.target) if end]
        return {
            "tensor": step.value.name,
            "source": step.source.name if step.source else "host",
            "target": step.target.name if step.target else "host",
            "kind": step.kind,
            "reason": step.reason,
            "bytes": self._known(step.value.type.nbytes),
            "seconds": sum(self._table.copy(step.value, device) for device in ends),
        }

    def _memory(self, device: Device) -> dict[str, int]:
        layout = self._layouts.get(device)
        figures = (layout.nbytes, layout.most_live(), layout.unshared) if layout else (0, 0, 0)
        return dict(zip(("arena", "lower_bound", "unshared"), figures, strict=True))

    def _tensors(self) -> list[dict[str, Any]]:
        """Their lives are counted in workloads, in the order of the segments."""
        steps = self._stage.steps
        firsts = [0, *itertools.accumulate(len(getattr(s, "workloads", ())) for s in steps)]
        order = [w.name for step in steps if isinstance(step, Segment) for w in step.workloads]
        choices, found = self._schedule.placement.choices, []
        for device, layout in self._layouts.items():
            for slot, (start, end) in layout.spans.items():
                first, last = (
                    min(firsts[use.step] + use.position, len(order) - 1)
                    for use in (slot.uses[0], slot.uses[-1])
                )
                producer = slot.value.producer  # which may be inside an inlined If or Loop
                owner = producer.name if producer and producer in choices else order[first]
                place = {"device": device.name, "offset": start, "bytes": end - start}
                found.append({"workload": owner, **place, "first": first, "last": last})
        return found


def _is_decided_by_data(workload: Workload) -> bool:
    return isinstance(workload.op, DeferredOp | InlinedControl)


def _weight_format(workload: Workload) -> str | None:
    """How a product's constant weights are stored."""
    op = workload.op
    if not (isinstance(op, Conv | ConvChain | MatMul) and workload.inputs[1].storage.is_constant):
        return None
    return str((isinstance(op, MatMul) and op.b_format) or workload.inputs[1].type.stored)


def _producers(workload: Workload) -> list[str]:
    return list(dict.fromkeys(v.producer.name for v in workload.inputs if v.producer))
