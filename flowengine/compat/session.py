"""`InferenceSession`: an engine with one model."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from flowengine.compat.options import GraphOptimizationLevel, RunOptions, SessionOptions
from flowengine.compat.providers import Options, Providers, choose, devices_of
from flowengine.devices import host
from flowengine.engine import Engine
from flowengine.importers.interface import Header
from flowengine.inputs import listed
from flowengine.ops.errors import InputError, ModelError
from flowengine.ops.types import DType, TensorType
from flowengine.ops.value_types import (
    MapType,
    OptionalType,
    RecordsType,
    SequenceType,
    Tensorlike,
    ValueType,
)
from flowengine.schedulers.tracing.trace import Trace

Shape = list[int | str | None]

_ELEMENTS = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    """The name, type and shape of a model's input or output, as ONNX Runtime describes them."""

    name: str
    type: str
    shape: Shape


@dataclass(frozen=True)
class ModelMetadata:
    """The descriptive fields of an ONNX file, as `get_modelmeta` returns them."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """ONNX Runtime's `InferenceSession`, implemented as an engine with one model.

    Any number of threads may call `run`. The engine closes when the session is garbage-collected.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Options] | None = None,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise InputError(f"sess_options must be flowengine's own, got {type(sess_options)}")
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise InputError(f"a session takes a path or bytes, got {type(path_or_bytes).__name__}")
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        self._trace: Trace | None = None
        self._process = 0
        self._open(providers, provider_options)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs in that order, or with None all of them."""
        if self._process != host.process_id():  # an engine's threads do not survive fork
            self._open(list(self._providers.items()), None)
        known = self._model.outputs
        if unknown := [name for name in output_names or () if name not in known]:
            raise InputError(f"the model has no output {listed(unknown)}: it gives {listed(known)}")
        outputs = self._model.run(input_feed)
        return [outputs[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        types = {**self._model.inputs, **self._model.optional_inputs}
        names = [name for name in self._declared if name in types and not self._has_default(name)]
        return [self._describe(name, types[name]) for name in names]

    def get_outputs(self) -> list[NodeArg]:
        return [self._describe(*entry) for entry in self._model.outputs.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        optional = self._model.optional_inputs.items()
        return [self._describe(name, kind) for name, kind in optional if self._has_default(name)]

    def disable_fallback(self) -> None:
        """A run that fails is never repeated on other providers."""

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        return {name: dict(options) for name, options in self._providers.items()}

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Options] | None = None
    ) -> None:
        """Loads the model again, on those providers."""
        self._open(providers, provider_options)

    def end_profiling(self) -> str:
        """Saves the trace, and returns the file's name. That is empty if there was no profiling."""
        self._profiling.close()
        trace, self._trace = self._trace, None
        if trace is None:
            return ""
        name = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}.json"
        trace.save(name)
        return name

    def _open(self, providers: Providers, provider_options: Sequence[Options] | None) -> None:
        options, chosen = self._options, choose(providers, provider_options)
        engine = Engine(devices_of(chosen), threads=max(options.intra_op_num_threads, 0) or None)
        self._model = engine.load(
            self._source,
            placement="ordered" if options.use_deterministic_compute else "auto",
            optimize=options.graph_optimization_level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        )
        if (header := self._model._interface.header) is None:
            engine.close()
            raise ModelError("a session takes an ONNX model: load a TFLite one with an Engine")
        self._metadata = _metadata(header)
        self._declared = {name: list(shape) for name, shape in header.shapes.items()}
        self._providers, self._profiling, self._trace = chosen, ExitStack(), None
        self._process = host.process_id()
        if options.enable_profiling:
            self._trace = self._profiling.enter_context(engine.trace(per_workload=True))

    def _has_default(self, name: str) -> bool:
        return isinstance(self._model.optional_inputs.get(name), Tensorlike)

    def _describe(self, name: str, kind: ValueType) -> NodeArg:
        """An open axis has the name that the file gives it, or None."""
        if not isinstance(kind, TensorType):
            return NodeArg(name, _type_name(kind), self._declared[name])
        names = self._declared[name] + [None] * kind.rank
        shape = [e if isinstance(e, int) else n for e, n in zip(kind.shape, names, strict=False)]
        return NodeArg(name, _type_name(kind), shape)


def _type_name(kind: ValueType) -> str:
    match kind:
        case SequenceType(dtype):
            return f"seq(tensor({_element_name(dtype)}))"
        case OptionalType(content):
            return f"optional({_type_name(content)})"
        case MapType(key, value):
            return f"map({_element_name(key)},tensor({_element_name(value)}))"
        case RecordsType(row):
            return f"seq({_type_name(row)})"
    return f"tensor({_element_name(kind.dtype)})"


def _element_name(dtype: DType | None) -> str:
    """ONNX's name, in lower case. It drops the suffix of a float that comes in only one form."""
    if dtype is None:
        return "undefined"
    return _ELEMENTS.get(dtype.name) or re.sub(r"_|(?<=e2m1|e2m3|e3m2|e8m0)fnu?", "", dtype.name)


def _metadata(header: Header) -> ModelMetadata:
    version = 2**63 - 1 if header.version is None else header.version  # as ONNX Runtime has it
    return ModelMetadata(*header[:5], version, dict(header.properties))
