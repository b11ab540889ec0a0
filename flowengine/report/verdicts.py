"""Names what holds a group of items or requests up, with the evidence and with advice.

Each method of `_Diagnosis` tests for one cause, and the first that applies is the verdict.
"""

import bisect
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from flowengine.report.breakdown import Activity, Part, queue_name
from flowengine.report.groups import Group, Times
from flowengine.report.occupancy import Occupancy
from flowengine.report.wording import count, listing, percent
from flowengine.schedulers.formatting import format_seconds

SATURATED = 0.8  # a queue that is busy for this share of the time is a bottleneck
_NOTABLE, _LARGE, _MOST = 0.25, 0.4, 0.5  # shares of the latency
_LOSING = 0.01  # the share of drops above which a stream does not keep up
_FELT = 5e-3  # seconds. Without a deadline or a backlog, a shorter delay is no fault
_OUTLIER = 3  # times the median latency
_PROMPT = 2e-3  # seconds, within which one thing is taken to have been waiting for another
_TINY = 1e-4  # seconds, which is about what a request costs besides its work

_LIMITS = {
    "admission": ("max_requests", "Raise the engine's max_requests."),
    "memory": ("memory_limit", "Raise the engine's memory_limit, or hold less on the devices."),
    "state": ("its state", "Runs on one state take turns. Give independent runs their own states."),
}
_ABOUT_PYTHON = (
    "Make that code faster, or move it into the graph. If it waits or releases Python's lock, run "
    "it on threads, with more in flight. A faster device would gain little."
)


class Verdict(NamedTuple):
    """The cause of a group's latency, in a word and in a heading."""

    cause: str  # overload, python, model, limit, host, deadline, turns, device or none
    title: str
    evidence: str
    advice: str = ""

    @property
    def is_fault(self) -> bool:
        return self.cause not in ("device", "none")


def verdict_on(group: Group) -> Verdict:
    each = _Diagnosis(group)
    return (
        each.other_model()
        or each.too_little_time()
        or each.overload()
        or each.python()
        or each.consumer()
        or each.paced_by_python()
        or each.limit()
        or each.host()
        or each.other_losses()
        or each.outliers()
        or each.keeping_up()
    )


