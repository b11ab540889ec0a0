"""The opencl device: kernels that the driver builds from OpenCL C, on one in-order queue."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyopencl as cl

from flowengine.devices.cache import emitter_version
from flowengine.devices.device import Device, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.routines import KernelRoutine, LoweredModel
from flowengine.devices.kernels.tiles import Product, Tile
from flowengine.devices.opencl import platforms
from flowengine.devices.opencl.compiler import Compiler
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.platforms import driver_errors
from flowengine.devices.opencl.program import OpenClProgram
from flowengine.devices.opencl.queue import ComputeQueue
from flowengine.devices.opencl.tiling import Tiling
from flowengine.devices.opencl.tunings import Tunings
from flowengine.ops.graph import Workload

# Drivers may compile a kernel again for each work-group size, so the size never follows the shape.
_GPU_GROUP = 64


class _Kernel(NamedTuple):
    """A built kernel, and the size of its work groups."""

    native: cl.Kernel
    group: int


class OpenClDevice(Device):
    """One OpenCL device, with a context and a compute queue of its own."""

    memory: OpenClMemory
    runs_control = is_slow_to_compile = True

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
        return OpenClProgram(routines, self.queue, self.tiling)

    def _tiles(self, tiling: Tiling, product: Product) -> list[Tile]:
        winner = self.tunings.tiles.get(product.key)
        tuned = [t for t in tiling.candidates(product) if str(t) == winner] if winner else []
        return tuned + tiling.defaults(product)

    def _limit(self, kernel: cl.Kernel) -> int:
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)

    def _group(self, signature: Signature, limit: int) -> int:
        needed = signature.kernel.group
        return needed if needed > 1 or self.tiling.kind == "cpu" else min(_GPU_GROUP, limit)
