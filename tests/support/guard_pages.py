"""Runs cpu's kernels with every tensor between pages that may not be touched.

Each workload runs twice on copies of its tensors: once with each starting right after such a page,
and once with each ending right before one. A kernel that strays by a byte kills the process.
"""

import ctypes
import mmap
from dataclasses import replace

import numpy as np

from flowengine.devices.cpu.device import _Program
from flowengine.devices.kernels.lowering import STATUS
from flowengine.devices.memory.buffers import Buffer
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


class GuardedProgram(_Program):
    def bind(self, sizes, locations):
        def run(buffers, turn):
            for routine in self.routines.values():
                places = (place for entry in routine.entries for place in entry.call.places)
                addresses = {}
                for value in {place.value.storage for place in places} - {STATUS}:
                    buffer, offset = routine.constants.get(value) or locations[value]
                    addresses[value] = buffers.get(buffer, buffer).address + offset
                self._run_alone(routine, addresses, sizes, turn)

        return run

    def _run_alone(self, routine, addresses, sizes, turn):
        alone = _Program([replace(routine, constants={})], self._pool)
        for at_end in (False, True):
            copies = {
                value: between_guards(address, evaluate(value.type.nbytes, sizes), at_end)
                for value, address in addresses.items()
            }
            job = alone.bind(sizes, {value: (copy, 0) for value, copy in copies.items()})
            job({}, JobContext(turn.rank, turn.cancellation))
        for value in copies.keys() & routine.workload.outputs:
            ctypes.memmove(addresses[value], copies[value].address, copies[value].nbytes)
