"""One model's entries in the cache, and all that they are keyed on.

A key covers the contents of the model and of its external data, the load options, the devices and
the version. Every load hashes those contents afresh, since a file's size and dates prove nothing.
Only a model's graph says which data files it has, so an entry of the kind "sources" lists them.
"""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from blake3 import blake3

from flowengine.cache.decoding import decode
from flowengine.devices.cache import CacheWarning, cache_key, source_hash, version
from flowengine.devices.cache_writer import Job
from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.devices.host import return_free_memory
from flowengine.importers import ModelSource
from flowengine.importers.interface import Interface
from flowengine.ops import limits
from flowengine.ops.errors import FlowError
from flowengine.options import LoadOptions
from flowengine.runtime import Runtime

T = TypeVar("T")
_LONGEST_LABEL = 1 << 16  # bytes


class Label(NamedTuple):
    """What `flowengine cache` shows of an entry."""

    model: str
    devices: Sequence[str]
    precision: str
    version: str

    @staticmethod
    def read(path: str) -> "Label | None":
        """None if the entry is damaged or has gone."""
        with suppress(OSError, TypeError, ValueError), open(path, "rb") as file:  # noqa: PTH123
            model, devices, precision, writer = json.loads(file.readline(_LONGEST_LABEL))
            return Label(str(model), list(map(str, devices)), str(precision), str(writer))
        return None


class ModelCache:
    """Finds and stores the variants of one model, as loaded with one set of options.

    It does neither for a `Graph` or a proto, which have no file, or for simulated devices. It
    stops once a device is lost, since an entry is for all the engine's devices.
    """

    def __init__(self, runtime: Runtime, source: ModelSource, options: LoadOptions) -> None:
        self._cache, self._writer, self._source = runtime.cache, runtime.writer, source
        self._devices, self._health = runtime.devices, runtime.context.health
        self._live = [part for device in runtime.devices for part in device.live_parts]
        self._label = Label(
            source.name, [d.name for d in runtime.named], options.precision, version()
        )
        self._settings = _settings(runtime, options)
        self._digest = source.digest() if self._settings else None
        self._data: Mapping[str, str] | None = None  # each data file's digest, once they are known

    def find(self, case: object, restore: Callable[[Any], T | None]) -> T | None:
        """Gives `restore` what was stored for this case, if anything was. None is a miss."""
        if self._digest is None or self._health.lost:
            return None
        if self._data is None:
            listed = self._cache.get("sources", cache_key(self._digest))
            self._data = self._digests([] if listed is None else json.loads(listed.tobytes()))
        entry = None if self._data is None else self._cache.get("models", self._key(case))
        if entry is None:
            return None
        try:
            stored = decode(entry, self._live)
        except Exception as error:  # as when flowengine was upgraded under the entry's writer
            warnings.warn(f"{self._subject} is compiled again: {error!r}", stacklevel=1)
            return None
        try:
            return restore(stored)
        except OutOfMemoryError:
            raise
        except DeviceError:  # a driver may change, and not its version
            return None

    def note_parsed(self, interface: Interface) -> None:
        """Call it once the source has been parsed, and before its weights are read."""
        if interface.is_for_one_cpu:  # each load has to make its own guess, and warn of it
            self._digest = None
        locations = self._source.data_locations
        if self._digest is not None and (self._data is None or list(self._data) != locations):
            self._data = self._digests(locations)

    def store(self, case: object, contents: object, awaits_answer: Callable[[], bool]) -> None:
        """Has it written later. `contents` must not change meanwhile."""
        is_known = self._digest is not None and self._data is not None
        if is_known and self._cache.limit and not self._health.lost:
            self._writer.add(Job(partial(self._write, self._key(case), contents), awaits_answer))

    def _write(self, key: str, contents: object) -> None:
        from flowengine.cache.encoding import NotStorable, encode

        if source_hash() != version() or not self._is_source_unchanged():
            return
        try:
            parts = encode(self._label, contents, self._live)
        except (NotStorable, FlowError, MemoryError, RecursionError) as error:
            warnings.warn(f"{self._subject} cannot be cached: {error}", CacheWarning, stacklevel=1)
            return
        if self._data:
            self._cache.put("sources", cache_key(self._digest), json.dumps([*self._data]).encode())
        self._cache.put("models", key, *parts)
        del parts
        # That was the last step of compiling, and here tidying up delays no answer.
        for device in self._devices:
            device.release_compiler()
        return_free_memory()

    def _is_source_unchanged(self) -> bool:
        """Otherwise what was compiled may not be what was hashed."""
        with suppress(FlowError):
            data = self._digests(self._source.data_locations)
            return (self._source.digest(), data) == (self._digest, self._data)
        return False

    def _digests(self, locations: Sequence[str]) -> dict[str, str] | None:
        """None if a file cannot be read. The importer then says why."""
        with suppress(FlowError, OSError, ValueError):
            return {location: self._source.data_digest(location) for location in sorted(locations)}
        return None

    def _key(self, case: object) -> str:
        return cache_key(self._digest, self._data, self._settings, case)

    @property
    def _subject(self) -> str:
        return f"model {self._label.model!r}"


def _settings(runtime: Runtime, options: LoadOptions) -> object:
    """All besides its source that decides how a model compiles, or None if that cannot be told."""
    devices = [(d.name, d in runtime.named, d.code_identity) for d in runtime.devices]
    if any(identity is None for *_, identity in devices):
        return None
    try:
        constants = {name: _digested(x) for name, x in (options.constants or {}).items()}
        alike = {"shapes": _by_name(options.shapes), "constants": _by_name(constants)}
        if overrides := options.overrides:
            digests = {name: _digested(x) for name, x in overrides.initializers.items()}
            alike["overrides"] = overrides._asdict() | {"initializers": digests}
        chosen = _plain(vars(options) | alike | {"carry": options.carry or None})
    except TypeError:
        return None
    bounds = [(name, value) for name, value in vars(limits).items() if name.isupper()]
    return devices, chosen, bounds


def _digested(constant: object) -> object:
    """An array may be large, and unlike a list it is refused if its dtype is wrong."""
    if isinstance(constant, np.ndarray | np.generic) and not constant.dtype.hasobject:
        digest = blake3(constant.tobytes()).hexdigest()
        return {"dtype": str(constant.dtype), "shape": constant.shape, "bytes": digest}
    return constant


def _by_name(values: object) -> object:
    """Their order changes nothing, and neither does an empty dict."""
    return dict(sorted(values.items())) or None if isinstance(values, Mapping) else values


def _plain(option: object) -> object:
    """The same in Python's own types, whose `repr` tells all. Raises TypeError if it has none."""
    match option:
        case np.ndarray() | np.generic():
            return _plain(option.tolist())
        case Mapping():
            return {_plain(name): _plain(value) for name, value in option.items()}
        case list() | tuple():
            return list(map(_plain, option))
    if option is None or type(option) in (bool, int, float, str):
        return option
    raise TypeError(option)
