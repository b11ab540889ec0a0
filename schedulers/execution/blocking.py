"""The driver for blocking callers, and for worker threads: it waits by blocking its thread."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from flowengine.devices.sync.cancellation import on_main_thread
from flowengine.devices.sync.wait import Wait
from flowengine.schedulers.execution.effects import Branch, Call, Effect, OnThread, Steps
from flowengine.schedulers.execution.work import Work, Worker

T = TypeVar("T")


def run(work: Work, life: Steps[T]) -> T:
    """However it ends, the devices have finished, and the work has given back all that it held."""
    # This is `call_with_cleanup`, written out because the shortest runs would notice its cost.
    try:
        try:
            return drive(work, life)
        finally:
            while stopping := work.end():
                stopping.block()
    except BaseException:
        while stopping := work.end():
            stopping.block()
        raise


def drive(work: Work, steps: Steps[T]) -> T:
    answer = None
    try:
        while True:
            try:
                effect = steps.send(answer)
            except StopIteration as end:
                return end.value  # type: ignore[no-any-return]
            answer = _carry_out(work, effect)
    except BaseException:
        steps.close()
        raise


def _carry_out(work: Work, effect: Effect) -> Any:
    if isinstance(effect, Wait):
        return effect.block()
    if isinstance(effect, OnThread):
        return drive(work, effect.steps)
    if not isinstance(effect, Call):
        return _run_in_parallel(work, effect.branches)
    if work.engine.is_threadless or not on_main_thread():
        return effect.function()
    worker = Worker(work, effect.function)
    worker.done.block()
    return worker.result()


def _run_in_parallel(work: Work, branches: Sequence[Branch]) -> None:
    fork = _Fork(work, branches)
    fork.follow(branches)
    fork.done.block()
    work.cancellation.check()


class _Fork:
    """Each thread goes on with one of the ready branches, and starts workers on the rest."""

    def __init__(self, work: Work, branches: Sequence[Branch]) -> None:
        self.done = Wait(work.cancellation)
        self._work, self._unfinished = work, set(branches)

    def follow(self, ready: Sequence[Branch]) -> None:
        while ready:
            branch, *others = ready
            for other in others:
                Worker(self._work, partial(self._follow_on_worker, other))
            ready = drive(self._work, branch)
            self._unfinished.update(ready)
            self._unfinished.remove(branch)
        if not self._unfinished:
            self.done.wake()

    def _follow_on_worker(self, branch: Branch) -> None:
        try:
            self.follow([branch])
        except BaseException as error:
            self._work.cancellation.fail(error)
