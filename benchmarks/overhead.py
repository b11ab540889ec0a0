"""What a blocking run costs besides its kernels: the time for a model of one tiny node."""

import statistics
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import flowengine as fe
from flowengine import layers


def microseconds(model: fe.Model, **options: object) -> float:
    run = partial(model.run, {"x": np.ones((1, 16), np.float32)}, **options)
    return statistics.median(timeit.repeat(run, "gc.enable()", repeat=50, number=1000)) * 1e3


def main() -> None:
    graph = fe.Graph()
    graph.output("y", layers.relu(graph.input("x", (1, 16))))
    with fe.Engine(["cpu"]) as engine, ThreadPoolExecutor(1) as pool:
        model = engine.load(graph)
        print(f"on the main thread: {microseconds(model):.1f} µs")
        print(f"on another thread: {pool.submit(microseconds, model).result():.1f} µs")
        print(f"with a timeout: {microseconds(model, timeout=1):.1f} µs")


if __name__ == "__main__":
    main()
