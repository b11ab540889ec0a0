"""Formats names, durations, byte counts and tables as plain text."""

from collections.abc import Iterable, Sequence

_BYTE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B"))
_NO_LIMIT = 10**9  # as a console's size, so that a table is never wrapped or cut to fit a terminal


def printable(text: str) -> str:
    """The text with control characters escaped, so that a model's names cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_seconds(seconds: float) -> str:
    """To three digits, in a unit that suits them."""
    scale, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 9.995e-4 else (1e6, "µs")
    )
    return f"{scale * seconds:.3g} {unit}"


def format_bytes(nbytes: int | None) -> str:
    """To three digits, in a decimal unit that suits them. An unknown size is a question mark."""
    if nbytes is None:
        return "?"
    scale, unit = next((s, u) for s, u in _BYTE_UNITS if nbytes >= 0.9995 * s or s == 1)
    return f"{nbytes / scale:.3g} {unit}"


def table(rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> list[str]:
    """The lines of a table without borders. The columns listed in `numbers` are right-aligned."""
    # Imported here so that `import flowengine` does not pay for rich.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))  # a Text is never read as markup
    if not grid.rows:
        return []
    for number, column in enumerate(grid.columns):
        column.justify = "right" if number in numbers else "left"
        column.no_wrap = True
    console = Console(width=_NO_LIMIT, height=_NO_LIMIT)
    lines = console.render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
