"""A piece of a request that holds one of a device's queues."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Literal

from flowengine.devices.device import Device, Job
from flowengine.devices.memory.buffers import Buffers
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.devices.sync.wait import Wait

HAND_OFF_SECONDS = 1e-4  # about what it costs to hand work to a thread, and to hear back
_SECONDS_PER_BYTE = 5e-10  # of a copy within host memory, which may have to follow strides


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    """A segment or a copy, ready to run on a request's buffers."""

    name: str
    kind: Literal["compute", "transfer"]
    device: Device
    queue: PrioritySemaphore
    job: Job
    seconds: float  # a rough guess. It is infinite if the task waits for a driver, or may be long
    is_simulated: bool
    calls_python: bool = False  # whether a function of the user's may run in it
    may_join_group: bool = False  # whether its job can run in lock-step, and is long enough to gain


def transfer_task(
    name: str, device: Device, is_upload: bool, nbytes: int, copy: Callable[[Buffers], object]
) -> Task:
    memory = device.memory

    def job(buffers: Buffers, context: JobContext) -> None:
        copy(buffers)

    def simulated(buffers: Buffers, context: JobContext) -> Generator[Wait, None, None]:
        assert memory.simulated_bandwidth
        yield Wait(context.cancellation, nbytes / memory.simulated_bandwidth)
        copy(buffers)

    queue = memory.upload_queue if is_upload else memory.download_queue
    if memory.simulated_bandwidth:
        return Task(name, "transfer", device, queue, simulated, math.inf, is_simulated=True)
    seconds = math.inf if memory.isolation else nbytes * _SECONDS_PER_BYTE
    return Task(name, "transfer", device, queue, job, seconds, is_simulated=False)
