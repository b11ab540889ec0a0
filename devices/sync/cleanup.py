"""Clean-up that Ctrl-C cannot skip.

Python raises KeyboardInterrupt as a function starts, after a call returns, or as a loop goes round.
That can be inside a `finally` block or an `__exit__` method, so neither is enough. Code that the
main thread runs while it holds something shared keeps to three rules:

- It notes what it will have to give back before it takes it.
- Counts that must agree are changed by neighbouring statements, with no call between them.
- Giving back does no harm if it is repeated, and finishes what an interrupted attempt began.

`with` is safe on a `threading.Lock`, whose methods are not written in Python.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_with_cleanup(function: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Calls `cleanup` afterwards, and once more if either of them raised."""
    try:
        try:
            return function()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise
