"""Each failure is one of flowengine's errors, and of the class that ONNX Runtime raises for it."""

import pickle

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors

import flowengine as fe
from flowengine import compat
from flowengine.compat import errors
from tests.support.nets import ramp

OURS = compat.capi.onnxruntime_pybind11_state
RELU = "(float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }"
X, THREE = ramp(1, 2), np.int64([3])


def model(text, opset=18):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "other": 1]>'
    return onnx.parser.parse_model(f"{header} g {text}").SerializeToString()


def load(source, *options):
    return lambda ort: ort.InferenceSession(source, *options)


def load_node(body, inputs="float[2] x"):
    return load(model(f"({inputs}) => (float[2] y) {{ {body} }}"))


def run(feed, names=None, text=RELU):
    return lambda ort: ort.InferenceSession(model(text)).run(names, feed)


def run_node(operator, second, k):
    text = f"(float[a] x, {second} k) => (float[] y) {{ y = {operator}(x, k) }}"
    return run({"x": ramp(2), "k": k}, text=text)


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    ort.InferenceSession(model(RELU)).run(None, {"x": X}, options)


def bound(x=X, name="x", output="y", target=None):
    def program(ort):
        session = ort.InferenceSession(model(RELU))
        binding = session.io_binding()
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(x))
        if target is not None:
            binding.bind_ortvalue_output(output, ort.OrtValue.ortvalue_from_numpy(target))
        elif output:
            binding.bind_output(output)
        session.run_with_iobinding(binding)

    return program


def with_absent_initializer(ort):
    options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(X)
    options.add_external_initializers(["absent"], [value])
    ort.InferenceSession(model(RELU), options)


def value(ort):
    return ort.OrtValue.ortvalue_from_numpy(X.copy())


MODEL, UNSUPPORTED, INPUT = fe.ModelError, fe.UnsupportedError, fe.InputError
FAILURES = {
    "no file": (load("absent.onnx"), MODEL),
    "a folder": (load("."), MODEL),
    "not a model": (load(b"some text"), MODEL),
    "empty": (load(b""), MODEL),
    "truncated": (load(model(RELU)[:-30]), MODEL),
    "not a source": (load(3), INPUT),
    "not options": (load(model(RELU), 3), INPUT),
    "an unknown operator": (load_node("y = Unheard(x)"), (MODEL, UNSUPPORTED)),
    "a custom operator": (load_node("y = other.Custom(x)"), UNSUPPORTED),
    "a future opset": (load(model(RELU, 99)), UNSUPPORTED),
    "an undefined operand": (load_node("y = Relu(z)"), MODEL),
    "a missing attribute": (load_node("y = Concat(x, x)"), MODEL),
    "mixed types": (load_node("y = Add(x, k)", "float[2] x, int64[2] k"), MODEL),
    "mixed shapes": (load_node("y = Add(x, k)", "float[2] x, float[3] k"), MODEL),
    "an absent initializer": (with_absent_initializer, INPUT),
    "a missing input": (run({}), INPUT),
    "an unknown input": (run({"x": X, "q": X}), INPUT),
    "an unknown output": (run({"x": X}, ["q"]), INPUT),
    "a bare output name": (run({"x": X}, "y"), INPUT),
    "a wrong dtype": (run({"x": X.astype("float64")}), INPUT),
    "a wrong rank": (run({"x": X[0]}), INPUT),
    "a wrong extent": (run({"x": X.T}), INPUT),
    "no broadcast": (run_node("Add", "float[b]", ramp(3)), INPUT),
    "no reshape": (run_node("Reshape", "int64[1]", THREE), INPUT),
    "a bad index": (run_node("Gather", "int64[1]", THREE), INPUT),
    "terminated": (terminated, fe.FlowError),
    "an unknown bound input": (bound(name="q"), INPUT),
    "an unknown bound output": (bound(output="q"), INPUT),
    "no bound output": (bound(output=None), INPUT),
    "a wrong bound dtype": (bound(X.astype("int32")), INPUT),
    "a wrong bound shape": (bound(target=ramp(2, 2)), INPUT),
    "a value on cuda": (lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"), INPUT),
    "a value of text": (lambda ort: ort.OrtValue.ortvalue_from_numpy(np.array(["a"])), INPUT),
    "an update too long": (lambda ort: value(ort).update_inplace(ramp(3)), INPUT),
    "an update from a list": (lambda ort: value(ort).update_inplace([1, 2]), INPUT),
    "no run setting": (lambda ort: ort.RunOptions().get_run_config_entry("a"), INPUT),
    "no session setting": (lambda ort: ort.SessionOptions().get_session_config_entry("a"), INPUT),
}


def failure_of(case, ort):
    try:
        FAILURES[case][0](ort)
    except Exception as error:
        return error
    raise AssertionError("it did not fail")


@pytest.mark.parametrize("case", FAILURES)
def test_code_that_catches_either_engines_class_catches_it(case):
    theirs, ours = type(failure_of(case, onnxruntime)), failure_of(case, compat)
    wanted = theirs if theirs.__module__ == "builtins" else getattr(OURS, theirs.__name__)
    for error in ours, pickle.loads(pickle.dumps(ours)):
        assert isinstance(error, wanted) and isinstance(error, FAILURES[case][1])
        assert str(error) == str(ours)


@pytest.mark.parametrize(
    "case", ["no file", "a folder", "an unknown input", "a wrong extent", "terminated"]
)
def test_a_clear_failure_has_none_of_the_other_classes(case):
    ours = failure_of(case, compat)
    classes = [name for name in errors.__all__ if isinstance(ours, getattr(errors, name))]
    assert classes == [type(failure_of(case, onnxruntime)).__name__]


@pytest.mark.parametrize("case, stage", [("no file", "file"), ("not a model", "format")])
def test_an_error_keeps_its_attributes(case, stage):
    error = failure_of(case, compat)
    assert error.stage == pickle.loads(pickle.dumps(error)).stage == stage


def test_every_class_is_one_of_onnx_runtimes():
    assert all(issubclass(getattr(their_errors, name), Exception) for name in errors.__all__)
