"""The time and memory from a process's start to its first answer, beside a peer's.

Each round starts a process with empty caches, one with the caches that it left, and the peer. All
use their default settings. The model's file is in the system's page cache for all of them.
"""

import argparse
import compileall
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import flowengine
from benchmarks import cases, models

_INPUTS = """
import sys, numpy
inputs = {{name: numpy.ones(*kind) for name, kind in {kinds}.items()}}
"""
OURS = """
import flowengine
model = flowengine.Engine(sys.argv[2:] or None).load(sys.argv[1])
model.run(inputs)
"""
_ONNX_RUNTIME = """
import onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, inputs)
"""
_LITERT = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1])
interpreter.allocate_tensors()
for details in interpreter.get_input_details():
    interpreter.set_tensor(details["index"], inputs[details["name"]])
interpreter.invoke()
"""
_ANSWERED = """
print(flush=True)
sys.stdin.read()
"""
PEERS = {".onnx": ("ONNX Runtime", _ONNX_RUNTIME), ".tflite": ("LiteRT", _LITERT)}
_SERVERS = 4


class Start(NamedTuple):
    seconds: float
    megabytes: float  # resident, at the peak


def prompt() -> dict[str, Any]:
    """Sixteen tokens for SmolLM2, with an empty key/value cache."""
    names = "input_ids", "attention_mask", "position_ids"
    parts = (f"past_key_values.{n}.{part}" for n in range(30) for part in ("key", "value"))
    text = dict.fromkeys(names, np.ones((1, 16), np.int64))
    return text | dict.fromkeys(parts, np.ones((1, 3, 0, 64), np.float32))


def launch(script: str, caches: str, *arguments: str) -> subprocess.Popen[bytes]:
    """Returns once the process has answered. `caches` also holds PoCL's and pyopencl's own."""
    folders = dict.fromkeys(("FLOWENGINE_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME"), caches)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | folders | {"ORT_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", script + _ANSWERED, *arguments]
    process = subprocess.Popen(command, env=environment, **pipes)
    if not process.stdout.readline():
        raise SystemExit(f"the model gave no answer:\n{process.communicate()[1].decode()}")
    return process


def megabytes(process: subprocess.Popen[bytes], file: str, field: str) -> float:
    text = Path(f"/proc/{process.pid}/{file}").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", text)[1]) * 1024 / 1e6


def first_answer(start: Callable[[], subprocess.Popen[bytes]]) -> Start:
    began = time.perf_counter()
    with start() as process:
        found = Start(time.perf_counter() - began, megabytes(process, "status", "VmHWM"))
    os.sync()  # or the next process would share the machine with the writing of an entry
    return found


def together(start: Callable[[], subprocess.Popen[bytes]]) -> float:
    """The sum of several processes' proportional set sizes, which counts shared pages once."""
    with ExitStack() as stack:
        processes = [stack.enter_context(start()) for _ in range(_SERVERS)]
        return sum(megabytes(process, "smaps_rollup", "Pss") for process in processes)


def compare(name: str, case: cases.Case, devices: list[str], rounds: int) -> None:
    path = case.fetch()
    kinds = {key: (x.shape, x.dtype.name) for key, x in case.make_inputs().items()}
    (peer, script), inputs, found = PEERS[path.suffix], _INPUTS.format(kinds=kinds), []
    for number in range(rounds):
        with tempfile.TemporaryDirectory() as caches:
            ours = partial(launch, inputs + OURS, caches, str(path), *devices)
            theirs = partial(launch, inputs + script, caches, str(path))
            found.append([first_answer(start) for start in (ours, ours, theirs)])
            if not number:
                shared = together(ours), together(theirs)
    cold, warm, other = (Start(*np.median(each, 0)) for each in zip(*found, strict=True))
    ratios = [each[2].seconds / each[1].seconds for each in found]
    print(
        f"{name}: {peer}'s time over our warm one is {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )
    for label, start in ("cold", cold), ("warm", warm), (peer, other):
        print(f"  {label:14}{start.seconds:6.2f} s {start.megabytes:6.0f} MB")
    print(
        f"  {_SERVERS} processes hold {shared[0]:.0f} MB, and the peer's {shared[1]:.0f}",
        flush=True,
    )


def main() -> None:
    known = cases.available() | {"smollm2": cases.Case(models.smollm2, prompt)}
    usual = "resnet50", "minilm_128", "ocr_recogniser", "smollm2", "mobilenet_v2_224_int8"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=known, default=[*filter(known.get, usual)])
    parser.add_argument("--devices", nargs="+", default=[], help="default: the default engine's")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    # pip compiles an installed package, as it has the peers, but not a checkout.
    root = Path(flowengine.__file__).parent
    for folder in root, *(root / name for name in ("ops", "devices", "schedulers")):
        compileall.compile_dir(folder, quiet=1)
    for name in options.models:
        compare(name, known[name], options.devices, options.rounds)


if __name__ == "__main__":
    main()
