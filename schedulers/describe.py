"""A plan as plain data, and as a networkx DAG."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import networkx as nx

from flowengine.devices.device import Device
from flowengine.ops.sizes import Sizes, evaluate, names_in
from flowengine.schedulers.arena import Layout
from flowengine.schedulers.schedule import Schedule
from flowengine.schedulers.stages import Segment, Transfer


def as_dag(schedule: Schedule) -> nx.DiGraph[Any]:
    """A deferred node follows all the steps of its stage, and precedes all those of the next."""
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


def as_dict(schedule: Schedule, sizes: Sizes, layouts: Mapping[Device, Layout]) -> dict[str, Any]:
    dag = as_dag(schedule)
    numbers = {segment: number for number, segment in enumerate(schedule.segments)}

    def segments_before(node: Any) -> set[int]:
        found = ({numbers[n]} if n in numbers else segments_before(n) for n in dag.pred[node])
        return set[int]().union(*found)

    def transfer(step: Transfer) -> dict[str, Any]:
        nbytes = step.value.type.nbytes
        return {
            "tensor": step.value.name,
            "source": step.source.name if step.source else "host",
            "target": step.target.name if step.target else "host",
            "kind": step.kind,
            "reason": step.reason,
            "bytes": evaluate(nbytes, sizes) if names_in(nbytes) <= sizes.keys() else None,
        }

    def memory(device: Device) -> dict[str, int]:
        layout = layouts.get(device, Layout({}, {}, {}))
        return {
            "arena": layout.nbytes,
            "lower_bound": layout.lower_bound,
            "unshared": layout.unshared,
        }

    used = [device for device, layout in layouts.items() if layout.spans]
    shared = {w: kind for layout in layouts.values() for w, kind in layout.shared.items()}
    return {
        "placement": schedule.placement.policy,
        "workloads": [
            {
                "name": workload.name,
                "op": workload.op.name,
                "device": device.name,
                "reason": reason,
                "sources": list(workload.sources),
                "stored_as": str(workload.outputs[0].type.stored),
                "shares": "view" if workload.is_view else shared.get(workload),
            }
            for workload, (device, reason) in schedule.placement.choices.items()
        ],
        "segments": [
            {
                "device": segment.device.name,
                "workloads": [workload.name for workload in segment.workloads],
                "after": sorted(segments_before(segment)),
            }
            for segment in schedule.segments
        ],
        "transfers": [transfer(step) for step in dag if isinstance(step, Transfer)],
        "deferred": [
            {"name": workload.name, "op": workload.op.name}
            for stage in schedule.stages
            for workload in stage.deferred
        ],
        "memory": {device.name: memory(device) for device in (*schedule.devices, *used)},
    }
