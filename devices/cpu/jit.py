"""Compiles LLVM IR to machine code for this CPU, caches that on disk, and loads it."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from flowengine.devices.cache import CodeCache, emitter_version
from flowengine.devices.errors import DeviceError
from flowengine.devices.kernels.language import Target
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
# By the lanes of a vector: the features that bring a dot product of bytes, the best first.
_BYTE_DOTS: dict[int, list[tuple[str, Any]]] = {
    16: [("+avx512vnni", "vnni")],
    8: [("+avxvnni", "vnni")],
    4: [("+i8mm", "usdot"), ("+dotprod", "sdot")],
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
FROM_PYTHON = ("PyThread_acquire_lock", "PyThread_release_lock")


@dataclass(frozen=True)
class InstructionSet:
    """A CPU and its features in LLVM's terms. They decide which instructions kernels may use."""

    triple: str
    cpu: str
    features: str

    @staticmethod
    def of_host() -> "InstructionSet":
        """This machine's, within the cap that the environment sets."""
        features = llvm.get_host_cpu_features().flatten()
        host = InstructionSet(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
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
            workspace=_WORKSPACE,
            unrolls=True,
            pairs_halves=self.cpu == "znver4" and lanes == 16,
        )

    @property
    def description(self) -> str:
        return f"{self.cpu}, {32 * self.target.lanes}-bit vectors"

    def machine(self) -> llvm.TargetMachine:
        _initialise()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)


class Jit:
    """Compiles and loads native functions. Their addresses are valid while this object lives."""

    def __init__(self, instructions: InstructionSet, cache_dir: Path) -> None:
        self.instructions = instructions
        self._cache = CodeCache(cache_dir / "cpu")
        self._machine = instructions.machine()
        # The engine frees the machine that it is given, so it gets one of its own.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), instructions.machine())
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()

    def load(self, description: str, print_function: Callable[[str], str]) -> int:
        """The address of a function, which is printed and compiled only if it is not cached.

        `description` is the cache key, so it must cover everything that determines the code.
        """
        version = emitter_version("cpu"), llvmlite.__version__, llvm.llvm_version_info
        identity = f"{version} {self.instructions} {description}"
        name = "f" + hashlib.sha256(identity.encode()).hexdigest()[:32]
        with self._lock:
            if name not in self._addresses:
                code = self._cache.get(name)
                if code is None:
                    code = compile_object(print_function(name), self._machine)
                    self._cache.put(name, code)
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
                self._engine.finalize_object()
                self._addresses[name] = self._engine.get_function_address(name)
            return self._addresses[name]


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
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    libc = ctypes.CDLL(None)
    paired = ("sincosf",) if hasattr(libc, "sincosf") else ()  # LLVM uses it only where it exists
    for compiled, names in ((libc, FROM_C + paired), (ctypes.pythonapi, FROM_PYTHON)):
        for name in names:
            llvm.add_symbol(name, ctypes.cast(getattr(compiled, name), ctypes.c_void_p).value)
