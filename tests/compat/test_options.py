"""The options of a session and of a run, the constructor's keywords, and `run_async`."""

import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import flowengine as fe
from flowengine import compat
from flowengine.compat import errors
from tests.cache.conftest import output_of, python, saved
from tests.support.nets import (
    assert_matches,
    chain,
    endless,
    is_computing,
    parsed,
    peer,
    ramp,
    wait_until,
)

CPU, OPENCL = ["CPUExecutionProvider"], ["OpenCLExecutionProvider"]


def denoted():
    source = parsed("(float[n, m, 2] x, float[n] k) => (float[n, m, 2] y)", "y = Relu(x)")
    dims = source.graph.input[0].type.tensor_type.shape.dim
    dims[1].denotation, dims[2].denotation = "DATA_TIME", "DATA_CHANNEL"
    return source.SerializeToString()


@pytest.mark.parametrize("n, m", [(3, 4), (5, 4), (3, None)])
def test_overrides_fix_axes(n, m):
    def program(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("n", n)
        options.add_free_dimension_override_by_name("of another model", 7)
        if m:
            options.add_free_dimension_override_by_denotation("data_time", m)
        session = ort.InferenceSession(denoted(), options, CPU)
        with pytest.raises(Exception, match=r"must have shape|invalid dimensions"):
            session.run(None, {"x": ramp(1, 4, 2), "k": ramp(1)})
        shapes = [each.shape for each in (*session.get_inputs(), *session.get_outputs())]
        return {"shapes": shapes, "y": session.run(None, {"x": ramp(n, 4, 2), "k": ramp(n)})}

    assert_matches(program(compat), program(onnxruntime))


def test_an_override_cannot_contradict_the_file():
    options = compat.SessionOptions()
    with pytest.raises(errors.InvalidArgument, match="0 or more"):
        options.add_free_dimension_override_by_name("n", -1)
    options.add_free_dimension_override_by_denotation("DATA_CHANNEL", 3)
    with pytest.raises(errors.InvalidArgument, match=r"axis 2 of input 'x' .* both 2 and 3"):
        compat.InferenceSession(denoted(), options)


def shifted(is_overridable=False):
    inputs = "float[n] x" + ", float[n] w" * is_overridable
    return parsed(f"({inputs}) => (float[n] y)", "y = Add(x, w)", w=ramp(5000))


@pytest.mark.parametrize("is_overridable", [False, True])
@pytest.mark.parametrize("shift", [1, 2])
def test_initializers_can_be_replaced(is_overridable, shift):
    def program(ort):
        options, x = ort.SessionOptions(), ramp(5000)
        value = ort.OrtValue.ortvalue_from_numpy(x + shift)
        options.add_initializer("w", value)
        options.add_initializer("of another model", value)
        session = ort.InferenceSession(shifted(is_overridable).SerializeToString(), options, CPU)
        feeds = [{"x": x}, *[{"x": x, "w": 5 * x}] * is_overridable, {"x": x}]
        names = [each.name for each in session.get_overridable_initializers()]
        return {"names": names, "y": [session.run(None, feed) for feed in feeds]}

    assert_matches(program(compat), program(onnxruntime))


def test_an_initializer_whose_elements_the_file_packs_can_be_replaced():
    body, w = "k = Cast<to=1>(w)  y = Mul(x, k)", np.array([1, -2, 3], ml_dtypes.int4)
    source = parsed("(float[1] x) => (float[3] y)", body, 21, w=np.zeros_like(w))
    options = compat.SessionOptions()
    options.add_initializer("w", compat.OrtValue.ortvalue_from_numpy(w))
    session = compat.InferenceSession(source.SerializeToString(), options, CPU)
    assert session.run(None, {"x": [2]})[0].tolist() == [2, -4, 6]


def test_external_initializers_stand_in_for_a_data_file(tmp_path):
    onnx.save(shifted(), tmp_path / "m.onnx", save_as_external_data=True, location="absent.data")
    (tmp_path / "absent.data").unlink()

    def program(ort, w):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(w)
        options.add_external_initializers(["w"], [value])
        session = ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options, CPU)
        return {"y": session.run(None, {"x": ramp(5000)})}

    assert_matches(program(compat, 3 * ramp(5000)), program(onnxruntime, 3 * ramp(5000)))
    with pytest.raises(errors.Fail, match=r"'w' must be float32\(5000,\), got float32\(3,\)"):
        program(compat, ramp(3))


