"""Looks numbers or text up in constant tables: categories, labels, and the keys of a dict."""

from functools import partial

import numpy as np

from flowengine.layers.conversion import wide
from flowengine.layers.creation import constant, positions
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.indexing import gather
from flowengine.layers.movement import move
from flowengine.layers.padding import padded
from flowengine.layers.terms import trace
from flowengine.layers.text import AnyTensor, Text, any_constant, moved, on_text
from flowengine.ops.errors import InputError
from flowengine.ops.movement import Gather
from flowengine.ops.types import INT32, INT64, Array, TensorType, dtype_name, require

_SLOTS_FOR_A_KEY = 16  # integer keys that are closer than this are found in one step


def find(x: AnyTensor, keys: Array, must_exist: bool = False) -> Value:
    """The position of each element among the keys, or else their number.

    The last of equal keys counts, and NaN finds NaN. Only text needs the host.
    """
    problem = f"the keys are {dtype_name(keys.dtype)}, but the input is {dtype_name(x.dtype)}"
    require(keys.dtype == x.dtype, problem)
    require(keys.size > 0, "there must be at least one key")
    if isinstance(x, Text):
        return _find_text(x, keys, must_exist)
    x = wide(x)
    is_dense = x.dtype.kind == "i" and int(keys.max()) - int(keys.min()) < _SLOTS_FOR_A_KEY * len(
        keys
    )
    places = (_index if is_dense else _search)(x, keys.astype(x.dtype))
    if not must_exist:
        return places
    every = positions(x.graph, len(keys), dtype=INT32)
    return move(Gather(0), every, places, part="unknown_category")  # which checks its indices


def take(table: Array, places: Value) -> AnyTensor:
    """The entries of a constant vector of numbers or text. Neither needs the host."""
    entries: AnyTensor = moved(gather, any_constant(places.graph, table), places)
    return entries


def values_at(keys: AnyTensor, values: AnyTensor, wanted: Array) -> AnyTensor:
    """A dict's value for each wanted key. One that it lacks gives 0, or the empty string."""
    problem = f"the keys must be {dtype_name(wanted.dtype)}, got {dtype_name(keys.dtype)}"
    require(keys.dtype == wanted.dtype, problem)
    locate = partial(_locate_keys, wanted.tolist())
    [places] = on_text("find_keys", locate, [keys], [TensorType(INT32, wanted.shape)])
    found: AnyTensor = moved(lambda x: gather(padded(x, ((0, 1),), 0), places), values)
    return found


def _locate_keys(wanted: list[int | str], keys: Array) -> list[list[int]]:
    places = {key: place for place, key in enumerate(keys.tolist())}
    return [[places.get(key, len(keys)) for key in wanted]]


def key_order(keys: Value) -> Value:
    """The positions of a dict's keys, from the lowest key to the highest."""
    return on_host("sort_keys", _sort_keys, [keys], [TensorType(INT64, keys.dims)])[0]


def _sort_keys(keys: Array) -> list[Array]:
    return [keys.argsort()]


def non_negative_keys(keys: Value) -> Value:
    """The same keys. A run fails if one of them is negative."""
    return on_host("check_keys", _check_keys, [keys], [keys.type])[0]


def _check_keys(keys: Array) -> list[Array]:
    if (keys < 0).any():
        raise InputError(f"a key must not be negative, got {keys.min()}")
    return [keys]


def _find_text(x: Text, keys: Array, must_exist: bool) -> Value:
    known = {key: place for place, key in enumerate(keys.tolist())}
    locate = partial(_locate_text, known, len(keys), must_exist)
    places: Value = on_text("find_text", locate, [x], [TensorType(INT32, x.dims)])[0]
    return places


def _locate_text(
    known: dict[str, int], absent: int, must_exist: bool, strings: Array
) -> list[Array]:
    places = np.array([known.get(string, absent) for string in strings.flat], INT32)
    if must_exist and (places == absent).any():
        raise InputError(f"{strings.flat[places.argmax()]!r} is not one of the categories")
    return [places.reshape(strings.shape)]


def _index(x: Value, keys: Array) -> Value:
    """Through a table with a slot for each integer in the keys' range, and one for all others."""
    low, high = int(keys.min()), int(keys.max())
    slots = np.full(high - low + 2, len(keys), INT32)
    for place, key in enumerate(keys.tolist()):
        slots[key - low] = place
    offsets = trace(lambda t: (t - low).cast(INT32).where((t >= low) & (t <= high), -1), x)
    return gather(constant(x.graph, slots), offsets)


def _search(x: Value, keys: Array) -> Value:
    """A binary search, with a gather for each bit of the position."""
    graph, absent = x.graph, len(keys)
    ordered, from_end = np.unique(keys[::-1], return_index=True)  # with at most one NaN, last
    origins = (absent - 1 - from_end).astype(INT32)
    of_nan = int(origins[-1]) if np.isnan(ordered[-1]) else absent
    bits = (len(ordered) - 1).bit_length()
    ordered, origins = (np.pad(a, (0, 2**bits - len(a)), "edge") for a in (ordered, origins))

    table, low = constant(graph, ordered), constant(graph, 0, INT32)
    for bit in reversed(range(bits)):
        middle = low + 2**bit
        low = trace(
            lambda m, at, key, t: m.where(key <= t, at), middle, low, gather(table, middle), x
        )
    return trace(
        lambda origin, key, t: origin.where(key.equals(t), absent).where(t.equals(t), of_nan),
        gather(constant(graph, origins), low),
        gather(table, low),
        x,
    )
