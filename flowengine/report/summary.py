"""What a report opens with: utilisation, overlap and the bottleneck, in plain words."""

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flowengine.schedulers.formatting import format_seconds
from flowengine.schedulers.tracing.spans import Span, computing_together

_SATURATED = 0.8  # a queue that is busy for this share of the time is the bottleneck
_TINY = 1e-4  # seconds, which is about what a request costs besides its work


class Summary:
    """The headline figures and sentences of a report, worked out from a plan's data and spans."""

    def __init__(self, plan: Mapping[str, Any], spans: Sequence[Span], dropped: int) -> None:
        self._plan, self._dropped = plan, dropped
        # If spans were dropped, requests that overlap the oldest one left may be incomplete.
        lost = {None} | {span.request for span in spans if dropped and span.start <= spans[0].end}
        whole = [span for span in spans if span.request not in lost]
        self._spans = spans = whole or [span for span in spans if span.request is not None]
        self._lives: dict[int | None, list[Span]] = defaultdict(list)
        for span in spans:
            self._lives[span.request].append(span)
        self._seconds = _extent(spans)
        devices = sorted({span.device for span in spans if span.kind == "compute"})
        self._busy = {device: self._share(computing_together(spans, device)) for device in devices}
        self._overlaps = {
            pair: self._share(computing_together(spans, *pair))
            for pair in itertools.combinations(devices, 2)
        }

    def figures(self) -> list[list[str]]:
        """The headline figures, each as a value and its caption."""
        figures = [[format_seconds(self._plan["seconds"]), "predicted for one request"]]
        if self._seconds:
            latency = statistics.median(map(_extent, self._lives.values()))
            figures.append([format_seconds(latency), "median, with waiting"])
            rate = len(self._lives) / self._seconds
            figures.append([f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}", "requests a second"])
        figures += [[f"{share:.0%}", f"{device} busy"] for device, share in self._busy.items()]
        return figures + [
            [f"{s:.0%}", f"{a} and {b} at once"] for (a, b), s in self._overlaps.items()
        ]

    def sentences(self) -> list[str]:
        return [*self._about_the_run(), *self._about_the_workloads()]

    def _about_the_run(self) -> Iterator[str]:
        if not self._seconds:
            yield "No run was traced, so all times are predictions."
            return
        busy = " and ".join(f"{name} for {share:.0%}" for name, share in self._busy.items())
        together = "".join(
            f" {a} and {b} overlapped for {share:.0%}." for (a, b), share in self._overlaps.items()
        )
        count = f"{len(self._lives)} request{'s' * (len(self._lives) != 1)}"
        took = f"{count} took {format_seconds(self._seconds)}."
        yield f"{took} Of that time, work ran on {busy or 'no device'}.{together}"
        yield self._bottleneck()
        if self._dropped:
            yield f"The trace was full: its oldest {self._dropped:,} spans were dropped."

    def _bottleneck(self) -> str:
        shares = Counter({f"computing on {device}": share for device, share in self._busy.items()})
        copying: dict[str, float] = defaultdict(float)
        for span in self._spans:
            if span.kind == "transfer":
                copying[f"the {span.queue} queue of {span.device}"] += span.end - span.start
        shares.update({name: self._share(seconds) for name, seconds in copying.items()})
        name, share = max(shares.items(), key=lambda pair: pair[1], default=("waiting", 1))
        if len(self._busy) > 1 and min(self._busy.values()) >= _SATURATED:
            return "Every device is kept busy, so only faster kernels or another device would help."
        if share >= _SATURATED:
            return f"The bottleneck is {name}."
        if share * self._seconds / len(self._lives) < _TINY:
            return "The requests are so small that starting them is the bottleneck: try batches."
        return (
            f"Nothing is saturated: the most used is {name}, at {share:.0%}. The devices wait for "
            "each other or for your code, so more requests in flight should help."
        )

    def _about_the_workloads(self) -> Iterator[str]:
        workloads = self._plan["workloads"]
        is_complete = all(
            w["measured"] is not None for w in workloads if w["seconds"] and not w["shares"]
        )
        key = "measured" if is_complete and self._seconds else "seconds"
        by_op: dict[str, float] = defaultdict(float)
        for workload in workloads:
            by_op[workload["op"]] += workload[key] or 0
        if total := sum(by_op.values()):
            op, slowest = (
                max(by_op, key=by_op.__getitem__),
                max(workloads, key=lambda w: w[key] or 0),
            )
            kind = "measured" if key == "measured" else "predicted"
            yield (
                f"{by_op[op] / total:.0%} of a request's {kind} time goes to {op}. The slowest "
                f"workload is {slowest['name']}, with {slowest[key] / total:.0%}."
            )
        fallbacks = Counter((w["device"], w["reason"]) for w in workloads if w["is_fallback"])
        for (device, reason), count in fallbacks.items():
            yield f"{count} workload{'s' * (count != 1)} fell back to {device}, since {reason}."

    def _share(self, seconds: float) -> float:
        return seconds / self._seconds if self._seconds else 0.0


def _extent(spans: Sequence[Span]) -> float:
    return max(span.end for span in spans) - min(span.start for span in spans) if spans else 0.0
