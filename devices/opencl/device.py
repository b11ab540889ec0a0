"""The opencl device: kernels that the driver builds from OpenCL C, on one in-order queue."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyopencl as cl

from flowengine.devices.cache import DiskCache
from flowengine.devices.device import Compilation, Device, Program, Store
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.routines import KernelRoutine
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


class OpenClDevice(Device):
    """One OpenCL device, with a context and a compute queue of its own."""

    memory: OpenClMemory
    runs_control = is_slow_to_compile = True

    def __init__(self, name: str, cache: DiskCache, discrete: bool) -> None:
        devices = platforms.list_devices()
        if name not in devices:
            raise DeviceError(f"there is no device {name!r}: found only {', '.join(devices)}")
        self._device = devices[name]
        with driver_errors(name):
            context = cl.Context([self._device])
            self.tiling = platforms.tiling_for(context)
            self.tunings = Tunings(cache.folder / "opencl", platforms.identify(self._device))
            self._compiler = Compiler(name, context, self.tiling.target, cache)
            memory = OpenClMemory(name, context, discrete)
            self.queue = ComputeQueue(context, memory)
            super().__init__(name, platforms.describe(self._device), self.queue.semaphore, memory)

    @property
    def identity(self) -> str:
        driver, tiles = platforms.identify(self._device), sorted(self.tunings.tiles.items())
        return f"{driver}, {self.tiling}, {tiles}"

    @property
    def code_identity(self) -> str:
        return f"{self.identity}, {self.memory.isolation}, {self.memory.largest}"

    @property
    def live_parts(self) -> Sequence[object]:
        return *super().live_parts, self._compiler, self.queue, self.tiling

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self.tiling.target)

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        return self.compile_with(self._tiles, workloads, store)

    def compile_with(
        self,
        tiles: Callable[[Tiling, Product], Iterable[Tile]],
        workloads: Sequence[Workload],
        store: Store,
    ) -> Compilation:
        tiling = self.tiling
        while True:
            model = LoweredModel(workloads, tiling.target, partial(tiles, tiling))
            library = self._compiler.build(list(model.signatures))
            with driver_errors(self.name):
                # Only a built kernel knows its limit, which is lower if it needs many registers.
                most = (min(self._limit(kernel), tiling.max_group) for kernel in library.kernels)
                limits = dict(zip(model.signatures, most, strict=True))
            exceeded = [limit for s, limit in limits.items() if s.kernel.group > limit]
            if not exceeded:
                library.groups = [self._group(s, limit) for s, limit in limits.items()]
                return model.compilation(library, store)
            if min(exceeded) == tiling.max_group:
                raise DeviceError(f"{self.name}: a kernel may have groups of only {min(exceeded)}")
            tiling = tiling.limited_to(min(exceeded))

    def link(self, routines: Sequence[KernelRoutine]) -> Program:
        return OpenClProgram(routines, self.queue, self.tiling)

    def self_test(self) -> None:
        super().self_test()
        self.memory.test_kernel(self.queue.native)

    def _tiles(self, tiling: Tiling, product: Product) -> list[Tile]:
        winner = self.tunings.tiles.get(product.key)
        tuned = [t for t in tiling.candidates(product) if str(t) == winner] if winner else []
        return tuned + tiling.defaults(product)

    def _limit(self, kernel: cl.Kernel) -> int:
        return kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)

    def _group(self, signature: Signature, limit: int) -> int:
        needed = signature.kernel.group
        return needed if needed > 1 or self.tiling.kind == "cpu" else min(_GPU_GROUP, limit)
