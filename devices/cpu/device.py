"""The cpu device: kernels that LLVM compiles for the host, run on a pool of native threads."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from flowengine.devices.cache import DiskCache
from flowengine.devices.cpu.jit import InstructionSet, Jit
from flowengine.devices.cpu.pool import Pool
from flowengine.devices.cpu.program import CpuProgram
from flowengine.devices.device import Compilation, Device, Program, Store
from flowengine.devices.kernels.routines import KernelRoutine
from flowengine.devices.memory.buffers import Memory
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Workload

if TYPE_CHECKING:
    from flowengine.devices.cpu.compiler import Compiler


class CpuDevice(Device):
    """`threads` is the most threads that compute at once, over all requests."""

    runs_control = uses_our_threads = True
    seconds_per_workload, seconds_per_operation = 1e-7, 2e-11

    def __init__(self, threads: int, cache: DiskCache) -> None:
        instructions, queue = (
            InstructionSet.of_host(),
            PrioritySemaphore("compute", threads, preemptive=True),
        )
        self._target = instructions.target
        super().__init__("cpu", instructions.description, queue, Memory("cpu"))
        self._jit = Jit(instructions, cache)
        self._pool = Pool(self._jit, queue)

    @property
    def code_identity(self) -> str:
        return f"{self._jit.identity} {self._target}"

    @property
    def live_parts(self) -> Sequence[object]:
        return *super().live_parts, self._jit, self._pool

    def refusal(self, workload: Workload) -> str | None:
        return self._compiler.refusal(workload)

    def compile(self, workloads: Sequence[Workload], store: Store) -> Compilation:
        return self._compiler.compile(workloads, store)

    @cached_property
    def _compiler(self) -> "Compiler":
        """A model from the cache needs none of the modules that write kernels."""
        from flowengine.devices.cpu.compiler import Compiler

        return Compiler(self._jit, self._target)

    def link(self, routines: Sequence[KernelRoutine]) -> Program:
        return CpuProgram(routines, self._pool)

    def release_compiler(self) -> None:
        self._jit.release()

    def close(self) -> None:
        self._pool.close()
