"""The arguments with which an engine is opened, and the checks on them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from flowengine.devices import discovery
from flowengine.devices.simulated import SimulatedDevice
from flowengine.inputs import as_names
from flowengine.ops.errors import InputError


@dataclass(frozen=True)
class EngineOptions:
    """As the caller gave them. The methods check them."""

    devices: Sequence[str | SimulatedDevice] | None
    threads: int | None
    max_requests: int | None
    memory_limit: int | None
    cache_dir: str | os.PathLike[str] | None
    discrete: Sequence[str]

    @cached_property
    def listed(self) -> list[object]:
        """`devices` is read once, since it may be an iterator."""
        if isinstance(self.devices, Iterable) and not isinstance(self.devices, str):
            return list(self.devices)
        return [self.devices]

    @property
    def simulated(self) -> list[bool]:
        return [isinstance(each, SimulatedDevice) for each in self.listed]

    def wanted_devices(self) -> list[str | SimulatedDevice]:
        listed = discovery.default_names() if self.devices is None else self.listed
        if not all(isinstance(each, str | SimulatedDevice) for each in listed):
            raise InputError(f"devices must be a list of names, got {self.devices!r}")
        given = [
            d if isinstance(d, SimulatedDevice) else discovery.canonical_name(d) for d in listed
        ]
        wanted: list[str | SimulatedDevice] = list(dict.fromkeys(given))
        names = [each if isinstance(each, str) else each.name for each in wanted]
        if not wanted:
            raise InputError("an engine needs at least one device")
        if len(set(names)) < len(names):
            raise InputError(f"each device needs a name of its own, got {names}")
        return wanted

    def discrete_names(self, wanted: Sequence[str | SimulatedDevice]) -> list[str]:
        names = list(map(discovery.canonical_name, as_names("discrete", self.discrete)))
        for name in names:
            if name not in wanted or not name.startswith("opencl"):
                raise InputError(f"discrete must list OpenCL devices of the engine, got {name!r}")
        return names

    def cache_path(self) -> Path:
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise InputError(f"cache_dir must be a path, or None, got {self.cache_dir!r}")
        return Path(self.cache_dir or discovery.default_cache_dir()).expanduser()
