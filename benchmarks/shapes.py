"""What an input shape that a model has not seen adds to its first run."""

import argparse
import statistics
from functools import partial

import numpy as np

import flowengine as fe
from benchmarks import models
from benchmarks.timing import timed

# The first shape of each is the one that the model has seen.
NEW_SHAPES = {
    "minilm": (models.minilm, models.tokens, [(1, 16), *((1, n) for n in range(5, 300, 13))]),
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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cpu", "opencl"])
    for device in parser.parse_args().devices:
        for name in NEW_SHAPES:
            new_shapes(name, device)


if __name__ == "__main__":
    main()
