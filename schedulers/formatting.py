"""Formats names, durations, byte counts and tables as plain text."""

from collections.abc import Iterable, Sequence

_BYTE_UNITS = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B"))


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def format_seconds(seconds: float) -> str:
    """To three digits, in a unit that suits them."""
    scale, unit = (
        (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 9.995e-4 else (1e6, "µs")
    )
    return f"{scale * seconds:.3g} {unit}"


def format_bytes(nbytes: int | None) -> str:
    if nbytes is None:
        return "?"
    scale, unit = next((s, u) for s, u in _BYTE_UNITS if nbytes >= 0.9995 * s or s == 1)
    return f"{nbytes / scale:.3g} {unit}"


def table(rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> list[str]:
    """The columns in `numbers` are aligned on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if n in numbers else cell.ljust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]
