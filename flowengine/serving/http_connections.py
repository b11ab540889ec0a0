"""Accepts connections, and drives hypercorn's HTTP protocol on each in isolation from the others.

This is the only module that imports hypercorn. It uses the internal `ProtocolWrapper`, which parses
and writes HTTP but does no I/O, and that is why pyproject.toml pins hypercorn's minor version. The
public `hypercorn.trio.serve` has these faults:

- An exception in one connection ends the whole server. A malformed HTTP/2 upgrade is enough.
- It waits for ever on a client that stops reading, and on an app that answers without reading the
  body.
- It keeps the socket of a client that has gone until the keep-alive time is over.
- It switches tasks so often that a small request takes about twice the CPU time.

Unlike other ASGI servers, this cancels the app if its client leaves before the answer begins.
"""

import logging
import math
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol import ProtocolWrapper
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowengine.serving.limits import PIECE, Limits

_log = logging.getLogger("flowengine.serve")
_READ_BYTES = 1 << 18  # at once. Each read costs about as much as copying that many.
_READ_AHEAD = 2  # reads, buffered for each connection
_LINGER = 2.0  # seconds for which the body of a refused request is still read and discarded


async def serve_connections(
    app: ASGIApp,
    listeners: Sequence[trio.SocketListener],
    limits: Limits,
    stopped: Callable[[], Awaitable[object]],
) -> None:
    """Serves until `stopped` returns. Requests under way then have `limits.drain` to finish."""
    config, context = Config(), WorkerContext(None)
    config.errorlog, config.keep_alive_max_requests = _log, sys.maxsize

    async def handle(stream: trio.SocketStream) -> None:
        try:
            async with trio.open_nursery() as nursery:
                await _Connection(stream, nursery, limits, context).serve(app, config)
        except Exception as error:
            _log.warning("dropped a connection: %r", error)

    async with trio.open_nursery() as connections:
        async with trio.open_nursery() as accepting:
            accept = partial(trio.serve_listeners, handler_nursery=connections)
            accepting.start_soon(accept, handle, list(listeners))
            await stopped()
            accepting.cancel_scope.cancel()
        await context.terminated.set()
        connections.cancel_scope.relative_deadline = limits.drain


