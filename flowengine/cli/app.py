"""The subcommands of `flowengine`, and its entry point."""

import io
import json
import reprlib
import sys
from collections import Counter, deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import flowengine as fe
from flowengine.cli import benchmarking, caching, files, pictures, serving, tflite_files
from flowengine.cli.label_files import read_labels
from flowengine.cli.labels import top_classes
from flowengine.cli.options import (
    Devices,
    Inputs,
    ModelPath,
    Placement,
    Precision,
    Seed,
    Shapes,
    Signature,
    Threads,
    TracePath,
    device_names,
    say,
)
from flowengine.devices import discovery
from flowengine.engine import Engine, Model
from flowengine.importers import ModelSource
from flowengine.importers.interface import Interface
from flowengine.ops.errors import FlowError, InputError
from flowengine.ops.text import TEXT
from flowengine.ops.types import Array, TensorType, format_shape, widened
from flowengine.ops.value_types import is_numeric
from flowengine.options import open_cache
from flowengine.schedulers.saving import save_text

app = typer.Typer(
    help="Run neural networks on the CPU and on OpenCL devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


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
    white: Annotated[
        float | None, typer.Option(metavar="LEVEL", help="White in a picture of over 8 bits.")
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Print the top classes by these names.")
    ] = None,
    placement: Placement = "auto",
    trace_path: TracePath = None,
    signature: Signature = None,
) -> None:
    """Run a model once, and summarise its outputs."""
    normalisation = pictures.Normalisation.parse(mean, std, white)
    names = [] if labels is None else read_labels(labels)
    with Engine(device_names(devices), threads=threads) as engine:
        source, outline = tflite_files.open_model(path)
        model = engine.load(
            source, placement=placement, precision=precision, signature=signature, carry={}
        )
        metadata = tflite_files.Metadata(outline, model, signature) if outline else None
        arrays = _inputs(model, inputs, shapes, seed, normalisation, metadata=metadata)
        with engine.trace(per_workload=True) as trace:
            outputs = model.run(arrays)
    ran = {(s.name, s.device) for s in trace.spans if s.kind == "compute"}
    counts = Counter(device for _, device in sorted(ran, key=lambda pair: pair[1]))
    say("Workloads: " + (", ".join(f"{n} on {device}" for device, n in counts.items()) or "none"))
    if trace_path is not None:
        trace.save(trace_path)
    for name, array in outputs.items():
        say(f"{name}: {_summary(array)}")
    if output is not None:
        files.write_outputs(output, outputs)
        say(f"Saved to {output}")
    if labels is not None:
        scores = {name: outputs[name] for name, kind in model.outputs.items() if is_numeric(kind)}
        for line in top_classes(scores, model.outputs, names, labels):
            say(line)
    elif metadata:
        for line in metadata.label_lines(outputs):
            say(line)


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
    """Measure latency, throughput and memory for each placement, and name the best."""
    graph, arrays = _graph_and_inputs(path, inputs, shapes, seed)
    results = {}
    names = device_names(devices) or discovery.working_default_names(open_cache())
    for name, (used, placement) in benchmarking.contenders(names).items():
        with Engine(used, threads=threads) as engine:
            load = partial(engine.load, graph, placement=placement, precision=precision)
            results[name] = benchmarking.measure(engine, used, load, arrays, seconds)
    for line in benchmarking.report(results):
        say(line)


@app.command()
def inspect(
    path: ModelPath,
    inputs: Inputs = None,
    shapes: Shapes = None,
    devices: Devices = None,
    threads: Threads = None,
    placement: Placement = "auto",
    precision: Precision = "exact",
    full: Annotated[
        bool, typer.Option("--full", help="List every workload, with its reason.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    dot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the DAG for Graphviz.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Stream some requests, and write a report.")
    ] = None,
    trace_path: TracePath = None,
    requests: Annotated[int, typer.Option(min=1, help="How many, for --html and --trace.")] = 12,
    signature: Signature = None,
) -> None:
    """Show where a model's workloads run and why, with their times, transfers and memory."""
    with Engine(device_names(devices), threads=threads) as engine:
        source, outline = tflite_files.open_model(path)
        signatures = tflite_files.signatures(outline) if outline else {}
        for line in () if as_json else tflite_files.signature_lines(signatures):
            say(line)  # before loading, since another signature may load if this one fails
        model = engine.load(
            source, placement=placement, precision=precision, signature=signature, carry={}
        )
        arrays = _inputs(model, inputs, shapes, 0, pictures.Normalisation(), quietly=True)
        extents = {name: array.shape for name, array in arrays.items()}
        model.prepare(extents, measure=True)
        plan = model.plan(extents)
        if html or trace_path:
            model.run(arrays)
            with engine.trace(per_workload=True) as trace:
                deque(model.stream([arrays] * requests), maxlen=0)
    declared = {"signatures": signatures} if signatures else {}
    typer.echo(
        json.dumps(plan.to_dict() | declared, indent=1) if as_json else plan.describe(full=full)
    )
    if dot:
        save_text(dot, plan.to_dot())
    if html:
        fe.write_report(html, plan, trace, title=Path(path).name)
    if trace_path:
        trace.save(trace_path)
    for written in filter(None, (dot, html, trace_path)):
        say(f"Saved to {written}", error=as_json)


