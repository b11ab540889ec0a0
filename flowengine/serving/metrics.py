"""What the server counts: its Prometheus metrics, and the protocol's statistics of each model."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flowengine.devices.tensors.handle import DeviceHandle
from flowengine.serving.errors import status_of

_CLIENT_LEFT = 499  # nginx's status for a client that has disconnected
_BUCKETS = [digit * 10.0**power for power in range(-3, 2) for digit in (1, 2.5, 5)]
# Triton's perf_analyzer reads all these, and wants the same count for the three of computing.
_DURATIONS = ["success", "fail", "queue", "compute_input", "compute_infer", "compute_output"]
_DURATIONS += ["cache_hit", "cache_miss"]


class Metrics:
    """The registry behind /metrics, and each model's statistics. Both count the same requests."""

    def __init__(
        self,
        models: Iterable[str],
        devices: Iterable[DeviceHandle],
        queue_length: Callable[[], int],
        sequences: Callable[[], int],
    ) -> None:
        self.statistics = {name: Statistics() for name in models}
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._answers = Counter(
            "flowengine_requests", "Inference requests", ["model", "status"], registry=registry
        )
        self._seconds = Histogram(
            "flowengine_request_seconds",
            "From a successful request's arrival to its answer",
            ["model"],
            buckets=_BUCKETS,
            registry=registry,
        )
        gauge = partial(Gauge, registry=registry)
        gauge("flowengine_queue_length", "Requests that wait or run").set_function(queue_length)
        gauge("flowengine_sequences", "Sequences that are open").set_function(sequences)
        memory = gauge("flowengine_memory_bytes", "Memory in use", ["device"])
        for device in devices:
            memory.labels(device.name).set_function(partial(_in_use, device))

    @contextmanager
    def recording(self, model: str) -> Iterator[None]:
        """Counts the block as one inference request, with the status that its ending implies."""
        start, status = time.perf_counter_ns(), _CLIENT_LEFT
        try:
            yield
            status = HTTPStatus.OK
        except Exception as error:
            status = status_of(error)
            raise
        finally:
            nanoseconds = time.perf_counter_ns() - start
            self.statistics[model].add_request(status == HTTPStatus.OK, nanoseconds)
            self._answers.labels(model, int(status)).inc()
            if status == HTTPStatus.OK:
                self._seconds.labels(model).observe(nanoseconds / 1e9)


class Statistics:
    """One model's part of Triton's statistics extension."""

    def __init__(self) -> None:
        self._totals = {name: {"count": 0, "ns": 0} for name in _DURATIONS}
        self._last_milliseconds, self._lock = 0, threading.Lock()

    def add_request(self, has_succeeded: bool, nanoseconds: int) -> None:
        self._add({"success" if has_succeeded else "fail": nanoseconds})

    def add_run(self, waited: int, ran: int) -> None:
        """In nanoseconds. The engine copies the inputs and outputs as part of the run."""
        self._add({"queue": waited, "compute_input": 0, "compute_infer": ran, "compute_output": 0})

    def _add(self, durations: Mapping[str, int]) -> None:
        """Counts each of these once, and adds its nanoseconds."""
        with self._lock:
            for name, nanoseconds in durations.items():
                self._totals[name]["count"] += 1
                self._totals[name]["ns"] += nanoseconds
            self._last_milliseconds = time.time_ns() // 10**6

    def report(self) -> dict[str, Any]:
        """Requests are not merged into batches, so each is one inference and one execution."""
        with self._lock:
            return {
                "last_inference": self._last_milliseconds,
                "inference_count": self._totals["success"]["count"],
                "execution_count": self._totals["success"]["count"],
                "inference_stats": {name: dict(each) for name, each in self._totals.items()},
            }


def _in_use(device: DeviceHandle) -> int:
    return device.memory().in_use
