"""The fallback for operators that have no converter: `onnx.reference` runs the node on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TypeProto
from onnx.defs import OpSchema

from flowengine.importers.onnx.protos import dtype_of
from flowengine.importers.onnx.schemas import type_of
from flowengine.layers.graph import Value
from flowengine.layers.host import on_host
from flowengine.layers.known import known_array
from flowengine.ops.deferred import Declared
from flowengine.ops.errors import InputError, ModelError, UnsupportedError
from flowengine.ops.sizes import Dim
from flowengine.ops.types import Array

_LIBRARY = "onnx.reference"


def borrow(
    proto: NodeProto,
    schema: OpSchema,
    versions: Mapping[str, int],
    inputs: Sequence[Any],
) -> list[Value]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    if not all(isinstance(x, Value | None) for x in inputs):
        raise UnsupportedError("only tensors are supported as its inputs")
    lone = NodeProto()
    lone.CopyFrom(proto)
    lone.input[:] = ["" if x is None else f"x{number}" for number, x in enumerate(inputs)]
    lone.output[:] = [f"y{number}" for number in range(len(proto.output))]
    given = {name: x for name, x in zip(lone.input, inputs, strict=True) if name}
    try:
        evaluator = ReferenceEvaluator(lone, opsets=dict(versions))
    except NotImplementedError:
        raise UnsupportedError(f"neither flowengine nor {_LIBRARY} computes it") from None

    def compute(*arrays: Array) -> list[Any]:
        try:
            return list(evaluator.run(None, dict(zip(given, map(np.array, arrays), strict=True))))
        except Exception as error:  # it has no errors of its own
            raise InputError(f"{_LIBRARY} failed: {error}") from error

    inferred = _inferred(lone, schema, versions, given)
    types = [inferred.get(name, TypeProto()) for name in lone.output]
    if any(each.WhichOneof("value") not in (None, "tensor_type") for each in types):
        raise UnsupportedError("only tensors are supported as its outputs")
    if all(each.tensor_type.HasField("shape") and each.tensor_type.elem_type for each in types):
        known: dict[str, Dim] = {str(dim): dim for x in given.values() for dim in x.dims}
        results = [_declared(each, known, number) for number, each in enumerate(types)]
    else:
        results = _tried(compute(*(_stand_in(x) for x in given.values())))
    return on_host(proto.op_type, compute, list(given.values()), results, library=_LIBRARY)


def _inferred(
    proto: NodeProto,
    schema: OpSchema,
    versions: Mapping[str, int],
    inputs: Mapping[str, Value],
) -> dict[str, TypeProto]:
    types = {name: type_of(x) for name, x in inputs.items()}
    arrays = {name: known_array(x) for name, x in inputs.items()}
    data = {n: onnx.numpy_helper.from_array(a, n) for n, a in arrays.items() if a is not None}
    imports = [onnx.helper.make_opsetid(*pair) for pair in versions.items()]
    try:
        return onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ModelError(str(error)) from None


def _declared(result: TypeProto, known: Mapping[str, Dim], number: int) -> Declared:
    dims = (
        dim.dim_value if dim.HasField("dim_value") else known.get(dim.dim_param, f"{number}.{axis}")
        for axis, dim in enumerate(result.tensor_type.shape.dim)
    )
    return Declared(dtype_of(result.tensor_type.elem_type), tuple(dims))


def _stand_in(x: Value) -> Array:
    shape = [dim if isinstance(dim, int) else 2 for dim in x.dims]
    return np.zeros(shape, x.dtype) if (known := known_array(x)) is None else known


def _tried(results: Sequence[Any]) -> list[Declared]:
    """Where the standard infers no shape, a trial on zeros shows the dtypes and the ranks."""
    declared = []
    for number, array in enumerate(map(np.asarray, results)):
        if array.dtype.kind in "OSU":
            raise UnsupportedError("tensors of string are not supported")
        declared.append(Declared(array.dtype, tuple(f"{number}.{n}" for n in range(array.ndim))))
    return declared
