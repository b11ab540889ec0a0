"""What a report says about the trace as a whole: the devices' use, overlap and bottleneck."""

import itertools
from collections.abc import Iterator

from flowengine.report.breakdown import queue_name
from flowengine.report.snapshot import Snapshot
from flowengine.report.verdicts import SATURATED
from flowengine.report.wording import count, listing, percent
from flowengine.schedulers.formatting import format_seconds
from flowengine.schedulers.tracing.spans import computing_together


def about_the_trace(trace: Snapshot) -> Iterator[str]:
    if trace.requests:
        yield from _about_the_devices(trace)
        if not trace.per_workload:
            yield "Workloads' shares are predictions. Trace with per_workload=True to measure them."
    elif not trace.spans:
        yield "No run was traced, so all times are predictions."
    else:
        yield "The trace holds no whole request."
    if failed := sum(request.outcome == "failed" for request in trace.requests):
        yield f"{count(failed, 'request')} failed."
    if trace.dropped:
        yield (
            f"The trace was full: its oldest {trace.dropped:,} spans were dropped. The figures "
            f"leave out what began in its first {format_seconds(trace.since)}."
        )


def _about_the_devices(trace: Snapshot) -> Iterator[str]:
    start = min(request.start for request in trace.requests)
    end = max(request.end for request in trace.requests)
    took = f"{count(len(trace.requests), 'request')} took {format_seconds(end - start)}."
    if end <= start:
        yield took
        return
    busy = {place: each.busy(start, end) / (end - start) for place, each in trace.queues.items()}
    devices = {place[0]: busy[place] for place in sorted(busy) if place[1] == "compute"}
    shares = listing(f"{name} for {percent(share)}" for name, share in devices.items())
    sentences = [took, f"Of that time, work ran on {shares or 'no device'}."]
    for pair in itertools.combinations(devices, 2):
        spans = (s for name in pair for s in trace.work[name, "compute"] if s.start >= start)
        if together := computing_together((s for s in spans if s.end <= end), *pair):
            sentences.append(f"{listing(pair)} overlapped for {percent(together / (end - start))}.")
    yield " ".join(sentences)

    busiest = max(busy, key=busy.__getitem__, default=None)
    if len(devices) > 1 and min(devices.values()) >= SATURATED:
        yield "Every device is kept busy, so only faster kernels or another device would help."
    elif busiest and busy[busiest] >= SATURATED:
        work = "computing on " if busiest[1] == "compute" else ""
        yield f"The bottleneck is {work}{queue_name(*busiest)}."
