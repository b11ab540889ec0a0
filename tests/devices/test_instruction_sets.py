"""Kernels for other processors: compiled for each, and run here in each one's shapes."""

import re
from dataclasses import replace
from functools import partial

import llvmlite.binding as llvm
import pytest

import flowengine as fe
from flowengine.devices.cpu import jit
from flowengine.devices.cpu.jit import InstructionSet
from flowengine.devices.cpu.printer import print_kernel
from flowengine.devices.cpu.runner_code import print_help, print_lead
from flowengine.devices.kernels.lowered import LoweredModel
from flowengine.devices.kernels.lowering import refusal
from flowengine.devices.kernels.tiles import core_tiles
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.options import LoadOptions
from tests.devices.test_operators import FAMILIES, check
from tests.support.nets import Net

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# Each with the instructions that its float and 8-bit products must use.
SETS = {
    "sse2": (InstructionSet(X86, "x86-64", "+sse2"), r"mulps.*xmm", r"pmaddwd"),
    "avx2": (InstructionSet(X86, "haswell", AVX2), r"vfmadd.*ymm", r"vpmaddwd.*ymm"),
    "avx-vnni": (
        InstructionSet(X86, "alderlake", f"{AVX2},+avxvnni"),
        r"vfmadd.*ymm",
        r"vpdpbusd.*ymm",
    ),
    "avx512": (InstructionSet(X86, "skylake-avx512", AVX512), r"vfmadd.*zmm", r"vpmaddwd.*zmm"),
    "avx512-vnni": (
        InstructionSet(X86, "icelake-server", f"{AVX512},+avx512vnni"),
        r"vfmadd.*zmm",
        r"vpdpbusd.*zmm",
    ),
    "neon": (InstructionSet(ARM, "generic", "+neon"), r"fmla.*\.4s", r"sadalp"),
    "neon-dotprod": (InstructionSet(ARM, "generic", "+neon,+dotprod"), r"fmla.*\.4s", r"\bsdot"),
    "neon-i8mm": (InstructionSet(ARM, "generic", "+neon,+dotprod,+i8mm"), r"fmla.*\.4s", r"smmla"),
}
SAMPLE = [
    "matrix_products",
    "winograd",
    "winograd_along_sequences",
    "transposed_products",
    "attention",
    "depthwise",
    "normalisation",
    "quantized",
]


def kernels_of(family, target):
    opset, build = FAMILIES[family]
    net = Net(opset)
    graph = prepare_graph(read_graph(net.model(*build(net))), LoadOptions("ordered"), []).graph
    workloads = [w for w in graph.workloads if not w.is_view and not refusal(w, target)]
    return LoweredModel(workloads, target, partial(core_tiles, target)).signatures


def assembly_of(source, machine):
    with llvm.parse_assembly(source) as module:
        jit.optimise(module, machine)
        return machine.emit_assembly(module)


@pytest.mark.parametrize("name", SETS)
def test_kernels_compile_to_the_right_instructions(name):
    instructions, for_floats, for_bytes = SETS[name]
    target, machine = instructions.target, instructions.machine()
    sources = [
        print_kernel(signature, target, "f")
        for family in SAMPLE
        for signature in {type(s.kernel): s for s in kernels_of(family, target)}.values()
    ]
    sources += [each(instructions, "f") for each in (print_lead, print_help)]
    code = "\n".join(assembly_of(source, machine) for source in sources)
    assert re.search(for_floats, code) and re.search(for_bytes, code)
    assert "pmaddubsw" not in code  # which saturates
    called = re.findall(r"^\s(?:bl\s+|movabsq\s+\$)([A-Za-z_]\w*)", code, re.MULTILINE)
    assert "sched_yield" in code and set(called) <= {*jit.FROM_C, *jit.FROM_PYTHON}


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "apple-darwin", "pc-windows-msvc"])
@pytest.mark.parametrize("printer", [print_lead, print_help])
def test_the_runner_has_its_barriers_and_timer_on_arm(system, printer):
    """An emulator would not miss a barrier. Programs may not read Arm's counter of cycles."""
    instructions = InstructionSet(f"aarch64-{system}", "generic", "+neon,+lse")
    code = assembly_of(printer(instructions, "f"), instructions.machine())
    assert set(re.findall(r"\smrs\s+\w+, (\w+)", code)) == {"CNTVCT_EL0"}
    atomics = re.findall(r"\s(?:swp|cas|ldadd)(\w*)\s", code)
    assert set(atomics) == {"al"} and "ldar" in code and "isb" in code  # al: acquire and release


@pytest.mark.parametrize("name", ["sse2", "avx2", "avx512", "neon"])
@pytest.mark.parametrize("family", SAMPLE)
def test_their_vector_widths_and_tiles_are_right_here(name, family, monkeypatch, tmp_path):
    """LLVM splits or joins the vectors to suit this machine. Arm's products of bytes need Arm."""
    narrow_dtypes = InstructionSet.of_host().target.narrow_dtypes
    target = replace(SETS[name][0].target, narrow_dtypes=narrow_dtypes, byte_dot=None)
    monkeypatch.setattr(InstructionSet, "target", target)
    with fe.Engine(["cpu"], cache_dir=tmp_path) as engine:
        check(family, engine)


@pytest.mark.parametrize(
    "cap, used, unused",
    [
        ("sse4", r"\smulps.*xmm", r"[yz]mm|vfmadd|vpdpbusd"),
        ("avx2", r"vfmadd.*ymm", r"zmm|%k\d|vpdpbusd"),
        ("AVX2_VNNI", r"vpdpbusd.*ymm", r"zmm|%k\d"),
        ("avx512", r"vfmadd.*zmm", r"vpdpbusd"),
        ("all", r"vpdpbusd.*zmm", r"pmaddwd"),
    ],
)
def test_a_cap_keeps_newer_instructions_out(cap, used, unused):
    newest = InstructionSet(X86, "sapphirerapids", f"{AVX512},+avx512vnni,+avxvnni,+avx512bf16")
    capped = newest.capped(cap)
    code = "\n".join(
        assembly_of(print_kernel(signature, capped.target, "f"), capped.machine())
        for family in ("matrix_products", "quantized")
        for signature in {type(s.kernel): s for s in kernels_of(family, capped.target)}.values()
    )
    assert re.search(used, code) and not re.search(unused, code)


def test_the_environment_sets_the_cap(monkeypatch):
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", "sse4")
    with fe.Engine(["cpu"]) as engine:
        assert "128-bit" in engine.device("cpu").description
        check("matrix_products", engine)
    monkeypatch.setenv("FLOWENGINE_MAX_CPU_ISA", "avx3")
    with pytest.raises(fe.DeviceError, match=r"must be one of sse4, avx2, .*got 'avx3'"):
        fe.Engine(["cpu"])
