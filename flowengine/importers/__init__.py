"""Reads models into graphs. A format's library is imported only when a model needs it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from flowengine.importers.interface import InputCase, Interface, OpenShapes
from flowengine.importers.sources import ModelFile, subject_of
from flowengine.layers.assumptions import NeedsExample
from flowengine.layers.graph import Graph
from flowengine.ops.errors import InputError, UnsupportedError

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"
Builder: TypeAlias = Callable[[InputCase], Graph]


class ParsedModel(NamedTuple):
    """A model whose structure has been checked. `build` gives its graph for an input case."""

    interface: Interface
    build: Builder


class ModelSource:
    """A model's file, bytes, proto or graph, which can be parsed again for another input case."""

    def __init__(
        self, source: Source, signature: str | None = None, shapes: OpenShapes | None = None
    ) -> None:
        self._file = ModelFile.find(source) if isinstance(source, str | os.PathLike) else None
        self._source = bytes(source) if isinstance(source, bytearray | memoryview) else source
        self._signature, self._shapes = signature, shapes

    @property
    def is_graph(self) -> bool:
        """A graph has been built for one case already, and belongs to the caller."""
        return isinstance(self._source, Graph)

    def detach(self) -> None:
        """Copies whatever the caller could still change."""
        self._source, self._shapes = copy.deepcopy((self._source, self._shapes))

    def parse(self) -> ParsedModel:
        """The format is told by the content."""
        file, signature = self._file, self._signature
        source = self._source if file is None else file.read()
        if isinstance(source, bytes) and source[4:8] == b"TFL3":
            from flowengine.importers.tflite import flatbuffer
            from flowengine.importers.tflite.reader import build_graph, check_model

            model = flatbuffer.parse(source, subject_of(file), signature)
            interface = check_model(model).with_shapes(self._shapes)
            return ParsedModel(interface, partial(build_graph, model, interface))
        if isinstance(source, Graph) and signature is None:
            if self._shapes is not None:
                raise InputError("shapes cannot change a Graph: pass it to read_graph instead")
            return ParsedModel(Interface.of(source), lambda _: source)

        from flowengine.importers.onnx import reader

        proto = reader.parse(source, file) if isinstance(source, bytes) else source
        if signature is not None:
            raise InputError("only TFLite models have signatures")
        interface = reader.check_model(proto, file).with_shapes(self._shapes)
        return ParsedModel(interface, partial(reader.build_graph, proto, file, interface))


def read_graph(
    source: Source, *, signature: str | None = None, shapes: OpenShapes | None = None
) -> Graph:
    """The graph of a model, before any optimisation, and without its optional inputs.

    `source` is a path, "hf://owner/repo/path", the bytes of a file, or an `onnx.ModelProto`.
    `signature` selects one of a TFLite model's signatures, and gives the inputs and outputs that
    signature's names. `shapes` replaces the shapes that the file declares for its inputs.
    """
    interface, build = ModelSource(source, signature, shapes).parse()
    try:
        return build(interface.usual_case())
    except NeedsExample as error:
        advice = "fix the inputs' shapes with shapes=, or let an engine load the model itself"
        raise UnsupportedError(f"{error}: {advice}") from None
