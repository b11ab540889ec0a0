"""Runs the kernels' tests on Oclgrind, a simulator that reports races and invalid accesses."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

# Oclgrind 21.10 miscomputes some optimised vector selects, such as `m ? 7 : x` beside `m ? 0 : y`.
OPTIONS = ["--data-races", "--max-errors", "20", "--build-options", "-cl-opt-disable"]

# Each breaks a kernel in a way that PoCL need not notice.
FAULTS = {
    "data race": "Printer.barrier = lambda k: None",
    "Invalid write": "Printer.print_partial_store = lambda k, p, v, count: k.print_store(p, v)",
}


def complaints(selection, fault=""):
    """Oclgrind exits with 0 whatever it finds, so its words are what counts."""
    if not shutil.which("oclgrind"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Oclgrind is not installed")
    script = (
        "import pytest, sys\n"
        "from flowengine.devices.opencl.printer import OpenClPrinter as Printer\n"
        f"{fault}\n"
        "sys.exit(pytest.main(['--capture=no', '-p', 'no:cacheprovider', *sys.argv[1:]]))"
    )
    command = ["oclgrind", *OPTIONS, sys.executable, "-c", script]
    run = subprocess.run(
        [*command, *selection], capture_output=True, text=True, cwd=Path(__file__).parents[2]
    )
    assert re.search(r"^opencl: Oclgrind Simulator", run.stdout, re.MULTILINE), run.stdout
    assert fault or (run.returncode == 0 and " skipped" not in run.stdout), run.stdout
    return re.sub(r"(?m)^\d+ warnings? generated.\n", "", run.stderr)  # its compiler ignores -w


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["cpu", "integrated", "discrete"])
def test_layers_and_operators(kind):
    files = [
        "tests/api/test_layers.py",
        "tests/devices/test_operators.py",
        "tests/devices/test_precision.py",
    ]
    assert complaints([*files, "-k", f"opencl-{kind}"]) == ""


def test_every_tile():
    assert complaints(["tests/devices/test_tiles.py"]) == ""


def test_the_forms_for_gpus():
    selection = "not more_elements_than_32_bits"  # which would take gigabytes of shadow memory
    assert complaints(["tests/devices/test_gpu_forms.py", "-k", selection]) == ""


def test_bad_indices():
    assert complaints(["tests/devices/test_opencl.py", "-k", "bad_indices"]) == ""


@pytest.mark.parametrize("words", FAULTS)
def test_a_planted_fault_is_found(words):
    selection = ["tests/devices/test_tiles.py::test_float_tile[4x1x4 in groups of 8x8, staging 16]"]
    assert words in complaints(selection, FAULTS[words])
