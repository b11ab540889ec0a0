"""Runs cpu's kernels with every tensor between pages that may not be touched.

Each workload runs twice on copies of its tensors: once with each starting right after such a page,
and once with each ending right before one. A kernel that strays by a byte kills the process.
"""

import ctypes
import mmap
import sys

import numpy as np

from flowengine.devices.cpu.program import CpuProgram
from flowengine.devices.memory.buffers import Buffer, Locations
from flowengine.devices.sync.job_context import JobContext
from flowengine.ops.sizes import evaluate

GUARD = 1 << 24  # bytes on each side, so that a whole row too far still lands in it


def forbid(address):
    """Makes any use of the next `GUARD` bytes a fault."""
    span = ctypes.c_void_p(address), ctypes.c_size_t(GUARD)
    if sys.platform == "win32":
        no_access, before = 1, ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(*span, no_access, before)
    else:
        assert ctypes.pythonapi.mprotect(*span, 0) == 0


def guarded(engine):
    cpu = engine._runtime.devices[0]
    cpu.link = lambda routines: GuardedProgram(routines, cpu._pool)
    return engine


def between_guards(address, nbytes, at_end):
    span = nbytes + -nbytes % mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, span + 2 * GUARD, access=mmap.ACCESS_COPY), np.uint8)
    base, start = whole.ctypes.data, GUARD + (span - nbytes) * at_end
    forbid(base)
    forbid(base + GUARD + span)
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
