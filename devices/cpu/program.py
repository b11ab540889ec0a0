"""A segment on cpu: its instructions in the form that the native runner reads."""

import itertools
import time
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowengine.devices.cpu import runner
from flowengine.devices.cpu.pool import Pool
from flowengine.devices.device import Job, LockstepJob
from flowengine.devices.kernels.program import STATUS_KEY, KernelProgram, Operands
from flowengine.devices.kernels.routines import LEAST_SHARED_BYTES, KernelRoutine
from flowengine.devices.memory.buffers import Buffer, Buffers, Locations
from flowengine.devices.sync.cancellation import Flag, on_main_thread
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.ops.graph import Workload
from flowengine.ops.inline import Marker
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import INT64, Array

_MAX_PARTS = 4096
_LONG_PARTS = 4  # times the usual work at most, since a request can stop only between parts
_SLICE_WORK = 1_000_000_000  # about 10 ms between chances to notice Ctrl-C or a timeout
_GROUP_ROWS = 192  # more would gain little, and would make each request wait longer
_LARGE_CHUNKS = 4  # for each thread. In a group, a step with fewer stays on one thread
_CACHED_BASES = 16
_ENDLESS = 2**63 - 1


class _Bases(NamedTuple):
    """Where a program's pointers start from."""

    keys: list[int]  # of the request's buffers, in the frame's order
    positions: Array  # in the frame, of each pointer's base
    starts: Array  # to add to those


class CpuProgram(KernelProgram):
    """Holds the columns of the runner's table that are the same for all sizes."""

    def __init__(self, routines: Sequence[KernelRoutine], pool: Pool) -> None:
        super().__init__(routines)
        self.pool = pool
        first_status = runner.FRAME_HEADER + self.counters
        self.status = slice(first_status, first_status + self.status_words)  # of a frame
        # A call's words are a base and an offset for each pointer, and then its arguments.
        pointers, order = sum(len(each.pointers) for each in self.instructions), list[int]()
        rows = []
        for each in self.instructions:
            rows.append(
                (each.opcode, 8 * len(order), each.target, runner.FRAME_HEADER + each.counter)
            )
            order += (word for n in each.pointers for word in (n, pointers + n))
            order += (2 * pointers + n for n in each.arguments)
        self._table = np.zeros((len(rows), runner.INSTRUCTION_WORDS), INT64)
        fixed = [runner.OPCODE, runner.WORDS, runner.TARGET, runner.COUNTER]
        self._table[:, fixed] = np.array(rows, INT64).reshape(-1, len(fixed))
        self.has_long_runs = np.array(
            [each.reuses_earlier_items for each in self.instructions], bool
        )
        self.word_order = np.array(order, np.intp)

        shared = {n: each.shared for n, each in enumerate(self.instructions) if each.shared}
        self.shared_positions = np.array(list(shared), np.intp)
        self._table[self.shared_positions, runner.PANELS] = [x.panels for x in shared.values()]
        self._table[self.shared_positions, runner.HEIGHT] = [x.height for x in shared.values()]
        self._row_sizes = SizeTable()
        self._shared_rows = self._row_sizes.add_all(each.rows for each in shared.values())
        # In a loop, one request could keep the others of its group waiting without end.
        weight_bytes = sum(each.weight_bytes for each in shared.values())
        can_share = weight_bytes >= LEAST_SHARED_BYTES and not self.has_loops
        self._row_work = sum(each.row_work for each in shared.values()) if can_share else 0

    def bind(self, sizes: Sizes, locations: Locations) -> Job:
        operands = self.operands(sizes, locations)
        if self._row_work:  # all of the job's work, counted in rows that go through every product
            rows = float(operands.work.sum(dtype=float)) / self._row_work
            if rows <= runner.MAX_ROWS:
                return _LockstepJob(self, sizes, operands, rows)
        return _Job(self, sizes, operands).run

    def bases(self, buffers: Array) -> _Bases:
        """For pointers into the buffers with these keys, which seldom change with the sizes."""
        if found := self._known_bases.get(key := buffers.tobytes()):
            return found
        keys, numbers = np.unique(buffers, return_inverse=True)
        requests: list[int] = keys[keys >= 0].tolist()
        places = [self._base_of(key) for key in keys[keys < 0].tolist()]
        places += [(self.status.stop + number, 0) for number in range(len(requests))]
        found = _Bases(requests, *np.array(places, INT64).reshape(-1, 2)[numbers].T.copy())
        if len(self._known_bases) >= _CACHED_BASES:
            self._known_bases.clear()
        self._known_bases[key] = found
        return found

    def _base_of(self, key: int) -> tuple[int, int]:
        """For one of the program's own buffers: a position in the frame, and what to add to it."""
        if key == STATUS_KEY:
            return runner.SELF, 8 * self.status.start
        return runner.NULL, self.weight(key).address

    @cached_property
    def _known_bases(self) -> dict[bytes, _Bases]:
        """There is one for each way in which the guards of the aliases can come out."""
        return {}

    def shared_rows(self, sizes: Sizes) -> Array:
        """For each of `shared_positions`, a request's rows, or 0 if it has too many to share."""
        rows: Array = self._row_sizes.evaluate(sizes)[self._shared_rows]
        return np.where(rows <= runner.MAX_ROWS, rows, 0)

    @cached_property
    def table(self) -> Array:
        """With the kernels' addresses, which differ from process to process."""
        table = self._table.copy()
        table[:, runner.FUNCTION] = [each.code or 0 for each in self.instructions]
        for row, each in zip(table, self.instructions, strict=True):
            if each.shared:
                row[runner.SHARED] = each.library.kernels[each.shared.kernel]
        return table

    @cached_property
    def progress(self) -> list[float]:
        """For each position, the share of the shared products' weights that comes before it."""
        each_bytes = (each.shared.weight_bytes if each.shared else 0 for each in self.instructions)
        before = list(itertools.accumulate(each_bytes, initial=0))
        return [each / before[-1] for each in before]

    @cached_property
    def spans(self) -> dict[bool, list[tuple[Workload, range]]]:
        """For each position, its workload and all that one's positions: in bodies, and outside."""

        def spans_of(workloads: list[Workload]) -> list[tuple[Workload, range]]:
            found: list[tuple[Workload, range]] = []
            for workload, run in itertools.groupby(workloads):
                count = len(list(run))
                found += [(workload, range(len(found), len(found) + count))] * count
            return found

        return {
            True: spans_of([each.workload for each in self.instructions]),
            False: spans_of([each.outer for each in self.instructions]),
        }


