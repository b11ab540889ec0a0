"""The Python side of the native runner: its threads, its shared state and its tables."""

import ctypes
import itertools
import threading
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowengine.devices.cpu import runner
from flowengine.devices.cpu.cores import NO_CORE, step_aside
from flowengine.devices.cpu.jit import InstructionSet, Jit
from flowengine.devices.memory.buffers import Buffer
from flowengine.devices.sync.cancellation import on_main_thread
from flowengine.devices.sync.job_context import JobContext, Timing
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.graph import Workload
from flowengine.ops.types import INT64

_CHUNK_WORK = 200_000  # a few microseconds: less is not worth handing to another core
_CHUNKS_PER_THREAD = 16  # more even out the threads' ends, and cost more claims
_STEP_WORK = 64_000_000  # under 1 ms: a longer call is cut up, since only a step's end can stop it
_MAX_PARTS = 4096
_SLICE_WORK = 1_000_000_000  # about 10 ms between chances to notice Ctrl-C or a timeout

# Python's own locks are portable semaphores, and native code can wait on one without the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Call(NamedTuple):
    workload: Workload
    function: int
    words: list[int]
    items: int
    work: int


class Table:
    """Calls as steps that native code can read. Requests share it, and never change it."""

    def __init__(self, calls: Sequence[Call], threads: int) -> None:
        self._words = np.array([word for call in calls for word in call.words], INT64)
        words, steps, totals = self._words.ctypes.data, [], [0]
        self.workloads: dict[Workload, int] = {}  # with the position at which each ends
        for call in calls:
            parts = max(min(call.work // _STEP_WORK, call.items // threads, _MAX_PARTS), 1)
            work = call.work // parts
            for first, end in itertools.pairwise(n * call.items // parts for n in range(parts + 1)):
                chunks = min(end - first, work // _CHUNK_WORK, threads * _CHUNKS_PER_THREAD)
                steps.append((call.function, words, first, end - first, chunks))
                totals.append(totals[-1] + work)
            words += 8 * len(call.words)
            self.workloads[call.workload] = len(steps)
        self.length, self._steps = len(steps), np.array(steps, INT64)
        self.address = self._steps.ctypes.data
        self.is_long = totals[-1] > _STEP_WORK  # enough to be worth moving a thread for
        slices = [total // _SLICE_WORK for total in totals]
        self.pauses = [n for n in range(1, len(steps)) if slices[n] != slices[n - 1]]


class Pool:
    def __init__(self, jit: Jit, queue: PrioritySemaphore) -> None:
        """Each holder of the queue may lead."""
        self.threads = threads = queue.slots
        self._leaders = queue.occupancy
        self._jit = jit
        self._lead = self._load(runner.print_lead, ctypes.c_char_p)
        self._close = self._load(runner.print_close)
        run_helper = self._load(runner.print_help, ctypes.c_int64)

        words = runner.state_words(threads)
        self._state = Buffer.on_host(8 * words)
        lines = self._state.array(0, (words // runner.LINE, runner.LINE), INT64)
        lines[:] = 0
        lines[0, runner.THREADS] = threads
        lines[0, runner.LEADERS] = ctypes.addressof(self._leaders)
        self._workspaces = Buffer.on_host(
            2 * threads * runner.workspace_bytes(jit.instructions.target)
        )
        lines[0, runner.WORKSPACES] = self._workspaces.address
        self._lanes = list(range(threads))
        self._cores = [NO_CORE] * threads  # on which each lane's leader began
        self._helpers: list[threading.Thread] = []
        for number in range(1, threads):
            lock = _new_lock()
            weakref.finalize(self, _free_lock, lock).atexit = False
            _acquire_lock(lock, 1)
            lines[number, runner.LOCK] = lock
            # The thread holds on to the pool, and so to the code that it runs.
            helper = threading.Thread(
                target=self._help, args=(run_helper, number), name="flowengine-cpu", daemon=True
            )
            helper.start()
            self._helpers.append(helper)

    def run(self, table: Table, bases: Sequence[int], context: JobContext) -> None:
        """Leads a table from the turn's position. At most `threads` callers may be here at once."""
        lane = self._lanes.pop()
        try:
            if table.is_long:
                self._cores[lane] = step_aside(self._cores)
            if context.timings is None or not context.per_workload:
                return self._lead_until(table.length, lane, table, bases, context)
            for workload, end in table.workloads.items():
                position, began = context.position, context.clock()
                self._lead_until(end, lane, table, bases, context)
                if context.position > position:
                    context.timings.append(Timing(workload, began, context.clock()))
                    if context.outranked.value:
                        return
        finally:
            self._cores[lane] = NO_CORE
            self._lanes.append(lane)

    def _lead_until(
        self, end: int, lane: int, table: Table, bases: Sequence[int], context: JobContext
    ) -> None:
        cancellation, stops = context.cancellation, [end]
        # Coming back to Python means waiting for the GIL, so only those who need to do it.
        if table.pauses and (cancellation.timeout is not None or on_main_thread()):
            stops = [*(n for n in table.pauses if context.position < n < end), end]
        flags = ctypes.addressof(cancellation.flag), ctypes.addressof(context.outranked)
        for stop in stops:
            words = array("q", (lane, table.address, context.position, stop, *flags, *bases))
            context.stop_at(self._lead(self._state.address, words.tobytes()), table.length)
            cancellation.check()
            if context.outranked.value:
                return

    def close(self) -> None:
        self._close(self._state.address)
        while self._helpers:
            self._helpers.pop().join()

    def _help(self, run_helper: Callable[[int, int], int], number: int) -> None:
        run_helper(self._state.address, number)

    def _load(self, print_function: Callable[[InstructionSet, str], str], *others: Any) -> Any:
        """Each function takes the state's address first."""
        source = partial(print_function, self._jit.instructions)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *others)
        return prototype(self._jit.load(print_function.__name__, source))
