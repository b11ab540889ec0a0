"""The common part of ONNX Runtime's interface: `import flowengine.compat as onnxruntime`."""

from flowengine.compat.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from flowengine.compat.providers import get_all_providers, get_available_providers, get_device
from flowengine.compat.session import InferenceSession, ModelMetadata, NodeArg

__version__ = "1.32.0"  # of the ONNX Runtime that it follows, since programs check for that
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
