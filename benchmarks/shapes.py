"""What an input shape that a model has not seen adds to its first run.

Each shape is run several times in a row, and its first run is set against its last few. So is its
second, which shows work that was only put off, or else how large the noise is. Shapes that make the
device's pool of memory grow are reported apart, as they also pay for touching new pages.

The difference is small beside a run, and noise grows with a run's length. So the shapes are small
and many, and a figure is the median over all of them in all rounds, with its 95% interval.
"""

import argparse
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import flowengine as fe
from benchmarks import models, peers
from benchmarks.compare import agrees
from benchmarks.timing import in_new_process, timed

LATER_RUNS = 3  # of each shape, after its first two


class Series(NamedTuple):
    fetch: Callable[[], Path]
    make_inputs: Callable[[int, int], dict[str, Any]]
    shapes: list[tuple[int, int]]  # from the smallest, which is the one that the model has seen


class Sample(NamedTuple):
    """One shape in one round. The times are in ms."""

    pool_grew: bool
    first_extra: float
    second_extra: float
    usual: float


SERIES = {
    "minilm_length": Series(models.minilm, models.tokens, [(1, n) for n in range(4, 65)]),
    "minilm_batch": Series(models.minilm, models.tokens, [(n, 4) for n in range(1, 32)]),
    "ocr_detector": Series(
        models.ocr_detector,
        models.picture,
        sorted(itertools.product(range(64, 257, 32), repeat=2), key=math.prod),
    ),
    "ocr_recogniser": Series(
        models.ocr_recogniser, models.picture, [(48, n) for n in range(48, 289, 5)]
    ),
}


def sample(run: Callable[[], Any], device: fe.DeviceHandle) -> Sample:
    pooled = device.memory().pooled
    first = 1e3 * timed(run)
    pool_grew = device.memory().pooled > pooled
    second, *later = (1e3 * timed(run) for _ in range(1 + LATER_RUNS))
    usual = statistics.median(later)
    return Sample(pool_grew, first - usual, second - usual, usual)


def one_round(series: Series, device: str, threads: int) -> list[Sample]:
    """Climbs through every other shape, and then comes down through those that it left out."""
    path, (seen, *shapes) = series.fetch(), series.shapes
    inputs = [series.make_inputs(*shape) for shape in shapes[1::2] + shapes[::2][::-1]]
    with fe.Engine([device], threads=threads) as engine:
        model = engine.load(path, fallback=False)
        for _ in range(LATER_RUNS):
            model.run(series.make_inputs(*seen))
        samples = [sample(partial(model.run, each), engine.device(device)) for each in inputs]
        peer = peers.onnx_runtime_at_any_shape(path, 1)
        for each in inputs[::10]:  # only now, since checking a shape shows it to the model
            if not agrees([*model.run(each).values()], [*peer(each).values()], is_8_bit=False):
                raise SystemExit(f"the outputs of {path.name} differ from the peer's")
    return samples


def median_and_interval(values: Sequence[float]) -> str:
    """The interval is that of the notches in a box plot."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:5.2f} ± {1.57 * (high - low) / math.sqrt(len(values)):.2f}"


def summary(samples: Sequence[Sample]) -> str:
    if not samples:
        return "no such shapes"
    _, first, second, usual = zip(*samples, strict=True)
    return (
        f"first run {median_and_interval(first)} (worst {max(first):.1f}), "
        f"second {median_and_interval(second)}; "
        f"{len(samples)} samples, whose usual run takes {statistics.median(usual):.1f}"
    )


def new_shapes(name: str, device: str, threads: int, rounds: int) -> None:
    """Each round has a process of its own, so that nothing can remember an earlier one's shapes."""
    samples: list[Sample] = []
    for _ in range(rounds):
        samples += in_new_process(threads, one_round, SERIES[name], device, threads)
    print(f"{name} on {device}, threads={threads}")
    print(f"  the pool grew: {summary([each for each in samples if each.pool_grew])}")
    print(f"  it did not:    {summary([each for each in samples if not each.pool_grew])}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SERIES, default=list(SERIES))
    parser.add_argument("--devices", nargs="+", default=["cpu"])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("What a new shape adds to a run, in ms")
    for device, threads, name in itertools.product(
        options.devices, options.threads, options.models
    ):
        new_shapes(name, device, threads, options.rounds)


if __name__ == "__main__":
    main()
