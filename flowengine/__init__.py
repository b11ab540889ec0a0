"""Neural-network inference on the CPU and OpenCL devices at once, pipelined by trio."""

from flowengine import layers
from flowengine.async_engine import AsyncEngine, AsyncModel
from flowengine.batch import BatchPredictor
from flowengine.devices.errors import ClosedError, DeviceError, HandleError, OutOfMemoryError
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

__all__ = [
    "AsyncEngine",
    "AsyncModel",
    "BatchPredictor",
    "ClosedError",
    "DeviceError",
    "DeviceHandle",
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
