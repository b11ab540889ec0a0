"""One script for LiteRT's `Interpreter`, timed with LiteRT's import and with flowengine's.

A call is `set_tensor`, `invoke` and `get_tensor`. A start is a new process, up to its first result,
with the model in flowengine's cache.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import brief_turn, timed

MODULES = "ai_edge_litert.interpreter", "flowengine.compat.litert"
START = "from benchmarks.interpreter import prepared; prepared({!r}, {!r}, {})()"


def prepared(module: str, path: str, threads: int) -> Callable[[], object]:
    interpreter = importlib.import_module(module).Interpreter(path, num_threads=threads)
    interpreter.allocate_tensors()
    inputs = [
        (x["index"], np.ones(x["shape"], x["dtype"])) for x in interpreter.get_input_details()
    ]
    outputs = [y["index"] for y in interpreter.get_output_details()]

    def call() -> object:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def start(module: str, path: str, threads: int) -> float:
    command = [sys.executable, "-c", START.format(module, path, threads)]
    return timed(partial(subprocess.run, command, check=True, capture_output=True))


def compared(measures: Sequence[Callable[[], float]], rounds: int, scale: float, unit: str) -> str:
    """The first round warms up, and is left out."""
    pairs = [[measure() for measure in measures] for _ in range(rounds + 1)][1:]
    theirs, ours = (scale * statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    return f"LiteRT {theirs:.0f} {unit}, flowengine {ours:.0f} {unit}, speed-up {ratio:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interpreter", description=__doc__)
    parser.add_argument("models", nargs="+", help="TFLite files")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for path in options.models:
        starts = [partial(start, module, path, options.threads) for module in MODULES]
        print(f"{Path(path).stem}\n  start: {compared(starts, options.rounds, 1e3, 'ms')}")
        calls = [partial(brief_turn, prepared(m, path, options.threads), 0.02) for m in MODULES]
        print(f"  call: {compared(calls, options.rounds, 1e6, 'µs')}")


if __name__ == "__main__":
    main()
