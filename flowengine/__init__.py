"""Neural-network inference on the CPU and OpenCL devices at once, pipelined by trio."""

from flowengine import layers
from flowengine.async_engine import AsyncEngine, AsyncModel
from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.engine import Engine, Model
from flowengine.importers import read_graph
from flowengine.layers.graph import Graph, Value
from flowengine.ops.errors import FlowError, InputError, ModelError, UnsupportedError
from flowengine.ops.quant import Quant
from flowengine.ops.types import TensorType
from flowengine.schedulers.errors import ClosedError
from flowengine.schedulers.plan import Plan
from flowengine.schedulers.trace import Span, Trace

__all__ = [
    "AsyncEngine",
    "AsyncModel",
    "ClosedError",
    "DeviceError",
    "Engine",
    "FlowError",
    "Graph",
    "InputError",
    "Model",
    "ModelError",
    "OutOfMemoryError",
    "Plan",
    "Quant",
    "Span",
    "TensorType",
    "Trace",
    "UnsupportedError",
    "Value",
    "layers",
    "read_graph",
]
