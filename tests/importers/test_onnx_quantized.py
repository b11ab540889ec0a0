"""Quantized ONNX models and operators, and ONNX Runtime's fused operators."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import flowengine as fe
from flowengine.importers.onnx.node import CONVERTERS
from flowengine.ops.control import all_workloads
from flowengine.ops.dense import Conv, MatMul
from tests.importers.test_onnx_vendor_operators import CONTRIBUTED
from tests.support.nets import Net, assert_matches, peer

MICROSOFT = {"domain": "com.microsoft"}
F = np.float32


def codes(net, dtype, *shape, bits=8):
    """Any codes at all. With fewer `bits`, those around the middle of the range."""
    middle, half = 128 * (dtype == "uint8"), 2 ** (bits - 1)
    return net.random.integers(middle - half, middle + half, shape).astype(dtype)


def fed(net, array):
    return net.input(array.shape, array.dtype.name, values=array)


def product_dtypes(model):
    """The operands' dtypes in each product and convolution that the model runs."""
    workloads = all_workloads(model._variants.first.router.compiled.graph)
    products = [w for w in workloads if isinstance(w.op, Conv | MatMul)]
    return [tuple(value.dtype.name for value in w.inputs[:2]) for w in products]


def assert_runs_on_bytes(model, count):
    found = product_dtypes(model)
    assert len(found) == count and {name for pair in found for name in pair} <= {"int8", "uint8"}


# Models from ONNX Runtime's quantizers


def classifier():
    net = Net()
    x = net.input([("batch", 4), 3, 10, 10], name="x")
    y = net.Relu(net.Conv(x, net.weights(8, 3, 3, 3) / 5, net.weights(8), pads=[1] * 4))
    y = net.Add(y, net.Conv(y, net.weights(8, 1, 3, 3) / 3, group=8, pads=[1] * 4))
    y = net.Flatten(net.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2]))
    y = net.Relu(net.Gemm(y, net.weights(16, 200) / 14, net.weights(16), transB=1))
    return net, net.MatMul(y, net.weights(16, 10) / 4, name="logits")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def typed(source):
    return onnx.shape_inference.infer_shapes(source)


def assert_within_a_step(outputs, expected, step):
    """Another order of rounding may move a rare code by one."""
    for name, wanted in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape)
        gaps = np.abs(outputs[name].astype(float) - wanted)
        assert gaps.max() <= 1.001 * step and (gaps > step / 2).mean() <= 0.05


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
@pytest.mark.parametrize(
    "activations, weights, options",
    [
        ("QUInt8", "QInt8", {"per_channel": True}),
        ("QInt8", "QInt8", {}),
        ("QUInt8", "QUInt8", {}),
        ("QUInt8", "QUInt8", {"per_channel": True}),
        ("QInt8", "QInt8", {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}}),
    ],
    ids=str,
)
def test_statically_quantized_models(cpu, tmp_path, form, activations, weights, options):
    """`reduce_range` keeps ONNX Runtime's own sums from saturating on older processors."""
    (net, y), path = classifier(), tmp_path / "model.onnx"
    quantization.quantize_static(
        typed(net.model(y)),
        path,
        Calibration(net.feed),
        form,
        activation_type=QuantType[activations],
        weight_type=QuantType[weights],
        reduce_range=True,
        **options,
    )
    source = onnx.load(path)
    [step] = (t for t in source.graph.initializer if t.name == f"{y}_scale")
    model = cpu.load(path, fallback=False)
    step = onnx.numpy_helper.to_array(step)
    assert_within_a_step(model.run(net.feed), peer(source, net.feed), step)
    assert_runs_on_bytes(model, 4)


