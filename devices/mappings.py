"""Memory mappings, through which a process stops holding pages that a file also has."""

import ctypes
import mmap
import re
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from flowengine.devices.errors import OutOfMemoryError
from flowengine.ops.types import Array

_MAP_FIXED = 0x10  # on Linux and macOS. Python's mmap cannot choose an address
_ADDRESS, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Pages(mmap.mmap):
    """Memory that is a mapping of its own, so that a file with the same bytes can replace it."""

    are_replaceable = sys.platform != "win32"  # which cannot map a file over memory that is in use

    @staticmethod
    def allocate(nbytes: int) -> Array:
        try:
            pages = Pages(-1, nbytes, access=mmap.ACCESS_COPY)
        except OSError:
            raise OutOfMemoryError(f"cannot allocate {nbytes} bytes of host memory") from None
        with suppress(AttributeError, OSError):  # where there are huge pages, they fill faster
            pages.madvise(mmap.MADV_HUGEPAGE)
        return np.ndarray(nbytes, np.uint8, pages)

    @staticmethod
    def behind(data: object) -> "Pages | None":
        """The pages, if `data` is an array that covers all of them."""
        owner = data
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return owner if isinstance(owner, Pages) and np.asarray(data).nbytes == len(owner) else None

    def replace_with(self, descriptor: int, offset: int) -> None:
        """Maps the file's copy of the bytes at the same address. Kernels may be reading them.

        A page is then resident only once it is read again. Raises OSError.
        """
        # A fixed mapping that fails may have unmapped the memory, so a plain one is tried first.
        mmap.mmap(descriptor, len(self), access=mmap.ACCESS_COPY, offset=offset).close()
        address, libc = ctypes.addressof(ctypes.c_char.from_buffer(self)), ctypes.CDLL(None)
        libc.mmap.argtypes = _ADDRESS, _SIZE, _INT, _INT, _INT, ctypes.c_int64
        libc.mmap.restype = _ADDRESS
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
        if libc.mmap(address, len(self), access, flags, descriptor, offset) != address:
            raise OSError("a file could not be mapped")


def drop_library_pages(folder: Path) -> None:
    """On Linux, gives back the pages of code and constants of the libraries that are in a folder.

    They stay mapped, and the system brings back those that are used again. A mapping that has been
    written to is left alone, as the loader's relocated tables are, since no file has its bytes.
    """
    if sys.platform != "linux":
        return
    with suppress(OSError):
        libc, report = ctypes.CDLL(None), Path("/proc/self/smaps").read_bytes()
        libc.madvise.argtypes = _ADDRESS, _SIZE, _INT
        heading = rb"(?m)^(\w+)-(\w+) r-.p .* %b/.*\n" % re.escape(bytes(folder.resolve()))
        fields = rb"(?:\w+:.*\n)*?Anonymous: +0 kB\n(?:\w+:.*\n)*?Swap: +0 kB\n"
        for bounds in re.findall(heading + fields, report):
            start, end = (int(each, 16) for each in bounds)
            libc.madvise(start, end - start, mmap.MADV_DONTNEED)
