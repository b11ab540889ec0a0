"""Turns the name of a placement policy into a model's placements, once its costs are known."""

from flowengine.schedulers.formatting import format_seconds
from flowengine.schedulers.placement.candidates import Placement
from flowengine.schedulers.placement.latency import fastest_timetable, place_for_latency
from flowengine.schedulers.placement.pipeline import place_in_stages
from flowengine.schedulers.placement.timetable import CostTable, Timetable

# `auto` splits a request between devices only if that is predicted to take less than this share of
# the best single device's time. The margin allows for errors in the cost model.
_WORTH_SPLITTING = 0.9


def placements_for(policy: str, table: CostTable) -> list[Placement]:
    """The placements that requests may be routed to.

    `latency` and `pipeline` give one. `replicas` gives one for each device, and `auto` adds a
    placement that splits the model if that is clearly faster.
    """
    if policy == "latency":
        return [place_for_latency(table, fastest_timetable(table), policy)]
    if policy == "pipeline":
        return [place_in_stages(table)]

    candidates, workloads = table.candidates, table.workloads
    alone = {
        device: Timetable.of(table, candidates.all_on(device), workloads)
        for device in candidates.rivals
    }
    times = ", ".join(f"{format_seconds(each.makespan)} on {d.name}" for d, each in alone.items())
    reason = f"a request goes where it will end first; with no queue it takes {times}"
    placements = [candidates.preferring(device, policy, reason) for device in alone]
    if policy == "auto":
        split = fastest_timetable(table)
        margin = 1 if all(device.is_simulated for device in alone) else _WORTH_SPLITTING
        if split.makespan < margin * min(each.makespan for each in alone.values()):
            placements.append(place_for_latency(table, split, policy))
    return placements
