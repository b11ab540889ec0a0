"""A segment on opencl: the host follows its instructions, and queues a launch for each call.

A loop whose number of rounds is known is queued without waiting for the device. Only a condition
that comes from data makes the host wait, to read it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from flowengine.devices.device import Job
from flowengine.devices.kernels.program import STATUS_KEY, Instruction, KernelProgram, Opcode
from flowengine.devices.kernels.routines import KernelRoutine
from flowengine.devices.memory.buffers import Buffer, Buffers, Locations
from flowengine.devices.opencl.compiler import OpenClLibrary
from flowengine.devices.opencl.indices import IndexGuard
from flowengine.devices.opencl.queue import ComputeQueue, Launch, Launches
from flowengine.devices.opencl.tiling import Tiling
from flowengine.devices.sync.job_context import JobContext
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import BOOL, INT64

_GROUPS_PER_CORE = 16  # on a CPU, where each group is one work-item with many items
# A few milliseconds. Smaller batches stop sooner, but run dry while Python waits for the GIL.
_BATCH_WORK = {"cpu": 4e8, "integrated": 1e9, "discrete": 2e10}


class OpenClProgram(KernelProgram):
    """Holds what its launches have in common for all sizes."""

    def __init__(
        self, routines: Sequence[KernelRoutine], queue: ComputeQueue, tiling: Tiling
    ) -> None:
        super().__init__(routines)
        self.queue, self.tiling = queue, tiling
        self.guard = IndexGuard(self) if tiling.target.is_gpu else None
        self.groups = np.array(list(map(_group_of, self.instructions)), INT64)
        # A call's words are its items, each work-item's share, its offsets and its arguments.
        count, order = len(self.instructions), list[int]()
        pointers = sum(len(each.pointers) for each in self.instructions)
        self.word_bytes: list[slice] = []
        for position, each in enumerate(self.instructions):
            start = 8 * len(order)
            order += position, count + position, *(2 * count + n for n in each.pointers)
            order += (2 * count + pointers + n for n in each.arguments)
            self.word_bytes.append(slice(start, 8 * len(order)))
        self.word_order = np.array(order, np.intp)

    def bind(self, sizes: Sizes, locations: Locations) -> Job:
        return _Job(self, sizes, locations).run


def _group_of(instruction: Instruction) -> int:
    assert isinstance(instruction.library, OpenClLibrary)
    return 1 if instruction.kernel is None else instruction.library.groups[instruction.kernel]


def _widened(instruction: Instruction) -> Instruction:
    assert isinstance(instruction.library, OpenClLibrary)
    return replace(instruction, library=instruction.library.wide)


class _Job:
    """A program at one set of sizes. Requests share it, and never change it."""

    def __init__(self, program: OpenClProgram, sizes: Sizes, locations: Locations) -> None:
        self._program, self._sizes, self._memory = program, sizes, program.queue.memory
        keys, offsets, arguments, items, work = operands = program.operands(sizes, locations)
        self._too_large = program.guard.too_large(sizes, operands) if program.guard else ()
        groups, shares = program.groups, np.ones_like(items)
        if program.tiling.kind == "cpu":
            spread = -(-items // (_GROUPS_PER_CORE * program.tiling.units))
            shares = np.where(groups == 1, spread.clip(1), 1)
        self._operands = items, shares, offsets, arguments
        self._words = self._pack(0)
        self._work_items = (-(-items // (shares * groups)) * groups).tolist()
        self._groups = groups.tolist()
        self._keys, self._offsets = keys.tolist(), offsets.tolist()
        self._items, self._work = items.tolist(), work.tolist()
        self._weights = {key: program.weight(key) for key in set(self._keys) if key < STATUS_KEY}

    def run(self, buffers: Buffers, context: JobContext) -> None:
        program = self._program
        if context.state is None:
            own = {**buffers, **self._weights}
            if program.status_words:
                own[STATUS_KEY] = self._memory.allocate(8 * program.status_words)
                self._memory.upload(np.zeros(program.status_words, INT64), own[STATUS_KEY], 0)
            context.state = Launches(self._launches(own)), own
        launches, own = context.state
        program.queue.run(launches, _BATCH_WORK[program.tiling.kind], context)
        self._raise_reported(own)

    def _pack(self, starts: Sequence[int] | int) -> bytes:
        """The words of all the calls. `starts` are added to the pointers' offsets."""
        items, shares, offsets, arguments = self._operands
        words = np.concatenate([items, shares, offsets + starts, arguments])
        return words[self._program.word_order].tobytes()

    def _launches(self, buffers: dict[int, Buffer]) -> Iterator[Launch]:
        program, keys = self._program, self._keys
        natives = {key: self._memory.native(buffers[key]) for key in set(keys)}
        own = {key: buffers[key] for key in natives if buffers[key].owner}
        words = self._words
        if self._memory.sharing_unit > 1 and keys:
            starts = {key: self._memory.start_of(buffers[key]) for key in natives}
            words = self._pack([starts[key] for key in keys])
        position, counters = 0, [0] * program.counters
        while position < len(program.instructions):
            each, items, jumps = program.instructions[position], self._items[position], False
            match each.opcode:
                case Opcode.CALL if items:
                    yield Launch(
                        _widened(each) if position in self._too_large else each,
                        [natives[keys[pointer]] for pointer in each.pointers],
                        [own[keys[p]] for p in each.pointers if keys[p] in own] if own else (),
                        words[program.word_bytes[position]],
                        self._work_items[position],
                        self._groups[position],
                        self._work[position],
                    )
                case Opcode.SET_COUNTER:
                    counters[each.counter] = items
                case Opcode.COUNT_DOWN:
                    jumps = counters[each.counter] <= 0
                    counters[each.counter] -= 1
                case Opcode.JUMP_UNLESS:
                    jumps = not self._read_flag(buffers, each.pointers.start)
                case Opcode.JUMP:
                    jumps = True
                case Opcode.CHECK if items:
                    program.raise_failed_check(position, self._sizes)
            position = each.target if jumps else position + 1

    def _read_flag(self, buffers: Buffers, pointer: int) -> bool:
        self._program.queue.native.finish()
        self._raise_reported(buffers)  # or a loop that a bad index has spoilt might never end
        flag = np.empty(1, BOOL)
        self._memory.download(buffers[self._keys[pointer]], self._offsets[pointer], flag)
        return bool(flag[0])

    def _raise_reported(self, buffers: Buffers) -> None:
        if self._program.status_words:
            status = np.empty(self._program.status_words, INT64)
            self._memory.download(buffers[STATUS_KEY], 0, status)
            self._program.raise_reported(status.tolist(), self._sizes)
