"""The operators on text, and regular expressions, against ONNX Runtime."""

import itertools
import random

import numpy as np
import pytest
from onnx import TensorProto

import flowengine as fe
from flowengine.layers.regex import Regex
from tests.support.classical import (
    MICROSOFT,
    ON_EVERY_DEVICE,
    check,
    floats,
    ints,
    one_node,
    peer,
    run,
    text,
)

WORDS = text(
    *(
        "",
        "a",
        "ab",
        "abab",
        "AB",
        "a\n",
        "a\nb",
        "a b",
        "a.b",
        "\v",
        "-",
        "]",
        "a{,2}",
        "42",
        "٤٢",
    ),
    *(
        "é",
        "É",
        "ß",
        "k",
        "\u212a",
        "\u017f",
        "ς",
        "\u0131",
        "😀",
        "x_1",
        "a-b_c  d",
        "aab ba",
        "\t",
    ),
)
PATTERNS = [
    *(r"\w+", r"\W", r"\d+", r"\s", r"[^\S]", r"a$\n?", r"(?m)a$\n^b", "a.b", "(?s)a.b", "."),
    *(r"[[:alpha:]]+", "[[:^alpha:][:punct:]]", r"\pL+", r"\p{Lu}+", r"\PL", r"\p{^Nd}", "[]a]"),
    *(
        "(?i)ab",
        "(?i:a)b",
        "(?i)[k-s]",
        "(?i)é|\u03c3|i",
        r"(?i)\W",
        "(?i)[^k]",
        "(?i)a(?-i)b",
        "[a-]",
    ),
    *("a{,2}", "(ab){2}", "(ab){1,}", "[ab]{0,2}?", r"\Qa.b\E", r"\x61\142", r"\x{1F600}", r"a\.b"),
    *(r"a\b \bb", r"a\Bb", r"\Aa\z", "(?P<x>a)|", "(a*)*b?", "(|a)+", r"[\d-z]", r"\v|\t", "()"),
]


def tokenize(cpu, x=WORDS, **attributes):
    options = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    check(cpu, "Tokenizer", x, domain=MICROSOFT, **options)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_syntax_is_that_of_re2(cpu, pattern):
    check(cpu, "RegexFullMatch", WORDS, domain="", pattern=pattern)


def test_random_patterns_find_the_same_tokens(cpu):
    draw = random.Random(0)

    def pattern(depth):
        if not depth:
            return draw.choice(["a", "b", "[ab]", " ", ".", r"\b", "^", "$"])
        form = draw.choice(["{}{}", "{}{}", "({}|{})", "({})*{}", "{}({})?", "({}){{1,2}}?{}"])
        return form.format(pattern(depth - 1), pattern(draw.randrange(depth)))

    x = text(*map("".join, itertools.product("ab ", repeat=5)))
    for _ in range(25):
        tokenize(cpu, x, tokenexp=f"({pattern(3)})[ab]", mincharnum=draw.choice([1, 2]))


@pytest.mark.parametrize(
    "pattern", ["(a", "a)", "[a", "*a", "a**", r"\1", "(?=a)", "a{1001}", "[b-a]", "\\", r"\Z"]
)
def test_a_pattern_that_re2_refuses(cpu, pattern):
    model, feed = one_node("RegexFullMatch", WORDS, domain="", pattern=pattern)
    with pytest.raises(Exception, match="Invalid regex"):
        peer(model, feed)
    with pytest.raises(fe.ModelError, match="not a regular expression of RE2"):
        cpu.load(model)


@pytest.mark.parametrize(
    "pattern", [r"\p{Greek}", r"\C", "(" * 999 + ")" * 999, "((a{999}){999}){999}"], ids=range(4)
)
def test_a_pattern_that_is_not_supported(cpu, pattern):
    with pytest.raises(fe.UnsupportedError):
        run(cpu, "RegexFullMatch", WORDS, domain="", pattern=pattern)


def test_matching_never_backtracks():
    """This would take `re` for ever, and trying each start afresh many minutes."""
    assert not Regex("(a+)+b").matches("a" * 50_000)
    assert Regex("(a+)+b").search("a" * 50_000, 0) is None


def test_tokenizer(cpu):
    tokenize(cpu, tokenexp="a|ab|aba")  # the longest, not the first
    tokenize(cpu, WORDS.reshape(2, -1), tokenexp=r"\w*", mincharnum=2, mark=1)
    tokenize(cpu, tokenexp=".", mark=1)
    tokenize(cpu, separators=[""])
    tokenize(cpu, separators=[" +", "[-_.]"], mark=1)
    tokenize(cpu, separators=["b", "a|a "], mincharnum=2)
    tokenize(cpu, text("", "?"), tokenexp="a")


