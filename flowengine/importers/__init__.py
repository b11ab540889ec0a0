"""Reads models into graphs. A format's library is imported only when a model needs it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from flowengine.layers.graph import Graph
from flowengine.ops.errors import InputError, ModelError

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"


def read_graph(source: Source, *, signature: str | None = None) -> Graph:
    """The graph of a model, before any optimisation. The format is told by the content.

    `source` is a path, the bytes of a file, or an `onnx.ModelProto`. `signature` selects one of a
    TFLite model's signatures, and gives the inputs and outputs that signature's names.
    """
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    data = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else None
    if path is not None:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelError(f"cannot read model {str(path)!r}: {error.strerror}") from None

    if data is not None and data[4:8] == b"TFL3":
        from flowengine.importers.tflite.reader import read_model

        return read_model(data, "the data" if path is None else repr(str(path)), signature)
    if signature is not None:
        raise InputError("only TFLite models have signatures")
    if isinstance(source, Graph):
        return source

    from flowengine.importers.onnx import reader

    return reader.read_proto(source, None) if data is None else reader.read_bytes(data, path)
