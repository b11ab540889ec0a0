"""Each operator at every opset that changed it, and the ways in which files hold constants."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import flowengine as fe
from tests.support.nets import Net, assert_matches, peer
from tests.support.trials import Input, Trials

NEWEST = 23  # for which ONNX Runtime has kernels of all these operators
SCHEMAS = {}
for schema in onnx.defs.get_all_schemas_with_history():
    if not schema.domain and not schema.deprecated:
        SCHEMAS.setdefault(schema.name, set()).add(max(schema.since_version, 7))

UNARY = """Softmax LogSoftmax Hardmax ArgMax ArgMin Flatten Squeeze Transpose Clip Dropout Elu Selu
Celu LeakyRelu HardSigmoid ThresholdedRelu Shrink Gelu LpNormalization GlobalLpPool Shape Trilu
MeanVarianceNormalization IsInf"""
REDUCTIONS = [name for name in SCHEMAS if name.startswith("Reduce")]


def cases(t):
    """Operator, operands and named values. Those become attributes or inputs, as the opset says."""
    x, w = Input(t.floats(2, 4, 1, 6)), t.floats
    picture, places = Input(w(1, 4, 5, 6)), np.array([[1, 0, 2]])
    for operator in UNARY.split() + REDUCTIONS:
        yield operator, [Input(abs(x.array)) if operator == "ReduceLogSum" else x], {}
    for operator in REDUCTIONS:
        yield operator, [Input(abs(x.array))], {"axes": [1, 3], "keepdims": 0}
    for operator in ("Softmax", "LogSoftmax", "Hardmax", "Flatten", "ArgMax"):
        yield operator, [x], {"axis": 1}
        yield operator, [x], {"axis": -2 if t.opset >= 11 else 2}
    yield "Clip", [Input(np.array([-np.inf, np.inf], "float32"))], {"max": 0.5}
    yield "Clip", [x], {"max": 0.5}
    yield "Clip", [x], {"min": -0.5}
    yield "Dropout", [x], {"ratio": 0.75}
    yield "Squeeze", [x], {"axes": [2]}
    yield "Unsqueeze", [x], {"axes": [4, 0]}
    yield "Slice", [x], {"starts": [1, -4], "ends": [9, -1], "axes": [1, 3]}
    yield "Slice", [x], {"starts": [1], "ends": [2]}
    yield "Split", [x], {"axis": 3, "split": [1, 5], "outputs": 2}
    yield "Split", [x], {"outputs": 2} | ({"num_outputs": 2} if t.opset >= 18 else {})
    fill = "value" if t.opset < 11 else "constant_value"
    yield "Pad", [x], {"pads": [0, 1, 0, 2, 0, 0, 1, 0]}
    yield "Pad", [x], {"pads": [0, 1, 0, 2, 0, 0, 1, 0], fill: 1.5}
    yield "TopK", [x], {"k" if t.opset < 10 else "K": 2 if t.opset < 10 else [2], "outputs": 2}
    yield "Reshape", [x], {"shape": [0, -1, 2]}
    yield "DepthToSpace", [picture], {"blocksize": 2}
    yield "SpaceToDepth", [Input(w(1, 2, 4, 6))], {"blocksize": 2}
    for operator in ("MaxPool", "AveragePool", "LpPool"):
        yield operator, [picture], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 2]}
    yield "Conv", [picture, w(2, 4, 2, 3)], {}
    yield "ConvTranspose", [picture, w(4, 2, 2, 3)], {}
    for side in ("SAME_UPPER", "SAME_LOWER"):
        yield "ConvTranspose", [picture, w(4, 2, 3, 3)], {"auto_pad": side, "strides": [2, 2]}
    yield "LRN", [picture], {"size": 3}
    yield "Gemm", [Input(w(2, 3)), w(3, 4), *[w(4)] * (t.opset < 11)], {}
    yield "PRelu", [x, w(6)], {}
    yield "BatchNormalization", [x, w(4), w(4), w(4), abs(w(4)) / 1000], {}
    yield "InstanceNormalization", [Input(x.array / 100), w(4), w(4)], {}
    yield "LayerNormalization", [Input(x.array / 100), w(6)], {}
    yield "GroupNormalization", [x, w(4), w(4)], {"num_groups": 2}
    yield "OneHot", [Input(places), np.array([3]), w(2)], {}
    for operator in ("Scatter", "ScatterElements"):
        yield operator, [Input(w(3, 3)), places, w(1, 3)], {}
    yield "GatherND", [x, places[:, :2]], {}
    yield "Mod", [Input(np.array([-7, 7])), np.array([2, -2])], {}
    yield "GridSample", [picture, w(1, 2, 3, 2)], {}
    yield "RoiAlign", [picture, np.array([[0.5, 1, 3, 3.5]], "float32"), np.array([0])], {}
    yield "DFT", [Input(w(2, 3, 4, 1))], {}
    if t.opset >= 11:
        yield "Resize", [picture, w(0), np.array([1, 1, 1.5, 0.5], "float32")], {}


def oracle_for(operator, opset):
    def at_opset_19(model, feed):
        model.opset_import[0].version = 19
        return peer(model, feed)

    if operator in ("RoiAlign", "GlobalLpPool") and opset >= 22:  # which added only bfloat16
        return at_opset_19
    return peer


@pytest.mark.parametrize("opset", range(7, NEWEST + 1))
def test_defaults_and_attributes_follow_the_opset(cpu, opset):
    t = Trials(opset, opset)
    for operator, operands, named in cases(t):
        if opset not in SCHEMAS[operator]:
            continue
        for formal in onnx.defs.get_schema(operator, opset).inputs[len(operands) :]:
            value = named.pop(formal.name, None)
            dtype = "float32" if isinstance(value, float) else "int64"
            operands.append(None if value is None else t.either(value, dtype))
        t.add(operator, *operands, expect=oracle_for(operator, opset), **named)
    assert t.cases
    t.check(cpu, 2e-5)


def test_group_normalization_had_a_scale_for_each_group(cpu):
    t = Trials(0, 18)
    x, scale, shift = t.floats(2, 6, 3), t.floats(2, 1), t.floats(2, 1)
    rows = x.reshape(2, 2, 9)
    y = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    expect = (y * scale + shift).reshape(x.shape)
    t.add("GroupNormalization", Input(x), scale[:, 0], shift[:, 0], num_groups=2, expect=expect)
    t.check(cpu)


@pytest.mark.parametrize(
    "opset, operator, attribute",
    [
        (13, "ReduceSum", {"axes": [0]}),
        (18, "ReduceMean", {"axes": [0]}),
        (13, "Squeeze", {"axes": [0]}),
        (11, "Clip", {"min": 0.0}),
        (11, "ArgMax", {"select_last_index": 1}),
        (14, "Shape", {"start": 1}),
    ],
)
def test_an_attribute_from_another_opset_is_refused(cpu, opset, operator, attribute):
    net = Net(opset)
    source = net.model(getattr(net, operator)(net.input([1, 2]), **attribute))
    with pytest.raises(fe.UnsupportedError, match=f"attribute '{min(attribute)}'"):
        cpu.load(source)


def steered_by_constants():
    """Constants decide its shapes, in the graph itself, in a Constant node and in a branch."""
    net = Net(19)
    y = net.Conv(net.input([("n", 2), 2, 4, 4]), net.weights(3, 2, 1, 1), net.weights(3))
    y = net.Resize(net.Pad(y, [0, 0, 1, 0, 0, 0, 0, 1]), "", [1.0, 1.0, 2.0, 2.0])
    y = net.Tile(net.Slice(y, [1], [8], [2], [2]), [1, 2, 1, 1])
    y = net.Reshape(y, net.Constant(value=numpy_helper.from_array(np.array([0, -1, 5]))))
    y = net.ReduceSum(net.TopK(y, [3], outputs=2)[0], [1])
    nodes = [helper.make_node("Expand", [y, "wider"], ["expanded"])]
    shape = numpy_helper.from_array(np.array([1, 2, 1]), "wider")
    branch = helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name="expanded")], [shape])
    y = net.If(net.input([], "bool"), then_branch=branch, else_branch=branch)
    return net.model(y), net.feed


@pytest.mark.parametrize("ir_version", [3, 10])
def test_initializers_listed_as_inputs_need_not_be_given(cpu, ir_version):
    source, feed = steered_by_constants()
    expected, source.ir_version = peer(source, feed), ir_version
    for tensor in source.graph.initializer:
        info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        source.graph.input.insert(0, info)
    model = cpu.load(source)
    assert list(model.inputs) == list(feed)
    assert_matches(model.run(feed), expected)
    feed["c0"] = np.ones((3, 2, 1, 1), "float32")
    if ir_version == 3:
        with pytest.raises(fe.InputError, match="c0"):  # a value that would be ignored
            model.run(feed)
    else:
        assert_matches(model.run(feed), peer(source, feed))


@pytest.mark.parametrize("in_one_file", [True, False])
def test_shapes_in_external_data(cpu, tmp_path, in_one_file):
    source, feed = steered_by_constants()
    expected, path = peer(source, feed), tmp_path / "model.onnx"
    options = {"size_threshold": 0, "convert_attribute": True}
    onnx.save(
        source, path, save_as_external_data=True, all_tensors_to_one_file=in_one_file, **options
    )
    assert not any(t.raw_data for t in onnx.load(path, load_external_data=False).graph.initializer)
    assert_matches(cpu.load(path).run(feed), expected)


def test_strided_operands_and_earlier_results_across_stages(engine):
    """Host functions and deferred nodes read the inputs too, and write some of the outputs."""
    net = Net(19)
    x, sizes = net.input([("n", 3), 4]), net.input([2], "int64", values=[2, -1])
    places = net.input([2, 2], "int64", values=[0, 2, 1, 0])
    outputs = [net.Reshape(x, sizes), net.NonZero(net.Relu(x)), net.GatherND(x, places)]
    outputs += [*net.TopK(x, [2], outputs=2), net.ScatterND(x, places, net.weights(2))]
    source = net.model(*outputs)
    model, runs = engine.load(source), []
    for rows, shape in [(3, [2, -1]), (3, [2, -1]), (5, [-1, 5]), (3, [4, 3])]:
        feed = net.feed | {x: net.weights(rows, 4), sizes: np.array(shape)}
        strided = {name: np.repeat(a.T[::-1], 2, 0)[::-2].T for name, a in feed.items()}
        runs.append((model.run(strided), peer(source, feed)))
        assert_matches(strided, feed, tolerance=0)
    for results, expected in runs:
        assert_matches(results, expected)
