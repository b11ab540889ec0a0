"""The cpu device: kernels that LLVM compiles for the host, run on a pool of native threads."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from flowengine.devices.cache import emitter_version
from flowengine.devices.cpu.jit import InstructionSet, Jit
from flowengine.devices.cpu.pool import Pool
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.cpu.program import CpuProgram
from flowengine.devices.device import Device, Program, Store
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.routines import KernelRoutine, LoweredModel
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.devices.memory.buffers import Memory
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Workload


class CpuDevice(Device):
    """`threads` is the most threads that compute at once, over all requests."""

    runs_control = uses_our_threads = True
    seconds_per_workload, seconds_per_operation = 1e-7, 2e-11

    def __init__(self, threads: int, cache_dir: Path) -> None:
        instructions, queue = (
            InstructionSet.of_host(),
            PrioritySemaphore("compute", threads, preemptive=True),
        )
        self._target = instructions.target
        super().__init__("cpu", instructions.description, queue, Memory("cpu"))
        self._jit = Jit(instructions, cache_dir)
        self._pool = Pool(self._jit, queue)

    @property
    def identity(self) -> str:
        return f"{super().identity}, {emitter_version('cpu')}"

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self._target)

    def compile(self, workloads: Sequence[Workload], store: Store) -> dict[Workload, KernelRoutine]:
        model = LoweredModel(workloads, self._target, partial(core_tiles, self._target))
        functions = {
            signature: self._jit.load(
                repr(signature), partial(print_kernel, signature, self._target)
            )
            for signature in model.signatures
        }
        return model.routines(functions, store)

    def link(self, routines: Sequence[KernelRoutine]) -> Program:
        return CpuProgram(routines, self._pool)

    def close(self) -> None:
        self._pool.close()
