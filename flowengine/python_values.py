"""Converts between the Python values of text, sequences, maps and optionals, and their parts."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from flowengine.ops import sequences, text
from flowengine.ops.errors import InputError
from flowengine.ops.text import TEXT
from flowengine.ops.types import Array, DType
from flowengine.ops.value_types import (
    MapType,
    OptionalType,
    RecordsType,
    SequenceType,
    ValueType,
    VaryingRankType,
    output_parts,
)


def members(name: str, value: Any, kind: ValueType) -> list[Any]:
    """The tensors that an input consists of, in the order of `value_types.members_of`."""
    match kind:
        case OptionalType(content):
            return members(name, value, content)
        case SequenceType() if isinstance(value, list | tuple):
            return list(value)
        case MapType() if isinstance(value, Mapping):
            return [list(value), list(value.values())]
        case SequenceType() | MapType():
            raise InputError(f"input {name!r} must be a {kind}, got {type(value).__name__}")
    return [value]


def encoded(name: str, value: Any) -> tuple[Array, Array]:
    """The parts of a text input: `str`s, or bytes in UTF-8, in an array or in nested lists."""
    try:
        array = np.array(value, TEXT)
        kinds = set(map(type, array.flat))
        if wrong := [kind for kind in kinds if not issubclass(kind, str | bytes)]:
            raise TypeError(f"it holds a {wrong[0].__name__}")
        if any(issubclass(kind, bytes) for kind in kinds):
            strings = [x.decode() if isinstance(x, bytes) else x for x in array.flat]
            array = np.array(strings, TEXT).reshape(array.shape)
        return text.encode(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array of text: {error}") from None


def joined(outputs: Mapping[str, Array], types: Mapping[str, ValueType]) -> dict[str, Any]:
    """Each output as one Python value, in place of its parts."""
    return {
        name: _value(kind, (outputs[part] for part in output_parts(name, kind)))
        for name, kind in types.items()
        if name in outputs
    }


def _value(kind: ValueType, parts: Iterator[Array]) -> Any:
    def tensor(dtype: DType | None) -> Array:
        return text.decode(next(parts), next(parts)) if dtype == TEXT else next(parts)

    match kind:
        case VaryingRankType():
            return next(parts).reshape(next(parts))
        case SequenceType():
            return sequences.unpack(*parts)
        case OptionalType(content):
            is_present, items = next(parts), sequences.unpack(*parts)
            if not is_present:
                return None
            return items if isinstance(content, SequenceType) else items[0]
        case MapType(key, value):
            return dict(zip(tensor(key).tolist(), tensor(value).tolist(), strict=True))
        case RecordsType(_, keys):
            return list(map(dict, map(zip, itertools.repeat(keys), next(parts).tolist())))
    return tensor(kind.dtype)
