"""Asks the operating system which optional instructions an Arm CPU has.

LLVM's own answer leaves out the products of bytes on Linux, and is empty on macOS. The system also
knows what all the cores have in common, which matters where big and little ones differ.
"""

import ctypes
import sys
from typing import NamedTuple

_AT_HWCAP, _AT_HWCAP2 = 16, 26


class _Feature(NamedTuple):
    """How each system names one feature."""

    linux: tuple[int, int]  # an entry of the auxiliary vector, and a bit of it
    macos: str  # for `sysctlbyname`
    windows: int  # for `IsProcessorFeaturePresent`


# By their names in LLVM.
_FEATURES = {
    "lse": _Feature((_AT_HWCAP, 8), "hw.optional.arm.FEAT_LSE", 34),  # atomics in one instruction
    "dotprod": _Feature((_AT_HWCAP, 20), "hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _Feature((_AT_HWCAP2, 13), "hw.optional.arm.FEAT_I8MM", 66),
}


def host_features() -> str:
    """In LLVM's notation. A system that is not known here gets plain NEON."""
    return ",".join(["+neon", *(f"+{name}" for name, each in _FEATURES.items() if _has(each))])


def _has(feature: _Feature) -> bool:
    found = False
    if sys.platform == "linux":
        getauxval, (entry, bit) = ctypes.CDLL(None).getauxval, feature.linux
        getauxval.restype = ctypes.c_ulong
        found = bool(getauxval(ctypes.c_ulong(entry)) >> bit & 1)
    elif sys.platform == "darwin":
        value, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        answer = ctypes.pointer(value), ctypes.pointer(size)
        ctypes.CDLL(None).sysctlbyname(feature.macos.encode(), *answer, None, ctypes.c_size_t(0))
        found = bool(value.value)  # it stays 0 if the system is too old to know the name
    elif sys.platform == "win32":
        found = bool(ctypes.WinDLL("kernel32").IsProcessorFeaturePresent(feature.windows))
    return found
