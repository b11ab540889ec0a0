"""What the cpu and opencl programs share: a segment as a table of instructions.

An instruction is a kernel call, or one of the jumps that inlined Ifs and Loops become. The table is
made once, for all sizes. Wherever a size belongs it has a register of a `SizeTable`, so filling it
in for new sizes takes a few NumPy gathers, however many calls there are.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from flowengine.devices.device import Library, Program
from flowengine.devices.kernels.routines import KernelRoutine, Place, SharedProduct, Status
from flowengine.devices.memory.buffers import Buffer, Locations
from flowengine.ops import inline
from flowengine.ops.graph import Value, Workload
from flowengine.ops.movement import Concat, Lookup, Slice
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import Dim, Sizes, evaluate
from flowengine.ops.types import Array

# A request's buffers have keys from 0 up. This is the key of its status words, in which kernels
# report bad indices. The keys below it are those of the program's `weights`.
STATUS_KEY = -1


class Opcode(enum.IntEnum):
    """What an instruction does."""

    CALL = 0  # runs its kernel on its items
    SET_COUNTER = 1  # to its number of items
    COUNT_DOWN = 2  # jumps if its counter is zero, and otherwise takes one from it
    JUMP_UNLESS = 3  # the bool at its pointer is true
    JUMP = 4
    CHECK = 5  # fails the request if it has any items


@dataclass
class Instruction:
    """The parts of an instruction that are the same for all sizes."""

    opcode: Opcode
    workload: Workload
    outer: Workload  # the same, unless that is a step of an inlined If or Loop
    library: Library
    pointers: range  # among all the program's
    arguments: range  # likewise
    target: int = 0  # the position of the instruction that it jumps to
    counter: int = 0
    kernel: int | None = None  # its number in the library
    shared: SharedProduct | None = None
    reuses_earlier_items: bool = False

    @property
    def code(self) -> Any:
        """The device's loaded kernel, or None for a jump."""
        return None if self.kernel is None else self.library.kernels[self.kernel]


class Operands(NamedTuple):
    """The numbers that a program's instructions take, for one set of sizes."""

    buffers: Array  # a key for each pointer
    offsets: Array  # in bytes, for each pointer
    arguments: Array
    items: Array  # for each instruction. A call with none is skipped
    work: Array  # for each instruction


class KernelProgram(Program):
    """A device subclasses it, and turns `operands` into a job."""

    def __init__(self, routines: Sequence[KernelRoutine]) -> None:
        linker = _Linker(routines)
        self.routines = {step: routine for routine in routines for step in routine.calls}
        self.instructions, self.counters = linker.instructions, linker.counters
        self.tensors, self.weights = list(linker.tensors), list(linker.weights)
        self.has_loops = any(isinstance(step.op, inline.Repeat) for step in self.routines)
        self.status_words = 2 * len(linker.lookups)  # for each, a flag and the bad index
        self._lookups, self._checks = linker.lookups, linker.checks

        self._sizes = table = SizeTable()
        self._rows = np.array([row for row, _ in linker.pointers], np.intp)
        self._offsets = table.add_all(offset for _, offset in linker.pointers)
        self._arguments = table.add_all(linker.arguments)
        self._items, self._work = table.add_all(linker.items), table.add_all(linker.work)
        self._own_keys = np.arange(STATUS_KEY - len(self.weights), STATUS_KEY + 1)
        self._moves = np.array(linker.moves, np.intp)
        self._move_pointers = np.array(
            [self.instructions[position].pointers.start for position in linker.moves], np.intp
        )

    def scratch(self, workload: Workload) -> Sequence[Value]:
        return self.routines[workload].scratch(workload)

    def weight(self, key: int) -> Buffer:
        return self.weights[STATUS_KEY - 1 - key]

    def operands(self, sizes: Sizes, locations: Locations) -> Operands:
        values = self._sizes.evaluate(sizes)
        # The program's own buffers go last, so that their negative keys are also their rows.
        buffers = np.concatenate([locations.buffers, self._own_keys])[self._rows]
        starts = np.concatenate([locations.offsets, 0 * self._own_keys])[self._rows]
        offsets, items = starts + values[self._offsets], values[self._items]
        if len(self._moves):  # a copy whose two ends have one address is a view, and is skipped
            to, of = self._move_pointers, self._move_pointers + 1
            items[self._moves] *= (buffers[to] != buffers[of]) | (offsets[to] != offsets[of])
        for position, check in self._checks.items():
            items[position] = not check.passes(sizes)
        return Operands(buffers, offsets, values[self._arguments], items, values[self._work])

    def raise_reported(self, status: Sequence[int], sizes: Sizes) -> None:
        """Raises InputError for the first bad index that a kernel reported, if there is one."""
        for number, workload in enumerate(self._lookups):
            if status[2 * number]:
                assert isinstance(workload.op, Lookup)
                extent = evaluate(workload.op.extent([x.type for x in workload.inputs]), sizes)
                with workload.blaming_inputs():
                    raise workload.op.error(status[2 * number + 1], extent)

    def raise_failed_check(self, position: int, sizes: Sizes) -> NoReturn:
        check = self._checks[position]
        check.guards.check(sizes)
        raise self.instructions[position].workload.input_error(check.problem)


