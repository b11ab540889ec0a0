import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import flowengine as fe

ROOT = Path(__file__).parents[2]
FLOORS = ["ops", "devices", "schedulers"]


def test_the_wheel_holds_exactly_the_source_tree(tmp_path):
    for name in ["flowengine", *FLOORS]:
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ["pyproject.toml", "README.md", "pytest_flowengine.py"]:
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)

    [wheel] = (tmp_path / "dist").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    sources = {
        str(p.relative_to(ROOT)) for n in ["flowengine", *FLOORS] for p in (ROOT / n).rglob("*.py")
    }
    expected = {f"flowengine/{name.removeprefix('flowengine/')}" for name in sources}
    expected |= {f"flowengine/report/{p.name}" for p in (ROOT / "flowengine/report").glob("*.*")}
    expected.add("flowengine/layers/gguf_codebooks.toml")
    assert packed == expected | {"flowengine/py.typed", "pytest_flowengine.py"}


def test_heavy_libraries_load_on_first_use():
    script = """
import sys, flowengine as fe
loaded = lambda: sorted({"onnx", "tflite", "llvmlite", "pyopencl"} & set(sys.modules))
print(loaded())
fe.Engine(["cpu"])
print(loaded())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.splitlines() == ["[]", "['llvmlite']"]


def test_the_docs_list_every_layer_and_their_example_runs():
    page = (ROOT / "docs/layers.md").read_text()
    assert set(fe.layers.__all__) <= set(re.findall(r"`(\w+)`", page))
    variables = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables)
    assert variables["outputs"]["y"].tolist() == [[[[1.0] * 4] * 8] * 8]
