"""Bounds the latency of the requests in a trace, and explains the worst one."""

import math
from collections import Counter, defaultdict
from fractions import Fraction
from numbers import Real

from flowengine.model import LoadedModel
from flowengine.ops.errors import InputError
from flowengine.schedulers.formatting import format_seconds
from flowengine.schedulers.tracing.records import RequestRecord
from flowengine.schedulers.tracing.trace import Trace

_ROUNDING = 1e-9  # seconds by which a sum of simulated durations may pass a bound that it equals
_ENDINGS = {
    "done": "ended",
    "failed": "failed",
    "cancelled": "was cancelled",
    "running": "had not ended",
}


def assert_latency(
    trace: Trace, *, at_most: float, percentile: float = 100, model: str | LoadedModel | None = None
) -> None:
    """That percentage of the requests took `at_most` seconds, from the call to the result.

    `model`, a loaded model or its name, leaves out the other models' requests. One that timed out
    or was cancelled counts as late, and so does one that is overdue and has not ended. It always
    fails if a request failed, if none ended, or if the trace has discarded records.
    """
    __tracebackhide__ = True
    if not isinstance(trace, Trace):
        raise InputError(f"trace must be what engine.trace() gives, got {trace!r}")
    if not (isinstance(at_most, Real) and at_most >= 0):
        raise InputError(f"at_most must be a number of seconds, got {at_most!r}")
    if not (isinstance(percentile, Real) and 1 <= percentile <= 100):
        # 0.99 is meant as 99, and would check only the quickest requests.
        raise InputError(f"percentile must be from 1 to 100, such as 99, got {percentile!r}")
    if not (model is None or isinstance(model, str | LoadedModel)):
        raise InputError(f"model must be a loaded model, a model's name or None, got {model!r}")
    bound = at_most + _ROUNDING
    requests = _ended(trace, model)
    requests += (r for r in trace._running() if _is_of(r, model) and r.end - r.start > bound)
    if failed := [request for request in requests if request.outcome == "failed"]:
        count = f"{len(failed)} of {len(requests)} requests failed"
        raise AssertionError(f"{count}. The first: {_story(trace, failed[0])}")

    ranked = sorted(requests, key=lambda each: (each.outcome != "done", each.end - each.start))
    found = ranked[math.ceil(Fraction(str(percentile)) * len(ranked) / 100) - 1]
    if found.outcome == "done" and found.end - found.start <= bound:
        return
    what = "the longest latency" if percentile == 100 else f"the latency at {percentile:g}%"
    took = format_seconds(found.end - found.start) if found.outcome == "done" else "unbounded"
    slow = sum(each.outcome == "done" and each.end - each.start > bound for each in ranked)
    unanswered = sum(each.outcome != "done" for each in ranked)
    others = f", and {unanswered} gave no result" if unanswered else ""
    raise AssertionError(
        f"{what} was {took}, but at most {format_seconds(at_most)} was expected. {slow} of "
        f"{len(ranked)} requests took longer{others}. The worst: {_story(trace, ranked[-1])}"
    )


def _is_of(request: RequestRecord, model: str | LoadedModel | None) -> bool:
    if isinstance(model, LoadedModel):
        return (request.model, request.model_name) == model._variants.label
    return model in (None, request.model_name)


def _ended(trace: Trace, model: str | LoadedModel | None) -> list[RequestRecord]:
    """All the model's requests that ended in the trace, or else the assertion fails."""
    __tracebackhide__ = True
    if trace.dropped or trace._dropped_requests:
        raise AssertionError(
            "the trace has discarded its oldest records, so a late request may be missing: "
            "raise max_spans in engine.trace()"
        )
    everything = trace.requests
    if not everything:
        raise AssertionError("no request both began and ended in the trace")
    if requests := [request for request in everything if _is_of(request, model)]:
        return requests
    name = model.name if isinstance(model, LoadedModel) else model
    known = ", ".join(sorted({repr(request.model_name) for request in everything}))
    raise AssertionError(f"no request of {name!r} ended in the trace, but only those of {known}")


def _story(trace: Trace, request: RequestRecord) -> str:
    """Which request it was, and where its time went."""
    seconds: dict[str, float] = defaultdict(float)
    blockers, names = set[int](), {}
    for span in trace.spans:
        names[span.request] = span.model_name
        if span.request == request.number:
            place = span.queue if span.device == "host" else span.device
            doing = {"wait": "waiting for", "compute": "computing on"}.get(span.kind, "copying on")
            seconds[f"{doing} {place}"] += span.end - span.start
            blockers.update(span.blocked_by)
    tag = "" if request.tag is None else f", tag {request.tag!r}"
    story = (
        f"request {request.number} of {request.model_name!r}{tag}, priority {request.priority:g}, "
        f"was called at {format_seconds(request.start)} and {_ENDINGS[request.outcome]} after "
        f"{format_seconds(request.end - request.start)}"
    )
    if parts := [f"{format_seconds(each)} {doing}" for doing, each in seconds.items() if each]:
        story += f". It spent {', '.join(parts)}"
    if behind := Counter(names[number] for number in sorted(blockers) if number in names):
        counts = (f"{count} of {name!r}" for name, count in behind.most_common())
        story += f". Requests ahead of it: {', '.join(counts)}"
    return story
