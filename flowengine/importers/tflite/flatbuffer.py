"""Reads one subgraph of a .tflite file into plain data. All parsing, and its failures, is here."""

import functools
import inspect
import re
import struct
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
import tflite

from flowengine.ops import limits
from flowengine.ops.errors import FlowError, InputError, ModelError, UnsupportedError
from flowengine.ops.quant import Quant
from flowengine.ops.types import Array, DType, require

# What the flatbuffers library raises when an offset or a length is wrong.
PARSE_ERRORS = (struct.error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_BUILTIN_CODE_SLOT = 10


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


_TYPES, _OPERATORS, _OPTIONS = map(
    _names, (tflite.TensorType, tflite.BuiltinOperator, tflite.BuiltinOptions)
)


@dataclass(frozen=True)
class Tensor:
    """A tensor as the file declares it. `raw` holds its bytes if it is a constant."""

    name: str
    shape: tuple[int, ...]  # -1 where it is open
    type_code: int
    quant: Quant | None
    raw: bytes | memoryview
    is_variable: bool
    is_sparse: bool

    @property
    def dtype(self) -> DType:
        return dtype_of(self.type_code)

    def data(self) -> Array:
        if self.is_sparse:
            raise UnsupportedError(f"tensor {self.name!r} is sparse, which is not supported")
        expected = int(np.prod(self.shape, dtype=object)) * self.dtype.itemsize
        fits = len(self.raw) == expected and min(self.shape, default=0) >= 0
        require(fits, f"tensor {self.name!r} has {len(self.raw)} bytes, for shape {self.shape}")
        return np.frombuffer(self.raw, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Operator:
    """An operator in the file. Its inputs and outputs are positions in the subgraph's tensors."""

    kind: str  # a builtin's name, or a custom operator's
    inputs: list[int]  # -1 where one is left out
    outputs: list[int]
    options: dict[str, Any]
    defaults: dict[str, Any]


@dataclass(frozen=True)
class Subgraph:
    """A TFLite subgraph. `inputs` and `outputs` map names to positions in `tensors`."""

    tensors: list[Tensor]
    operators: list[Operator]
    inputs: dict[str, int]
    outputs: dict[str, int]


def dtype_of(code: int) -> DType:
    name = _TYPES.get(code, f"type {code}").lower()
    if not re.fullmatch(r"bool|complex64|float(16|32|64)|u?int(8|16|32|64)", name):
        raise UnsupportedError(f"tensors of {name} are not supported")
    return np.dtype(name)


def parse(data: bytes, subject: str, signature: str | None) -> Subgraph:
    try:
        return _parse(data, signature)
    except ModelError as error:
        raise ModelError(f"{subject} is a damaged TFLite model: {error}") from None
    except FlowError:
        raise
    except PARSE_ERRORS:
        problem = f"{subject} is a damaged or truncated TFLite model ({len(data)} bytes)"
        raise ModelError(problem) from None


def _parse(data: bytes, signature: str | None) -> Subgraph:
    model = tflite.Model.GetRootAs(data)
    signatures = {_text(each.SignatureKey()): each for each in _vector(model, "SignatureDefs")}
    if signature is not None and signature not in signatures:
        raise InputError(f"the model has no signature {signature!r}: it has {list(signatures)}")
    chosen = None if signature is None else signatures[signature]
    graph = _vector(model, "Subgraphs")[chosen.SubgraphIndex() if chosen else 0]

    limits.require_within(graph.OperatorsLength(), limits.NODES, "the number of nodes")
    buffers = [_contents(buffer, data) for buffer in _vector(model, "Buffers")]
    tensors = [
        _tensor(tensor, number, buffers) for number, tensor in enumerate(_vector(graph, "Tensors"))
    ]
    kinds = [_kind(code) for code in _vector(model, "OperatorCodes")]
    operators = [_operator(operator, kinds) for operator in _vector(graph, "Operators")]

    def named(side: str) -> dict[str, int]:
        if chosen:
            return {_text(entry.Name()): entry.TensorIndex() for entry in _vector(chosen, side)}
        numbers: dict[str, int] = {}
        for number in _vector(graph, side):
            name = tensors[number].name
            numbers[f"{name}:{len(numbers)}" if name in numbers else name] = number
        return numbers

    result = Subgraph(tensors, operators, named("Inputs"), named("Outputs"))
    used = [*result.inputs.values(), *result.outputs.values()]
    used += [n for op in operators for n in (*op.outputs, *(n for n in op.inputs if n != -1))]
    require(all(0 <= number < len(tensors) for number in used), "it uses a tensor that it lacks")
    return result


def _vector(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(n) for n in range(getattr(table, f"{field}Length")())]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _contents(buffer: Any, data: bytes) -> bytes | memoryview:
    if buffer.Offset() > 1:  # large models keep their weights after the flatbuffer
        return memoryview(data)[buffer.Offset() : buffer.Offset() + buffer.Size()]
    return memoryview(buffer.DataAsNumpy()) if buffer.DataLength() else b""


def _tensor(tensor: Any, number: int, buffers: list[bytes | memoryview]) -> Tensor:
    raw = buffers[tensor.Buffer()]
    shape = (not raw and _vector(tensor, "ShapeSignature")) or _vector(tensor, "Shape")
    quant = None
    if _TYPES.get(tensor.Type(), "").lstrip("U").startswith("INT") and tensor.Quantization():
        quant = _quant(tensor.Quantization(), len(shape))
    name = _text(tensor.Name()) or f"tensor{number}"
    return Tensor(
        name, tuple(shape), tensor.Type(), quant, raw, tensor.IsVariable(), bool(tensor.Sparsity())
    )


def _quant(parameters: Any, rank: int) -> Quant | None:
    scales = parameters.ScaleAsNumpy() if parameters.ScaleLength() else np.zeros(0)
    zero_points = (
        set(parameters.ZeroPointAsNumpy().tolist()) if parameters.ZeroPointLength() else {0}
    )
    if parameters.DetailsType() or len(zero_points) > 1:
        raise UnsupportedError(
            "blocked quantization, or a zero point for each slice, is not supported"
        )
    if not scales.any():
        return None
    if len(scales) == 1:
        return Quant(scales[0], *zero_points)
    # A dead channel may have scale 0, and old converters gave a bias the axis of its weights.
    scales = np.where(scales == 0, np.finfo("f").tiny, scales)
    return Quant(scales, zero_points.pop(), parameters.QuantizedDimension() if rank > 1 else 0)


def _kind(code: Any) -> str:
    """The larger of two fields counts. The package's own accessor would miss the newer one."""
    newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, flatbuffers.number_types.Int32Flags)
    number = max(code.DeprecatedBuiltinCode(), newer)
    name = _OPERATORS.get(number, f"builtin operator {number}")
    return _text(code.CustomCode()) if name == "CUSTOM" else name


def _operator(operator: Any, kinds: list[str]) -> Operator:
    options: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    table, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
    if table is not None and kind != "NONE":
        options, defaults = _fields(kind, table.Bytes, table.Pos), _defaults(kind)
    elif operator.CustomOptionsLength():
        options = {"custom": operator.CustomOptionsAsNumpy().tobytes()}
    inputs, outputs = _vector(operator, "Inputs"), _vector(operator, "Outputs")
    return Operator(kinds[operator.OpcodeIndex()], inputs, outputs, options, defaults)


def _fields(kind: str, data: bytes | bytearray, position: int) -> dict[str, Any]:
    """Every field of an options table, by its name in snake case."""
    table = getattr(tflite, kind)()
    table.Init(data, position)
    fields = {}
    for name, method in vars(type(table)).items():
        if inspect.isfunction(method) and not re.search("^Init$|AsNumpy$|Length$|IsNone$", name):
            value = _vector(table, name) if hasattr(table, f"{name}Length") else method(table)
            fields[re.sub("(?<=.)([A-Z])", r"_\1", name).lower()] = value
    return fields


@functools.cache
def _defaults(kind: str) -> dict[str, Any]:
    builder = flatbuffers.Builder()
    builder.StartObject(0)
    builder.Finish(builder.EndObject())
    empty = builder.Output()
    return _fields(kind, empty, int.from_bytes(empty[:4], "little"))
