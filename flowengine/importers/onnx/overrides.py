"""Applies a caller's `Overrides` to an ONNX model that has just been parsed."""

from collections.abc import Iterator

from onnx import GraphProto, ModelProto, TensorProto

from flowengine.importers.interface import Overrides
from flowengine.importers.onnx.protos import element_type
from flowengine.importers.onnx.wire import TensorData
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array


def apply(overrides: Overrides, model: ModelProto, data: TensorData) -> None:
    """Changes the model in place."""
    _fix_axes(overrides, model.graph)
    unused = set(overrides.required)
    for tensor in _initializers(model.graph):
        if tensor.name in overrides.initializers:
            _replace(tensor, overrides.initializers[tensor.name], data)
            unused.discard(tensor.name)
    if unused:
        raise InputError(f"the model has no initializer {min(unused)!r} to replace")


def _fix_axes(overrides: Overrides, graph: GraphProto) -> None:
    for info in graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            extents = {
                overrides.axes_by_name.get(dim.dim_param),
                overrides.axes_by_denotation.get(dim.denotation.lower()),
            } - {None}
            if not extents:
                continue
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                extents.add(dim.dim_value)
            extent, *others = sorted(each for each in extents if each is not None)
            if others:
                subject = f"axis {axis} of input {info.name!r}"
                raise InputError(f"{subject} cannot be fixed at both {extent} and {others[0]}")
            dim.dim_value = extent


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _initializers(attribute.g)


def _replace(tensor: TensorProto, array: Array, data: TensorData) -> None:
    dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
    if (array.dtype, array.shape) != (dtype, shape):
        found = f"{array.dtype}{array.shape}"
        raise InputError(f"initializer {tensor.name!r} must be {dtype}{shape}, got {found}")
    ticket = data.ticket_for_array(array)
    tensor.CopyFrom(
        TensorProto(name=tensor.name, data_type=tensor.data_type, dims=shape, raw_data=ticket)
    )
