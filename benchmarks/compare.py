"""Times flowengine beside every peer that loads a model, and prints paired ratios."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import flowengine as fe
from benchmarks import cases, peers
from benchmarks.cases import TOLERANCE, Case
from benchmarks.timing import PAUSE, in_new_process, timed, turn

BOX_TOLERANCE = 0.01  # of the picture's side
LEAST_COSINE = 0.99
STREAMED = ("resnet50", "mobilenet_v2", "minilm_128")
STREAM_SECONDS = 1.5


def error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest difference in any output, as a share of that output's largest value."""
    pairs = zip(outputs, expected, strict=True)
    return float(np.max([np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in pairs]))


def agrees(
    outputs: Sequence[Any], expected: Sequence[Any], is_8_bit: bool, tolerance: float = TOLERANCE
) -> bool:
    """Floats must be close. 8-bit models agree on the best box, the top class, or the direction."""
    if not is_8_bit:
        return error(outputs, expected) <= tolerance
    a, b = outputs[0], expected[0]
    if len(outputs) > 1:
        return np.allclose(a[0, 0], b[0, 0], atol=BOX_TOLERANCE)
    if a.ndim == 2:
        return a.argmax() == b.argmax()
    return np.vdot(a, b) >= LEAST_COSINE * np.linalg.norm(a) * np.linalg.norm(b)


def paired(label: str, ours: Callable[[], float], rivals: Mapping[str, Any], rounds: int) -> float:
    """Each callable takes one turn. The ratio is to the peer that was fastest over all rounds."""
    *times, own = np.array(
        [[*(each() for each in rivals.values()), ours()] for _ in range(rounds)]
    ).T
    ratios = min((theirs / own for theirs in times), key=np.median)
    listed = ", ".join(
        f"{name} {1e3 * np.median(t):.4g}" for name, t in zip(rivals, times, strict=True)
    )
    spread = f"({ratios.min():#.3g} to {ratios.max():#.3g})"
    ms = f"ours {1e3 * np.median(own):.4g}, {listed}"
    print(f"{label:40}{np.median(ratios):#7.3g} {spread}  {ms}", flush=True)
    return float(np.median(ratios))


def _fault_of(run: peers.Run, expected: Sequence[Any]) -> str | None:
    """Why a peer's time would mean nothing. In bfloat16, OpenVINO miscounts Piper's samples."""
    try:
        size = sum(each.size for each in run())
    except RuntimeError:
        return "its run fails"
    return "its outputs have other sizes" if size != sum(each.size for each in expected) else None


def latency(name: str, case: Case, device: str, threads: int, options: argparse.Namespace) -> float:
    path, inputs, runs = case.fetch(), case.make_inputs(), {}
    loads = peers.BY_FORMAT[path.suffix] | (
        peers.AT_DEFAULTS if options.peers == "defaults" else {}
    )
    for peer, load in loads.items():
        try:
            runs[peer] = load(path, inputs, threads)
        except RuntimeError:
            print(f"  {peer} does not load {name}")
    with fe.Engine([device], threads=threads) as engine:
        model = engine.load(path, precision=options.precision)
        outputs, expected = list(model.run(inputs).values()), next(iter(runs.values()))()
        for peer, run in list(runs.items()):
            if problem := _fault_of(run, expected):
                print(f"  {peer} is left out, since {problem}")
                del runs[peer]
        if options.precision == "fast" and not case.is_8_bit:
            theirs = f"{error(runs['OpenVINO'](), expected):.1e}" if "OpenVINO" in runs else "none"
            print(f"  errors: ours {error(outputs, expected):.1e}, OpenVINO's {theirs}")
        elif not agrees(outputs, expected, case.is_8_bit, case.tolerance):
            raise SystemExit(f"the outputs of {name} differ from the peer's")
        plan = model.plan({key: array.shape for key, array in inputs.items()}).to_dict()
        if elsewhere := [w["op"] for w in plan["workloads"] if w["device"] != device]:
            print(f"  on reference: {', '.join(elsewhere)}")
        rivals = {peer: partial(turn, run) for peer, run in runs.items()}
        ours = partial(turn, partial(model.run, inputs))
        return paired(f"{name} on {device}, {threads}", ours, rivals, options.rounds)


def throughput(name: str, case: Case, threads: int, rounds: int) -> float:
    """Our engine is opened just as for latency. Each peer has its settings for throughput."""
    path, inputs = case.fetch(), case.make_inputs()
    with fe.Engine(["cpu"], threads=threads) as engine:
        model = engine.load(path)
        count = max(round(STREAM_SECONDS / turn(partial(model.run, inputs))), 4 * threads)

        def each_request(run: peers.Many) -> float:
            time.sleep(PAUSE)
            run(2 * threads)
            return timed(partial(run, count)) / count

        ours = partial(each_request, lambda n: sum(1 for _ in model.stream([inputs] * n)))
        loads = peers.FOR_THROUGHPUT.items()
        rivals = {peer: partial(each_request, load(path, inputs, threads)) for peer, load in loads}
        return paired(f"{name} streamed, {threads}", ours, rivals, rounds)


def main() -> None:
    known = cases.available()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=known, default=list(known))
    parser.add_argument(
        "--files", nargs="+", type=Path, default=[], help="models, each with an .npz of inputs"
    )
    parser.add_argument("--streams", nargs="*", choices=cases.FETCHED, default=STREAMED)
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--precision", choices=["exact", "fast"], default="exact", help="ours")
    parser.add_argument("--peers", choices=["float32", "defaults"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    chosen = {name: known[name] for name in options.models}
    chosen |= {path.stem: cases.of_file(path) for path in options.files}
    print(", ".join(f"{p} {version(p)}" for p in ("onnxruntime", "openvino", "ai-edge-litert")))
    print(
        "Model, device and threads; the fastest peer's time over ours, and its range; times in ms"
    )
    for device in options.devices:
        for threads in options.threads:
            run = partial(in_new_process, threads, latency)
            ratios = {n: run(n, case, device, threads, options) for n, case in chosen.items()}
            if floats := [ratio for name, ratio in ratios.items() if not chosen[name].is_8_bit]:
                print(f"The float models' geometric mean: {statistics.geometric_mean(floats):.2f}")
    for name in options.streams:
        threads = max(options.threads)
        in_new_process(threads, throughput, name, known[name], threads, options.rounds)
