"""Accepts connections, and runs hypercorn's HTTP protocol on each in isolation from the others.

This is the only module that imports hypercorn. It uses the internal `TCPServer`, which is why
pyproject.toml pins hypercorn's minor version. The public `hypercorn.trio.serve` has no hook for a
single connection, and without one it has these faults:

- An exception in one connection ends the whole server. A malformed HTTP/2 upgrade is enough.
- It waits for ever on a client that stops reading, and on an app that answers without reading the
  body.
- It keeps the socket of a client that has gone until the keep-alive time is over.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flowengine.serving.limits import PIECE, Limits

_log = logging.getLogger("flowengine.serve")
_READ_AHEAD = 4  # reads of up to PIECE bytes, buffered for each connection
_LINGER = 2.0  # seconds for which the body of a refused request is still read and discarded


async def serve_connections(
    app: ASGIApp,
    listeners: Sequence[trio.SocketListener],
    limits: Limits,
    stopped: Callable[[], Awaitable[object]],
) -> None:
    """Serves until `stopped` returns. Requests under way then have `limits.drain` to finish."""
    config, context = Config(), WorkerContext(None)
    config.errorlog, config.keep_alive_timeout = _log, limits.keep_alive
    wrapped = ASGIWrapper(cast(Any, partial(_discarding_unread, app)))

    async def handle(socket: trio.SocketStream) -> None:
        stream = _ClientSocket(socket, limits.patience, connections.cancel_scope)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stream.read_ahead, nursery.cancel_scope)
                state = ConnectionState({"connection": object()})  # which identifies it
                await TCPServer(wrapped, config, context, state, cast(Any, stream)).run()
                nursery.cancel_scope.cancel()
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


class _ClientSocket:
    """A connection's socket as hypercorn sees it, with two changes.

    It reads ahead, so that a disconnect is noticed even while hypercorn is not reading. And its
    sends have a deadline of their own, because hypercorn shields them from cancellation.
    """

    def __init__(self, stream: trio.SocketStream, patience: float, life: trio.CancelScope) -> None:
        self._stream, self._patience, self._life = stream, patience, life
        self._arriving, self._arrived = trio.open_memory_channel[bytes](_READ_AHEAD)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def read_ahead(self, while_open: trio.CancelScope) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while data := await self._stream.receive_some(PIECE):
                await self._arriving.send(bytes(data))
        while_open.cancel()

    async def receive_some(self, most: int) -> bytes:
        return await self._arrived.receive()

    async def send_all(self, data: bytes) -> None:
        for start in range(0, len(data), PIECE):
            deadline = min(trio.current_time() + self._patience, self._life.deadline)
            with trio.move_on_at(deadline) as wait:
                await self._stream.send_all(data[start : start + PIECE])
            if wait.cancelled_caught:
                await self._stream.aclose()
                raise trio.BrokenResourceError


async def _discarding_unread(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs the app. If that answers before the body is read, it reads and discards the rest.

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

    async def discard(then: Callable[[], object]) -> None:
        while not is_read:
            await take()
        then()

    async def give(message: Message) -> None:
        if is_read or message["type"] != "http.response.body":
            return await send(message)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(discard, (ended := trio.Event()).set)
            await send({**message, "more_body": True})
            with trio.move_on_after(_LINGER):
                await ended.wait()
            await send({"type": "http.response.body"})
            nursery.cancel_scope.cancel()

    await app(scope, take, give)
