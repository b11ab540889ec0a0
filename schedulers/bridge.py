"""The thread through which blocking and asyncio callers reach the trio executor."""

import asyncio
import concurrent.futures
import threading
from concurrent.futures import Future
from contextlib import suppress

import anyio
import trio

from flowengine.schedulers.concurrent import run_concurrently
from flowengine.schedulers.request import Outputs, Request


class Bridge:
    """Starts its thread when the first request needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._loop: Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = Future()

    def run(self, request: Request) -> Outputs:
        """Blocks. If the wait is interrupted it stops the request, and waits for the devices."""
        future = self._submit(request)
        try:
            return future.result()
        finally:
            request.cancellation.cancel()
            concurrent.futures.wait([future])

    async def run_from_asyncio(self, request: Request) -> Outputs:
        """On cancellation it stops the request, and waits for the devices to let go of it."""
        waiter = asyncio.wrap_future(self._submit(request))
        try:
            await asyncio.wait([waiter])
        except asyncio.CancelledError:
            request.cancellation.cancel()
            with anyio.CancelScope(shield=True):
                while not waiter.done():
                    with suppress(asyncio.CancelledError):
                        await asyncio.wait([waiter])
            waiter.exception()  # or asyncio would log it as forgotten
            raise
        return waiter.result()

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            token, nursery = self._loop.result()
            token.run_sync_soon(nursery.cancel_scope.cancel)
            if thread is not threading.current_thread():  # the collector may close from anywhere
                thread.join()

    def _submit(self, request: Request) -> Future[Outputs]:
        with self._lock:
            if not self._loop.done():
                self._thread = threading.Thread(
                    target=trio.run, args=[self._serve], name="flowengine-trio", daemon=True
                )
                self._thread.start()
            token, nursery = self._loop.result()
        future: Future[Outputs] = Future()
        token.run_sync_soon(nursery.start_soon, _settle, request, future)
        return future

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            self._loop.set_result((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()


async def _settle(request: Request, future: Future[Outputs]) -> None:
    try:
        future.set_result(await run_concurrently(request))
    except BaseException as error:
        future.set_exception(error)
