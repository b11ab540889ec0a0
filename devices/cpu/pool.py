"""The Python side of the native runner: its threads, its shared state and its tables."""

import ctypes
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowengine.devices.buffers import Buffer
from flowengine.devices.cancellation import Cancellation
from flowengine.devices.cpu import runner
from flowengine.devices.cpu.jit import InstructionSet, Jit
from flowengine.ops.types import INT64

_CHUNK_WORK = 200_000  # a few microseconds: less is not worth handing to another core
_CHUNKS_PER_THREAD = 16  # more even out the threads' ends, and cost more claims
_SLICE_WORK = 1_000_000_000  # about 10 ms between chances to notice Ctrl-C or a timeout

# Python's own locks are portable semaphores, and native code can wait on one without the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Step(NamedTuple):
    function: int
    words: list[int]
    items: int
    work: int


class Table:
    """Steps in the form that native code reads. Requests share it, and never change it."""

    def __init__(self, steps: Sequence[Step], threads: int) -> None:
        self.length = len(steps)
        self._words = np.array([word for step in steps for word in step.words], INT64)
        self._steps = np.empty((len(steps), runner.STEP_WORDS), INT64)
        self.address = self._steps.ctypes.data
        words = self._words.ctypes.data
        for row, step in zip(self._steps, steps, strict=True):
            chunks = min(step.items, step.work // _CHUNK_WORK, threads * _CHUNKS_PER_THREAD)
            row[:] = step.function, words, step.items, chunks
            words += 8 * len(step.words)
        slices = [work // _SLICE_WORK for work in itertools.accumulate(s.work for s in steps)]
        self.pauses = [n for n in range(1, len(steps)) if slices[n] != slices[n - 1]]


class Pool:
    def __init__(self, jit: Jit, threads: int) -> None:
        self.threads = threads
        self._jit = jit
        self._lead = self._load(runner.print_lead, 7)
        self._close = self._load(runner.print_close, 1)
        run_helper = self._load(runner.print_help, 2)

        words = runner.state_words(threads)
        self._state = Buffer.on_host(8 * words)
        lines = self._state.array(0, (words // runner.LINE, runner.LINE), INT64)
        lines[:] = 0
        lines[0, runner.THREADS] = threads
        self._lanes = list(range(threads))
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

    def run(self, table: Table, bases: Sequence[int], cancellation: Cancellation) -> None:
        """Leads a table to its end. At most `threads` callers may be in here at once."""
        addresses = (ctypes.c_int64 * len(bases))(*bases)
        pointers = ctypes.addressof(addresses), ctypes.addressof(cancellation.flag)
        # Coming back to Python means waiting for the GIL, so only those who need to do it.
        polls = (
            cancellation.timeout is not None
            or threading.current_thread() is threading.main_thread()
        )
        lane, position = self._lanes.pop(), 0
        try:
            for end in (*(table.pauses if polls else ()), table.length):
                position = self._lead(
                    self._state.address, lane, table.address, position, end, *pointers
                )
                cancellation.check()
        finally:
            self._lanes.append(lane)

    def close(self) -> None:
        self._close(self._state.address)
        while self._helpers:
            self._helpers.pop().join()

    def _help(self, run_helper: Callable[[int, int], int], number: int) -> None:
        run_helper(self._state.address, number)

    def _load(self, print_function: Callable[[InstructionSet, str], str], parameters: int) -> Any:
        source = partial(print_function, self._jit.instructions)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)
        return prototype(self._jit.load(print_function.__name__, source))
