"""Runs cpu's kernels with every tensor between pages that may not be touched.

Each workload runs twice on copies of its tensors: once with each starting right after such a page,
and once with each ending right before one. A kernel that strays by a byte kills the process.
"""

import ctypes
import mmap

import numpy as np

from flowengine.devices.cpu.program import CpuProgram
from flowengine.devices.memory.buffers import Buffer, Locations
from flowengine.devices.sync.job_context import JobContext
from flowengine.ops.sizes import evaluate

GUARD = 1 << 24  # bytes on each side, so that a whole row too far still lands in it
protect = ctypes.CDLL(None).mprotect
protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(engine):
    cpu = engine._runtime.devices[0]
    cpu.link = lambda routines: GuardedProgram(routines, cpu._pool)
    return engine


def between_guards(address, nbytes, at_end):
    span = nbytes + -nbytes % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, span + 2 * GUARD, mmap.MAP_PRIVATE), np.uint8)
    base, start = whole.ctypes.data, GUARD + (span - nbytes) * at_end
    assert protect(base, GUARD, 0) == protect(base + GUARD + span, GUARD, 0) == 0
    ctypes.memmove(base + start, address, nbytes)
    return Buffer(whole[start : start + nbytes], nbytes, base + start)


class GuardedProgram(CpuProgram):
    def bind(self, sizes, locations):
        places = dict(zip(self.tensors, zip(*locations, strict=True), strict=True))

        def run(buffers, context):
            for routine in {id(each): each for each in self.routines.values()}.values():
                alone, addresses = CpuProgram([routine._replace(constants={})], self.pool), {}
                for value in alone.tensors:
                    buffer, offset = routine.constants.get(value) or places[value]
                    addresses[value] = buffers.get(buffer, buffer).address + int(offset)
                self._run_alone(alone, routine.workload, addresses, sizes, context)

        return run

    def _run_alone(self, alone, workload, addresses, sizes, context):
        for at_end in (False, True):
            copies = {
                value: between_guards(address, max(evaluate(value.type.nbytes, sizes), 0), at_end)
                for value, address in addresses.items()
            }
            job = alone.bind(sizes, Locations.apart(range(len(copies))))
            job(dict(enumerate(copies.values())), JobContext(context.rank, context.cancellation))
        for value in copies.keys() & workload.outputs:
            ctypes.memmove(addresses[value], copies[value].address, copies[value].nbytes)
