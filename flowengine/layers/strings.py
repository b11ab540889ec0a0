"""Layers that read or make the contents of strings. They run on the host."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.text import AnyTensor, Text, on_text
from flowengine.ops.deferred import Declared
from flowengine.ops.errors import InputError
from flowengine.ops.text import TEXT
from flowengine.ops.types import BOOL, INT64, Array, DType, TensorType, broadcast_dims

_DIGITS = 8  # of a float as text, as in ONNX Runtime


def each(label: str, function: Callable[[Any], Any], dtype: DType, x: AnyTensor) -> Any:
    """Applies a function of one Python string or number to every element, through `on_host`."""
    compute = functools.partial(_apply_to_each, function, dtype)
    return on_text(label, compute, [x], [TensorType(dtype, x.dims)])[0]


def _apply_to_each(function: Callable[[Any], Any], dtype: DType, x: Array) -> list[Array]:
    with np.errstate(all="ignore"):
        return [np.asarray(np.frompyfunc(function, 1, 1)(x), dtype)]


def joined(a: Text, b: Text) -> Text:
    """Each string of `a` followed by that of `b`. They broadcast."""
    result = TensorType(TEXT, broadcast_dims([a.dims, b.dims]))
    text: Text = on_text("concat_text", _join, [a, b], [result])[0]
    return text


def _join(a: Array, b: Array) -> list[Array]:
    return [a + b]


def equal(a: AnyTensor, b: AnyTensor) -> Value:
    """Whether each string of `a` is that of `b`. They broadcast."""
    result = TensorType(BOOL, broadcast_dims([a.dims, b.dims]))
    flags: Value = on_text("equal_text", _compare, [a, b], [result])[0]
    return flags


def _compare(a: Array, b: Array) -> list[Array]:
    return [np.equal(a, b)]


def formatted(x: Value) -> Text:
    """Numbers as text."""
    text: Text = each("format_numbers", _write_number, TEXT, x)
    return text


def _write_number(number: float) -> str:
    if not isinstance(number, float):
        return str(int(number))
    if math.isfinite(number):
        return f"{number:.{_DIGITS}g}"
    return "NaN" if math.isnan(number) else str(number).upper()


def parsed(x: Text, dtype: DType) -> Value:
    """Text as numbers. An integer drops any fraction, and must be within its dtype's range."""
    numbers: Value = each("parse_numbers", functools.partial(_read_number, dtype), dtype, x)
    return numbers


def _read_number(dtype: DType, string: str) -> float:
    try:
        if "_" in string or not string.isascii():  # which only Python takes
            raise ValueError
        if dtype.kind not in "iu":
            return float(string)
        is_whole = string.strip().lstrip("+-").isdigit()
        return int(dtype.type(int(string if is_whole else float(string))))
    except (OverflowError, ValueError):
        raise InputError(f"{string!r} is not a number of {dtype}") from None


def ranks(x: Text) -> Value:
    """Numbers that are ordered as the strings are, and equal where those are."""
    numbers: Value = on_text("rank_text", _rank, [x], [TensorType(INT64, x.dims)])[0]
    return numbers


def _rank(strings: Array) -> list[Array]:
    return [np.unique(strings.ravel(), return_inverse=True)[1].reshape(strings.shape)]


def split(x: Text, function: Callable[[str], Sequence[str]], padding: str) -> list[Any]:
    """The pieces of each string along a new last axis, padded to the most, and their number."""
    results = Declared(TEXT, (*x.dims, "pieces")), Declared(INT64, x.dims)
    return on_text("split_text", functools.partial(_split, function, padding), [x], results)


def _split(function: Callable[[str], Sequence[str]], padding: str, strings: Array) -> list[Array]:
    rows = [function(string) for string in strings.flat]
    counts = np.array([len(row) for row in rows], INT64)
    pieces = np.full((len(rows), counts.max(initial=0)), padding, TEXT)
    flat = itertools.chain.from_iterable(rows)
    pieces[np.arange(pieces.shape[1]) < counts[:, None]] = np.fromiter(flat, TEXT, counts.sum())
    return [pieces.reshape(*strings.shape, pieces.shape[1]), counts.reshape(strings.shape)]


def delimited_by(delimiter: str, most_splits: int, string: str) -> list[str]:
    """Without a delimiter it splits at runs of white space. The empty string has no pieces."""
    if not delimiter:
        return string.strip().split(None, most_splits)
    return string.split(delimiter, most_splits) if string else []


def without(x: Text, words: Collection[str], key: Callable[[str], str] | None) -> Text:
    """Drops the strings of one row that are among the words. If none is left, "" is.

    With a `key`, a string and a word are compared by what that makes of them.
    """
    drop = functools.partial(_drop_words, set(map(key, words) if key else words), key)
    text: Text = on_text("drop_words", drop, [x], [Declared(TEXT, (*x.dims[:-1], "kept"))])[0]
    return text


def _drop_words(dropped: set[str], key: Callable[[str], str] | None, strings: Array) -> list[Array]:
    kept = [word for word in strings.flat if (key(word) if key else word) not in dropped] or [""]
    return [np.array(kept, TEXT).reshape(*strings.shape[:-1], len(kept))]


def lower(string: str, only_ascii: bool = False) -> str:
    """Letter by letter as in C, where Python's own method may change the length."""
    if only_ascii or string.isascii():
        return string.encode().lower().decode()
    return "".join(letter.lower()[0] for letter in string)


def upper(string: str, only_ascii: bool = False) -> str:
    """Letter by letter as in C, so ß stays."""
    if only_ascii or string.isascii():
        return string.encode().upper().decode()
    return "".join(map(_capital, string))


@functools.lru_cache(4096)
def _capital(letter: str) -> str:
    return next(form for form in (letter.upper(), letter.title(), letter) if len(form) == 1)
