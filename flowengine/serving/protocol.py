"""What both forms of the Open Inference Protocol (KServe v2) share: requests, and their checks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

import msgspec
import numpy as np

from flowengine.inputs import listed
from flowengine.ops.errors import InputError, UnsupportedError
from flowengine.ops.types import Array, DType, TensorType, format_shape

VERSION = "1"  # of every model
DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{u}int{bits}": f"{u.upper()}INT{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
# Triton's extensions that would change an answer. Any other parameter is the client's own label.
_REFUSED_PARAMETERS = ("classification", "shared_memory_region")
_LONGEST_NUMBER = len("-2.2250738585072014e-308,")
_MOST_AXES = 64  # NumPy's

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_SequenceId = Annotated[int, msgspec.Meta(ge=0)] | Annotated[str, msgspec.Meta(max_length=128)]


class Parameters(msgspec.Struct, frozen=True):
    """The `parameters` of a request, an input or an output."""

    priority: _Count = 0
    timeout: _Count = 0  # microseconds
    sequence_id: _SequenceId | None = None  # 0 and "" mean none
    sequence_start: bool = False
    sequence_end: bool = False
    binary_data_output: bool = False
    binary_data: bool | None = None
    binary_data_size: _Count | None = None
    classification: Any = None
    shared_memory_region: Any = None

    def __post_init__(self) -> None:
        for name in _REFUSED_PARAMETERS:
            if getattr(self, name):
                raise ValueError(f"the parameter {name!r} is not supported")


NO_PARAMETERS = Parameters()


class Input(msgspec.Struct):
    """An entry in a request's `inputs`. The transport decides what `data` is."""

    name: str
    shape: Annotated[list[_Count], msgspec.Meta(max_length=_MOST_AXES)]
    datatype: str
    data: Any = None
    parameters: Parameters | None = None


class Output(msgspec.Struct):
    """An entry in a request's `outputs`."""

    name: str
    parameters: Parameters | None = None


class Body(msgspec.Struct):
    """An inference request as it was sent."""

    inputs: list[Input]
    outputs: list[Output] | None = None
    id: str | None = None
    parameters: Parameters | None = None


@dataclass(frozen=True)
class InferenceRequest:
    """A request that suits its model, with its inputs as arrays."""

    inputs: dict[str, Array]
    initial: dict[str, Array]  # the values with which carried inputs start
    parameters: Parameters
    is_binary: dict[str, bool]  # for each wanted output: whether it travels as bytes, or as JSON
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
    """One model's tensors in the protocol's terms. It describes them, and checks requests."""

    name: str
    inputs: Mapping[str, TensorType]
    outputs: Mapping[str, TensorType]
    carried: Mapping[str, TensorType] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, tensor in (*self.inputs.items(), *self.outputs.items()):
            if not isinstance(tensor, TensorType) or tensor.dtype.name not in DATATYPES:
                problem = f"the protocol has no name for {tensor}, the type of {name!r}"
                raise UnsupportedError(f"cannot serve {self.name!r}: {problem}")

    def metadata(self) -> dict[str, Any]:
        def described(tensors: Mapping[str, TensorType]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": datatype_of(tensor.dtype), "shape": _shape(tensor)}
                for name, tensor in tensors.items()
            ]

        return {
            "name": self.name,
            "versions": [VERSION],
            "platform": "flowengine",
            "inputs": described(self.inputs),
            "outputs": described(self.outputs),
        }

    def configuration(self, sequence_idle: float) -> dict[str, Any]:
        """Triton's model configuration. With a `max_batch_size` of 0, `dims` is the whole shape."""

        def described(tensors: Mapping[str, TensorType], key: str) -> list[dict[str, Any]]:
            return [
                {key: name, "data_type": f"TYPE_{datatype_of(each.dtype)}", "dims": _shape(each)}
                for name, each in tensors.items()
                if each.dtype.name in DATATYPES
            ]

        sequences = {
            "max_sequence_idle_microseconds": round(sequence_idle * 1e6),
            "state": described(self.carried, "input_name"),
        }
        return {
            "name": self.name,
            "platform": "flowengine",
            "backend": "flowengine",
            "max_batch_size": 0,
            "input": described(self.inputs, "name"),
            "output": described(self.outputs, "name"),
            **({"sequence_batching": sequences} if self.carried else {}),
        }

    def request(self, body: Body, read: Callable[[Input, DType], Array]) -> InferenceRequest:
        """`read` gives each input's array in turn, or raises ValueError."""
        types = {**self.inputs, **self.carried}
        _require_known("input", [given.name for given in body.inputs], types)
        wanted = body.outputs or [Output(name) for name in self.outputs]
        _require_known("output", [output.name for output in wanted], self.outputs)

        inputs: dict[str, Array] = {}
        initial: dict[str, Array] = {}
        for given in body.inputs:
            dtype = types[given.name].dtype
            try:
                if given.datatype != (datatype := datatype_of(dtype)):
                    raise ValueError(f"its datatype must be {datatype}, got {given.datatype!r}")
                (initial if given.name in self.carried else inputs)[given.name] = read(given, dtype)
            except (FloatingPointError, OverflowError, ValueError) as error:
                raise InputError(f"input {given.name!r}: {error}") from None

        options = body.parameters or NO_PARAMETERS
        own = {each.name: (each.parameters or NO_PARAMETERS).binary_data for each in wanted}
        is_binary = {n: options.binary_data_output if b is None else b for n, b in own.items()}
        return InferenceRequest(inputs, initial, options, is_binary, body.id)


@cache  # NumPy takes microseconds to work out a dtype's name
def datatype_of(dtype: DType) -> str:
    if dtype.name not in DATATYPES:
        raise ValueError(f"the protocol has no name for {dtype}")
    return DATATYPES[dtype.name]


def require_size(size: int, shape: list[int], dtype: DType) -> None:
    if size != (needed := math.prod(shape) * dtype.itemsize):
        tensor = f"{datatype_of(dtype)}{format_shape(shape)}"
        raise ValueError(f"{tensor} takes {needed} bytes, got {size}")


def from_bytes(data: bytes | memoryview, shape: list[int], dtype: DType) -> Array:
    """The array shares the bytes if they are aligned, and not booleans: any of those but 0 is true.

    Binary data follows JSON of any length. Copying it here is quicker than a task in the engine.
    """
    require_size(len(data), shape, dtype)
    if dtype.kind == "b":
        return np.asarray(np.frombuffer(data, np.uint8).reshape(shape) != 0)
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if array.flags.aligned else array.copy()


def _shape(tensor: TensorType) -> list[int]:
    return [extent if isinstance(extent, int) else -1 for extent in tensor.shape]


def _require_known(side: str, names: list[str], known: Mapping[str, TensorType]) -> None:
    seen = set()
    for name in names:
        if name not in known:
            raise InputError(f"the model has no {side} {name!r}: it has {listed(known)}")
        if name in seen:
            raise InputError(f"{side} {name!r} is listed twice")
        seen.add(name)
