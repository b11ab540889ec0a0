"""flowengine on an aarch64 Python under qemu-user, as three CPUs. `make test-arm` sets it up.

Nothing is forced: each finds its features as it would on a board. The emulator does not reorder
loads and stores as Arm may, so it cannot test the runner's ordering of those.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import arm
from tests.arm.run_models import outputs_of
from tests.support.nets import assert_matches

pytestmark = pytest.mark.timeout(3600)
long = pytest.mark.exhaustive

# With the instructions of which each must choose one for its products of bytes.
CPUS = {"cortex-a53": {"smull"}, "cortex-a76": {"sdot"}, "max": {"smmla", "usmmla"}}
SMALL_MODELS = ["mnist_opset8.onnx", "kws_dscnn_int8.tflite"]
MORE_MODELS = ["resnet8_cifar_f32.tflite", "mobilenet_v2_224_uint8.tflite"]

# Files of tests, and what to pick from them.
SHORT = (
    ["devices/test_byte_products.py", "devices/test_narrow_products.py", "devices/test_cpu.py"],
    "(exact and cpu-guarded) or (saturate and all) or offer_their_cores",
)
BYTES = (
    ["devices/test_operators.py", "importers/test_onnx_narrow_weights.py"],
    "cpu-guarded-quantized or (cpu-guarded and onnx_runtime) or (two_bits and cpu)",
)
FLOATS = (
    ["devices/test_operators.py", "devices/test_attention.py"],
    "cpu-guarded and (attention or matrix_products or winograd or activations)",
)
THREADS = (["devices/test_shared_products.py"], "widest and (bytes_ or large_steps)")


@pytest.fixture
def emulate(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FLOWENGINE_TEST_HOST_PYTHON", sys.executable)
    root = Path(os.environ["FLOWENGINE_TEST_ARM_ROOT"])

    def run(cpu, *arguments):
        command = ["qemu-aarch64", "-cpu", cpu, "-L", root, root / "usr/bin/python3", *arguments]
        done = subprocess.run(command, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
        return done.stdout

    return run


@pytest.mark.parametrize("names", [SMALL_MODELS, pytest.param(MORE_MODELS, marks=long)])
@pytest.mark.parametrize("cpu", CPUS)
def test_models_give_what_they_give_here(emulate, model_folder, cpu, names):
    paths = [model_folder / name for name in names]
    instructions, found = pickle.loads(emulate(cpu, "-m", "tests.arm.run_models", *paths))
    assert CPUS[cpu] & instructions
    for outputs, expected in zip(found, outputs_of(paths), strict=True):
        assert_matches(outputs, expected)  # codes must be the same


@pytest.mark.parametrize(
    "cpu, tests",
    [
        *(pytest.param(cpu, SHORT, id=f"{cpu}-short") for cpu in CPUS),
        *(pytest.param(cpu, BYTES, id=f"{cpu}-bytes", marks=long) for cpu in CPUS),
        *(pytest.param(cpu, THREADS, id=f"{cpu}-threads", marks=long) for cpu in CPUS),
        pytest.param("cortex-a76", FLOATS, id="floats", marks=long),  # the same code on all three
    ],
)
def test_the_tests_pass(emulate, tmp_path, cpu, tests):
    files, picked = tests
    options = "-q", "-p", "tests.arm.host_peer", f"--basetemp={tmp_path / 'nested'}", "-k", picked
    print(emulate(cpu, "-m", "pytest", *options, *(f"tests/{file}" for file in files)).decode())


def test_the_inner_loops_by_llvm_mca():
    """8-bit products beside float ones. These are counts from a model, and not timings."""
    for core, least in {"neoverse-n1": 3, "cortex-a53": 1}.items():
        loops = {case: arm.inner_loop(case, arm.CORES[core]) for case in arm.CASES}
        rates = {case: arm.products_a_cycle(loop, core) for case, loop in loops.items()}
        assert not any(loop.spills for loop in loops.values())
        for case in ("int8", "uint8 by int8", "weights' zero point", "4 bits by int8"):
            assert rates[case] >= least * rates["float32"] > 0
