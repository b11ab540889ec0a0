"""The measurements of the `bench` command.

Each placement is measured in a new engine, so that its peak memory is its own.
"""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.engine import Engine, Model
from flowengine.ops.types import Array
from flowengine.schedulers.formatting import format_bytes, format_seconds, table

_PERCENTILES = (50, 90, 99)
_SHARING_POLICIES = ("auto", "latency", "pipeline", "replicas")


@dataclass(frozen=True)
class Figures:
    """The measurements of one placement."""

    ready: float  # seconds until the first answer, on its final placement
    latencies: Sequence[float]  # at each of the percentiles
    rate: float  # requests a second, in a stream
    peaks: Mapping[str, int]  # bytes, on each device


def contenders(devices: Sequence[str]) -> dict[str, tuple[Sequence[str], str]]:
    """The devices and the placement: each device alone, then the policies that use them all."""
    alone: dict[str, tuple[Sequence[str], str]] = {f"{d} alone": ([d], "ordered") for d in devices}
    return alone | {policy: (devices, policy) for policy in _SHARING_POLICIES if len(devices) > 1}


def measure(
    engine: Engine,
    devices: Sequence[str],
    load: Callable[[], Model],
    arrays: Mapping[str, Array],
    seconds: float,
) -> Figures:
    start = time.perf_counter()
    model = load()
    model.prepare({name: array.shape for name, array in arrays.items()})
    model.run(arrays)
    ready = time.perf_counter() - start

    def for_a_while() -> Iterator[Mapping[str, Array]]:
        end = time.perf_counter() + seconds
        yield arrays
        yield from itertools.takewhile(
            lambda _: time.perf_counter() < end, itertools.repeat(arrays)
        )

    times = []
    for inputs in for_a_while():
        start = time.perf_counter()
        model.run(inputs)
        times.append(time.perf_counter() - start)
    start = time.perf_counter()
    rate = sum(1 for _ in model.stream(for_a_while())) / (time.perf_counter() - start)
    peaks = {name: engine.device(name).memory().peak for name in (*devices, "reference")}
    return Figures(ready, np.percentile(times, _PERCENTILES).tolist(), rate, peaks)


def report(results: Mapping[str, Figures]) -> Iterator[str]:
    rows = [
        ("placement", "ready in", *(f"p{n}" for n in _PERCENTILES), "requests/s", "peak memory")
    ]
    for name, figures in results.items():
        times = map(format_seconds, (figures.ready, *figures.latencies))
        peaks = ", ".join(
            f"{format_bytes(n)} on {device}" for device, n in figures.peaks.items() if n
        )
        rows.append((name, *times, f"{figures.rate:.1f}", peaks))
    yield from table(rows, numbers=range(1, 6))
    quickest = min(results, key=lambda name: results[name].latencies[0])
    busiest = max(results, key=lambda name: results[name].rate)
    yield f"Latency: {format_seconds(results[quickest].latencies[0])} at best, with {quickest}"
    yield f"Throughput: {results[busiest].rate:.1f} requests/s at best, with {busiest}"
