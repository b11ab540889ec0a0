"""Whether urgent work and deadlines hold up on a busy `cpu`, with two threads.

An urgent request is Silero VAD on one chunk of sound. Its latency is counted from when the chunk
was due, so it includes any delay in waking its task. Every round measures it alone too.
"""

import argparse
import itertools
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import numpy as np

import flowengine as fe
from benchmarks import models
from benchmarks.timing import in_new_process

THREADS = 2
CHUNK = np.random.default_rng(0).uniform(-0.1, 0.1, (1, 576)).astype(np.float32)
URGENT_RUNS = 400
STREAM_SECONDS = 3
HEAVY = {"ResNet-50": models.resnet50, "MobileNetV2": models.mobilenet_v2}
LOADED = {"ResNet-50": models.resnet50, "MiniLM": models.minilm, "SmolLM2": models.smollm2}


async def load_detector(engine: fe.AsyncEngine) -> Callable[[], Any]:
    options = {"carry": {"stateN": "state"}, "constants": {"sr": 16000}}
    model = await engine.load(models.silero_vad(), **options)
    state = model.new_state({"state": np.zeros((2, 1, 128), np.float32)})
    run = partial(model.run, CHUNK, state=state, priority=10)
    await run()
    return run


async def latencies(run: Callable[[], Any], goes_on: Callable[[int], bool]) -> list[float]:
    """In milliseconds, for chunks that come about 10 ms apart."""
    pauses, found = np.random.default_rng(0), list[float]()
    while goes_on(len(found)):
        due = anyio.current_time() + pauses.uniform(0.005, 0.015)
        await anyio.sleep_until(due)
        await run()
        found.append(1e3 * (anyio.current_time() - due))
    return found


async def saturate(model: fe.AsyncModel, priority: int, done: Counter[int]) -> None:
    async with model.stream(itertools.repeat(models.image()), priority=priority) as results:
        async for _ in results:
            done[priority] += 1


async def priorities(rounds: int) -> None:
    """The top priority's 99th percentile, while streams at two lower ones saturate the device."""
    async with fe.AsyncEngine(["cpu"], threads=THREADS) as engine:
        run, heavy = await load_detector(engine), await engine.load(models.resnet50())
        pairs, done, lowest = [], Counter[int](), 0.0
        for _ in range(rounds):
            alone = await latencies(run, URGENT_RUNS.__gt__)
            async with anyio.create_task_group() as tasks:
                with engine.trace() as trace:
                    for priority in (0, 1):
                        tasks.start_soon(saturate, heavy, priority, done)
                    await anyio.sleep(0.3)
                    busy = await latencies(run, URGENT_RUNS.__gt__)
                tasks.cancel_scope.cancel()
            pairs.append(np.percentile([alone, busy], 99, axis=1))
            slices = [s for s in trace.spans if s.kind == "compute" and s.start > 0.3]
            lowest += sum(span.end - span.start for span in slices if span.priority == 0)
    alone, busy = np.median(pairs, axis=0)
    print(
        f"99th percentile behind two streams of ResNet-50: {busy:.2f} ms, and {alone:.2f} alone. "
        f"The middle priority ended {done[1]} requests, and the lowest computed for "
        f"{1e3 * lowest / rounds:.0f} ms a round",
        flush=True,
    )


async def during_load(path: Path) -> tuple[float, float, float, float]:
    """The 99th percentile alone, that and the worst latency during the load, and its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        async with fe.AsyncEngine(["cpu"], threads=THREADS, cache_dir=folder) as engine:
            run, ended = await load_detector(engine), anyio.Event()
            await anyio.sleep(1)
            alone = await latencies(run, URGENT_RUNS.__gt__)

            async def load() -> None:
                nonlocal seconds
                start = time.perf_counter()
                model = await engine.load(path)
                seconds = time.perf_counter() - start
                await anyio.sleep(1.5)  # in which it is written to the cache
                model.close()
                ended.set()

            seconds = 0.0
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(load)
                busy = await latencies(run, lambda _: not ended.is_set())
    return np.percentile(alone, 99), np.percentile(busy, 99), max(busy), seconds


def loading(rounds: int) -> None:
    """Each round is a new process, with an empty cache."""
    for name, path in LOADED.items():
        once = partial(in_new_process, THREADS, partial(anyio.run, backend="trio"), during_load)
        alone, busy, worst, seconds = np.median([once(path()) for _ in range(rounds)], axis=0)
        print(
            f"99th percentile during a cold load of {name} ({seconds:.1f} s): {busy:.1f} ms, "
            f"and {alone:.1f} alone. Worst: {worst:.1f} ms",
            flush=True,
        )


async def camera(period: float, first: float, until: float) -> AsyncIterator[float]:
    """It keeps its rhythm, and so skips a frame that is not read in time."""
    while (now := anyio.current_time()) < until:
        yield now
        await anyio.sleep(period - (anyio.current_time() - first) % period if period else 0)


async def rate(model: fe.AsyncModel, engine: fe.AsyncEngine, cameras: int, **options: Any) -> float:
    """Frames a second. A frame that is yielded after its deadline is an error."""
    period, image, ages = options.pop("period"), models.image(), []
    start = anyio.current_time()

    async def watch(number: int) -> None:
        frames = camera(period * cameras, start + number * period, start + STREAM_SECONDS)
        async with engine.stream(lambda _: model.run(image), frames, **options) as results:
            ages.extend([anyio.current_time() - read async for read, _ in results])

    async with anyio.create_task_group() as tasks:
        for number in range(cameras):
            tasks.start_soon(watch, number)
    assert max(ages, default=0) <= options.get("deadline", np.inf) + 0.002  # for these clock reads
    return len(ages) / (anyio.current_time() - start)


async def deadlines(rounds: int) -> None:
    """Cameras give two frames in the time of one run. A deadline is a multiple of one run."""
    async with fe.AsyncEngine(["cpu"], threads=THREADS) as engine:
        for (name, path), cameras in itertools.product(HEAVY.items(), (1, 4)):
            model = await engine.load(path())
            lone = 1 / await rate(model, engine, 1, period=0, max_in_flight=1)
            measure = partial(
                rate, model, engine, cameras, period=lone / 2, when_full="drop_oldest"
            )
            multiples, shares = (1.5, 2, 3, 6), []
            for _ in range(rounds):
                full = await measure()
                shares.append([await measure(deadline=lone * each) / full for each in multiples])
            pairs = zip(multiples, np.median(shares, axis=0), strict=True)
            figures = ", ".join(f"{share:.2f} at {multiple} runs" for multiple, share in pairs)
            print(f"{name}, {cameras} cameras. Share of the full rate: {figures}", flush=True)


def main() -> None:
    parts = ["priorities", "loading", "deadlines"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.realtime", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for part in (priorities, deadlines):
        if part.__name__ in options.parts:
            anyio.run(part, options.rounds, backend="trio")
    if "loading" in options.parts:
        loading(options.rounds)


if __name__ == "__main__":
    main()
