"""Times flowengine beside ONNX Runtime and LiteRT, and prints paired ratios.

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
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import flowengine as fe
from benchmarks import models

TOLERANCE = 1e-4  # of the largest output
BOX_TOLERANCE = 0.01  # of the picture's side
PAUSE = 0.3  # seconds, in which the last contender's idle threads stop spinning
TURN = 0.3  # seconds for which a contender runs in each round

ONNX_CASES = {
    "resnet50": (models.resnet50, models.image),
    "mobilenet_v2": (models.mobilenet_v2, models.image),
    "minilm_128": (models.minilm, partial(models.tokens, 1, 128)),
    "ocr_detector": (models.ocr_detector, partial(models.picture, 640, 640)),
    "ocr_recogniser": (models.ocr_recogniser, partial(models.picture, 48, 320)),
}
# The first shape of each is the one that the model has seen.
NEW_SHAPES = {
    "minilm_128": (models.minilm, models.tokens, [(1, 16), *((1, n) for n in range(5, 300, 13))]),
    "ocr_detector": (
        models.ocr_detector,
        models.picture,
        [(320, 320), *((n, 1056 - n) for n in range(96, 1000, 64))],
    ),
    "ocr_recogniser": (
        models.ocr_recogniser,
        models.picture,
        [(48, 320), *((48, n) for n in range(50, 1000, 43))],
    ),
}
Arrays = Mapping[str, Any]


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


def onnx_runtime(path: Path, inputs: Arrays, threads: int) -> Callable[[], Sequence[Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, inputs)


def litert(path: Path, inputs: Arrays, threads: int) -> Callable[[], Sequence[Any]]:
    """With its default delegate, XNNPACK."""
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    places = {entry["name"]: entry["index"] for entry in interpreter.get_input_details()}
    outputs = [entry["index"] for entry in interpreter.get_output_details()]

    def run() -> Sequence[Any]:
        for name, array in inputs.items():
            interpreter.set_tensor(places[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def check(model: fe.Model, inputs: Arrays, expected: Sequence[Any]) -> None:
    """Float models must agree closely. Quantized ones on the top class, or on the best box."""
    outputs = list(model.run(inputs).values())
    if not any(tensor.quant for tensor in model.inputs.values()):
        pairs = zip(outputs, expected, strict=True)
        agrees = all(np.abs(a - b).max() <= TOLERANCE * np.abs(b).max() for a, b in pairs)
    elif len(outputs) == 1:
        agrees = outputs[0].argmax() == expected[0].argmax()
    else:
        agrees = np.allclose(outputs[0][0, 0], expected[0][0, 0], atol=BOX_TOLERANCE)
    if not agrees:
        raise SystemExit("the outputs differ from the peer's")


def compare(
    name: str, path: Path, inputs: Arrays, devices: Sequence[str], threads: int, rounds: int
) -> None:
    peer = (litert if path.suffix == ".tflite" else onnx_runtime)(path, inputs, threads)
    for device in devices:
        with fe.Engine([device], threads=threads) as engine:
            model = engine.load(path)
            plan = model.plan({key: array.shape for key, array in inputs.items()}).to_dict()
            elsewhere = sum(workload["device"] != device for workload in plan["workloads"])
            check(model, inputs, peer())
            pairs = [(turn(peer), turn(partial(model.run, inputs))) for _ in range(rounds)]
        ratios = sorted(theirs / own for theirs, own in pairs)
        theirs, own = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
        print(
            f"{name:26}{threads:8} {device:9}{theirs:9.2f}{own:9.2f}"
            f"{statistics.median(ratios):7.2f}  {ratios[0]:.2f} to {ratios[-1]:.2f}"
            + (f"  ({elsewhere} on reference)" if elsewhere else ""),
            flush=True,
        )


def new_shapes(name: str, device: str) -> None:
    """What a shape's first run costs beyond its second: the median over fresh engines."""
    fetch, make, (usual, *shapes) = NEW_SHAPES[name]
    path, trials = fetch(), []
    for _ in range(5):
        with fe.Engine([device]) as engine:
            model = engine.load(path, fallback=False)
            model.run(make(*usual))
            runs = [partial(model.run, make(*shape)) for shape in shapes]
            trials.append([1e3 * (timed(run) - timed(run)) for run in runs])
    extra = np.median(trials, axis=0)
    print(
        f"a new shape for {name} on {device} adds {statistics.median(extra):.1f} ms to its first "
        f"run (median of {len(extra)}; worst {max(extra):.1f}; worst run {np.max(trials):.1f})",
        flush=True,
    )


def in_new_process(threads: int, function: Callable[..., None], *arguments: Any) -> None:
    """PoCL reads its thread count once in a process. These are its old and new names for it."""
    os.environ["POCL_MAX_PTHREAD_COUNT"] = os.environ["POCL_CPU_MAX_CU_COUNT"] = str(threads)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=ONNX_CASES, default=list(ONNX_CASES))
    parser.add_argument(
        "--tflite", nargs="+", type=Path, default=[], help="files, each with an .npz of inputs"
    )
    parser.add_argument("--devices", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    cases = {name: [make() for make in ONNX_CASES[name]] for name in options.models}
    cases |= {path.stem: [path, dict(np.load(path.with_suffix(".npz")))] for path in options.tflite}
    peers = (
        f"ONNX Runtime {version('onnxruntime')}, or for TFLite LiteRT {version('ai-edge-litert')}"
    )
    print(f"The peer is {peers}. A ratio above 1 means flowengine is faster.")
    print(
        f"{'model':26} threads {'device':9}{'peer ms':>9}{'ours ms':>9}{'ratio':>7}  range",
        flush=True,
    )
    for name, case in cases.items():
        for threads in options.threads:
            in_new_process(threads, compare, name, *case, options.devices, threads, options.rounds)
    for name in filter(cases.__contains__, NEW_SHAPES):
        for device in options.devices:
            in_new_process(max(options.threads), new_shapes, name, device)
