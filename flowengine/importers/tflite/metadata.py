"""A TFLite file's metadata: how to normalise its inputs, and the labels of its outputs.

The descriptions are a FlatBuffer of their own, in the buffer named TFLITE_METADATA. The files that
they name are in a zip archive at the end of the model's file.
"""

import io
import re
import zipfile
import zlib
from typing import NamedTuple

from flowengine.importers.tflite.outline import Outline
from flowengine.importers.tflite.tables import Table, reading
from flowengine.ops.errors import ModelError
from flowengine.ops.types import require

_NORMALISATION = 1  # among the schema's ProcessUnitOptions
_AXIS_LABELS, _VALUE_LABELS = 2, 3  # among its AssociatedFileTypes
_ENGLISH = re.compile(r"(?i)en($|[-_])")  # a locale
_LARGEST_FILE = 1 << 26  # bytes, once unpacked


class TensorMetadata(NamedTuple):
    """What the metadata says of one input or output."""

    name: str
    normalisation: tuple[list[float], list[float]] | None  # means, and standard deviations
    axis_labels: str | None  # the file with a label for each position along the last axis
    value_labels: str | None  # the file with a label for each number that an element may be


def read_metadata(file: Outline) -> dict[int, TensorMetadata]:
    """For the first subgraph's inputs and outputs, by their numbers. Empty if the file has none."""
    if (data := file.metadata("TFLITE_METADATA")) is None:
        return {}
    mark = data[4:8]
    require(mark == b"M001", f"its format is marked {mark!r}, and only b'M001' is known")
    found: dict[int, TensorMetadata] = {}
    with reading(f"it is damaged or truncated ({len(data)} bytes)"):
        main = file.subgraphs[0]
        for described in Table.root(data).tables(3)[:1]:
            for field, side, numbers in (3, "outputs", main.outputs), (2, "inputs", main.inputs):
                if tensors := described.tables(field):
                    problem = (
                        f"it describes {len(tensors)} {side}, and the model has {len(numbers)}"
                    )
                    require(len(tensors) == len(numbers), problem)
                    found |= zip(numbers, map(_tensor, tensors), strict=True)
    return found


def packed_file(file: Outline, name: str) -> bytes:
    """The contents of a file that the metadata names."""
    try:
        with zipfile.ZipFile(io.BytesIO(file.data)) as archive:
            names = archive.namelist()
            require(name in names, f"{name!r} is not among the files packed in the model: {names}")
            size = archive.getinfo(name).file_size
            require(size <= _LARGEST_FILE, f"{name!r} has {size} bytes, which is too many")
            return archive.read(name)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"the zip archive at the model's end, which should hold {name!r}, is missing or "
            f"damaged ({error})"
        ) from None


def _tensor(table: Table) -> TensorMetadata:
    units = (unit.table(1) for unit in table.tables(4) if unit.number(0, "u1") == _NORMALISATION)
    normalisation = None
    if options := next(units, None):
        normalisation = options.array(0, "<f4").tolist(), options.array(1, "<f4").tolist()
    # Several files of one kind are translations. The first may hold only ids, such as /m/01yrx.
    preferred = sorted(table.tables(6), key=lambda each: not _ENGLISH.match(each.text(3)))
    files = {each.number(2, "i1"): each.text(0) for each in reversed(preferred)}
    return TensorMetadata(
        table.text(0), normalisation, files.get(_AXIS_LABELS), files.get(_VALUE_LABELS)
    )
