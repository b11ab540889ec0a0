"""Prints the part of the native runner that takes a group of requests through one program.

The request that is furthest behind always goes next, so the others wait for it at the next product
with weights. All who are there then share one call of it. Between products, each request takes its
small steps on one thread, and a large step has all the threads, as it would alone.
"""

from collections.abc import Iterator

from flowengine.devices.cpu import runner
from flowengine.devices.cpu.jit import InstructionSet
from flowengine.devices.cpu.runner_code import (
    INSTRUCTION_WORK,
    RunnerPrinter,
    run_items,
    run_part,
    take_step,
)
from flowengine.devices.kernels.language import Cell, Pointer, Var
from flowengine.ops.types import BOOL, INT64


def print_lead_group(instructions: InstructionSet, name: str) -> str:
    """Runs a group until something happens that Python must see to.

    Returns 1 if that is only the end of the first frame's allowance.
    """
    k = RunnerPrinter(instructions, name, 2)
    group, lane = k.pointer(k.parameters[1]), k.take_lane()
    leader = k.pointer(group.load(runner.GROUP_HEADER))
    for address in _members(k, group):
        k.pointer(address).store(runner.SELF, address)
    spent, has_paused = k.cell(0), k.cell(0)
    with k.forever():
        last, is_any_over, is_any_cancelled = _survey(k, group)
        with k.when(last.equals(0) | is_any_cancelled):
            k.leave()
        frame = k.pointer(last)
        at_product = _is_at_product(k, frame)
        gives_way = k.is_up(leader, runner.OUTRANKED) & (spent.get() >= runner.LEAST_WORK)
        has_newcomer = k.is_up(group, runner.NEWCOMER) & (spent.get() > 0)
        with k.when((is_any_over & at_product) | gives_way | has_newcomer):
            k.leave()
        with k.when(spent.get() >= leader.load(runner.ALLOWANCE)):
            has_paused.set(1)
            k.leave()

        before, (chosen, count) = spent.get(), _gather(k, group, frame)
        is_shared = at_product & ((count > 1) | (frame.load(runner.PANEL) > 0))
        is_spread = ~at_product & (count > 1)
        with k.when(is_shared):
            _share_product(k, lane, chosen, count, spent)
        with k.when(is_spread):
            call = _call(k, k.state.load(runner.SMALL_STEPS), k.address(chosen), count)
            run_items(k, lane, call, leader.load(runner.OUTRANKED), k.var(0), count)
        with k.when(~(is_shared | is_spread)):
            spent.set(spent.get() + k.instruction(frame).load(runner.WORK))
            take_step(k, frame, lambda call: run_part(k, lane, frame, call))
        spent.set(spent.get() + INSTRUCTION_WORK)
        k.count_work(lane, spent.get() - before)
    k.free_lane(lane)
    return k.finish(has_paused.get())


def print_small_steps(instructions: InstructionSet, name: str) -> str:
    """A kernel of (frames, the address of a flag that stops it, first item, end, workspace).

    Each item takes one frame through its small steps.
    """
    k = RunnerPrinter(instructions, name, 5)
    frames, flag, first, end, k.own_workspace = k.parameters
    for item in k.range(first, end):
        address = k.pointer(frames).load(item)
        frame, may_stop = k.pointer(address), k.cell(item > 0, BOOL)  # some progress is always made

        def run_whole(call: Pointer, address: Var = address) -> None:
            k.call_kernel(call, address, k.var(0), call.load(runner.ITEMS))

        with k.forever():
            with k.when(_is_over(frame) | (may_stop.get() & (k.read(k.pointer(flag)) > 0))):
                k.leave()
            with k.when(k.is_up(frame, runner.CANCELLED) | ~_is_at_small_step(k, frame)):
                k.leave()
            take_step(k, frame, run_whole)
            may_stop.set(True)
    return k.finish()


def _members(k: RunnerPrinter, group: Pointer) -> Iterator[Var]:
    """Loops over the addresses of the group's frames."""
    for number in k.range(group.load(runner.MEMBERS)):
        yield group.load(runner.GROUP_HEADER + number)


def _is_over(frame: Pointer) -> Var:
    return (frame.load(runner.POSITION) >= frame.load(runner.END)) | (frame.load(runner.FAILED) > 0)


def _is_at_product(k: RunnerPrinter, frame: Pointer) -> Var:
    """One that the request has begun alone must be finished alone."""
    return (k.instruction(frame).load(runner.ROWS) > 0) & frame.load(runner.PART).equals(0)


