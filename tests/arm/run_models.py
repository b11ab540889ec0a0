"""Runs models on `cpu` with two threads, and prints a pickle of what it found.

    python -m tests.arm.run_models MODEL...

Each model has an `.npz` of inputs beside it.
"""

import pickle
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import flowengine as fe
from flowengine.devices.cpu import jit


def outputs_of(paths):
    with fe.Engine(["cpu"], threads=2) as engine:
        return [
            dict(engine.load(path, fallback=False).run(dict(np.load(path.with_suffix(".npz")))))
            for path in paths
        ]


if __name__ == "__main__":
    with mock.patch.object(jit, "compile_object", wraps=jit.compile_object) as compiling:
        outputs = outputs_of(map(Path, sys.argv[1:]))
    sources = "".join(call.args[0] for call in compiling.call_args_list)
    pickle.dump(
        (set(re.findall(r"llvm\.aarch64\.neon\.(\w+)", sources)), outputs), sys.stdout.buffer
    )
