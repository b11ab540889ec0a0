"""Compiles LLVM IR to machine code for this CPU, caches that on disk, and loads it."""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from flowengine.devices.cache import DiskCache, cache_key
from flowengine.devices.cpu import arm_features
from flowengine.devices.device import Library
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels.target import Target
from flowengine.devices.mappings import drop_library_pages
from flowengine.ops.scalar import LIBRARY_FUNCTIONS
from flowengine.ops.types import NARROW_DTYPES

# Everything that generated code may call, including what LLVM turns some instructions into. An
# unresolved symbol would kill the process, so each is looked up before any code is loaded.
FROM_C = (
    "memcpy",
    "memmove",
    "memset",
    "sched_yield",
    "logf",
    "powf",
    "floorf",
    "ceilf",
    "rintf",
    "sinf",
    "cosf",
    "fmodf",
    *(f"{name}f" for name in LIBRARY_FUNCTIONS),
)
FROM_SOME_C = ("sincosf", "__sincosf_stret", "bzero")  # LLVM uses each only where it exists
# By the lanes of a vector: the features that bring a way to multiply bytes, the best first.
_BYTE_DOTS: dict[int, list[tuple[str, Any]]] = {
    16: [("+avx512vnni", "vnni")],
    8: [("+avxvnni", "vnni")],
    4: [("+i8mm", "smmla"), ("+dotprod", "sdot"), ("+neon", "smull")],
}
CAP_VARIABLE = "FLOWENGINE_MAX_CPU_ISA"
# Each cap, with the x86 features that it switches off. LLVM drops those that build on them too.
_CAPS = {
    "sse4": ("avx",),
    "avx2": ("avx512f", "avxvnni"),
    "avx2_vnni": ("avx512f",),
    "avx512": ("avx512vnni",),
    "all": (),
}
_WORKSPACE = 512 * 1024  # half of a recent core's second-level cache
# `time.perf_counter_ns`, without the GIL. The newer function takes a pointer for its result.
PERF_COUNTER = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"
FROM_PYTHON = ("PyThread_acquire_lock", "PyThread_release_lock", PERF_COUNTER)


@dataclass(frozen=True)
class InstructionSet:
    """A CPU and its features in LLVM's terms. They decide which instructions kernels may use."""

    triple: str
    cpu: str
    features: str

    @staticmethod
    def of_host() -> "InstructionSet":
        """This machine's, within the cap that the environment sets."""
        triple = llvm.get_process_triple()
        if triple.startswith(("aarch64", "arm64")):
            # A core's name would imply features that the chip's other cores may lack.
            host = InstructionSet(triple, "generic", arm_features.host_features())
        else:
            features = llvm.get_host_cpu_features().flatten()
            host = InstructionSet(triple, llvm.get_host_cpu_name(), features)
        return host.capped(os.environ.get(CAP_VARIABLE) or "all")

    def capped(self, cap: str) -> "InstructionSet":
        """Without the features above the cap. The caps are x86's, and leave other CPUs alone."""
        dropped = _CAPS.get(cap.strip().lower())
        if dropped is None:
            raise DeviceError(f"{CAP_VARIABLE} must be one of {', '.join(_CAPS)}, got {cap!r}")
        if not self.is_x86:
            return self
        kept = [each for each in self.features.split(",") if not each[1:].startswith(dropped)]
        return replace(self, features=",".join([*kept, *(f"-{name}" for name in dropped)]))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def target(self) -> Target:
        features = self.features.split(",")
        lanes = 16 if "+avx512f" in features else 8 if "+avx" in features else 4
        # Without F16C, a conversion from half would call a library that may not be there.
        has_halves = not self.is_x86 or (lanes > 4 and "+f16c" in features)
        return replace(
            Target.for_cpu(lanes, self.is_x86),
            narrow_dtypes=tuple(d for d in NARROW_DTYPES if has_halves or d.kind != "f"),
            byte_dot=next((dot for name, dot in _BYTE_DOTS[lanes] if name in features), None),
            has_pmaddubsw={16: "+avx512bw", 8: "+avx2", 4: "+ssse3"}[lanes] in features,
            workspace=_WORKSPACE,
            unrolls=True,
            pairs_halves=self.cpu == "znver4" and lanes == 16,
        )

    @property
    def description(self) -> str:
        name = self.cpu if self.is_x86 else "Arm" + self.features.replace(",", "").replace("+", " ")
        return f"{name}, {32 * self.target.lanes}-bit vectors"

    def machine(self) -> llvm.TargetMachine:
        _initialise(is_foreign=self.triple != llvm.get_process_triple())
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)


