"""Reads models into graphs. A format's library is imported only when a model needs it."""

from __future__ import annotations

import copy
import os
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from blake3 import blake3

from flowengine.devices.cache import CHUNK
from flowengine.importers.interface import OpenShapes, Overrides
from flowengine.importers.sources import ModelFile
from flowengine.ops.assumptions import NeedsExample
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.graph import BaseGraph

if TYPE_CHECKING:
    from onnx import ModelProto

    from flowengine.importers.parsing import ParsedModel
    from flowengine.layers.graph import Graph

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"


class ModelSource:
    """A model's file, bytes, proto or graph, which can be parsed again for another input case."""

    def __init__(
        self,
        source: Source,
        signature: str | None = None,
        shapes: OpenShapes | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        self._file = ModelFile.find(source) if isinstance(source, str | os.PathLike) else None
        self._source = bytes(source) if isinstance(source, bytearray | memoryview) else source
        self._signature, self._shapes, self._overrides = signature, shapes, overrides

    @property
    def is_graph(self) -> bool:
        """A graph has been built for one case already, and belongs to the caller."""
        return isinstance(self._source, BaseGraph)

    @property
    def name(self) -> str:
        return str(self._file.path) if self._file else "<bytes>"

    @property
    def data_locations(self) -> list[str]:
        """The external data files that have been asked for so far, in order."""
        return sorted(self._file.locations) if self._file else []

    def digest(self) -> str | None:
        """A hash of the file or the bytes as they are now. A proto or a graph has none."""
        if self._file:
            with self._file.reading() as file:
                return _digest(file)
        return blake3(self._source).hexdigest() if isinstance(self._source, bytes) else None

    def data_digest(self, location: str) -> str:
        if self._file is None:
            raise FileNotFoundError(location)
        with self._file.data_file(location).open("rb", buffering=0) as file:
            return _digest(file)

    def require_unchanged(self) -> None:
        if self._file:
            self._file.require_unchanged()

    def detach(self) -> None:
        """Copies whatever the caller could still change."""
        self._source, self._shapes = copy.deepcopy((self._source, self._shapes))

    def parse(self) -> ParsedModel:
        from flowengine.importers.parsing import parse

        return parse(self._file or self._source, self._signature, self._shapes, self._overrides)


def read_graph(
    source: Source, *, signature: str | None = None, shapes: OpenShapes | None = None
) -> Graph:
    """The graph of a model, before any optimisation, and without its optional inputs.

    `source` is a path, "hf://owner/repo/path", the bytes of a file, or an `onnx.ModelProto`.
    `signature` selects one of a TFLite model's signatures, and gives the inputs and outputs that
    signature's names. `shapes` replaces the shapes that the file declares for its inputs.
    """
    interface, build, _ = ModelSource(source, signature, shapes).parse()
    try:
        return build(interface.usual_case())
    except NeedsExample as error:
        advice = "fix the inputs' shapes with shapes=, or let an engine load the model itself"
        raise UnsupportedError(f"{error}: {advice}") from None


def _digest(file: BinaryIO) -> str:
    digest = blake3()
    while chunk := file.read(CHUNK):
        digest.update(chunk)
    return digest.hexdigest()
