"""Decides which device runs each workload, and records why."""

from collections.abc import Sequence
from typing import NamedTuple

from flowengine.devices.device import Device
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.graph import Graph, Workload
from flowengine.ops.op import DeferredOp


class Placement(NamedTuple):
    device: Device
    reason: str


def place_in_order(graph: Graph, devices: Sequence[Device]) -> dict[Workload, Placement]:
    """Each workload goes to its pin, or else to the first device that supports it.

    Deferred workloads get no device: the executor reads their values on the host.
    """
    placements: dict[Workload, Placement] = {}
    problems = []
    for workload in graph.workloads:
        if isinstance(workload.op, DeferredOp):
            continue
        producer = workload.inputs[0].producer if workload.is_view else None
        if workload.pin is None and producer in placements:
            placements[workload] = Placement(placements[producer].device, "a view of its input")
            continue
        refusals: list[str] = []
        for device in devices:
            if workload.pin not in (None, device.name):
                continue
            if (refusal := device.refusal(workload)) is None:
                usual = "pinned" if workload.pin else "the first device that supports it"
                placements[workload] = Placement(device, "; ".join(refusals) or usual)
                break
            refusals.append(f"{device.name} has {refusal}")
        else:
            pinned = f" is pinned to {workload.pin}" if workload.pin else ""
            why = "; ".join(refusals) or "fallback=False rules that out"
            problems.append(f"  {workload.name!r}{pinned}: {why}")
    if problems:
        raise UnsupportedError("\n".join(["no allowed device can run these nodes:", *problems]))
    return placements
