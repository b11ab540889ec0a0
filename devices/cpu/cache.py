"""Object code on disk. Loading a damaged object would kill the process, so each has a checksum."""

import hashlib
import os
import tempfile
import warnings
from pathlib import Path

_CHECKSUM_BYTES = 32


class ObjectCache:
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
        """Writes atomically, since other processes may be reading."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as staging:
                partial = Path(staging, key)
                partial.write_bytes(_checksum(key, code) + code)
                partial.replace(self._folder / key)
        except OSError as error:
            problem = f"cannot write to the kernel cache {os.fspath(self._folder)!r}"
            warnings.warn(
                f"{problem} ({error.strerror}): kernels will be compiled again", stacklevel=1
            )


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
