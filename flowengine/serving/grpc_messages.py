"""Decodes and encodes the gRPC form's inference messages."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
from google.protobuf.message import DecodeError

from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType, format_shape
from flowengine.serving.grpc_schema import MESSAGES
from flowengine.serving.protocol import (
    VERSION,
    Body,
    InferenceRequest,
    Input,
    ModelCodec,
    datatype_of,
    from_bytes,
)

# The field of InferTensorContents that holds each datatype, and the type of its elements.
_CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "INT64": ("int64_contents", "int64"),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
}


def parse(kind: str, data: bytes) -> Any:
    try:
        return MESSAGES[kind].FromString(data)
    except DecodeError:
        raise InputError(f"the message is not a {kind} in protobuf") from None


def decode(codec: ModelCodec, message: Any) -> InferenceRequest:
    """From a ModelInferRequest. Its inputs are all raw bytes, or all typed contents."""
    raw = message.raw_input_contents
    inputs = [
        {
            "name": each.name,
            "shape": each.shape[:],
            "datatype": each.datatype,
            "data": each.contents,
            "parameters": _parameters(each.parameters),
        }
        for each in message.inputs
    ]
    outputs = [{"name": x.name, "parameters": _parameters(x.parameters)} for x in message.outputs]
    fields = {"inputs": inputs, "outputs": outputs, "parameters": _parameters(message.parameters)}
    try:
        body = msgspec.convert(fields, Body)
    except msgspec.ValidationError as error:
        raise InputError(f"the message is not a valid inference request: {error}") from None
    if raw and len(raw) != len(inputs):
        raise InputError(f"raw_input_contents has {len(raw)} entries for {len(inputs)} inputs")
    pieces = iter(raw)

    def read(given: Input, dtype: DType) -> Array:
        if not raw:
            return _from_contents(given, dtype)
        if given.data.ListFields():
            raise ValueError("it has contents, but the request also has raw_input_contents")
        return from_bytes(next(pieces), given.shape, dtype)

    asked = codec.request(body, read)
    asked.is_binary.update(dict.fromkeys(asked.is_binary, True))
    return asked


def encode(asked: InferenceRequest, outputs: Mapping[str, Array], response: Any) -> None:
    """Adds the wanted outputs to a ModelInferResponse. As in Triton, they are always raw bytes."""
    response.model_version = VERSION
    for name in asked.is_binary:
        array = outputs[name]
        response.outputs.add(name=name, datatype=datatype_of(array.dtype), shape=array.shape)
        response.raw_output_contents.append(array.tobytes())


def _parameters(entries: Iterable[Any]) -> dict[str, Any] | None:
    """One that is false, 0 or empty is left out, and means the same as none."""
    return {each.key: value for each in entries for _, value in each.value.ListFields()} or None


def _from_contents(given: Input, dtype: DType) -> Array:
    if given.datatype not in _CONTENTS:
        raise ValueError(f"{given.datatype} data must be in raw_input_contents")
    field, element_type = _CONTENTS[given.datatype]
    elements, count = getattr(given.data, field), math.prod(given.shape)
    if others := [each.name for each, _ in given.data.ListFields() if each.name != field]:
        raise ValueError(f"{given.datatype} data must be in {field}, not {others[0]}")
    if len(elements) != count:
        tensor = f"{given.datatype}{format_shape(given.shape)}"
        raise ValueError(f"{tensor} takes {count} elements in {field}, got {len(elements)}")
    wide = np.array(elements, element_type).reshape(given.shape)
    array = wide.astype(dtype, copy=False)
    if array is not wide and (is_changed := array != wide).any():
        raise ValueError(f"{given.datatype} data cannot hold {wide[is_changed][0]}")
    return array
