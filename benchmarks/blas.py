"""Products with constant weights on cpu, beside NumPy's BLAS and the cores' measured peak."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import flowengine as fe
from benchmarks.gemm import TOLERANCES, Run, Shape, read_shapes, turn
from benchmarks.workloads import peak_meter
from flowengine import layers
from flowengine.devices import host


def contenders(engine: fe.Engine, shape: Shape) -> tuple[Run, Run]:
    """Both take an array, and return a new one."""
    shape = shape._replace(alpha=1, beta=0)
    a, b, _ = (operands := shape.operands("float32")).values()
    graph = fe.Graph()
    graph.output("y", layers.gemm(graph.input("a", a.shape), graph.constant(b)))
    run = partial(engine.load(graph, fallback=False).run, {"a": a})
    if not shape.error(run()["y"], operands) <= TOLERANCES["float32"]:
        raise SystemExit(f"the product is wrong for {shape}")
    return run, partial(np.matmul, a, b)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blas", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--each", action="store_true", help="print every shape")
    options, threads, meter = parser.parse_args(), host.cores(), peak_meter()
    shapes = [shape for shape in read_shapes() if shape.family != "small"]
    with fe.Engine(["cpu"]) as engine, ThreadPoolExecutor(threads) as pool:
        runs = list(zip(*(contenders(engine, shape) for shape in shapes), strict=True))
        times, peaks = [], []
        for _ in range(options.rounds):
            times.append([turn(each) for each in reversed(runs)])
            peaks.append(sum(pool.map(lambda _: meter(), range(threads))))
    theirs, ours = np.swapaxes(times, 0, 1)

    groups = {"GoogLeNet": [n for n, shape in enumerate(shapes) if shape.family == "googlenet"]}
    for number, shape in enumerate(shapes):
        if options.each or shape.family == "large":
            groups[f"{shape.m}x{shape.n}x{shape.k}"] = [number]
    print(f"{threads} threads, with a peak of {np.median(peaks):.0f} GFLOP/s")
    for name, members in groups.items():
        work = sum(2e-9 * shapes[n].m * shapes[n].n * shapes[n].k for n in members)
        own, other = ours[:, members].sum(1), theirs[:, members].sum(1)
        print(
            f"{name:18}{work / np.median(own):6.0f} GFLOP/s {np.median(work / own / peaks):5.0%} "
            f"of the peak {np.median(other / own):5.2f} times NumPy's speed"
        )


if __name__ == "__main__":
    main()