WITH_OVERRIDES = """
import sys, numpy as np
from flowengine import compat
options, (n, w) = compat.SessionOptions(), map(int, sys.argv[2:])
options.add_free_dimension_override_by_name("n", n)
options.add_initializer("w", compat.OrtValue.ortvalue_from_numpy(np.float32([w])))
session = compat.InferenceSession(sys.argv[1], options, ["CPUExecutionProvider"])
print(session.run(None, {"x": np.ones(n, "float32")})[0].sum(), "onnx" in sys.modules)
"""


def test_the_cache_tells_overrides_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWENGINE_CACHE_DIR", str(tmp_path))
    source = parsed("(float[n] x) => (float[n] y)", "y = Mul(x, w)", w=np.float32([1]))
    path = saved(tmp_path / "m.onnx", source)
    printed = [output_of(python(WITH_OVERRIDES, path, *each)) for each in ("23", "25", "43", "23")]
    assert printed == ["6.0 True\n", "10.0 True\n", "12.0 True\n", "6.0 False\n"]


def test_terminate_stops_the_runs_that_have_those_options_and_no_others():
    source, feed = endless()
    session = compat.InferenceSession(source.SerializeToString(), providers=CPU)
    options, short = compat.RunOptions(), {"x": feed["x"][:1]}
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(session.run, None, feed, options) for _ in range(2)]
        wait_until(lambda: is_computing(session._engine))
        other = pool.submit(session.run, ["side:0"], short, compat.RunOptions())
        options.terminate = True
        assert all(isinstance(run.exception(), errors.Fail) for run in runs)
        assert (other.result()[0] == -short["x"]).all()
    assert options.terminate and not session._engine._runtime.leftovers()
    options.terminate = False
    assert (session.run(["side:0"], short, options)[0] == -short["x"]).all()
    assert not options._cancellation.listeners


def test_a_run_that_starts_while_terminate_is_being_set_fails_in_the_same_way():
    session, options = compat.InferenceSession(denoted(), providers=CPU), compat.RunOptions()
    options.terminate = True
    options._cancellation.flag[0] = 0  # which is raised just after the reason has been noted
    with pytest.raises(errors.Fail, match="terminate flag"):
        session.run(None, {"x": ramp(1, 1, 2), "k": ramp(1)}, options)


def test_a_run_can_free_the_idle_memory():
    source, feed = chain(4, width=256, rows=256)
    session = compat.InferenceSession(source.SerializeToString(), providers=CPU)
    options, device = compat.RunOptions(), session._engine.device("cpu")
    session.run(None, feed, options)
    assert device.memory().pooled
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    session.run(None, feed, options)
    assert not device.memory().pooled
    with pytest.warns(UserWarning, match="'gpu_graph_id' has no effect"):
        options.add_run_config_entry("gpu_graph_id", "1")


def test_run_async_reports_results_and_failures_on_another_thread():
    source, feed = chain()

    def program(ort):
        options, reports = ort.SessionOptions(), queue.SimpleQueue()
        options.intra_op_num_threads = 2
        session = ort.InferenceSession(source.SerializeToString(), options, CPU)
        with pytest.raises(ValueError, match="missing"):
            session.run_async(None, {}, print, None)

        def report(outputs, number, error):
            reports.put([outputs, number, bool(error), threading.get_ident() == caller])

        found, caller = {}, threading.get_ident()
        for number, x in enumerate([feed["x"], feed["x"][0]]):
            assert session.run_async(None, {"x": x}, report, number) is None
            found[number] = reports.get(timeout=60)
        return found

    assert_matches(program(compat), program(onnxruntime))


