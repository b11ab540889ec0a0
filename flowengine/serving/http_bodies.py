"""Decodes and encodes the HTTP form's bodies: JSON, with Triton's binary tensor extension."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType, TensorType, format_shape, kind_of, widened
from flowengine.serving.protocol import (
    NO_PARAMETERS,
    VERSION,
    Body,
    InferenceRequest,
    Input,
    ModelCodec,
    datatype_of,
    from_bytes,
    require_size,
)

JSON_LENGTH = "Inference-Header-Content-Length"

_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_ELEMENTS_AT_ONCE = 4096  # other threads cannot run during one call of the JSON encoder


def decode(codec: ModelCodec, data: bytes, json_length: int) -> InferenceRequest:
    """`data` is JSON, and then the bytes of each binary input in turn."""
    if data and not json_length:
        return _decode_raw(codec, data)
    try:
        body = msgspec.convert(json.loads(data[:json_length]), Body)
    except (RecursionError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"the body is not an inference request in JSON: {error}") from None
    rest = memoryview(data)[json_length:]

    def read(given: Input, dtype: DType) -> Array:
        nonlocal rest
        size = (given.parameters or NO_PARAMETERS).binary_data_size
        if (size is None) == (given.data is None):
            raise ValueError("it needs either 'data' or the parameter 'binary_data_size'")
        if size is None:
            return _from_json(given.data, given.shape, dtype)
        require_size(size, given.shape, dtype)
        if size > len(rest):
            raise ValueError(f"it takes {size} bytes, but the body has only {len(rest)} more")
        own, rest = rest[:size], rest[size:]
        return from_bytes(own, given.shape, dtype)

    asked = codec.request(body, read)
    if rest:
        raise InputError(f"the body has {len(rest)} bytes that belong to no input")
    return asked


def encode(codec: ModelCodec, asked: InferenceRequest, outputs: Mapping[str, Array]) -> list[bytes]:
    """The JSON, and then the bytes of each binary output."""
    described: list[Mapping[str, object]] = []
    tails = []
    for name, is_binary in asked.is_binary.items():
        array = outputs[name]
        entry = {"name": name, "datatype": datatype_of(array.dtype), "shape": array.shape}
        if is_binary:
            tails.append(array.tobytes())
            described.append({**entry, "parameters": {"binary_data_size": array.nbytes}})
        else:
            described.append({**entry, "data": msgspec.Raw(f"[{','.join(_numbers(array))}]")})
    answer = {"model_name": codec.name, "model_version": VERSION, "outputs": described}
    label = {} if asked.id is None else {"id": msgspec.Raw(json.dumps(asked.id))}
    return [msgspec.json.encode(answer | label), *tails]


def _decode_raw(codec: ModelCodec, data: bytes) -> InferenceRequest:
    """A body with no JSON is the bytes of the only input. All the outputs are then binary."""
    if len(codec.inputs) != 1:
        raise InputError(
            f"a body with no JSON is one input's bytes, but the model has {len(codec.inputs)}: "
            f"describe them in JSON, and give its length in {JSON_LENGTH}"
        )
    [(name, tensor)] = codec.inputs.items()
    try:
        array = from_bytes(data, _raw_shape(tensor, len(data)), tensor.dtype)
    except ValueError as error:
        raise InputError(f"the body has no JSON, and so is input {name!r}: {error}") from None
    is_binary = dict.fromkeys(codec.outputs, True)
    return InferenceRequest({name: array}, {}, NO_PARAMETERS, is_binary, None)


def _raw_shape(tensor: TensorType, nbytes: int) -> list[int]:
    """The bytes decide one open axis. If the first is open as well, it is a batch of one."""
    shape = [extent if isinstance(extent, int) else 1 for extent in tensor.shape]
    open_axes = [axis for axis, extent in enumerate(tensor.shape) if not isinstance(extent, int)]
    if sum(axis > 0 for axis in open_axes) > 1:
        raise ValueError(f"a number of bytes does not tell the shape of {tensor}")
    if open_axes:
        shape[open_axes[-1]] = math.ceil(nbytes / max(math.prod(shape) * tensor.dtype.itemsize, 1))
    return shape


def _from_json(data: Any, shape: list[int], dtype: DType) -> Array:
    """The elements are flat, or nested as the shape says. NumPy sees nothing but numbers."""
    count = math.prod(shape)
    is_nested = isinstance(data, list) and bool(data) and isinstance(data[0], list)
    elements = [data]
    for extent in shape if is_nested else [count]:
        if not all(isinstance(row, list) and len(row) == extent for row in elements):
            forms = f"a flat list of {count} elements, or nested lists"
            raise ValueError(f"its data must be {forms} of shape {format_shape(shape)}")
        elements = list(itertools.chain.from_iterable(elements))
    if wrong := set(map(type, elements)) - _JSON_TYPES[kind_of(dtype)]:
        raise ValueError(f"{datatype_of(dtype)} data cannot hold a {wrong.pop().__name__}")
    with np.errstate(over="raise"):
        return np.array(elements, dtype).reshape(shape)


def _numbers(array: Array) -> Iterator[str]:
    """Unlike msgspec, which would write null, `json` keeps NaN and the infinities."""
    flat = widened(array).ravel()
    for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
        piece = flat[start : start + _ELEMENTS_AT_ONCE].tolist()
        yield json.dumps(piece, separators=(",", ":"))[1:-1]
