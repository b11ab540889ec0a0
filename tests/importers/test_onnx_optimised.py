"""The files that ONNX Runtime's optimiser saves, against what it computes from the originals."""

import inspect
import platform

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.capi._pybind_state import get_all_operator_schema

import flowengine as fe
from benchmarks import models
from flowengine.importers.onnx.node import CONVERTERS
from flowengine.importers.onnx.views import views_of
from tests.importers.test_onnx_quantized import Calibration, assert_within_a_step, classifier, typed
from tests.support.nets import Net, assert_matches, ops_of, peer

F = np.float32
NCHWC = "com.microsoft.nchwc"
LEVELS = ["BASIC", "EXTENDED", "ALL"]
saves_blocks = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"),
    reason="ONNX Runtime saves blocks of channels only on x86",
)


@pytest.fixture
def save(tmp_path):
    """Gives the path of a model as ONNX Runtime saves it, at ORT_ENABLE_ and this level."""

    def optimised(source, level, suffix=".onnx"):
        options, path = onnxruntime.SessionOptions(), tmp_path / f"{level}{suffix}"
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath = str(path)
        options.intra_op_num_threads = 1
        is_proto = isinstance(source, onnx.ModelProto)
        onnxruntime.InferenceSession(source.SerializeToString() if is_proto else source, options)
        return path

    return optimised


def operators_in(path):
    return {node.operator for node in views_of(onnx.load(path).graph.node)}


def check(engine, save, net, outputs, level, *operators):
    """The saved file has these operators, and gives the original's results in kernels."""
    source = net.model(*outputs)
    path = save(source, level)
    assert set(operators) <= operators_in(path)
    model = engine.load(path, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    return model


def convolved(net, x, inputs, outputs, side=3, group=1, **window):
    weights = net.weights(outputs, inputs // group, side, side) / F(side * (inputs / group) ** 0.5)
    return net.Conv(x, weights, net.weights(outputs), group=group, pads=[side // 2] * 4, **window)


AFTER_BOTH = {"Relu": {}, "Tanh": {}, "Sigmoid": {}, "LeakyRelu": {"alpha": 0.3}}
AFTER_BOTH["HardSigmoid"] = {"alpha": 0.3, "beta": 0.4}
AFTER_CONV = AFTER_BOTH | {"Clip": {"min": -0.5, "max": 0.7}}
AFTER_GEMM = AFTER_BOTH | {
    "Elu": {"alpha": 0.3},
    "Selu": {"alpha": 1.2, "gamma": 0.7},
    "Softplus": {},
    "Softsign": {},
    "ThresholdedRelu": {"alpha": 0.3},
    "ScaledTanh": {"alpha": 1.2, "beta": 0.7},
    "ParametricSoftplus": {"alpha": 1.2, "beta": 0.7},
}


@pytest.mark.parametrize("activation", AFTER_CONV)
def test_a_convolution_with_its_activation(cpu, save, activation):
    net = Net(10)
    y = convolved(net, net.input([("batch", 2), 3, 5, 6]), 3, 4)
    y = getattr(net, activation)(y, **AFTER_CONV[activation])
    model = check(cpu, save, net, [y], "EXTENDED", "com.microsoft.FusedConv")
    assert "elementwise" not in ops_of(model, net.feed)


def test_a_convolution_with_a_sum_before_its_activation(engine, save):
    net = Net()
    x = net.Neg(net.input([2, 6, 4, 5]))  # in groups too small for blocks of channels
    y = net.Relu(net.Add(convolved(net, x, 6, 6, group=2), x))
    check(engine, save, net, [y], "ALL", "com.microsoft.FusedConv")
    assert "Add" not in operators_in(save(net.model(y), "ALL"))


@pytest.mark.parametrize("activation", AFTER_GEMM)
def test_a_product_with_its_activation(cpu, save, activation):
    net = Net(9 if activation in ("ScaledTanh", "ParametricSoftplus") else 13)
    y = net.Gemm(net.input([3, 5]), net.weights(4, 5), net.weights(4), transB=1, alpha=0.5)
    y = getattr(net, activation)(y, **AFTER_GEMM[activation])
    check(cpu, save, net, [y], "EXTENDED", "com.microsoft.FusedGemm")


def root_mean_square(net, x):
    return net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-5))


def layer_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    y = net.Div(centred, root_mean_square(net, centred))
    return net.Add(net.Mul(y, net.weights(8)), net.weights(8))


def gelu(net, x):
    return net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5)


def tanh_gelu(net, x):
    inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), (2 / np.pi) ** 0.5)
    return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1.0))


