"""Converters for the operators on text, and for those that turn documents into features."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flowengine.importers.onnx.ml_operands import Floats, Ints, Strings, chosen, one_of
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers import bag_of_words, strings
from flowengine.layers.bag_of_words import Feature, Ngram
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.layers.regex import Regex, full_match
from flowengine.layers.text import AnyTensor, Text, moved
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.text import TEXT
from flowengine.ops.types import INT32, may_equal, require

_HASHED = ("object", "int32", "uint32", "int64", "uint64", "float32", "float64")


@converts("StringConcat")
def string_concat(node: Node, a: Text, b: Text) -> Any:
    return strings.joined(a, b)


@converts("RegexFullMatch")
def regex_full_match(node: Node, x: Text, *, pattern: str | None = None) -> Any:
    require(pattern is not None, "attribute 'pattern' is missing")
    return full_match(x, pattern or "")


@converts("StringSplit")
def string_split(node: Node, x: Text, *, delimiter: str = "", maxsplit: int = -1) -> list[Any]:
    return strings.split(x, functools.partial(strings.delimited_by, delimiter, maxsplit), "")


@converts("StringNormalizer")
def string_normalizer(
    node: Node,
    x: Text,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Strings = (),
) -> Text:
    """The locale needs no installing. "C" has cases only in ASCII, and others have Unicode's."""
    action = chosen("case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))
    fits = x.rank == 1 or (x.rank == 2 and may_equal(x.dims[0], 1))
    require(fits, f"the input must be a vector, or a matrix of one row, got {x.type}")
    if re.match(r"(tr|az|crh|ku|tt|turkish)(?![a-z])", locale.lower()):
        raise UnsupportedError(f"the cases of locale {locale!r} are not supported")
    lower, upper = (
        functools.partial(change, only_ascii=locale in ("C", "POSIX"))
        for change in (strings.lower, strings.upper)
    )
    x = moved(lambda codes: view(codes, (1, x.dims[1]), "check"), x) if x.rank == 2 else x
    if stopwords:
        x = strings.without(x, stopwords, None if is_case_sensitive else lower)
    if action != "none":
        x = strings.each(f"{action}_case", lower if action == "lower" else upper, TEXT, x)
    return x


@converts("com.microsoft.Tokenizer")
def tokenizer(
    node: Node,
    x: Text,
    *,
    mark: int | None = None,
    mincharnum: int | None = None,
    pad_value: str | None = None,
    separators: Strings = (),
    tokenexp: str = "",
) -> Any:
    """The expression "." and the separator "" both make each character a token."""
    # It is a vendor's operator, so no schema has checked it.
    kinds = tuple(map(type, (mark, mincharnum, pad_value, tokenexp)))
    require(
        kinds == (int, int, str, str),
        "it needs integers mark and mincharnum, and text for pad_value and tokenexp",
    )
    is_list = isinstance(separators, list | tuple) and all(isinstance(s, str) for s in separators)
    require(is_list, "separators must be a list of strings")
    assert mincharnum is not None and pad_value is not None
    require(mincharnum > 0, f"mincharnum must be positive, got {mincharnum}")
    require(bool(separators) != bool(tokenexp), "it needs exactly one of separators, tokenexp")
    require(x.rank in (1, 2), f"the input must be a vector or a matrix, got {x.type}")
    tokens: Callable[[str], Sequence[str]]
    if tokenexp == "." or list(separators) == [""]:
        require(mincharnum == 1, "mincharnum must be 1 where each character is a token")
        tokens = bag_of_words.characters_of
    elif tokenexp:
        tokens = functools.partial(bag_of_words.matches_of, Regex(tokenexp), shortest=mincharnum)
    else:
        patterns = [Regex(separator) for separator in separators]
        tokens = functools.partial(bag_of_words.separated_by, patterns, shortest=mincharnum)
    marked = functools.partial(bag_of_words.between_marks, tokens) if mark else tokens
    return strings.split(x, marked, pad_value)[0]


@converts("TfIdfVectorizer")
def tf_idf_vectorizer(
    node: Node,
    x: AnyTensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints = (),
    pool_strings: Strings = (),
    weights: Floats = (),
) -> Value:
    """The mode TF counts without the weights, and IDF gives a weight however often it occurs."""
    mode = chosen("mode", mode, ("TF", "IDF", "TFIDF"))
    pool = one_of(pool_int64s=pool_int64s, pool_strings=pool_strings)
    require((pool.dtype == TEXT) == (x.dtype == TEXT), f"the pool does not fit the input {x.type}")
    require(x.rank <= 2, f"the input must be a vector or a matrix, got {x.type}")
    fits = 0 < min_gram_length <= max_gram_length
    require(fits, f"n-grams cannot have from {min_gram_length} to {max_gram_length} tokens")
    require(max_skip_count >= 0, f"max_skip_count must not be negative, got {max_skip_count}")
    ngrams = _ngrams(pool.tolist(), ngram_counts)
    fits = len(ngram_indexes) == len(ngrams) and min(ngram_indexes, default=-1) >= 0
    require(fits, f"ngram_indexes must have a column for each of the {len(ngrams)} n-grams")
    require(len(weights) in (0, len(ngrams)), f"weights must have {len(ngrams)} numbers")

    factors = weights if weights and mode != "tf" else [1.0] * len(ngrams)
    features: dict[Ngram, Feature] = {}
    for ngram, column, factor in zip(ngrams, ngram_indexes, factors, strict=True):
        if min_gram_length <= len(ngram) <= max_gram_length:
            require(ngram not in features, f"the pool has {ngram} twice")
            features[ngram] = Feature(column, factor)
    rows = x if x.rank == 2 else moved(lambda tokens: view(tokens, (1, x.type.size)), x)
    columns = max(ngram_indexes) + 1
    y = bag_of_words.ngram_counts(rows, features, columns, max_skip_count, mode == "idf")
    return view(y, (*x.dims[:-1], columns))


def _ngrams(pool: Sequence[int | str], starts: Ints) -> list[Ngram]:
    """The pool has the tokens of all the 1-grams, then those of the 2-grams, and so on."""
    ngrams: list[Ngram] = []
    for n, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=False), 1):
        fits = 0 <= start <= end <= len(pool) and (end - start) % n == 0
        require(fits, f"ngram_counts does not mark whole {n}-grams in the pool")
        ngrams += (tuple(pool[first : first + n]) for first in range(start, end, n))
    return ngrams


@converts("com.microsoft.MurmurHash3")
def murmur_hash(node: Node, x: AnyTensor, *, positive: int = 1, seed: int = 0) -> Any:
    require(x.dtype.name in _HASHED, f"{x.dtype} cannot be hashed")
    return bag_of_words.hashes(x, seed, np.dtype("uint32") if positive else INT32)