class ObjectFile(NamedTuple):
    """One function's machine code, before it is linked."""

    name: str
    code: bytes


class Jit:
    """Compiles native functions, or finds them in the disk cache."""

    def __init__(self, instructions: InstructionSet, cache: DiskCache) -> None:
        self.instructions, self._cache = instructions, cache
        self.identity = f"{llvmlite.__version__} {llvm.llvm_version_info} {instructions}"
        self._lock, self._has_compiled = threading.Lock(), False

    def compile(self, description: str, print_function: Callable[[str], str]) -> ObjectFile:
        """The function is printed and compiled only if it is not cached.

        `description` is the cache key, so it must cover everything that determines the code.
        """
        key = cache_key(self.identity, description)
        with self._lock:
            if (cached := self._cache.get("cpu", key)) is not None:
                return ObjectFile(f"f{key}", cached.tobytes())
            code = compile_object(print_function(f"f{key}"), self._machine)
            self._has_compiled = True
            self._cache.put("cpu", key, code)
            return ObjectFile(f"f{key}", code)

    def release(self) -> None:
        """Compiling leaves some 70 MB of LLVM's library resident, and kernels need none of it."""
        if self._has_compiled:  # since finding the pages takes long in a large process
            self._has_compiled = False
            drop_library_pages(Path(llvmlite.__file__).parent)

    @functools.cached_property
    def _machine(self) -> llvm.TargetMachine:
        return self.instructions.machine()


class CpuLibrary(Library):
    """Its kernels are addresses, which are valid until it is unloaded or collected."""

    def __init__(self, jit: Jit, objects: Sequence[ObjectFile]) -> None:
        self._jit, self._objects = jit, objects

    def unload(self) -> None:
        super().unload()
        # The engine's finalizer takes llvmlite's one lock. Ctrl-C could leave that taken for good.
        lock = llvm.ffi.lib._lock._lock
        was_taken = lock._is_owned()
        vars(self).pop("_engine", None)
        if lock._is_owned() and not was_taken:
            lock.release()

    def _load(self) -> list[int]:
        for each in self._objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(each.code))
        self._engine.finalize_object()
        return [self._engine.get_function_address(each.name) for each in self._objects]

    @functools.cached_property
    def _engine(self) -> llvm.ExecutionEngine:
        """It owns the loaded code. It also frees its machine, and so gets one of its own."""
        return llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._jit.instructions.machine())


def compile_object(source: str, machine: llvm.TargetMachine) -> bytes:
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        optimise(module, machine)
        return bytes(machine.emit_object(module))


def optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Runs a few clean-up passes. Kernels are already vectorised and unrolled as written."""
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


@functools.cache
def _initialise(is_foreign: bool) -> None:
    """Readying LLVM for all kinds of CPU takes a few milliseconds more."""
    if is_foreign:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, function in _outside_functions().items():
        llvm.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


def _outside_functions() -> dict[str, Any]:
    """What generated code may call on this system, by the names that it uses."""
    if sys.platform == "win32":
        libc, kernel = ctypes.CDLL("ucrtbase"), ctypes.CDLL("kernel32")
        # A function with over a page of stack calls the second, which touches each page in turn.
        found = {"sched_yield": kernel.SwitchToThread, "__chkstk": ctypes.CDLL("ntdll")["__chkstk"]}
    else:
        libc = ctypes.CDLL(None)
        found = {name: libc[name] for name in FROM_SOME_C if hasattr(libc, name)}
    found |= {name: libc[name] for name in FROM_C if name not in found}
    return found | {name: ctypes.pythonapi[name] for name in FROM_PYTHON}
