"""Orders the commands that different queues give for one buffer.

OpenCL defines the result only if an event links such commands, even when they touch different parts
of the buffer, or the host has waited for the first. A driver may move or cache a whole buffer.
"""

import threading
from collections.abc import Callable, Sequence

import pyopencl as cl

from flowengine.devices.memory.buffers import Buffer

# Rusticl keeps an event alive for as long as one that waited for it, so a buffer that goes to and
# fro would hold all its past events. After so many links, a marker stands in for the last command.
_MOST_LINKS = 128


class CommandOrder:
    """Makes each command wait for the last one that used any of its buffers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def enqueue(
        self, queue: cl.CommandQueue, buffers: Sequence[Buffer], command: Callable[..., cl.Event]
    ) -> cl.Event:
        """`command` takes `wait_for`, and must not block. `buffers` are the device's own."""
        with self._lock:
            earlier, links = [], 0
            for buffer in buffers:
                other, last, before = buffer.last_command or (queue, None, 0)
                # A command that has failed would fail all that wait for it.
                if other is not queue and last and last.command_execution_status >= 0:
                    if before >= _MOST_LINKS:
                        last, before = cl.enqueue_marker(other), 0
                    other.flush()
                    earlier.append(last)
                    links = max(links, before + 1)
            event = command(wait_for=earlier)
            for buffer in buffers:
                buffer.last_command = queue, event, links
            return event
