"""The thread through which blocking and asyncio callers reach the trio executor."""

import threading
from concurrent.futures import Future

import outcome
import trio

from flowengine.schedulers.execution.concurrent import run_concurrently
from flowengine.schedulers.execution.offload import Deliver
from flowengine.schedulers.execution.request import Outputs, Request
from flowengine.schedulers.planning.plan import StagePlan


class Bridge:
    """Starts its thread when the first request needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._loop: Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = Future()

    def run(self, request: Request, plan: StagePlan) -> Outputs:
        """Blocks. If the wait is interrupted it stops the request, and waits for the devices."""
        future: Future[outcome.Outcome[Outputs]] = Future()
        self.submit(request, plan, future.set_result)
        try:
            return future.result().unwrap()
        finally:
            request.cancellation.cancel()
            future.result()

    def submit(self, request: Request, plan: StagePlan, deliver: Deliver[Outputs]) -> None:
        async def run() -> None:
            deliver(await outcome.acapture(run_concurrently, request, plan))

        with self._lock:
            if not self._loop.done():
                self._thread = threading.Thread(
                    target=trio.run, args=[self._serve], name="flowengine-trio", daemon=True
                )
                self._thread.start()
            token, nursery = self._loop.result()
        token.run_sync_soon(nursery.start_soon, run)

    def close(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            token, nursery = self._loop.result()
            token.run_sync_soon(nursery.cancel_scope.cancel)
            if thread is not threading.current_thread():  # the collector may close from anywhere
                thread.join()

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            self._loop.set_result((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()
