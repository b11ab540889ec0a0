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
from flowengine.ops.types import INT64, Array, DType, TensorType, broadcast_dims

_DIGITS = 8  # of a float as text, as in ONNX Runtime


def each(label: str, function: Callable[..., Any], dtype: DType, *operands: AnyTensor) -> Any:
    """Applies a function of Python's strings and numbers to the elements, which broadcast."""
    elementwise = np.frompyfunc(function, len(operands), 1)

    def compute(*arrays: Array) -> list[Array]:
        with np.errstate(all="ignore"):
            return [np.asarray(elementwise(*arrays), dtype)]

    result = TensorType(dtype, broadcast_dims([x.dims for x in operands]))
    return on_text(label, compute, operands, [result])[0]


def formatted(x: Value) -> Text:
    """Numbers as text."""

    def write(number: float) -> str:
        if not isinstance(number, float):
            return str(int(number))
        if math.isfinite(number):
            return f"{number:.{_DIGITS}g}"
        return "NaN" if math.isnan(number) else str(number).upper()

    text: Text = each("format_numbers", write, TEXT, x)
    return text


def parsed(x: Text, dtype: DType) -> Value:
    """Text as numbers. An integer drops any fraction, and must be within its dtype's range."""

    def read(string: str) -> float:
        try:
            if "_" in string or not string.isascii():  # which only Python takes
                raise ValueError
            if dtype.kind not in "iu":
                return float(string)
            is_whole = string.strip().lstrip("+-").isdigit()
            return int(dtype.type(int(string if is_whole else float(string))))
        except (OverflowError, ValueError):
            raise InputError(f"{string!r} is not a number of {dtype}") from None

    numbers: Value = each("parse_numbers", read, dtype, x)
    return numbers


def ranks(x: Text) -> Value:
    """Numbers that are ordered as the strings are, and equal where those are."""

    def compute(strings: Array) -> list[Array]:
        return [np.unique(strings.ravel(), return_inverse=True)[1].reshape(strings.shape)]

    numbers: Value = on_text("rank_text", compute, [x], [TensorType(INT64, x.dims)])[0]
    return numbers


def split(x: Text, function: Callable[[str], Sequence[str]], padding: str) -> list[Any]:
    """The pieces of each string along a new last axis, padded to the most, and their number."""

    def compute(strings: Array) -> list[Array]:
        rows = [function(string) for string in strings.flat]
        counts = np.array([len(row) for row in rows], INT64)
        pieces = np.full((len(rows), counts.max(initial=0)), padding, TEXT)
        flat = itertools.chain.from_iterable(rows)
        pieces[np.arange(pieces.shape[1]) < counts[:, None]] = np.fromiter(flat, TEXT, counts.sum())
        return [pieces.reshape(*strings.shape, pieces.shape[1]), counts.reshape(strings.shape)]

    results = Declared(TEXT, (*x.dims, "pieces")), Declared(INT64, x.dims)
    return on_text("split_text", compute, [x], results)


def without(x: Text, words: Collection[str], key: Callable[[str], str]) -> Text:
    """Drops the strings of one row that have the key of a word. If none is left, "" is."""
    dropped = set(map(key, words))

    def compute(strings: Array) -> list[Array]:
        kept = [string for string in strings.flat if key(string) not in dropped] or [""]
        return [np.array(kept, TEXT).reshape(*strings.shape[:-1], len(kept))]

    text: Text = on_text("drop_words", compute, [x], [Declared(TEXT, (*x.dims[:-1], "kept"))])[0]
    return text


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
