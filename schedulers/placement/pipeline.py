"""The `pipeline` policy: one stage for each device, cut to minimise the slowest stage's time.

A stage is a run of consecutive workloads in the model's own order. Its uploads, computing and
downloads overlap, so its time is the longest of the three. Launches overlap the previous request,
but they occupy one of the engine's threads, so they count against a device that computes on those.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from flowengine.devices.device import Device
from flowengine.ops.graph import Value, Workload
from flowengine.ops.types import Array
from flowengine.schedulers.formatting import format_seconds
from flowengine.schedulers.placement.candidates import Placement
from flowengine.schedulers.placement.timetable import CostTable

_ORDERS = 24  # orders of the devices that are tried: every one, for up to four devices


def place_in_stages(table: CostTable) -> Placement:
    candidates, workloads = table.candidates, table.workloads
    orders = itertools.permutations(candidates.rivals, min(len(candidates.rivals), len(workloads)))
    splits = [(*_best_cuts(table, o), o) for o in itertools.islice(orders, _ORDERS)]
    _, cuts, devices = min(splits, key=lambda split: split[0])
    assigned: dict[Workload, Device] = {}
    reasons: dict[Workload, str] = {}
    for number, (device, (first, end)) in enumerate(
        zip(devices, itertools.pairwise(cuts), strict=True)
    ):
        stage = {
            workload: candidates.nearest(workload, device) for workload in workloads[first:end]
        }
        seconds = sum(table.seconds[workload][each] for workload, each in stage.items())
        reason = f"in stage {number + 1} of {len(devices)}, which takes {format_seconds(seconds)}"
        assigned |= stage
        reasons |= dict.fromkeys(stage, reason)
    return candidates.placement("pipeline", assigned, reasons.__getitem__)._replace(is_staged=True)


def _best_cuts(table: CostTable, devices: Sequence[Device]) -> tuple[float, list[int]]:
    """The best cuts for devices in this order, found by dynamic programming.

    Returns the slowest stage's seconds, and the positions at which the stages start and end.
    """
    count = len(table.workloads)
    slowest = np.r_[0, np.full(count, np.inf)]  # of the stages so far, if they end at each position
    starts = []
    for device in devices:
        forced = sum(s.get(device, 0) for s in table.seconds.values() if len(s) == 1)
        if device.uses_our_threads:
            forced += sum(map(table.costs.launch, devices))
        own = [s.get(device, 0) * (len(s) > 1) for s in table.seconds.values()]
        totals, copies = np.r_[0, np.cumsum(own)], _copies_at_cuts(table, device)
        before, slowest = np.maximum(slowest, copies), np.full(count + 1, np.inf)
        starts.append(np.zeros(count + 1, int))
        for end in range(1, count + 1):
            times = np.maximum(before[:end], totals[end] - totals[:end] + forced)
            starts[-1][end] = times.argmin()
            slowest[end] = max(times.min(), copies[end])
    cuts = [count]
    for start in reversed(starts):
        cuts.insert(0, int(start[cuts[0]]))
    return float(slowest[count]), cuts


def _copies_at_cuts(table: CostTable, device: Device) -> Array:
    """For each possible cut, the seconds that the device takes to copy the tensors live there."""
    positions = {workload: number for number, workload in enumerate(table.workloads)}
    last: dict[Value, int] = {v: positions[w] for w, values in table.reads.items() for v in values}
    last |= {value: len(positions) for value in table.outputs if not value.is_constant}
    seconds = np.zeros(len(positions) + 1)
    for value, end in last.items():
        born = positions.get(value.producer, -1) if value.producer else -1
        seconds[born + 1 : end + 1] += table.copy(value, device)
    return seconds
