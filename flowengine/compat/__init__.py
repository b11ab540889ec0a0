"""ONNX Runtime's interface: `import flowengine.compat as onnxruntime`, or call `install()`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flowengine.compat.binding import IOBinding
    from flowengine.compat.descriptions import ModelMetadata, NodeArg
    from flowengine.compat.installation import install
    from flowengine.compat.options import (
        ExecutionMode,
        ExecutionOrder,
        GraphOptimizationLevel,
        RunOptions,
        SessionOptions,
        disable_telemetry_events,
        preload_dlls,
        set_default_logger_severity,
        set_default_logger_verbosity,
    )
    from flowengine.compat.providers import get_all_providers, get_available_providers, get_device
    from flowengine.compat.session import InferenceSession
    from flowengine.compat.values import OrtValue

__version__ = "1.32.0"  # of the ONNX Runtime that it follows, since programs check for that
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

# Each name's module is imported when the name is first used, so LiteRT's interface needs none.
_MODULES = {
    "binding": ("IOBinding",),
    "descriptions": ("ModelMetadata", "NodeArg"),
    "installation": ("install",),
    "options": (
        "ExecutionMode",
        "ExecutionOrder",
        "GraphOptimizationLevel",
        "RunOptions",
        "SessionOptions",
        "disable_telemetry_events",
        "preload_dlls",
        "set_default_logger_severity",
        "set_default_logger_verbosity",
    ),
    "providers": ("get_all_providers", "get_available_providers", "get_device"),
    "session": ("InferenceSession",),
    "values": ("OrtValue",),
}

if not TYPE_CHECKING:  # or a misspelt name would pass

    def __getattr__(name: str) -> object:
        if name == "capi":  # through which programs reach the exception classes
            return importlib.import_module(f"{__name__}.modules").capi()
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
