"""What the commands share: their options, and their way of printing."""

from pathlib import Path
from typing import Annotated

import typer

from flowengine.devices import discovery
from flowengine.schedulers.formatting import printable

ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX or TFLite file, or hf://owner/repo/path.")
]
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
    str,
    typer.Option(
        metavar="exact|fast|fp16",
        help="fast may multiply in 16 bits. fp16 stores weights and activations as float16.",
    ),
]
Placement = Annotated[
    str, typer.Option(metavar="auto|ordered|latency|pipeline|replicas", help="Where workloads run.")
]
Signature = Annotated[
    str | None, typer.Option(metavar="KEY", help="One of a TFLite model's signatures.")
]
TracePath = Annotated[
    Path | None, typer.Option("--trace", metavar="FILE.json", help="Save a trace, for Perfetto.")
]


def device_names(devices: str | None) -> list[str] | None:
    """None leaves the choice to the engine, which goes on without a GPU that does not open."""
    if devices is None:
        return None
    return list(dict.fromkeys(discovery.canonical_name(n.strip()) for n in devices.split(",")))


def say(line: str, error: bool = False) -> None:
    """Prints a line with its control characters escaped, since it may hold names from a model."""
    typer.echo(printable(line), err=error)
