"""The disk cache: a folder of entries that many processes may read, fill and clear at once.

An entry is one file, in a subfolder for its kind. Its name is a hash of all that its contents
depend on. It is written under another name and then renamed, and is never changed afterwards. It
ends with a checksum, since loading damaged code could crash the process.
"""

import functools
import mmap
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from blake3 import blake3
from xxhash import xxh3_128

from flowengine.devices.mappings import Pages
from flowengine.devices.memory.buffers import Buffer
from flowengine.ops.types import Array

Kind: TypeAlias = Literal["models", "sources", "cpu", "opencl", "costs"]

DEFAULT_LIMIT = 10 * 10**9
CHUNK = 1 << 18  # bytes that stay in a core's cache between being read and being hashed
_CHECKSUM_BYTES = 16
_BLOCK = 4096  # the least that a file takes on a disk
_LEAST_MAPPED = 1 << 20  # smaller entries are read, since a mapping keeps a file open
_UNCHECKED_SHARE = 1 / 16  # of the limit, which a process may write before it lists the folder
_FOLDER_ATTEMPTS = 8
_ABANDONED_SECONDS = 600  # without a change, after which a half-written entry has lost its writer
_PARTIAL = ".partial"
# An empty file beside a large entry has the time of its last use. Touching the entry itself would
# make a container copy it out of its image.
_USED = ".used"
_SOURCES = ".py", ".pyc", ".toml"
_FLOORS = "devices", "ops", "schedulers"
# The folder may hold the user's own files too. Earlier releases began some names with an f.
_ENTRY_NAME = re.compile(r"f?[0-9a-f]{32}(\.[0-9a-f]+\.partial)?")


class CacheWarning(UserWarning):
    """Something could not be kept in the cache, and will be compiled again."""


class Entry(NamedTuple):
    """One file of the cache."""

    kind: Kind
    path: str
    nbytes: int
    last_use: float  # as `time.time` gives it

    @property
    def is_partial(self) -> bool:
        return self.path.endswith(_PARTIAL)

    def remove(self) -> None:
        for path in self.path, self.path + _USED:
            Path(path).unlink(missing_ok=True)


class DiskCache:
    """Keeps at most `limit` bytes in a folder, and drops the least recently used entries."""

    def __init__(self, folder: Path, limit: int = DEFAULT_LIMIT) -> None:
        self.folder, self.limit = folder.absolute(), limit
        self._unchecked = 0  # bytes written since the last `trim`

    def get(self, kind: Kind, key: str) -> Array | None:
        """The entry's bytes, unless it is missing or damaged. Processes share a large one's."""
        path = self.folder / kind / key
        try:
            with path.open("rb") as file:
                contents = _checked_contents(file, key)
        except (OSError, ValueError):
            return None
        with suppress(OSError):  # the cache may be read-only
            if len(contents) < _LEAST_MAPPED:
                os.utime(path)
            else:
                path.with_suffix(_USED).touch()
        return contents

    def put(self, kind: Kind, key: str, *parts: Any) -> None:
        """Writes the parts, which are bytes or arrays of them. A failure is only a warning.

        A part that lies in `Pages` must start on a page of the entry, which then replaces them.
        """
        nbytes, folder = sum(map(len, parts)) + _CHECKSUM_BYTES, self.folder / kind
        if nbytes > self.limit:
            if self.limit:
                self._warn(kind, f"an entry is larger than cache_limit, {self.limit} bytes")
            return
        self._unchecked += max(nbytes, _BLOCK)
        if self._unchecked > self.limit * _UNCHECKED_SHARE:
            self.trim(room=nbytes)
        try:
            _make_folder(folder)
            # The file is missing if another process has cleared the cache meanwhile.
            with suppress(FileNotFoundError), ExitStack() as stack:
                with replacing(folder / key) as file:
                    file.writelines([*parts, _checksum(key, parts)])
                    if paged := _pages_among(parts):
                        # By name it might be another process's entry, once it has been renamed.
                        stack.callback(os.close, written := os.dup(file.fileno()))
                for pages, offset in paged:
                    pages.replace_with(written, offset)
        except OSError as error:
            # Windows does not replace a file that is in use. Then another writer was quicker.
            is_in_use = isinstance(error, PermissionError) and error.filename2 is not None
            if not (is_in_use and sys.platform == "win32"):
                self._warn(kind, error.strerror)

    def entries(self) -> Iterator[Entry]:
        for kind in get_args(Kind):
            with suppress(OSError), os.scandir(self.folder / kind) as files:
                for file in files:
                    with suppress(OSError):  # another process has just removed it
                        if _ENTRY_NAME.fullmatch(file.name):
                            yield _entry(kind, file)

    def trim(self, room: int = 0) -> None:
        """Brings the cache so many bytes under its limit, if this process has added to it."""
        if not self._unchecked:
            return
        self._unchecked, abandoned = 0, time.time() - _ABANDONED_SECONDS
        for entry in sorted(self.entries(), key=lambda entry: entry.last_use, reverse=True):
            is_abandoned = entry.is_partial and entry.last_use < abandoned
            room += 0 if is_abandoned else entry.nbytes
            if is_abandoned or room > self.limit:
                with suppress(OSError):
                    entry.remove()

    def _warn(self, kind: Kind, cause: str | None) -> None:
        what = "model" if kind in ("models", "sources") else "kernel"
        problem = f"cannot write to the {what} cache {os.fspath(self.folder / kind)!r}"
        warnings.warn(
            f"{problem} ({cause}): {what}s will be compiled again", CacheWarning, stacklevel=1
        )


