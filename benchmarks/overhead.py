"""What a run costs besides its kernels: the time for a model of one tiny node.

It is run blocking, and awaited under trio and under asyncio.
"""

import argparse
import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import numpy as np

import flowengine as fe
from flowengine import layers

INPUTS = {"x": np.ones((1, 16), np.float32)}
RUNS = 1000  # in a round


def one_node() -> fe.Graph:
    graph = fe.Graph()
    graph.output("y", layers.relu(graph.input("x", INPUTS["x"].shape)))
    return graph


def microseconds(model: fe.Model, rounds: int, **options: object) -> float:
    run = partial(model.run, INPUTS, **options)
    times = timeit.repeat(run, "gc.enable()", repeat=rounds, number=RUNS)
    return 1e6 * statistics.median(times) / RUNS


def blocking(threads: int, rounds: int) -> None:
    with fe.Engine(["cpu"], threads=threads) as engine, ThreadPoolExecutor(1) as pool:
        measure = partial(microseconds, engine.load(one_node()), rounds)
        print(f"  on the main thread: {measure():.1f} µs")
        print(f"  on another thread: {pool.submit(measure).result():.1f} µs")
        print(f"  with a timeout: {measure(timeout=1):.1f} µs")


async def awaiting(loop: str, threads: int, rounds: int) -> None:
    times = []
    async with fe.AsyncEngine(["cpu"], threads=threads) as engine:
        model = await engine.load(one_node())
        for _ in range(rounds):
            start = time.perf_counter()
            for _ in range(RUNS):
                await model.run(INPUTS)
            times.append(time.perf_counter() - start)
    print(f"  awaited under {loop}: {1e6 * statistics.median(times) / RUNS:.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    for threads in options.threads:
        print(f"A run of one tiny node, threads={threads}")
        blocking(threads, options.rounds)
        for loop in ("trio", "asyncio"):
            anyio.run(awaiting, loop, threads, options.rounds, backend=loop)


if __name__ == "__main__":
    main()
