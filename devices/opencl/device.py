"""The opencl device, and its programs: lists of kernel launches on one in-order queue."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyopencl as cl

from flowengine.devices.cache import emitter_version
from flowengine.devices.device import Device, Job, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.program import (
    STATUS_BUFFER,
    KernelProgram,
    KernelRoutine,
    Launch,
    LoweredModel,
)
from flowengine.devices.kernels.tiles import Product, Tile
from flowengine.devices.memory.buffers import Buffers, Location
from flowengine.devices.opencl import platforms
from flowengine.devices.opencl.compiler import Compiler
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.devices.opencl.queue import ComputeQueue, Dispatch, in_batches
from flowengine.devices.opencl.tiling import Tiling
from flowengine.devices.opencl.tunings import Tunings
from flowengine.devices.sync.job_context import JobContext
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import INT64

# Drivers may compile a kernel again for each work-group size, so the size never follows the shape.
_GPU_GROUP = 64
_GROUPS_PER_CORE = 16  # on a CPU, where each group is one work-item with many items
# A few milliseconds. Smaller batches stop sooner, but run dry while Python waits for the GIL.
_BATCH_WORK = {"cpu": 4e8, "integrated": 1e9, "discrete": 2e10}


class _Kernel(NamedTuple):
    native: cl.Kernel
    group: int


class OpenClDevice(Device):
    memory: OpenClMemory
    is_slow_to_compile = True

    def __init__(self, name: str, cache_dir: Path, discrete: bool) -> None:
        devices = platforms.list_devices()
        if name not in devices:
            raise DeviceError(f"there is no device {name!r}: found only {', '.join(devices)}")
        self._device = devices[name]
        with driver_errors(name):
            context = cl.Context([self._device])
            self.tiling = platforms.tiling_for(context)
            self.tunings = Tunings(cache_dir / "opencl", platforms.identify(self._device))
            self._compiler = Compiler(context, self.tiling.target, cache_dir / "opencl")
            memory = OpenClMemory(name, context, discrete)
            self.queue = ComputeQueue(context, memory)
            super().__init__(name, platforms.describe(self._device), self.queue.semaphore, memory)

    @property
    def identity(self) -> str:
        driver, tiles = platforms.identify(self._device), sorted(self.tunings.tiles.items())
        return f"{driver}, {emitter_version('opencl')}, {self.tiling}, {tiles}"

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self.tiling.target)

    def compile(self, workloads: Sequence[Workload], store: Store) -> dict[Workload, KernelRoutine]:
        return self.compile_with(self._tiles, workloads, store)

    def compile_with(
        self,
        tiles: Callable[[Tiling, Product], Iterable[Tile]],
        workloads: Sequence[Workload],
        store: Store,
    ) -> dict[Workload, KernelRoutine]:
        tiling = self.tiling
        while True:
            model = LoweredModel(workloads, tiling.target, partial(tiles, tiling))
            with driver_errors(self.name):
                built = self._compiler.build(model.signatures)
                # Only a built kernel knows its limit, which is lower if it needs many registers.
                limits = {s: min(self._limit(k), tiling.max_group) for s, k in built.items()}
            exceeded = [limit for s, limit in limits.items() if s.kernel.group > limit]
            if not exceeded:
                kernels = {s: _Kernel(built[s], self._group(s, n)) for s, n in limits.items()}
                return model.routines(kernels, store)
            if min(exceeded) == tiling.max_group:
                raise DeviceError(f"{self.name}: a kernel may have groups of only {min(exceeded)}")
            tiling = tiling.limited_to(min(exceeded))

    def link(self, routines: Sequence[KernelRoutine]) -> Program:
        return _Program(routines, self)

    def _tiles(self, tiling: Tiling, product: Product) -> list[Tile]:
        winner = self.tunings.tiles.get(product.key)
        tuned = [t for t in tiling.candidates(product) if str(t) == winner] if winner else []
        return tuned + tiling.defaults(product)

    def _limit(self, kernel: cl.Kernel) -> int:
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)

    def _group(self, signature: Signature, limit: int) -> int:
        needed = signature.kernel.group
        return needed if needed > 1 or self.tiling.kind == "cpu" else min(_GPU_GROUP, limit)


class _Program(KernelProgram):
    def __init__(self, routines: Sequence[KernelRoutine], device: OpenClDevice) -> None:
        super().__init__(routines)
        self._device = device

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        queue, memory = self._device.queue, self._device.memory
        dispatches = [self._dispatch(launch) for launch in self.launches(sizes, locations)]
        batches = in_batches(dispatches, _BATCH_WORK[self._device.tiling.kind])

        def run(buffers: Buffers, context: JobContext) -> None:
            if not self.status_words:
                return queue.run(batches, buffers, context)
            status = np.zeros(self.status_words, INT64)
            words = memory.allocate(status.nbytes)
            memory.upload(status, words, 0)
            queue.run(batches, {**buffers, STATUS_BUFFER: words}, context)
            memory.download(words, 0, status)
            self.raise_reported(status.tolist(), sizes)

        return run

    def _dispatch(self, launch: Launch) -> Dispatch:
        """Spreads a launch's items over work-items."""
        (kernel, group), tiling, share = launch.code, self._device.tiling, 1
        if tiling.kind == "cpu" and group == 1:
            share = math.ceil(launch.items / (_GROUPS_PER_CORE * tiling.units))
        buffers, offsets = zip(*launch.pointers, strict=True)
        words = np.array([launch.items, share, *offsets, *launch.arguments], INT64).tobytes()
        work_items = math.ceil(launch.items / (share * group)) * group
        return Dispatch(
            launch.workload, kernel, list(buffers), words, work_items, group, launch.work
        )
