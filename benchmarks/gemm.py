"""Compute Library's GEMM benchmark: alpha * A @ B + beta * C, beside CLBlast and NumPy.

A, B and C are already on the device, and the result stays there. B is an input like the others, so
flowengine's time includes packing it. Every result is first checked against float64.
"""

import argparse
import csv
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import flowengine as fe
from benchmarks import clblast
from flowengine import layers

TOLERANCES = {"float32": 1e-4, "float16": 2e-3}  # of the largest output
PAUSE = 0.15  # seconds, in which the last contender's idle threads stop spinning
Run = Callable[[], Any]


class Shape(NamedTuple):
    family: str
    m: int
    n: int
    k: int
    alpha: float
    beta: float

    def operands(self, dtype: str) -> dict[str, Any]:
        random = np.random.default_rng(0)
        shapes = {"a": (self.m, self.k), "b": (self.k, self.n), "c": (self.m, self.n)}
        return {name: random.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}

    def error(self, result: Any, operands: dict[str, Any]) -> float:
        """Against float64, as a share of the largest output."""
        a, b, c = (array.astype(float) for array in operands.values())
        exact = self.alpha * a @ b + self.beta * c
        return float(np.abs(result - exact).max() / np.abs(exact).max())


def read_shapes() -> list[Shape]:
    """The small, large and GoogLeNet GEMM data sets of Arm's Compute Library (MIT licence)."""
    _, *rows = csv.reader(Path(__file__).with_name("gemm_shapes.csv").read_text().splitlines())
    return [Shape(row[0], *map(int, row[1:4]), *map(float, row[4:])) for row in rows]


def load_gemm(
    engine: fe.Engine,
    m: int | str,
    n: int | str,
    k: int | str,
    alpha: float,
    beta: float,
    dtype: str,
) -> fe.Model:
    graph = fe.Graph()
    a, b, c = map(partial(graph.input, dtype=dtype), "abc", [(m, k), (k, n), (m, n)])
    graph.output("y", layers.gemm(a, b, c, alpha=alpha, beta=beta))
    return engine.load(graph, fallback=False, precision="fp16" if dtype == "float16" else "exact")


def ours(engine: fe.Engine, name: str, dtype: str, shape: Shape) -> tuple[Run, Run]:
    device, model = engine.device(name), load_gemm(engine, *shape[1:], dtype)
    inputs = {key: device.import_tensor(x, copy=True) for key, x in shape.operands(dtype).items()}
    y = device.allocate((shape.m, shape.n), dtype)
    return partial(model.run, inputs, into={"y": y}), y.numpy


def with_numpy(shape: Shape) -> tuple[Run, Run]:
    a, b, c = shape.operands("float32").values()
    y = np.empty_like(c)

    def run() -> None:
        np.matmul(a, b, out=y)
        if (shape.alpha, shape.beta) != (1, 0):
            np.add(shape.alpha * y, shape.beta * c, out=y)

    return run, lambda: y


def prepare(
    engines: dict[str, fe.Engine], opencl: str, shapes: Sequence[Shape]
) -> dict[str, list[Run]]:
    """Each contender's runs, one for each shape, after checking them."""
    makers = {
        (f"{name} {dtype}", dtype): partial(ours, engine, name, dtype)
        for name, engine in engines.items()
        for dtype in TOLERANCES
    }
    queue = engines[opencl].device(opencl).allocate(1).export().queue
    makers["CLBlast float32", "float32"] = lambda shape: clblast.gemm(
        queue, *shape.operands("float32").values(), shape.alpha, shape.beta
    )
    makers["NumPy float32", "float32"] = with_numpy
    runs = defaultdict(list)
    for (label, dtype), make in makers.items():
        worst = 0.0
        for shape in shapes:
            run, result = make(shape)
            run()
            error = shape.error(result(), shape.operands(dtype))
            if not error <= TOLERANCES[dtype]:
                raise SystemExit(f"{label} is off by {error:.1e} on {shape}")
            worst = max(worst, error)
            runs[label].append(run)
        print(f"{label}: the largest error is {worst:.1e} of the largest output", flush=True)
    return runs


def seconds(run: Run) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def turn(runs: Iterable[Run]) -> list[float]:
    time.sleep(PAUSE)
    return [seconds(run) for run in runs]


def report(shapes: Sequence[Shape], times: dict[str, Any], each_shape: bool) -> None:
    """`times` has an array of rounds by shapes for each contender."""
    groups = defaultdict(list)
    for number, shape in enumerate(shapes):
        groups[shape.family].append(number)
        if each_shape:
            groups[f"  {shape.m}x{shape.n}x{shape.k}"] = [number]
    print("GFLOP/s by total time, and in brackets CLBlast's time over the contender's")
    print(f"{'':20}" + "".join(f"{label:>18}" for label in times))
    for name, members in groups.items():
        work = sum(2 * shapes[i].m * shapes[i].n * shapes[i].k for i in members) / 1e9
        totals = {label: rounds[:, members].sum(1) for label, rounds in times.items()}
        cells = (
            f"{work / np.median(total):.1f} ({np.median(totals['CLBlast float32'] / total):.1f})"
            for total in totals.values()
        )
        print(f"{name:20}" + "".join(f"{cell:>18}" for cell in cells))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gemm", description=__doc__)
    parser.add_argument("--device", default="opencl", help="the OpenCL device")
    parser.add_argument("--sets", nargs="*", default=["small", "large", "googlenet"])
    parser.add_argument("--cube", type=int, help="also a product with this m, n and k")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--each", action="store_true", help="print every shape")
    options = parser.parse_args(arguments)
    if not clblast.is_installed():
        raise SystemExit("CLBlast was not found: on Debian, `apt install libclblast1`")

    shapes = [shape for shape in read_shapes() if shape.family in options.sets]
    shapes += [Shape(f"{options.cube} cubed", *[options.cube] * 3, 1, 0)] if options.cube else []
    with fe.Engine([options.device]) as opencl, fe.Engine(["cpu"]) as cpu:
        print(opencl.device(options.device), cpu.device("cpu"), sep="\n")
        runs = prepare({options.device: opencl, "cpu": cpu}, options.device, shapes)
        rounds = [[turn(each) for each in runs.values()] for _ in range(options.rounds)]
    report(shapes, dict(zip(runs, np.swapaxes(rounds, 0, 1), strict=True)), options.each)


if __name__ == "__main__":
    main()
