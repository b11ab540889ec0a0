"""How fast many short sentences go through MiniLM at once, beside the other engines.

Each sentence is a request of its own, of 5 to 20 tokens. With so few rows its products are bound by
reading the weights, which our requests do together. Each peer has its settings for throughput.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flowengine as fe
from benchmarks import models, peers
from benchmarks.compare import agrees, paired
from benchmarks.timing import PAUSE, timed

CONCURRENT = 32
REQUESTS_A_TURN = 320

Stream = Callable[[Sequence[peers.Arrays]], list[Any]]  # gives each request's first output


def onnx_runtime(path: Path, threads: int) -> Stream:
    """One request at a time on each thread, which is faster than splitting each."""
    run, pool = peers.onnx_runtime_at_any_shape(path, 1), ThreadPoolExecutor(threads)
    return lambda requests: [next(iter(each.values())) for each in pool.map(run, requests)]


def openvino(path: Path, threads: int) -> Stream:
    library = peers._import_openvino()
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    options |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": threads}
    queue = library.AsyncInferQueue(library.Core().compile_model(path, "CPU", options), CONCURRENT)

    def stream(requests: Sequence[peers.Arrays]) -> list[Any]:
        found: list[Any] = [None] * len(requests)

        def keep(request: Any, number: int) -> None:
            found[number] = request.get_output_tensor(0).data.copy()

        queue.set_callback(keep)
        for number, inputs in enumerate(requests):
            queue.start_async(dict(inputs), number, share_inputs=True)
        queue.wait_all()
        return found

    return stream


def sentences(threads: int, rounds: int) -> None:
    path, lengths = models.minilm(), np.random.default_rng(0).integers(5, 21, REQUESTS_A_TURN)
    requests = [models.tokens(1, int(length)) for length in lengths]

    def each_request(stream: Stream) -> float:
        time.sleep(PAUSE)
        stream(requests[:CONCURRENT])
        return timed(partial(stream, requests)) / len(requests)

    streams = {"ONNX Runtime": onnx_runtime(path, threads), "OpenVINO": openvino(path, threads)}
    rivals = {name: partial(each_request, stream) for name, stream in streams.items()}
    with fe.Engine(["cpu"], threads=threads) as engine, ThreadPoolExecutor(CONCURRENT) as callers:
        model = engine.load(path)
        [name] = model.outputs
        alone = [model.run(inputs)[name] for inputs in requests]
        if not all(agrees(alone, stream(requests), False) for stream in streams.values()):
            raise SystemExit("our outputs differ from a peer's")
        ours: dict[str, Stream] = {
            "streamed": lambda some: [outputs[name] for _, outputs in model.stream(some)],
            f"from {CONCURRENT} threads": lambda some: [
                outputs[name] for outputs in callers.map(model.run, some)
            ],
        }
        for way, stream in ours.items():
            if not all(map(np.array_equal, stream(requests), alone)):
                raise SystemExit("our outputs differ from those of the same requests alone")
            paired(f"MiniLM {way}, {threads}", partial(each_request, stream), rivals, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lockstep", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print("Callers and threads; the fastest peer's time over ours, and its range; ms a request")
    for threads in options.threads:
        sentences(threads, options.rounds)


if __name__ == "__main__":
    main()
