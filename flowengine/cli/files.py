"""Reads the command line's input files, or makes seeded random inputs, and saves its outputs."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flowengine.cli.pictures import Normalisation, read_picture
from flowengine.cli.tflite_files import Metadata
from flowengine.forms import case_of, form_of
from flowengine.importers.interface import InputCase, Interface
from flowengine.inputs import listed, sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.text import TEXT
from flowengine.ops.types import Array, TensorType, kind_of, widened
from flowengine.ops.value_types import Tensorlike, ValueType
from flowengine.schedulers.saving import save_bytes

# For an open axis other than the first. It suits text, and pictures that are halved many times.
_DEFAULT_EXTENT = 128


def tensor_inputs(types: Mapping[str, ValueType]) -> dict[str, Tensorlike]:
    for name, kind in types.items():
        if not isinstance(kind, Tensorlike):
            raise InputError(f"input {name!r} is a {kind}: the command line takes only tensors")
    return {name: kind for name, kind in types.items() if isinstance(kind, Tensorlike)}


def case_for(interface: Interface, arrays: Mapping[str, Array]) -> InputCase:
    return case_of(interface, form_of(interface, {name: x.shape for name, x in arrays.items()}))


def read_inputs(
    arguments: Sequence[str],
    expected: Mapping[str, Tensorlike],
    normalisation: Normalisation,
    optional: Container[str] = (),
    metadata: Metadata | None = None,
) -> dict[str, Array]:
    """Each argument is FILE or NAME=FILE. An .npz file names its own arrays."""
    pictures = 0
    inputs: dict[str, Array] = {}
    for argument in arguments:
        named = "=" in argument and not os.path.lexists(argument)
        name, file = argument.split("=", 1) if named else ("", argument)
        arrays = _read(Path(file))
        if arrays is None:
            name = name or (next(iter(expected)) if len(expected) == 1 else "")
            if name not in expected:
                raise InputError(
                    f"say which input {file!r} is, as NAME=FILE: one of {list(expected)}"
                )
            if not isinstance(tensor := expected[name], TensorType):
                raise InputError(f"input {name!r} has no declared shape to fit a picture to")
            chosen = metadata.normalisation(name, normalisation) if metadata else normalisation
            arrays = {name: read_picture(Path(file), name, tensor, chosen)}
            pictures += 1
        is_lone = len(expected) == 1 and not any(each in optional for each in arrays)
        if len(arrays) == 1 and (name or is_lone):
            arrays = dict(zip([name] if name else expected, arrays.values(), strict=True))
        elif name:
            if name not in arrays:
                raise InputError(f"{file!r} has no array {name!r}: it has {list(arrays)}")
            arrays = {name: arrays[name]}
        elif "" in arrays:
            raise InputError(f"say which input {file!r} is, as NAME=FILE: one of {list(expected)}")
        if repeated := arrays.keys() & inputs.keys():
            raise InputError(f"input {min(repeated)!r} is given twice")
        inputs |= arrays
    if normalisation.is_given and not pictures:
        raise InputError("--mean, --std and --white are for pictures, and no input is one")
    return inputs


def _read(path: Path) -> dict[str, Array] | None:
    """The arrays by name, or None if it is no NumPy file. An .npy file's has the empty name."""
    try:
        with path.open("rb") as file:
            if not file.peek(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                return None
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except MemoryError as error:
        raise InputError(f"{str(path)!r} is damaged, or too large: {error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{str(path)!r} is not a whole .npy or .npz file of numbers") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise InputError(f"{str(path)!r} is an archive of other files than arrays: unpack it")
    return arrays


def seeded_inputs(
    types: Mapping[str, Tensorlike], shape_arguments: Sequence[str], seed: int
) -> dict[str, Array]:
    """Normal floats, and integers or texts that are 0 or 1, which any table or mask accepts."""
    shapes = dict(_shape(argument, types) for argument in shape_arguments)
    if unknown := [name for name in shapes if name not in types]:
        raise InputError(f"the model has no input {listed(unknown)}: it takes {listed(types)}")
    expected = {name: _ranked(name, kind, shapes.get(name)) for name, kind in types.items()}
    sizes = sizes_of(shapes, {name: t for name, t in expected.items() if name in shapes})
    random = np.random.default_rng(seed)
    inputs = {}
    for name, tensor in expected.items():
        for axis, dim in enumerate(tensor.shape):
            if isinstance(dim, str):
                sizes.setdefault(dim, _DEFAULT_EXTENT if axis else 1)
        shape, is_float = tensor.shape_at(sizes), kind_of(tensor.dtype) == "f" or bool(tensor.quant)
        try:
            numbers = random.standard_normal(shape) if is_float else random.integers(0, 2, shape)
        except (MemoryError, ValueError):
            raise InputError(f"input {name!r} of shape {shape} does not fit in memory") from None
        numbers = numbers.astype(str) if tensor.dtype == TEXT else numbers
        inputs[name] = (
            tensor.quantize(numbers) if tensor.quant else np.asarray(numbers, tensor.dtype)
        )
    return inputs


def _ranked(name: str, kind: Tensorlike, shape: Sequence[int] | None) -> TensorType:
    if isinstance(kind, TensorType):
        return kind
    if shape is None or kind.dtype is None:
        raise InputError(f"input {name!r} has no declared shape: give it one with --shape")
    return TensorType(kind.dtype, tuple(shape))


def _shape(argument: str, expected: Mapping[str, Tensorlike]) -> tuple[str, list[int]]:
    name, _, extents = argument.rpartition("=")
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*", extents) or not (name or len(expected) == 1):
        raise InputError(f"a shape must look like NAME=1x3x224x224, got {argument!r}")
    return name or next(iter(expected)), [int(extent) for extent in extents.split("x")]


def write_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    """Writes an .npz file. `np.savez` would mistake some output names for its own arguments."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for output in outputs.items():
            for name, array in _plain_arrays(*output).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    save_bytes(path, data.getvalue())


def _plain_arrays(name: str, value: Any) -> dict[str, Array]:
    """Arrays that need no pickling. The format has no name for bfloat16 and its like."""
    match value:
        case None:
            return {}
        case dict():
            return {f"{name}.keys": np.array([*value]), name: np.array([*value.values()])}
        case [dict() as first, *_]:
            rows = [list(row.values()) for row in value]
            return {f"{name}.keys": np.array([*first]), name: np.array(rows)}
        case list():
            return {f"{name}[{number}]": widened(array) for number, array in enumerate(value)}
    return {name: value.astype(str) if value.dtype == TEXT else widened(value)}
