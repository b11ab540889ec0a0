"""Which devices may run each workload, and placements that put a reason beside each choice."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

from flowengine.devices.device import Device
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.graph import Body, Graph, Workload
from flowengine.ops.inline import InlinedControl
from flowengine.ops.op import DeferredOp

POLICIES = ("auto", "ordered", "latency", "pipeline", "replicas")


class Choice(NamedTuple):
    """A workload's device, with the reason that the plan shows."""

    device: Device
    reason: str


class Placement(NamedTuple):
    """A device for each workload of a model."""

    policy: str
    order: list[Workload]  # all of them, each after those that it needs
    choices: dict[Workload, Choice]  # for all but the deferred ones, which the host runs
    is_timetabled: bool = False  # whether each device must keep to `order`
    is_staged: bool = False  # whether a device's run in `order` is one segment, whoever waits

    @property
    def assigned(self) -> dict[Workload, Device]:
        """The workloads that compute, in order."""
        return {w: choice.device for w, choice in self.choices.items() if not w.is_view}


class Candidates:
    """The devices that may run each workload: its pin, or the named ones, or else the fallback."""

    def __init__(self, graph: Body, allowed: Sequence[Device], named: Collection[Device]) -> None:
        from flowengine.ops.control import bodies_of  # which a model from the cache may not need

        self.graph, self._allowed = cast(Graph, graph), allowed
        self.bodies = {body: Candidates(body, allowed, named) for body in bodies_of(graph)}
        self.devices: dict[Workload, list[Device]] = {}
        self._refusals: dict[Workload, dict[Device, str]] = {}
        problems = []
        for workload in graph.workloads:
            if isinstance(workload.op, DeferredOp):
                continue
            asked = [device for device in allowed if workload.pin in (None, device.name)]
            if isinstance(workload.op, InlinedControl):
                asked = [device for device in asked if device.runs_control]
            refusals = {d: f"{d.name} has {why}" for d in asked if (why := d.refusal(workload))}
            able = [device for device in asked if device not in refusals]
            self.devices[workload] = [device for device in able if device in named] or able
            self._refusals[workload] = refusals
            if not able:
                pinned = f" is pinned to {workload.pin}" if workload.pin else ""
                why = "; ".join(refusals.values()) or "fallback=False rules that out"
                problems.append(f"  {workload.name!r}{pinned}: {why}")
        if problems:
            raise UnsupportedError("\n".join(["no allowed device can run these nodes:", *problems]))
        self.computing = [workload for workload in self.devices if not workload.is_view]

    @cached_property
    def rivals(self) -> list[Device]:
        """The devices between which there is something to decide."""
        contested = {d for w in self.computing if len(self.devices[w]) > 1 for d in self.devices[w]}
        return [device for device in self._allowed if device in contested]

    def without(self, excluded: Collection[Device]) -> "Candidates":
        """The same, but an excluded device keeps only the workloads that have no other."""
        if not excluded:
            return self
        fewer = copy.copy(self)
        vars(fewer).pop("rivals", None)
        fewer.bodies = {body: inner.without(excluded) for body, inner in self.bodies.items()}
        fewer.devices = {
            workload: [device for device in able if device not in excluded] or able[:1]
            for workload, able in self.devices.items()
        }
        return fewer

    def on(self, device: Device) -> list[Workload]:
        return [workload for workload in self.computing if device in self.devices[workload]]

    def is_fallback(self, workload: Workload) -> bool:
        """Whether it has no choice because the engine's other devices refuse it."""
        return len(self.devices[workload]) == 1 and bool(self._refusals[workload])

    def nearest(self, workload: Workload, wanted: Device | None) -> Device:
        devices = self.devices[workload]
        return wanted if wanted is not None and wanted in devices else devices[0]

    def all_on(self, device: Device | None) -> dict[Workload, Device]:
        """Everything on one device where that can be, and otherwise on the first that is able."""
        return {workload: self.nearest(workload, device) for workload in self.computing}

    def preferring(self, device: Device | None, policy: str, reason: str) -> Placement:
        return self.placement(policy, self.all_on(device), lambda workload: reason)

    def placement(
        self,
        policy: str,
        assigned: Mapping[Workload, Device],
        reason: Callable[[Workload], str],
        starts: Mapping[Workload, float] | None = None,
    ) -> Placement:
        """Completes an assignment of the computing workloads. `starts` makes it a timetable."""
        order = self.graph.workloads
        if starts is not None:
            import networkx as nx

            order = list(
                nx.lexicographical_topological_sort(self.graph.dag, lambda w: starts.get(w, -1.0))
            )
        readers = {v.storage: assigned[w] for w in reversed(self.computing) for v in w.inputs}
        choices: dict[Workload, Choice] = {}
        for workload in order:
            if workload in assigned:
                device = assigned[workload]
                choices[workload] = Choice(device, self.forced(workload) or reason(workload))
            elif workload.is_view:
                viewed = workload.inputs[0].storage
                beside = assigned.get(viewed.producer) if viewed.producer else readers.get(viewed)
                why = "pinned" if workload.pin else "a view of its input"
                choices[workload] = Choice(self.nearest(workload, beside), why)
        return Placement(policy, order, choices, starts is not None)

    def forced(self, workload: Workload) -> str | None:
        """Why it has no choice of device, if it has none."""
        if workload.pin:
            return "pinned"
        return "; ".join(self._refusals[workload].values()) if self.is_fallback(workload) else None
