"""`flowengine.compat`, beside the ONNX Runtime that it stands in for."""

import gc
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import flowengine as fe
from benchmarks import models
from flowengine import compat
from flowengine.compat.descriptions import element_name
from tests.cache.conftest import output_of, python, saved
from tests.support.nets import Net, assert_matches, chain, peer, wait_until
from tests.support.tflite_files import serialise
from tests.support.tflite_stateful import running_sum

NOTES = ["producer_name", "graph_name", "graph_description", "domain", "description", "version"]


def described(session):
    notes = session.get_modelmeta()
    return (
        [(x.name, x.type, x.shape) for x in session.get_inputs()],
        [(x.name, x.type, x.shape) for x in session.get_outputs()],
        [getattr(notes, name) for name in (*NOTES, "custom_metadata_map")],
    )


def test_a_program_changes_only_its_import(tmp_path):
    net = Net()
    x, k = net.input([("batch", 2), (None, 3), 4], name="x"), net.input([2], "int64", name="k")
    source = net.model(net.Relu(x, name="y"), net.Neg(k, name="z"))
    declared = helper.make_tensor_value_info("y:0", TensorProto.FLOAT, ["batch", "time", "four"])
    source.graph.output[0].CopyFrom(declared)
    source.producer_name, source.doc_string, source.model_version = "tests", "A model", 3
    helper.set_model_props(source, {"labels": "chat\nchien\né"})
    onnx.save(source, tmp_path / "m.onnx")

    def program(ort, model):
        ort.set_default_logger_severity(4)
        ort.preload_dlls(cuda=False, cudnn=False)
        options = ort.SessionOptions()
        options.use_per_session_threads = True
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        feed = {"x": net.feed["x"], "k": [1, 2]}
        runs = [session.run(names, feed, ort.RunOptions()) for names in (None, [], ["z:0", "y:0"])]
        results = [[(x.dtype, x.tolist()) for x in outputs] for outputs in runs]
        return described(session), session.get_providers(), results

    for model in (tmp_path / "m.onnx", str(tmp_path / "m.onnx"), source.SerializeToString()):
        assert program(compat, model) == program(onnxruntime, model)


@pytest.mark.parametrize("name", ["mnist_opset8", "ultraface_rfb320", "squeezenet_f16_opset7"])
def test_public_models_are_described_alike(model_folder, name):
    path = model_folder / f"{name}.onnx"
    assert described(compat.InferenceSession(path)) == described(onnxruntime.InferenceSession(path))


def test_a_program_may_change_the_descriptions_that_it_is_given():
    def program(ort):
        session = ort.InferenceSession(chain()[0].SerializeToString())
        [x] = session.get_inputs()
        x.shape[0] = 1
        session.get_modelmeta().custom_metadata_map["stride"] = 32
        shapes = {each: each.shape for each in session.get_inputs()}
        return x.shape, [*shapes.values()], session.get_modelmeta().custom_metadata_map

    assert program(compat) == program(onnxruntime)


def test_output_names_may_come_from_a_generator():
    source, feed = chain(branch=True)
    session = compat.InferenceSession(source.SerializeToString())
    [side] = session.run((x.name for x in session.get_outputs() if "side" in x.name), feed)
    np.testing.assert_array_equal(side, -feed["x"])


def test_providers(opencl):
    source, feed = chain()
    data, both = source.SerializeToString(), ["OpenCLExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="no provider 'CUDAExecutionProvider'"):
        session = compat.InferenceSession(data, providers=[("CUDAExecutionProvider", {"a": 1})])
    assert session.get_providers() == both[1:] == compat.get_available_providers()[-1:]
    session.set_providers(both[:1], [{"device_id": 0}])
    assert session.get_providers() == both
    assert_matches({"layer1/tanh:0": session.run(None, feed)[0]}, peer(source, feed))
    with pytest.raises(fe.DeviceError, match=f"opencl:{len(opencl)}"):
        session.set_providers([(both[0], {"device_id": len(opencl)})])
    with pytest.warns(UserWarning, match="option 'use_arena' has no effect"):
        session.set_providers([(both[1], {"use_arena": 0})])


@pytest.mark.parametrize("level, workloads", [("ORT_ENABLE_ALL", 2), ("ORT_DISABLE_ALL", 4)])
def test_the_profile_shows_that_the_options_reach_the_engine(opencl, tmp_path, level, workloads):
    (source, feed), options = chain(), compat.SessionOptions()
    options.graph_optimization_level = compat.GraphOptimizationLevel[level]
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "p")
    options.use_deterministic_compute = True
    providers = ["OpenCLExecutionProvider"]
    session = compat.InferenceSession(source.SerializeToString(), options, providers)
    session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())["traceEvents"]
    assert sum(event.get("cat") == "compute" for event in events) == workloads
    assert session.end_profiling() == ""


