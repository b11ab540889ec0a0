"""The cpu device, and its programs: tables of kernel calls for the native runner."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from flowengine.devices.buffers import Buffer, Buffers, Location
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.cpu.jit import InstructionSet, Jit
from flowengine.devices.cpu.pool import Pool, Step, Table
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.device import Constants, Device, Job, Program, Store
from flowengine.devices.kernels import lowering
from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.program import STATUS_BUFFER, CallList, KernelProgram, LoweredModel
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.devices.memory import Memory
from flowengine.ops.graph import Value, Workload
from flowengine.ops.sizes import Sizes


class CpuDevice(Device):
    def __init__(self, threads: int, cache_dir: Path) -> None:
        instructions = InstructionSet.of_host()
        self._target = instructions.target
        super().__init__("cpu", instructions.description, threads, Memory("cpu"))
        self._jit = Jit(instructions, cache_dir)
        self._pool = Pool(self._jit, threads)

    def refusal(self, workload: Workload) -> str | None:
        return lowering.refusal(workload, self._target)

    def compile(self, segments: Sequence[Sequence[Workload]], store: Store) -> list[Program]:
        model = LoweredModel(segments, self._target, partial(core_tiles, self._target))
        constants = model.store_constants(store)
        functions = {
            signature: self._jit.load(
                repr(signature), partial(print_kernel, signature, self._target)
            )
            for signature in model.signatures
        }
        return [_Program(calls, functions, constants, self._pool) for calls in model.segments]

    def close(self) -> None:
        self._pool.close()


class _Program(KernelProgram):
    def __init__(
        self,
        calls: CallList,
        functions: Mapping[Signature, int],
        constants: Constants,
        pool: Pool,
    ) -> None:
        super().__init__(calls)
        self._functions = [functions[signature] for signature in calls.signatures]
        self._constants = constants
        self._pool = pool

    def bind(self, sizes: Sizes, locations: Mapping[Value, Location]) -> Job:
        # Base 0 is null, so that a constant's offset from it is its address.
        bases = {STATUS_BUFFER: 1}
        steps = []
        for launch in self.calls.launches(sizes, locations, self._constants):
            words = []
            for buffer, offset in launch.pointers:
                if isinstance(buffer, Buffer):
                    words += [0, buffer.address + offset]
                else:
                    words += [bases.setdefault(buffer, len(bases) + 1), offset]
            function = self._functions[launch.number]
            steps.append(Step(function, words + launch.arguments, launch.items, launch.work))
        table, keys = Table(steps, self._pool.threads), list(bases)[1:]
        status_words = ctypes.c_int64 * self.calls.status_words

        def run(buffers: Buffers, cancellation: Cancellation) -> None:
            status = status_words()
            addresses = [0, ctypes.addressof(status), *(buffers[key].address for key in keys)]
            self._pool.run(table, addresses, cancellation)
            self.calls.raise_reported(list(status), sizes)

        return run
