"""Turns a compiled model into the parts of an entry, as `layout.py` describes them."""

import enum
import functools
import itertools
import json
import mmap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from flowengine.cache.layout import Form, Group, named
from flowengine.devices.mappings import Pages
from flowengine.devices.memory.buffers import ALIGNMENT, Buffer, DeviceArray, aligned
from flowengine.ops.types import Array, DType, is_small_type

_ATOMS = frozenset([type(None), bool, int, float, str])
_FEW = 8  # more floats, such as a scale for each channel, are quicker to read as an array
_CONTAINERS: dict[type, Form] = {list: "list", dict: "dict", set: "set"}


class NotStorable(Exception):
    """The model holds something that is not plain data."""


def encode(label: object, root: object, live: Sequence[object]) -> list[Any]:
    """A `Buffer` is stored without its memory, and no `cached_property` is stored at all."""
    encoder = _Encoder(live)
    table, numbers = encoder.finish(root)
    lines = "".join(f"{json.dumps(each, separators=(',', ':'))}\n" for each in (label, table))
    spaces = " " * (-(len(lines) + aligned(numbers.nbytes)) % mmap.PAGESIZE)
    parts: list[Any] = []  # in which the arrays' blobs start on a page
    for part in f"{lines[:-1]}{spaces}\n".encode(), numbers.view(np.uint8), *encoder.blobs:
        parts += part, bytes(-len(part) % ALIGNMENT)
    return parts


class _Members(NamedTuple):
    """A group's objects, and their parts one after another."""

    numbers: list[int]
    parts: list[int]


class _Encoder:
    """Numbers objects as it meets them. `finish` numbers them again, in the order of the layout."""

    def __init__(self, live: Sequence[object]) -> None:
        self.blobs: list[Any] = []
        self._blob_bytes, self._live = 0, len(live)
        self._numbers = {id(each): number for number, each in enumerate(live)}
        self._met: list[object] = []  # so that no other object gets the same id
        self._depths = [0] * len(live)  # of the values within each other, for each number
        self._atoms: dict[tuple[type, Any], tuple[int, Any]] = {}
        self._values: dict[tuple[Group, tuple[int, ...]], int] = {}
        self._unvisited: list[Any] = []  # holders, whose chains are too long for recursion
        self._groups: dict[tuple[int, Group], _Members] = defaultdict(lambda: _Members([], []))

    def finish(self, root: object) -> tuple[dict[str, Any], Array]:
        first = self._number(root)
        while self._unvisited:
            holder = self._unvisited.pop()
            group, parts = _holder_parts(holder)
            self._join(0, group, self._numbers[id(holder)], self._all(parts))

        groups = sorted(self._groups.items(), key=lambda item: item[0][0])
        order = [number for number, _ in self._atoms.values()] + list(range(self._live))
        order += (number for _, members in groups for number in members.numbers)
        final = np.argsort(order).astype(np.int32)
        numbers = final[[part for _, members in groups for part in members.parts]]
        table = {
            "atoms": [atom for _, atom in self._atoms.values()],
            "groups": [(group, len(members.numbers), depth) for (depth, group), members in groups],
            "parts": len(numbers),
            "root": int(final[first]),
        }
        return table, numbers

    def _all(self, objects: Iterable[object]) -> tuple[int, ...]:
        known = self._numbers
        return tuple([known.get(id(each)) or self._number(each) for each in objects])

    def _number(self, thing: Any) -> int:
        if (number := self._numbers.get(id(thing))) is not None:
            return number
        kind: type = type(thing)
        if kind in _ATOMS:
            key = kind, repr(thing) if kind is float else thing  # which tells -0.0 from 0.0
            if key not in self._atoms:
                self._atoms[key] = self._new_number(0), thing
            number = self._atoms[key][0]
        elif _is_holder(kind):
            number = self._new_number(0)
            self._unvisited.append(thing)
        else:
            number = self._value(*self._value_parts(thing))
        self._numbers[id(thing)] = number
        self._met.append(thing)
        return number

    def _value(self, group: Group, parts: Iterable[object]) -> int:
        numbers = self._all(parts)
        if (number := self._values.get((group, numbers))) is None:
            depth = 1 + max(map(self._depths.__getitem__, numbers), default=0)
            number = self._values[group, numbers] = self._new_number(depth)
            self._join(depth, group, number, numbers)
        return number

    def _value_parts(self, thing: Any) -> tuple[Group, Sequence[object]]:
        kind: type = type(thing)
        if kind is tuple and len(thing) > _FEW and set(map(type, thing)) == {float}:
            return Group("floats", None, (), 1), (np.array(thing),)
        if isinstance(thing, tuple):
            return Group("tuple", _name_of(kind), (), len(thing)), thing
        if hasattr(kind, "__dataclass_fields__") and kind is not DeviceArray:
            return _attributes(thing)
        form, parts = self._taken_apart(thing)
        return Group(form, None, (), len(parts)), parts

    def _taken_apart(self, thing: Any) -> tuple[Form, Sequence[object]]:
        match thing:
            case np.dtype():
                return "dtype", _dtype_parts(thing)
            case np.ndarray() if thing.dtype.hasobject:
                return "texts", (thing.shape, tuple(thing.flat))
            case np.ndarray():
                flat = np.ascontiguousarray(thing).reshape(-1).view(np.uint8)
                return "array", (thing.shape, thing.dtype, self._blob(flat))
            case DeviceArray():
                thing.owner.download(thing.buffer, 0, copy := np.empty(thing.shape, thing.dtype))
                return self._taken_apart(copy)
            case np.generic():
                return "scalar", (np.asarray(thing),)
            case bytes():
                return "bytes", (len(thing), self._blob(thing))
            case enum.Enum():
                return "enum", (type(thing), thing.value)
            case type() | FunctionType() | BuiltinFunctionType():
                return "name", _name_of(thing)
            case functools.partial():
                return "partial", (thing.func, thing.args, tuple(thing.keywords.items()))
            case range() | slice():
                form: Form = "range" if isinstance(thing, range) else "slice"
                return form, (thing.start, thing.stop, thing.step)
            case frozenset():
                return "frozenset", tuple(thing)
        raise NotStorable(f"it holds a {type(thing).__qualname__}")

    def _blob(self, data: Any) -> int:
        """Returns its offset."""
        if Pages.behind(data) is not None:
            self._blob(bytes(-self._blob_bytes % mmap.PAGESIZE))
        offset, self._blob_bytes = self._blob_bytes, self._blob_bytes + aligned(len(data))
        self.blobs.append(data)
        return offset

    def _new_number(self, depth: int) -> int:
        self._depths.append(depth)
        return len(self._depths) - 1

    def _join(self, depth: int, group: Group, number: int, parts: Iterable[int]) -> None:
        members = self._groups[depth, group]
        members.numbers.append(number)
        members.parts.extend(parts)