def dense(net, x):
    return net.Add(net.MatMul(x, net.weights(8, 8)), net.weights(8))


FUSIONS = {
    "LayerNormalization": layer_norm,
    "SimplifiedLayerNormalization": lambda net, x: net.Mul(
        net.Div(x, root_mean_square(net, x)), net.weights(8)
    ),
    "com.microsoft.SkipLayerNormalization": lambda net, x: layer_norm(
        net, net.Add(dense(net, x), x)
    ),
    "com.microsoft.Gelu": gelu,
    "com.microsoft.BiasGelu": lambda net, x: gelu(net, net.Add(x, net.weights(8))),
    "com.microsoft.FastGelu": tanh_gelu,
    "com.microsoft.QuickGelu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "com.microsoft.FusedMatMul": lambda net, x: net.Div(
        net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), 3.0
    ),
}


@pytest.mark.parametrize("operator", FUSIONS)
def test_the_fusions_of_a_transformer(cpu, save, operator):
    net = Net(13)
    x = net.input([("batch", 2), ("length", 3), 8])
    check(cpu, save, net, [net.Neg(FUSIONS[operator](net, net.Neg(x)))], "EXTENDED", operator)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_a_product_with_weights_in_blocks(cpu, save, dtype):
    net = Net(21)
    # Of the whole range, or ONNX Runtime's sums on Arm lose digits as their offsets cancel.
    limits = ml_dtypes.iinfo(dtype)
    codes = net.random.integers(limits.min, limits.max + 1, (64, 6)).astype(dtype)
    weights = net.DequantizeLinear(codes, net.weights(2, 6), axis=0, block_size=32)
    y = net.Add(net.MatMul(net.input([3, 64]), weights), net.weights(6))
    path = save(net.model(y), "EXTENDED")  # which asks for 8-bit activations, unlike the original
    assert "com.microsoft.MatMulNBits" in operators_in(path)
    assert_matches(cpu.load(path, fallback=False).run(net.feed), peer(str(path), net.feed))


def test_slices_that_become_space_to_depth(cpu, save):
    net = Net(13)
    x, corners = net.input([1, 3, 4, 6]), [[0, 0], [1, 0], [0, 1], [1, 1]]
    parts = [net.Slice(x, corner, [2**62] * 2, [2, 3], [2, 2]) for corner in corners]
    check(cpu, save, net, [net.Concat(*parts, axis=1)], "BASIC", "SpaceToDepth")


def test_every_default_that_the_optimiser_writes_out_is_a_known_attribute():
    for schema in get_all_operator_schema():
        converter = CONVERTERS.get(f"{schema.domain}.{schema.name}")
        keywords = inspect.signature(converter).parameters if converter else {}
        if keywords and all(each.kind != each.VAR_KEYWORD for each in keywords.values()):
            assert schema.attributes.keys() <= keywords.keys(), schema.name


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantized_models(cpu, save, tmp_path, form, level):
    (net, y), path = classifier(), tmp_path / "quantized.onnx"
    options = {"weight_type": quantization.QuantType.QUInt8, "reduce_range": True}
    if form == "dynamic":
        quantization.quantize_dynamic(typed(net.model(y)), path, **options)
    else:
        calibration, form = Calibration(net.feed), quantization.QuantFormat[form]
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(typed(net.model(y)), path, calibration, form, **options)
    saved = save(path, level)
    found, expected = cpu.load(saved, fallback=False).run(net.feed), peer(saved, net.feed)
    if form == "dynamic":
        assert_matches(found, expected, 1e-3)
    else:
        [step] = (t for t in onnx.load(path).graph.initializer if t.name == f"{y}_scale")
        assert_within_a_step(found, expected, onnx.numpy_helper.to_array(step))
        assert level != "ALL" or "com.microsoft.NhwcMaxPool" in operators_in(saved)


