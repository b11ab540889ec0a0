"""The cpu device, and its programs: tables of kernel calls for the native runner."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from flowengine.devices.cache import emitter_version
from flowengine.devices.cpu.jit import InstructionSet, Jit
from flowengine.devices.cpu.pool import Call, Pool, Table
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.device import Device, Job, Program, Store
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.program import (
    STATUS_BUFFER,
    KernelProgram,
    KernelRoutine,
    LoweredModel,
)
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.devices.memory.buffers import Buffer, Buffers, Location
from flowengine.devices.memory.spaces import Memory
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes


class CpuDevice(Device):
    uses_our_threads = True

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
        return _Program(routines, self._pool)

    def close(self) -> None:
        self._pool.close()


class _Program(KernelProgram):
    def __init__(self, routines: Sequence[KernelRoutine], pool: Pool) -> None:
        super().__init__(routines)
        self._pool = pool

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        # Base 0 is null, so that a constant's offset from it is its address.
        bases = {STATUS_BUFFER: 1}
        calls = []
        for workload, function, pointers, arguments, items, work in self.launches(sizes, locations):
            words = []
            for buffer, offset in pointers:
                if isinstance(buffer, Buffer):
                    words += [0, buffer.address + offset]
                else:
                    words += [bases.setdefault(buffer, len(bases) + 1), offset]
            calls.append(Call(workload, function, words + arguments, items, work))
        table, keys = Table(calls, self._pool.threads), list(bases)[1:]
        status_words = ctypes.c_int64 * self.status_words

        def run(buffers: Buffers, context: JobContext) -> None:
            status = status_words()
            addresses = [0, ctypes.addressof(status)]
            for key in keys:
                addresses.append(buffers[key].address)
            self._pool.run(table, addresses, context)
            if self.status_words:
                self.raise_reported(list(status), sizes)

        return run
