"""The bodies of the Open Inference Protocol (KServe v2), with its binary tensor extension."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from flowengine.inputs import listed
from flowengine.ops.errors import InputError, UnsupportedError
from flowengine.ops.types import Array, DType, TensorType, format_shape, kind_of, widened

JSON_LENGTH = "Inference-Header-Content-Length"

_DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{u}int{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
# Triton's extensions that would change an answer. Any other parameter is the client's own label.
_REFUSED_PARAMETERS = ("classification", "sequence_id", "shared_memory_region")
_ELEMENTS_AT_ONCE = 4096  # other threads cannot run during one call of the JSON encoder
_LONGEST_NUMBER = len("-2.2250738585072014e-308,")
_MOST_AXES = 64  # NumPy's

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _Parameters(msgspec.Struct):
    """The JSON `parameters` object of a request, an input or an output."""

    priority: _Count = 0
    timeout: _Count = 0
    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: _Count | None = None
    classification: Any = None
    sequence_id: Any = None
    shared_memory_region: Any = None

    def __post_init__(self) -> None:
        for name in _REFUSED_PARAMETERS:
            if getattr(self, name):
                raise ValueError(f"the parameter {name!r} is not supported")


class _Input(msgspec.Struct):
    """An entry in a request's `inputs`."""

    name: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=_MOST_AXES)]
    datatype: str
    data: Any = None
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    """An entry in a request's `outputs`."""

    name: str
    parameters: _Parameters | None = None


class _Body(msgspec.Struct):
    """The JSON of an inference request."""

    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


@dataclass(frozen=True)
class InferenceRequest:
    """A decoded request: the arguments for `model.run`, and how the answer is to be encoded."""

    inputs: dict[str, Array]
    priority: float
    timeout: float | None
    is_binary: dict[str, bool]  # for each wanted output
    id: str | None

    def answer_bytes(self, outputs: Mapping[str, Array]) -> tuple[int, int]:
        """An upper bound on the bytes of the JSON outputs, and the bytes of the binary ones."""
        wanted = self.is_binary.items()
        return (
            sum(_LONGEST_NUMBER * outputs[name].size for name, binary in wanted if not binary),
            sum(outputs[name].nbytes for name, binary in wanted if binary),
        )


