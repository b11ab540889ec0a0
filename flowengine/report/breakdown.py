"""Divides the latency of each item or request into waiting, computing and the user's code.

Every moment is counted once. If several things are true of it, the first of these wins: computing,
copying, waiting in a queue, being elsewhere in a request, and being in the user's code.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeAlias

from flowengine.report.occupancy import Occupancy
from flowengine.report.snapshot import Snapshot, Subject, by_model
from flowengine.schedulers.tracing.spans import Span

_HAND_OFF = 1e-3  # seconds. A shorter pause is the engine's own, such as for waking a thread
_SLOW_START = 1e-2  # the same for starting an item, in a stream that shows no sign of being full


class Activity(Enum):
    """What an item or a request can be doing: its kind on the page, and its words."""

    COMPUTING = "computing", "computing {model} on {place}"
    COPYING = "computing", "copying for {model}, on {place}"
    QUEUEING = "waiting", "waiting for {place}{behind}"
    SHARING = "waiting", "sharing {place} with {model}"
    LIMITED = "waiting", "waiting for {limit}{behind}"
    ROOM = "waiting", "waiting to start, behind earlier items of its stream"
    CONSUMER = "waiting", "waiting to start, until your loop takes an earlier result"
    USER = "user", "in your code “{place}”"
    UNMARKED = "user", "in your code, outside any span"
    STALLED = "host", "held on the host while your code “{place}” runs"
    COMPILING = "host", "compiling or measuring {model}"
    ENGINE = "host", "in the engine's own Python or deferred nodes, or waiting for Python's lock"

    def __init__(self, kind: str, words: str) -> None:
        self.kind, self.words = kind, words


class Part(NamedTuple):
    """An activity, with its device, queue or span name, and the model that is at work in it."""

    activity: Activity
    place: str = ""
    model: int | None = None

    def text(self, model_names: Mapping[int | None, str]) -> str:
        model = model_names.get(self.model)
        limit = "its state's turn" if self.place == "state" else self.place
        words = {"place": self.place, "limit": limit, "model": model}
        behind = f", behind {model}" if model else ""
        return self.activity.words.format(**words, behind=behind)


Breakdown: TypeAlias = dict[Part, float]  # in seconds
_Mix: TypeAlias = Sequence[tuple[Part, float]]  # in fractions, which add up to 1


class _Rank(IntEnum):
    """Which of the intervals that cover a moment counts."""

    compute = auto()
    transfer = auto()
    wait = auto()
    request = auto()
    user = auto()
    function = auto()
    room = auto()


class _Interval(NamedTuple):
    """A stretch of one subject's time, and how it is divided."""

    start: float
    end: float
    rank: _Rank
    mix: _Mix


def _only(activity: Activity, place: str = "", model: int | None = None) -> _Mix:
    return [(Part(activity, place, model), 1.0)]


_ENGINE, _UNMARKED = _only(Activity.ENGINE), _only(Activity.UNMARKED)


