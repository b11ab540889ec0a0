"""What differs on Windows and macOS, as far as any system can check it."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import flowengine as fe
from flowengine import ops
from flowengine.devices import host
from flowengine.devices.cache import source_hash
from flowengine.devices.cpu import jit
from flowengine.devices.cpu.jit import CpuLibrary, InstructionSet, Jit
from flowengine.devices.cpu.printer import LlvmPrinter, print_kernel
from flowengine.devices.cpu.runner_code import print_help, print_lead
from flowengine.ops.types import INT64
from flowengine.options import open_cache
from tests.devices.test_instruction_sets import AVX2, assembly_of, kernels_of
from tests.support.nets import Net

FAMILIES = "activations", "library_functions", "remainders_and_bits", "movement"
SYSTEMS = {
    "windows": (InstructionSet("x86_64-pc-windows-msvc-elf", "haswell", AVX2), ["__chkstk"]),
    "macos": (InstructionSet("arm64-apple-darwin", "apple-m1", "+neon"), jit.FROM_SOME_C),
}
CALL = re.compile(r"(?m)^\s(?:bl\s+|movabsq\s+\$|adrp\s+\w+, )_*(?!lCPI)([A-Za-z]\w*)")


@pytest.mark.skipif(sys.platform == "win32", reason="llvmlite writes only ELF there")
@pytest.mark.parametrize("system", SYSTEMS)
def test_kernels_call_only_functions_that_are_looked_up(system):
    instructions, own = SYSTEMS[system]
    target, machine = instructions.target, instructions.machine()
    signatures = [each for family in FAMILIES for each in kernels_of(family, target)]
    sources = [print_kernel(signature, target, "f") for signature in signatures]
    sources += [each(instructions, "f") for each in (print_lead, print_help)]
    called = {name for source in sources for name in CALL.findall(assembly_of(source, machine))}
    known = {name.lstrip("_") for name in (*jit.FROM_C, *jit.FROM_PYTHON, *own)}
    assert {"sched_yield", "logf"} <= called <= known


def test_a_kernel_may_take_many_pages_of_stack(tmp_path):
    """Windows grows a stack only page by page, so it has to be probed."""
    instructions = InstructionSet.of_host()

    def print_function(name):
        k = LlvmPrinter(instructions.target, name, 2)
        words = k.array(INT64, 20_000)
        words.store(k.parameters[0], k.var(7))
        return k.finish(words.load(k.parameters[1]))

    compiler = Jit(instructions, open_cache(tmp_path))
    library = CpuLibrary(compiler, [compiler.compile("a large frame", print_function)])
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.kernels[0])
    with ThreadPoolExecutor(1) as new_thread:
        assert new_thread.submit(function, 0, 0).result() == 7


def test_the_memory_is_of_a_likely_size():
    assert 2**28 < host.memory() < 2**46


def test_the_version_covers_the_lower_floors_of_a_checkout_without_links(tmp_path, monkeypatch):
    monkeypatch.setattr(ops, "__path__", [str(shutil.copytree(ops.__path__[0], tmp_path / "ops"))])
    monkeypatch.setattr(fe, "_IMPORT_TIME", np.inf)
    before = source_hash()
    assert source_hash() == before
    (tmp_path / "ops/dense.py").write_text("# changed")
    assert source_hash() != before


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    net = Net()
    onnx.save(net.model(net.Neg(net.input([2], name="\u732b"))), tmp_path / "model.onnx")
    command = sys.executable, "-m", "flowengine", "inspect", tmp_path / "model.onnx"
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    printed = subprocess.check_output([*command, "--devices", "cpu"], env=environment)
    assert rb"\u732b" in printed
