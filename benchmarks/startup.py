"""The time from a process's start to its first answer, with cold caches and with warm ones."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks import models

SCRIPT = """
import sys, numpy, flowengine
model = flowengine.Engine([sys.argv[1]]).load(sys.argv[2], fallback=False)
model.run(numpy.zeros((1, 3, 224, 224), "float32"))
print(flush=True)
"""


def first_answer(device: str, path: str, caches: str) -> float:
    """`caches` also holds PoCL's and pyopencl's own."""
    folders = dict.fromkeys(("FLOWENGINE_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME"), caches)
    command, start = [sys.executable, "-c", SCRIPT, device, path], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | folders) as process:
        if not process.stdout.readline():
            raise SystemExit("the model gave no answer")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    path = str(models.mobilenet_v2())
    for device in options.devices:
        pairs = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as caches:
                pairs.append([first_answer(device, path, caches) for _ in ("cold", "warm")])
        cold, warm = map(statistics.median, zip(*pairs, strict=True))
        print(f"MobileNetV2 on {device}: {cold:.1f} s cold, {warm:.2f} s warm", flush=True)


if __name__ == "__main__":
    main()
