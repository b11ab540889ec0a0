"""The async interface, for trio and asyncio. Computing, loading and compiling happen in threads."""

import os
import time
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from typing import Any, Self, TypeAlias, TypeVar

import anyio
import trio

from flowengine.async_streams import AsyncFlow, open_stream
from flowengine.devices.errors import ClosedError
from flowengine.devices.tensors.handle import DeviceHandle, Tensor
from flowengine.importers import Source
from flowengine.importers.interface import OpenShapes
from flowengine.inputs import WhenFull, drops_oldest
from flowengine.model import LoadedModel, Retry, Shapes
from flowengine.ops.errors import InputError, RankChanged
from flowengine.options import DeviceChoice, EngineOptions, LoadOptions
from flowengine.runtime import Runtime
from flowengine.schedulers.execution import awaiting
from flowengine.schedulers.execution.rerouting import Rerouted
from flowengine.schedulers.inspection.plan import Plan
from flowengine.schedulers.tracing.trace import MAX_SPANS, Trace
from flowengine.state import State, Turn
from flowengine.variants import Variants

T = TypeVar("T")
AsyncStream: TypeAlias = AbstractAsyncContextManager[AsyncFlow[T]]


class AsyncModel(LoadedModel):
    """A loaded model. Any number of tasks may run it at once."""

    async def run(
        self,
        inputs: Any,
        *,
        into: Mapping[str, Any] | None = None,
        keep_on_device: bool = False,
        priority: float = 0,
        timeout: float | None = None,
        state: State | None = None,
        tag: str | None = None,
    ) -> dict[str, Any]:
        """As `Model.run`.

        Cancelling it stops the request. It returns once the devices have finished with the
        caller's memory.
        """
        if state is None and not self.carried:
            return await self._run(inputs, into, keep_on_device, priority, timeout, tag, None)
        turn = self._turn(state)
        try:
            return await self._run(inputs, into, keep_on_device, priority, timeout, tag, turn)
        finally:
            turn.end()

    async def _run(
        self,
        inputs: Any,
        into: Mapping[str, Any] | None,
        keep_on_device: bool,
        priority: float,
        timeout: float | None,
        tag: str | None,
        turn: Turn | None,
    ) -> dict[str, Any]:
        request = retry = None
        try:
            while True:
                request, life = self._request(
                    inputs, into, keep_on_device, priority, timeout, tag, turn, retry
                )
                request.record("running")
                try:
                    outputs = await awaiting.run(request, life)
                    break
                except (RankChanged, Rerouted) as change:
                    retry = Retry.after(request, retry, change)
            results = self._signature.results(outputs, into, keep_on_device)
            if turn:
                turn.commit()
        except BaseException as error:
            self._failed(request, error)
            raise
        request.record("done")
        return results

    async def prepare(self, shapes: Shapes = None, *, measure: bool = False) -> None:
        """As `Model.prepare`."""
        await awaiting.run(*self._preparation(shapes, measure))

    def plan(self, shapes: Shapes = None) -> Plan:
        """What an idle engine would run now. Await `prepare` first, or this may have to block."""
        choice, runtime = self._variants.find(self._form(shapes)), self._runtime
        self._variants.require_open()
        router = choice and choice.variant.router
        is_placed = bool(router and router.placer.routes)
        if not is_placed and not runtime.context.is_threadless and runtime.is_busy:
            # Measuring would wait for requests that need this very loop.
            raise InputError("the model is not placed yet: await model.prepare(shapes) first")
        return self._plan(shapes)

    def stream(
        self,
        items: Iterable[T] | AsyncIterable[T],
        *,
        max_in_flight: int | None = None,
        ordered: bool = True,
        when_full: WhenFull = "wait",
        return_exceptions: bool = False,
        priority: float = 0,
        timeout: float | None = None,
        state: State | None = None,
        deadline: float | None = None,
        tag: Callable[[T], str] | None = None,
    ) -> AsyncStream[T]:
        """`AsyncEngine.stream`, with `run` as the function. It yields (inputs, outputs)."""
        run = partial(self.run, priority=priority, timeout=timeout, state=state)
        source = self._runtime.item_source(self._window(max_in_flight, state), deadline, tag)
        return open_stream(run, items, source, ordered, drops_oldest(when_full), return_exceptions)


