"""ONNX Runtime's options. They have slots, so that setting one that is not here is an error."""

import enum
import warnings
from dataclasses import dataclass, field


class GraphOptimizationLevel(enum.IntEnum):
    """ONNX Runtime's levels. ORT_DISABLE_ALL turns the passes off, and any other runs them all."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """ONNX Runtime's execution modes, which are accepted and have no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """ONNX Runtime's execution orders, which are accepted and have no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """The settings of an `InferenceSession`, under ONNX Runtime's names."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    use_deterministic_compute: bool = False
    enable_profiling: bool = False
    profile_file_prefix: str = "flowengine_profile_"

    # These tune ONNX Runtime's own threads, allocator and log, none of which exists here.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        warnings.warn(f"the session setting {key!r} has no effect in flowengine", stacklevel=2)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        warnings.warn(f"axis {name!r} stays open: flowengine compiles for all shapes", stacklevel=2)


@dataclass(slots=True)
class RunOptions:
    """The settings of one run. All concern ONNX Runtime's log, so none has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""


def set_default_logger_severity(severity: int) -> None:
    """Does nothing. A session has no log: it reports problems as exceptions and warnings."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing, since a session has no log."""


def disable_telemetry_events() -> None:
    """Does nothing, since flowengine sends no telemetry."""
