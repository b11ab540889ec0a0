"""Parses an ONNX file without its weights, which are read later, each into its own array.

protobuf would hold the file's bytes, a parsed copy of them, and a third copy of each tensor that is
asked for. So this walks its wire format just far enough to find the large `raw_data` fields, and
puts a short *ticket* in the place of each. protobuf parses what remains. Whatever the walk does not
understand stays as it is, so it is protobuf alone that decides whether a file is damaged.
"""

import io
import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import BinaryIO, NamedTuple, cast

import numpy as np
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from flowengine.importers.file_kinds import HEAD, not_a_model
from flowengine.importers.sources import ModelFile, subject_of
from flowengine.ops import limits
from flowengine.ops.types import Array, require

# For each kind of message, the fields that lead to tensors' data, and what they hold.
_PATHS: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {
        GraphProto.NODE_FIELD_NUMBER: NodeProto,
        GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto,
    },
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {
        AttributeProto.T_FIELD_NUMBER: TensorProto,
        AttributeProto.G_FIELD_NUMBER: GraphProto,
    },
    TensorProto: {TensorProto.RAW_DATA_FIELD_NUMBER: bytes},
}
_VARINT, _COUNTED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}  # of the other wire types that ONNX uses

_LARGE = 1 << 14  # bytes. A smaller field is quicker to copy than to read by itself
_WINDOW = 1 << 13  # the bytes that are read at a time, to find where fields start
_LONGEST_HEADER = 15  # a tag, and a number of 64 bits
_DEEPEST = 4 * limits.DEPTH  # of messages. A subgraph lies three below the graph around it
# A message with more fields is a list of numbers or strings, which Python would be slow to walk.
_MOST_FIELDS = 64
_MOST_FIELDS_OF_A_GRAPH = 4 * limits.NODES


class TensorData:
    """The bytes of a model's tensors. `source` is what the model is parsed from, if anything."""

    def __init__(self, source: ModelFile | bytes | None) -> None:
        self._source = source
        self._places: dict[bytes, tuple[int, int]] = {}  # the start and the end, by ticket
        self._given: dict[bytes, Array] = {}  # in place of the model's own, by ticket

    @property
    def file(self) -> ModelFile | None:
        """External data lies beside it."""
        return self._source if isinstance(self._source, ModelFile) else None

    def ticket_for(self, start: int, end: int) -> bytes:
        """It is random, so no file can hold one of its own."""
        ticket = os.urandom(16)
        self._places[ticket] = start, end
        return ticket

    def ticket_for_array(self, array: Array) -> bytes:
        """For an array that the caller supplies, and that is not to be copied."""
        ticket = os.urandom(16)
        self._given[ticket] = array
        return ticket

    def given(self, tensor: TensorProto) -> Array | None:
        """The caller's array, if the tensor has the ticket for one."""
        return self._given.get(tensor.raw_data) if self._given else None

    def raw_data(self, tensor: TensorProto) -> bytes | memoryview:
        """A large tensor's is read from the file now, or is a view of the model's bytes."""
        data: bytes = tensor.raw_data
        if not self._places or data not in self._places:
            return data
        start, end = self._places[data]
        if isinstance(self._source, bytes):
            return memoryview(self._source)[start:end]
        assert self._source is not None
        buffer = np.empty(end - start, np.uint8).data
        with self._source.reading() as file:
            file.seek(start)
            _fill(buffer, file)
        return buffer


def parse(source: ModelFile | bytes) -> tuple[ModelProto, TensorData]:
    """The tensors' `raw_data` may be tickets, so it must be read through the `TensorData`."""
    data = TensorData(source)
    opened = nullcontext(io.BytesIO(source)) if isinstance(source, bytes) else source.reading()
    with opened as file:
        head, size = file.read(HEAD), file.seek(0, os.SEEK_END)
        remainder = _Cutter(file, data).without_weights(ModelProto, 0, size, depth=0)
    with suppress(DecodeError):
        model = ModelProto.FromString(remainder)
        if model.HasField("graph") and model.opset_import:
            return model, data
    raise not_a_model(head, size, subject_of(data.file))


class _Field(NamedTuple):
    """A field that holds bytes or a message, and its offsets in the file."""

    number: int
    start: int  # of its tag
    content: int
    end: int


class _Cutter:
    """Copies the messages of a file, with tickets in place of their large tensors' data."""

    def __init__(self, file: BinaryIO, data: TensorData) -> None:
        self._file, self._data = file, data

    def without_weights(self, kind: type, start: int, end: int, depth: int) -> bytes:
        if kind is bytes:
            return self._data.ticket_for(start, end)
        most = _MOST_FIELDS_OF_A_GRAPH if kind is GraphProto else _MOST_FIELDS
        pieces: list[bytes | bytearray] = []
        for field in self._large_fields(start, end, most if depth < _DEEPEST else 0):
            if inner := _PATHS[kind].get(field.number):
                content = self.without_weights(inner, field.content, field.end, depth + 1)
                header = _encoded(field.number << 3 | _COUNTED) + _encoded(len(content))
                pieces += [self._read(start, field.start), header, content]
                start = field.end
        return b"".join([*pieces, self._read(start, end)])

    def _large_fields(self, position: int, end: int, most: int) -> Iterator[_Field]:
        """Among the first `most` fields of a message. It stops at one that is not well formed."""
        window, base = bytearray(), position
        for _ in range(most):
            if position >= end:
                return
            if position + _LONGEST_HEADER > base + len(window):
                window, base = self._read(position, min(position + _WINDOW, end)), position
            try:
                tag, offset = _decoded(window, position - base, 5)
                if tag & 7 == _COUNTED:
                    length, offset = _decoded(window, offset, 5)
                elif tag & 7 == _VARINT:
                    length, offset = 0, _decoded(window, offset, 10)[1]
                else:
                    length = _FIXED_BYTES[tag & 7]
            except LookupError:
                return
            start, position = position, base + offset + length
            if length >= _LARGE and position <= end:
                yield _Field(tag >> 3, start, base + offset, position)

    def _read(self, start: int, end: int) -> bytearray:
        buffer = bytearray(end - start)
        self._file.seek(start)
        _fill(memoryview(buffer), self._file)
        return buffer


def _fill(buffer: memoryview, file: BinaryIO) -> None:
    """The system may give less than is asked for, and never gives more than 2 GB at once."""
    while buffer:
        count = cast(io.RawIOBase, file).readinto(buffer)
        require(bool(count), "the model's file was cut short while it was being read")
        buffer = buffer[count:]


def _decoded(data: bytearray, offset: int, most_bytes: int) -> tuple[int, int]:
    """A varint, and the offset after it. Raises IndexError if it does not end in time."""
    if (number := data[offset]) < 0x80:
        return number, offset + 1
    number &= 0x7F
    for place in range(1, most_bytes):
        byte = data[offset + place]
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, offset + place + 1
    raise IndexError("a varint is too long")


def _encoded(number: int) -> bytes:
    """As a varint: seven bits to a byte, the lowest first, with the top bit set if more follow."""
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
    )