@functools.cache
def _is_holder(kind: type) -> bool:
    if kind in _CONTAINERS:
        return True
    if not kind.__module__.startswith("flowengine.") or kind is DeviceArray:
        return False
    if options := getattr(kind, "__dataclass_params__", None):
        return not (options.frozen and options.eq)
    return not issubclass(kind, tuple | enum.Enum)


def _holder_parts(holder: Any) -> tuple[Group, Sequence[object]]:
    if form := _CONTAINERS.get(type(holder)):
        parts = list(itertools.chain(*holder.items()) if form == "dict" else holder)
        return Group(form, None, (), len(parts)), parts
    return _attributes(Buffer(None, holder.nbytes) if isinstance(holder, Buffer) else holder)


def _attributes(instance: object) -> tuple[Group, Sequence[object]]:
    # It is copied in one step, since a running request may be filling a cached property.
    state: dict[str, object] = getattr(instance, "__dict__", {}).copy()
    kind: type = type(instance)
    group = _group_of(kind, tuple(state))
    return group, [getattr(instance, name) for name in group.fields]


@functools.cache
def _group_of(kind: type, names: tuple[str, ...]) -> Group:
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    kept = (n for n in names if not isinstance(getattr(kind, n, None), functools.cached_property))
    fields = *slots, *kept
    return Group("instance", _name_of(kind), fields, len(fields))


@functools.lru_cache(maxsize=1024)
def _name_of(thing: Any) -> tuple[str, str]:
    name = thing.__module__, thing.__qualname__
    try:
        if named(*name) is thing:
            return name
    except LookupError:
        pass
    raise NotStorable(f"it holds {'.'.join(map(str, name))}, which cannot be found by its name")


def _dtype_parts(dtype: DType) -> tuple[str, bool]:
    if is_small_type(dtype):
        return dtype.name, True
    if np.dtype(dtype.str) != dtype:
        raise NotStorable(f"it holds an array of {dtype}")
    return dtype.str, False
