"""The durations of `SimulatedDevice.from_trace`: a real device's, for any model and sizes."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from flowengine.devices.device import ModelOutline
from flowengine.devices.errors import DeviceError
from flowengine.devices.simulated import Duration, KnownTimes
from flowengine.ops.errors import InputError
from flowengine.ops.graph import Workload
from flowengine.ops.movement import Concat, Slice
from flowengine.ops.sizes import Sizes, names_in
from flowengine.schedulers.placement.costs import guessing, work_at
from flowengine.schedulers.placement.segment_shares import SpanNames, weights_at, with_bodies
from flowengine.schedulers.tracing.chrome import TracedWork
from flowengine.schedulers.tracing.samples import (
    Course,
    Piece,
    Sample,
    SizeItems,
    courses_in,
    typical_seconds,
    typical_sizes,
)


class TracedTimes(KnownTimes):
    """What one device of a trace took. It is matched with each model as that is loaded."""

    def __init__(self, work: TracedWork, device: str) -> None:
        self._device, self._courses = device, courses_in(work)
        used = sorted({piece.device for course in self._courses for piece in course.samples})
        if device not in used:
            raise InputError(
                f"the trace has no whole request that computed on {device!r}. "
                f"The devices that did compute: {', '.join(used) or 'none'}"
            )

    def __repr__(self) -> str:
        return f"<the times of {self._device} in a trace>"

    def of_model(
        self, model: ModelOutline, false_sizes: set[str]
    ) -> dict[Workload, Duration | str]:
        """Zeros make a detector find no boxes, but its classifier takes the time for the usual."""
        names = SpanNames(model.graph)
        named = [course for course in self._courses if course.model_name in (model.name, None)]
        fitting = [course for course in named if all(map(names.has, course.samples))]
        # Models with no file have one name, so the order of loading tells them apart.
        courses = [course for course in fitting if course.model == model.number] or fitting
        curves, elsewhere = self._match(courses, names, model.devices)
        if any(names_in(w.work) and not curve.names for w, curve in curves.items()):
            warnings.warn(
                f"the trace does not say at which sizes {model.name!r} ran, so all sizes will take "
                "the same time. It was saved by an earlier version: take it again",
                stacklevel=1,
            )

        advice, usual = (
            self._advice(model, named, fitting, names),
            typical_sizes(courses, false_sizes),
        )
        times: dict[Workload, Duration | str] = {}
        for workload in with_bodies(model.graph.workloads):
            # A real device leaves no span for a copy that it was spared.
            is_free = isinstance(workload.op, Concat | Slice) and workload not in curves
            if workload in elsewhere and workload not in curves:
                times[workload] = f"no time for it in the trace, where {elsewhere[workload]} ran it"
            elif is_free and curves:
                times[workload] = _no_time
            elif is_free and elsewhere:
                times[workload] = "no time for this model in the trace"
            else:
                problem = f"{self._device}: the trace has no time for {workload.name!r}. {advice}"
                times[workload] = partial(_seconds, workload, curves.get(workload), usual, problem)
        return times

    def _match(
        self, courses: Sequence[Course], names: SpanNames, devices: Sequence[str]
    ) -> tuple[dict[Workload, "_Curve"], dict[Workload, str]]:
        """The workloads that ran on this device, and those that ran on another of `devices`."""
        samples: dict[tuple[Piece, tuple[Workload, ...]], dict[SizeItems, list[Sample]]] = {}
        for course in courses:
            for piece, members in names.members(course.samples):
                pooled = samples.setdefault((piece, tuple(members)), defaultdict(list))
                for sizes, own in course.samples[piece].items():
                    pooled[sizes] += own
        curves, elsewhere = dict[Workload, _Curve](), dict[Workload, str]()
        for (piece, dealt), pooled in samples.items():
            if piece.device == self._device:
                is_repeated = names.is_in_body(piece)
                medians = {at: typical_seconds(own, is_repeated) for at, own in pooled.items()}
                curves = _curves(dealt, medians) | curves  # the most frequent course's stand
            elif piece.device in devices:
                elsewhere |= dict.fromkeys(with_bodies(dealt), piece.device)
        return curves, elsewhere

    def _advice(
        self, model: ModelOutline, named: list[Course], fitting: list[Course], names: SpanNames
    ) -> str:
        if not named:
            known = ", ".join(sorted({repr(course.model_name) for course in self._courses}))
            return f"Its models are {known}: trace {model.name!r} too, or load it by such a name"
        if named[0].model_name is None:
            return (
                "An earlier version saved it, which may have cut the model into other workloads, "
                "or else it did not run this one: take the trace again"
            )
        if not fitting:
            stranger = next(piece for piece in named[0].samples if not names.has(piece))
            return (
                f"The traced model has {stranger.name!r}, which this one has not: "
                "load the same file with the same options"
            )
        return (
            f"Trace a request that reaches it on {self._device}, with tensors that are not empty. "
            "If data ends a loop around it, trace with per_workload=True"
        )


class _Curve:
    """One workload's durations at the sizes that were traced.

    For other sizes it interpolates by the amount of arithmetic, and beyond the traced ones it takes
    time in proportion to that.
    """

    def __init__(self, workload: Workload, seconds: Mapping[SizeItems, float]) -> None:
        self._workload = workload
        self.names = [name for name, _ in next(iter(seconds))]
        self._exact = {tuple(size for _, size in sizes): s for sizes, s in seconds.items()}
        by_work = defaultdict(list)
        for sizes, each in seconds.items():
            by_work[_work(workload, guessing(dict(sizes)))].append(each)
        self._works = sorted(by_work)
        self._seconds = [statistics.median(by_work[work]) for work in self._works]
        self._has_worked = any(not _is_empty(workload, guessing(dict(at))) for at in seconds)

    def at(self, sizes: Sizes) -> float | None:
        """None if the trace tells nothing: it ran only on empty tensors."""
        if (
            exact := self._exact.get(tuple(sizes.get(name, -1) for name in self.names))
        ) is not None:
            return exact
        if not self._has_worked:
            return None
        work = _work(self._workload, sizes)
        nearest = min(max(work, self._works[0]), self._works[-1])
        return float(np.interp(nearest, self._works, self._seconds)) * work / nearest


def _curves(
    members: Sequence[Workload], medians: Mapping[SizeItems, float]
) -> dict[Workload, _Curve]:
    """Shares out the time of one piece."""
    seconds: dict[Workload, dict[SizeItems, float]] = defaultdict(dict)
    for sizes, median in medians.items():
        weights, total = weights_at(members, guessing(dict(sizes)))
        for workload, weight in weights.items() if total else ():
            seconds[workload][sizes] = median * weight / total
    return {workload: _Curve(workload, own) for workload, own in seconds.items()}


def _no_time(sizes: Sizes) -> float:
    return 0.0


def _seconds(
    workload: Workload, curve: _Curve | None, usual: Sizes, problem: str, sizes: Sizes
) -> float:
    if usual:
        sizes = guessing({**sizes, **usual})
    if curve and (seconds := curve.at(sizes)) is not None:
        return seconds
    if _is_empty(workload, sizes):  # a real device skips it, and leaves no span
        return 0.0
    raise DeviceError(problem)


def _work(workload: Workload, sizes: Sizes) -> int:
    return max(work_at(workload, sizes), 1)


def _is_empty(workload: Workload, sizes: Sizes) -> bool:
    return not any(math.prod(y.type.shape_at(sizes)) for y in workload.outputs)