@pytest.mark.parametrize("weights", ["QInt8", "QUInt8"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamically_quantized_models(cpu, tmp_path, weights, per_channel):
    (net, y), path = classifier(), tmp_path / "model.onnx"
    options = {"per_channel": per_channel, "weight_type": QuantType[weights], "reduce_range": True}
    quantization.quantize_dynamic(typed(net.model(y)), path, **options)
    model = cpu.load(path, fallback=False)
    for feed in (net.feed, {"x": np.zeros((1, 3, 10, 10), F)}):
        assert_matches(model.run(feed), peer(str(path), feed))
    assert_runs_on_bytes(model, 4)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantized_lstm_is_the_lstm_of_its_dequantized_weights(cpu, per_channel):
    net, plain = Net(), Net()
    x = net.input([("t", 5), 2, 6])
    plain.input([("t", 5), 2, 6])
    matrices, numbers, reals = [codes(net, "uint8", 2, n, 16, bits=7) for n in (6, 4)], [], []
    for matrix in matrices:
        shape = (2, 16) if per_channel else (2,)
        scale, zero = net.random.uniform(0.005, 0.01, shape).astype(F), np.full(shape, 125, "uint8")
        numbers += [scale, zero]
        reals.append(((matrix - F(125)) * scale.reshape(2, 1, -1)).transpose(0, 2, 1))
    bias, options = (
        net.weights(2, 32),
        {"hidden_size": 4, "direction": "bidirectional", "name": "y"},
    )
    y = net.DynamicQuantizeLSTM(x, *matrices, bias, *[""] * 4, *numbers, **options, **MICROSOFT)
    plain.LSTM(x, *reals, bias, **options)
    outputs = cpu.load(net.model(y), fallback=False).run(net.feed)
    assert_matches(outputs, peer(plain.model(y), net.feed))
    assert_matches(outputs, peer(net.model(y), net.feed), 0.02)  # which rounds the activations


# Zero points


def zero_points(net, dtype, shape, is_fed):
    array = codes(net, dtype, *shape)
    return array, fed(net, array) if is_fed else array


@pytest.mark.parametrize("dtypes", [("uint8", "int8"), ("int8", "uint8")], ids="-".join)
@pytest.mark.parametrize(
    "a_shape, a_is_fed", [((), False), ((), True), ((5,), False), ((5,), True)]
)
@pytest.mark.parametrize("b_shape, b_is_fed", [((), False), ((9,), False), ((9,), True)])
def test_integer_products_are_exact(cpu, dtypes, a_shape, a_is_fed, b_shape, b_is_fed):
    net = Net()
    a, b = codes(net, dtypes[0], 5, 67), codes(net, dtypes[1], 67, 9)
    za, a_zero = zero_points(net, dtypes[0], a_shape, a_is_fed)
    zb, b_zero = zero_points(net, dtypes[1], b_shape, b_is_fed)
    y = net.MatMulInteger(fed(net, a), b, a_zero, b_zero)
    model = cpu.load(net.model(y), fallback=False)
    expected = (a.astype("int32") - za.reshape(-1, 1)) @ (b.astype("int32") - zb)
    assert_matches(model.run(net.feed), {y: expected})
    assert_runs_on_bytes(model, 1)


@pytest.mark.parametrize(
    "a_shape, za_shape, b_shape, zb_shape",
    [
        ((2, 5, 8), (2, 5, 1), (2, 8, 3), (2, 1, 3)),
        ((2, 5, 8), (), (8, 3), (3,)),
        ((5, 8), (1,), (2, 8, 3), (1,)),
        ((8,), (), (8, 3), (3,)),
        ((5, 8), (5, 1), (8,), ()),
    ],
)
@pytest.mark.parametrize("b_is_fed", [False, True])
def test_integer_products_of_stacks_and_vectors(
    cpu, a_shape, za_shape, b_shape, zb_shape, b_is_fed
):
    net = Net()
    a, za = (codes(net, "uint8", *shape) for shape in (a_shape, za_shape))
    b, zb = (codes(net, "int8", *shape) for shape in (b_shape, zb_shape))
    y = net.MatMulInteger(fed(net, a), fed(net, b) if b_is_fed else b, fed(net, za), zb)
    expected = (a.astype("int32") - za) @ (b.astype("int32") - zb)
    assert_matches(cpu.load(net.model(y), fallback=False).run(net.feed), {y: expected})


@pytest.mark.parametrize("za_shape, zb_shape", [((1, 4), ()), ((), (4, 1)), ((3,), ()), ((), (3,))])
def test_a_zero_point_must_be_for_rows_or_for_columns(cpu, za_shape, zb_shape):
    net = Net()
    a, b, za, zb = (codes(net, "uint8", *shape) for shape in ((4, 4), (4, 4), za_shape, zb_shape))
    with pytest.raises(fe.ModelError, match="zero point"):
        cpu.load(net.model(net.MatMulInteger(fed(net, a), b, za, zb)))


@pytest.mark.parametrize("x_is_fed", [False, True])
@pytest.mark.parametrize("w_shape, w_is_fed", [((), False), ((6,), False), ((), True)])
@pytest.mark.parametrize("group", [1, 2, 6])
def test_integer_convolutions_are_exact(cpu, x_is_fed, w_shape, w_is_fed, group):
    net = Net()
    x, w = codes(net, "uint8", 2, 6, 7, 8), codes(net, "int8", 6, 6 // group, 3, 3)
    zx, x_zero = zero_points(net, "uint8", (), x_is_fed)
    zw, w_zero = zero_points(net, "int8", w_shape, w_is_fed)
    y = net.ConvInteger(
        fed(net, x), w, x_zero, w_zero, pads=[1, 0, 2, 1], strides=[2, 1], group=group
    )
    model = cpu.load(net.model(y), fallback=False)

    padded = np.pad(x.astype("int32") - zx, [(0, 0), (0, 0), (1, 2), (0, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2]
    windows = windows.reshape(2, group, -1, *windows.shape[2:])
    centred = (w.astype("int32") - zw.reshape(-1, 1, 1, 1)).reshape(group, -1, *w.shape[1:])
    expected = np.einsum("ngcyxij,gfcij->ngfyx", windows, centred).reshape(2, 6, 4, 7)
    assert_matches(model.run(net.feed), {y: expected})
    assert_runs_on_bytes(model, 2 if w_shape or w_is_fed else 1)


def test_integer_operators_on_every_device(engine):
    net = Net()
    x, a = fed(net, codes(net, "uint8", 1, 4, 6, 6)), fed(net, codes(net, "uint8", 3, 20))
    zero = fed(net, np.array(7, "uint8"))
    source = net.model(
        net.ConvInteger(x, codes(net, "uint8", 5, 4, 3, 3), zero, np.uint8(99), pads=[1] * 4),
        net.MatMulInteger(a, codes(net, "uint8", 20, 6), zero, codes(net, "uint8", 6)),
    )
    assert_matches(engine.load(source, fallback=False).run(net.feed), peer(source, net.feed))


@pytest.mark.parametrize("values", [[-3, 0.5, 9], [1, 2, 3], [-1, -2, -4], [0, 0, 0]])
def test_dynamic_quantize_linear(cpu, values):
    net = Net()
    source = net.model(*net.DynamicQuantizeLinear(net.input([("n", 3)], values=values), outputs=3))
    assert_matches(cpu.load(source, fallback=False).run(net.feed), peer(source, net.feed), 0)


# QDQ pairs


def dequantized(net, array, axis=None, is_fed=False):
    shape = () if axis is None else (array.shape[axis],)
    scale = net.random.uniform(0.01, 0.02, shape).astype(F)
    zero = codes(net, array.dtype.name, *shape, bits=4)
    options = {} if axis is None else {"axis": axis}
    return net.DequantizeLinear(fed(net, array) if is_fed else array, scale, zero, **options)


@pytest.mark.parametrize(
    "operator, options, x_axis, w_axis, is_integer",
    [
        ("MatMul", {}, None, 1, True),
        ("MatMul", {}, None, 0, False),
        ("MatMul", {}, 1, None, False),
        ("Gemm", {"transB": 1, "alpha": 0.5}, None, 0, True),
        ("Gemm", {"transA": 1}, None, 1, True),
        ("Gemm", {"transB": 1}, None, 1, False),
        ("Conv", {}, None, 0, True),
        ("Conv", {}, None, 1, False),
        ("Conv", {}, 1, 0, False),
    ],
)
def test_a_scale_along_the_depth_keeps_a_product_in_floats(
    cpu, operator, options, x_axis, w_axis, is_integer
):
    """All axes are equally long, so that no shape tells one from another."""
    net = Net()
    shape = [4] * (4 if operator == "Conv" else 2)
    x = dequantized(net, codes(net, "uint8", *shape), x_axis, is_fed=True)
    w = dequantized(net, codes(net, "int8", *shape), w_axis)
    source = net.model(getattr(net, operator)(x, w, **options))
    model = cpu.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    assert set(product_dtypes(model)) == {("uint8", "int8") if is_integer else ("float32",) * 2}


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int8"])
@pytest.mark.parametrize("axis, block, blocks", [(0, 4, (3, 7)), (1, 3, (10, 3)), (1, 0, (7,))])
def test_blocked_and_four_bit_weights(cpu, dtype, axis, block, blocks):
    net, kind = Net(21), np.dtype(getattr(ml_dtypes, dtype, dtype))
    low = 0 if dtype == "uint4" else -8
    weights, zero = (net.random.integers(low, low + 16, s).astype(kind) for s in ((10, 7), blocks))
    scale, options = (
        net.random.uniform(0.1, 1, blocks).astype(F),
        {"axis": axis, "block_size": block},
    )
    x = net.input([10, 7])
    again = net.QuantizeLinear(x, scale, zero, **options)
    source = net.model(
        net.MatMul(net.input([3, 10]), net.DequantizeLinear(weights, scale, zero, **options)),
        net.DequantizeLinear(again, scale, zero, **options),
    )
    outputs, expected = (
        cpu.load(source).run(net.feed),
        ReferenceEvaluator(source).run(None, net.feed),
    )
    assert_matches(outputs, dict(zip(outputs, expected, strict=True)))


@pytest.mark.parametrize("blocks", [(7, 2), (2, 7, 1), (3, 7)])
def test_blocked_scales_must_fit_their_tensor(cpu, blocks):
    net = Net(21)
    y = net.DequantizeLinear(net.input([8, 7], "int8"), np.ones(blocks, F), axis=0, block_size=4)
    with pytest.raises(fe.ModelError, match="DequantizeLinear"):
        cpu.load(net.model(y))


# com.microsoft


def operand(net, dtype, *shape, scale=0.05):
    return [fed(net, codes(net, dtype, *shape)), F(scale), codes(net, dtype, bits=4)]


def result(net, dtype, scale=0.07):
    return [F(scale), codes(net, dtype, bits=4)]


def of_one(*shape, scale=0.07, **attributes):
    return lambda net, t: ([*operand(net, t, *shape), *result(net, t, scale)], attributes)


def of_two(net, t):
    return [*operand(net, t, 6, 20), *operand(net, t, 20, scale=0.013), *result(net, t)], {}


def softmax(opset):
    def build(net, t):
        scale_and_zero = [F(1 / 256), np.array(-128 * (t == "int8"), t)]
        return [*operand(net, t, 4, 3, 10), *scale_and_zero], {"axis": 1, "opset": opset}

    return build


def convolution(net, t):
    weights = [
        codes(net, "int8", 5, 4, 3, 3, bits=7),
        F([1, 2, 3, 4, 5]) / 999,
        np.zeros(5, "int8"),
    ]
    operands = [
        *operand(net, t, 2, 6, 7, 4),
        *weights,
        *result(net, t),
        np.arange(5, dtype="int32"),
    ]
    return operands, {"channels_last": 1, "pads": [1, 0, 1, 0]}


def concatenation(net, t):
    parts = [*operand(net, t, 4, 9), *operand(net, t, 4, 20, scale=0.11)]
    return [*result(net, t), *parts], {"axis": -1}


def choice(net, t):
    sides = [*operand(net, t, 6, 20), *operand(net, t, 6, 20, scale=0.11)]
    return [net.input([6, 20], "bool"), *sides, *result(net, t)], {}


def gemm(net, t):
    weights = [codes(net, "int8", 9, 12, bits=7), net.weights(9) ** 2 / 99, np.zeros(9, "int8")]
    operands = [*operand(net, t, 12, 7), *weights, np.arange(9, dtype="int32") * 99]
    return [*operands, *result(net, t, 0.3)], {"transA": 1, "transB": 1, "alpha": 0.5}


POOL = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
ON_CODES = [
    ("QLinearAdd", of_two),
    ("QLinearMul", of_two),
    ("QLinearSigmoid", of_one(200, scale=0.01)),
    ("QLinearLeakyRelu", of_one(200, alpha=0.3)),
    ("QLinearSoftmax", softmax(13)),
    ("QLinearSoftmax", softmax(11)),
    ("QLinearAveragePool", of_one(2, 3, 7, 7, scale=0.031, **POOL)),
    ("QLinearAveragePool", of_one(2, 7, 7, 3, channels_last=1, count_include_pad=1, **POOL)),
    ("QLinearGlobalAveragePool", of_one(2, 20, 3, 3)),
    ("QLinearGlobalAveragePool", of_one(2, 3, 3, 20, channels_last=1)),
    ("QLinearConv", convolution),
    ("QLinearConcat", concatenation),
    ("QLinearWhere", choice),
    ("QGemm", gemm),
    ("QuantizeLinear", lambda net, t: ([net.input([50]), *result(net, t, 0.01)], {})),
]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("operator, build", ON_CODES, ids=[name for name, _ in ON_CODES])
def test_operators_that_give_codes(cpu, operator, build, dtype):
    net = Net()
    operands, attributes = build(net, dtype)
    source = net.model(getattr(net, operator)(*operands, **attributes, **MICROSOFT))
    model = cpu.load(source, fallback=False)
    assert_within_a_step(model.run(net.feed), peer(source, net.feed), 1)
    assert_runs_on_bytes(model, operator in ("QLinearConv", "QGemm"))


def test_qlinear_add_rounds_ties_to_even(cpu):
    """As ONNX Runtime does on x86, but not on Arm."""
    net, zero = Net(), np.uint8(100)
    x = fed(net, np.arange(94, 107, dtype="uint8"))
    y = net.QLinearAdd(x, F(1), zero, np.uint8([101]), F(1), zero, F(2), zero, **MICROSOFT)
    expected = np.uint8([98, 98, 98, 99, 100, 100, 100, 101, 102, 102, 102, 103, 104])
    assert_matches(cpu.load(net.model(y), fallback=False).run(net.feed), {y: expected})


@pytest.mark.parametrize("keepdims", [0, 1])
def test_qlinear_reduce_mean(cpu, keepdims):
    """ONNX Runtime defines it, but has no kernel."""
    net = Net()
    x, scale, zero = operand(net, "uint8", 4, 5, 6)
    options = {"axes": [1], "keepdims": keepdims, **MICROSOFT}
    y = net.QLinearReduceMean(x, scale, zero, F(0.031), np.uint8(120), **options)
    mean = (net.feed[x].astype(float) - zero).mean(1, keepdims=bool(keepdims)) * scale
    expected = np.clip(np.rint(mean / F(0.031)) + 120, 0, 255).astype("uint8")
    assert_matches(cpu.load(net.model(y), fallback=False).run(net.feed), {y: expected})


def columns(net):
    """Weights, and a scale and a zero point for each of their columns."""
    return codes(net, "uint8", 12, 9), net.weights(9) ** 2, codes(net, "uint8", 9)


def integer_to_float(net):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = operand(net, "uint8", 2, 5, 12), columns(net)
    return [a, b, a_scale, b_scale, a_zero, b_zero, net.weights(9)], {}


def n_bits(bits, zeros, depth=40):
    def build(net):
        blocks = -(-depth // 16)
        packed, scales = codes(net, "uint8", 6, blocks, 2 * bits), net.weights(6 * blocks)
        given = {
            "none": "",
            "packed": codes(net, "uint8", 6 * -(-blocks * bits // 8)),
            "floats": net.weights(6 * blocks),
        }
        operands = [net.input([2, 3, depth]), packed, scales, given[zeros], "", net.weights(6)]
        return operands, {"K": depth, "N": 6, "bits": bits, "block_size": 16}

    return build


def of_floats(*shapes, weights=(), **attributes):
    return lambda net: ([*map(net.input, shapes), *(net.weights(n) for n in weights)], attributes)


ON_FLOATS = [
    ("DequantizeLinear", lambda net: (operand(net, "int8", 30), {})),
    ("QGemm", lambda net: ([*operand(net, "uint8", 5, 12), *columns(net)], {})),
    ("MatMulIntegerToFloat", integer_to_float),
    (
        "DynamicQuantizeMatMul",
        lambda net: ([net.input([5, 12]), *columns(net), net.weights(9)], {}),
    ),
    *(("MatMulNBits", n_bits(4, zeros)) for zeros in ("none", "packed", "floats")),
    ("MatMulNBits", n_bits(8, "packed", 32)),
    ("MatMulNBits", n_bits(2, "none", 64)),
    ("Gelu", of_floats([3, 8])),
    ("BiasGelu", of_floats([3, 8], weights=[8])),
    ("FastGelu", of_floats([3, 8])),
    ("FastGelu", of_floats([3, 8], weights=[8])),
    ("QuickGelu", of_floats([3, 8])),
    ("QuickGelu", of_floats([3, 8], alpha=0.5)),
    ("FusedMatMul", of_floats([2, 4, 3], [5, 4], transA=1, transB=1, alpha=0.25)),
    ("FusedMatMul", of_floats([3, 2, 4], [5, 2, 4], transBatchA=1, transBatchB=1, transB=1)),
    ("SkipLayerNormalization", of_floats([2, 3, 8], [2, 3, 8], weights=[8])),
    ("SkipLayerNormalization", of_floats([2, 3, 8], [3, 8], weights=[8] * 3, epsilon=0.1)),
    ("SkipSimplifiedLayerNormalization", of_floats([2, 3, 8], [2, 3, 8], weights=[8] * 2)),
]


@pytest.mark.parametrize("operator, build", ON_FLOATS, ids=[name for name, _ in ON_FLOATS])
def test_operators_that_give_floats(cpu, operator, build):
    net = Net()
    operands, attributes = build(net)
    y = getattr(net, operator)(*operands, **attributes, **MICROSOFT)
    sums = ["sum"] * operator.startswith("Skip")
    net.nodes[-1].output.extend(["", "", *sums] if sums else [])
    source = net.model(y, *sums)
    model = cpu.load(source, fallback=False)
    assert_matches(model.run(net.feed), peer(source, net.feed))
    if operator in ("QGemm", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"):
        assert_runs_on_bytes(model, 1)


@pytest.mark.parametrize("operator", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_fused_operators_keep_float16(cpu, operator):
    net = Net()
    x, skip = (net.input([2, 3, 8], "float16") for _ in range(2))
    y = getattr(net, operator)(x, skip, net.weights(8).astype("float16"), **MICROSOFT)
    net.nodes[-1].output.extend(["", "", "sum"])
    source = net.model(y, "sum")
    assert_matches(cpu.load(source).run(net.feed), peer(source, net.feed), 2**-10)


def test_every_microsoft_operator_has_a_case():
    tested = {name for name, _ in ON_CODES + ON_FLOATS + CONTRIBUTED} | {
        "BiasSoftmax",
        "QLinearReduceMean",
        "DynamicQuantizeLSTM",
        "GatherBlockQuantized",  # in test_onnx_narrow_weights.py
        "GroupQueryAttention",  # in test_onnx_decoders.py, as is the next
        "RotaryEmbedding",
        "CDist",  # in test_ml_operators.py
        "MurmurHash3",  # in test_text_operators.py, as is the next
        "Tokenizer",
    }
    prefix = "com.microsoft."
    found = {name.removeprefix(prefix) for name in CONVERTERS if name.startswith(prefix)}
    assert {name for name in found if not name.startswith("nchwc.")} == tested


@pytest.mark.parametrize("operator", ["QLinearSigmoid", "QLinearAdd", "QLinearConv"])
def test_an_unknown_attribute_is_refused(cpu, operator):
    net = Net()
    operands, attributes = dict(ON_CODES)[operator](net, "uint8")
    y = getattr(net, operator)(*operands, **attributes, sideways=1, **MICROSOFT)
    with pytest.raises(fe.FlowError, match="sideways"):
        cpu.load(net.model(y))


def test_the_training_outputs_of_a_fused_operator_are_refused(cpu):
    net = Net()
    operands, _ = of_floats([2, 3, 8], [2, 3, 8], weights=[8])(net)
    outputs = net.SkipLayerNormalization(*operands, outputs=3, **MICROSOFT)
    assert list(cpu.load(net.model(outputs[0])).outputs) == outputs[:1]
    with pytest.raises(fe.UnsupportedError, match="no output 1"):
        cpu.load(net.model(*outputs))
