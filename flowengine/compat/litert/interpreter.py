"""LiteRT's `Interpreter`, its signature runners, and the other names of its module."""

import enum
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NoReturn

import numpy as np

from flowengine.compat.errors import also
from flowengine.compat.litert.details import Details
from flowengine.compat.litert.errors import raising
from flowengine.compat.litert.models import Settings
from flowengine.compat.litert.subgraph import Subgraph
from flowengine.compat.litert.variables import Resources
from flowengine.importers.file_kinds import HEAD, not_a_model
from flowengine.importers.sources import ModelFile, subject_of
from flowengine.importers.tflite import is_tflite
from flowengine.importers.tflite.outline import Outline
from flowengine.inputs import listed
from flowengine.ops.errors import InputError, ModelError, UnsupportedError
from flowengine.ops.types import Array

_NO_DELEGATES = "an Interpreter runs on flowengine's cpu device. For a GPU, use flowengine.Engine"


class OpResolverType(enum.Enum):
    """LiteRT's sets of kernels. flowengine uses its own whichever is chosen."""

    AUTO = 0
    BUILTIN = 1
    BUILTIN_REF = 2
    BUILTIN_WITHOUT_DEFAULT_DELEGATES = 3


def load_delegate(library: str, options: Mapping[str, Any] | None = None) -> NoReturn:
    """It fails as LiteRT's does without the library, so a script can go on without the delegate."""
    error = UnsupportedError(f"cannot load delegate {library!r}: {_NO_DELEGATES}")
    raise also(error, ValueError, OSError)


class Interpreter:
    """LiteRT's `Interpreter`, on flowengine's cpu device. One thread may use it at a time.

    The file is read at once. It is compiled, or taken from the cache, by `allocate_tensors`.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] | None = None,
        model_content: bytes | None = None,
        experimental_delegates: Sequence[object] | None = None,
        num_threads: int | None = None,
        experimental_op_resolver_type: OpResolverType = OpResolverType.AUTO,
        experimental_preserve_all_tensors: bool = False,
        experimental_disable_delegate_clustering: bool = False,
        experimental_default_delegate_latest_features: bool = False,
        experimental_compress_quantization_zero_points: bool = False,
        experimental_disable_delegate_node_fusion: bool = False,
        experimental_force_delegate_node_profiling: bool = False,
    ) -> None:
        if experimental_delegates:
            error = UnsupportedError(f"delegates are not supported: {_NO_DELEGATES}")
            raise also(error, ValueError, RuntimeError)
        if not (num_threads is None or (isinstance(num_threads, int) and num_threads >= 1)):
            raise InputError(f"num_threads must be 1 or more, or None, got {num_threads!r}")
        if not isinstance(resolver := experimental_op_resolver_type, OpResolverType):
            raise InputError(
                f"the op resolver type must be flowengine's own OpResolverType, got {resolver!r}"
            )
        without_effect = {
            "OpResolverType.BUILTIN_REF": resolver is OpResolverType.BUILTIN_REF,
            "experimental_disable_delegate_clustering": experimental_disable_delegate_clustering,
            "experimental_default_delegate_latest_features": (
                experimental_default_delegate_latest_features
            ),
            "experimental_disable_delegate_node_fusion": experimental_disable_delegate_node_fusion,
            "experimental_force_delegate_node_profiling": (
                experimental_force_delegate_node_profiling
            ),
        }
        for option in filter(without_effect.get, without_effect):
            warnings.warn(f"{option} has no effect: flowengine uses its own kernels", stacklevel=2)

        with raising(ValueError):
            self._file = _read(model_path, model_content)
            name = PurePath(model_path).stem if model_path else None
            preserves_all = bool(experimental_preserve_all_tensors)
            self._settings = Settings(self._file, name, num_threads, preserves_all)
            self._compresses = experimental_compress_quantization_zero_points
            self._resources, self._subgraphs = Resources(), dict[int, Subgraph]()
            self._main = self._subgraph(0)

    @property
    def experimental_compress_quantization_zero_points(self) -> bool:
        return self._compresses

    def allocate_tensors(self) -> None:
        """Gets the model ready for its inputs' present shapes."""
        self._main.allocate()

    def invoke(self) -> None:
        self._main.invoke()

    def get_input_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.outline.inputs]

    def get_output_details(self) -> list[Details]:
        return [self._main.details(index) for index in self._main.outline.outputs]

    def get_tensor_details(self, subgraph_index: int = 0) -> list[Details]:
        subgraph = self._subgraph(subgraph_index)
        return [subgraph.details(index) for index in range(subgraph.outline.size)]

    def num_subgraphs(self) -> int:
        return len(self._file.subgraphs)

    def set_tensor(self, tensor_index: int, value: Any) -> None:
        """Copies `value`, which must have the tensor's dtype and shape."""
        self._main.set(tensor_index, value)

    def get_tensor(self, tensor_index: int, subgraph_index: int = 0) -> Array:
        """A copy of the tensor."""
        return self._subgraph(subgraph_index).get(tensor_index)

    def tensor(self, tensor_index: int) -> Callable[[], Array]:
        """A function that gives a view of the tensor. Call it again after any change of shapes."""
        return lambda: self._main.view(tensor_index)

    def resize_tensor_input(
        self, input_index: int, tensor_size: Sequence[int] | Array, strict: bool = False
    ) -> None:
        """With `strict`, only the axes that are -1 in the shape signature may change."""
        extents = np.array(tensor_size, np.int32)
        if extents.ndim != 1:
            raise InputError(f"tensor_size must be a list of extents, got {tensor_size!r}")
        self._main.resize(input_index, tuple(extents.tolist()), strict)

    def reset_all_variables(self) -> None:
        """Starts the variable tensors anew. As in LiteRT, resource variables keep their values."""
        self._main.reset_variable_tensors()

    def get_signature_list(self) -> dict[str, dict[str, list[str]]]:
        return {
            key: {"inputs": sorted(each.inputs), "outputs": sorted(each.outputs)}
            for key, each in self._file.signatures.items()
        }

    def get_signature_runner(self, signature_key: str | None = None) -> "SignatureRunner":
        """The key may be left out if the file has exactly one signature."""
        keys = sorted(self._file.signatures)
        if signature_key is None and len(keys) != 1:
            raise InputError(f"signature_key is needed unless there is one: the model has {keys}")
        return SignatureRunner(self, keys[0] if signature_key is None else signature_key)

    def _subgraph(self, number: int) -> Subgraph:
        if number not in self._subgraphs:
            if not 0 <= number < self.num_subgraphs():
                count = self.num_subgraphs()
                raise InputError(f"there is no subgraph {number}: the model has {count}")
            self._subgraphs[number] = Subgraph(
                self._settings, number, self._resources, self._compresses
            )
        return self._subgraphs[number]