class _Diagnosis:
    """The figures of one group that the causes have in common."""

    def __init__(self, group: Group) -> None:
        self._group, self._times, self._noun = group, group.times, group.noun
        self._names, trace = group.trace.model_names, group.trace
        self._is_losing = len(group.lost) >= _LOSING * len(group.subjects)
        self._is_on_time = group.deadline is not None and not self._is_losing
        self._under_way = under_way = group.under_way()
        self._is_backlogged, self._is_never_idle = under_way >= _MOST, under_way >= 0.95
        self._started = sum(subject.start is not None for subject in group.subjects) or 1
        self._whose = "an item's time" if group.is_stream else "a request's time"
        room = sum(each.get(Part(Activity.ROOM), 0) for each in group.breakdowns)
        if room > 0.01 * group.times.total:
            self._whose += " in flight"
        self._between = [span for span in trace.python_spans if span.item is None]

        used = group.use_of_queues(group.subjects)
        self._place = place = max(used, key=used.__getitem__, default=None)
        self._device = queue_name(*place) if place else "the devices"
        self._own_busy = group.share_of_time(used[place]) if place else 0.0
        busy = trace.queues[place].busy(group.start, group.end) if place else 0.0
        self._busy = group.share_of_time(busy)
        self._demand = group.demand(place) if place else 0.0
        self._has_devices = len({device for device, _ in used}) > 1

    def other_model(self) -> Verdict | None:
        """Unless the group would overload the device even if it had it to itself."""
        times, waits = self._times, self._times.behind_others
        if times.share(waits) < max(_NOTABLE, times.share(times.python)):
            return None
        if (self._is_losing and self._demand > 1) or not self._matters(waits, _MOST):
            return None
        return self._behind("Held up", times, f"{self._losses()}{self._share(waits)}")

    def too_little_time(self) -> Verdict | None:
        """Most of the lost ones were cut off as they computed, so less load would not save them."""
        group, lost = self._group, set(self._group.lost)
        if not self._is_losing:
            return None
        alone = sum(
            sum(s for part, s in parts.items() if part.activity is Activity.COMPUTING)
            >= SATURATED * subject.latency
            for subject, parts in zip(group.subjects, group.breakdowns, strict=True)
            if subject in lost and subject.start is not None
        )
        return self._cut_off() if alone > _MOST * len(lost) else None

    def overload(self) -> Verdict | None:
        group, queueing = self._group, self._times.share(self._times.queueing)
        if not self._is_saturated():
            return None
        busy = f"{self._device} is busy for {percent(self._busy)} of the time"
        if self._busy - self._own_busy >= 0.05:
            busy += f" ({percent(self._busy - self._own_busy)} with other work)"
        queue = f" {self._share(self._times.queueing)} goes to queueing." * (queueing >= 0.01)
        cure = "a smaller model or another device"
        no_more = "More in flight would only lengthen the queue."
        if self._is_losing or (queueing > _MOST and not group.is_stream and group.piles_up()):
            needs = f", and all the {self._noun}s would need {self._demand:.2g} times what it has"
            return Verdict(
                "overload",
                f"Overloaded: more work arrives than {self._device} can do",
                f"{self._losses()}{busy}{needs * (self._demand >= 1.05)}.{queue}",
                f"Send fewer {self._noun}s, or use {cure}. {no_more}",
            )
        if self._is_on_time or (queueing < _NOTABLE and not self._is_never_idle):
            return None
        if group.is_stream and queueing >= _NOTABLE:
            no_more += " A live source would be overloading it, and its items would be read late."
        return Verdict(
            "device",
            f"Running at the limit of {self._device}",
            f"{busy}.{queue}",
            f"To go faster, use {cure}. {no_more}",
        )

    def python(self) -> Verdict | None:
        """The user's code within the items, or code that keeps the engine's own from running."""
        times = self._times
        if times.share(times.python) < _LARGE or not self._matters(times.python, 0.75):
            return None
        each = (Times([parts], ()).python for parts in self._group.breakdowns)
        if not self._is_losing and statistics.median(sum(p.values()) for p in each) < 2 * _TINY:
            return None  # no more than calling `run` takes, with one slow first call
        own = times.of(Activity.USER, Activity.UNMARKED)
        part = _largest(own if times.share(own) >= 0.1 else times.python)
        if part.activity is Activity.CONSUMER:
            return self.consumer()
        return self._in_python(
            part.place,
            f"{self._share(times.python)} goes to your code or to waiting for it. On average each "
            f"spends {self._mean(part)} {part.text(self._names)}.",
        )

    def consumer(self) -> Verdict | None:
        """The loop that takes a stream's results leaves it with nothing to do."""
        if not self._is_losing or (share := self._group.starved()) < 0.1:
            return None
        return self._in_python(
            self._code_between()[0],
            f"For {percent(share)} of the time an item was waiting and none was under way, because "
            "your loop had not taken the results.",
        )

    def paced_by_python(self) -> Verdict | None:
        """Code between the subjects, after which the next one begins at once."""
        ends = sorted(span.end for span in self._between)
        reads = [subject.read for subject in self._group.subjects]
        prompt = sum(bisect.bisect(ends, t) > bisect.bisect_left(ends, t - _PROMPT) for t in reads)
        name, share = self._code_between()
        if prompt < _MOST * len(reads) or share < max(_MOST, self._busy):
            return None
        return self._in_python(
            name,
            f"Your code between the {self._noun}s runs for {percent(share)} of the time, and the "
            "next one begins when it ends. Unless it only waits for input, it sets the pace.",
        )

    def limit(self) -> Verdict | None:
        """If the device is busy meanwhile, a higher limit would only move the queue there."""
        waits = self._times.of(Activity.LIMITED)
        if self._times.share(waits) < _NOTABLE or not self._matters(waits, _MOST):
            return None
        limit = _largest(waits).place
        is_busy = self._place and self._group.busy_during_waits(limit, self._place) >= _MOST
        if is_busy and limit != "state":
            return None
        name, advice = _LIMITS[limit]
        evidence = (
            f"{self._spent({p: s for p, s in waits.items() if p.place == limit})} {self._idle()}"
        )
        return Verdict("limit", f"Held up by {name}", self._losses() + evidence, advice)

    def host(self) -> Verdict | None:
        times = self._times
        pauses = times.of(Activity.ENGINE, Activity.COMPILING)
        if times.share(pauses) < _MOST or not self._matters(pauses, 0.75):
            return None
        part, is_brief = _largest(pauses), sum(pauses.values()) / self._started < 5 * _TINY
        title, advice = (
            "Held up on the host",
            "Deferred nodes take such time. So does waiting for Python's lock or event loop while "
            "your own code runs: mark that with engine.span to see it.",
        )
        if self._group.trace.per_workload:
            advice += " Tracing with per_workload=True adds to it."
        if part.activity is Activity.COMPILING:
            title, advice = "Held up by compiling", "Call model.prepare before the work begins."
        elif sum(times.of(Activity.COMPUTING).values()) / self._started < _TINY and is_brief:
            title, advice = (
                "The requests are so small that starting them costs most",
                "Try batches.",
            )
        evidence = f"{self._spent(pauses)} {self._idle()}"
        return Verdict("host", title, self._losses() + evidence, advice)

    def other_losses(self) -> Verdict | None:
        """Drops, though no queue is saturated."""
        times, lost = self._times, self._group.lost
        if not (self._is_losing and times.total):
            return None
        evidence = f"{self._losses()}{self._largest_part(times)} {self._idle()}"
        if times.share(times.queueing) >= _NOTABLE:
            advice = "Spread their arrivals out. More in flight would only lengthen the queue."
            return Verdict("overload", "Overloaded in bursts", evidence, advice)
        if sum(subject.start is not None for subject in lost) >= _MOST * len(lost):
            return self._cut_off()
        advice = "They hardly wait for a device, so a larger max_in_flight should help."
        return Verdict("turns", "Overloaded, with too few items in flight", evidence, advice)

    def outliers(self) -> Verdict | None:
        """A group that mostly keeps up may still have a few that another model makes very late."""
        slow = self._slow()
        if not slow or (self._is_on_time and not self._group.lost):
            return None
        group = self._group
        period = (group.end - group.start) * len(group.streams) / len(group.subjects)
        if not group.lost and all(group.subjects[n].latency < period for n in slow):
            return None  # each was still done before the next came
        times = Times((group.breakdowns[n] for n in slow), group.models)
        if (share := times.share(times.behind_others)) < _MOST:
            return None
        lead = f"{self._about(slow)} Of that, {percent(share)}"
        return self._behind("Sometimes held up", times, self._losses() + lead)

    def keeping_up(self) -> Verdict:
        group, times, advice = self._group, self._times, ""
        sentences = [self._losses().strip(), self._largest_part(times), self._idle()]
        if self._is_on_time and not group.lost:
            sentences[0] = f"No item missed its deadline of {format_seconds(group.deadline or 0)}."
        if slow := self._slow():
            own = Times((group.breakdowns[n] for n in slow), group.models)
            sentences += [self._about(slow), self._largest_part(own, "their time")]
        if (queueing := times.share(times.queueing)) >= _NOTABLE:
            if self._is_backlogged:
                advice = f"More in flight would not help: {percent(queueing)} is queueing already."
        elif self._under_way >= SATURATED and self._has_devices and self._busy < SATURATED:
            advice = (
                "The devices take turns and hardly anything queues: more in flight should help."
            )
        elif not (self._is_backlogged or self._is_on_time or group.trace.user_spans):
            sentences.append(
                f"If you expected more {self._noun}s a second, the time goes between them: mark "
                "your code there with engine.span."
            )
        is_broken = all(subject.outcome != "done" for subject in group.subjects)
        is_unclear = self._is_never_idle and not self._is_on_time
        title = "No single bottleneck" if is_unclear else "Keeps up"
        title = f"No {self._noun} was finished" if is_broken else title
        return Verdict("none", title, " ".join(filter(None, sentences)), advice * (not is_broken))

    def _cut_off(self) -> Verdict:
        return Verdict(
            "deadline",
            "The work takes longer than it is given",
            f"{self._losses()}{self._largest_part(self._times)} {self._idle()}",
            "They run out of time with little waiting. Allow longer, or do less for each.",
        )

    def _behind(self, how: str, times: Times, lead: str) -> Verdict:
        by_model: dict[int | None, float] = defaultdict(float)
        for part, seconds in times.behind_others.items():
            by_model[part.model] += seconds
        ranked = sorted(by_model, key=by_model.__getitem__, reverse=True)
        models = [model for model in ranked if by_model[model] >= 0.2 * by_model[ranked[0]]]
        names, part = listing(self._names[model] for model in models), _largest(times.behind_others)
        how_lost = part._replace(model=None).text(self._names)
        if part.activity is Activity.SHARING:
            how_lost = f"sharing {part.place}"
        requests = self._group.trace.all_requests
        own = {n for subject in self._group.subjects for n in subject.requests}
        ours = min((requests[n].priority for n in own if n in requests), default=0)
        theirs = max((r.priority for r in requests.values() if r.model in models), default=ours)
        advice = f"Give these runs a priority above {theirs:g}, or move {names} to another device."
        if ours > theirs:
            advice = (
                "These runs already have the higher priority, but a running workload cannot always "
                f"be interrupted. Give {names} smaller inputs, or another device."
            )
        elif ours < theirs:
            advice = (
                f"These runs have the lower priority, {ours:g} against {theirs:g}. If that is "
                f"intended, run {names} less often, or on another device."
            )
        return Verdict(
            "model",
            f"{how} by {'another model' if len(models) == 1 else 'other models'}: {names}",
            f"{lead} is lost to {names}, mostly in {how_lost}.",
            advice,
        )

    def _is_saturated(self) -> bool:
        """Hand-offs leave gaps on a real device, so a queue that never empties counts too."""
        times = self._times
        is_queued = times.share(times.queueing) >= _LARGE and self._own_busy >= _MOST
        if self._is_losing:
            is_too_much = self._demand > 1 and times.share(times.python) < _LARGE
            return self._busy >= SATURATED or (is_too_much and self._busy >= _MOST)
        return self._own_busy >= SATURATED or (is_queued and self._is_never_idle)

    def _in_python(self, name: str, evidence: str) -> Verdict:
        return Verdict(
            "python",
            "Held up by your own Python" + (f": “{name}”" if name else ""),
            f"{self._losses()}{evidence} {self._idle()}",
            _ABOUT_PYTHON
            + ("" if name else " Mark its parts with engine.span to see which is slow."),
        )

    def _code_between(self) -> tuple[str, float]:
        """The longest of the user's spans outside items, and the share of the time in any."""
        group = self._group
        occupancy = Occupancy((span.start, span.end, span.name) for span in self._between)
        [shares] = occupancy.shares([group.start], [group.end])
        name = max(shares, key=shares.__getitem__, default="")
        return name, group.share_of_time(sum(shares.values()))

    def _spent(self, parts: Mapping[Part, float]) -> str:
        how = "mostly " if len(parts) > 1 else ""
        return f"{self._share(parts)} is spent {how}{_largest(parts).text(self._names)}."

    def _matters(self, parts: Mapping[Part, float], share: float) -> bool:
        """With no drops, deadline or backlog to go by, a delay must be felt and this large."""
        if self._is_losing or self._is_on_time:
            return self._is_losing
        is_felt = sum(parts.values()) / self._started >= _FELT
        return self._is_backlogged or (is_felt and self._times.share(parts) >= share)

    def _slow(self) -> list[int]:
        """The positions of the subjects that took far longer than most, or were lost."""
        subjects, lost = self._group.subjects, set(self._group.lost)
        median = statistics.median(subject.latency for subject in subjects)
        bound = max(_OUTLIER * median, median + _FELT)
        return [n for n, s in enumerate(subjects) if s.latency > bound or s in lost]

    def _about(self, slow: list[int]) -> str:
        longest = format_seconds(max(self._group.subjects[n].latency for n in slow))
        return f"{count(len(slow), self._noun)} took far longer than most, up to {longest}."

    def _losses(self) -> str:
        subjects, outcome = (
            self._group.subjects,
            "dropped" if self._group.is_stream else "cancelled",
        )
        lost = sum(subject.outcome == outcome for subject in subjects)
        of_all = f"{lost:,} of {count(len(subjects), self._noun)} ({percent(lost / len(subjects))})"
        return f"{of_all} {'was' if lost == 1 else 'were'} {outcome}. " * bool(self._group.lost)

    def _share(self, parts: Mapping[Part, float]) -> str:
        return f"{percent(self._times.share(parts))} of {self._whose}"

    def _mean(self, part: Part) -> str:
        return format_seconds(self._times.parts[part] / self._started)

    def _largest_part(self, times: Times, whose: str = "") -> str:
        if not times.total:
            return ""
        part = _largest(times.parts)
        share = percent(times.parts[part] / times.total)
        return f"{share} of {whose or self._whose} is spent {part.text(self._names)}."

    def _idle(self) -> str:
        busy = f"{self._device} is busy for {percent(self._busy)} of the time."
        return busy if self._place else "No device did any work for them."


def _largest(parts: Mapping[Part, float]) -> Part:
    return max(parts, key=parts.__getitem__)
