"""The native runner: code that walks a table of kernel calls on several threads, without the GIL.

The thread that owns a request *leads* it, in a lane of its own. For each step it deals the step's
chunks into one range for each thread, and starts on its own range. *Helpers* are the other threads
of the budget: each takes chunks from the front of its range, then steals from the backs of the
others. A helper steps aside for each further leader. So the same threads speed up a lone request,
and take one request each under load.

A claim is one compare-and-swap, and a step cannot end before its claimed chunks have. So whoever
has claimed a chunk may read the lane's step, and the request's memory is still there.
"""

from collections.abc import Callable

from flowengine.devices.cpu.jit import InstructionSet
from flowengine.devices.cpu.printer import LlvmPrinter, typed
from flowengine.devices.kernels.language import Cell, Index, Pointer, Target, Var
from flowengine.ops.types import BOOL

# A step in the table.
FUNCTION, WORDS, FIRST, ITEMS, CHUNKS = range(STEP_WORDS := 5)
LEAD_WORDS = 6

# The shared state is made of cache lines: a header, a line for each helper, then the lanes.
LINE = 8
THREADS, LEADERS, CLOSING, WORKSPACES = range(4)  # in the header; LEADERS is an address
ASLEEP, LOCK = range(2)  # in a helper's line
# A lane has one line for these, and then a line for each thread's range.
_STEP, _BASES, _UNFINISHED = range(3)
_RANGE_BASE = 1 << 32  # a range is end * _RANGE_BASE + first

# An idle thread spins, then yields its core, and then, if it is a helper, sleeps. Spinning for
# longer answers sooner, but takes time from other threads when cores are short.
_SPINS = 1000
_YIELDS = 400


def state_words(threads: int) -> int:
    return LINE * threads * (threads + 2)


def workspace_bytes(target: Target) -> int:
    return target.workspace + 8 * LINE * LINE  # with room for aligning its parts


class _Printer(LlvmPrinter):
    own_workspace: Var

    def __init__(self, instructions: InstructionSet, name: str, parameter_count: int) -> None:
        super().__init__(instructions.target, name, parameter_count)
        self._is_x86 = instructions.is_x86
        self.state = self.pointer(self.parameters[0])
        self.threads = self.state.load(THREADS)

    def read(self, word: Pointer) -> Var:
        return self.emit(f"load atomic i64, {typed(word)} seq_cst, align 8")

    def update(self, operation: str, word: Pointer, value: Index) -> Var:
        """An atomic `add` or `xchg`. Returns the old value."""
        return self.emit(f"atomicrmw {operation} {typed(word)}, {typed(self.var(value))} seq_cst")

    def swap_if(self, word: Pointer, expected: Var, value: Var) -> Var:
        pair = self.emit(
            f"cmpxchg {typed(word)}, {typed(expected)}, {typed(value)} seq_cst seq_cst"
        )
        return self.emit(f"extractvalue {{i64, i1}} {pair.text}, 1", BOOL)

    def lane(self, number: Var) -> Pointer:
        return self.state + LINE * (self.threads + number * (self.threads + 1))

    def take_workspace(self, number: Var) -> None:
        """The lanes have the first ones, and the helpers the rest."""
        self.own_workspace = self.state.load(WORKSPACES) + number * workspace_bytes(self.target)

    def call_kernel(self, step: Pointer, bases: Var, first: Index, end: Var) -> None:
        function, skipped = self.pointer(step.load(FUNCTION)), step.load(FIRST)
        values = step.load(WORDS), bases, skipped + first, skipped + end, self.own_workspace
        arguments = ", ".join(map(typed, values))
        self.emit(f"call i64 {function.text}({arguments})")

    def work(self, lane: Pointer, thread: Var, may_go_on: Callable[[], Var]) -> Var:
        """Runs chunks of the lane's step until none is left to claim. Says if it ran any."""
        ran = self.cell(False, BOOL)
        for turn in self.range(self.threads):
            word = lane + LINE * (1 + (thread + turn) % self.threads)
            with self.forever():
                chunks = self.read(word)
                first, end = chunks % _RANGE_BASE, chunks // _RANGE_BASE
                with self.when((first >= end) | ~may_go_on()):
                    self.leave()
                own = turn.equals(0)
                rest = self.select(own, chunks + 1, chunks - _RANGE_BASE)
                with self.when(self.swap_if(word, chunks, rest)):
                    self._run_chunk(lane, self.select(own, first, end - 1))
                    ran.set(True)
        return ran.get()

    def _run_chunk(self, lane: Pointer, chunk: Var) -> None:
        step = self.pointer(lane.load(_STEP))
        items, chunks = step.load(ITEMS), step.load(CHUNKS)
        first, end = chunk * items // chunks, (chunk + 1) * items // chunks
        self.call_kernel(step, lane.load(_BASES), first, end)
        self.update("add", lane + _UNFINISHED, -1)

    def idle(self, rounds: Cell) -> None:
        rounds.set(rounds.get() + 1)
        pause = ("llvm.x86.sse2.pause",) if self._is_x86 else ("llvm.aarch64.hint", "i32 1")
        self.statement(self.external("void", *pause))
        with self.when(rounds.get() > _SPINS):
            self.emit(self.external("i32", "sched_yield"))

    def wake(self, end: Var) -> None:
        """Wakes the helpers whose numbers are below `end`."""
        for helper in self.range(1, end):
            line = self.state + LINE * helper
            with self.when(self.read(line + ASLEEP).equals(1)):  # noqa: SIM117
                with self.when(self.update("xchg", line + ASLEEP, 0).equals(1)):
                    lock = typed(self.pointer(line.load(LOCK)))
                    self.statement(self.external("void", "PyThread_release_lock", lock))

    def active_threads(self) -> Var:
        """One leader, and the helpers for which the other leaders leave room.

        A leader counts from when the queue admits it. A helper that started while it was still
        waking would lose its core to it in the middle of a chunk, and hold the others up.
        """
        leaders = self.read(self.pointer(self.state.load(LEADERS)))
        return self.threads + 1 - self.maximum(leaders, 1)


