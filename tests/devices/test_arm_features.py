"""Each system's way of listing an Arm CPU's features, with a stand-in for its library."""

import ctypes
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest

from flowengine.devices.cpu import arm_features
from flowengine.devices.cpu.jit import InstructionSet


def linux(hwcap, hwcap2):
    return "linux", {"getauxval": lambda entry: {16: hwcap, 26: hwcap2}[entry.value]}


def macos(**known):
    def sysctlbyname(name, value, *_):
        feature = name.decode().removeprefix("hw.optional.arm.FEAT_")
        if feature not in known:
            return -1
        value[0] = known[feature]
        return 0

    return "darwin", {"sysctlbyname": sysctlbyname}


def windows(*present):
    return "win32", {"IsProcessorFeaturePresent": lambda number: number in present}


@pytest.mark.parametrize(
    "system, expected",
    [
        (linux(0x8FB, 0), "neon"),
        (linux(0x119FFB, 0), "neon lse dotprod"),
        (linux(0x119FFB, 0x2000), "neon lse dotprod i8mm"),
        (macos(LSE=1, DotProd=1), "neon lse dotprod"),
        (macos(LSE=1, DotProd=1, I8MM=0), "neon lse dotprod"),
        (macos(LSE=1, DotProd=1, I8MM=1), "neon lse dotprod i8mm"),
        (windows(34, 43), "neon lse dotprod"),
        (windows(34, 43, 66), "neon lse dotprod i8mm"),
        (("freebsd14", {}), "neon"),
    ],
)
def test_the_system_says_what_the_cpu_has(system, expected, monkeypatch):
    platform, functions = system
    monkeypatch.setattr(arm_features, "sys", SimpleNamespace(platform=platform))
    for loader in ("CDLL", "WinDLL"):
        monkeypatch.setattr(ctypes, loader, lambda _: SimpleNamespace(**functions), raising=False)
    arch = "arm64" if platform == "darwin" else "aarch64"
    monkeypatch.setattr(llvm, "get_process_triple", lambda: f"{arch}-unknown-{platform}")
    assert InstructionSet.of_host().description == f"Arm {expected}, 128-bit vectors"
