"""The command line's inputs and outputs: NumPy files, and seeded stand-ins for them."""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from flowengine.inputs import sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, TensorType

# For an open axis other than the first. It suits text, and pictures that are halved many times.
_DEFAULT_EXTENT = 128


def read_inputs(arguments: Sequence[str], expected: Mapping[str, TensorType]) -> dict[str, Array]:
    """Each argument is FILE or NAME=FILE. An .npz file names its own arrays."""
    inputs: dict[str, Array] = {}
    for argument in arguments:
        named = "=" in argument and not Path(argument).exists()
        name, file = argument.split("=", 1) if named else ("", argument)
        arrays = _read(Path(file))
        if len(arrays) == 1 and (name or len(expected) == 1):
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
    return inputs


def _read(path: Path) -> dict[str, Array]:
    """The arrays by name. The one in an .npy file has the empty name."""
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{str(path)!r} is not a whole .npy or .npz file of numbers") from None


def seeded_inputs(
    expected: Mapping[str, TensorType], shape_arguments: Sequence[str], seed: int
) -> dict[str, Array]:
    """Normal floats, and integers that are 0 or 1, which any table or mask accepts."""
    shapes = dict(_shape(argument, expected) for argument in shape_arguments)
    sizes = sizes_of(shapes, {name: t for name, t in expected.items() if name in shapes})
    random = np.random.default_rng(seed)
    inputs = {}
    for name, tensor in expected.items():
        for axis, dim in enumerate(tensor.shape):
            if isinstance(dim, str):
                sizes.setdefault(dim, _DEFAULT_EXTENT if axis else 1)
        shape, is_float = tensor.shape_at(sizes), tensor.dtype.kind == "f"
        numbers = random.standard_normal(shape) if is_float else random.integers(0, 2, shape)
        inputs[name] = np.asarray(numbers, tensor.dtype)
    return inputs


def _shape(argument: str, expected: Mapping[str, TensorType]) -> tuple[str, list[int]]:
    name, _, extents = argument.rpartition("=")
    if not re.fullmatch(r"[0-9]+(x[0-9]+)*", extents) or not (name or len(expected) == 1):
        raise InputError(f"a shape must look like NAME=1x3x224x224, got {argument!r}")
    return name or next(iter(expected)), [int(extent) for extent in extents.split("x")]


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    """Writes an .npz file atomically. `np.savez` would take some names for its own arguments."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            partial = Path(staging, "outputs")
            with zipfile.ZipFile(partial, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
            partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from None
