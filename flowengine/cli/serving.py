"""The `serve` command."""

import gc
import os
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from flowengine.cli.options import Devices, Placement, Precision, Threads, device_names, say
from flowengine.ops.errors import InputError, missing_extra

_MIB = 1 << 20
_YOUNG_OBJECTS = 10_000  # with fewer, the collector keeps visiting those of the requests in flight
_NAME = r"\w[\w.+-]*"


def serve(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="[NAME=]MODEL...", help="A model's name defaults to its file's."),
    ],
    address: Annotated[str, typer.Option("--host", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    devices: Devices = None,
    threads: Threads = None,
    placement: Placement = "auto",
    precision: Precision = "exact",
    max_body: Annotated[int, typer.Option(min=1, metavar="MIB", help="Of one request.")] = 64,
    max_json: Annotated[int, typer.Option(min=1, metavar="MIB", help="Of one request.")] = 16,
    max_answer: Annotated[int, typer.Option(min=1, metavar="MIB", help="To one request.")] = 256,
    max_queue: Annotated[int, typer.Option(min=1, help="Requests that wait or run.")] = 256,
    memory_limit: Annotated[
        int | None, typer.Option(min=1, metavar="MIB", help="On each device.")
    ] = None,
    client_timeout: Annotated[
        float, typer.Option(min=0.1, metavar="SECONDS", help="Drop a client that stalls so long.")
    ] = 30.0,
    drain: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="To finish requests, once stopped.")
    ] = 25.0,
    keep_alive: Annotated[
        float,
        typer.Option(min=0.1, metavar="SECONDS", help="Close a connection that idles so long."),
    ] = 75.0,
    grpc_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve gRPC too. 0 takes any free port.")
    ] = None,
    carry: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME:]OUTPUT=INPUT",
            help="Feed an output to an input of a sequence's next request. May be repeated.",
        ),
    ] = None,
    max_sequences: Annotated[int, typer.Option(min=1, help="That are open at once.")] = 1024,
    sequence_timeout: Annotated[
        float,
        typer.Option(
            min=0.1, max=1e9, metavar="SECONDS", help="End a sequence that idles so long."
        ),
    ] = 60.0,
) -> None:
    """Serve models over HTTP and gRPC, by the Open Inference Protocol (KServe v2)."""
    try:
        from flowengine.serving import server
        from flowengine.serving.limits import Limits

        if grpc_port is not None:
            import grpc  # noqa: F401  so that its absence shows before the models load
    except ModuleNotFoundError:
        raise missing_extra("serving", "serve") from None

    sources = _by_name(arguments)
    carried = _carried_by_name(carry or [], sources)
    token = os.environ.get(server.TOKEN_VARIABLE)
    if token is not None and not re.fullmatch(r"[!-~]+", token):
        raise InputError(
            f"{server.TOKEN_VARIABLE} must be printable ASCII with no spaces, or unset"
        )
    memory = memory_limit and memory_limit * _MIB
    import trio  # which the other commands do not need

    from flowengine.async_engine import AsyncEngine, AsyncModel

    engine = AsyncEngine(device_names(devices), threads=threads, memory_limit=memory)

    async def load() -> dict[str, AsyncModel]:
        one = partial(engine.load, placement=placement, precision=precision)
        models = {n: await one(source, name=n, carry=carried[n]) for n, source in sources.items()}
        # Or else each full collection would visit all this, and stop every request for 50 ms.
        gc.collect()
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        return models

    limits = Limits(
        max_body * _MIB,
        max_json * _MIB,
        max_answer * _MIB,
        max_queue,
        client_timeout,
        drain,
        keep_alive,
        max_sequences,
        sequence_timeout,
    )
    trio.run(server.serve, engine, load, (address, port), limits, token, say, grpc_port)


def _by_name(arguments: Sequence[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for argument in arguments:
        is_named = re.match(f"{_NAME}=", argument) and not Path(argument).exists()
        name, source = argument.split("=", 1) if is_named else (Path(argument).stem, argument)
        if name in sources or not re.fullmatch(_NAME, name):
            problem = "is taken" if name in sources else "does not suit a URL"
            raise InputError(f"the name {name!r} {problem}: write NAME={source}")
        sources[name] = source
    return sources


def _carried_by_name(options: Sequence[str], names: Collection[str]) -> dict[str, dict[str, str]]:
    """Each model's `carry=`. A tensor's name may have colons too, so only a model's name counts."""
    carried: dict[str, dict[str, str]] = {name: {} for name in names}
    for option in options:
        name, _, pair = option.partition(":")
        if name not in names:
            if len(names) > 1:
                problem = f"--carry {option} must begin with a model's name and a colon"
                raise InputError(f"{problem}: the models are {', '.join(names)}")
            [name], pair = names, option
        output, _, target = pair.partition("=")
        if not (output and target):
            raise InputError(f"--carry takes [NAME:]OUTPUT=INPUT, got {option!r}")
        if carried[name].setdefault(output, target) != target:
            raise InputError(f"--carry names the output {output!r} of {name!r} twice")
    return carried
