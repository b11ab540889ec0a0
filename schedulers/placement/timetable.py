"""Predicts when each workload of one request would run, on an otherwise idle engine."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping

from flowengine.devices.device import Device
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.schedulers.placement.candidates import Candidates
from flowengine.schedulers.placement.costs import Costs, guessing


class CostTable:
    """What placement works from: the predicted cost of every choice, at one set of sizes.

    It covers the workloads that compute something. `seconds` has each one's time on each device
    that may run it, `reads` its inputs other than constants, and `readers` who reads its results.
    """

    def __init__(self, candidates: Candidates, costs: Costs, sizes: Sizes) -> None:
        self.candidates, self.costs, self.sizes = candidates, costs, guessing(sizes)
        self.workloads = candidates.computing
        self.seconds = {
            w: {device: costs.seconds(w, device, self.sizes) for device in candidates.devices[w]}
            for w in self.workloads
        }
        self.reads = {
            w: list(dict.fromkeys(v.storage for v in w.inputs if not v.storage.is_constant))
            for w in self.workloads
        }
        self.readers: dict[Workload | None, list[tuple[Value, Workload]]] = defaultdict(list)
        for workload, values in self.reads.items():
            for value in values:
                self.readers[value.producer].append((value, workload))
        self.outputs = {value.storage for value in candidates.graph.outputs.values()}

    def copy(self, value: Value, device: Device) -> float:
        """The seconds to copy a tensor between the device and the host, in either direction."""
        return self.costs.copy(device, value.type.nbytes, self.sizes)

    def crossing(self, value: Value, source: Device, target: Device) -> float:
        """The delay when a tensor is produced on `source` and read on `target`."""
        if source is target:
            return 0.0
        return self.copy(value, source) + self.copy(value, target) + self.costs.launch(target)


class _QueueTimeline:
    """The intervals in which one queue of a device is busy: its compute, upload or download."""

    def __init__(self) -> None:
        self._ends: list[float] = []
        self._starts: list[float] = []

    @property
    def seconds(self) -> float:
        return sum(self._ends) - sum(self._starts)

    def take(self, ready: float, seconds: float, books: bool) -> float:
        """When a job would end, in the first gap from `ready` that fits. `books` reserves it."""
        number = bisect.bisect_right(self._ends, ready)
        while number < len(self._ends) and ready + seconds > self._starts[number]:
            ready, number = self._ends[number], number + 1
        if books and number and self._ends[number - 1] == ready:  # joined, so searches stay short
            self._ends[number - 1] += seconds
        elif books:
            self._starts.insert(number, ready)
            self._ends.insert(number, ready + seconds)
        return ready + seconds


class Timetable:
    """The predicted start and end of each workload and copy, for one assignment to devices.

    Workloads are added one at a time, in topological order. `makespan` is when the request ends,
    with its outputs on the host. Times are in seconds from the start of the request.
    """

    def __init__(self, table: CostTable) -> None:
        self.assigned: dict[Workload, Device] = {}
        self.ends: dict[Workload, float] = {}
        self.makespan = 0.0
        self._table = table
        self._timelines: dict[tuple[Device, str], _QueueTimeline] = defaultdict(_QueueTimeline)
        self._copied: dict[tuple[Value, Device | None], float] = {}

    @staticmethod
    def of(
        table: CostTable, assigned: Mapping[Workload, Device], order: Iterable[Workload]
    ) -> "Timetable":
        timetable = Timetable(table)
        for workload in order:
            timetable.add(workload, assigned[workload])
        return timetable

    @property
    def starts(self) -> dict[Workload, float]:
        seconds = self._table.seconds
        return {w: end - seconds[w][self.assigned[w]] for w, end in self.ends.items()}

    def copying(self, device: Device) -> float:
        """The seconds for which the busier of the device's two copy queues is in use."""
        return max(self._timelines[device, queue].seconds for queue in ("upload", "download"))

    def critical_path(self) -> list[Workload]:
        """The chain of workloads that decides the makespan, in order.

        It is traced back from the last to end, through whatever each waited for: the producer of an
        input, or the previous workload on its device.
        """
        in_time = sorted(self.ends, key=self.ends.__getitem__)
        earlier: dict[Workload, Workload | None] = {}
        last: dict[Device, Workload] = {}
        for workload in in_time:
            inputs = [value.producer for value in self._table.reads[workload]]
            waits = [
                w for w in (last.get(self.assigned[workload]), *inputs) if w and w in self.ends
            ]
            earlier[workload] = max(waits, key=self.ends.__getitem__, default=None)
            last[self.assigned[workload]] = workload
        path = in_time[-1:]
        while path and (before := earlier[path[-1]]):
            path.append(before)
        return path[::-1]

    def end_on(self, workload: Workload, device: Device, books: bool = False) -> float:
        """When the workload would end on the device. `books` also reserves the queues for it."""
        table = self._table
        arrivals = [self._arrival(value, device, books) for value in table.reads[workload]]
        ready = max(arrivals, default=table.costs.launch(device))
        return self._timelines[device, "compute"].take(
            ready, table.seconds[workload][device], books
        )

    def add(self, workload: Workload, device: Device) -> None:
        self.ends[workload] = self.end_on(workload, device, books=True)
        self.assigned[workload] = device
        results = [self._on_host(v, True) for v in workload.outputs if v in self._table.outputs]
        self.makespan = max(self.makespan, self.ends[workload], *results)

    def _arrival(self, value: Value, device: Device, books: bool) -> float:
        if value.producer and self.assigned.get(value.producer) is device:
            return self.ends[value.producer]
        there = self._copy(value, device, device, self._on_host(value, books), books)
        return there + self._table.costs.launch(device)

    def _on_host(self, value: Value, books: bool) -> float:
        if value.producer is None or value.producer not in self.assigned:
            return 0.0
        source = self.assigned[value.producer]
        return self._copy(value, source, None, self.ends[value.producer], books)

    def _copy(
        self, value: Value, device: Device, target: Device | None, ready: float, books: bool
    ) -> float:
        if not device.memory.isolation:
            return ready
        if (value, target) in self._copied:
            return self._copied[value, target]
        timeline = self._timelines[device, "upload" if target else "download"]
        end = timeline.take(ready, self._table.copy(value, device), books)
        if books:
            self._copied[value, target] = end
        return end