@app.command()
def compare(
    path: ModelPath,
    inputs: Inputs = None,
    shapes: Shapes = None,
    seed: Seed = 0,
    devices: Annotated[
        str,
        typer.Option(
            metavar="A[,B]", help="Two devices, or one for its optimised and plain graphs."
        ),
    ] = "cpu",
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="Of a tensor's largest value: 1e-3, or 1e-2 for a precision."),
    ] = None,
    precision: Annotated[
        str, typer.Option(metavar="fast|fp16", help="Set this precision against exact.")
    ] = "exact",
) -> None:
    """Find where two runs of a model disagree or give NaN, or what a precision costs."""
    from flowengine.cli import comparing  # `run` needs no layers

    names = device_names(devices) or []
    if len(names) > 2 or len(names) <= devices.count(","):
        raise InputError(f"compare takes one device, or two different ones, got {devices!r}")
    if precision != "exact" and len(names) > 1:
        raise InputError(f"compare takes one device with --precision, got {devices!r}")
    graph, arrays = _graph_and_inputs(path, inputs, shapes, seed)
    graph.structured_results.clear()  # their parts are compared
    if precision == "exact":
        is_close = comparing.first_difference(graph, arrays, names, tolerance)
    else:
        is_close = comparing.cost_of_precision(graph, arrays, names[0], precision, tolerance)
    if not is_close:
        raise typer.Exit(1)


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
            say(line)


app.command()(serving.serve)
app.command("compile")(caching.compile_models)
app.command("cache")(caching.show_cache)


@app.command("devices")
def list_devices() -> None:
    """List the devices on this machine."""
    from flowengine.devices.plugins.registry import describe_plugins

    defaults = discovery.working_default_names(open_cache())
    for name, description in (discovery.describe_all() | describe_plugins()).items():
        use = "default" if name in defaults else "fallback" if name == "reference" else "if named"
        say(f"{name:10} {use:10}{description}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows a pipe lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="flowengine")
    except FlowError as error:
        for line in f"{type(error).__name__}: {error}".split("\n"):
            say(line, error=True)
        sys.exit(1)


def _graph_and_inputs(
    path: str, given: Sequence[str] | None, shapes: Sequence[str] | None, seed: int
) -> tuple["fe.Graph", dict[str, Array]]:
    model = ModelSource(path).parse()
    arrays = _inputs(model.interface, given, shapes, seed, pictures.Normalisation())
    return model.build(files.case_for(model.interface, arrays)), arrays


def _inputs(
    model: Interface | Model,
    given: Sequence[str] | None,
    shapes: Sequence[str] | None,
    seed: int,
    normalisation: pictures.Normalisation,
    quietly: bool = False,
    metadata: tflite_files.Metadata | None = None,
) -> dict[str, Array]:
    if given and shapes:
        raise InputError("--shape is for seeded inputs, and cannot go with --input")
    types = files.tensor_inputs(model.inputs)
    if given or normalisation.is_given:
        return files.read_inputs(given or (), types, normalisation, model.optional_inputs, metadata)
    arrays = files.seeded_inputs(types, shapes or (), seed)
    if quietly:
        return arrays
    say(f"No input given: using random inputs from seed {seed}.")
    for name, array in arrays.items():
        say(f"  {name}: {TensorType(array.dtype, array.shape)}")
    return arrays


def _summary(array: Any) -> str:
    if isinstance(array, list):
        return f"list of {len(array)}" + (f", the first: {_summary(array[0])}" if array else "")
    if not isinstance(array, np.ndarray):
        return reprlib.repr(array)
    kind = str(TensorType(array.dtype, array.shape))
    if array.dtype == TEXT:
        return f"{kind}, {reprlib.repr(array.ravel().tolist())}"
    if not array.size or array.dtype.kind == "c":
        return kind
    array = widened(array)
    peak = format_shape(map(int, np.unravel_index(array.argmax(), array.shape)))
    low, mean, high = array.min(), array.mean(dtype=float), array.max()
    return f"{kind}, min {low:.6g}, mean {mean:.6g}, max {high:.6g} at {peak}"