def _is_at_small_step(k: RunnerPrinter, frame: Pointer) -> Var:
    step = k.instruction(frame)
    is_small = step.load(runner.CHUNKS) < frame.load(runner.LARGE_CHUNKS)
    return step.load(runner.ROWS).equals(0) & step.load(runner.PARTS).equals(1) & is_small


def _survey(k: RunnerPrinter, group: Pointer) -> tuple[Var, Var, Var]:
    """The unfinished frame that is furthest behind, or 0, and whether any is over, or cancelled."""
    last, least = k.cell(0), k.cell(2**63 - 1)
    is_any_over, is_any_cancelled = k.cell(False, BOOL), k.cell(False, BOOL)
    for address in _members(k, group):
        frame = k.pointer(address)
        is_any_over.set(is_any_over.get() | _is_over(frame))
        is_any_cancelled.set(is_any_cancelled.get() | k.is_up(frame, runner.CANCELLED))
        with k.when(~_is_over(frame) & (_place(frame) < least.get())):
            last.set(address)
            least.set(_place(frame))
    return last.get(), is_any_over.get(), is_any_cancelled.get()


def _place(frame: Pointer) -> Var:
    """How far a request has come: its instruction, and then its panel of a shared product."""
    return (frame.load(runner.POSITION) << 32) + frame.load(runner.PANEL)


def _gather(k: RunnerPrinter, group: Pointer, last: Pointer) -> tuple[Pointer, Var]:
    """The frames that can go with `last`: those at the same product, or all at small steps."""
    chosen, count = k.array(INT64, runner.MAX_MEMBERS), k.cell(0)
    for address in _members(k, group):
        frame = k.pointer(address)
        with k.when(~_is_over(frame)):
            same_product = _is_at_product(k, frame) & _place(frame).equals(_place(last))
            both_small = _is_at_small_step(k, frame) & _is_at_small_step(k, last)
            with k.when((same_product & _is_at_product(k, last)) | both_small):
                chosen.store(count.get(), address)
                count.set(count.get() + 1)
    return chosen, count.get()


def _share_product(
    k: RunnerPrinter, lane: Pointer, frames: Pointer, count: Var, spent: Cell
) -> None:
    """Multiplies the frames' rows by the next panels: all that are left, unless that is long."""
    listed = k.array(INT64, runner.MAX_MEMBERS * runner.MAX_ROWS * runner.ROW_WORDS)
    rows, work = k.cell(0), k.cell(0)
    for number in k.range(count):
        own = k.instruction(k.pointer(frames.load(number)))
        work.set(work.get() + own.load(runner.WORK) * own.load(runner.PARTS))
        for row in k.range(own.load(runner.ROWS)):
            entry = listed + rows.get() * runner.ROW_WORDS
            entry.store(runner.ROW_OPERANDS, own.load(runner.WORDS))
            entry.store(runner.ROW_FRAME, frames.load(number))
            entry.store(runner.ROW_NUMBER, row)
            rows.set(rows.get() + 1)

    frame = k.pointer(frames.load(0))
    product, first = k.instruction(frame), frame.load(runner.PANEL)
    panels, height = product.load(runner.PANELS), product.load(runner.HEIGHT)
    parts = k.maximum(k.minimum(work.get() // runner.PART_WORK, panels // k.threads), 1)
    end = k.minimum(first + (panels + parts - 1) // parts, panels)
    tiles, part_work = (rows.get() + height - 1) // height, work.get() // parts
    chunks = k.minimum((end - first) * tiles, part_work // runner.CHUNK_WORK)
    chunks = k.minimum(chunks, k.threads * runner.CHUNKS_PER_THREAD)
    call = _call(k, product.load(runner.SHARED), k.address(listed), chunks)
    run_items(k, lane, call, rows.get(), first * tiles, end * tiles)

    spent.set(spent.get() + part_work)
    for number in k.range(count):
        frame = k.pointer(frames.load(number))
        frame.store(runner.PANEL, end % panels)
        frame.store(runner.POSITION, frame.load(runner.POSITION) + end // panels)


def _call(k: RunnerPrinter, function: Var, words: Var, chunks: Var) -> Pointer:
    """An instruction that is in no table, with the columns that `run_items` reads."""
    call = k.array(INT64, runner.INSTRUCTION_WORDS)
    call.store(runner.FUNCTION, function)
    call.store(runner.WORDS, words)
    call.store(runner.CHUNKS, chunks)
    return call
