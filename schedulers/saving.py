"""Writes the files that users ask for, such as traces, reports and a model's outputs."""

import os
from pathlib import Path

from flowengine.devices.cache import replacing
from flowengine.ops.errors import InputError


def save_bytes(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes a file atomically, following links. A pipe or a device is written in place."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(data)
        else:
            with replacing(Path(os.path.realpath(target))) as file:
                file.write(data)
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from None


def save_text(path: str | os.PathLike[str], text: str) -> None:
    save_bytes(path, text.encode())
