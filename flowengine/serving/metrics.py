"""The server's Prometheus metrics."""

from collections.abc import Iterable
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flowengine.devices.tensors.handle import DeviceHandle
from flowengine.serving.intake import Intake

_BUCKETS = [digit * 10.0**power for power in range(-3, 2) for digit in (1, 2.5, 5)]


class Metrics:
    """The registry behind /metrics: request counts, latencies, queue length and device memory."""

    def __init__(self, intake: Intake, devices: Iterable[DeviceHandle]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._answers = Counter(
            "flowengine_requests", "Inference requests", ["model", "status"], registry=registry
        )
        self._seconds = Histogram(
            "flowengine_request_seconds",
            "From a successful request's headers to its answer",
            ["model"],
            buckets=_BUCKETS,
            registry=registry,
        )
        queued = Gauge("flowengine_queue_length", "Requests that wait or run", registry=registry)
        queued.set_function(lambda: intake.requests)
        memory = Gauge("flowengine_memory_bytes", "Memory in use", ["device"], registry=registry)
        for device in devices:
            memory.labels(device.name).set_function(partial(_in_use, device))

    def record(self, model: str, status: int, seconds: float) -> None:
        self._answers.labels(model, int(status)).inc()
        if status == 200:
            self._seconds.labels(model).observe(seconds)


def _in_use(device: DeviceHandle) -> int:
    return device.memory().in_use
