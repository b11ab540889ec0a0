"""Boils a trace down to how long each piece of work took: one median for each set of sizes."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from flowengine.schedulers.tracing.chrome import TracedWork
from flowengine.schedulers.tracing.spans import Span

SizeItems: TypeAlias = tuple[tuple[str, int], ...]

_ALONE = 0.95  # of its time, for which work had the device to itself
_ENOUGH_ALONE = 0.25  # of the samples. Fewer would be a saturated device's luckiest


class Piece(NamedTuple):
    """A workload or a segment, by the name of its spans."""

    device: str
    name: str


class Sample(NamedTuple):
    """One request's spans of one piece."""

    seconds: float  # in all. Where spans on one device overlap, each has an equal share
    spans: int  # several, if it was overtaken or is in a loop
    was_alone: bool


@dataclass
class Course:
    """The requests of one model that ran the same pieces. Routes and branches make for several."""

    model: int
    model_name: str | None  # an old file has none
    requests: int = 0
    samples: dict[Piece, dict[SizeItems, list[Sample]]] = field(default_factory=dict)


def courses_in(work: TracedWork) -> list[Course]:
    """The most frequent first. Requests of which the trace has only a part are left out."""
    requests: dict[int | None, list[tuple[Span, float]]] = defaultdict(list)
    for device in {span.device for span in work.spans}:
        for span, seconds in _shares([span for span in work.spans if span.device == device]):
            requests[span.request].append((span, seconds))
    if work.starts is not None:
        since = min((span.end for span in work.spans), default=0) if work.dropped else 0
        requests = {
            n: requests[n] for n, at in work.starts.items() if at >= since and n in requests
        }

    courses: dict[tuple[int, frozenset[Piece]], Course] = {}
    for parts in requests.values():
        pieces: dict[tuple[Piece, SizeItems], list[tuple[Span, float]]] = defaultdict(list)
        for span, seconds in parts:
            pieces[Piece(span.device, span.name), span.sizes].append((span, seconds))
        model = min(span.model or 0 for span, _ in parts)  # an old file numbers bodies too
        key = model, frozenset(piece for piece, _ in pieces)
        course = courses.setdefault(key, Course(model, parts[0][0].model_name))
        course.requests += 1
        for (piece, sizes), own in pieces.items():
            seconds, lasted = sum(s for _, s in own), sum(span.end - span.start for span, _ in own)
            sample = Sample(seconds, len(own), seconds >= _ALONE * lasted)
            course.samples.setdefault(piece, {}).setdefault(sizes, []).append(sample)
    return sorted(courses.values(), key=lambda course: -course.requests)


def typical_seconds(samples: Sequence[Sample], is_repeated: bool) -> float:
    """The median, of those that had the device alone if enough did. If repeated, it is per span."""
    alone = [sample for sample in samples if sample.was_alone]
    chosen = alone if len(alone) >= _ENOUGH_ALONE * len(samples) else samples
    return statistics.median(s.seconds / s.spans if is_repeated else s.seconds for s in chosen)


def typical_sizes(courses: Iterable[Course], names: Collection[str]) -> dict[str, int]:
    """The requests' median for each of these sizes, if they have it."""
    found: dict[str, list[int]] = defaultdict(list)
    for course, name in itertools.product(courses, names):
        for by_sizes in course.samples.values():
            if own := [dict(at)[name] for at in by_sizes if name in dict(at) for _ in by_sizes[at]]:
                found[name] += own
                break
    return {name: statistics.median_high(sizes) for name, sizes in found.items()}


def _shares(spans: Sequence[Span]) -> Iterator[tuple[Span, float]]:
    """Each span of one device, with its share of the device's time."""
    changes = Counter(span.start for span in spans)
    changes.subtract(span.end for span in spans)
    moments = sorted(changes)
    given = dict(zip(moments, _time_given(moments, changes), strict=True))
    return ((span, given[span.end] - given[span.start]) for span in spans)


def _time_given(moments: Iterable[float], changes: Counter[float]) -> Iterator[float]:
    """At each moment, the seconds that a span would have had if it had been there throughout."""
    running, total = 0, 0.0
    yield total
    for moment, following in itertools.pairwise(moments):
        running += changes[moment]
        total += (following - moment) / running if running else 0
        yield total
