"""The `pipeline` policy: a stage for each device, cut so that the slowest is as quick as can be.

Stages are runs of the model's own order. A stage's copies overlap its computing, so it is as slow
as the slowest of the three. Launches overlap the request before, but they keep one of our threads
busy, and so count against a device that computes on those.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from flowengine.devices.device import Device
from flowengine.ops.graph import Value, Workload
from flowengine.ops.types import Array
from flowengine.schedulers.placement.candidates import Placement
from flowengine.schedulers.placement.costs import format_seconds
from flowengine.schedulers.placement.timetable import Problem

_ORDERS = 24  # of the devices, which is all of them for up to four


def place_in_stages(problem: Problem) -> Placement:
    options, workloads = problem.options, problem.workloads
    orders = itertools.permutations(options.rivals, min(len(options.rivals), len(workloads)))
    candidates = [(*_best_cuts(problem, o), o) for o in itertools.islice(orders, _ORDERS)]
    _, cuts, devices = min(candidates, key=lambda candidate: candidate[0])
    assigned: dict[Workload, Device] = {}
    reasons: dict[Workload, str] = {}
    for number, (device, (first, end)) in enumerate(
        zip(devices, itertools.pairwise(cuts), strict=True)
    ):
        stage = {workload: options.nearest(workload, device) for workload in workloads[first:end]}
        seconds = sum(problem.seconds[workload][each] for workload, each in stage.items())
        reason = f"in stage {number + 1} of {len(devices)}, which takes {format_seconds(seconds)}"
        assigned |= stage
        reasons |= dict.fromkeys(stage, reason)
    return replace(options.placement("pipeline", assigned, reasons.__getitem__), is_staged=True)


def _best_cuts(problem: Problem, devices: Sequence[Device]) -> tuple[float, list[int]]:
    """The slowest stage's seconds, and the positions at which the stages start and end."""
    count = len(problem.workloads)
    slowest = np.r_[0, np.full(count, np.inf)]  # of the stages so far, if they end at each position
    starts = []
    for device in devices:
        forced = sum(s.get(device, 0) for s in problem.seconds.values() if len(s) == 1)
        if device.uses_our_threads:
            forced += sum(map(problem.costs.launch, devices))
        own = [s.get(device, 0) * (len(s) > 1) for s in problem.seconds.values()]
        totals, copies = np.r_[0, np.cumsum(own)], _copies_at_cuts(problem, device)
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


def _copies_at_cuts(problem: Problem, device: Device) -> Array:
    """For each position, the seconds in which the device copies what is live there."""
    positions = {workload: number for number, workload in enumerate(problem.workloads)}
    last: dict[Value, int] = {
        v: positions[w] for w, values in problem.reads.items() for v in values
    }
    last |= {value: len(positions) for value in problem.outputs if not value.is_constant}
    seconds = np.zeros(len(positions) + 1)
    for value, end in last.items():
        born = positions.get(value.producer, -1) if value.producer else -1
        seconds[born + 1 : end + 1] += problem.copy(value, device)
    return seconds