# Blocks of channels. With 20 channels, which become 24 or 32, a file shows its block size.


def blocked_net(net):
    x = net.input([("batch", 2), 3, 8, 6])
    y = net.Relu(convolved(net, x, 3, 32))
    y = net.Relu(net.Add(convolved(net, y, 32, 32, group=32), y))
    y = net.Concat(convolved(net, y, 32, 32, group=2), convolved(net, y, 32, 16, 1), axis=1)
    gate = net.Sigmoid(convolved(net, net.GlobalAveragePool(y), 48, 48, 1))
    y = net.MaxPool(net.Mul(y, gate), kernel_shape=[2, 2], strides=[2, 2])
    y = net.BatchNormalization(y, *(np.abs(net.weights(48)) for _ in range(4)))
    y = net.AveragePool(net.HardSwish(y), kernel_shape=[3, 3], pads=[1] * 4)
    return [convolved(net, y, 48, 20, dilations=[1, 2]), net.GlobalMaxPool(y)]


@saves_blocks
def test_blocked_channels(engine, save):
    net, kinds = Net(), ["Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "ReorderOutput"]
    check(engine, save, net, blocked_net(net), "ALL", *(f"{NCHWC}.{kind}" for kind in kinds))


@saves_blocks
def test_a_broadcast_between_blocked_tensors(cpu, save):
    net = Net()
    y = convolved(net, net.input([2, 3, 5, 4]), 3, 32)
    y = convolved(net, net.Add(y, convolved(net, net.GlobalMaxPool(y), 32, 32, 1)), 32, 32)
    check(cpu, save, net, [y], "ALL", "Reshape", f"{NCHWC}.GlobalMaxPool")


@saves_blocks
def test_blocked_channels_between_channels_last_tensors(cpu, save):
    net = Net()
    y = net.Transpose(net.input([2, 5, 4, 20]), perm=[0, 3, 1, 2])
    y = convolved(net, net.HardSwish(convolved(net, y, 20, 20, group=20)), 20, 20)
    y = net.Transpose(y, perm=[0, 2, 3, 1])
    model = check(cpu, save, net, [y], "ALL", f"{NCHWC}.ReorderInput")
    assert "transpose" not in ops_of(model, net.feed)


@pytest.mark.parametrize(
    "mode, mapping",
    [
        ("nearest", "asymmetric"),
        *(("linear", m) for m in ("asymmetric", "half_pixel", "align_corners")),
    ],
)
@saves_blocks
def test_resizing_blocked_channels(cpu, save, mode, mapping):
    net, options = Net(), {"coordinate_transformation_mode": mapping, "nearest_mode": "floor"}
    y = convolved(net, net.input([1, 3, 4, 5]), 3, 20)
    y = net.Resize(y, "", [1.0, 1.0, 2.0, 3.0], mode=mode, **options)
    check(cpu, save, net, [y], "ALL", f"{NCHWC}.Upsample")


@saves_blocks
def test_blocked_channels_in_a_branch(cpu, save):
    net = Net()
    x, condition = net.input([1, 3, 4, 4]), net.input([], "bool", values=True)

    def branch(name):
        inner = Net()
        y = inner.Conv(x, name + "w", name=name)
        weights = onnx.numpy_helper.from_array(net.weights(20, 3, 3, 3), name + "w")
        output = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
        return helper.make_graph(inner.nodes, name, [], [output], [weights])

    y = net.If(condition, then_branch=branch("a"), else_branch=branch("b"))
    check(cpu, save, net, [y], "ALL")
    [choice] = onnx.load(save(net.model(y), "ALL")).graph.node
    assert choice.attribute[0].g.node[0].domain == NCHWC


@pytest.mark.parametrize("block", [8, 16])
def test_both_block_sizes_on_any_cpu(cpu, block):
    """The file is built here, since ONNX Runtime writes only the size that suits this CPU."""
    plain, net, padded = Net(), Net(), -(-20 // block) * block
    weights = np.zeros((padded, 32, 3, 2), F)
    weights[:20] = plain.weights(20, 32, 3, 2)
    x = plain.input([1, 32, 4, 4])
    expected = peer(plain.model(plain.Conv(x, weights[:20], name="y")), plain.feed)
    blocks = weights.reshape(-1, block, 32 // block, block, 3, 2).transpose(0, 2, 4, 5, 3, 1)
    y = net.ReorderInput(net.input([1, 32, 4, 4]), domain=NCHWC)
    y = net.Conv(y, blocks.reshape(weights.shape), domain=NCHWC)
    y = net.ReorderOutput(y, channels=20, name="y", domain=NCHWC)
    assert_matches(cpu.load(net.model(y)).run(plain.feed), expected)


@saves_blocks
def test_a_file_that_does_not_show_its_block_size_is_read_as_for_this_cpu(cpu, save):
    net = Net()
    y = convolved(net, net.input([1, 16, 4, 4]), 16, 32)
    with pytest.warns(UserWarning, match=r"like this one\. Save it at ORT_ENABLE_EXTENDED"):
        check(cpu, save, net, [y], "ALL", f"{NCHWC}.Conv")


@saves_blocks
def test_the_warning_about_the_block_size_comes_at_each_load(save):
    net = Net()
    path = save(net.model(convolved(net, net.input([1, 16, 4, 4]), 16, 32)), "ALL")
    for _ in range(2):
        with fe.Engine(["cpu"]) as engine, pytest.warns(UserWarning, match="like this one"):
            engine.load(path)


def test_an_operator_that_would_see_the_blocks_is_refused(cpu):
    net = Net()
    y = net.Flatten(net.ReorderInput(net.input([1, 16, 2, 2]), domain=NCHWC), name="flat")
    with pytest.raises(fe.UnsupportedError, match=r"'flat'.*ORT_ENABLE_EXTENDED"):
        cpu.load(net.model(y))


def test_the_ort_format_is_named(cpu, save):
    net = Net()
    with pytest.raises(fe.ModelError, match=r"ONNX Runtime's own \.ort format"):
        cpu.load(save(net.model(net.Relu(net.input([2]))), "BASIC", ".ort"))


@pytest.mark.parametrize("level", LEVELS[1:])
@pytest.mark.parametrize(
    "name, tolerance",
    [("mnist_opset8", 1e-4), ("ultraface_rfb320", 1e-4), ("shufflenet_v2_int8", None)],
)
def test_public_models(cpu, save, model_folder, name, tolerance, level):
    """ONNX Runtime's 8-bit sums may saturate, so there the original on our engine is the oracle."""
    path, feed = model_folder / f"{name}.onnx", dict(np.load(model_folder / f"{name}.npz"))
    found = cpu.load(save(path, level), fallback=False).run(feed)
    if tolerance:
        assert_matches(found, peer(path, feed), tolerance)
    else:
        assert_matches(found, dict(cpu.load(path).run(feed)))


def test_minilm(cpu, save, downloads):
    path, feed = save(models.minilm(), "ALL"), models.tokens(2, 9)
    assert "com.microsoft.BiasGelu" in operators_in(path)
    assert_matches(cpu.load(path, fallback=False).run(feed), peer(models.minilm(), feed), 1e-4)


@saves_blocks
def test_pp_ocr_with_blocked_channels(cpu, save, downloads):
    path, feed = save(models.ocr_detector(), "ALL"), models.picture(96, 160)
    assert f"{NCHWC}.Conv" in operators_in(path)
    expected = peer(models.ocr_detector(), feed)
    assert_matches(cpu.load(path, fallback=False).run(feed), expected, 1e-4)
