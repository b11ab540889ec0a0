"""What the standard says about one node: whether it is valid, and its function body."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, TypeProto
from onnx.defs import OpSchema

from flowengine.importers.onnx.protos import code_of
from flowengine.importers.onnx.structure import DEFAULT_DOMAINS, subgraphs_of
from flowengine.layers.text import AnyTensor
from flowengine.ops.errors import ModelError, UnsupportedError
from flowengine.ops.types import dtype_name, require

OLDEST_OPSET = 7
# ONNX Runtime had these before the standard did, and its optimiser writes them into older models.
_EARLY = {"LayerNormalization": 17, "ThresholdedRelu": 10}
# Before these opsets they were experiments with other attributes, which their converters check.
_REDESIGNED = {"MeanVarianceNormalization": 9}


def versions_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): int(each.version) for each in imports}


def _domain(name: str) -> str:
    return "" if name in DEFAULT_DOMAINS else name


def is_standard(node: NodeProto) -> bool:
    return bool(onnx.defs.has(node.op_type, _domain(node.domain)))


def has_body(node: NodeProto) -> bool:
    """Whether the standard defines the operator in terms of others."""
    if not is_standard(node):
        return False
    newest: Any = onnx.defs.get_schema(node.op_type, domain=_domain(node.domain))
    return bool(newest.has_function or newest.has_context_dependent_function)


def schema_of(node: NodeProto, versions: Mapping[str, int]) -> OpSchema | None:
    """None for an operator that the standard does not define, such as a vendor's own."""
    domain = _domain(node.domain)
    if not is_standard(node):
        return None
    require(domain in versions, f"the model does not say which {domain or 'ONNX'} opset it uses")
    if not domain and versions[""] < _REDESIGNED.get(node.op_type, 0):
        return None
    if not domain and versions[""] < _EARLY.get(node.op_type, 0):
        return _schema(node.op_type, _EARLY[node.op_type], "")
    schema = _schema(node.op_type, versions[domain], domain)
    # An older opset does no harm where the operator has not changed since.
    if not domain and versions[""] < OLDEST_OPSET:  # noqa: SIM102
        if schema.since_version != _schema(node.op_type, OLDEST_OPSET, "").since_version:
            raise unsupported_opset(versions[""])
    return schema


def unsupported_opset(version: int) -> UnsupportedError:
    usable = f"{OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}"
    return UnsupportedError(f"opset {version} is not supported: use one from {usable}")


@functools.cache
def _schema(operator: str, version: int, domain: str) -> OpSchema:
    if not onnx.defs.has(operator, version, domain):
        raise ModelError(f"opset {version} does not have this operator")
    return onnx.defs.get_schema(operator, version, domain)


def without_notes(node: NodeProto) -> NodeProto:
    """An attribute whose name starts with two underscores is a tool's note, and means nothing."""
    notes = [n for n, attribute in enumerate(node.attribute) if attribute.name[:2] == "__"]
    if notes:
        node = copy.deepcopy(node)
    for number in reversed(notes):
        del node.attribute[number]
    return node


def check_node(node: NodeProto, schema: OpSchema, inputs: Sequence[object]) -> None:
    """The counts of inputs and outputs, the attributes' names and kinds, and the dtypes."""
    for what, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        require(count >= least, f"it needs at least {least} {what}, got {count}")
        require(count <= most, f"it takes at most {most} {what}, got {count}")
    allowed, given = schema.attributes, {attribute.name: attribute for attribute in node.attribute}
    for name, attribute in given.items():
        if name not in allowed:
            raise UnsupportedError(f"attribute {name!r} is not one that this opset gives it")
        wanted: Any = allowed[name].type
        require(attribute.type == int(wanted), f"attribute {name!r} must be of type {wanted.name}")
    for name, rule in allowed.items():
        require(name in given or not rule.required, f"attribute {name!r} is missing")

    formals, firsts = schema.inputs, dict[str, AnyTensor]()
    for position, x in enumerate(inputs):
        formal = formals[min(position, len(formals) - 1)]
        is_optional = formal.option == OpSchema.FormalParameterOption.Optional
        require(x is not None or is_optional, f"input {formal.name!r} is missing")
        if isinstance(x, AnyTensor):
            kind = f"tensor({TensorProto.DataType.Name(code_of(x.dtype)).lower()})"
            require(kind in formal.types, f"input {formal.name!r} cannot be {dtype_name(x.dtype)}")
            first = firsts.setdefault(formal.type_str, x) if formal.is_homogeneous else x
            problem = f"it needs operands of one dtype, got {first.dtype} and {x.dtype}"
            require(first.dtype == x.dtype, problem)
        elif x is not None:
            holds = any(not kind.startswith("tensor") for kind in formal.types)
            require(holds, f"input {formal.name!r} must be a tensor")


def type_of(x: object) -> TypeProto:
    if not isinstance(x, AnyTensor):
        return TypeProto()
    return onnx.helper.make_tensor_type_proto(code_of(x.dtype), x.type.shape)


def function_of(
    node: NodeProto, schema: OpSchema, version: int, inputs: Sequence[object]
) -> FunctionProto | None:
    """The operator as the standard defines it in terms of others, if it does."""

    def nearest(versions: Sequence[int]) -> int:
        return max((each for each in versions if each <= version), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [type_of(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            nearest(versions), node.SerializeToString(), types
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


def check_attributes(call: NodeProto, function: FunctionProto) -> None:
    declared = {*function.attribute, *(default.name for default in function.attribute_proto)}
    for attribute in call.attribute:
        require(attribute.name in declared, f"its function has no attribute {attribute.name!r}")


def called_nodes(function: FunctionProto, call: NodeProto) -> list[NodeProto]:
    """The function's nodes, with the call's attributes in place of the references to them."""
    values = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
    body = FunctionProto(node=function.node)
    _substitute(body.node, values)
    return list(body.node)


def _substitute(nodes: Sequence[NodeProto], values: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for subgraph in subgraphs_of(node):
            _substitute(subgraph.node, values)
        for attribute in [each for each in node.attribute if each.ref_attr_name]:
            name, value = attribute.name, values.get(attribute.ref_attr_name)
            if value is None:
                node.attribute.remove(attribute)
            else:
                attribute.CopyFrom(value)
                attribute.name = name
