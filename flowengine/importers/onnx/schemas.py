"""What the standard says about one node: whether it is valid, and its function body."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from flowengine.importers.onnx.protos import code_of
from flowengine.importers.onnx.views import DEFAULT_DOMAINS, NodeView, views_of
from flowengine.layers.text import AnyTensor
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import DType, dtype_name, require

OLDEST_OPSET = 7
# ONNX Runtime had these before the standard did, and its optimiser writes them into older models.
_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10}
# Before these opsets they were experiments with other attributes, which their converters check.
_REDESIGNED = {"MeanVarianceNormalization": 9}

# All that the standard asks about an operand: a tensor's dtype, or else whether there is one.
_Operand: TypeAlias = DType | bool


def versions_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): int(each.version) for each in imports}


def _domain(name: str) -> str:
    return "" if name in DEFAULT_DOMAINS else name


def has_body(node: NodeView) -> bool:
    """Whether the standard defines the operator in terms of others."""
    if not onnx.defs.has(node.op_type, _domain(node.domain)):
        return False
    newest: Any = onnx.defs.get_schema(node.op_type, domain=_domain(node.domain))
    return bool(newest.has_function or newest.has_context_dependent_function)


def schema_of(node: NodeView, versions: Mapping[str, int]) -> OpSchema | None:
    """None for an operator that the standard does not define, such as a vendor's own."""
    domain = _domain(node.domain)
    return _schema_in_opset(node.op_type, domain, versions.get(domain))


@functools.lru_cache(maxsize=1024)
def _schema_in_opset(operator: str, domain: str, version: int | None) -> OpSchema | None:
    if not onnx.defs.has(operator, domain):
        return None
    if version is None:
        raise ModelError(f"the model does not say which {domain or 'ONNX'} opset it uses")
    if not domain and version < _REDESIGNED.get(operator, 0):
        return None
    if not domain and version < _EARLY.get(operator, 0):
        return _schema(operator, _EARLY[operator], "")
    schema = _schema(operator, version, domain)
    # An older opset does no harm where the operator has not changed since.
    if not domain and version < OLDEST_OPSET:  # noqa: SIM102
        if schema.since_version != _schema(operator, OLDEST_OPSET, "").since_version:
            raise unsupported_opset(version)
    return schema


def unsupported_opset(version: int) -> UnsupportedError:
    usable = f"{OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}"
    return UnsupportedError(f"opset {version} is not supported: use one from {usable}")


def _schema(operator: str, version: int, domain: str) -> OpSchema:
    if not onnx.defs.has(operator, version, domain):
        raise ModelError(f"opset {version} does not have this operator")
    return onnx.defs.get_schema(operator, version, domain)


def check_node(node: NodeView, schema: OpSchema, inputs: Sequence[object]) -> None:
    """The counts of inputs and outputs, the attributes' names and kinds, and the dtypes."""
    attributes = [(name, attribute.type) for name, attribute in node.attributes.items()]
    operands = [x.dtype if isinstance(x, AnyTensor) else x is not None for x in inputs]
    _check_use(schema, tuple(attributes), len(node.outputs), *operands)


@functools.lru_cache(maxsize=1024, typed=True)  # since a model uses an operator in few ways
def _check_use(
    schema: OpSchema, attributes: tuple[tuple[str, int], ...], outputs: int, *operands: _Operand
) -> None:
    for what, count, least, most in (
        ("inputs", len(operands), schema.min_input, schema.max_input),
        ("outputs", outputs, schema.min_output, schema.max_output),
    ):
        require(count >= least, f"it needs at least {least} {what}, got {count}")
        require(count <= most, f"it takes at most {most} {what}, got {count}")
    allowed, given = schema.attributes, dict(attributes)
    for name, kind in attributes:
        if name not in allowed:
            raise UnsupportedError(f"attribute {name!r} is not one that this opset gives it")
        wanted: Any = allowed[name].type
        require(kind == int(wanted), f"attribute {name!r} must be of type {wanted.name}")
    for name, rule in allowed.items():
        require(name in given or not rule.required, f"attribute {name!r} is missing")
    _check_operands(schema.inputs, operands)


def _check_operands(
    formals: Sequence[OpSchema.FormalParameter], operands: Sequence[_Operand]
) -> None:
    firsts: dict[str, DType] = {}
    last = len(formals) - 1  # which may take any number of operands
    for position, x in dict.fromkeys((min(n, last), x) for n, x in enumerate(operands)):
        formal = formals[position]
        is_optional = formal.option == OpSchema.FormalParameterOption.Optional
        require(x is not False or is_optional, f"input {formal.name!r} is missing")
        if not isinstance(x, bool):
            kind = f"tensor({TensorProto.DataType.Name(code_of(x)).lower()})"
            require(kind in formal.types, f"input {formal.name!r} cannot be {dtype_name(x)}")
            first = firsts.setdefault(formal.type_str, x) if formal.is_homogeneous else x
            require(first == x, f"it needs operands of one dtype, got {first} and {x}")
        elif x:
            holds = any(not kind.startswith("tensor") for kind in formal.types)
            require(holds, f"input {formal.name!r} must be a tensor")


def type_of(x: object) -> TypeProto:
    if not isinstance(x, AnyTensor):
        return TypeProto()
    return onnx.helper.make_tensor_type_proto(code_of(x.dtype), x.type.shape)


def function_of(
    node: NodeView, schema: OpSchema, version: int, inputs: Sequence[object]
) -> FunctionProto | None:
    """The operator as the standard defines it in terms of others, if it does."""

    def nearest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= version), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [type_of(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            nearest(versions), node.proto.SerializeToString(), types
        )
    elif versions := schema.function_opset_versions:  # type: ignore[attr-defined]
        data = schema.get_function_with_opset_version(nearest(versions))  # type: ignore[attr-defined]
    else:
        return None
    require(bool(data), "the standard does not define it for these operands and attributes")
    function = FunctionProto.FromString(data)
    defaults = (rule.default_value for rule in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


def check_attributes(call: NodeView, function: FunctionProto) -> None:
    declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
    for name in call.attributes:
        require(name in declared, f"its function has no attribute {name!r}")


def called_nodes(function: FunctionProto, call: NodeView) -> list[NodeView]:
    """The function's nodes, with the call's attributes in place of the references to them."""
    values = {default.name: default for default in function.attribute_proto} | call.attributes
    body = FunctionProto(node=function.node)
    _substitute(views_of(body.node), values)
    return views_of(body.node)


def _substitute(nodes: Sequence[NodeView], values: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for subgraph in node.subgraphs:
            _substitute(subgraph.nodes, values)
        for attribute in [each for each in node.proto.attribute if each.ref_attr_name]:
            name, value = attribute.name, values.get(attribute.ref_attr_name)
            if value is None:
                node.proto.attribute.remove(attribute)
            else:
                attribute.CopyFrom(value)
                attribute.name = name
