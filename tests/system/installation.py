"""Installs the last commit as a wheel, an sdist and a git URL, under each of the given Pythons.

Each must run a model outside the checkout, and show its types to mypy. It needs a package index.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tests.support.nets import assert_matches, chain, peer

ROOT = Path(__file__).parents[2]
PROGRAM = """\
import flowengine as fe

with fe.Engine(["cpu"]) as engine:
    model = engine.load("model.onnx")
    fe.write_report("report.html", model.plan({"x": (4, 16)}))
    model.run({"x": [[0.0] * 16]}, priority=1.5)
"""
TIMING = "import time; t = time.perf_counter(); import flowengine; print(time.perf_counter() - t)"


def run(*command, folder, check=True):
    done = subprocess.run(command, cwd=folder, text=True, capture_output=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done.stdout


def distributions(folder):
    run("git", "clone", ROOT, "clone", folder=folder)
    for hook in ("build_sdist", "build_wheel"):
        build = f"from setuptools import build_meta; build_meta.{hook}('../dist')"
        run(sys.executable, "-c", build, folder=folder / "clone")
    [wheel], [sdist] = (folder.glob(f"dist/*{ending}") for ending in (".whl", ".tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


def check(python, folder):
    source, feed = chain()
    onnx.save(source, folder / "model.onnx")
    np.savez(folder / "in.npz", **feed)
    command = python.with_name("flowengine"), "run", "model.onnx", "-i", "in.npz", "-o", "out.npz"
    run(*command, folder=folder)
    assert_matches(dict(np.load(folder / "out.npz")), peer(source, feed))
    (folder / "right.py").write_text(PROGRAM)
    (folder / "wrong.py").write_text(PROGRAM.replace("1.5", "'high'"))
    run(python, "right.py", folder=folder)
    found = run(
        python, "-m", "mypy", "--strict", "right.py", "wrong.py", folder=folder, check=False
    )
    assert 'wrong.py:6: error: Argument "priority"' in found and "Found 1 error" in found, found
    return statistics.median(float(run(python, "-c", TIMING, folder=folder)) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        forms = distributions(folder)
        for number, base in enumerate(options.pythons):
            run(base, "-m", "venv", f"env{number}", folder=folder)
            python = folder / f"env{number}/bin/python"
            for form, place in forms.items():
                run(python, "-m", "pip", "install", place, "mypy", folder=folder)
                seconds, version = check(python, folder), run(python, "-V", folder=folder).strip()
                print(f"{version}, {form}: passes, and imports in {seconds:.2f} s", flush=True)
                run(python, "-m", "pip", "uninstall", "--yes", "flowengine", folder=folder)


if __name__ == "__main__":
    main()
