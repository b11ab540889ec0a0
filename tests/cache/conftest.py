import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import flowengine as fe
from flowengine.importers import ModelSource
from tests.support.nets import Net

ROOT = Path(__file__).parents[2]


def dense(seed=0, width=16):
    """All seeds give files of one size. From a width of 512 on, an entry is mapped."""
    net = Net()
    net.random = np.random.default_rng(seed)
    x = net.input([("rows", 2), width], name="x", values=np.linspace(-1, 1, 2 * width))
    return net.model(net.MatMul(x, net.weights(width, width), name="y")), net.feed


def saved(path, source):
    onnx.save(source, path)
    return path


def python(script, *arguments, **options):
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, *map(str, arguments)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=ROOT, text=True, **pipes, **options)


def output_of(process):
    printed, complaints = process.communicate()
    assert (process.returncode, complaints) == (0, "")
    return printed


class Starts:
    """Each `run` is like a new process on one cache. `parses` counts the models that were read."""

    def __init__(self, folder):
        self.folder, self.parses = folder, 0

    def engine(self, devices=("cpu",), **options):
        return fe.Engine(devices, cache_dir=self.folder, **options)

    def run(self, source, feed, engine=None, **options):
        """The outputs, and whether they came from a hit."""
        before = self.parses
        with self.engine(**engine or {}) as opened:
            return opened.load(source, **options).run(feed), self.parses == before

    def hits(self, *arguments, **options):
        return self.run(*arguments, **options)[1]

    @property
    def entries(self):
        return sorted(path for path in self.folder.glob("models/*") if path.suffix != ".used")

    @property
    def nbytes(self):
        return sum(path.stat().st_size for path in self.folder.glob("*/*"))


@pytest.fixture
def starts(tmp_path, monkeypatch):
    starts, parse = Starts(tmp_path / "cache"), ModelSource.parse

    def counted(source):
        starts.parses += 1
        return parse(source)

    monkeypatch.setattr(ModelSource, "parse", counted)
    return starts
