"""Finds a model's files: on this machine, or on the Hugging Face Hub."""

import functools
import io
import os
import posixpath
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from flowengine.importers.file_kinds import require_weights
from flowengine.ops.errors import InputError, ModelError, missing_extra
from flowengine.ops.types import require

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_HUB = "hf://"
_CACHED_REPO = re.compile(r"(models|datasets|spaces|kernels)--.+")


class ModelFile:
    """A model's file on this machine, and the way to any external data that belongs with it."""

    def __init__(self, path: Path, fetch: Callable[[str], object] | None = None) -> None:
        """`fetch` downloads a file that belongs beside this one."""
        self.path, self.fetch = path, fetch
        self.locations: set[str] = set()  # of the data files that have been asked for
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._lock = threading.RLock()  # for the open file's position

    @staticmethod
    def find(source: str | os.PathLike[str]) -> "ModelFile":
        """Downloads an `hf://` source into the hub's cache, unless it is there."""
        if isinstance(source, str) and source.startswith(("http://", "https://")):
            raise InputError(f"download {source!r} first: only {_HUB} models are fetched")
        if not (isinstance(source, str) and source.startswith(_HUB)):
            return ModelFile(Path(source))
        address = _hub_address(source)
        path = _download(address)
        # The cache names a folder after each commit. A branch might move between two downloads.
        commit = path.parents[address.path_in_repo.count("/")].name

        @functools.cache
        def fetch(name: str) -> None:
            beside = posixpath.join(posixpath.dirname(address.path_in_repo), name)
            _download(replace(address, revision=commit, path_in_repo=beside))

        return ModelFile(path, fetch)

    def read(self) -> bytes:
        with self.reading() as file:
            return file.read()

    @contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        """The file, at its start. It stays open, so it can be read again even if it is deleted."""
        try:
            with self._lock:
                file = self._opened
                if isinstance(file, io.FileIO):
                    self._require_unchanged(self.path, os.fstat(file.fileno()))
                file.seek(0)
                yield file
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise ModelError(
                f"cannot read model {str(self.path)!r}: {cause}", stage="file"
            ) from None

    def require_unchanged(self) -> None:
        with self.reading():
            for location in self.locations.copy():
                self.data_file(location)

    def data_file(self, location: str) -> Path:
        """The path of an external data file, which must be inside the model's folder.

        So must the target of a link. If the model is a link too, the folders that it leads through
        count as its own. In the hub's cache, links may also lead to where that keeps contents.
        """
        outside = f"its data file {location!r} is outside the model's folder"
        named = Path(os.path.normpath(location))
        require(not named.anchor and os.pardir not in named.parts, outside)
        if self.fetch:
            self.fetch(named.as_posix())
        folders, stores = self._places
        home = next((each for each in folders if os.path.lexists(each / location)), folders[0])
        path = Path(os.path.realpath(home / location))
        require(any(map(path.is_relative_to, (*folders, *stores))), outside)
        require(path.is_file(), f"its data file {location!r} is missing from {str(folders[0])!r}")
        self._require_unchanged(path, path.stat())
        require_weights(path, f"its data file {location!r}")
        self.locations.add(location)
        return path

    @functools.cached_property
    def _opened(self) -> BinaryIO:
        file = io.FileIO(self.path)
        if not file.seekable():  # a pipe can be read only once
            with file:
                return io.BytesIO(file.readall())
        weakref.finalize(self, file.close).atexit = False  # the cache may read it at exit
        return file

    def _require_unchanged(self, path: Path, status: os.stat_result) -> None:
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        is_same = self._stamps.setdefault(path, stamp) == stamp
        require(is_same, f"{str(path)!r} has changed since the model was loaded: load it again")

    @functools.cached_property
    def _places(self) -> tuple[list[Path], list[Path]]:
        """The model's folders, in the order of its links, and the blob stores that serve them."""
        link, folders = self.path, [self.path.parent.resolve()]
        while link.is_symlink():  # which ends, since the model has been read
            link = folders[-1] / link.readlink()
            folders.append(link.parent.resolve())
        stores = [store for folder in folders for store in _blob_stores(folder)]
        # A store holds other models' files too, so a model may not name what is in it.
        return [each for each in folders if not any(map(each.is_relative_to, stores))], stores


def _blob_stores(folder: Path) -> list[Path]:
    """Where the hub's cache keeps the contents of a folder's files, if it is in a snapshot.

    CACHE/REPO/snapshots/COMMIT/FILE is a link into CACHE/REPO/blobs. What is there may be a link
    in turn, into CACHE/blobs, which all repositories share.
    """
    for snapshots in folder.parents:
        repo = snapshots.parent
        if snapshots.name == "snapshots" and _CACHED_REPO.fullmatch(repo.name):
            return [repo / "blobs", repo.parent / "blobs"]
    return []


def subject_of(file: ModelFile | None) -> str:
    return "the data" if file is None else repr(str(file.path))


def _hub_address(source: str) -> "HfUri":
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        raise missing_extra("a model from the hub", "hub") from None
    rule = f"a hub model is named hf://owner/repo/path, got {source!r}"
    try:
        address = parse_hf_uri(source)
    except ValueError as error:
        raise InputError(f"{rule}: {getattr(error, 'msg', error)}") from None
    if address.is_bucket:
        raise InputError(f"{rule}: that is in a bucket, so download it first")
    # The revision and the path both become paths in the cache.
    parts = f"{address.revision or 'main'}/{address.path_in_repo}".split("/")
    if {"", os.curdir, os.pardir} & set(parts):
        raise InputError(rule)
    return address


def _download(address: "HfUri") -> Path:
    from huggingface_hub import hf_hub_download

    repo, path, kind = address.id, address.path_in_repo, address.type
    try:
        return Path(hf_hub_download(repo, path, repo_type=kind, revision=address.revision))
    except Exception as error:  # the kinds differ with the HTTP library that its release uses
        place = repo if kind == "model" else f"{kind}s/{repo}"
        raise ModelError(
            f"cannot get {path!r} from {_HUB}{place}: {error}", stage="file"
        ) from error
