"""Sorts a trace's items and requests into groups that do the same work, and adds up their times."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from flowengine.report.breakdown import Activity, Breakdown, Breakdowns, Part
from flowengine.report.occupancy import Occupancy
from flowengine.report.snapshot import Snapshot, Subject

_PYTHON = Activity.USER, Activity.UNMARKED, Activity.CONSUMER, Activity.STALLED
_QUEUES = Activity.QUEUEING, Activity.SHARING, Activity.LIMITED


class Times:
    """Where the time of some of a group's subjects went.

    Waiting for room behind earlier items is left out: its cause is whatever holds those up.
    """

    def __init__(self, breakdowns: Iterable[Breakdown], models: Sequence[int | None]) -> None:
        self.parts: dict[Part, float] = defaultdict(float)
        for breakdown in breakdowns:
            for part, seconds in breakdown.items():
                self.parts[part] += seconds
        self.parts.pop(Part(Activity.ROOM), None)
        self.total = sum(self.parts.values())
        self.python, self.queueing = self.of(*_PYTHON), self.of(*_QUEUES)
        self.behind_others = {
            part: s for part, s in self.queueing.items() if part.model not in (*models, None)
        }

    def of(self, *activities: Activity) -> dict[Part, float]:
        return {part: s for part, s in self.parts.items() if part.activity in activities}

    def share(self, parts: Mapping[Part, float]) -> float:
        return sum(parts.values()) / self.total if self.total else 0.0


class Group:
    """The items of streams that run the same models at the same priority, or such requests."""

    def __init__(
        self, trace: Snapshot, all_times: Breakdowns, members: list[int], models: list[int | None]
    ) -> None:
        """`members` are positions in `trace.subjects`."""
        self.trace, self.members, self.models = trace, members, models
        self.subjects = subjects = [trace.subjects[n] for n in members]
        self.breakdowns = [all_times.of_subjects[n] for n in members]
        started = (n for n, subject in enumerate(subjects) if subject.start is not None)
        self.times = Times((self.breakdowns[n] for n in started), models)
        self.start, self.end = subjects[0].read, max(subject.end for subject in subjects)
        self.streams: dict[int | None, list[Subject]] = defaultdict(list)
        for subject in subjects:
            self.streams[subject.stream].append(subject)
        self.is_stream = None not in self.streams
        self.noun = "item" if self.is_stream else "request"
        self.deadline = min((s.deadline for s in subjects if s.deadline is not None), default=None)
        self.lost = [s for own in self.streams.values() for s in own if _is_lost(s, own[-1].read)]
        self._device_seconds = all_times.device_seconds

    @property
    def name(self) -> str:
        return " + ".join(self.trace.model_names[model] for model in self.models) or "no model"

    def share_of_time(self, seconds: float) -> float:
        return seconds / (self.end - self.start) if self.end > self.start else 0.0

    def use_of_queues(self, subjects: Iterable[Subject]) -> dict[tuple[str, str], float]:
        """The seconds that these subjects had of each device's queues."""
        used: dict[tuple[str, str], float] = defaultdict(float)
        for number in itertools.chain.from_iterable(subject.requests for subject in subjects):
            for place, seconds in self._device_seconds.get(number, {}).items():
                used[place] += seconds
        return used

    def demand(self, place: tuple[str, str]) -> float:
        """The share of the queue's time that it would take to finish them as fast as they come."""
        done = [subject for subject in self.subjects if subject.outcome == "done"]
        each = self.use_of_queues(done)[place] / len(done) if done else 0
        arrivals = len(self.subjects) - len(self.streams)  # besides the first of each stream
        seconds = self.subjects[-1].read - self.start
        return each * arrivals / seconds if seconds else 0.0

    def piles_up(self) -> bool:
        """Whether the last ones took far longer than the first. Callers that wait cause no pile."""
        seconds = [subject.latency for subject in self.subjects]
        quarter = max(len(seconds) // 4, 1)
        return bool(np.median(seconds[-quarter:]) >= 2 * np.median(seconds[:quarter]))

    def starved(self) -> float:
        """The share of the time in which a stream had an item to start, but no results taken."""
        seconds = sum(each.get(Part(Activity.CONSUMER), 0) for each in self.breakdowns)
        return self.share_of_time(seconds / len(self.streams))

    def busy_during_waits(self, limit: str, place: tuple[str, str]) -> float:
        """The share of its waits for admission, memory or a state in which the queue was busy."""
        spans = (self.trace.of_request.get(n, ()) for s in self.subjects for n in s.requests)
        waits = [span for span in itertools.chain.from_iterable(spans) if span.queue == limit]
        starts, ends = [span.start for span in waits], [span.end for span in waits]
        seconds = sum(ends) - sum(starts)
        return sum(self.trace.queues[place].busy(starts, ends)) / seconds if seconds else 0.0

    def under_way(self) -> float:
        """The share of its time in which a stream had an item unfinished, as a mean."""
        covered = sum(
            Occupancy((s.read, s.end, 0) for s in own).busy(self.start, self.end)
            for own in self.streams.values()
        )
        lengths = sum(max(s.end for s in own) - own[0].read for own in self.streams.values())
        return float(covered / lengths) if lengths else 0.0


def groups_of(trace: Snapshot, all_times: Breakdowns) -> list[Group]:
    """Streams come first."""
    sources: dict[object, list[int]] = defaultdict(list)
    runs: dict[object, dict[tuple[int, float], None]] = defaultdict(dict)
    for position, subject in enumerate(trace.subjects):
        requests = filter(None, map(trace.all_requests.get, subject.requests))
        own = dict.fromkeys((request.model, request.priority) for request in requests)
        source: object = tuple(own) if subject.stream is None else subject.stream
        sources[source].append(position)
        runs[source] |= own
    merged: dict[tuple[bool, frozenset[tuple[int, float]]], list[object]] = defaultdict(list)
    for source in sources:
        merged[isinstance(source, tuple), frozenset(runs[source])].append(source)
    groups = []
    for _, alike in sorted(merged.items(), key=lambda pair: pair[0][0]):
        members = sorted(itertools.chain.from_iterable(sources[source] for source in alike))
        models = list[int | None](dict.fromkeys(model for model, _ in runs[alike[0]]))
        groups.append(Group(trace, all_times, members, models))
    return groups


def latencies(subjects: Iterable[Subject]) -> list[float] | None:
    """The median, the 99th percentile and the longest, of those that were done."""
    seconds = [subject.latency for subject in subjects if subject.outcome == "done"]
    if not seconds:
        return None
    high = np.percentile(seconds, 99, method="inverted_cdf")
    return [float(np.median(seconds)), float(high), max(seconds)]


def _is_lost(subject: Subject, last_read: float) -> bool:
    """One that was only left over at the end says nothing about the load."""
    is_late = subject.deadline is not None and subject.latency >= subject.deadline - 1e-9
    return subject.outcome in ("dropped", "cancelled") and (is_late or subject.end < last_read)
