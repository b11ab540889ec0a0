"""`install()`, each time in a new process. ONNX Runtime is installed here, and must be hidden."""

import importlib

import pytest

import flowengine as fe
from flowengine.compat.modules import MODULES
from tests.cache.conftest import output_of, python, saved
from tests.support.nets import chain, parsed

INSTALL = "import sys, flowengine.compat as compat; compat.install()\n"

LIBRARY = """
import importlib.metadata as metadata, importlib.util
assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
assert metadata.version("ONNXRuntime") == compat.__version__
assert "flowengine" in metadata.metadata("onnxruntime")["Summary"]
assert metadata.packages_distributions()["onnxruntime"][0] == "onnxruntime"
assert not list(metadata.distributions(path=["absent"]))
assert metadata.metadata("numpy")["Name"] == "numpy"

import onnxruntime
NoSuchFile = onnxruntime.capi.onnxruntime_pybind11_state.NoSuchFile
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.quantization.registry import QDQRegistry
assert onnxruntime.InferenceSession is InferenceSession is compat.InferenceSession
assert _pybind_state.NoSuchFile is NoSuchFile and not hasattr(onnxruntime, "install")
assert importlib.util.find_spec("onnxruntime.backend") is None

compat.install()
assert importlib.import_module("onnxruntime") is onnxruntime
assert sum("flowengine.compat" in type(each).__module__ for each in sys.meta_path) == 1
try:
    InferenceSession("absent.onnx")
except NoSuchFile:
    print(onnxruntime.__version__)
"""


@pytest.mark.parametrize(
    "before",
    [
        "",
        "import sys, flowengine.compat; sys.modules['onnxruntime'] = flowengine.compat\n",
        "import sys; sys.modules['onnxruntime'] = None\n",
    ],
    ids=["first", "after an alias", "after a block"],
)
def test_imports_and_metadata_lead_to_flowengine(before):
    assert output_of(python(before + INSTALL + LIBRARY)) == "1.32.0\n"


def test_it_is_refused_and_changes_nothing_once_the_real_one_is_imported():
    script = """
import sys, onnxruntime, flowengine, flowengine.compat
finders = list(sys.meta_path)
try:
    flowengine.compat.install()
except flowengine.FlowError as error:
    print(sys.modules["onnxruntime"] is onnxruntime and sys.meta_path == finders, error)
"""
    assert output_of(python(script)).startswith("True onnxruntime has been imported already")


def test_a_warm_session_imports_no_big_library(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))
    script = """
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
session.run(None, {"x": numpy.ones((1, 16), "float32")})
print(*{"onnx", "trio", "flowengine.compat.litert"} & set(sys.modules))
"""
    path = saved(tmp_path / "m.onnx", chain()[0])
    assert [output_of(python(INSTALL + script, path)) for _ in range(2)] == ["onnx\n", "\n"]


def test_the_package_alone_imports_none_of_its_modules():
    script = "import sys, flowengine.compat; print([m for m in sys.modules if '.compat.' in m])"
    assert output_of(python(script)) == "[]\n"


@pytest.mark.parametrize("name", [name for name in MODULES if ".transformers." not in name])
def test_the_modules_are_onnx_runtimes_own(name):
    """Its transformers folder needs PyTorch, so `make test-clients` checks those."""
    theirs = importlib.import_module(name)
    for member, ours in MODULES[name]().items():
        assert hasattr(theirs, member) or member == "__all__"
        if hasattr(ours, "__members__"):
            members = [each.__members__.items() for each in (ours, getattr(theirs, member))]
            assert [(n, x.value) for n, x in members[0]] == [(n, x.value) for n, x in members[1]]


def test_a_missing_tool_can_be_derived_from_but_not_used():
    tools = MODULES["onnxruntime.quantization"]()

    class Reader(tools["CalibrationDataReader"]):
        def __init__(self):
            pass

    options = MODULES["onnxruntime.transformers.fusion_options"]()["FusionOptions"]
    for use in Reader, lambda: tools["quantize_dynamic"]("a", "b"), lambda: options.parse:
        with pytest.raises(fe.UnsupportedError, match="needs ONNX Runtime's tools"):
            use()


def test_the_type_helper_names_numpys_types():
    helper = MODULES["onnxruntime.transformers.io_binding_helper"]()["TypeHelper"]
    source = parsed("(float[1] x, bool[1] b) => (double[1] y)", "y = Cast<to = 11>(x)")
    session = MODULES["onnxruntime"]()["InferenceSession"](source.SerializeToString())
    types = helper.get_io_numpy_type_map(session)
    assert [kind.__name__ for kind in types.values()] == ["float32", "bool", "float64"]
    with pytest.raises(ValueError, match="no counterpart"):
        helper.ort_type_to_numpy_type("tensor(string)")
