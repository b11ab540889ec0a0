"""Tells a model's format by its content, and hands it to that format's importer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from flowengine.importers.file_kinds import HEAD
from flowengine.importers.graph_ends import interface_of_graph
from flowengine.importers.interface import InputCase, Interface, OpenShapes, Overrides
from flowengine.importers.sources import ModelFile, subject_of
from flowengine.importers.tflite import is_tflite
from flowengine.layers.graph import Graph
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array

Builder: TypeAlias = Callable[[InputCase], Graph]


class ParsedModel(NamedTuple):
    """A model whose structure has been checked. `build` gives its graph for an input case."""

    interface: Interface
    build: Builder
    default_of: Callable[[str], Array] = dict[str, Array]().__getitem__  # an optional tensor input


def parse(
    source: Any,
    signature: str | None,
    shapes: OpenShapes | None,
    overrides: Overrides | None = None,
) -> ParsedModel:
    """`source` is a `ModelFile`, the bytes of one, an `onnx.ModelProto` or a `Graph`.

    `overrides` are only for an ONNX file or its bytes.
    """
    file = source if isinstance(source, ModelFile) else None
    if is_tflite(_head_of(source)):
        from flowengine.importers.tflite import flatbuffer
        from flowengine.importers.tflite.reader import build_graph, check_model

        model = flatbuffer.parse(file.read() if file else source, subject_of(file), signature)
        interface, table = check_model(model, shapes)
        return ParsedModel(interface, partial(build_graph, model, table, interface))
    if isinstance(source, Graph) and signature is None:
        if shapes is not None:
            raise InputError("shapes cannot change a Graph: pass it to read_graph instead")
        return ParsedModel(interface_of_graph(source), lambda _: source)

    from flowengine.importers.onnx import reader, wire
    from flowengine.importers.onnx.overrides import apply

    is_encoded = isinstance(source, ModelFile | bytes)
    proto, data = wire.parse(source) if is_encoded else (source, wire.TensorData(None))
    if signature is not None:
        raise InputError("only TFLite models have signatures")
    if overrides:
        assert is_encoded  # a proto belongs to the caller
        apply(overrides, proto, data)
    checked = reader.check_model(proto, data)
    interface = checked.interface.with_shapes(shapes)
    build = partial(reader.build_graph, checked, interface)
    return ParsedModel(interface, build, partial(reader.default_of, checked))


def _head_of(source: object) -> bytes:
    if isinstance(source, ModelFile):
        with source.reading() as file:
            return file.read(HEAD)
    return source[:HEAD] if isinstance(source, bytes) else b""
