"""Reads models into graphs. A format's library is imported only when a model needs it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from flowengine.importers.sources import ModelFile, subject_of
from flowengine.layers.graph import Graph
from flowengine.ops.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

Source: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto | Graph"


def read_graph(source: Source, *, signature: str | None = None) -> Graph:
    """The graph of a model, before any optimisation. The format is told by the content.

    `source` is a path, "hf://owner/repo/path", the bytes of a file, or an `onnx.ModelProto`.
    `signature` selects one of a TFLite model's signatures, and gives the inputs and outputs that
    signature's names.
    """
    file = ModelFile.find(source) if isinstance(source, str | os.PathLike) else None
    data = bytes(source) if isinstance(source, bytes | bytearray | memoryview) else None
    if file is not None:
        data = file.read()

    if data is not None and data[4:8] == b"TFL3":
        from flowengine.importers.tflite.reader import read_model

        return read_model(data, subject_of(file), signature, {})
    if isinstance(source, Graph) and signature is None:
        return source

    from flowengine.importers.onnx import reader

    proto = source if data is None else reader.parse(data, file)
    if signature is not None:
        raise InputError("only TFLite models have signatures")
    return reader.read_proto(proto, file)
