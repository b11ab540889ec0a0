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


PEER_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[2])
session.run(None, {"pixel_values": numpy.zeros((1, 3, 224, 224), "float32")})
print(flush=True)
"""


def first_answer(device: str, path: str, caches: str, script: str = SCRIPT) -> float:
    """`caches` also holds PoCL's and pyopencl's own."""
    folders = dict.fromkeys(("FLOWENGINE_CACHE_DIR", "POCL_CACHE_DIR", "XDG_CACHE_HOME"), caches)
    command, start = [sys.executable, "-c", script, device, path], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | folders) as process:
        if not process.stdout.readline():
            raise SystemExit("the model gave no answer")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["cpu", "opencl"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", choices=["resnet50", "mobilenet_v2"], default="resnet50")
    options = parser.parse_args()
    path = str(getattr(models, options.model)())
    for device in options.devices:
        rounds = []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as caches:
                scripts = SCRIPT, SCRIPT, PEER_SCRIPT
                rounds.append([first_answer(device, path, caches, script) for script in scripts])
        cold, warm, peer = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(each[1] / each[2] for each in rounds)
        print(
            f"{options.model} on {device}: {cold:.1f} s cold, {warm:.2f} s warm, which is "
            f"{ratio:.1f} times ONNX Runtime's {peer:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