def cache_key(*parts: object) -> str:
    """A hash of the parts' `repr`, and of this version of flowengine."""
    return blake3(repr((version(), parts)).encode()).hexdigest(16)


@functools.cache
def version() -> str:
    """The `source_hash` as it was when this process first used a cache."""
    return source_hash()


def source_hash() -> str:
    """A hash of flowengine's source files, and of the versions of Python and NumPy.

    If a file has changed since flowengine was imported, nobody knows which code this process runs.
    Then the result is random, so that it shares no entry with another process.
    """
    package = sys.modules["flowengine"]
    digest = xxh3_128(f"{sys.version_info[:2]} {np.__version__} {sys.byteorder}".encode())
    if paths := _source_files("flowengine", skipped=_FLOORS):
        # Python says where the lower floors are, since a checkout may lack its links to them.
        paths += (path for floor in _FLOORS for path in _source_files(f"flowengine.{floor}"))
    # With no files of its own, the code is in a zip archive or is frozen into the program.
    for path in paths or [getattr(package.__loader__, "archive", sys.executable)]:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 - it is quicker
            digest.update(file.readall())
            status = os.fstat(file.fileno())
            # On Windows `st_ctime` is when the file was made.
            changed = status.st_mtime if sys.platform == "win32" else status.st_ctime
            if package._IMPORT_TIME < changed <= time.time():
                return os.urandom(16).hex()
    return digest.hexdigest()


def _source_files(package: str, skipped: Iterable[str] = ()) -> list[str]:
    paths: list[str] = []
    for folder, inner, names in os.walk(import_module(package).__path__[0], followlinks=True):
        inner[:] = sorted(set(inner) - {"__pycache__", *skipped})
        paths += (f"{folder}/{name}" for name in sorted(names) if name.endswith(_SOURCES))
    return paths


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is whole, so that nobody reads a half-written one."""
    partial = path.with_name(f"{path.name[:40]}.{os.urandom(6).hex()}{_PARTIAL}")
    try:
        with partial.open("x+b") as file:
            with suppress(FileNotFoundError):
                partial.chmod(path.stat().st_mode)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _make_folder(folder: Path) -> None:
    """An attempt fails if another process is just removing the folder, which it may do again."""
    for _ in range(_FOLDER_ATTEMPTS - 1):
        with suppress(FileExistsError, FileNotFoundError):
            return folder.mkdir(parents=True, exist_ok=True)
    folder.mkdir(parents=True, exist_ok=True)


def _pages_among(parts: Iterable[Any]) -> list[tuple[Pages, int]]:
    """Those of an entry's parts that lie in `Pages`, with their offsets."""
    found, offset = [], 0
    for part in parts:
        if (pages := Pages.behind(part)) is not None:
            found.append((pages, offset))
        offset += len(part)
    return found


def _entry(kind: Kind, file: os.DirEntry[str]) -> Entry:
    status, last_hit = file.stat(), 0.0
    if status.st_size >= _LEAST_MAPPED:
        with suppress(FileNotFoundError):
            last_hit = Path(file.path + _USED).stat().st_mtime
    return Entry(kind, file.path, status.st_size, max(status.st_mtime, last_hit))


def _checked_contents(file: BinaryIO, key: str) -> Array:
    """Raises ValueError for a damaged entry.

    The checksum reads the file and not the mapping, so that weights which are never used, as most
    of an embedding table, do not become resident.
    """
    nbytes = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
    chunks = (file.read(min(CHUNK, nbytes - start)) for start in range(0, nbytes, CHUNK))
    if _checksum(key, chunks) != file.read():
        raise ValueError("the checksum is wrong")
    if nbytes >= _LEAST_MAPPED:
        return np.frombuffer(mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_COPY), np.uint8)
    file.seek(0)
    contents: Array = Buffer.on_host(nbytes).native
    contents[:] = np.frombuffer(file.read(nbytes), np.uint8)
    return contents


def _checksum(key: str, parts: Iterable[Any]) -> bytes:
    digest = xxh3_128(key.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()