class SignatureRunner:
    """Runs one signature, on the tensors and the variables of its interpreter."""

    def __init__(self, interpreter: Interpreter, signature_key: str) -> None:
        signatures = interpreter._file.signatures
        if signature_key not in signatures:
            keys = sorted(signatures)
            raise InputError(f"the model has no signature {signature_key!r}: it has {keys}")
        number, inputs, outputs = signatures[signature_key]
        self._key, self._subgraph = signature_key, interpreter._subgraph(number)
        self._inputs, self._outputs = dict(sorted(inputs.items())), dict(sorted(outputs.items()))

    def __call__(self, /, **inputs: Array) -> dict[str, Array]:
        """Resizes the inputs to fit the arrays, and gives copies of the outputs."""
        subgraph = self._subgraph
        if inputs.keys() != self._inputs.keys():
            wanted, given = (listed(names) or "nothing" for names in (self._inputs, inputs))
            raise InputError(f"signature {self._key!r} takes {wanted}, got {given}")
        for name, value in inputs.items():
            subgraph.resize(self._inputs[name], np.shape(value), strict=False)
        subgraph.allocate()
        for name, value in inputs.items():
            subgraph.set(self._inputs[name], value)
        subgraph.invoke()
        return {name: subgraph.get(index) for name, index in self._outputs.items()}

    def get_input_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._inputs.items()}

    def get_output_details(self) -> dict[str, Details]:
        return {name: self._subgraph.details(index) for name, index in self._outputs.items()}


def _read(path: str | os.PathLike[str] | None, content: bytes | None) -> Outline:
    if bool(path) == bool(content):
        raise InputError("an Interpreter needs either model_path or model_content")
    if path and not isinstance(path, str | os.PathLike):
        raise InputError("model_path must be a path: give a file's bytes as model_content")
    if content and not isinstance(content, bytes | bytearray | memoryview):
        kind = type(content).__name__
        raise also(InputError(f"model_content must be bytes, got {kind}"), TypeError)
    file = ModelFile.find(path) if path else None
    data, subject = file.read() if file else bytes(content or b""), subject_of(file)
    if is_tflite(data):
        return Outline(data, subject)
    if data.startswith(b"\x08"):  # the first field of an ONNX model is its IR version
        raise ModelError(f"{subject} is no TFLite model: load an ONNX one with an Engine")
    raise not_a_model(data[:HEAD], len(data), subject)
