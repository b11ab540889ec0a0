"""Maps ONNX Runtime's execution providers to flowengine's devices."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from flowengine.devices import discovery
from flowengine.ops.errors import InputError
from flowengine.options import open_cache

CPU, OPENCL = "CPUExecutionProvider", "OpenCLExecutionProvider"
Options: TypeAlias = Mapping[str, Any]
Providers: TypeAlias = Sequence[str | tuple[str, Options]] | None

# The allocator's strategy is in many programs, and changes no result.
_KNOWN_OPTIONS = {CPU: {"arena_extend_strategy"}, OPENCL: {"arena_extend_strategy", "device_id"}}


def get_all_providers() -> list[str]:
    return [OPENCL, CPU]


def get_available_providers() -> list[str]:
    """OpenCL is listed if it has a GPU. Other OpenCL devices can still be asked for."""
    return list(_defaults())


def get_device() -> str:
    return "GPU" if OPENCL in _defaults() else "CPU"


def choose(providers: Providers, options: Sequence[Options] | None) -> dict[str, Options]:
    """The providers to use, with their options.

    As in ONNX Runtime, one that is not available causes a warning, and the CPU is always included.
    """
    if not providers:
        return _defaults()
    if isinstance(providers, str) or len(options or providers) != len(providers):
        raise InputError("providers must be a list, and provider_options a list as long")
    chosen: dict[str, Options] = {}
    for entry, listed in zip(providers, options or [{}] * len(providers), strict=True):
        name, own = _with_options(entry, listed)
        if name not in _KNOWN_OPTIONS:
            others = get_all_providers()
            warnings.warn(f"flowengine has no provider {name!r}, only {others}", stacklevel=3)
            continue
        for key in sorted(own.keys() - _KNOWN_OPTIONS[name]):
            warnings.warn(f"{name}'s option {key!r} has no effect in flowengine", stacklevel=3)
        given = _defaults().get(name, {}) if name == OPENCL else {}
        chosen.setdefault(name, {**given, **own})
    chosen.setdefault(CPU, {})
    return chosen


def _with_options(entry: object, listed: object) -> tuple[str, Options]:
    match (entry, listed) if isinstance(entry, str) else entry:
        case str(name), Mapping() as own:
            return name, own
        case found:
            raise InputError(f"a provider needs a name and a dict of options, got {found!r}")


def devices_of(chosen: Mapping[str, Options]) -> list[str]:
    return [
        "cpu" if name == CPU else f"opencl:{options.get('device_id', 0)}"
        for name, options in chosen.items()
    ]


def _defaults() -> dict[str, Options]:
    names = discovery.working_default_names(open_cache())
    gpus = [name.partition(":")[2] or "0" for name in names[1:]]
    return {OPENCL: {"device_id": gpus[0]}, CPU: {}} if gpus else {CPU: {}}
