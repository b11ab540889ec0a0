"""ONNX Runtime's options. They have slots, so that setting one that is not here is an error."""

import enum
import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from flowengine.compat.errors import Fail, InvalidArgument, also, misuse
from flowengine.compat.values import OrtValue
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.importers.interface import Overrides
from flowengine.ops.errors import InputError, ModelError
from flowengine.options import LoadOptions

_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_TERMINATED = "the run was stopped, because its terminate flag is set"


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
    use_per_session_threads: bool = True

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _axes_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _axes_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _external: list[str] = field(default_factory=list, init=False, repr=False)  # among those

    def add_session_config_entry(self, key: str, value: str) -> None:
        warnings.warn(f"the session setting {key!r} has no effect in flowengine", stacklevel=2)
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        """Fixes the extent of each input's axis that has this name."""
        self._axes_by_name[name] = _extent(name, extent)

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        """Fixes the extent of each input's axis that has this denotation, such as DATA_BATCH."""
        self._axes_by_denotation[denotation.lower()] = _extent(denotation, extent)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's initializer of this name, if it has one. A session copies it."""
        if not (isinstance(value, OrtValue) and value.is_tensor()):
            raise misuse(f"initializer {name!r} must be an OrtValue that holds a tensor")
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Supplies initializers that the model must have. Their data files are then not read."""
        if len(names) != len(values):
            raise misuse(f"there are {len(names)} names for {len(values)} initializers")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._external += names

    def _for_loading(self) -> LoadOptions:
        """As they are now. Later changes to the options or the initializers do not reach it."""
        arrays = {name: value.numpy().copy() for name, value in self._initializers.items()}
        axes = dict(self._axes_by_name), dict(self._axes_by_denotation)
        overrides = Overrides(*axes, arrays, sorted(self._external))
        return LoadOptions(
            "ordered" if self.use_deterministic_compute else "auto",
            optimize=self.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
            overrides=overrides if any(overrides) else None,
        )


@dataclass(slots=True)
class RunOptions:
    """The settings of any number of runs. Those for ONNX Runtime's log have no effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _cancellation: Cancellation = field(
        default_factory=Cancellation, init=False, repr=False, compare=False
    )

    @property
    def terminate(self) -> bool:
        """Any thread may set it. The runs with these options then fail, until it is cleared."""
        return bool(self._cancellation.flag[0])

    @terminate.setter
    def terminate(self, is_set: bool) -> None:
        if is_set:
            self._cancellation.cancel(partial(Fail, _TERMINATED))
        elif self.terminate:
            self._cancellation = Cancellation()

    def add_run_config_entry(self, key: str, value: str) -> None:
        if key != _SHRINKAGE:
            warnings.warn(f"the run setting {key!r} has no effect in flowengine", stacklevel=2)
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    @property
    def _frees_idle_memory(self) -> bool:
        return bool(self._entries.get(_SHRINKAGE))


def options_in_model(config: str) -> SessionOptions:
    """From the JSON that a model has under "ort_config" in its metadata."""
    kinds: dict[str, Any] = {
        "intra_op_num_threads": int,
        "inter_op_num_threads": int,
        "execution_mode": ExecutionMode,
        "graph_optimization_level": GraphOptimizationLevel,
        "enable_profiling": bool,
    }
    try:
        given = dict(json.loads(config).get("session_options", {}))
        options = SessionOptions(**{k: kinds[k](v) for k, v in given.items() if k in kinds})
    except (AttributeError, TypeError, ValueError) as error:
        raise also(ModelError(f"the model's ort_config is not valid: {error}"), Fail) from None
    for key in sorted(given.keys() - kinds.keys()):
        warnings.warn(f"the model's session option {key!r} has no effect", stacklevel=3)
    return options


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise also(InputError(f"no setting {key!r} has been added"), RuntimeError, KeyError)
    return entries[key]


def _extent(axis: str, extent: object) -> int:
    if not (axis and isinstance(extent, int | np.integer) and extent >= 0):
        problem = f"an override needs a name and an extent of 0 or more, got {axis!r}, {extent!r}"
        raise also(InputError(problem), InvalidArgument)
    return int(extent)


def set_default_logger_severity(severity: int) -> None:
    """Does nothing. A session has no log: it reports problems as exceptions and warnings."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing, since a session has no log."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Does nothing, since flowengine needs none of those libraries."""


def disable_telemetry_events() -> None:
    """Does nothing, since flowengine sends no telemetry."""
