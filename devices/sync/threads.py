"""Starts functions on cached daemon threads."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from outcome import Outcome

T = TypeVar("T")


def start_thread_soon(
    function: Callable[[], T], deliver: "Callable[[Outcome[T]], object]", name: str
) -> None:
    """`deliver` gets the function's outcome, on the same thread."""
    import trio  # it is slow to import, and most blocking runs never need a thread

    trio.lowlevel.start_thread_soon(function, deliver, name)
