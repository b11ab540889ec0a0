"""Builds models of one node, and compares text, dicts and numbers with ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

ML, MICROSOFT = "ai.onnx.ml", "com.microsoft"
# PoCL takes seconds to compile each model, so most of its cases wait for `make test-exhaustive`.
ON_EVERY_DEVICE = pytest.mark.parametrize(
    "engine",
    ["reference", "cpu", pytest.param("opencl", marks=pytest.mark.exhaustive)],
    indirect=True,
)


def floats(*items):
    return np.array(items, np.float32)


def ints(*items):
    return np.array(items, np.int64)


def text(*items):
    return np.array(items, object)


def _declared(name, x):
    """The first axis is open, unless it is the only one."""
    if isinstance(x, dict):
        [key, value] = (_code(np.array(part)) for part in next(iter(x.items())))
        value = onnx.TensorProto.FLOAT if value == onnx.TensorProto.DOUBLE else value
        kind = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
        return helper.make_value_info(name, kind)
    shape = [f"{name}_rows", *x.shape[1:]] if x.ndim > 1 else x.shape
    return helper.make_tensor_value_info(name, _code(x), shape)


def _code(array):
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def one_node(op, *inputs, domain=ML, version=3, **attributes):
    """The model and its feed. `version` is that of ai.onnx.ml, and None leaves an attribute out."""
    feed = {f"x{number}": x for number, x in enumerate(inputs)}
    count = 4 if op == "Unique" else 2 if op.endswith(("Classifier", "Split")) else 1
    outputs = [f"y{number}" for number in range(count)]
    for name, value in attributes.items():
        if isinstance(value, np.ndarray):
            attributes[name] = onnx.numpy_helper.from_array(value)
    graph = helper.make_graph(
        [helper.make_node(op, feed, outputs, domain=domain, **attributes)],
        op,
        [_declared(name, x) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
    )
    opsets = [helper.make_opsetid(*pair) for pair in {"": 20, ML: version, MICROSOFT: 1}.items()]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets), feed


def peer(model, feed):
    """ONNX Runtime's default locale may not be installed, so it is given one that always is."""
    model = onnx.load_from_string(model.SerializeToString())
    for node in model.graph.node:
        if node.op_type == "StringNormalizer" and all(a.name != "locale" for a in node.attribute):
            node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip([y.name for y in session.get_outputs()], session.run(None, feed), strict=True))


def assert_same(found, expected, tolerance=2e-5):
    """Floats may differ by `tolerance` of the largest finite one. All else must be equal."""
    assert found.keys() == expected.keys()
    for name, wanted in expected.items():
        got = found[name]
        if isinstance(wanted, list):
            assert [list(row) for row in got] == [list(row) for row in wanted]
            got, wanted = (np.array([list(row.values()) for row in y]) for y in (got, wanted))
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        if wanted.dtype.kind == "f":
            largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest, err_msg=name)
        else:
            assert got.tolist() == wanted.tolist(), name


def run(engine, op, *inputs, **attributes):
    model, feed = one_node(op, *inputs, **attributes)
    return list(engine.load(model).run(feed).values())


def check(engine, op, *inputs, **attributes):
    model, feed = one_node(op, *inputs, **attributes)
    assert_same(engine.load(model).run(feed), peer(model, feed))