class _Job:
    """A program at one set of sizes. Requests share it, and each has a frame of its own.

    A frame is the runner's header, the loops' counters, the status words, and then the addresses
    of the request's buffers. A pointer's base is a position in the frame.
    """

    def __init__(self, program: CpuProgram, sizes: Sizes, operands: Operands) -> None:
        self._program, self._sizes, self._length = program, sizes, len(program.instructions)
        self._status = program.status
        self._keys, bases, starts = program.bases(operands.buffers)
        words = np.concatenate([bases, starts + operands.offsets, operands.arguments])
        self._words = words[program.word_order]

        items, threads = operands.items, program.pool.threads
        # Where an item builds on the one before, each thread gets one long chunk of a longer part.
        part_work = runner.PART_WORK * np.where(program.has_long_runs, min(threads, _LONG_PARTS), 1)
        most_chunks = threads * np.where(program.has_long_runs, 1, runner.CHUNKS_PER_THREAD)
        parts = np.minimum(operands.work // part_work, items // threads)
        parts = np.maximum(np.minimum(parts, _MAX_PARTS), 1)
        work = operands.work // parts
        chunks = np.minimum(items // parts, work // runner.CHUNK_WORK)
        self._table = table = program.table.copy()
        table[:, runner.WORDS] += Buffer.of(self._words).address
        table[:, runner.ITEMS], table[:, runner.PARTS], table[:, runner.WORK] = items, parts, work
        table[:, runner.CHUNKS] = np.minimum(chunks, most_chunks)

        self._is_long = program.has_loops or operands.work.sum(dtype=float) > runner.PART_WORK
        self._blank = blank = array("q", bytes(8 * self._status.stop))
        blank[runner.TABLE], blank[runner.END] = Buffer.of(table).address, self._length
        blank[runner.ALLOWANCE] = _ENDLESS

    def run(self, buffers: Buffers, context: JobContext) -> None:
        if context.state is None:
            self.begin(buffers, context)
        frame = context.state
        if self._is_long:
            frame[runner.ALLOWANCE] = _SLICE_WORK if self._must_pause(context) else _ENDLESS
        while frame[runner.POSITION] < self._length:
            if context.timings is None:
                self._program.pool.lead(frame, self._is_long)
            elif context.per_workload:
                self._lead_one_workload(frame, context, context.timings)
            else:
                context.timings.append(self._lead_timed(frame, context, None))
            self.conclude(context)
            if context.outranked[0]:
                break
        context.is_finished = frame[runner.POSITION] == self._length

    def begin(self, buffers: Buffers, context: JobContext) -> None:
        frame = context.state = self._blank[:]
        for key in self._keys:
            frame.append(buffers[key].address)
        frame[runner.CANCELLED] = context.cancellation.flag.buffer_info()[0]
        frame[runner.OUTRANKED] = context.outranked.buffer_info()[0]

    def conclude(self, context: JobContext) -> None:
        frame = context.state
        if self._program.status_words:
            self._program.raise_reported(frame[self._status], self._sizes)
        if frame[runner.FAILED]:
            self._program.raise_failed_check(frame[runner.POSITION], self._sizes)
        context.cancellation.check()

    def _must_pause(self, context: JobContext) -> bool:
        """Coming back to Python means waiting for the GIL, so only those who need to do it.

        Ctrl-C and timeouts are noticed there, and so is a bad index in a loop that might never end.
        """
        may_hide_error = self._program.has_loops and self._program.status_words
        return bool(may_hide_error) or context.cancellation.timeout is not None or on_main_thread()

    def _lead_timed(
        self, frame: "array[int]", context: JobContext, workload: Workload | None
    ) -> Timing:
        """The runner notes the times, since waiting for the GIL may take longer than the work."""
        self._program.pool.lead(frame, self._is_long)
        clock = context.clock  # which is trio's if the engine also has a simulated device
        ahead = 0 if clock is time.perf_counter else clock() - time.perf_counter()
        start, end = frame[runner.STARTED] / 1e9, frame[runner.STOPPED] / 1e9
        return Timing(workload, start + ahead, end + ahead)

    def _lead_one_workload(
        self, frame: "array[int]", context: JobContext, timings: list[Timing]
    ) -> None:
        workload, span = self._program.spans[context.times_bodies][frame[runner.POSITION]]
        frame[runner.BEGIN], frame[runner.END] = span.start, span.stop
        try:
            timing = self._lead_timed(frame, context, workload)
        finally:
            frame[runner.BEGIN], frame[runner.END] = 0, self._length
        has_worked = self._table[span.start : span.stop, runner.ITEMS].any()
        if has_worked and not isinstance(workload.op, Marker):
            timings.append(timing)


class _LockstepJob(_Job, LockstepJob):
    """A job with so few rows that it should join others."""

    def __init__(self, program: CpuProgram, sizes: Sizes, operands: Operands, rows: float) -> None:
        super().__init__(program, sizes, operands)
        self.program, self.load = program, max(rows / _GROUP_ROWS, 1 / runner.MAX_MEMBERS)
        self._table[program.shared_positions, runner.ROWS] = program.shared_rows(sizes)
        self._blank[runner.LARGE_CHUNKS] = _LARGE_CHUNKS * program.pool.threads

    def __call__(self, buffers: Buffers, context: JobContext) -> None:
        self.run(buffers, context)

    def lead(self, group: Sequence[JobContext], stop: Flag) -> None:
        assert len(group) <= runner.MAX_MEMBERS
        own, is_long = group[0], self._is_long or len(group) > 1
        own.state[runner.ALLOWANCE] = _SLICE_WORK if is_long and self._must_pause(own) else _ENDLESS
        frames = [each.state.buffer_info()[0] for each in group]
        record = array("q", [len(group), stop.buffer_info()[0], *frames])
        while self._program.pool.lead_group(record, is_long):
            own.cancellation.check()
        own.cancellation.check()

    def progress(self, state: "array[int]") -> float:
        return self._program.progress[state[runner.POSITION]]

    def is_over(self, context: JobContext) -> bool:
        return bool(context.state[runner.POSITION] == self._length or context.state[runner.FAILED])
