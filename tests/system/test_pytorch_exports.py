"""Small modules as PyTorch's two exporters write them, against PyTorch itself."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nets import assert_matches, ops_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_attention_bags_squeezes_and_loops(downloads, cpu, tmp_path, exporter):
    command = [sys.executable, "-m", "tests.support.pytorch_exports", exporter, tmp_path]
    subprocess.run(command, check=True, cwd=ROOT, capture_output=True)
    files = sorted(tmp_path.glob("*.onnx"))
    assert len(files) >= 4
    for path in files:
        model = cpu.load(path)
        for feed, wanted in pickle.loads(path.with_suffix(".runs").read_bytes()):
            assert_matches(model.run(feed), {"y": wanted})
        if path.stem == "attention":
            counts = {op: ops_of(model, feed).count(op) for op in ("matmul", "rotary", "attention")}
            assert counts == {"matmul": 1, "rotary": 2, "attention": 1}
