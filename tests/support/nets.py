"""Builds small ONNX models, and asks ONNX Runtime what they should give."""

import threading
import time

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

from flowengine.importers.operands import SourceNode
from flowengine.layers.movement import view

onnxruntime.set_default_logger_severity(4)

# Every panel's width divides this, on any CPU, so packing weights of such a width pads nothing.
WHOLE_PANELS = 192


class Net:
    """`net.Relu(x)` adds a node and returns its output's name. Other operands become constants."""

    def __init__(self, opset=17):
        self.opset = opset
        self.nodes, self.inputs, self.constants = [], [], []
        self.feed = {}
        self.random = np.random.default_rng(0)

    def input(self, shape, dtype="float32", *, name=None, values=None):
        """An axis may be a (name, extent) pair: open in the model, and that long in `feed`."""
        name = name or f"x{len(self.inputs)}"
        extents = [axis[1] if isinstance(axis, tuple) else axis for axis in shape]
        if values is None:
            values = self.random.standard_normal(extents) * (1 if "float" in dtype else 20)
            values = values > 0 if dtype == "bool" else values
        self.feed[name] = np.asarray(values).astype(dtype).reshape(extents)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared = [axis[0] if isinstance(axis, tuple) else axis for axis in shape]
        self.inputs.append(helper.make_tensor_value_info(name, code, declared))
        return name

    def weights(self, *shape):
        return self.random.standard_normal(shape).astype("float32")

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)

        def add(*operands, name=None, outputs=1, **attributes):
            name = name or f"{operator.lower()}{len(self.nodes)}"
            names = [f"{name}:{number}" for number in range(outputs)]
            inputs = [self._name(operand) for operand in operands]
            self.nodes.append(helper.make_node(operator, inputs, names, name, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        if not isinstance(operand, np.ndarray) and array.dtype == np.float64:
            array = array.astype("float32")
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, *outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        for domain, version in (("com.microsoft", 1), ("ai.onnx.ml", 3)):
            if any(node.domain == domain for node in self.nodes):
                opsets.append(helper.make_opsetid(domain, version))
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def peer(model, feed):
    """ONNX Runtime's outputs, with none of its own rewriting."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    # On Arm, those kernels would round MatMulNBits's activations another way than all its others.
    options.add_session_config_entry("mlas.disable_kleidiai", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_matches(outputs, expected, tolerance=1e-5):
    """Floats agree within `tolerance` of the largest finite output, and all else exactly."""
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        _assert_same(outputs[name], wanted, tolerance)


def _assert_same(found, wanted, tolerance):
    if isinstance(wanted, list):
        assert isinstance(found, list)
        for pair in zip(found, wanted, strict=True):
            _assert_same(*pair, tolerance)
    elif not isinstance(wanted, np.ndarray | np.generic):
        assert found == wanted
    elif wanted.dtype.kind == "f":
        scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        np.testing.assert_allclose(found, wanted, 0, tolerance * scale, strict=True)
    else:
        np.testing.assert_array_equal(found, wanted, strict=True)


def plan_of(model, feed):
    return model.plan({name: array.shape for name, array in feed.items()}).to_dict()


def ops_of(model, feed):
    return [workload["op"] for workload in plan_of(model, feed)["workloads"]]


def chain(layers=2, width=16, rows=4, branch=False):
    """Dense layers named layer0, layer1 and so on, for any number of rows.

    With `branch` there is a second output, from a node named side that needs only the input.
    """
    net = Net()
    x = net.input([("rows", rows), width], name="x")
    weights = net._name(net.weights(width, width) / np.float32(width**0.5))
    for number in range(layers):
        x = net.Tanh(
            net.MatMul(x, weights, name=f"layer{number}/dense"), name=f"layer{number}/tanh"
        )
    return net.model(x, *[net.Neg("x", name="side") for _ in range(branch)]), net.feed


def reshaped_by(x, shape):
    """A deferred reshape of a hand-built value, which no layer offers."""
    with x.graph.node("reshape"):
        return view(x, SourceNode(x.graph, "reshape").reshape_target(x, shape, False))


def endless():
    """A model that would run for minutes, in steps of a fraction of a second."""
    return chain(layers=1000, width=1024, rows=4096, branch=True)


def is_computing(engine):
    return any(device.compute_queue.holders for device in engine._runtime.devices)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def wait_for_cache_writers():
    """An earlier test's entries may still be waiting to be written."""
    wait_until(lambda: all(each.name != "flowengine-cache" for each in threading.enumerate()))


def parsed(signature, body, opset=19, **weights):
    """A model from ONNX's text form. `float[]` is a tensor of unknown rank."""
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    arrays = (numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def ramp(*shape):
    return np.linspace(-1, 2, int(np.prod(shape)), dtype="float32").reshape(shape)