class _Connection:
    """One client's socket and tasks. Cancelling the nursery closes it.

    hypercorn's protocol uses it as its task group, through `spawn` and `spawn_app`.
    """

    def __init__(
        self,
        stream: trio.SocketStream,
        nursery: trio.Nursery,
        limits: Limits,
        context: WorkerContext,
    ) -> None:
        self._stream, self._limits, self._context = stream, limits, context
        self._life, self.spawn = nursery.cancel_scope, nursery.start_soon
        self._sending = trio.Lock()
        self._requests = self._bytes_written = 0
        self._count_requests(0)

    async def serve(self, app: ASGIApp, config: Config) -> None:
        protocol = ProtocolWrapper(
            cast(Any, partial(_lingering, app)),
            config,
            self._context,
            task_group=cast(Any, self),
            state=cast(Any, {"connection": object()}),  # which identifies it to the app
            ssl=False,
            client=None,
            server=None,
            send=self._carry_out,
        )
        arriving, arrived = trio.open_memory_channel[bytes](_READ_AHEAD)
        self.spawn(self._read_ahead, arriving)
        self.spawn(self._close_if_idle_once_stopped)
        await protocol.initiate()
        async for data in arrived:
            await protocol.handle(RawData(data))

    async def spawn_app(
        self, app: ASGIApp, config: Config, scope: Scope, send: Callable[[Any], Awaitable[None]]
    ) -> Callable[[Message], Awaitable[None]]:
        async def run() -> None:
            await exchange.run(app, scope)
            self._count_requests(-1)

        is_http2 = scope["http_version"] == "2"
        exchange = _Exchange(partial(self._send_unless_stalled, send) if is_http2 else send)
        self._count_requests(1)
        self.spawn(run)
        return exchange.put

    async def _send_unless_stalled(
        self, send: Callable[[Any], Awaitable[None]], message: Message | None
    ) -> None:
        """In HTTP/2 a client that stops reading holds up the protocol, and not `_write`."""

        async def watch() -> None:
            enough = 0
            while self._bytes_written >= enough:
                enough = self._bytes_written + PIECE
                await trio.sleep(self._limits.patience)
            self._life.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            await send(message)
            nursery.cancel_scope.cancel()

    async def _read_ahead(self, arriving: trio.MemorySendChannel[bytes]) -> None:
        """So that a disconnect is noticed even while the protocol takes no data."""
        with suppress(trio.BrokenResourceError):
            while data := await self._stream.receive_some(_READ_BYTES):
                await arriving.send(bytes(data))
        self._life.cancel()

    async def _carry_out(self, event: Event) -> None:
        if isinstance(event, RawData) and event.data:
            await self._write(memoryview(event.data))
        elif isinstance(event, Closed):
            self._life.cancel()

    async def _write(self, data: memoryview) -> None:
        try:
            self._sending.acquire_nowait()
        except trio.WouldBlock:
            await self._sending.acquire()
        try:
            for start in range(0, len(data), PIECE):
                with trio.fail_after(self._limits.patience):
                    await self._stream.send_all(piece := data[start : start + PIECE])
                self._bytes_written += len(piece)
        except (trio.BrokenResourceError, trio.TooSlowError):
            self._life.cancel()
        finally:
            self._sending.release()

    def _count_requests(self, change: int) -> None:
        """With none under way it is idle. hypercorn does not always say so in HTTP/2."""
        self._requests += change
        seconds = 0 if self._context.terminated.is_set() else self._limits.keep_alive
        self._life.deadline = math.inf if self._requests else trio.current_time() + seconds

    async def _close_if_idle_once_stopped(self) -> None:
        await self._context.terminated.wait()
        self._count_requests(0)


class _Exchange:
    """One request and its answer: passes the ASGI messages between the protocol and the app.

    The queue needs no bound. The app reads each piece of a body as it comes, and once the answer
    has begun, all but the body's end is discarded.
    """

    def __init__(self, send: Callable[[Message | None], Awaitable[None]]) -> None:
        self._send, self._life, self._is_answering = send, trio.CancelScope(), False
        self._messages, self._has_messages = deque[Message](), trio.lowlevel.ParkingLot()

    async def run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            with self._life:
                await app(scope, self._receive, self._answer)
        except Exception:
            _log.exception("an HTTP request failed")
        self._is_answering = True
        await self._send(None)
        del self._send  # whose stream refers back to this, in a cycle

    async def put(self, message: Message) -> None:
        if message["type"] == "http.disconnect" and not self._is_answering:
            self._life.cancel()
        elif not (self._is_answering and message.get("more_body")):
            self._messages.append(message)
            self._has_messages.unpark()

    async def _receive(self) -> Message:
        while not self._messages:
            await self._has_messages.park()
        return self._messages.popleft()

    async def _answer(self, message: Message) -> None:
        self._is_answering = True
        await self._send(message)


async def _lingering(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs the app. If that answers before the body is read, it waits for the body's end.

    The answer is sent at once, but the connection stays open for a while. Most clients write their
    whole body before they read, and would otherwise see only a broken pipe.
    """
    if scope["type"] != "http":
        return await send({"type": "websocket.close"})
    is_read = False

    async def take() -> Message:
        nonlocal is_read
        message = await receive()
        is_read = not message.get("more_body")
        return message

    async def give(message: Message) -> None:
        if is_read or message["type"] != "http.response.body":
            return await send(message)
        await send({**message, "more_body": True})
        with trio.move_on_after(_LINGER):
            while not is_read:
                await take()
        await send({"type": "http.response.body"})

    await app(scope, take, give)
