"""The async interface, for trio and asyncio. Computing, loading and compiling happen in threads."""

import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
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

from flowengine.async_streams import open_stream
from flowengine.devices.errors import ClosedError
from flowengine.devices.handle import DeviceHandle
from flowengine.devices.tensor import Tensor
from flowengine.importers import Source
from flowengine.loading import LoadOptions
from flowengine.model import LoadedModel
from flowengine.runtime import EngineOptions, Runtime
from flowengine.schedulers.concurrent import run_concurrently
from flowengine.schedulers.trace import Trace

T = TypeVar("T")
AsyncStream: TypeAlias = AbstractAsyncContextManager[AsyncIterator[tuple[T, Any]]]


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
    ) -> dict[str, Any]:
        """As `Model.run`.

        Cancelling it stops the request. It returns once the devices have finished with the
        caller's memory.
        """
        arguments = self._arguments(inputs, into)
        request = self._request(arguments, keep_on_device, priority, timeout)
        with self._running(request, arguments):
            if trio.lowlevel.in_trio_task():
                return arguments.results(await run_concurrently(request))
            return arguments.results(await self._runtime.bridge.run_from_asyncio(request))

    def stream(
        self,
        items: Iterable[T] | AsyncIterable[T],
        *,
        max_in_flight: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
        priority: float = 0,
        timeout: float | None = None,
    ) -> AsyncStream[T]:
        """`AsyncEngine.stream`, with `run` as the function. It yields (inputs, outputs)."""
        run = partial(self.run, priority=priority, timeout=timeout)
        window = self._runtime.window(max_in_flight)
        return open_stream(run, items, window, ordered, return_exceptions)


class AsyncEngine:
    """`Engine` for async code. Open it with `async with`; any task may then use it."""

    def __init__(
        self,
        devices: Sequence[str] | None = None,
        *,
        threads: int | None = None,
        max_requests: int | None = None,
        memory_limit: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        discrete: Sequence[str] = (),
    ) -> None:
        options = EngineOptions(devices, threads, max_requests, memory_limit, cache_dir, discrete)
        self._open = partial(Runtime, options)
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
    ) -> AsyncModel:
        """As `Engine.load`. If it is cancelled, the load finishes unseen and is dropped."""
        runtime, options = (
            self._runtime,
            LoadOptions(placement, pins, fallback, outputs, optimize, precision, signature),
        )
        loaded = await anyio.to_thread.run_sync(
            runtime.load, source, options, abandon_on_cancel=True
        )
        return AsyncModel(runtime, *loaded)

    def stream(
        self,
        fn: Callable[[T], Awaitable[Any]],
        items: Iterable[T] | AsyncIterable[T],
        *,
        max_in_flight: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> AsyncStream[T]:
        """As `Engine.stream`, with tasks in place of threads. Use it with `async with`."""
        return open_stream(
            fn, items, self._runtime.window(max_in_flight), ordered, return_exceptions
        )

    def device(self, name: str) -> DeviceHandle:
        """One of the engine's devices, on which to allocate and import tensors."""
        return self._runtime.handles.device(name)

    async def transfer(
        self, tensor: Tensor, device: DeviceHandle | str, *, copy: bool | None = None
    ) -> Tensor:
        """`tensor.to(device, copy=copy)`, in a thread. A copy that has begun is not cancelled."""
        return await anyio.to_thread.run_sync(self._runtime.handles.transfer, tensor, device, copy)

    def trace(self) -> AbstractContextManager[Trace]:
        """Records what the devices do during a plain `with` block."""
        return self._runtime.tracer.trace()

    async def aclose(self) -> None:
        """Makes running requests raise ClosedError, and waits until the devices have stopped."""
        if self._opened is not None:
            with anyio.CancelScope(shield=True):
                # With a limiter of its own, closing never queues behind loads.
                await anyio.to_thread.run_sync(self._opened.close, limiter=anyio.CapacityLimiter(1))

    async def __aenter__(self) -> Self:
        self._opened = self._opened or await anyio.to_thread.run_sync(self._open)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def _runtime(self) -> Runtime:
        if self._opened is None:
            raise ClosedError(
                "the engine is not open: use `async with fe.AsyncEngine() as engine:`"
            )
        return self._opened
