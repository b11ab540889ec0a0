"""Turns documents into features, on the host: tokens, counts of n-grams, and hashes."""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowengine.layers.graph import Value
from flowengine.layers.regex import Regex
from flowengine.layers.text import AnyTensor, on_text
from flowengine.ops.text import TEXT
from flowengine.ops.types import FLOAT32, Array, DType, TensorType

Ngram = tuple[int | str, ...]
_WORD = 0xFFFFFFFF
_START_MARK, _END_MARK = "\x02", "\x03"


class Feature(NamedTuple):
    """The column that an n-gram is counted in, and what each occurrence adds."""

    column: int
    weight: float


def characters_of(string: str) -> list[str]:
    """Each character as a token."""
    return list(string)


def matches_of(pattern: Regex, string: str, shortest: int) -> list[str]:
    """The tokens that match the pattern, from left to right. `shortest` is at least 1."""
    tokens, position = [], 0
    while span := pattern.search(string, position):
        start, end = span
        is_kept = end - start >= shortest
        if is_kept:
            tokens.append(string[start:end])
        position = end if is_kept else start + 1
    return tokens


def separated_by(separators: Sequence[Regex], string: str, shortest: int) -> list[str]:
    """Each separator in turn splits the tokens that those before it have left."""

    def pieces(separator: Regex, token: str) -> Iterator[str]:
        position = 0
        while span := separator.search(token, position):
            yield token[position : span[0]]
            position = max(span[1], span[0] + 1)
        yield token[position:]

    tokens = [string]
    for separator in separators:
        tokens = [p for token in tokens for p in pieces(separator, token) if len(p) >= shortest]
    return tokens


def between_marks(tokens: Callable[[str], Sequence[str]], string: str) -> list[str]:
    """The string's tokens, with ASCII's "start of text" before them and "end of text" after."""
    return [_START_MARK, *tokens(string), _END_MARK]


def ngram_counts(
    x: AnyTensor, features: dict[Ngram, Feature], columns: int, most_skips: int, is_binary: bool
) -> Value:
    """The weighted counts in each row of tokens. With `is_binary` a column counts only once.

    An n-gram may skip up to `most_skips` tokens, as many between each two of its own.
    """
    lengths = sorted({len(ngram) for ngram in features})
    count = partial(_count_ngrams, features, columns, lengths, most_skips, is_binary)
    result = TensorType(FLOAT32, (x.dims[0], columns))
    counts: Value = on_text("count_ngrams", count, [x], [result])[0]
    return counts


def _count_ngrams(
    features: dict[Ngram, Feature],
    columns: int,
    lengths: Sequence[int],
    most_skips: int,
    is_binary: bool,
    tokens: Array,
) -> list[Array]:
    y = np.zeros((len(tokens), columns), FLOAT32)
    for totals, row in zip(y, tokens.tolist(), strict=True):
        counts = Counter(filter(None, map(features.get, _ngrams(row, lengths, most_skips))))
        for (column, weight), count in counts.items():
            totals[column] = weight if is_binary else totals[column] + weight * count
    return [y]


def _ngrams(row: list[Any], lengths: Sequence[int], most_skips: int) -> Iterator[Ngram]:
    for n in lengths:
        widest = 1 if n == 1 else min(most_skips + 1, (len(row) - 1) // (n - 1))
        for step in range(1, widest + 1):
            yield from zip(*(row[place * step :] for place in range(n)), strict=False)


def hashes(x: AnyTensor, seed: int, dtype: DType) -> Value:
    """MurmurHash3 of each element: of text in UTF-8, and of a number's bytes."""
    compute = partial(_hash_each, seed, dtype)
    numbers: Value = on_text("murmur_hash", compute, [x], [TensorType(dtype, x.dims)])[0]
    return numbers


def _hash_each(seed: int, dtype: DType, keys: Array) -> list[Array]:
    if keys.dtype == TEXT:
        found = np.fromiter((_hash_text(key, seed) for key in keys.flat), np.uint32, keys.size)
    else:
        words = keys.astype(keys.dtype.newbyteorder("<"), order="C").reshape(-1, 1).view("<u4")
        found = _murmur_hash(words.T, 0, keys.itemsize, seed)
    return [found.view(dtype).reshape(keys.shape)]


def _hash_text(string: str, seed: int) -> int:
    data = string.encode()
    whole = len(data) // 4 * 4
    words = struct.unpack(f"<{whole // 4}I", data[:whole])
    return int(_murmur_hash(words, int.from_bytes(data[whole:], "little"), len(data), seed))


def _murmur_hash(words: Iterable[Any], tail: int, length: int, seed: int) -> Any:
    """Austin Appleby's MurmurHash3 of 32 bits. A word is an integer, or a uint32 for each key."""

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) & _WORD

    def scrambled(word: int) -> int:
        return rotated(word * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD

    state = seed & _WORD
    for word in words:
        state = (rotated(state ^ scrambled(word), 13) * 5 + 0xE6546B64) & _WORD
    state ^= scrambled(tail) ^ length
    state = (state ^ state >> 16) * 0x85EBCA6B & _WORD
    state = (state ^ state >> 13) * 0xC2B2AE35 & _WORD
    return state ^ state >> 16
