"""What a request's life can ask of its driver.

The life is a generator that never blocks and never awaits. It yields one of these, or a `Wait`,
and goes on when the driver has done it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from flowengine.devices.sync.wait import Wait

T = TypeVar("T")


class OnThread(NamedTuple):
    """Carry out these steps, which compute for a while, and send back their result.

    A blocking caller's own thread does. An async caller hands them to a worker thread.
    """

    steps: Steps[Any]


class Call(NamedTuple):
    """Call this function, which blocks and which Ctrl-C must not interrupt, and send its result.

    So neither an event loop nor the main thread may call it.
    """

    function: Callable[[], Any]


class Parallel(NamedTuple):
    """Carry out these branches at the same time. Each returns the branches that it has made ready.

    The first failure cancels the request.
    """

    branches: Sequence[Branch]


Effect: TypeAlias = Wait | OnThread | Call | Parallel
Steps: TypeAlias = Generator[Effect, Any, T]
Branch: TypeAlias = "Steps[Sequence[Branch]]"
