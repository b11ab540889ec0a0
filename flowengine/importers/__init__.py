"""Reads models into graphs. A format's library is imported only when a model needs it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from flowengine.ops.errors import ModelError
from flowengine.ops.graph import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"


def read_graph(source: Source) -> Graph:
    """The graph of a model, before any optimisation.

    `source` is a path, the bytes of a file, or an `onnx.ModelProto`.
    """
    if isinstance(source, Graph):
        return source

    from flowengine.importers.onnx import reader

    if isinstance(source, str | os.PathLike):
        path = Path(source)
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read model {str(path)!r}: {error.strerror}") from None
        return reader.read_bytes(data, path)
    if isinstance(source, bytes | bytearray | memoryview):
        return reader.read_bytes(bytes(source), None)
    return reader.read_proto(source, None)