class Breakdowns:
    """The breakdown of each of a trace's subjects, and each request's use of the devices."""

    def __init__(self, trace: Snapshot) -> None:
        self._trace = trace
        self._intervals: dict[int | None, list[_Interval]] = defaultdict(list)  # by request
        # For each request, the seconds that it had of each queue, with shared time divided.
        self.device_seconds: dict[int | None, dict[tuple[str, str], float]] = defaultdict(dict)
        self._on_host = _uses_of_host(trace)
        self._add_work()
        self._add_waits()
        self._room = dict(self._room_waits())
        pauses: list[tuple[Breakdown, float, float]] = []
        self.of_subjects = [self._divide(subject, pauses) for subject in trace.subjects]
        causes = self._causes([pause[1] for pause in pauses], [pause[2] for pause in pauses])
        for (parts, _, _), shares in zip(pauses, causes, strict=True):
            for part, seconds in shares.items():
                parts[part] += seconds

    def _add_work(self) -> None:
        """Requests that compute on a device at once share it, unless they are in lock-step."""
        for place, spans in self._trace.work.items():
            occupancy, bounds, device = self._trace.queues[place], _bounds(spans), place[0]
            rows = zip(spans, occupancy.one_share(*bounds), occupancy.shares(*bounds), strict=True)
            for span, own, shares in rows:
                used = self.device_seconds[span.request]
                used[place] = used.get(place, 0) + own
                if span.company:
                    own *= 1 + len(span.company)
                shares[span.model] = shares.get(span.model, 0) - own
                activity = Activity.COMPUTING if span.kind == "compute" else Activity.COPYING
                parts = {Part(activity, device, span.model): own}
                parts |= {
                    Part(Activity.SHARING, device, m): s for m, s in shares.items() if s > 1e-7
                }
                self._add(span, parts)

    def _add_waits(self) -> None:
        """A wait is divided among its blockers' models, by how long each was at work meanwhile.

        If the device stood idle meanwhile, its holders were held on the host, and so was this.
        """
        trace, waits = self._trace, defaultdict[tuple[str, str], list[Span]](list)
        for span in trace.spans:
            if span.kind == "wait":
                waits[span.device, span.queue].append(span)
        traced = {request.number for request in trace.requests}  # with all of their work
        everywhere = by_model(itertools.chain(*trace.work.values()))
        for (device, queue), spans in waits.items():
            activity = Activity.LIMITED if device == "host" else Activity.QUEUEING
            place = queue if device == "host" else queue_name(device, queue)
            occupancy = trace.queues.get((device, queue), everywhere)
            bounds = _bounds(spans)
            rows = zip(spans, occupancy.shares(*bounds), self._causes(*bounds), strict=True)
            for span, shares, causes in rows:
                models = dict.fromkeys(map(trace.model_of.get, span.blocked_by), 1.0)
                weights = {m: s for m, s in shares.items() if m in models} or models or shares
                weights, seconds = weights or {None: 1}, span.end - span.start
                idle = seconds - sum(shares.values())
                is_known = span.blocked_by and traced.issuperset(span.blocked_by)
                if device == "host" or idle < _HAND_OFF or not is_known:
                    idle = 0
                each = (seconds - idle) / sum(weights.values())
                parts = {Part(activity, place, m): s * each for m, s in weights.items()}
                self._add(span, parts | {p: s * idle / seconds for p, s in causes.items() if idle})

    def _add(self, span: Span, weights: Mapping[Part, float]) -> None:
        if span.end > span.start and (total := sum(weights.values())):
            mix = [(part, weight / total) for part, weight in weights.items()]
            interval = _Interval(span.start, span.end, _Rank[span.kind], mix)
            self._intervals[span.request].append(interval)

    def _room_waits(self) -> Iterator[tuple[int, _Mix]]:
        """While none of a stream's items is under way, only its consumer can be using the room."""
        streams: dict[int | None, list[Subject]] = defaultdict(list)
        for subject in self._trace.subjects:
            streams[subject.stream].append(subject)
        streams.pop(None, None)
        for items in streams.values():
            working = Occupancy((s.start, s.end, 0) for s in items if s.start is not None)
            least = _HAND_OFF if any(s.outcome == "dropped" for s in items) else _SLOW_START
            reads, ends = [s.read for s in items], [_end_of_room_wait(s) for s in items]
            for item, end, behind in zip(items, ends, working.busy(reads, ends), strict=True):
                seconds = end - item.read
                rest = Activity.CONSUMER if seconds - behind >= least else Activity.ENGINE
                share = min(behind / seconds, 1) if seconds >= _HAND_OFF else 0
                yield item.number, [(Part(Activity.ROOM), share), (Part(rest), 1 - share)]

    def _divide(self, subject: Subject, pauses: list[tuple[Breakdown, float, float]]) -> Breakdown:
        parts: Breakdown = defaultdict(float)
        for start, end, winner in _winners(self._of(subject), subject.read, subject.end):
            if winner.rank is _Rank.request and end - start >= _HAND_OFF:
                pauses.append((parts, start, end))
                continue
            for part, share in winner.mix:
                if share > 1e-9:
                    parts[part] += share * (end - start)
        return parts

    def _of(self, subject: Subject) -> Iterator[_Interval]:
        trace, items = self._trace, set[int | None]()
        for number in subject.requests:
            yield from self._intervals.get(number, ())
            if request := trace.all_requests.get(number):
                yield _Interval(request.start, request.end, _Rank.request, _ENGINE)
                items.add(request.item)  # another's, if a stream runs inside this item's function
        if subject.stream is None:
            return
        for item in (items | {subject.number}) - {None}:
            for span in trace.user_spans.get(item, ()):
                yield _Interval(span.start, span.end, _Rank.user, _only(Activity.USER, span.name))
        start = _end_of_room_wait(subject)
        yield _Interval(start, subject.end, _Rank.function, _UNMARKED)
        yield _Interval(subject.read, start, _Rank.room, self._room[subject.number])

    def _causes(self, starts: Sequence[float], ends: Sequence[float]) -> list[Breakdown]:
        """A long pause in a request may be for compiling, or for Python's lock or event loop."""
        found = self._on_host.shares(starts, ends)
        for start, end, shares in zip(starts, ends, found, strict=True):
            if (rest := end - start - sum(shares.values())) > 1e-9:
                shares[Part(Activity.ENGINE)] = rest
        return found


def _uses_of_host(trace: Snapshot) -> Occupancy[Part]:
    uses = [(s.start, s.end, Part(Activity.STALLED, s.name)) for s in trace.python_spans]
    compiles = trace.of_request.get(None, ())
    uses += [(s.start, s.end, Part(Activity.COMPILING, "", s.model)) for s in compiles]
    return Occupancy(uses)


def queue_name(device: str, queue: str) -> str:
    return device if queue == "compute" else f"the {queue} queue of {device}"


def _bounds(spans: Sequence[Span]) -> tuple[list[float], list[float]]:
    return [span.start for span in spans], [span.end for span in spans]


def _end_of_room_wait(item: Subject) -> float:
    return item.end if item.start is None else item.start


def _winners(
    intervals: Iterable[_Interval], first: float, last: float
) -> Iterator[tuple[float, float, _Interval]]:
    """Cuts the time into stretches, each with its best interval: by rank, then the innermost."""
    coming = sorted(intervals, key=lambda interval: interval.start, reverse=True)
    active: list[tuple[int, float, float, int, _Interval]] = []
    now = first
    while now < last and (coming or active):
        while coming and coming[-1].start <= now:
            each = coming.pop()
            heapq.heappush(active, (each.rank, -each.start, each.end, len(coming), each))
        while active and active[0][2] <= now:
            heapq.heappop(active)
        until = min(coming[-1].start if coming else last, active[0][2] if active else last, last)
        if active:
            yield now, until, active[0][-1]
        now = until
