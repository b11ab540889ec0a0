"""Lets a trio or asyncio task await work that happens on another thread."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import outcome
import trio

from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.signals import TaskSignal

T = TypeVar("T")
Deliver = Callable[[outcome.Outcome[T]], None]


@trio.lowlevel.enable_ki_protection
async def awaited(start: Callable[[Deliver[T]], object], cancellation: Cancellation) -> T:
    """If the task is cancelled, this tells the work to stop, and waits until it has."""
    finished = TaskSignal()
    outcomes: list[outcome.Outcome[T]] = []

    def deliver(result: outcome.Outcome[T]) -> None:
        outcomes.append(result)
        finished.set()

    start(deliver)
    try:
        await finished.wait_out(cancellation.cancel)
        return outcomes[0].unwrap()
    finally:
        outcomes.clear()  # an exception's traceback leads back here


def in_thread(function: Callable[[], T], cancellation: Cancellation) -> Awaitable[T]:
    start = partial(trio.lowlevel.start_thread_soon, function, name="flowengine-queue")
    return awaited(start, cancellation)
