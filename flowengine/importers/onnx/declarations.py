"""Reads the types that an ONNX model declares for its inputs and outputs."""

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto

from flowengine.importers.interface import Header, Interface, axis_size
from flowengine.importers.onnx.protos import element_type
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.sizes import Dim, Size
from flowengine.ops.types import TensorType, require
from flowengine.ops.value_types import (
    MapType,
    OptionalType,
    RecordsType,
    SequenceType,
    Tensorlike,
    UnrankedType,
    ValueType,
)

_FIRST_WITH_DEFAULTS = 4  # before this IR version, every weight had to be listed as an input


def interface_of(model: ModelProto) -> Interface:
    """An input that has an initializer is optional, and the initializer is its default."""
    graph = model.graph
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    defaults = {tensor.name: tensor for tensor in (*graph.initializer, *sparse)}
    inputs: dict[str, ValueType] = {}
    optional: dict[str, ValueType] = {}
    for info in graph.input:
        if info.name not in defaults:
            require(info.name not in inputs | optional, f"there are two inputs named {info.name!r}")
            kind = _input_type(info)
            (optional if isinstance(kind, OptionalType) else inputs)[info.name] = kind
        elif model.ir_version >= _FIRST_WITH_DEFAULTS:
            optional[info.name] = _tensor_type(info.name, info.type, defaults[info.name].data_type)
    outputs = {y.name: _declared("output", y) for y in graph.output}
    return Interface(inputs, optional, outputs, header=_header(model))


def _header(model: ModelProto) -> Header:
    graph, shapes = model.graph, dict[str, list[int | str | None]]()
    for info in *graph.input, *graph.output:
        kind = (
            info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
        )
        dims = kind.tensor_type.shape.dim
        shape = [n.dim_value if n.dim_value > 0 else n.dim_param or None for n in dims]
        shapes.setdefault(info.name, shape)
    return Header(
        model.producer_name,
        graph.name,
        graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else None,
        {entry.key: entry.value for entry in model.metadata_props},
        shapes,
    )


def _input_type(info: ValueInfoProto) -> ValueType:
    kind = _declared("input", info)
    if isinstance(kind, RecordsType):
        raise UnsupportedError(f"input {info.name!r} is a sequence of maps, which is not supported")
    content = kind.content if isinstance(kind, OptionalType) else kind
    is_untyped = isinstance(content, UnrankedType) and content.dtype is None
    require(not is_untyped, f"input {info.name!r} has no element type")
    return kind


def _declared(side: str, info: ValueInfoProto) -> ValueType:
    try:
        return value_type(info.name, info.type)
    except UnsupportedError as error:
        raise UnsupportedError(f"{side} {info.name!r}: {error}") from None


def value_type(name: str, proto: TypeProto) -> ValueType:
    """`name` is the value's, after which its unnamed open axes are named."""
    match proto.WhichOneof("value"):
        case None | "tensor_type":
            return _tensor_type(name, proto)
        case "sequence_type":
            item = value_type(name, proto.sequence_type.elem_type)
            if isinstance(item, MapType):
                return RecordsType(item)
            if isinstance(item, Tensorlike):
                return SequenceType(
                    element_type(proto.sequence_type.elem_type.tensor_type.elem_type)
                )
        case "optional_type":
            content = value_type(name, proto.optional_type.elem_type)
            if isinstance(content, Tensorlike | SequenceType):
                return OptionalType(content)
        case "map_type" if proto.map_type.value_type.HasField("tensor_type"):
            values = proto.map_type.value_type.tensor_type.elem_type
            return MapType(element_type(proto.map_type.key_type), element_type(values))
    kind = str(proto.WhichOneof("value")).removesuffix("_type").replace("_", " ")
    raise UnsupportedError(f"this kind of {kind} is not supported")


def _tensor_type(name: str, proto: TypeProto, default: int = TensorProto.UNDEFINED) -> Tensorlike:
    tensor = proto.tensor_type
    dtype = element_type(code) if (code := tensor.elem_type or default) else None
    if dtype is None or not tensor.HasField("shape"):
        return UnrankedType(dtype)
    dims: list[Dim] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            dims.append(dim.dim_value)
        else:
            unnamed = dim.dim_param in ("", "?", "None", "-1")
            dims.append(axis_size(name, axis) if unnamed else Size.named(str(dim.dim_param)))
    return TensorType(dtype, tuple(dims))
