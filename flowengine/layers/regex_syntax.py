r"""Parses regular expressions in the syntax of RE2, which ONNX prescribes.

It differs from Python's: `\w`, `\d`, `\s` and `\b` know only ASCII, `$` is the very end, there are
classes such as `[[:alpha:]]` and `\p{Lu}`, and there are no back-references or look-arounds.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from flowengine.layers.strings import lower, upper
from flowengine.ops.errors import ModelError, UnsupportedError

Test: TypeAlias = Callable[[str], bool]  # of one character


@dataclass(frozen=True)
class Character:
    """One character that passes the test."""

    test: Test


@dataclass(frozen=True)
class Boundary:
    """A test of the characters before and after a position. Beyond the text they are ""."""

    test: Callable[[str, str], bool]


@dataclass(frozen=True)
class Chain:
    """Each of the parts in turn."""

    parts: tuple[Pattern, ...]


@dataclass(frozen=True)
class Choice:
    """Any one of the options."""

    options: tuple[Pattern, ...]


@dataclass(frozen=True)
class Repeat:
    """The part several times over. `most` is None if there is no bound."""

    part: Pattern
    least: int
    most: int | None


Pattern: TypeAlias = Character | Boundary | Chain | Choice | Repeat

_MOST_REPEATS = 1000  # as in RE2
_MOST_DEPTH = 50  # of groups within each other
_CASED_CODES = 0x20000  # no later character has a case
# Each class is the first and last character of each of its ranges.
_POSIX = {
    **{"alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f", "blank": "\t\t  ", "digit": "09"},
    **{"cntrl": "\0\x1f\x7f\x7f", "graph": "!~", "lower": "az", "print": " ~", "upper": "AZ"},
    **{"punct": "!/:@[`{~", "space": "\t\r  ", "word": "09AZaz__", "xdigit": "09AFaf"},
}
_PERL = {"d": "09", "s": "\t\n\f\r  ", "w": _POSIX["word"]}
_CATEGORIES = re.compile("C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?")
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_REPEAT = r"([*+?]|\{(0|[1-9][0-9]{0,8})(,(0|[1-9][0-9]{0,8})?)?\})\??"


def _within(ends: str) -> Test:
    ranges = list(zip(ends[::2], ends[1::2], strict=True))
    return lambda c: any(first <= c <= last for first, last in ranges)


is_word = _within(_POSIX["word"])
_BOUNDARIES = {
    r"\A": Boundary(lambda before, after: not before),
    r"\z": Boundary(lambda before, after: not after),
    r"\b": Boundary(lambda before, after: is_word(before) != is_word(after)),
    r"\B": Boundary(lambda before, after: is_word(before) == is_word(after)),
    "^": Boundary(lambda before, after: before in ("", "\n")),
    "$": Boundary(lambda before, after: after in ("", "\n")),
}


def parse(source: str) -> Pattern:
    """Greedy and lazy repeats come out alike, since they match the same strings."""
    parser = _Parser(source)
    pattern = parser.choice(0)
    if parser.position < len(source):
        parser.fail("a ) has no (")
    return pattern


class _Parser:
    """A recursive descent through one expression."""

    def __init__(self, source: str) -> None:
        self.source, self.position = source, 0
        self.flags: set[str] = set()

    def fail(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.source!r} is not a regular expression of RE2: {problem}")

    def take(self, syntax: str) -> re.Match[str] | None:
        found = re.compile(syntax, re.DOTALL).match(self.source, self.position)
        self.position = found.end() if found else self.position
        return found

    def choice(self, depth: int) -> Pattern:
        if depth > _MOST_DEPTH:
            raise UnsupportedError(f"a regular expression may nest only {_MOST_DEPTH} groups")
        options: list[list[Pattern]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            parts = options[-1]
            if self.take(r"\|"):
                options.append([])
            elif found := self.take(_REPEAT):
                if not parts or self.take(_REPEAT):
                    self.fail(f"{found[0]} must follow something to repeat, and no other repeat")
                parts[-1] = self.repeat(parts[-1], found)
            elif found := self.take(r"\\Q(.*?)(\\E|\Z)"):
                parts += (Character(self.cased(_within(c + c))) for c in found[1])
            elif found := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self.set_flags(found)
            else:
                parts.append(self.atom(depth))
        return Choice(tuple(Chain(tuple(parts)) for parts in options))

    def repeat(self, part: Pattern, found: re.Match[str]) -> Repeat:
        if found[1] in _REPEATS:
            return Repeat(part, *_REPEATS[found[1]])
        least = int(found[2])
        most = int(found[4] or least)
        if not least <= most <= _MOST_REPEATS:
            self.fail(f"{found[1]} must count upwards, to at most {_MOST_REPEATS}")
        return Repeat(part, least, None if found[3] == "," else most)

    def set_flags(self, found: re.Match[str]) -> None:
        self.flags = (self.flags | set(found[1] or "")) - set(found[2] or "")

    def atom(self, depth: int) -> Pattern:
        if found := self.take(r"\((?:\?([imsU]*)(?:-([imsU]+))?:|\?P?<\w+>|(?!\?))"):
            outer = self.flags
            self.set_flags(found)
            inner, self.flags = self.choice(depth + 1), outer
            return inner if self.take(r"\)") else self.fail("a ( has no )")
        if self.take(r"\("):
            self.fail("it has no look-arounds, and only the flags i, m, s and U")
        if found := self.take(r"\\[AzbB]|[$^]"):
            whole_text = {} if "m" in self.flags else {"^": r"\A", "$": r"\z"}
            return _BOUNDARIES[whole_text.get(found[0], found[0])]
        if self.take(r"\."):
            excluded = "" if "s" in self.flags else "\n"
            return Character(lambda c: c != excluded)
        if found := self.take(r"\[(\^?)"):
            return Character(self.bracket(is_negated=bool(found[1])))
        return Character(self.named_class() or self.cased(_within(2 * self.literal())))

    def bracket(self, is_negated: bool) -> Test:
        tests: list[Test] = []
        while not (tests and self.take(r"\]")):
            if found := self.take(r"\[:(\^?)(.*?):\]"):
                ends = _POSIX.get(found[2]) or self.fail(f"there is no class {found[0]}")
                tests.append(self.cased(_within(ends), is_negated=bool(found[1])))
            elif test := self.named_class():
                tests.append(test)
            else:
                first = self.literal()
                last = self.literal() if self.take(r"-(?!\])") else first
                if last < first:
                    self.fail(f"the range {first}-{last} runs backwards")
                tests.append(self.cased(_within(first + last)))
        return lambda c: any(test(c) for test in tests) != is_negated

    def named_class(self) -> Test | None:
        if found := self.take(r"\\([dswDSW])"):
            return self.cased(_within(_PERL[found[1].lower()]), found[1].isupper())
        if not (found := self.take(r"\\([pP])(?:\{(\^?)(\w+)\}|(\w))")):
            return None
        name, is_negated = found[3] or found[4], (found[1] == "P") != bool(found[2])
        if name == "Any":
            return lambda c: not is_negated
        if not _CATEGORIES.fullmatch(name):
            raise UnsupportedError(f"{found[0]} is not supported: use a category, such as \\pL")
        return self.cased(lambda c: _is_of_category(c, name), is_negated)

    def literal(self) -> str:
        if found := self.take(r"\\x(?:\{([0-9a-fA-F]+)\}|([0-9a-fA-F]{2}))"):
            code = int(found[1] or found[2], 16)
            return chr(code) if code <= 0x10FFFF else self.fail(f"{found[0]} is no character")
        if found := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(found[1], 8))
        if found := self.take(r"\\([afnrtv])"):
            return _CONTROLS[found[1]]
        if self.take(r"\\C"):
            raise UnsupportedError(r"\C, which matches a byte of a character, is not supported")
        if found := self.take(r"\\([\0-/:-@\[-`{-\x7f])|([^\\])"):
            return found[1] or found[2]
        rest = self.source[self.position : self.position + 2]
        self.fail(f"there is no escape {rest}" if rest else "a [ has no ]")

    def cased(self, test: Test, is_negated: bool = False) -> Test:
        """The test under the current flags."""
        if "i" not in self.flags:
            return lambda c: test(c) != is_negated
        return lambda c: any(map(test, _cases_of(c))) != is_negated


def _is_of_category(c: str, name: str) -> bool:
    category = unicodedata.category(c)
    return category.startswith(name) and category != "Cn"  # RE2 has no class of unassigned codes


def _cases_of(c: str) -> str:
    """All the characters that Unicode's simple case folding makes equal to this one."""
    return _case_classes().get(_folded(c), c)


def _folded(c: str) -> str:
    return c if c in "\u0130\u0131" else lower(upper(c))  # Turkish's two i's have no partners


@functools.cache
def _case_classes() -> dict[str, str]:
    classes: dict[str, str] = {}
    for c in map(chr, range(_CASED_CODES)):
        if c.lower() != c or c.upper() != c:
            classes[_folded(c)] = classes.get(_folded(c), _folded(c)) + c
    return classes
