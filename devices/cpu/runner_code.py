"""Prints the native runner, which `runner.py` describes, as LLVM IR."""

from collections.abc import Callable

from flowengine.devices.cpu.jit import PERF_COUNTER, InstructionSet
from flowengine.devices.cpu.printer import LlvmPrinter, typed
from flowengine.devices.cpu.runner import (
    ALLOWANCE,
    ASLEEP,
    BEGIN,
    CANCELLED,
    CHUNKS,
    CLOSING,
    COUNTER,
    CROWDED,
    END,
    FAILED,
    FUNCTION,
    INSTRUCTION_WORDS,
    ITEMS,
    LEADERS,
    LEAST_WORK,
    LINE,
    LOCK,
    NEXT_OFFER,
    OFFERS,
    OPCODE,
    OUTRANKED,
    PART,
    PARTS,
    POSITION,
    SELF,
    STARTED,
    STOPPED,
    TABLE,
    TARGET,
    THREADS,
    WORDS,
    WORK,
    WORKSPACES,
    workspace_bytes,
)
from flowengine.devices.kernels.language import Cell, Index, Pointer, Var
from flowengine.devices.kernels.program import Opcode
from flowengine.ops.types import BOOL

INSTRUCTION_WORK = 10_000  # counted for each, so that a loop of tiny calls uses its allowance too

# A lane has one line for these, and then a line for each thread's range.
_IS_TAKEN, _INSTRUCTION, _FRAME, _FIRST, _COUNT, _UNFINISHED, _NEXT_OFFER, _UNOFFERED = range(8)
_RANGE_BASE = 1 << 32  # a range is end * _RANGE_BASE + first

# An idle thread spins, then yields its core, and then, if it is a helper, sleeps. Spinning for
# longer answers sooner, but takes time from other threads when cores are short.
_SPINS = 1000
_YIELDS = 400
_INSTRUCTION_BARRIER = "llvm.aarch64.isb", "i32 15"


