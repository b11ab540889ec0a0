"""Reads a FlatBuffers table's fields by their positions in the schema.

The `tflite` package has a class for each table of the model's schema, but importing them all takes
longer than loading a model from the cache, and it has none for the metadata's schema.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import flatbuffers
import numpy as np

from flowengine.ops.errors import FlowError, ModelError
from flowengine.ops.types import Array

# What the flatbuffers library raises when an offset or a length is wrong.
PARSE_ERRORS = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_OFFSET_BYTES = 4


class Table:
    """One table. A field that is left out reads as 0, or as empty."""

    def __init__(self, data: bytes, position: int) -> None:
        self._data, self._table = data, flatbuffers.Table(data, position)

    @staticmethod
    def root(data: bytes) -> "Table":
        return Table(data, struct.unpack_from("<I", data)[0])

    def number(self, field: int, dtype: str) -> int:
        if not (offset := self._offset(field)):
            return 0
        return int(np.frombuffer(self._data, dtype, 1, self._table.Pos + offset)[0])

    def array(self, field: int, dtype: str) -> Array:
        """A read-only view of a vector of numbers."""
        start, length = self._vector(field)
        return np.frombuffer(self._data, dtype, length, start)

    def text(self, field: int) -> str:
        return self.array(field, "u1").tobytes().decode(errors="replace")

    def table(self, field: int) -> "Table | None":
        offset = self._offset(field)
        return self._at(self._table.Pos + offset) if offset else None

    def tables(self, field: int) -> list["Table"]:
        start, length = self._vector(field)
        return [self._at(start + _OFFSET_BYTES * n) for n in range(length)]

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))  # after the sizes of the vtable and the table

    def _vector(self, field: int) -> tuple[int, int]:
        offset = self._offset(field)
        return (self._table.Vector(offset), self._table.VectorLen(offset)) if offset else (0, 0)

    def _at(self, position: int) -> "Table":
        return Table(self._data, self._table.Indirect(position))


@contextmanager
def reading(problem: str) -> Iterator[None]:
    """Turns the errors of a wrong offset or length into a ModelError with this message."""
    try:
        yield
    except FlowError:
        raise
    except PARSE_ERRORS:
        raise ModelError(problem) from None