def test_a_process_waits_for_run_async_and_shows_a_callbacks_error():
    script = """
from flowengine import compat
from tests.support.nets import chain
source, feed = chain()
session = compat.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
session.run_async(None, feed, lambda outputs, _, error: {}[outputs[0].shape], None)
"""
    assert python(script).communicate()[1].endswith("KeyError: (4, 16)\n")


def test_run_async_works_after_the_main_thread_has_ended():
    script = """
import os, threading
from flowengine import compat
from tests.support.nets import chain
source, feed = chain()
session = compat.InferenceSession(source.SerializeToString(), providers=["CPUExecutionProvider"])
def report(outputs, is_first, error):
    threading.main_thread().join()
    os.write(1, b"x" * len(outputs))
    for _ in range(100 * is_first):
        session.run_async(None, feed, report, False)
session.run_async(None, feed, report, True)
"""
    assert output_of(python(script)) == "x" * 101


@pytest.mark.filterwarnings("ignore:(Specified|Duplicate) provider")
@pytest.mark.parametrize(
    "providers, options",
    [(CPU[0], None), (CPU, [None]), (CPU, {"a": 1}), (CPU, [{}, {}]), ([None], None)],
)
def test_a_session_falls_back_from_malformed_providers(providers, options):
    arguments = denoted(), None, providers, options
    with pytest.warns(UserWarning, match="falls back"):
        session = compat.InferenceSession(*arguments)
    assert session.get_providers() == onnxruntime.InferenceSession(*arguments).get_providers()
    with pytest.raises(fe.InputError, match="provider"):
        compat.InferenceSession(*arguments, enable_fallback=0)


def test_a_session_falls_back_from_a_device_that_is_missing(opencl):
    (source, feed), absent = chain(), [(OPENCL[0], {"device_id": len(opencl)})]
    with pytest.raises(errors.EPFail, match=f"opencl:{len(opencl)}"):
        compat.InferenceSession(source.SerializeToString(), providers=absent, enable_fallback=0)
    with pytest.warns(UserWarning, match="falls back to CPUExecutionProvider"):
        session = compat.InferenceSession(source.SerializeToString(), providers=absent)
    assert session.get_providers() == CPU
    assert_matches({"layer1/tanh:0": session.run(None, feed)[0]}, peer(source, feed))


def test_a_session_falls_back_from_a_device_that_fails(opencl, monkeypatch):
    source, feed = chain()
    session = compat.InferenceSession(source.SerializeToString(), providers=OPENCL)

    def fail(*arguments, **keywords):
        raise fe.DeviceError("the driver failed")

    monkeypatch.setattr(session._model, "run", fail)
    session.disable_fallback()
    with pytest.raises(errors.EPFail):
        session.run(None, feed)
    session.enable_fallback()
    with pytest.warns(UserWarning, match="the driver failed. The session falls back"):
        assert_matches({"layer1/tanh:0": session.run(None, feed)[0]}, peer(source, feed))
    assert session.get_providers() == CPU


def test_options_come_from_the_model_only_if_that_is_asked_for(monkeypatch):
    source = chain()[0]

    def threads(config, **keywords):
        helper.set_model_props(source, {"ort_config": config})
        session = compat.InferenceSession(source.SerializeToString(), None, CPU, **keywords)
        return session._threads, session.get_session_options().graph_optimization_level

    options = {"intra_op_num_threads": 3, "graph_optimization_level": 0}
    config = json.dumps({"session_options": options})
    assert (threads(config), threads(config, read_config_from_model=1)) == ((None, 99), (3, 0))
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    assert (threads(config), threads(config, read_config_from_model=0)) == ((3, 0), (None, 99))
    with pytest.raises(fe.ModelError, match="ort_config is not valid"):
        threads("{")


@pytest.mark.parametrize("keyword", ["disabled_optimizers", "of_a_library"])
def test_a_keyword_with_no_effect_draws_a_warning(keyword):
    with pytest.warns(UserWarning, match="no optimiser 'NchwcTransformer'|'of_a_library' has no"):
        compat.InferenceSession(denoted(), **{keyword: ["NchwcTransformer"]})
