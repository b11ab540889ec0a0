"""Small pieces of the report's sentences."""

from collections.abc import Iterable

_MOST_LISTED = 4
_END = 45  # letters that are kept at each end of a long name


def brief(name: str) -> str:
    return name if len(name) <= 2 * _END + 1 else f"{name[:_END]}…{name[-_END:]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def percent(share: float) -> str:
    """A small share keeps a decimal, and one that is short of the whole is never 100%."""
    if 0 < share < 0.0995 or 0.995 <= share < 0.9995:
        return f"{share:.1%}".replace(".0%", "%") if share >= 0.0005 else "under 0.1%"
    return f"{share:.0%}"


def listing(names: Iterable[str]) -> str:
    shown = list(names)
    if len(shown) > _MOST_LISTED + 1:
        shown[_MOST_LISTED:] = [f"{len(shown) - _MOST_LISTED:,} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))
