"""A piece of a request that holds one of a device's queues."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import trio

from flowengine.devices.device import Device, Job
from flowengine.devices.memory.buffers import Buffers
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    kind: Literal["compute", "transfer"]
    device: Device
    queue: PrioritySemaphore
    job: Job

    @cached_property
    def is_simulated(self) -> bool:
        return inspect.iscoroutinefunction(self.job)


def transfer_task(
    name: str, device: Device, is_upload: bool, nbytes: int, copy: Callable[[Buffers], object]
) -> Task:
    memory = device.memory

    def job(buffers: Buffers, context: JobContext) -> None:
        copy(buffers)

    async def simulated(buffers: Buffers, context: JobContext) -> None:
        assert memory.simulated_bandwidth
        await trio.sleep(nbytes / memory.simulated_bandwidth)
        copy(buffers)

    queue = memory.upload_queue if is_upload else memory.download_queue
    return Task(name, "transfer", device, queue, simulated if memory.simulated_bandwidth else job)
