"""The cost model: how long each workload takes on each device, and what copies cost.

Times are measured at one set of sizes. For others they scale with the workload's arithmetic.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field

from flowengine.devices.device import Device
from flowengine.ops.graph import Workload
from flowengine.ops.sizes import Dim, Sizes, evaluate

_KERNEL_WORK = 50_000  # the arithmetic that could be done in the time it takes to start a kernel
_UNKNOWN_SIZE = 16  # stands in for a size that a deferred node decides


@dataclass
class Speeds:
    """One device's measurements for one model. The defaults are a guess at a CPU core."""

    workloads: dict[str, float] = field(default_factory=dict)  # seconds for each unit of work
    typical: float = 2e-11  # the same, for a workload that could not be measured
    launch: float = 5e-5  # seconds that a segment takes besides its kernels
    copy_latency: float = 0.0
    copy_per_byte: float = 0.0

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def from_bytes(data: bytes) -> Speeds:
        return Speeds(**json.loads(data))


def guessing(sizes: Sizes) -> Sizes:
    return defaultdict(lambda: _UNKNOWN_SIZE, sizes)


def work_at(workload: Workload, sizes: Sizes) -> int:
    return _KERNEL_WORK + evaluate(workload.work, sizes)


class Costs:
    """Predicts how long workloads and copies take, from each device's measured speeds."""

    def __init__(self) -> None:
        self.speeds: dict[Device, Speeds] = {}  # of those that have been measured

    def seconds(self, workload: Workload, device: Device, sizes: Sizes) -> float:
        if device.is_simulated:
            return device.seconds(workload, sizes)
        speeds = self._speeds(device)
        return speeds.workloads.get(workload.name, speeds.typical) * work_at(workload, sizes)

    def is_measured(self, workload: Workload, device: Device) -> bool:
        return device.is_simulated or workload.name in self._speeds(device).workloads

    def launch(self, device: Device) -> float:
        return 0.0 if device.is_simulated else self._speeds(device).launch

    def copy(self, device: Device, nbytes: Dim, sizes: Sizes) -> float:
        """Between the device and the host, either way."""
        if not device.memory.isolation:
            return 0.0
        if bandwidth := device.memory.simulated_bandwidth:
            return evaluate(nbytes, sizes) / bandwidth
        speeds = self._speeds(device)
        return speeds.copy_latency + speeds.copy_per_byte * evaluate(nbytes, sizes)

    def _speeds(self, device: Device) -> Speeds:
        return self.speeds.get(device, _UNMEASURED)


_UNMEASURED = Speeds()
