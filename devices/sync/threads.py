"""Runs functions on cached daemon threads.

trio has such a cache, but importing trio takes as long as all the rest of a warm start. The threads
of `concurrent.futures` would hold up the process's exit, and its locks do not survive Ctrl-C.
"""

import os
import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

_IDLE_SECONDS = 10  # after which a thread ends

_Inbox: TypeAlias = queue.SimpleQueue[tuple[Callable[[], object], Callable[[], object], str]]
_idle: dict[_Inbox, bool] = {}  # whoever takes a thread's inbox out of here must put a job into it

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def start_thread_soon(
    function: Callable[[], object], name: str, then: Callable[[], object] = lambda: None
) -> None:
    """`then` is called once the thread is free for another job. Neither function may raise."""
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name=name, daemon=True).start()
    inbox.put((function, then, name))


def _serve(inbox: _Inbox) -> None:
    while _serve_one(inbox):
        pass


def _serve_one(inbox: _Inbox) -> bool:
    """A function of its own, so that an idle thread holds nothing of its last job."""
    try:
        function, then, name = inbox.get(timeout=_IDLE_SECONDS)
    except queue.Empty:
        return not _idle.pop(inbox, False)
    threading.current_thread().name = name
    function()
    _idle[inbox] = True
    then()
    return True
