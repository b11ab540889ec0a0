"""The disk cache for compiled kernels."""

import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

from flowengine import ops

_CHECKSUM_BYTES = 32


class CodeCache:
    """A folder of compiled code, with one file for each key.

    Loading damaged code could crash the process, so each entry starts with a checksum.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        """The entry, unless it is missing or damaged."""
        try:
            entry = (self._folder / key).read_bytes()
        except OSError:
            return None
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return code if checksum == _checksum(key, code) else None

    def put(self, key: str, code: bytes) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / key, _checksum(key, code) + code)
        except OSError as error:
            problem = f"cannot write to the kernel cache {os.fspath(self._folder)!r}"
            warnings.warn(
                f"{problem} ({error.strerror}): kernels will be compiled again", stacklevel=1
            )


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file in one step, so that other processes never read a half-written one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        partial = Path(staging, path.name)
        partial.write_bytes(data)
        with suppress(FileNotFoundError):
            shutil.copymode(path, partial)
        partial.replace(path)


@functools.cache
def emitter_version(device: str) -> str:
    """A hash of the source files that generate the device's kernels, for use in cache keys."""
    digest, here = hashlib.sha256(), Path(__file__).parent
    for folder in (here / device, here / "kernels", Path(ops.__file__).parent):
        for path in sorted(folder.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
