"""A set of running things that can be closed to newcomers, and then waited for."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from flowengine.devices.sync.wait import Wait

T = TypeVar("T")


class WorkGroup(Generic[T]):
    """It takes no lock, and each method may be repeated, so Ctrl-C cannot leave it stuck."""

    def __init__(self) -> None:
        self.members: dict[T, int] = {}  # with the thread on which each joined
        self.is_closed = False
        self._when_empty: dict[Callable[[], object], None] = {}  # in order

    def join(self, member: T) -> bool:
        """Says whether it may go ahead. `leave` must follow either way."""
        self.members[member] = threading.get_ident()
        return not self.is_closed

    def leave(self, member: T) -> None:
        self.members.pop(member, None)
        if self._when_empty and not self.members:
            self._notify()

    def close(self, when_empty: Callable[[], object]) -> None:
        """The last member to leave calls `when_empty`. It may be called more than once."""
        self.is_closed = True
        self._when_empty[when_empty] = None
        if not self.members:
            self._notify()

    def closed(self) -> Wait:
        """Closes the group, and gives a wait that ends when it is empty."""
        wait = Wait()
        self.close(wait.wake)
        return wait

    def _notify(self) -> None:
        for function in self._when_empty.copy():
            function()
            self._when_empty.pop(function, None)  # which may refer back to the group
