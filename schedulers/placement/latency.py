"""The `latency` policy: the placement with which a single request finishes soonest.

It starts from HEFT (heterogeneous earliest finish time), which takes the workloads in order of the
longest path that follows them, and gives each to the device on which it would finish first. HEFT
ignores the cost of copying a result back over a slow link, so running everything on one device is
tried as well. A local search then improves these placements, best first, by moving single workloads
and whole chains to other devices.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping

from flowengine.devices.device import Device
from flowengine.ops.graph import Value, Workload
from flowengine.schedulers.formatting import format_seconds
from flowengine.schedulers.placement.candidates import Placement
from flowengine.schedulers.placement.timetable import CostTable, Timetable

_EFFORT = 20_000  # workloads that the local search may place in all: about a quarter of a second


def fastest_timetable(table: CostTable) -> Timetable:
    """The timetable with the shortest makespan that HEFT and the local search find."""

    def timetable(assigned: Mapping[Workload, Device]) -> Timetable:
        order = _by_upward_rank(
            table,
            lambda w: table.seconds[w][assigned[w]],
            lambda value, a, b: table.crossing(value, assigned[a], assigned[b]),
        )
        return Timetable.of(table, assigned, order)

    candidates = table.candidates
    alone = [timetable(candidates.all_on(device)) for device in candidates.rivals]
    starts = sorted([*alone, _heft(table)], key=lambda each: each.makespan)
    trials, results = iter(range(_EFFORT // len(table.workloads))), []
    for best in starts:
        is_improving = True
        while is_improving:
            is_improving = False
            for move, _ in zip(_moves(table, best.assigned), trials, strict=False):
                trial = timetable(best.assigned | move)
                if trial.makespan < best.makespan * (1 - 1e-9):
                    best, is_improving = trial, True
        results.append(best)
    return min(results, key=lambda each: each.makespan)


def place_for_latency(table: CostTable, timetable: Timetable, policy: str) -> Placement:
    """Turns a timetable into a placement, with a reason for each workload's device."""
    starts, is_split = timetable.starts, len(set(timetable.assigned.values())) > 1

    def reason(workload: Workload) -> str:
        times = ", ".join(
            f"{format_seconds(s)} on {d.name}" for d, s in table.seconds[workload].items()
        )
        why = "the request ends soonest with it here" if is_split else "no split would be faster"
        return f"{why}; it takes {times}"

    return table.candidates.placement(
        policy, timetable.assigned, reason, starts if is_split else None
    )


def _heft(table: CostTable) -> Timetable:
    def crossing(value: Value, a: Workload, b: Workload) -> float:
        pairs = itertools.product(table.seconds[a], table.seconds[b])
        return statistics.fmean(table.crossing(value, *pair) for pair in pairs)

    timetable = Timetable(table)
    order = _by_upward_rank(table, lambda w: statistics.fmean(table.seconds[w].values()), crossing)
    for workload in order:
        ends = {device: timetable.end_on(workload, device) for device in table.seconds[workload]}
        timetable.add(workload, min(ends, key=ends.__getitem__))
    return timetable


def _by_upward_rank(
    table: CostTable,
    seconds: Callable[[Workload], float],
    crossing: Callable[[Value, Workload, Workload], float],
) -> list[Workload]:
    """Sorts by the longest path to the end, longest first. Ties keep their topological order."""
    remains: dict[Workload, float] = {}
    for workload in reversed(table.workloads):
        ways = (crossing(v, workload, r) + remains[r] for v, r in table.readers[workload])
        remains[workload] = seconds(workload) + max(ways, default=0)
    return sorted(table.workloads, key=lambda workload: -remains[workload])


def _moves(
    table: CostTable, assigned: Mapping[Workload, Device]
) -> Iterator[dict[Workload, Device]]:
    """The changes that the local search tries: moving a chain or a workload, then swapping two.

    Chains come first, because a large model uses up `_EFFORT` after only a few trials.
    """
    chains: dict[Workload, list[Workload]] = {}
    for workload in table.workloads:
        producers = [v.producer for v in table.reads[workload] if v.producer in chains]
        before = producers[0] if len(producers) == 1 else None
        chains[workload] = chains[before] if before and len(table.readers[before]) == 1 else []
        chains[workload].append(workload)
    groups = [chain for workload, chain in chains.items() if chain[0] is workload]
    groups += [[workload] for workload, chain in chains.items() if len(chain) > 1]

    def moved(group: list[Workload], device: Device) -> dict[Workload, Device]:
        return {workload: device for workload in group if device in table.seconds[workload]}

    for group, device in itertools.product(groups, table.candidates.rivals):
        if any(assigned[workload] is not device for workload in moved(group, device)):
            yield moved(group, device)
    for a, b in itertools.combinations(groups, 2):
        if assigned[a[0]] is not assigned[b[0]]:
            yield moved(a, assigned[b[0]]) | moved(b, assigned[a[0]])