@ON_EVERY_DEVICE
def test_equal_concat_split_and_unique(engine):
    a, b = text(["a", "é"], ["", "a"]), text("a", "")
    check(engine, "Equal", a, b, domain="")
    check(engine, "StringConcat", a, b, domain="")
    for options in ({"sorted": 0}, {"sorted": 1}, {"axis": 1}):
        check(engine, "Unique", a, domain="", **options)
    x = text(["a,b,,c", ""], [" a  b c ", ",,"])
    for delimiter, most in itertools.product([None, ",", ",,"], [None, 0, 1]):
        check(engine, "StringSplit", x, domain="", delimiter=delimiter, maxsplit=most)


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("locale", [None, "C"])
def test_normalizer(cpu, action, locale):
    x, options = text("The", "the", "Éß İ ΑΣ ǆ ᾳ", "É", "a"), {"domain": "", "locale": locale}
    for is_sensitive in (0, 1):
        options |= {"stopwords": ["the", "é"], "is_case_sensitive": is_sensitive}
        check(cpu, "StringNormalizer", x, case_change_action=action, **options)
    check(cpu, "StringNormalizer", text("the"), case_change_action=action, **options)


def test_casts(cpu):
    numbers = floats(1, 0.1, 1e10, 1e-5, 123456789, np.nan, -np.inf, np.inf, -0.0)
    for x in (numbers, np.array([1 / 3]), ints(-(2**63), 7), np.array([True]), np.float16([0.1])):
        check(cpu, "Cast", x, domain="", to=TensorProto.STRING)
    for to in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16):
        check(cpu, "Cast", text("1.5", " -2e3", "+INF", "-inf", "NaN", "1e50"), domain="", to=to)
    for to in (TensorProto.INT64, TensorProto.BOOL):
        check(cpu, "Cast", text(str(2**62 + 1), "-3", "100.5", "0"), domain="", to=to)
    check(cpu, "CastLike", ints(1, 2), text("a"), domain="")
    check(cpu, "CastLike", text("1"), floats(0), domain="")


@pytest.mark.parametrize("string", ["", "one", "1_0", "٤", "300", "nan", "1x"])
def test_text_that_is_no_byte(cpu, string):
    with pytest.raises(fe.InputError, match="is not a number of uint8"):
        run(cpu, "Cast", text(string), domain="", to=TensorProto.UINT8)


NGRAMS = {
    "domain": "",
    "mode": "TFIDF",
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 2,
    "pool_int64s": [0, 1, 0, 1, 2, 2, 0, 1, 2],
    "ngram_counts": [0, 2, 6],
    "ngram_indexes": [5, 0, 3, 1, 2],
    "weights": [0.5, 2, 3, 4, 5],
}


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize("lengths", [(1, 3), (2, 2)])
def test_ngrams(cpu, mode, lengths):
    x = np.random.default_rng(0).integers(0, 4, (5, 12))
    options = NGRAMS | {"mode": mode, "min_gram_length": lengths[0], "max_gram_length": lengths[1]}
    for tokens in (x, x[0].astype(np.int32), x[:, :0]):
        check(cpu, "TfIdfVectorizer", tokens, **options)
    options |= {"pool_int64s": None, "pool_strings": list(map(str, NGRAMS["pool_int64s"]))}
    check(cpu, "TfIdfVectorizer", x.astype(str).astype(object), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "BM25"}, "mode must be one of"),
        ({"min_gram_length": 0}, "from 0 to 3 tokens"),
        ({"ngram_counts": [0, 2, 5]}, "whole 2-grams"),
        ({"ngram_indexes": [0, 1, 2, 3, -1]}, "a column for each"),
        ({"weights": [1.0]}, "weights must have 5"),
        ({"pool_int64s": [0] * 9}, "twice"),
        ({"pool_int64s": None, "pool_strings": ["a"]}, "does not fit"),
    ],
)
def test_invalid_ngrams(cpu, change, message):
    with pytest.raises(fe.ModelError, match=message):
        run(cpu, "TfIdfVectorizer", ints(1), **NGRAMS | change)


@pytest.mark.parametrize("positive", [0, 1])
def test_hashes(cpu, positive):
    for x in (WORDS, ints(-1, 2**40), np.int32([5]), floats(1.5)):
        check(cpu, "MurmurHash3", x, domain=MICROSOFT, positive=positive, seed=42)


@pytest.mark.parametrize(
    ("op", "domain"),
    [
        ("Add", ""),
        ("Less", ""),
        ("ScatterND", ""),
        ("Resize", ""),
        ("Gelu", MICROSOFT),
        ("CDist", MICROSOFT),
    ],
)
def test_other_operators_refuse_text(cpu, op, domain):
    others = {"ScatterND": [ints([0]), text("a")], "Resize": [floats(), floats(2)], "Gelu": []}
    with pytest.raises((fe.ModelError, fe.UnsupportedError), match=r"cannot be|tensor of numbers"):
        run(cpu, op, text("a"), *others.get(op, [text("a")]), domain=domain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mark": None}, "it needs integers mark"),
        ({"pad_value": 0}, "text for pad_value"),
        ({"mincharnum": 0}, "must be positive"),
        ({"separators": [" "]}, "exactly one of"),
        ({"separators": " ,", "tokenexp": None}, "a list of strings"),
    ],
)
def test_invalid_tokenizers(cpu, change, message):
    options = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "a"} | change
    with pytest.raises(fe.ModelError, match=message):
        run(cpu, "Tokenizer", WORDS, domain=MICROSOFT, **options)


def test_the_tokenizer_refuses_numbers(cpu):
    with pytest.raises(fe.ModelError, match="must be text"):
        run(cpu, "Tokenizer", floats(1), domain=MICROSOFT)
