"""A TFLite model as plain data: its subgraphs, and their tensors and operators."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowengine.importers.tflite.sparsity import Sparsity
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.quant import Quant
from flowengine.ops.types import Array, DType, require

# Integers that share a byte, the first in its lowest bits. Constants of them are read as int8.
_PACKED_BITS = {"int4": 4, "int2": 2}


@dataclass(frozen=True)
class Tensor:
    """A tensor as the file declares it. `raw` holds its bytes if it is a constant.

    Only the shape of a constant, a variable or an input counts. Any other follows from those.
    """

    name: str
    shape: tuple[int, ...]  # -1 where it is open
    type_name: str
    quant: Quant | None
    raw: bytes | memoryview
    is_variable: bool
    sparsity: Sparsity | None

    @property
    def is_constant(self) -> bool:
        return bool(self.raw or self.sparsity) or 0 in self.shape

    @property
    def is_handle(self) -> bool:
        """Whether it refers to a resource variable. It then holds no data of its own."""
        return self.type_name == "resource"

    @property
    def dtype(self) -> DType:
        if self.type_name in _PACKED_BITS and self.is_constant:
            return np.dtype("int8")
        if not re.fullmatch(r"bool|complex64|float(16|32|64)|u?int(8|16|32|64)", self.type_name):
            raise UnsupportedError(f"tensors of {self.type_name} are not supported")
        return np.dtype(self.type_name)

    @functools.cached_property
    def data(self) -> Array:
        """A constant's elements, dense and read-only."""
        require(min(self.shape, default=0) >= 0, f"tensor {self.name!r} has shape {self.shape}")
        bits = _PACKED_BITS.get(self.type_name, 8 * self.dtype.itemsize)
        count = 8 * len(self.raw) // bits if self.sparsity else math.prod(self.shape)
        fits = len(self.raw) == (count * bits + 7) // 8
        require(fits, f"tensor {self.name!r} has {len(self.raw)} bytes, for shape {self.shape}")
        data = np.frombuffer(self.raw, self.dtype)
        if bits < 8:
            shifts = np.arange(8 - bits, -1, -bits, dtype=np.int8)
            data = (data[:, None] << shifts >> 8 - bits).ravel()[:count]
        try:
            data = self.sparsity.dense(data, self.shape) if self.sparsity else data
        except ModelError as error:
            raise ModelError(f"sparse tensor {self.name!r} is damaged: {error}") from None
        data.flags.writeable = False
        return data.reshape(self.shape)


@dataclass(frozen=True)
class Operator:
    """An operator in the file. Its inputs and outputs are positions in the subgraph's tensors."""

    kind: str  # a builtin's name, or a custom operator's
    version: int
    inputs: list[int]  # -1 where one is left out
    outputs: list[int]
    options: dict[str, Any]
    defaults: dict[str, Any]
    intermediates: list[int]  # tensors that only tell how an integer LSTM scales its inner results

    @property
    def callees(self) -> list[int]:
        """The numbers of the subgraphs that it runs."""
        return [n for option, n in self.options.items() if option.endswith("_subgraph_index")]


@dataclass(frozen=True)
class Subgraph:
    """A TFLite subgraph. `inputs` and `outputs` have names, and positions in `tensors`."""

    number: int
    tensors: list[Tensor]
    operators: list[Operator]
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]

    def name_of(self, operator: Operator) -> str:
        return self.tensors[operator.outputs[0]].name if operator.outputs else operator.kind


@dataclass(frozen=True)
class Model:
    """The subgraph that is to be run, and by their numbers all those that it needs."""

    main: Subgraph
    subgraphs: Mapping[int, Subgraph]  # the main one too
