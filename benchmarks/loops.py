"""How fast models with loops run beside ONNX Runtime, and how quickly a long loop gives way.

`cells` times small recurrent layers, whose steps are so short that any cost a step shows. `silero`
times a voice detector on a stream of sound. `cancelling` and `urgency` stop and overtake a long
LSTM, and for comparison ResNet-50, which has no loop.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flowengine as fe
from benchmarks import models, overhead, peers, recurrent, scheduler
from benchmarks.compare import agrees, paired
from benchmarks.scheduler import Subject
from benchmarks.timing import PAUSE, brief_turn

STEPS = [200, 20_000]
SAMPLE_RATE = 16_000
CHUNKS = 100
CHUNK = 512  # new samples in each run of Silero VAD
CONTEXT = 64  # samples that it is given again, from the end of the chunk before

Task = Callable[[], Sequence[Any]]  # runs one engine, and gives its results


def beside_peer(label: str, ours: Task, theirs: Task, threads: int, rounds: int) -> None:
    if not agrees(ours(), theirs(), is_8_bit=False):
        raise SystemExit(f"the outputs of {label} differ from the peer's")
    turn = partial(brief_turn, pause=PAUSE if threads > 1 else 0)  # one thread leaves none idle
    rivals = {"ONNX Runtime": partial(turn, theirs)}
    paired(f"{label}, {threads}", partial(turn, ours), rivals, rounds)


def run_once(inputs: peers.Arrays, run: peers.ByName) -> list[Any]:
    return list(run(inputs).values())


def cells(lengths: Sequence[int], threads: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cell.onnx")
        for cell, steps, is_open in itertools.product(recurrent.CELLS, lengths, (False, True)):
            path.write_bytes(recurrent.model(cell, "steps" if is_open else steps))
            label = f"{cell}, {steps} {'open' if is_open else 'fixed'}"
            with fe.Engine(["cpu"], threads=threads) as engine:
                runs = engine.load(path).run, peers.onnx_runtime_at_any_shape(path, threads)
                ours, theirs = (partial(run_once, recurrent.sequence(steps), run) for run in runs)
                beside_peer(label, ours, theirs, threads, rounds)


def sound() -> list[Any]:
    """Overlapping chunks of a buzz that wavers, and comes and goes, somewhat as a voice does."""
    seconds = np.arange(CONTEXT + CHUNKS * CHUNK) / SAMPLE_RATE
    phase = 2 * np.pi * 120 * seconds + 10 * np.sin(2 * np.pi * 3 * seconds)
    buzz = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 20))
    noise = np.random.default_rng(0).normal(0, 0.003, len(seconds))
    samples = (0.2 * buzz * np.sin(2 * np.pi * 2 * seconds).clip(0) + noise).astype(np.float32)
    return [samples[None, i * CHUNK : (i + 1) * CHUNK + CONTEXT] for i in range(CHUNKS)]


def listen(chunks: Sequence[Any], run: peers.ByName) -> list[Any]:
    """Gives each chunk's probability of being speech, and the last state."""
    state, rate, speech = np.zeros((2, 1, 128), np.float32), np.array(SAMPLE_RATE), []
    for chunk in chunks:
        outputs = run({"input": chunk, "state": state, "sr": rate})
        state = outputs["stateN"]
        speech.append(outputs["output"])
    return [np.concatenate(speech), state]


def listen_with_state(chunks: Sequence[Any], vad: fe.Model) -> list[Any]:
    with vad.new_state({"state": np.zeros((2, 1, 128), np.float32)}) as state:
        speech = [vad.run({"input": chunk}, state=state)["output"] for chunk in chunks]
        return [np.concatenate(speech), state.read()["state"]]


def silero(threads: int, rounds: int) -> None:
    path, chunks = models.silero_vad(), sound()
    with fe.Engine(["cpu"], threads=threads) as engine:
        vad = engine.load(path, carry={"stateN": "state"}, constants={"sr": SAMPLE_RATE})
        ours = partial(listen_with_state, chunks, vad)
        theirs = partial(listen, chunks, peers.onnx_runtime_at_any_shape(path, threads))
        beside_peer(f"Silero VAD, {CHUNKS} chunks", ours, theirs, threads, rounds)


def main() -> None:
    parts = ["cells", "silero", "cancelling", "urgency"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loops", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--steps", nargs="+", type=int, default=STEPS, help="of the cells")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    long = max(STEPS)
    lstm = Subject("LSTM", partial(recurrent.model, "LSTM", "steps"), recurrent.sequence(long))
    tiny = Subject("Relu", overhead.one_node, overhead.INPUTS)
    if {"cells", "silero"} & set(options.parts):
        print("Model, steps and threads; ONNX Runtime's time over ours, and its range; times in ms")
    for threads in options.threads:
        if "cells" in options.parts:
            cells(options.steps, threads, options.rounds)
        if "silero" in options.parts:
            silero(threads, options.rounds)
    for threads, heavy in itertools.product(options.threads, (lstm, scheduler.RESNET)):
        if "cancelling" in options.parts:
            scheduler.cancelling(heavy, threads, trials=10 * options.rounds)
        if "urgency" in options.parts:
            scheduler.urgency(tiny, heavy, threads, options.rounds, requests=30)


if __name__ == "__main__":
    main()
