"""What the commands take from a TFLite file besides its graph: signatures, and metadata.

A model runs without its metadata, so a fault there is reported and the command goes on.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from flowengine.cli import labels
from flowengine.cli.label_files import parse_labels
from flowengine.cli.options import say
from flowengine.cli.pictures import Normalisation
from flowengine.engine import Model
from flowengine.importers.file_kinds import HEAD
from flowengine.importers.sources import ModelFile, subject_of
from flowengine.importers.tflite import is_tflite
from flowengine.importers.tflite.metadata import TensorMetadata, packed_file, read_metadata
from flowengine.importers.tflite.outline import Outline
from flowengine.ops.errors import FlowError
from flowengine.ops.types import Array, TensorType, format_shape, require

# A normalisation was not written for a quantized input if it takes more of the 256 pixel levels
# than this share out of the input's range, or if it merges them into fewer codes than this.
_MOST_CLIPPED, _FEWEST_CODES = 0.1, 16


def open_model(path: str) -> tuple[str | bytes, Outline | None]:
    """What an engine should load, and its outline if it is a TFLite file."""
    file = ModelFile.find(path)
    with file.reading() as opened:
        head = opened.read(HEAD)
    source = path if file.path.is_file() else file.read()  # a pipe can be read only once
    return source, Outline(file.read(), subject_of(file)) if is_tflite(head) else None


def signatures(file: Outline) -> dict[str, Any]:
    """Each one's inputs and outputs with their declared types, as plain data."""

    def described(subgraph: int, ends: Mapping[str, int]) -> dict[str, Any]:
        tensors = {name: file.subgraphs[subgraph].tensor(n) for name, n in ends.items()}
        return {
            name: {"dtype": x.type_name, "shape": list(x.shape_signature or x.shape)}
            for name, x in tensors.items()
        }

    found = {}
    with _reporting("Not listing all the signatures"):
        for key, (n, *ends) in file.signatures.items():
            inputs, outputs = (described(n, each) for each in ends)
            found[key] = {"subgraph": n, "inputs": inputs, "outputs": outputs}
    return found


def signature_lines(found: Mapping[str, Any]) -> Iterator[str]:
    for key, signature in found.items():
        yield f"Signature {key!r} (subgraph {signature['subgraph']})"
        for side in "input", "output":
            for name, x in signature[f"{side}s"].items():
                shape = format_shape("?" if n == -1 else n for n in x["shape"])
                yield f"  {side:6} {name}: {x['dtype']}{shape}"
        yield ""


class Metadata:
    """A file's metadata, for the inputs and outputs of a model that was loaded from it."""

    def __init__(self, file: Outline, model: Model, signature: str | None) -> None:
        self._file, self._model = file, model
        if signature is None:
            number, main = 0, file.subgraphs[0]
            inputs: Mapping[str, int] = dict(zip(model.inputs, main.inputs, strict=True))
            outputs: Mapping[str, int] = dict(zip(model.outputs, main.outputs, strict=True))
        else:
            number, inputs, outputs = file.signatures[signature]
        found: dict[int, TensorMetadata] = {}
        with _reporting("Not using the model's metadata"):
            found = {} if number else read_metadata(file)
        self._inputs = {name: found[n] for name, n in inputs.items() if n in found}
        self._outputs = {name: found[n] for name, n in outputs.items() if n in found}

    def normalisation(self, name: str, given: Normalisation) -> Normalisation:
        """For a picture that goes to this input. Either of --mean and --std overrides it all."""
        stated = self._inputs[name].normalisation if name in self._inputs else None
        if stated is None or given.mean is not None or given.std is not None:
            return given
        mean, std = stated
        numbers = f"mean {_listed(mean)} and std {_listed(std)}"
        with _reporting(f"Not using the {numbers} in the model's metadata for {name}"):
            _require_fit(mean, std, self._model.inputs[name])
            say(f"From the model's metadata: {numbers} for {name}.")
            return Normalisation(mean, std, given.white)
        return given

    def label_lines(self, outputs: Mapping[str, Array]) -> list[str]:
        """The classes of each output that has labels."""
        lines = []
        for name, tensor in self._outputs.items():
            if packed := tensor.axis_labels or tensor.value_labels:
                with _reporting(f"Not using the labels in the model's metadata for {name}"):
                    classes = self._classes(name, packed, outputs)
                    lines += [f"From the model's metadata: the labels in {packed!r}.", *classes]
        return lines

    def _classes(self, name: str, packed: str, outputs: Mapping[str, Array]) -> list[str]:
        data = packed_file(self._file, packed)
        names, y = parse_labels(data, repr(packed)), self._numbers(name, outputs)
        if not self._outputs[name].axis_labels:
            others = (n for n, x in self._outputs.items() if x.name.lower() in ("score", "scores"))
            scores = (self._numbers(n, outputs) for n in others if outputs[n].shape == y.shape)
            return labels.detected_classes(name, y, next(scores, None), names)
        # The format has a line for each class, even a blank one, and no stray lines.
        classes = y.size if y.size in y.shape else y.shape[-1]
        if isinstance(names, list) and len(names) <= classes <= len(data.splitlines()):
            names = dict(enumerate(names + [""] * (classes - len(names))))
        if y.size not in y.shape:
            return labels.commonest_classes(name, y, names)
        return labels.top_classes({name: outputs[name]}, self._model.outputs, names, packed)

    def _numbers(self, name: str, outputs: Mapping[str, Array]) -> Array:
        kind = self._model.outputs[name]
        is_coded = isinstance(kind, TensorType) and kind.quant
        return np.atleast_1d(kind.dequantize(outputs[name]) if is_coded else outputs[name])


def _require_fit(mean: list[float], std: list[float], tensor: TensorType) -> None:
    is_sound = np.isfinite(mean + std).all() and 0 not in std
    require(bool(is_sound), "they must be finite, and no std may be 0")
    counts = {1, 3} if 3 in tensor.shape[1::2] and tensor.rank == 4 else {1}
    require({len(mean), len(std)} <= counts, "each must be one number, or one for each channel")
    if tensor.quant is None:
        require(tensor.dtype.kind == "f", f"the input is {tensor.dtype}, with no scale")
        return
    numbers = (np.arange(256)[:, None] - np.array(mean)) / np.array(std)
    limits = np.iinfo(tensor.dtype)
    low, high = tensor.dequantize(np.array([limits.min, limits.max], tensor.dtype))
    problem = f"they give {numbers.min():g} to {numbers.max():g}, but it holds {low:g} to {high:g}"
    require(bool(((numbers < low) | (numbers > high)).mean() <= _MOST_CLIPPED), problem)
    codes = len(np.unique(tensor.quantize(numbers)))
    require(codes >= _FEWEST_CODES, f"they merge the 256 pixel levels into {codes} of its codes")


def _listed(numbers: list[float]) -> str:
    return ",".join(f"{n:g}" for n in numbers) or "(none)"


@contextmanager
def _reporting(consequence: str) -> Iterator[None]:
    try:
        yield
    except FlowError as error:
        say(f"{consequence}: {error}.", error=True)