class AsyncEngine:
    """`Engine` for async code. Open it with `async with`; any task may then use it."""

    def __init__(
        self,
        devices: Sequence[DeviceChoice] | None = None,
        *,
        threads: int | None = None,
        max_requests: int | None = None,
        memory_limit: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        discrete: Sequence[str] = (),
        cache_limit: int | None = None,
    ) -> None:
        self._options = EngineOptions(
            devices, threads, max_requests, memory_limit, cache_dir, discrete, cache_limit
        )
        self._opened: Runtime | None = None

    async def load(
        self,
        source: Source,
        *,
        placement: str = "auto",
        pins: Mapping[str, str] | None = None,
        fallback: bool = True,
        outputs: Sequence[str] | None = None,
        optimize: bool = True,
        precision: str = "exact",
        signature: str | None = None,
        shapes: OpenShapes | None = None,
        constants: Mapping[str, Any] | None = None,
        carry: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> AsyncModel:
        """As `Engine.load`. If it is cancelled, the load finishes unseen and is dropped."""
        options = LoadOptions(
            placement,
            pins,
            fallback,
            outputs,
            optimize,
            precision,
            signature,
            shapes,
            constants,
            carry,
        )
        return AsyncModel(
            await self._call(Variants, self._runtime, source, options, name, abandon=True)
        )

    def stream(
        self,
        fn: Callable[[T], Awaitable[Any]],
        items: Iterable[T] | AsyncIterable[T],
        *,
        max_in_flight: int | None = None,
        ordered: bool = True,
        when_full: WhenFull = "wait",
        return_exceptions: bool = False,
        deadline: float | None = None,
        tag: Callable[[T], str] | None = None,
    ) -> AsyncStream[T]:
        """As `Engine.stream`, with tasks in place of threads. Use it with `async with`."""
        source = self._runtime.item_source(self._runtime.window(max_in_flight), deadline, tag)
        return open_stream(fn, items, source, ordered, drops_oldest(when_full), return_exceptions)

    def device(self, name: str) -> DeviceHandle:
        """One of the engine's devices, on which to allocate and import tensors."""
        return self._runtime.handles.device(name)

    async def transfer(
        self, tensor: Tensor, device: DeviceHandle | str, *, copy: bool | None = None
    ) -> Tensor:
        """`tensor.to(device, copy=copy)`, in a thread. A copy that has begun is not cancelled."""
        return await self._call(self._runtime.handles.transfer, tensor, device, copy)

    def trace(
        self, *, per_workload: bool = False, max_spans: int = MAX_SPANS
    ) -> AbstractContextManager[Trace]:
        """Records what the devices do during a plain `with` block."""
        return self._runtime.trace(per_workload, max_spans)

    def span(self, name: str) -> AbstractContextManager[None]:
        """Records a `with` block of your own code in the open traces, if there are any."""
        return self._runtime.span(name)

    async def aclose(self) -> None:
        """Makes running requests raise ClosedError, and waits until the devices have stopped."""
        if self._opened is not None:
            with anyio.CancelScope(shield=True):
                # With a limiter of its own, closing never queues behind loads.
                await self._call(self._opened.close, limiter=anyio.CapacityLimiter(1))
                while self._opened.is_busy:  # with no thread, `close` cannot wait for this loop
                    await anyio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        is_virtual = any(self._options.simulated) and trio.lowlevel.in_trio_task()
        clock = trio.lowlevel.current_clock().current_time if is_virtual else time.perf_counter
        self._opened = self._opened or await self._call(Runtime, self._options, clock)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _call(
        self,
        function: Callable[..., T],
        *arguments: Any,
        abandon: bool = False,
        limiter: anyio.CapacityLimiter | None = None,
    ) -> T:
        """An engine of simulated devices starts no thread, so that a virtual clock can jump."""
        if all(self._options.simulated) and trio.lowlevel.in_trio_task():
            await trio.lowlevel.checkpoint()
            return function(*arguments)
        return await anyio.to_thread.run_sync(
            function, *arguments, abandon_on_cancel=abandon, limiter=limiter
        )

    @property
    def _runtime(self) -> Runtime:
        if self._opened is None:
            raise ClosedError(
                "the engine is not open: use `async with fe.AsyncEngine() as engine:`"
            )
        return self._opened
