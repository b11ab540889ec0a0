"""Reads models into graphs. A format's library is imported only when a model needs it."""

from __future__ import annotations

import copy
import os
from typing import TYPE_CHECKING, TypeAlias

from flowengine.importers.interface import OpenShapes
from flowengine.importers.parsing import ParsedModel, parse
from flowengine.importers.sources import ModelFile
from flowengine.layers.assumptions import NeedsExample
from flowengine.layers.graph import Graph
from flowengine.ops.errors import UnsupportedError

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"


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
        return parse(self._file or self._source, self._signature, self._shapes)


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
