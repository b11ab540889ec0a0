"""The driver for trio and asyncio callers: it waits in the event loop, and computes on workers."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.abc

from flowengine.devices.sync.cancellation import Interrupted
from flowengine.devices.sync.wait import Wait
from flowengine.schedulers.execution import blocking
from flowengine.schedulers.execution.effects import Branch, Call, Effect, Parallel, Steps
from flowengine.schedulers.execution.work import Work, Worker

T = TypeVar("T")


async def run(work: Work, life: Steps[T]) -> T:
    """As `blocking.run`. A task that is cancelled still waits for the devices to stop."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    work.is_awaited = True
    try:
        try:
            result = await _drive(work, life)
        finally:
            await _end(work)
    except BaseException:
        await _end(work)
        raise
    if work.workers is None:  # a loop of short runs must let other tasks run too
        await anyio.lowlevel.cancel_shielded_checkpoint()
    return result


async def _end(work: Work) -> None:
    while stopping := work.end():
        with anyio.CancelScope(shield=True):
            try:
                await stopping.pause()
            except asyncio.CancelledError:  # which no shield keeps out
                await _end(work)
                raise


async def _drive(work: Work, steps: Steps[T]) -> T:
    answer = None
    try:
        while True:
            try:
                effect = steps.send(answer)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            answer = await _carry_out(work, effect)
    finally:
        steps.close()


async def _carry_out(work: Work, effect: Effect) -> Any:
    if isinstance(effect, Wait):
        return await effect.pause()
    if isinstance(effect, Parallel):
        return await _run_in_parallel(work, effect.branches)
    # An engine of simulated devices starts no thread, so that a virtual clock can jump.
    if work.engine.is_threadless:
        return effect.function() if isinstance(effect, Call) else await _drive(work, effect.steps)
    if isinstance(effect, Call):
        worker = Worker(work, effect.function)
    else:
        worker = Worker(work, partial(blocking.drive, work, effect.steps))
    await worker.done.pause()
    return worker.result()


async def _run_in_parallel(work: Work, first: Sequence[Branch]) -> None:
    while len(first) == 1:  # a task of its own would cost more than many a branch does
        first = await _drive(work, first[0])
    if first:
        with ungrouped():
            async with anyio.create_task_group() as tasks:
                for branch in first:
                    tasks.start_soon(_follow, work, branch, tasks)
    work.cancellation.check()


async def _follow(work: Work, branch: Branch, tasks: anyio.abc.TaskGroup) -> None:
    try:
        for ready in await _drive(work, branch):
            tasks.start_soon(_follow, work, ready, tasks)
    except (Exception, Interrupted) as error:
        work.cancellation.fail(error)


@contextmanager
def ungrouped() -> Iterator[None]:
    """Lets a lone failure out of a task group as itself."""
    try:
        yield
    except BaseExceptionGroup as group:
        if len(group.exceptions) != 1:
            raise
        failure = group.exceptions[0]
    else:
        return
    raise failure
