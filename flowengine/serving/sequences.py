"""Sequences: the states that the server keeps for its clients, and who may go on with each.

One client must never get another's state, though clients choose their own ids. A gRPC stream is
one client, so its ids are private to it. Elsewhere the id is all that identifies a client, since
one may reconnect or use several connections. But two things show that an id may have two clients: a
start on an open sequence, and a start on an id that expired without its client being told. Such a
sequence is *contested*, and goes on only over the connections that it has already used.
"""

import itertools
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from flowengine.devices.sync.wait import Wait
from flowengine.ops.errors import InputError
from flowengine.serving.errors import Refusal
from flowengine.serving.limits import Limits
from flowengine.serving.protocol import Parameters
from flowengine.state import State

T = TypeVar("T")

_CONNECTIONS_KEPT = 64  # of each sequence
_EXPIRED_KEPT = 1 << 16  # ids


class Client(NamedTuple):
    """Where a request came from."""

    connection: Hashable
    stream: Hashable = None  # the gRPC stream, if it came on one


class _Key(NamedTuple):
    """What names a sequence. The id 1 and the id "1" differ."""

    model: str
    id: int | str | None
    stream: Hashable

    def __str__(self) -> str:
        return f"sequence {self.id!r} of {self.model!r}"


@dataclass
class _Sequence:
    """An open sequence."""

    state: State | None  # None until its first request has succeeded
    connections: deque[Hashable]  # that it has used
    is_contested: bool
    last_used: float


class Sequences:
    """The open sequences of all the models. Any thread and either event loop may use it."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._lock = limits, threading.Lock()
        self._open: OrderedDict[_Key, _Sequence] = OrderedDict()  # the longest idle first
        # The ids whose clients may not know that they expired, and whether each was started since.
        self._expired: OrderedDict[_Key, bool] = OrderedDict()
        self._queues: dict[_Key, deque[Wait]] = {}  # of requests under way: only the first runs

    def __len__(self) -> int:
        return len(self._open)

    async def run(
        self,
        model: str,
        options: Parameters,
        client: Client,
        new_state: Callable[[], Awaitable[State]],
        step: Callable[[State], Awaitable[T]],
    ) -> T:
        """Calls `step` on the request's state, once the earlier requests with its id have ended.

        If that fails or is cancelled, the sequence is as it was: neither started nor ended.
        """
        key = _Key(model, options.sequence_id, client.stream)
        turn = Wait(seconds=options.timeout / 1e6 or math.inf)
        with self._lock:
            self._expire()
            queue = self._queues.setdefault(key, deque())
            queue.append(turn)
            queue[0].wake()
        try:
            if not turn.is_woken:
                await turn.pause()
            if not turn.is_woken:
                raise TimeoutError(f"the request timed out behind the earlier ones of {key}")
            with self._lock:
                admit = self._start if options.sequence_start else self._continue
                sequence = admit(key, client.connection)
            # The copy shares the state's memory. It undoes a run whose answer is then refused.
            kept, has_ended = sequence.state and sequence.state.copy(), False
            try:
                state = None if options.sequence_start else sequence.state
                state = state or await new_state()
                result = await step(state)
                kept, has_ended = state, options.sequence_end
                return result
            finally:
                self._settle(key, sequence, None if has_ended else kept)
        finally:
            with self._lock:
                queue.remove(turn)
                if queue:
                    queue[0].wake()
                else:
                    del self._queues[key]

    def expire(self) -> None:
        """Drops the sequences that have been idle for too long."""
        with self._lock:
            self._expire()

    def end_stream(self, stream: Hashable) -> None:
        """Drops the sequences of a gRPC stream that has ended."""
        with self._lock:
            for key in [key for key in self._open if key.stream == stream]:
                del self._open[key]

    def _start(self, key: _Key, connection: Hashable) -> _Sequence:
        if sequence := self._open.get(key):
            if key.stream is not None:  # its own client starts it again
                return sequence
            sequence.is_contested = True
            if connection in sequence.connections:  # which two clients may share, behind a proxy
                sequence.connections.remove(connection)
            problem = f"{key} is already open, perhaps for another client: use another id"
            raise Refusal(HTTPStatus.CONFLICT, problem)
        if len(self._open) >= self._limits.sequences:
            problem = f"the server has {len(self._open)} sequences open, which is its limit"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, problem)
        if is_contested := key in self._expired:
            self._expired[key] = True
        connections = deque([connection], _CONNECTIONS_KEPT)
        self._open[key] = _Sequence(None, connections, is_contested, time.monotonic())
        return self._open[key]

    def _continue(self, key: _Key, connection: Hashable) -> _Sequence:
        if not (sequence := self._open.get(key)):
            if not self._expired.get(key):  # or else this tells only one of the id's clients
                self._expired.pop(key, None)
            place = "outside a gRPC stream" if key.stream is None else "on this stream"
            raise InputError(
                f"{key} is not open {place}: it never started, has ended, or was idle for "
                f"{self._limits.sequence_idle:g} s. Begin it with sequence_start"
            )
        if connection not in sequence.connections:
            if sequence.is_contested:
                problem = f"{key} may be another client's, since its id was started twice"
                raise Refusal(HTTPStatus.CONFLICT, f"{problem}: start again with another id")
            sequence.connections.append(connection)
        return sequence

    def _settle(self, key: _Key, sequence: _Sequence, state: State | None) -> None:
        """Stores the state for the next request. With none, the sequence is not open."""
        with self._lock:
            sequence.state, sequence.last_used = state, time.monotonic()
            if self._open.pop(key, None) and state:
                self._open[key] = sequence

    def _expire(self) -> None:
        oldest = time.monotonic() - self._limits.sequence_idle
        idle = itertools.takewhile(lambda pair: pair[1].last_used < oldest, self._open.items())
        for key in [key for key, _ in idle if key not in self._queues]:
            del self._open[key]
            if key.stream is None:
                self._expired[key] = self._expired.pop(key, False)
        while len(self._expired) > _EXPIRED_KEPT:
            self._expired.popitem(last=False)
