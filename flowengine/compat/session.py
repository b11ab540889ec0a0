"""`InferenceSession`: an engine with one model."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import onnx

from flowengine.compat.options import GraphOptimizationLevel, RunOptions, SessionOptions
from flowengine.compat.providers import Options, Providers, choose, devices_of
from flowengine.devices import host
from flowengine.engine import Engine
from flowengine.importers.onnx.protos import code_of
from flowengine.importers.onnx.wire import parse
from flowengine.importers.sources import ModelFile
from flowengine.inputs import listed
from flowengine.ops.errors import InputError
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
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        self._metadata, self._declared = _read_header(path_or_bytes)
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
    return str(onnx.TensorProto.DataType.Name(0 if dtype is None else code_of(dtype))).lower()


def _read_header(source: str | bytes | os.PathLike[str]) -> tuple[ModelMetadata, dict[str, Shape]]:
    """What a graph does not keep: the model's notes, and the shapes as they are declared."""
    if not isinstance(source, str | bytes | os.PathLike):
        raise InputError(f"a session takes a path or bytes, got {type(source).__name__}")
    model, _ = parse(source if isinstance(source, bytes) else ModelFile.find(source))
    metadata = ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else 2**63 - 1,  # as ONNX Runtime's
        {entry.key: entry.value for entry in model.metadata_props},
    )
    inputs = {info.name: _declared_shape(info.type) for info in model.graph.input}
    outputs = (info for info in model.graph.output if info.name not in inputs)
    return metadata, inputs | {info.name: _declared_shape(info.type) for info in outputs}


def _declared_shape(kind: onnx.TypeProto) -> Shape:
    tensor = (kind.optional_type.elem_type if kind.HasField("optional_type") else kind).tensor_type
    return [n.dim_value if n.dim_value > 0 else n.dim_param or None for n in tensor.shape.dim]
