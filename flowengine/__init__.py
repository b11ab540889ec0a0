"""Neural-network inference on the CPU and OpenCL devices at once, pipelined by trio."""

import importlib
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowengine import layers
    from flowengine.async_engine import AsyncEngine, AsyncModel
    from flowengine.batch import BatchPredictor
    from flowengine.devices.errors import (
        ClosedError,
        DeviceError,
        DeviceLostError,
        HandleError,
        OutOfMemoryError,
    )
    from flowengine.devices.memory.buffers import aligned_empty
    from flowengine.devices.memory.pool import MemoryUsage
    from flowengine.devices.tensors.handle import DeviceHandle, Tensor
    from flowengine.engine import Engine, Model
    from flowengine.importers import read_graph
    from flowengine.layers.graph import Graph, Value
    from flowengine.ops.errors import FlowError, InputError, ModelError, UnsupportedError
    from flowengine.ops.quant import Quant
    from flowengine.ops.types import TensorType
    from flowengine.ops.value_types import (
        MapType,
        OptionalType,
        RecordsType,
        SequenceType,
        UnrankedType,
    )
    from flowengine.report import write_report
    from flowengine.schedulers.inspection.plan import Plan
    from flowengine.schedulers.tracing.spans import Span
    from flowengine.schedulers.tracing.trace import Trace
    from flowengine.state import State

__all__ = [
    "AsyncEngine",
    "AsyncModel",
    "BatchPredictor",
    "ClosedError",
    "DeviceError",
    "DeviceHandle",
    "DeviceLostError",
    "Engine",
    "FlowError",
    "Graph",
    "HandleError",
    "InputError",
    "MapType",
    "MemoryUsage",
    "Model",
    "ModelError",
    "OptionalType",
    "OutOfMemoryError",
    "Plan",
    "Quant",
    "RecordsType",
    "SequenceType",
    "Span",
    "State",
    "Tensor",
    "TensorType",
    "Trace",
    "UnrankedType",
    "UnsupportedError",
    "Value",
    "aligned_empty",
    "layers",
    "read_graph",
    "write_report",
]

_IMPORT_TIME = time.time()  # by which the cache notices an upgrade under a running process

# Each name's module is imported when the name is first used, so that a program starts sooner.
_MODULES = {
    "async_engine": ("AsyncEngine", "AsyncModel"),
    "batch": ("BatchPredictor",),
    "devices.errors": (
        "ClosedError",
        "DeviceError",
        "DeviceLostError",
        "HandleError",
        "OutOfMemoryError",
    ),
    "devices.memory.buffers": ("aligned_empty",),
    "devices.memory.pool": ("MemoryUsage",),
    "devices.tensors.handle": ("DeviceHandle", "Tensor"),
    "engine": ("Engine", "Model"),
    "importers": ("read_graph",),
    "layers.graph": ("Graph", "Value"),
    "ops.errors": ("FlowError", "InputError", "ModelError", "UnsupportedError"),
    "ops.quant": ("Quant",),
    "ops.types": ("TensorType",),
    "ops.value_types": ("MapType", "OptionalType", "RecordsType", "SequenceType", "UnrankedType"),
    "report": ("write_report",),
    "schedulers.inspection.plan": ("Plan",),
    "schedulers.tracing.spans": ("Span",),
    "schedulers.tracing.trace": ("Trace",),
    "state": ("State",),
}

if not TYPE_CHECKING:  # or a misspelt name would pass

    def __getattr__(name: str) -> object:
        from flowengine.devices.host import collector_paused

        if name == "layers":
            return importlib.import_module("flowengine.layers")
        for module, names in _MODULES.items():
            if name in names:
                with collector_paused():
                    found = importlib.import_module(f"flowengine.{module}")
                globals()[name] = getattr(found, name)
                return globals()[name]
        raise AttributeError(f"module 'flowengine' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
