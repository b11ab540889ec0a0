"""How long large reports take to write, to open, and to answer a click. It needs Chromium."""

import shutil
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import numpy as np
import trio
import trio.testing
from playwright.sync_api import sync_playwright

import flowengine as fe
from benchmarks.timing import timed
from flowengine import layers
from flowengine.testing import SimulatedDevice

WORKLOADS, REQUESTS = 1000, 100
CAMERAS, FRAMES = 32, 1800  # a minute, which fills a trace
X = np.ones((16, 64), np.float32)
NEXT_FRAME = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
CLICKS = {
    "zoom": "#zoom-in",
    "choose an item": "#subjects [role=option]",
    "select": "#table tbody tr:last-child",
    "sort": "#table th:nth-child(6)",
}


def graph_of(workloads: int) -> fe.Graph:
    graph = fe.Graph()
    values = [graph.input("x", X.shape)] * 3
    for _ in range(workloads):
        values.append(layers.maximum(values[-1], values[-3]))
    graph.output("y", values[-1])
    return graph


def large_model() -> fe.Trace:
    with fe.Engine(["cpu"]) as engine:
        model = engine.load(graph_of(WORKLOADS), optimize=False)
        with engine.trace(per_workload=True) as trace:
            list(model.stream([X] * REQUESTS))
    return trace


async def busy_application() -> fe.Trace:
    async def frames() -> AsyncIterator[int]:
        for number in range(FRAMES):
            yield number
            await trio.sleep(1 / 30)

    async with fe.AsyncEngine([SimulatedDevice("npu", seconds=0.0004, seed=0)]) as engine:
        models = [await engine.load(graph_of(1), name=name) for name in ("detector", "classifier")]

        async def analyse(_: int) -> None:
            with engine.span("decode"):
                await trio.sleep(0.002)
            for model in models:
                await model.run(X)

        async def watch(camera: int) -> None:
            tag = partial("camera {}, frame {}".format, camera)
            async with engine.stream(analyse, frames(), when_full="drop_oldest", tag=tag) as stream:
                async for _ in stream:
                    pass

        with engine.trace() as trace:
            async with trio.open_nursery() as nursery:
                for camera in range(CAMERAS):
                    nursery.start_soon(watch, camera)
    return trace


def measure(name: str, trace: fe.Trace, path: Path) -> None:
    seconds = timed(partial(fe.write_report, path, trace=trace))
    print(f"{name}, with {len(trace.spans):,} spans and {len(trace.items):,} items")
    print(f"  write: {seconds:.2f} s, {path.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page()
        print(f"  open: {timed(partial(page.goto, path.as_uri())):.2f} s")
        page.evaluate(NEXT_FRAME)
        for action, target in CLICKS.items():
            click = f'document.querySelector("{target}").click(); {NEXT_FRAME}'
            print(f"  {action}: {1e3 * timed(partial(page.evaluate, click)):.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, clock = Path(folder, "report.html"), trio.testing.MockClock(autojump_threshold=0)
        measure("A large model", large_model(), path)
        measure("A busy application", trio.run(busy_application, clock=clock), path)


if __name__ == "__main__":
    main()
