"""Matches regular expressions as RE2 does: with an automaton, which never backtracks.

Python's `re` would take the first match and not the longest, and on some patterns takes a time
that is exponential in the length of the text.
"""

import functools
from typing import TypeAlias

from flowengine.layers import regex_syntax, strings
from flowengine.layers.graph import Value
from flowengine.layers.regex_syntax import Boundary, Chain, Character, Choice, Pattern, Repeat
from flowengine.layers.text import Text
from flowengine.ops import limits
from flowengine.ops.types import BOOL

States: TypeAlias = frozenset[int]

_MATCHED = 0  # the state in which the whole pattern has matched
_MOST_PARTS = 100_000  # of a pattern, with its repeats written out
_REMEMBERED_STEPS = 1 << 14


class Regex:
    """A regular expression. Only its source is stored with a model, and the rest is made again."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._automaton = _Automaton(source)  # at once, so that a bad pattern fails the load

    @functools.cached_property
    def _automaton(self) -> "_Automaton":
        return _Automaton(self.source)

    def matches(self, text: str) -> bool:
        """Whether it matches all of the text."""
        return self._automaton.longest(text, 0, set()) == len(text)

    def search(self, text: str, position: int) -> tuple[int, int] | None:
        """The start and end of the leftmost match from `position`, and of those the longest."""
        tried: set[tuple[int, States]] = set()
        for start in range(position, len(text) + 1):
            if (end := self._automaton.longest(text, start, tried)) is not None:
                return start, end
        return None


def full_match(x: Text, source: str) -> Value:
    """For each string, whether the regular expression matches all of it."""
    flags: Value = strings.each("match_text", functools.partial(_matches, Regex(source)), BOOL, x)
    return flags


def _matches(pattern: Regex, string: str) -> bool:
    return pattern.matches(string)


class _Automaton:
    """A pattern as Thompson's automaton, which is in a set of states at once.

    Each step from one set to the next is worked out when a text first needs it, and remembered.
    """

    def __init__(self, source: str) -> None:
        # For each state, what must hold to leave it, and the states that then follow.
        self._states: list[tuple[Character | Boundary | None, list[int]]] = [(None, [])]
        self._parts = 0
        self._start = frozenset([self._add(regex_syntax.parse(source), _MATCHED)])
        self._step = functools.lru_cache(_REMEMBERED_STEPS)(self._find_step)

    def longest(self, text: str, start: int, tried: set[tuple[int, States]]) -> int | None:
        """The end of the longest match from `start`, if there is one.

        `tried` has the steps of earlier starts, which led to no match and need no repeating.
        """
        states, end = self._start, None
        before = _kind_of(text[start - 1]) if start else ""
        for position in range(start, len(text) + 1):
            has_matched, states, before = self._step(states, before, text[position : position + 1])
            if has_matched:
                end = position
            if not states or (position, states) in tried:
                break
            if end is None:
                tried.add((position, states))
        return end

    def _find_step(self, states: States, before: str, c: str) -> tuple[bool, States, str]:
        """Whether a match ends before `c`, the states after it, and its kind. "" is the end."""
        seen, waiting, following = set(states), list(states), set[int]()
        while waiting:
            condition, targets = self._states[waiting.pop()]
            if isinstance(condition, Character):
                following.update(targets if c and condition.test(c) else ())
            elif condition is None or condition.test(before, c):
                waiting += set(targets) - seen
                seen.update(targets)
        return _MATCHED in seen, frozenset(following), _kind_of(c)

    def _add(self, pattern: Pattern, then: int) -> int:
        """Adds states that match the pattern and go on to `then`. Returns the first of them."""
        self._parts += 1
        limits.require_within(self._parts, _MOST_PARTS, "the size of a regular expression")
        match pattern:
            case Chain(parts):
                for part in reversed(parts):
                    then = self._add(part, then)
                return then
            case Choice(options):
                return self._state(None, [self._add(option, then) for option in options])
            case Repeat(part, least, most):
                first = self._state(None, [then])
                if most is None:
                    self._states[first][1].append(self._add(part, first))
                for _ in range(least, most or 0):
                    first = self._state(None, [self._add(part, first), then])
                return self._add(Chain((part,) * least), first)
        return self._state(pattern, [then])

    def _state(self, condition: Character | Boundary | None, targets: list[int]) -> int:
        self._states.append((condition, targets))
        return len(self._states) - 1


@functools.lru_cache(4096)
def _kind_of(c: str) -> str:
    """One character for all those that boundaries cannot tell apart."""
    return c if c == "\n" else "a" if regex_syntax.is_word(c) else " "
