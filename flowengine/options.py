"""The arguments with which an engine is opened and a model is loaded, and the checks on them."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import platformdirs

from flowengine.devices import discovery
from flowengine.devices.cache import DEFAULT_LIMIT, DiskCache
from flowengine.devices.device import Device
from flowengine.devices.simulated import SimulatedDevice
from flowengine.importers.interface import OpenShapes, Overrides
from flowengine.inputs import as_names
from flowengine.ops.errors import InputError, UnsupportedError
from flowengine.schedulers.placement.candidates import POLICIES

if TYPE_CHECKING:
    from flowengine.devices.plugins import interface

DeviceChoice: TypeAlias = "str | SimulatedDevice | interface.Device"
_Wanted: TypeAlias = str | SimulatedDevice | Device

LIMIT_VARIABLE = "FLOWENGINE_CACHE_LIMIT"
_PRECISIONS = ("exact", "fast", "fp16")


@dataclass(frozen=True)
class EngineOptions:
    """As the caller gave them. The methods check them."""

    devices: Sequence[DeviceChoice] | None
    threads: int | None
    max_requests: int | None
    memory_limit: int | None
    cache_dir: str | os.PathLike[str] | None
    discrete: Sequence[str]
    cache_limit: int | None

    @cached_property
    def listed(self) -> list[object]:
        """`devices` is read once, since it may be an iterator."""
        if isinstance(self.devices, Iterable) and not isinstance(self.devices, str):
            return list(self.devices)
        return [self.devices]

    @property
    def simulated(self) -> list[bool]:
        return [isinstance(each, SimulatedDevice) for each in self.listed]

    def wanted_devices(self) -> list[_Wanted]:
        listed = discovery.default_names() if self.devices is None else self.listed
        wanted = list(dict.fromkeys(map(self._checked, listed)))
        names = [each if isinstance(each, str) else each.name for each in wanted]
        if not wanted:
            raise InputError("an engine needs at least one device")
        if len(set(names)) < len(names):
            raise InputError(f"each device needs a name of its own, got {names}")
        return wanted

    def _checked(self, device: object) -> _Wanted:
        if isinstance(device, str):
            return discovery.canonical_name(device)
        if isinstance(device, SimulatedDevice):
            return device

        from flowengine.devices.plugins import interface
        from flowengine.devices.plugins.device import PluginDevice

        if not isinstance(device, interface.Device):
            raise InputError(f"devices must be a list of names or devices, got {self.devices!r}")
        return PluginDevice(device, closes_plugin=False)

    def discrete_names(self, wanted: Sequence[_Wanted]) -> list[str]:
        names = list(map(discovery.canonical_name, as_names("discrete", self.discrete)))
        for name in names:
            if name not in wanted or not name.startswith("opencl"):
                raise InputError(f"discrete must list OpenCL devices of the engine, got {name!r}")
        return names


def open_cache(folder: str | os.PathLike[str] | None = None, limit: int | None = None) -> DiskCache:
    """What is not given comes from the environment, or else is the default."""
    if not isinstance(folder, str | os.PathLike | None):
        raise InputError(f"cache_dir must be a path, or None, got {folder!r}")
    if limit is None:
        text = os.environ.get(LIMIT_VARIABLE, "").strip() or str(DEFAULT_LIMIT)
        if not text.isdecimal():
            raise InputError(f"{LIMIT_VARIABLE} must be a number of bytes, got {text!r}")
        limit = int(text)
    if not (isinstance(limit, int | np.integer) and limit >= 0):
        raise InputError(f"cache_limit must be a number of bytes, or None, got {limit!r}")
    folder = folder or os.environ.get("FLOWENGINE_CACHE_DIR")
    return DiskCache(
        Path(folder or platformdirs.user_cache_dir("flowengine")).expanduser(), int(limit)
    )


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `engine.load`."""

    placement: str
    pins: Mapping[str, str] | None = None
    fallback: bool = True
    outputs: Sequence[str] | None = None
    optimize: bool = True
    precision: str = "exact"
    signature: str | None = None
    shapes: OpenShapes | None = None
    constants: Mapping[str, Any] | None = None
    carry: Mapping[str, str] | None = None
    returns_everything: bool = False  # each result in the optimised graph, by its workload's name
    overrides: Overrides | None = None  # from `flowengine.compat`

    def __post_init__(self) -> None:
        if self.placement not in POLICIES:
            raise UnsupportedError(f"placement {self.placement!r} is not one of {POLICIES}")
        if self.precision not in _PRECISIONS:
            raise UnsupportedError(f"precision {self.precision!r} is not one of {_PRECISIONS}")
        pins = self.pins or {}
        if not isinstance(pins, Mapping) or not all(isinstance(pattern, str) for pattern in pins):
            problem = "pins must be a dict from globs on node names to devices"
            raise InputError(f"{problem}, got {self.pins!r}")
        if not isinstance(self.constants, Mapping | None):
            problem = "constants must be a dict from input names to values"
            raise InputError(f"{problem}, got {type(self.constants).__name__}")
        carry = {} if self.carry is None else self.carry
        if not isinstance(carry, Mapping) or not all(
            isinstance(name, str) for pair in carry.items() for name in pair
        ):
            raise InputError(
                f"carry must be a dict from output names to input names, got {carry!r}"
            )
        # Copies, since a later variant of the model is loaded with these options too.
        object.__setattr__(self, "pins", dict(pins))
        constants = {
            name: copy.deepcopy(x) if isinstance(x, list | tuple | np.ndarray) else x
            for name, x in (self.constants or {}).items()
        }
        object.__setattr__(self, "constants", constants)
        object.__setattr__(self, "carry", None if self.carry is None else dict(carry))
        if self.outputs is not None:
            object.__setattr__(self, "outputs", as_names("outputs", self.outputs))