@dataclass(frozen=True)
class ModelCodec:
    """Decodes the requests, and encodes the answers and metadata, of one model."""

    name: str
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]

    def __post_init__(self) -> None:
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            if not isinstance(tensor, TensorType) or tensor.dtype.name not in _DATATYPES:
                problem = f"the protocol has no name for {tensor}, the type of {name!r}"
                raise UnsupportedError(f"cannot serve {self.name!r}: {problem}")

    def metadata(self) -> dict[str, Any]:
        def describe(name: str, tensor: TensorType) -> dict[str, Any]:
            shape = [extent if isinstance(extent, int) else -1 for extent in tensor.shape]
            return {"name": name, "datatype": _DATATYPES[tensor.dtype.name], "shape": shape}

        return {
            "name": self.name,
            "versions": ["1"],
            "platform": "flowengine",
            "inputs": list(itertools.starmap(describe, self.inputs.items())),
            "outputs": list(itertools.starmap(describe, self.outputs.items())),
        }

    def decode(self, data: bytes, json_length: int) -> InferenceRequest:
        """`data` is JSON, and then the bytes of each binary input in turn."""
        if data and not json_length:
            return self._decode_raw(data)
        try:
            body = msgspec.convert(json.loads(data[:json_length]), _Body)
        except (RecursionError, ValueError, msgspec.ValidationError) as error:
            raise InputError(f"the body is not an inference request in JSON: {error}") from None
        _require_known("input", [given.name for given in body.inputs], self.inputs)
        wanted = body.outputs or [_Output(name) for name in self.outputs]
        _require_known("output", [output.name for output in wanted], self.outputs)

        inputs, rest = {}, memoryview(data)[json_length:]
        for given in body.inputs:
            try:
                inputs[given.name], rest = _array(given, self.inputs[given.name].dtype, rest)
            except (FloatingPointError, OverflowError, ValueError) as error:
                raise InputError(f"input {given.name!r}: {error}") from None
        if rest:
            raise InputError(f"the body has {len(rest)} bytes that belong to no input")

        options = body.parameters or _Parameters()
        own = {each.name: (each.parameters or _Parameters()).binary_data for each in wanted}
        return InferenceRequest(
            inputs,
            options.priority and 1 / options.priority,  # 1 is the highest, and 0 means none
            options.timeout / 1e6 or None,
            {name: options.binary_data_output if b is None else b for name, b in own.items()},
            body.id,
        )

    def _decode_raw(self, data: bytes) -> InferenceRequest:
        """A body with no JSON is the bytes of the only input. All the outputs are then binary."""
        if len(self.inputs) != 1:
            raise InputError(
                f"a body with no JSON is one input's bytes, but the model has {len(self.inputs)}: "
                f"describe them in JSON, and give its length in {JSON_LENGTH}"
            )
        [(name, tensor)] = self.inputs.items()
        try:
            shape, size = _raw_shape(tensor, len(data)), _Parameters(binary_data_size=len(data))
            given = _Input(name, shape, _DATATYPES[tensor.dtype.name], parameters=size)
            array, _ = _array(given, tensor.dtype, memoryview(data))
        except ValueError as error:
            raise InputError(f"the body has no JSON, and so is input {name!r}: {error}") from None
        return InferenceRequest({name: array}, 0, None, dict.fromkeys(self.outputs, True), None)

    def encode(self, asked: InferenceRequest, outputs: Mapping[str, Array]) -> list[bytes]:
        """The JSON, and then the bytes of each binary output."""
        described: list[Mapping[str, object]] = []
        tails = []
        for name, is_binary in asked.is_binary.items():
            array = outputs[name]
            entry = {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
            if is_binary:
                tails.append(array.tobytes())
                described.append({**entry, "parameters": {"binary_data_size": array.nbytes}})
            else:
                described.append({**entry, "data": msgspec.Raw(f"[{','.join(_numbers(array))}]")})
        answer = {"model_name": self.name, "model_version": "1", "outputs": described}
        label = {} if asked.id is None else {"id": msgspec.Raw(json.dumps(asked.id))}
        return [msgspec.json.encode(answer | label), *tails]


def _require_known(side: str, names: list[str], known: Mapping[str, TensorType]) -> None:
    seen = set()
    for name in names:
        if name not in known:
            raise InputError(f"the model has no {side} {name!r}: it has {listed(known)}")
        if name in seen:
            raise InputError(f"{side} {name!r} is listed twice")
        seen.add(name)


def _raw_shape(tensor: TensorType, nbytes: int) -> list[int]:
    """The bytes decide one open axis. If the first is open as well, it is a batch of one."""
    shape = [extent if isinstance(extent, int) else 1 for extent in tensor.shape]
    open_axes = [axis for axis, extent in enumerate(tensor.shape) if not isinstance(extent, int)]
    if sum(axis > 0 for axis in open_axes) > 1:
        raise ValueError(f"a number of bytes does not tell the shape of {tensor}")
    if open_axes:
        shape[open_axes[-1]] = math.ceil(nbytes / max(math.prod(shape) * tensor.dtype.itemsize, 1))
    return shape


def _array(given: _Input, dtype: DType, rest: memoryview) -> tuple[Array, memoryview]:
    """The input, and the bytes that it leaves for the next."""
    datatype, size = _DATATYPES[dtype.name], (given.parameters or _Parameters()).binary_data_size
    if given.datatype != datatype:
        raise ValueError(f"its datatype must be {datatype}, got {given.datatype!r}")
    if (size is None) == (given.data is None):
        raise ValueError("it needs either 'data' or the parameter 'binary_data_size'")
    if size is None:
        return _from_json(given.data, given.shape, dtype), rest
    needed = math.prod(given.shape) * dtype.itemsize
    if size != needed:
        raise ValueError(f"{datatype}{format_shape(given.shape)} takes {needed} bytes, got {size}")
    if size > len(rest):
        raise ValueError(f"it takes {size} bytes, but the body has only {len(rest)} more")
    if dtype.kind == "b":
        return np.frombuffer(rest[:size], np.uint8).reshape(given.shape) != 0, rest[size:]
    return np.frombuffer(rest[:size], dtype).reshape(given.shape), rest[size:]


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
        raise ValueError(f"{_DATATYPES[dtype.name]} data cannot hold a {wrong.pop().__name__}")
    with np.errstate(over="raise"):
        return np.array(elements, dtype).reshape(shape)


def _numbers(array: Array) -> Iterator[str]:
    """Unlike msgspec, which would write null, `json` keeps NaN and the infinities."""
    flat = widened(array).ravel()
    for start in range(0, flat.size, _ELEMENTS_AT_ONCE):
        piece = flat[start : start + _ELEMENTS_AT_ONCE].tolist()
        yield json.dumps(piece, separators=(",", ":"))[1:-1]