def print_lead(instructions: InstructionSet, name: str) -> str:
    """Runs steps from `start` up to `end`, unless a flag is raised. Returns where it is.

    ctypes is slow to pass arguments, so all but the state come as words, followed by the bases.
    """
    k = _Printer(instructions, name, 2)
    words, bases = k.pointer(k.parameters[1]), k.parameters[1] + 8 * LEAD_WORDS
    lane_number, table, start, end, *flags = map(words.load, range(LEAD_WORDS))
    lane, position = k.lane(lane_number), k.cell(start)
    k.take_workspace(lane_number)
    lane.store(_BASES, bases)
    with k.forever():
        cancelled, outranked = (k.read(k.pointer(flag)) > 0 for flag in flags)
        # One step is always taken, or a run of short urgent requests would allow none.
        with k.when((position.get() >= end) | cancelled | (outranked & (position.get() > start))):
            k.leave()
        address = table + position.get() * (8 * STEP_WORDS)
        step = k.pointer(address)
        chunks, active = step.load(CHUNKS), k.active_threads()
        shared = (chunks > 1) & (active > 1)
        with k.when(~shared):
            k.call_kernel(step, bases, 0, step.load(ITEMS))
        with k.when(shared):
            lane.store(_STEP, address)
            k.update("xchg", lane + _UNFINISHED, chunks)
            for thread in k.range(active):
                first, last = thread * chunks // active, (thread + 1) * chunks // active
                k.update("xchg", lane + LINE * (1 + thread), last * _RANGE_BASE + first)
            k.wake(active)
            k.work(lane, k.var(0), lambda: k.var(True, BOOL))
            rounds = k.cell(0)
            with k.forever():
                with k.when(k.read(lane + _UNFINISHED).equals(0)):
                    k.leave()
                k.idle(rounds)
        position.set(position.get() + 1)
    return k.finish(position.get())


def print_help(instructions: InstructionSet, name: str) -> str:
    """The whole life of a helper, until the pool closes."""
    k = _Printer(instructions, name, 2)
    helper = k.parameters[1]
    k.take_workspace(k.threads + helper)
    line, rounds = k.state + LINE * helper, k.cell(_SPINS + _YIELDS)

    def is_wanted() -> Var:
        return helper < k.active_threads()

    with k.forever():
        for number in k.range(k.threads):
            lane = k.lane((helper + number) % k.threads)
            with k.when(k.read(lane + _UNFINISHED) > 0):  # noqa: SIM117
                with k.when(k.work(lane, helper, is_wanted)):
                    rounds.set(0)
        k.idle(rounds)
        with k.when((rounds.get() > _SPINS + _YIELDS) | ~is_wanted()):
            # A wake-up that is missed here costs one step's help. Closing is never missed.
            k.update("xchg", line + ASLEEP, 1)
            with k.when(k.read(k.state + CLOSING) > 0):
                k.leave()
            lock = typed(k.pointer(line.load(LOCK)))
            k.emit(k.external("i32", "PyThread_acquire_lock", lock, "i32 1"))
            rounds.set(0)
    return k.finish()


def print_close(instructions: InstructionSet, name: str) -> str:
    k = _Printer(instructions, name, 1)
    k.update("xchg", k.state + CLOSING, 1)
    k.wake(k.threads)
    return k.finish()
