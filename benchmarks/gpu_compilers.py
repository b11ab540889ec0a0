"""Compiles an OpenCL kernel for an Intel, an NVIDIA and an AMD GPU, and reads the machine code.

No GPU is needed. Intel's compiler is the one in its driver. For the other two, clang and libclc
stand in for the driver's front end, and for NVIDIA its own `ptxas` then makes the machine code.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Syntax(NamedTuple):
    """Patterns for the lines of one vendor's assembly. A label's or a jump's group is the name."""

    instruction: str
    label: str
    jump: str
    multiply_add: str  # of floats, since those of integers also compute addresses
    memory: str


_INTEL = Syntax(
    r"^(\(\S+\))?\s+[a-z][\w.]* ",
    r"^(\w+):",
    r"\b(?:while|jmpi) +(?:\(\S+\))? +(\w+)",
    r" mad \(\S+\) +\S+:f ",
    r" send",
)
_NVIDIA = Syntax(
    r"^\s+/\*[0-9a-f]+\*/", r"^(\.L\w+):", r"BRA.*`\((\S+)\)", r" FFMA", r" (LD|ST)[GSL]?[. ]"
)
_AMD = Syntax(
    r"^\t[a-z]\w+_",
    r"^(\.LBB\w+):",
    r"s_c?branch\w* (\S+)",
    r"\tv_(fmac?|mac|mad)_f32",
    r"\t(global_|ds_|buffer_|flat_|scratch_|s_load)",
)


class Loop(NamedTuple):
    """The counts of a loop's instructions."""

    multiply_adds: int = 0
    instructions: int = 0
    memory: int = 0  # loads and stores


class Code(NamedTuple):
    """What a compiler made of one kernel."""

    loop: Loop
    registers: int
    spills: int  # bytes for each work item
    private: int  # likewise, of all that it keeps in memory


def inner_loop(assembly: str, syntax: Syntax) -> Loop:
    """Of the innermost loops that multiply, the one that does so most. If none does, of all."""
    lines, labels, ends = assembly.splitlines(), dict[str, int](), dict[int, int]()
    for number, line in enumerate(lines):
        if label := re.search(syntax.label, line):
            labels[label[1]] = number
        elif (jump := re.search(syntax.jump, line)) and jump[1] in labels:
            ends[labels[jump[1]]] = number

    def counted(start: int) -> Loop:
        patterns = syntax.multiply_add, syntax.instruction, syntax.memory
        body = lines[start : ends[start] + 1]
        return Loop(*(sum(bool(re.search(each, line)) for line in body) for each in patterns))

    loops = {start: counted(start) for start in ends}
    loops = {start: loop for start, loop in loops.items() if loop.multiply_adds} or loops
    innermost = (a for a in loops if not any(a < b and ends[b] <= ends[a] for b in loops))
    return max((loops[start] for start in innermost), default=Loop())


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    if not found:
        raise ValueError(f"the compiler's output has no {pattern!r}")
    return int(found[1])


class Compilers:
    """The compilers that `make gpu-kernels` has unpacked into a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._vendors: dict[str, Callable[[Path], Code]] = {
            "Intel Tiger Lake": self._intel,
            "NVIDIA sm_86": self._nvidia,
            "AMD gfx1030": self._amd,
        }
        self.vendors = list(self._vendors)

    def has_subgroups(self, vendor: str) -> bool:
        """NVIDIA's driver has none. AMD's has, but libclc lacks their functions."""
        return vendor.startswith("Intel")

    def compile(self, vendor: str, source: str) -> Code:
        """`source` holds one kernel."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "kernel.cl").write_text(source)
            return self._vendors[vendor](Path(scratch))

    def _intel(self, scratch: Path) -> Code:
        """Its registers are those of a thread, which runs 8 to 32 work items, and has 128."""
        options = "-file", "kernel.cl", "-device", "tgllp"
        language = "-options", "-cl-std=CL3.0 -cl-uniform-work-group-size"
        dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(scratch)}
        self._run(scratch, "usr/bin/ocloc", "compile", *options, *language, **dump)
        path = max(scratch.glob("*.asm"), key=os.path.getmtime)  # it may try several widths
        assembly, width = path.read_text(), _number(r"simd(\d+)", path.name)
        stated = dict(re.findall(r"//\.(spill|private memory) size (\d+)", assembly))
        return Code(
            inner_loop(re.sub(r"//.*", "", assembly), _INTEL),
            _held(assembly),
            int(stated.get("spill", 0)) // width,
            int(stated.get("private memory", 0)) // width,
        )

    def _nvidia(self, scratch: Path) -> Code:
        self._clang(scratch, "nvptx64--nvidiacl", "-march=sm_86")
        options = "-v -arch sm_86 kernel.s -o kernel.cubin"
        facts = self._run(scratch, "nvidia/cu13/bin/ptxas", *options.split())
        assembly = self._run(scratch, "nvidia/cu13/bin/nvdisasm", "-c", "kernel.cubin")
        return Code(
            inner_loop(assembly, _NVIDIA),
            _number(r"Used (\d+) registers", facts),
            _number(r"(\d+) bytes spill stores", facts),
            _number(r"(\d+) bytes stack frame", facts),
        )

    def _amd(self, scratch: Path) -> Code:
        self._clang(scratch, "amdgcn--amdhsa", "-mcpu=gfx1030", "-nogpulib")
        assembly = (scratch / "kernel.s").read_text()
        [kernel] = [each for each in assembly.split("; -- End function") if "s_endpgm" in each]
        return Code(
            inner_loop(kernel, _AMD),
            _number(r"\.vgpr_count: +(\d+)", assembly),
            4 * sum(_number(rf"\.{kind}gpr_spill_count: +(\d+)", assembly) for kind in "sv"),
            _number(r"\.private_segment_fixed_size: +(\d+)", assembly),
        )

    def _clang(self, scratch: Path, triple: str, *options: str) -> None:
        library = str(self._folder / f"usr/lib/clc/{triple}.bc")
        linking = "-Xclang", "-mlink-builtin-bitcode", "-Xclang", library
        common = "-cl-std=CL1.2", "-w", "-O3", "-S", "kernel.cl", "-target", triple
        self._run(scratch, "usr/bin/clang-15", *common, *linking, *options)

    def _run(self, scratch: Path, program: str, *arguments: str, **variables: str) -> str:
        libraries = str(self._folder / "usr/lib/x86_64-linux-gnu")
        run = subprocess.run(
            [self._folder / program, *arguments],
            cwd=scratch,
            env=os.environ | variables | {"LD_LIBRARY_PATH": libraries},
            capture_output=True,
            text=True,
        )
        if run.returncode:
            raise RuntimeError(f"{program} failed:\n{run.stdout}{run.stderr}")
        return run.stdout + run.stderr


def _held(assembly: str) -> int:
    """How many of Intel's 32-byte registers hold a variable at some time."""
    variables = re.findall(r"rf=r size=(\d+) .*\(r(\d+)\.\d+\)", assembly)
    return len({int(first) + n // 32 for size, first in variables for n in range(0, int(size), 32)})
