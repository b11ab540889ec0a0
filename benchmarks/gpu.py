"""Checks and times everything on the first OpenCL device, which is a GPU if there is one.

Each part runs in a process of its own, so that a driver's crash ends only that part.
"""

import subprocess
import sys
from pathlib import Path

from benchmarks import models

KERNEL_TESTS = ["api/test_layers", "ops/test_numerics"]
KERNEL_TESTS += [
    f"devices/test_{n}" for n in ("operators", "tiles", "precision", "opencl", "handles")
]
MODEL_TESTS = ["system/test_models", "importers/test_tflite"]


def parts() -> dict[str, list[str]]:
    tests = [f"tests/{name}.py" for name in KERNEL_TESTS + MODEL_TESTS]
    timing = ["benchmarks", "--devices", "opencl", "--threads", "2", "--rounds", "5", "--streams"]
    return {
        "devices": ["flowengine", "devices"],
        "tests": ["pytest", "-q", *tests, "-k", "(opencl or tiles) and not opencl-cpu"],
        "GEMM": ["benchmarks.gemm", "--rounds", "5"],
        "a large GEMM": ["benchmarks.gemm", "--sets", "--cube", "4096", "--rounds", "1"],
        "models": timing,
        "tuning": ["flowengine", "tune", str(models.resnet50())],
        "ResNet-50, tuned": [*timing, "--models", "resnet50"],
    }


def main() -> None:
    failed = []
    for name, arguments in parts().items():
        print(f"\n== {name}", flush=True)
        if subprocess.call([sys.executable, "-m", *arguments], cwd=Path(__file__).parents[1]):
            failed.append(name)
    if failed:
        raise SystemExit(f"\nFailed: {', '.join(failed)}")
    print("\nAll parts passed.")


if __name__ == "__main__":
    main()