class _Linker:
    """Lists the routines' instructions, with their operands as expressions, and aims the jumps."""

    def __init__(self, routines: Iterable[KernelRoutine]) -> None:
        self.instructions: list[Instruction] = []
        self.pointers: list[tuple[int, Dim]] = []  # a tensor's row or an own key, and a byte offset
        self.arguments: list[Dim] = []
        self.items: list[Dim] = []
        self.work: list[Dim] = []
        self.tensors: dict[Value, int] = {}  # with their rows
        self.weights: dict[Buffer, int] = {}  # with their keys
        self.lookups: list[Workload] = []
        self.checks: dict[int, inline.Check] = {}  # by position
        self.moves: list[int] = []  # the positions of the copies that a plan may make views of
        self.counters = 0
        self._open: list[int] = []  # the positions of the jumps that lack a target so far
        for self._routine in routines:
            for workload in self._routine.calls:
                self._add_marker(workload)
                self._add_calls(workload)

    def _add_calls(self, workload: Workload) -> None:
        if isinstance(workload.op, Lookup):
            self.lookups.append(workload)
        for call in self._routine.calls[workload]:
            operands = call.places, call.arguments, call.items, call.work
            position = self._add(Opcode.CALL, workload, *operands)
            added = self.instructions[position]
            added.kernel, added.shared = call.kernel, call.shared
            added.reuses_earlier_items = call.reuses_earlier_items
            if isinstance(workload.op, Concat | Slice):
                self.moves.append(position)

    def _add_marker(self, marker: Workload) -> None:
        match marker.op:
            case inline.Branch() | inline.Repeat(None):
                self._open.append(self._add(Opcode.JUMP_UNLESS, marker, [Place(marker.inputs[0])]))
            case inline.Repeat(count) if count is not None:
                self._add(Opcode.SET_COUNTER, marker, items=count)
                self._open.append(self._add(Opcode.COUNT_DOWN, marker))
                self.instructions[-2].counter = self.instructions[-1].counter = self.counters
                self.counters += 1
            case inline.EndRepeat():
                self.instructions[self._add(Opcode.JUMP, marker)].target = self._open[-1]
                self._jump_here()
            case inline.Otherwise():
                past_the_other_side = self._add(Opcode.JUMP, marker)
                self._jump_here()
                self._open.append(past_the_other_side)
            case inline.EndBranch():
                self._jump_here()
            case inline.Check() as check:
                self.checks[self._add(Opcode.CHECK, marker)] = check

    def _jump_here(self) -> None:
        self.instructions[self._open.pop()].target = len(self.instructions)

    def _add(
        self,
        opcode: Opcode,
        workload: Workload,
        places: Sequence[Place] = (),
        arguments: Sequence[Dim] = (),
        items: Dim = 0,
        work: Dim = 0,
    ) -> int:
        """Returns the instruction's position."""
        spans = (
            range(len(self.pointers), len(self.pointers) + len(places)),
            range(len(self.arguments), len(self.arguments) + len(arguments)),
        )
        self.instructions.append(
            Instruction(opcode, workload, self._routine.workload, self._routine.library, *spans)
        )
        self.pointers += map(self._pointer, places)
        self.arguments += arguments
        self.items.append(items)
        self.work.append(work)
        return len(self.instructions) - 1

    def _pointer(self, place: Place) -> tuple[int, Dim]:
        owner = place.value.storage
        offset = place.offset * owner.type.stored.itemsize
        if isinstance(owner, Status):
            return STATUS_KEY, (len(self.lookups) - 1) * owner.type.nbytes
        if owner in self._routine.constants:
            buffer, start = self._routine.constants[owner]
            key = self.weights.setdefault(buffer, STATUS_KEY - 1 - len(self.weights))
            return key, start + offset
        return self.tensors.setdefault(owner, len(self.tensors)), offset
