"""The Python side of the native runner: its threads, and the state that they share."""

import ctypes
import importlib
import threading
import weakref
from array import array
from collections.abc import Callable
from functools import partial

from flowengine.devices import host
from flowengine.devices.cpu import runner
from flowengine.devices.cpu.cores import step_aside
from flowengine.devices.cpu.jit import CpuLibrary, Jit
from flowengine.devices.memory.buffers import Buffer
from flowengine.devices.sync.cancellation import new_flag
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.ops.types import INT64

# The runner's functions, with the modules that print them. All but the last take the state first.
_RUNNER = {
    "print_lead": "runner_code",
    "print_help": "runner_code",
    "print_close": "runner_code",
    "print_lead_group": "lockstep_code",
    "print_small_steps": "lockstep_code",
}
_WORD = ctypes.c_void_p  # of 64 bits. ctypes converts it in half the time of a `c_int64`
_UNARY = ctypes.CFUNCTYPE(ctypes.c_int64, _WORD)
_BINARY = ctypes.CFUNCTYPE(ctypes.c_int64, _WORD, _WORD)

# Python's own locks are portable semaphores, and native code can wait on one without the GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Pool:
    """The helper threads, which assist whichever threads are running programs."""

    def __init__(self, jit: Jit, queue: PrioritySemaphore) -> None:
        """Each holder of the queue may lead."""
        self.threads = threads = queue.slots
        self._leaders = queue.occupancy
        self._crowded = queue.is_crowded if threads >= host.cores() else new_flag()
        self._library = CpuLibrary(
            jit, [jit.compile(name, partial(_print_runner, jit, name)) for name in _RUNNER]
        )
        lead, run_helper, close, lead_group, small_steps = self._library.kernels
        self._lead_group = _BINARY(lead_group)
        self._lead, self._close, run_helper = _BINARY(lead), _UNARY(close), _BINARY(run_helper)

        words = runner.state_words(threads)
        self._state = Buffer.on_host(8 * words)
        lines = self._state.array(0, (words // runner.LINE, runner.LINE), INT64)
        lines[:] = 0
        lines[0, runner.THREADS] = threads
        lines[0, runner.SMALL_STEPS] = small_steps
        lines[0, runner.LEADERS] = self._leaders.buffer_info()[0]
        lines[0, runner.CROWDED] = self._crowded.buffer_info()[0]
        self._workspaces = Buffer.on_host(
            2 * threads * runner.workspace_bytes(jit.instructions.target)
        )
        lines[0, runner.WORKSPACES] = self._workspaces.address
        self._cores: dict[int, int] = {}  # on which each leader of a long program began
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

    def lead(self, frame: "array[int]", is_long: bool) -> None:
        """Runs the frame's program on this thread."""
        if is_long:
            self._on_own_core(self._lead, frame)
        else:
            self._lead(self._state.address, frame.buffer_info()[0])

    def lead_group(self, group: "array[int]", is_long: bool) -> bool:
        """Runs a group on this thread. Says whether it stopped only for its allowance."""
        if is_long:
            return bool(self._on_own_core(self._lead_group, group))
        return bool(self._lead_group(self._state.address, group.buffer_info()[0]))

    def _on_own_core(self, lead: Callable[[int, int], int], record: "array[int]") -> int:
        thread = threading.get_ident()
        try:
            others = [core for other, core in self._cores.copy().items() if other != thread]
            self._cores[thread] = step_aside(others)
            return lead(self._state.address, record.buffer_info()[0])
        finally:
            self._cores.pop(thread, None)

    def close(self) -> None:
        self._close(self._state.address)
        while self._helpers:
            self._helpers.pop().join()

    def _help(self, run_helper: Callable[[int, int], int], number: int) -> None:
        run_helper(self._state.address, number)


def _print_runner(jit: Jit, function: str, name: str) -> str:
    """A warm start does not import the modules that do this."""
    module = importlib.import_module(f"flowengine.devices.cpu.{_RUNNER[function]}")
    source: str = getattr(module, function)(jit.instructions, name)
    return source
