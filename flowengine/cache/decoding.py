"""Makes a compiled model from an entry, as `layout.py` describes it.

Each group is made by a few calls that loop in C, which takes well under a microsecond an object.
"""

import functools
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from flowengine.cache.layout import Group, named
from flowengine.devices.memory.buffers import aligned
from flowengine.ops.types import Array, DType

_LINES = re.compile(rb"[^\n]*\n([^\n]*)\n")
_CONTAINERS: dict[str, type] = {"list": list, "dict": dict, "set": set}


def decode(entry: Array, live: Sequence[object]) -> Any:
    """The arrays of the result are views of the entry."""
    lines = _LINES.match(entry.data)
    assert lines is not None
    table, start = json.loads(lines[1]), aligned(lines.end())
    numbers = np.ndarray(table["parts"], np.int32, entry, start)
    makers = _makers(entry[start + aligned(numbers.nbytes) :])

    objects = [*table["atoms"], *live]
    holders: list[tuple[Group, list[Any], Array]] = []
    for fields, count, depth in table["groups"]:
        group = Group(*fields)
        own, numbers = numbers[: count * group.width], numbers[count * group.width :]
        if not depth:
            holders.append((group, made := _empty(group, count), own))
        elif group.form == "instance":
            _fill(group, made := _empty(group, count), _look_up(objects, own))
        else:
            made = _values(group, _rows(_look_up(objects, own), group.width, count), makers)
        objects += made
    for group, made, own in holders:
        _fill(group, made, _look_up(objects, own))
    return objects[table["root"]]


def _look_up(objects: list[Any], numbers: Array) -> list[Any]:
    return [objects[number] for number in numbers.tolist()]


def _rows(parts: Iterable[Any], width: int, count: int) -> Iterable[tuple[Any, ...]]:
    return zip(*[iter(parts)] * width, strict=True) if width else [()] * count


def _empty(group: Group, count: int) -> list[Any]:
    kind: Any = named(*group.owner) if group.owner else _CONTAINERS[group.form]
    return list(map(kind.__new__, itertools.repeat(kind, count)))


def _fill(group: Group, made: list[Any], parts: list[Any]) -> None:
    if group.form == "instance":
        for column, name in enumerate(group.fields):
            _for_each(
                object.__setattr__, made, itertools.repeat(name), parts[column :: group.width]
            )
    elif group.form == "dict":
        items = _rows(parts, 2, 0)
        _for_each(dict.update, made, _rows(items, group.width // 2, len(made)))
    else:
        add = list.extend if group.form == "list" else set.update
        _for_each(add, made, _rows(parts, group.width, len(made)))


def _for_each(function: Callable[..., object], *arguments: Iterable[Any]) -> None:
    deque(map(function, *arguments), maxlen=0)


def _values(
    group: Group, rows: Iterable[tuple[Any, ...]], makers: dict[str, Callable[..., Any]]
) -> list[Any]:
    if group.owner is None:
        return list(itertools.starmap(makers[group.form], rows))
    kind = named(*group.owner)
    return list(rows if kind is tuple else map(tuple.__new__, itertools.repeat(kind), rows))


def _makers(blobs: Array) -> dict[str, Callable[..., Any]]:
    """For each of the rarer forms, the function that makes an object from its parts."""
    return {
        "frozenset": lambda *members: frozenset(members),
        "range": range,
        "slice": slice,
        "partial": lambda call, given, pairs: functools.partial(call, *given, **dict(pairs)),
        "name": named,
        "enum": lambda kind, value: kind(value),
        "dtype": _dtype,
        "array": lambda shape, dtype, offset: np.ndarray(shape, dtype, blobs, offset),
        "texts": lambda shape, texts: np.fromiter(texts, object, len(texts)).reshape(shape),
        "floats": lambda array: tuple(array.tolist()),
        "scalar": lambda array: array[()],
        "bytes": lambda length, offset: blobs[offset : offset + length].tobytes(),
    }


def _dtype(name: str, is_small: bool) -> DType:
    if not is_small:
        return np.dtype(name)
    import ml_dtypes  # only models with its types need it

    dtype: DType = np.dtype(getattr(ml_dtypes, name))
    return dtype