def test_each_profile_has_its_own_file_and_is_saved_even_if_nobody_ends_it(tmp_path):
    (source, feed), options, sessions = chain(), compat.SessionOptions(enable_profiling=True), []
    for prefix in "aab":
        options.profile_file_prefix = str(tmp_path / prefix)
        sessions.append(compat.InferenceSession(source.SerializeToString(), options))
        sessions[-1].run(None, feed)
    names = {Path(sessions.pop(0).end_profiling()).name for _ in range(2)}
    assert [name[0] for name in names] == ["a", "a"]
    sessions.clear()
    [last] = tmp_path.glob("b_*.json")
    assert any(each.get("cat") == "compute" for each in json.loads(last.read_text())["traceEvents"])


def test_mistakes_are_named():
    (source, feed), options = chain(), compat.SessionOptions()
    session = compat.InferenceSession(source.SerializeToString())
    with pytest.raises(ValueError, match="no output 'y'"):
        session.run(["y"], feed)
    with pytest.raises(ValueError, match="missing input 'x'"):
        session.run(None, {})
    with pytest.raises(fe.ModelError, match="cannot read model"):
        compat.InferenceSession("absent.onnx")
    with pytest.raises(fe.InputError, match="flowengine's own"):
        compat.InferenceSession(source.SerializeToString(), onnxruntime.SessionOptions())
    with pytest.raises(AttributeError, match="optimized_model_filepath"):
        options.optimized_model_filepath = "out.onnx"
    with pytest.warns(UserWarning, match="no effect"):
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")


def test_a_tflite_model_is_refused():
    with pytest.raises(fe.ModelError, match="takes an ONNX model"):
        compat.InferenceSession(serialise(running_sum()))


def test_element_types_have_onnxs_names():
    for name, code in TensorProto.DataType.items():
        dtype = helper.tensor_dtype_to_np_dtype(code) if code else None
        assert element_name(dtype) == name.lower()


WARM = """
import sys
from flowengine import compat
session = compat.InferenceSession(sys.argv[1])
print(session.get_inputs(), session.get_outputs(), session.get_modelmeta(), "onnx" in sys.modules)
"""


def test_a_session_from_the_cache_says_the_same_without_importing_onnx(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))
    helper.set_model_props(source := chain()[0], {"labels": "chat"})
    path = saved(tmp_path / "model.onnx", source)
    cold, warm = (output_of(python(WARM, path)) for _ in range(2))
    assert "'rows'" in cold
    assert "'chat'" in cold
    assert warm == cold.replace("True", "False") != cold


def test_threads_share_a_session_whose_own_end_with_it():
    before, options = set(threading.enumerate()), compat.SessionOptions(intra_op_num_threads=3)
    data = chain(branch=True)[0].SerializeToString()
    sessions = [compat.InferenceSession(data, options, ["CPUExecutionProvider"])]
    rows = [np.full((1, 16), n, "float32") for n in range(50)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda x: sessions[0].run(["side:0"], {"x": x})[0], rows)
        assert [result[0, 0] for result in results] == [-n for n in range(50)]
    assert [t.name for t in set(threading.enumerate()) - before].count("flowengine-cpu") == 2
    sessions.clear()
    gc.collect()
    wait_until(lambda: not set(threading.enumerate()) - before)


def test_rapidocrs_own_pipeline_reads_the_same(downloads, model_folder):
    script = """
import importlib, json, sys
sys.path.insert(0, sys.argv[1])
if sys.argv[2] == "flowengine.compat":
    importlib.import_module(sys.argv[2]).install()
from rapidocr_onnxruntime import RapidOCR
print(json.dumps(RapidOCR()(sys.argv[3])[0], default=float))
"""

    def read(engine):
        arguments = models.rapidocr(), engine, model_folder / "pictures" / "page.png"
        return json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))

    ours, theirs = read("flowengine.compat"), read("onnxruntime")
    assert len(ours) >= 5 and ours[0][1].startswith("Region-based")
    assert [line[:2] for line in ours] == [line[:2] for line in theirs]
    np.testing.assert_allclose([line[2] for line in ours], [line[2] for line in theirs], atol=1e-4)


def test_a_session_works_after_fork_and_a_change_of_folder(tmp_path):
    script = """
import multiprocessing, os, sys, onnx, flowengine.compat as ort
from tests.support.nets import chain
source, feed = chain(branch=True)
options = ort.SessionOptions(intra_op_num_threads=-1)
os.chdir(sys.argv[1])
onnx.save(source, "m.onnx")
session = ort.InferenceSession("m.onnx", options, ["CPUExecutionProvider"])
os.chdir("..")
def is_right(_):
    return (session.run(["side:0"], feed)[0] == -feed["x"]).all()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(sum(pool.map(is_right, range(6))) + is_right(0))
"""
    assert output_of(python(script, tmp_path)) == "7\n"
