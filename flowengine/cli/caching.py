"""The `compile` command, which fills the cache, and the `cache` command, which shows it."""

import json
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from flowengine.cache.models import Label
from flowengine.cli.options import Devices, Placement, Precision, device_names, say
from flowengine.devices.cache import CacheWarning, DiskCache, Entry, version
from flowengine.engine import Engine
from flowengine.ops.errors import InputError
from flowengine.ops.types import TensorType
from flowengine.options import open_cache
from flowengine.schedulers.formatting import format_bytes, format_seconds, table

CacheDir = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER", help="Default: FLOWENGINE_CACHE_DIR, or the user's cache folder."
    ),
]
_CONTENTS = {
    "models": "compiled models",
    "sources": "lists of data files",
    "cpu": "cpu kernels",
    "opencl": "OpenCL programs",
    "costs": "measured costs",
}


def compile_models(
    paths: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="ONNX or TFLite files, or hf:// names.")
    ],
    devices: Devices = None,
    placement: Placement = "auto",
    precision: Precision = "exact",
    pins: Annotated[
        list[str] | None,
        typer.Option("--pin", metavar="GLOB=DEVICE", help="Pins nodes. May be repeated."),
    ] = None,
    fallback: Annotated[bool, typer.Option(help="Allow the reference device.")] = True,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="NAME", help="A tensor to return. May be repeated."),
    ] = None,
    optimize: Annotated[bool, typer.Option(help="Run the optimising passes.")] = True,
    signature: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a TFLite model.")
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="NAME=batch,3,224,224",
            help="Replaces an input's declared shape. May be repeated.",
        ),
    ] = None,
    constants: Annotated[
        list[str] | None,
        typer.Option(
            "--constant", metavar="NAME=JSON", help="Fixes an input's value. May be repeated."
        ),
    ] = None,
    carry: Annotated[
        list[str] | None,
        typer.Option(metavar="OUTPUT=INPUT", help="Feeds an output back. May be repeated."),
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Compile models into the cache, so that a load with the same options starts at once."""
    cache = open_cache(cache_dir)
    if not cache.limit:
        raise InputError("the cache's limit is 0, so it would keep nothing")
    pinned = _pairs("--pin", pins)
    declared = {name: _axes(text) for name, text in _pairs("--shape", shapes).items()}
    fixed = {name: _json(name, text) for name, text in _pairs("--constant", constants).items()}
    carried = _pairs("--carry", carry)
    for path in paths:
        start = time.perf_counter()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CacheWarning)
            with Engine(device_names(devices), cache_dir=cache_dir) as engine:
                model = engine.load(
                    path,
                    placement=placement,
                    pins=pinned,
                    fallback=fallback,
                    outputs=outputs or None,
                    optimize=optimize,
                    precision=precision,
                    signature=signature,
                    shapes=declared or None,
                    constants=fixed,
                    carry=carried,
                )
                types = *model.inputs.values(), *model.carried.values()
                if all(isinstance(x, TensorType) and x.is_static for x in types):
                    model.prepare()  # which compiles and measures it on the other devices too
                if model._variants.interface.is_for_one_cpu:
                    problem = "ONNX Runtime saved it for one kind of CPU"
                    raise InputError(f"{path} cannot be cached: {problem}")
                is_compiled = model._variants.first is not None
        for problem in dict.fromkeys(str(warning.message) for warning in caught):
            say(problem, error=True)
        if any(warning.category is CacheWarning for warning in caught):
            raise typer.Exit(1)
        seconds = format_seconds(time.perf_counter() - start)
        later = "" if is_compiled else ", but its code depends on its inputs, so run it once too"
        say(f"{path}: cached in {seconds}{later}")
    say(f"The cache is {cache.folder}")


def show_cache(
    clear: Annotated[bool, typer.Option("--clear", help="Empty it, tunings included.")] = False,
    cache_dir: CacheDir = None,
) -> None:
    """Show what the cache holds."""
    cache = open_cache(cache_dir)
    entries = sorted(cache.entries(), key=lambda entry: entry.last_use, reverse=True)
    tunings = sorted(cache.folder.glob("opencl/tuning-*.json"))
    if not clear:
        for line in _listing(cache, entries, tunings):
            say(line)
        return
    failures = []
    for remove in [e.remove for e in entries] + [partial(p.unlink, True) for p in tunings]:
        try:
            remove()
        except OSError as error:  # as on Windows, for a model that some process has loaded
            failures.append(f"cannot remove {error.filename!r}: {error.strerror}")
    if failures:
        raise InputError("\n".join(failures))
    say(f"Removed {len(entries) + len(tunings)} files, {_size(entries)}, from {cache.folder}")


def _listing(cache: DiskCache, entries: Sequence[Entry], tunings: Sequence[Path]) -> Iterator[str]:
    yield f"{cache.folder} holds {_size(entries)}, and its limit is {format_bytes(cache.limit)}"
    totals = [
        [name, str(len(own)), _size(own)]
        for kind, name in _CONTENTS.items()
        if (own := [entry for entry in entries if entry.kind == kind])
    ]
    totals += [["tuning files", str(len(tunings)), ""]] * bool(tunings)
    yield from (f"  {line}" for line in table(totals, numbers=(1, 2)))
    if rows := [_row(entry) for entry in entries if entry.kind == "models"]:
        yield ""
        yield from table([["last used", "size", "devices", "precision", "model"], *rows], (1,))


def _row(entry: Entry) -> list[str]:
    start = [time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_use)), _size([entry])]
    label = None if entry.is_partial else Label.read(entry.path)
    if label is None:
        return [*start, "", "", "(half-written)" if entry.is_partial else "(unreadable)"]
    note = "" if label.version == version() else " (from another version)"
    return [*start, ",".join(label.devices), label.precision, label.model + note]


def _size(entries: Sequence[Entry]) -> str:
    return format_bytes(sum(entry.nbytes for entry in entries))


def _pairs(option: str, given: Sequence[str] | None) -> dict[str, str]:
    pairs = {}
    for text in given or ():
        name, equals, value = text.rpartition("=")
        if not (name and equals):
            raise InputError(f"{option} takes NAME=VALUE, got {text!r}")
        pairs[name] = value
    return pairs


def _json(name: str, text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise InputError(f"--constant {name} takes a number or a JSON list, got {text!r}") from None


def _axes(text: str) -> list[int | str | None]:
    """Extents alone may be joined by x, as in the other commands. `?` is an open axis."""
    words = text.split("x") if text.replace("x", "").isdecimal() else text.split(",")
    axes = [word.strip() for word in words] if text else []
    return [None if a == "?" else int(a) if a.removeprefix("-").isdecimal() else a for a in axes]
