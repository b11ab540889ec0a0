"""Small real-time applications on a simulated device, each with one known cause of delay.

Each runs in virtual time, and returns its trace once its engine has closed.
"""

from concurrent.futures import ThreadPoolExecutor

import trio
import trio.testing

import flowengine as fe
from flowengine.testing import SimulatedDevice
from tests.support.virtual import X, line

FRAME = 1 / 30


def in_virtual_time(function, *arguments):
    """On a thread of its own, since playwright keeps an event loop on the tests' thread."""
    clock = trio.testing.MockClock(autojump_threshold=0)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(trio.run, function, *arguments, clock=clock).result()


def application(
    *,
    detect=10,
    decode=0,
    draw=0,
    hog=0,
    cameras=1,
    frames=30,
    priority=0,
    voice=False,
    tag=lambda camera, frame: f"cam{camera}/{frame}",
    max_spans=200_000,
    max_requests=None,
    **stream_options,
):
    """Cameras at 30 frames a second feed a detector, and then a classifier that takes 2 ms.

    The times are in ms. `decode` is the user's code before the detector, and `draw` is the code
    that takes each result. `hog` is a run of a background model, of which there is always one.
    """
    milliseconds = {"detect": detect / 2, "classify": 2, "hog": hog, "voice": 1}
    device = SimulatedDevice("npu", seconds=lambda w: milliseconds[w.name[:-1]] / 1000)
    stream_options = {"when_full": "drop_oldest", "max_in_flight": 2} | stream_options

    async def source(camera):
        start = trio.current_time()
        for frame in range(frames):
            await trio.sleep_until(start + frame * FRAME)
            yield camera, frame

    async def run():
        async with fe.AsyncEngine([device], max_requests=max_requests) as engine:
            detector = await engine.load(line(2, "detect"), name="detector")
            classifier = await engine.load(line(1, "classify"), name="classifier")
            indexer = await engine.load(line(1, "hog"), name="indexer")
            listener = await engine.load(line(1, "voice"), name="voice")

            async def work(name, milliseconds):
                if milliseconds:
                    with engine.span(name):
                        await trio.sleep(milliseconds / 1000)

            async def analyse(_):
                await work("decode", decode)
                await detector.run(X, priority=priority)
                await classifier.run(X, priority=priority)

            async def watch(camera):
                options = stream_options | {"tag": lambda item: tag(*item)}
                async with engine.stream(analyse, source(camera), **options) as results:
                    async for _ in results:
                        await work("draw", draw)

            async def index():
                while hog:
                    await indexer.run(X)

            async def listen():
                while voice:
                    await listener.run(X, priority=10, tag="chunk")
                    await trio.sleep(0.031)

            with engine.trace(max_spans=max_spans) as trace:
                async with trio.open_nursery() as background:
                    background.start_soon(index)
                    background.start_soon(listen)
                    await trio.sleep(0.001)
                    async with trio.open_nursery() as watchers:
                        for camera in range(cameras):
                            watchers.start_soon(watch, camera)
                    background.cancel_scope.cancel()
        return trace

    return in_virtual_time(run)
