"""The commands."""

import itertools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from flowengine.cli import files, pictures
from flowengine.devices import discovery
from flowengine.engine import Engine, Model
from flowengine.ops.errors import FlowError, InputError
from flowengine.ops.types import Array, format_shape

app = typer.Typer(
    help="Run neural networks on the CPU and on OpenCL devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="An .npy, .npz or picture file. May be repeated. With none, seeded inputs are made.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="[NAME=]1x3x224x224", help="The shape of a seeded input."),
]
Seed = Annotated[int, typer.Option(min=0, help="The seed for seeded inputs.")]
Devices = Annotated[
    str | None,
    typer.Option(metavar="cpu,opencl", help="In order of preference. Default: cpu and each GPU."),
]
Threads = Annotated[int | None, typer.Option(min=1, help="On cpu. Default: one for each core.")]
Precision = Annotated[
    str, typer.Option(metavar="exact|fp16", help="fp16 stores weights and activations as float16.")
]


@app.command()
def run(
    path: ModelPath,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    devices: Devices = None,
    threads: Threads = None,
    precision: Precision = "exact",
    mean: Annotated[
        str | None, typer.Option(metavar="M[,M,M]", help="Subtracted from pixels of 0 to 255.")
    ] = None,
    std: Annotated[
        str | None, typer.Option(metavar="S[,S,S]", help="Pixels are then divided by it.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Print the top classes by these names.")
    ] = None,
) -> None:
    """Run a model once, and summarise its outputs."""
    normalisation = pictures.Normalisation.parse(mean, std)
    names = None if labels is None else pictures.read_labels(labels)
    with _engine(devices, threads) as engine:
        model = engine.load(path, precision=precision)
        arrays = _inputs(model, inputs, shapes, seed, normalisation)
        outputs = model.run(arrays)
        _say_placement(model, arrays)
    for name, array in outputs.items():
        _say(f"{name}: {_summary(array)}")
    if output is not None:
        files.write_outputs(output, outputs)
        _say(f"Saved to {output}")
    if names is not None:
        _say_classes(model, outputs, names)


@app.command()
def bench(
    path: ModelPath,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    devices: Devices = None,
    threads: Threads = None,
    precision: Precision = "exact",
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure each figure.")] = 2.0,
) -> None:
    """Measure a model's latency, and its throughput as a stream."""
    with _engine(devices, threads) as engine:
        start = time.perf_counter()
        model = engine.load(path, precision=precision)
        loaded = time.perf_counter() - start
        arrays = _inputs(model, inputs, shapes, seed, pictures.Normalisation())
        first = _time(model, arrays)
        _say_placement(model, arrays)
        _say(f"Load: {loaded:.2f} s. First run: {1e3 * first:.1f} ms")

        end = time.perf_counter() + seconds
        times = [_time(model, arrays)]
        while time.perf_counter() < end:
            times.append(_time(model, arrays))
        median, best = 1e3 * statistics.median(times), 1e3 * min(times)
        _say(f"Latency: {median:.2f} ms (median of {len(times)} runs; best {best:.2f} ms)")

        start = time.perf_counter()
        more = itertools.takewhile(
            lambda _: time.perf_counter() < start + seconds, itertools.repeat(arrays)
        )
        count = sum(1 for _ in model.stream(itertools.chain([arrays], more)))
        _say(
            f"Throughput: {count / (time.perf_counter() - start):.1f} requests/s ({count} streamed)"
        )


@app.command()
def tune(
    path: ModelPath,
    shapes: Shapes = None,
    devices: Annotated[
        str, typer.Option(metavar="opencl,opencl:1", help="The OpenCL devices to tune.")
    ] = "opencl",
    precision: Precision = "exact",
    candidates: Annotated[int, typer.Option(min=1, help="Tiles to try for each product.")] = 16,
) -> None:
    """Search for the fastest tiles for a model's products and convolutions, and store them."""
    from flowengine.cli.tuning import tune_model

    for name in devices.split(","):
        for line in tune_model(path, name.strip(), shapes or (), precision, candidates):
            _say(line)


@app.command("devices")
def list_devices() -> None:
    """List the devices on this machine."""
    defaults = discovery.default_names()
    for name, description in discovery.describe_all().items():
        use = "default" if name in defaults else "fallback" if name == "reference" else "if named"
        _say(f"{name:11}{use:10}{description}")


def main() -> None:
    try:
        app(prog_name="flowengine")
    except FlowError as error:
        for line in f"{type(error).__name__}: {error}".split("\n"):
            _say(line, error=True)
        sys.exit(1)


def _engine(devices: str | None, threads: int | None) -> Engine:
    names = None if devices is None else [name.strip() for name in devices.split(",")]
    return Engine(names, threads=threads)


def _inputs(
    model: Model,
    given: Sequence[str] | None,
    shapes: Sequence[str] | None,
    seed: int,
    normalisation: pictures.Normalisation,
) -> dict[str, Array]:
    if given and shapes:
        raise InputError("--shape is for seeded inputs, and cannot go with --input")
    if given or normalisation.is_given:
        return files.read_inputs(given or (), model.inputs, normalisation)
    arrays = files.seeded_inputs(model.inputs, shapes or (), seed)
    _say(f"No input given: using random inputs from seed {seed}.")
    for name, array in arrays.items():
        _say(f"  {name}: {array.dtype}{format_shape(array.shape)}")
    return arrays


def _time(model: Model, arrays: Mapping[str, Array]) -> float:
    start = time.perf_counter()
    model.run(arrays)
    return time.perf_counter() - start


def _say_placement(model: Model, arrays: Mapping[str, Array]) -> None:
    plan = model.plan({name: array.shape for name, array in arrays.items()}).to_dict()
    counts = Counter(workload["device"] for workload in plan["workloads"])
    _say("Workloads: " + (", ".join(f"{n} on {device}" for device, n in counts.items()) or "none"))


def _say_classes(model: Model, outputs: Mapping[str, Array], labels: Sequence[str]) -> None:
    for name, array in outputs.items():
        if lines := pictures.top_classes(array, model.outputs[name], labels):
            for line in [f"Top classes of {name}:", *lines]:
                _say(line)
            return
    raise InputError(f"no output has one score for each of the {len(labels)} labels")


def _summary(array: Array) -> str:
    kind = f"{array.dtype}{format_shape(array.shape)}"
    if not array.size or array.dtype.kind == "c":
        return kind
    peak = format_shape(map(int, np.unravel_index(array.argmax(), array.shape)))
    low, mean, high = array.min(), array.mean(dtype=float), array.max()
    return f"{kind}, min {low:.6g}, mean {mean:.6g}, max {high:.6g} at {peak}"


def _say(line: str, error: bool = False) -> None:
    """Names come from the model, so control characters are shown, not obeyed."""
    typer.echo("".join(c if c.isprintable() else repr(c)[1:-1] for c in line), err=error)
