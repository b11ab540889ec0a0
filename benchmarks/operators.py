"""Times every supported ONNX operator beside ONNX Runtime, as a model of one node.

Both engines are timed through their public `run`, from arrays to new arrays, with equal threads.
"""

import argparse
import re
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import flowengine as fe
from benchmarks import peers
from benchmarks.cases import TOLERANCE
from benchmarks.compare import LEAST_COSINE, paired
from benchmarks.operator_cases import CASES
from benchmarks.operator_models import Case, Check
from benchmarks.timing import PAUSE, brief_turn

SLOW = 0.5  # the ratio under which a case is listed again at the end
HALF_TOLERANCE = 1e-3
STANDARD_ERRORS = 6  # how far the moments of two samples of one distribution may be apart


def agrees(ours: Any, theirs: Any, check: Check) -> bool:
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(partial(agrees, check=check), ours, theirs))
    if isinstance(theirs, dict):
        return bool(ours == theirs)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    if ours.dtype.kind != "f" and check == "close":
        return np.array_equal(ours, theirs)
    a, b = ours.astype(np.float64), theirs.astype(np.float64)
    if check == "distribution":
        errors = (abs((a**n).mean() - (b**n).mean()) / ((b**n).std() / b.size**0.5) for n in (1, 2))
        return max(errors) <= STANDARD_ERRORS * 2**0.5
    if check == "direction":
        return np.vdot(a, b) >= LEAST_COSINE * np.linalg.norm(a) * np.linalg.norm(b)
    share = HALF_TOLERANCE if ours.dtype == np.float16 else TOLERANCE
    allowed = share * np.abs(b).max(initial=0) if ours.dtype.kind == "f" else 1
    return np.abs(a - b).max(initial=0) <= allowed


def ratio_of(case: Case, engine: fe.Engine, threads: int, rounds: int) -> float:
    """ONNX Runtime's time over ours. Raises SystemExit if the results differ."""
    source, inputs = case.build()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "operator.onnx")
        onnx.save(source, path)
        theirs, model = peers.onnx_runtime(path, inputs, threads), engine.load(path)
    ours = partial(model.run, inputs)
    pairs = zip(ours().values(), theirs(), strict=True)
    if not all(agrees(a, b, case.check) for a, b in pairs):
        raise SystemExit(f"the outputs of {case.name} differ from the peer's")
    turn = partial(brief_turn, pause=PAUSE if threads > 1 else 0)  # one thread leaves none idle
    label = case.name.removeprefix("com.")
    ratio = paired(label, partial(turn, ours), {"ONNX Runtime": partial(turn, theirs)}, rounds)
    model.close()
    return ratio


def report(cases: Sequence[Case], device: str, threads: int, rounds: int) -> None:
    print(f"On {device} with {threads} threads: ONNX Runtime's time over ours, its range, and ms")
    with fe.Engine([device], threads=threads) as engine:
        ratios = {case.name: ratio_of(case, engine, threads, rounds) for case in cases}
    mean, ahead = statistics.geometric_mean(ratios.values()), sum(r >= 1 for r in ratios.values())
    print(f"{len(ratios)} cases: the geometric mean is {mean:.2f}, and {ahead} are at 1 or more")
    for name in sorted(ratios, key=ratios.__getitem__):
        if ratios[name] < SLOW:
            print(f"  under {SLOW}: {name} ({ratios[name]:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    cases = [case for case in CASES if re.search(options.only, case.name)]
    if not cases:
        parser.error(f"no case's name matches {options.only!r}")
    for threads in options.threads:
        report(cases, options.device, threads, options.rounds)


if __name__ == "__main__":
    main()
