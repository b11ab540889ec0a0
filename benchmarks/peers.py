"""Times flowengine beside ONNX Runtime, and prints paired ratios.

A shared machine's speed drifts from minute to minute. So every round times every contender, and
a figure is the median of the rounds' ratios.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import flowengine as fe
from benchmarks import models

TOLERANCE = 1e-4  # of the largest output
PAUSE = 0.3  # seconds, in which the last contender's idle threads stop spinning
TURN = 0.3  # seconds for which a contender runs in each round

CASES = {
    "resnet50": (models.resnet50, models.image),
    "mobilenet_v2": (models.mobilenet_v2, models.image),
    "minilm_128": (models.minilm, partial(models.tokens, 1, 128)),
}


def timed(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def turn(run: Callable[[], Any]) -> float:
    time.sleep(PAUSE)
    run()
    times: list[float] = []
    while sum(times) < TURN or len(times) < 3:
        times.append(timed(run))
    return statistics.median(times)


def check(outputs: Mapping[str, Any], expected: Sequence[Any]) -> None:
    for (name, got), wanted in zip(outputs.items(), expected, strict=True):
        error = np.abs(got - wanted).max() / np.abs(wanted).max()
        if not error <= TOLERANCE:
            raise SystemExit(f"output {name!r} differs from ONNX Runtime's by {error:.1e}")


def compare(name: str, path: Path, devices: Sequence[str], threads: int, rounds: int) -> None:
    inputs = CASES[name][1]()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    peer = partial(session.run, None, inputs)
    for device in devices:
        with fe.Engine([device], threads=threads) as engine:
            ours = partial(engine.load(path, fallback=False).run, inputs)
            check(ours(), peer())
            pairs = [(turn(peer), turn(ours)) for _ in range(rounds)]
        ratios = sorted(theirs / own for theirs, own in pairs)
        theirs, own = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        print(
            f"{name:14}{threads:8} {device:9}{theirs:9.2f}{own:9.2f}"
            f"{statistics.median(ratios):7.2f}  {ratios[0]:.2f} to {ratios[-1]:.2f}",
            flush=True,
        )


def new_lengths(path: Path, device: str) -> None:
    """What a length's first run costs beyond its second."""
    with fe.Engine([device]) as engine:
        model = engine.load(path, fallback=False)
        model.run(models.tokens(1, 16))
        extra = []
        for length in range(5, 300, 13):
            run = partial(model.run, models.tokens(1, length))
            extra.append(1e3 * (timed(run) - timed(run)))
    print(
        f"a new MiniLM length on {device} adds {statistics.median(extra):.1f} ms to its first run "
        f"(median of {len(extra)}; at most {max(extra):.1f})",
        flush=True,
    )


def in_new_process(threads: int, function: Callable[..., None], *arguments: Any) -> None:
    """PoCL reads its thread count once in a process. These are its old and new names for it."""
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = str(threads)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--devices", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    paths = {name: CASES[name][0]() for name in options.models}
    print(f"ONNX Runtime {onnxruntime.__version__}. A ratio above 1 means flowengine is faster.")
    print(
        f"{'model':14} threads {'device':9}{'peer ms':>9}{'ours ms':>9}{'ratio':>7}  range",
        flush=True,
    )
    for name, path in paths.items():
        for threads in options.threads:
            in_new_process(threads, compare, name, path, options.devices, threads, options.rounds)
    for device in options.devices if "minilm_128" in paths else ():
        in_new_process(max(options.threads), new_lengths, paths["minilm_128"], device)
