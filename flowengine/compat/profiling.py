"""A session's profile: a trace of its engine, which is saved when it ends."""

import weakref
from contextlib import ExitStack
from datetime import datetime

from flowengine.devices import host
from flowengine.engine import Engine
from flowengine.schedulers.tracing.trace import Trace


class Profile:
    """As in ONNX Runtime, one that nobody ends is saved when it is collected, or at exit."""

    def __init__(self, engine: Engine, prefix: str) -> None:
        tracing = ExitStack()
        trace = tracing.enter_context(engine.trace(per_workload=True))
        self._save = weakref.finalize(self, _save, tracing, trace, prefix, host.process_id())

    def end(self) -> str:
        """The file's name, or an empty one if the profile has ended already."""
        return self._save() or ""


def _save(tracing: ExitStack, trace: Trace, prefix: str, process: int) -> str:
    if process != host.process_id():  # a fork's copy is for its parent to save
        return ""
    tracing.close()
    name = f"{prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
    trace.save(name)
    return name