class RunnerPrinter(LlvmPrinter):
    """Adds the atomic operations and the routines that leaders and helpers share."""

    own_workspace: Var

    def __init__(self, instructions: InstructionSet, name: str, parameter_count: int) -> None:
        super().__init__(instructions.target, name, parameter_count)
        self._is_x86 = instructions.is_x86

    @property
    def state(self) -> Pointer:
        return self.pointer(self.parameters[0])

    @property
    def threads(self) -> Var:
        return self.state.load(THREADS)

    def address(self, pointer: Pointer) -> Var:
        return self.emit(f"ptrtoint {typed(pointer)} to i64")

    def instruction(self, frame: Pointer) -> Pointer:
        """The one at the frame's position."""
        return self.pointer(frame.load(TABLE)) + frame.load(POSITION) * INSTRUCTION_WORDS

    def is_up(self, record: Pointer, word: int) -> Var:
        """Reads the flag whose address is in that word."""
        return self.read(self.pointer(record.load(word))) > 0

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

    def take_lane(self) -> Pointer:
        """One is free, since the device's queue admits no more leaders than there are lanes."""
        number = self.cell(0)
        with self.forever():
            with self.when(self.update("xchg", self.lane(number.get()) + _IS_TAKEN, 1).equals(0)):
                self.leave()
            number.set((number.get() + 1) % self.threads)
        self.see_new_code()
        self.take_workspace(number.get())
        return self.lane(number.get())

    def free_lane(self, lane: Pointer) -> None:
        self.update("xchg", lane + _IS_TAKEN, 0)

    def take_workspace(self, number: Var) -> None:
        """The lanes have the first ones, and the helpers the rest."""
        self.own_workspace = self.state.load(WORKSPACES) + number * workspace_bytes(self.target)

    def call_kernel(self, instruction: Pointer, frame: Var, first: Var, end: Var) -> None:
        function = self.pointer(instruction.load(FUNCTION))
        values = instruction.load(WORDS), frame, first, end, self.own_workspace
        arguments = ", ".join(map(typed, values))
        self.emit(f"call i64 {function.text}({arguments})")

    def work(self, lane: Pointer, thread: Var, may_go_on: Callable[[], Var]) -> Var:
        """Runs chunks of the lane's part until none is left to claim. Says if it ran any."""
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
        instruction = self.pointer(lane.load(_INSTRUCTION))
        start, count, chunks = lane.load(_FIRST), lane.load(_COUNT), instruction.load(CHUNKS)
        first, end = (start + n * count // chunks for n in (chunk, chunk + 1))
        self.see_new_code()
        self.call_kernel(instruction, lane.load(_FRAME), first, end)
        self.update("add", lane + _UNFINISHED, -1)

    def see_new_code(self) -> None:
        """An Arm core must drop what it has fetched before it runs code that another has loaded."""
        if not self._is_x86:
            self.statement(self.external("void", *_INSTRUCTION_BARRIER))

    def idle(self, rounds: Cell) -> None:
        rounds.set(rounds.get() + 1)
        # Most Arm cores take no time over `yield`, so the spins would be over too soon.
        pause = ("llvm.x86.sse2.pause",) if self._is_x86 else _INSTRUCTION_BARRIER
        self.statement(self.external("void", *pause))
        with self.when(rounds.get() > _SPINS):
            self.emit(self.external("i32", "sched_yield"))

    def offer_core(self, next_offer: Pointer) -> None:
        """Lets any thread that waits for this core have it.

        When every core computes, a thread that wakes, such as an event loop with an urgent request,
        may otherwise wait for several ticks of the system's scheduler. The next offer comes only
        after as long as this one took, so another busy process cannot get more than its half.
        """
        before = self._ticks()
        with self.when(before >= next_offer.load()):
            self.emit(self.external("i32", "sched_yield"))
            next_offer.store(0, 2 * self._ticks() - before)

    def count_work(self, lane: Pointer, work: Var) -> None:
        """The leader offers its core after each `LEAST_WORK`, and tells the helpers to."""
        unoffered = lane.load(_UNOFFERED) + work
        lane.store(_UNOFFERED, self.select(unoffered < LEAST_WORK, unoffered, self.var(0)))
        with self.when(unoffered >= LEAST_WORK):
            self.update("add", self.state + OFFERS, 1)
            self.offer_core(lane + _NEXT_OFFER)

    def _ticks(self) -> Var:
        """On Arm this is the system's timer. `llvm.readsteadycounter` is always 0 there."""
        return self.emit(self.external("i64", "llvm.readcyclecounter"))

    def note_time(self, word: Pointer) -> None:
        if PERF_COUNTER.endswith("Raw"):
            self.emit(self.external("i32", PERF_COUNTER, typed(word)))
        else:
            word.store(0, self.emit(self.external("i64", PERF_COUNTER)))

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
        python = self.read(self.pointer(self.state.load(CROWDED)))
        return self.maximum(self.threads + 1 - self.maximum(leaders, 1) - python, 1)


def print_lead(instructions: InstructionSet, name: str) -> str:
    """Follows instructions for as long as their frame allows."""
    k = RunnerPrinter(instructions, name, 2)
    frame, lane = k.pointer(k.parameters[1]), k.take_lane()
    frame.store(SELF, k.parameters[1])
    k.note_time(frame + STARTED)
    spent = k.cell(0)
    with k.forever():
        position = frame.load(POSITION)
        is_outside = (position < frame.load(BEGIN)) | (position >= frame.load(END))
        must_stop = is_outside | (frame.load(FAILED) > 0) | k.is_up(frame, CANCELLED)
        gives_way = k.is_up(frame, OUTRANKED) & (spent.get() >= LEAST_WORK)
        with k.when(must_stop | gives_way | (spent.get() >= frame.load(ALLOWANCE))):
            k.leave()
        work = k.instruction(frame).load(WORK) + INSTRUCTION_WORK
        take_step(k, frame, lambda call: run_part(k, lane, frame, call))
        spent.set(spent.get() + work)
        k.count_work(lane, work)
    k.free_lane(lane)
    k.note_time(frame + STOPPED)
    return k.finish()


def take_step(k: RunnerPrinter, frame: Pointer, run: Callable[[Pointer], None]) -> None:
    """Follows one instruction. `run` runs a call, or its next part. A failed check stays put."""
    position, instruction = frame.load(POSITION), k.instruction(frame)
    opcode, has_items = instruction.load(OPCODE), instruction.load(ITEMS) > 0
    with k.when(opcode.equals(Opcode.CALL) & has_items):
        run(instruction)
    with k.when(opcode.equals(Opcode.CHECK) & has_items):
        frame.store(FAILED, k.var(1))
    stays = (frame.load(PART) > 0) | (frame.load(FAILED) > 0)
    frame.store(POSITION, k.select(stays, position, position + 1))
    with k.when(~opcode.equals(Opcode.CALL)):
        _follow_jump(k, frame, instruction)


def run_part(k: RunnerPrinter, lane: Pointer, frame: Pointer, call: Pointer) -> None:
    """Runs the frame's next part of a call."""
    items, parts, part = call.load(ITEMS), call.load(PARTS), frame.load(PART)
    first, end = k.cell(0), k.cell(items)
    with k.when(parts > 1):
        first.set(part * items // parts)
        end.set((part + 1) * items // parts)
        frame.store(PART, (part + 1) % parts)
    run_items(k, lane, call, frame.load(SELF), first.get(), end.get())


def run_items(
    k: RunnerPrinter, lane: Pointer, call: Pointer, frame: Var, first: Var, end: Var
) -> None:
    """Runs some of a call's items, with the helpers if they are worth sharing."""
    chunks, active = call.load(CHUNKS), k.active_threads()
    is_shared = (chunks > 1) & (active > 1)
    with k.when(~is_shared):
        k.call_kernel(call, frame, first, end)
    with k.when(is_shared):
        lane.store(_INSTRUCTION, k.address(call))
        lane.store(_FRAME, frame)
        lane.store(_FIRST, first)
        lane.store(_COUNT, end - first)
        k.update("xchg", lane + _UNFINISHED, chunks)
        for thread in k.range(active):
            low, high = thread * chunks // active, (thread + 1) * chunks // active
            k.update("xchg", lane + LINE * (1 + thread), high * _RANGE_BASE + low)
        k.wake(active)
        k.work(lane, k.var(0), lambda: k.var(True, BOOL))
        rounds = k.cell(0)
        with k.forever():
            with k.when(k.read(lane + _UNFINISHED).equals(0)):
                k.leave()
            k.idle(rounds)


def _follow_jump(k: RunnerPrinter, frame: Pointer, instruction: Pointer) -> None:
    opcode, counter = instruction.load(OPCODE), frame + instruction.load(COUNTER)
    jumps = k.cell(opcode.equals(Opcode.JUMP), BOOL)
    with k.when(opcode.equals(Opcode.SET_COUNTER)):
        counter.store(0, instruction.load(ITEMS))
    with k.when(opcode.equals(Opcode.COUNT_DOWN)):
        jumps.set(counter.load() <= 0)
        counter.store(0, counter.load() - 1)
    with k.when(opcode.equals(Opcode.JUMP_UNLESS)):
        words = k.pointer(instruction.load(WORDS))
        jumps.set(~k.pointer(frame.load(words.load(0)) + words.load(1), BOOL).load())
    with k.when(jumps.get()):
        frame.store(POSITION, instruction.load(TARGET))


def print_help(instructions: InstructionSet, name: str) -> str:
    """The whole life of a helper, until the pool closes."""
    k = RunnerPrinter(instructions, name, 2)
    helper = k.parameters[1]
    k.take_workspace(k.threads + helper)
    line, rounds = k.state + LINE * helper, k.cell(_SPINS + _YIELDS)
    offers = k.cell(0)

    def is_wanted() -> Var:
        return helper < k.active_threads()

    with k.forever():
        for number in k.range(k.threads):
            lane = k.lane((helper + number) % k.threads)
            with k.when(k.read(lane + _UNFINISHED) > 0):  # noqa: SIM117
                with k.when(k.work(lane, helper, is_wanted)):
                    rounds.set(0)
        with k.when(k.read(k.state + OFFERS) > offers.get()):
            offers.set(k.read(k.state + OFFERS))
            k.offer_core(line + NEXT_OFFER)
        k.idle(rounds)
        with k.when((rounds.get() > _SPINS + _YIELDS) | ~is_wanted()):
            # A wake-up that is missed here costs one part's help. Closing is never missed.
            k.update("xchg", line + ASLEEP, 1)
            with k.when(k.read(k.state + CLOSING) > 0):
                k.leave()
            lock = typed(k.pointer(line.load(LOCK)))
            k.emit(k.external("i32", "PyThread_acquire_lock", lock, "i32 1"))
            rounds.set(0)
    return k.finish()


def print_close(instructions: InstructionSet, name: str) -> str:
    k = RunnerPrinter(instructions, name, 1)
    k.update("xchg", k.state + CLOSING, 1)
    k.wake(k.threads)
    return k.finish()
