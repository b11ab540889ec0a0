"""What a TFLite file declares: its signatures, and its subgraphs' tensors, exactly as written.

Nothing here converts or checks operators, and a tensor is read only when it is asked for.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flowengine.importers.tflite.sparsity import Level, Sparsity
from flowengine.importers.tflite.tables import Table, reading
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.types import Array, require

# The schema's TensorType, in order.
TYPE_NAMES = (
    *("float32", "float16", "int32", "uint8", "int64", "string", "bool", "int16", "complex64"),
    *("int8", "float64", "complex128", "uint64", "resource", "variant", "uint32", "uint16", "int4"),
    *("bfloat16", "int2", "uint4", "float8_e4m3fn", "float8_e5m2"),
)
_INDEX_DTYPES = {1: "<i4", 2: "<u2", 3: "u1"}  # by SparseIndexVector


def type_name(code: int) -> str:
    return TYPE_NAMES[code] if 0 <= code < len(TYPE_NAMES) else f"type {code}"


def truncated(subject: str, data: bytes) -> str:
    """The message for a file that has a wrong offset or length."""
    return f"{subject} is a damaged or truncated TFLite model ({len(data)} bytes)"


class SignatureDef(NamedTuple):
    """A named entry point: a subgraph, and names for the numbers of its inputs and outputs."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True)
class DeclaredTensor:
    """A tensor's fields in the file. `raw` holds its bytes if it is a constant."""

    name: str
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]  # with -1 for an open axis, or empty if the file has none
    type_name: str
    scales: Array
    zero_points: Array
    quantized_axis: int
    is_variable: bool
    sparsity: Sparsity | None
    raw: Array


class _Contents:
    """The bytes that an outline shares with its subgraphs. `subject` names the file in errors."""

    def __init__(self, data: bytes, subject: str) -> None:
        self.data, self.subject = data, subject
        self.damage = truncated(subject, data)
        with self.reading():
            self.model = Table.root(data)
            self._buffers = self.model.tables(4)

    def buffer(self, number: int) -> Array:
        buffer = self._buffers[number]
        if (offset := buffer.number(1, "<u8")) > 1:  # large models keep it after the flatbuffer
            return np.frombuffer(self.data, "u1", buffer.number(2, "<u8"), offset)
        return buffer.array(0, "u1")

    def reading(self) -> AbstractContextManager[None]:
        return reading(self.damage)


class Outline:
    """One file's declarations. `subject` names the file in errors."""

    def __init__(self, data: bytes, subject: str) -> None:
        self.data = data
        self._file = file = _Contents(data, subject)
        with file.reading():
            self.subgraphs = [SubgraphOutline(file, each) for each in file.model.tables(2)]
        require(bool(self.subgraphs), file.damage)

    @cached_property
    def signatures(self) -> dict[str, SignatureDef]:
        with self._file.reading():
            found = {each.text(2): _signature(each) for each in self._file.model.tables(7)}
            for subgraph, inputs, outputs in found.values():
                self.subgraphs[subgraph].require_tensors([*inputs.values(), *outputs.values()])
        return found

    def metadata(self, name: str) -> bytes | None:
        """The contents of one of the file's named metadata buffers."""
        with self._file.reading():
            for entry in self._file.model.tables(6):
                if entry.text(0) == name:
                    return self._file.buffer(entry.number(1, "<u4")).tobytes()
        return None


class SubgraphOutline:
    """One subgraph, whose tensors have the numbers from 0 up to `size`."""

    def __init__(self, file: _Contents, table: Table) -> None:
        self._file, self._table, self._tensors = file, table, table.tables(0)
        self._read: dict[int, DeclaredTensor] = {}
        self.size = len(self._tensors)
        self.inputs: list[int] = table.array(1, "<i4").tolist()
        self.outputs: list[int] = table.array(2, "<i4").tolist()
        self.require_tensors(self.inputs + self.outputs)

    def tensor(self, number: int) -> DeclaredTensor:
        if number not in self._read:
            with self._file.reading():
                self._read[number] = self._tensor(self._tensors[number])
        return self._read[number]

    def results(self) -> list[int]:
        """The tensors that its operators write."""
        with self._file.reading():
            numbers = [n for each in self._table.tables(3) for n in each.array(2, "<i4").tolist()]
        self.require_tensors(numbers)
        return numbers

    def require_tensors(self, numbers: Sequence[int]) -> None:
        problem = f"{self._file.subject} is a damaged TFLite model: it uses a tensor that it lacks"
        require(all(0 <= n < self.size for n in numbers), problem)

    def _tensor(self, tensor: Table) -> DeclaredTensor:
        quant, sparsity = tensor.table(4), tensor.table(6)
        if quant and quant.number(4, "u1"):
            raise UnsupportedError(f"tensor {tensor.text(3)!r} has blocked or custom quantization")
        return DeclaredTensor(
            name=tensor.text(3),
            shape=tuple(tensor.array(0, "<i4").tolist()),
            shape_signature=tuple(tensor.array(7, "<i4").tolist()),
            type_name=type_name(tensor.number(1, "i1")),
            scales=quant.array(2, "<f4") if quant else np.zeros(0, "f4"),
            zero_points=quant.array(3, "<i8") if quant else np.zeros(0, "i8"),
            quantized_axis=quant.number(6, "<i4") if quant else 0,
            is_variable=bool(tensor.number(5, "u1")),
            sparsity=_sparsity(sparsity) if sparsity else None,
            raw=self._file.buffer(tensor.number(2, "<u4")),
        )


def _signature(table: Table) -> SignatureDef:
    inputs, outputs = (
        {each.text(0): each.number(1, "<u4") for each in table.tables(side)} for side in (0, 1)
    )
    return SignatureDef(table.number(4, "<u4"), inputs, outputs)


def _sparsity(table: Table) -> Sparsity:
    def indices(level: Table, field: int) -> Array:
        """A union, which takes one field for its type and the next for its table."""
        if (vector := level.table(field + 1)) is None:
            raise LookupError(field)
        return vector.array(0, _INDEX_DTYPES[level.number(field, "u1")])

    def level(each: Table) -> Level:
        size, is_compressed = each.number(1, "<i4"), each.number(0, "i1")
        return Level(size, indices(each, 2), indices(each, 4)) if is_compressed else Level(size)

    order, block_map = (table.array(field, "<i4").tolist() for field in (0, 1))
    return Sparsity(order, block_map, list(map(level, table.tables(2))))
