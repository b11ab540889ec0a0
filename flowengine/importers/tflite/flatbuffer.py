"""Reads the subgraphs that a .tflite file is to run, with their operators, into plain data."""

import functools
import inspect
import math
import re
from typing import Any

import flatbuffers
import numpy as np
import tflite

from flowengine.importers.tflite.model import Model, Operator, Subgraph, Tensor
from flowengine.importers.tflite.names import end_names, tensor_name
from flowengine.importers.tflite.outline import truncated, type_name
from flowengine.importers.tflite.sparsity import Level, Sparsity
from flowengine.importers.tflite.tables import reading
from flowengine.ops import limits
from flowengine.ops.errors import InputError, ModelError, UnsupportedError
from flowengine.ops.quant import Quant
from flowengine.ops.types import INT64, Array, require

_BUILTIN_CODE_SLOT = 10


def _names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


# The addition is newer than the schema that the tflite package is made from.
_OPERATORS = {209: "STABLEHLO_CASE"} | _names(tflite.BuiltinOperator)
_OPTIONS, _MORE_OPTIONS, _INDEX_VECTORS = map(
    _names, (tflite.BuiltinOptions, tflite.BuiltinOptions2, tflite.SparseIndexVector)
)


def parse(data: bytes, subject: str, signature: str | None) -> Model:
    with reading(truncated(subject, data)):
        try:
            return _parse(data, signature)
        except ModelError as error:
            raise ModelError(f"{subject} is a damaged TFLite model: {error}") from None


def _parse(data: bytes, signature: str | None) -> Model:
    model = tflite.Model.GetRootAs(data)
    signatures = {_text(each.SignatureKey()): each for each in _vector(model, "SignatureDefs")}
    if signature is not None and signature not in signatures:
        raise InputError(f"the model has no signature {signature!r}: it has {list(signatures)}")
    chosen = None if signature is None else signatures[signature]
    graphs = _vector(model, "Subgraphs")
    buffers = [_contents(buffer, data) for buffer in _vector(model, "Buffers")]
    codes = [(_kind(code), code.Version()) for code in _vector(model, "OperatorCodes")]
    subgraphs: dict[int, Subgraph] = {}
    counts: dict[tuple[int, int], int] = {}

    def visit(number: int, callers: tuple[int, ...]) -> int:
        """Reads a subgraph and those that it runs. It counts the nodes, with each call's too."""
        require(0 <= number < len(graphs), f"it uses subgraph {number}, and has {len(graphs)}")
        require(number not in callers, f"subgraph {number} runs itself")
        limits.require_within(len(callers), limits.DEPTH, "the depth of subgraphs")
        if number not in subgraphs:
            subgraphs[number] = _subgraph(
                number, graphs[number], None if callers else chosen, buffers, codes
            )
        if (call := (number, len(callers))) not in counts:
            operators = subgraphs[number].operators
            inner = (visit(n, (*callers, number)) for each in operators for n in each.callees)
            counts[call] = len(operators) + sum(inner)
            limits.require_within(counts[call], limits.NODES, "the number of nodes")
        return counts[call]

    main = chosen.SubgraphIndex() if chosen else 0
    visit(main, ())
    sparse = (tensor for each in subgraphs.values() for tensor in each.tensors if tensor.sparsity)
    nbytes = sum(abs(math.prod(tensor.shape)) * tensor.dtype.itemsize for tensor in sparse)
    limits.require_within(nbytes, limits.SPARSE_BYTES, "the sparse tensors' dense size in bytes")
    return Model(subgraphs[main], subgraphs)


def _subgraph(
    number: int,
    graph: Any,
    signature: Any,
    buffers: list[bytes | memoryview],
    codes: list[tuple[str, int]],
) -> Subgraph:
    limits.require_within(graph.OperatorsLength(), limits.NODES, "the number of nodes")
    tensors = [_tensor(tensor, n, buffers) for n, tensor in enumerate(_vector(graph, "Tensors"))]
    operators = [_operator(operator, codes) for operator in _vector(graph, "Operators")]

    def named(side: str) -> list[tuple[str, int]]:
        if signature:
            return [(_text(each.Name()), each.TensorIndex()) for each in _vector(signature, side)]
        numbers = _vector(graph, side)
        return list(zip(end_names([tensors[n].name for n in numbers]), numbers, strict=True))

    result = Subgraph(number, tensors, operators, named("Inputs"), named("Outputs"))
    used = [n for _, n in result.inputs + result.outputs]
    used += [n for op in operators for n in (*op.outputs, *(n for n in op.inputs if n != -1))]
    used += [n for op in operators for n in op.intermediates]
    require(all(0 <= n < len(tensors) for n in used), "it uses a tensor that it lacks")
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
    raw, kind = buffers[tensor.Buffer()], type_name(tensor.Type())
    sparsity = tensor.Sparsity() and _sparsity(tensor.Sparsity())
    is_constant = raw or sparsity or tensor.IsVariable()
    shape = (not is_constant and _vector(tensor, "ShapeSignature")) or _vector(tensor, "Shape")
    quant = None
    if kind.lstrip("u").startswith("int") and tensor.Quantization():
        quant = _quant(tensor.Quantization(), len(shape))
    name = tensor_name(_text(tensor.Name()), number)
    return Tensor(name, tuple(shape), kind, quant, raw, tensor.IsVariable(), sparsity)


def _sparsity(parameters: Any) -> Sparsity:
    def level(each: Any) -> Level:
        if each.Format() == tflite.DimensionType.DENSE:
            return Level(each.DenseSize())
        require(each.Format() == tflite.DimensionType.SPARSE_CSR, "a sparse format is unknown")
        segments = _indices(each.ArraySegmentsType(), each.ArraySegments())
        return Level(
            each.DenseSize(), segments, _indices(each.ArrayIndicesType(), each.ArrayIndices())
        )

    levels = list(map(level, _vector(parameters, "DimMetadata")))
    return Sparsity(_vector(parameters, "TraversalOrder"), _vector(parameters, "BlockMap"), levels)


def _indices(kind: int, table: Any) -> Array:
    require(bool(kind and table), "a sparse tensor lacks its segments or its indices")
    vector = getattr(tflite, _INDEX_VECTORS[kind])()
    vector.Init(table.Bytes, table.Pos)
    return np.asarray(vector.ValuesAsNumpy() if vector.ValuesLength() else (), INT64)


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


def _operator(operator: Any, codes: list[tuple[str, int]]) -> Operator:
    options: dict[str, Any] = {}
    defaults: dict[str, Any] = {}
    table, kind = operator.BuiltinOptions(), _OPTIONS.get(operator.BuiltinOptionsType(), "NONE")
    if kind == "NONE":  # the newer operators have their options in a second field
        table = operator.BuiltinOptions2()
        kind = _MORE_OPTIONS.get(operator.BuiltinOptions2Type(), "NONE")
    if table is not None and kind != "NONE":
        options, defaults = _fields(kind, table.Bytes, table.Pos), _defaults(kind)
    elif operator.CustomOptionsLength():
        options = {"custom": operator.CustomOptionsAsNumpy().tobytes()}
    inputs, outputs = _vector(operator, "Inputs"), _vector(operator, "Outputs")
    intermediates = _vector(operator, "Intermediates")
    name, version = codes[operator.OpcodeIndex()]
    return Operator(name, version, inputs, outputs, options, defaults, intermediates)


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
