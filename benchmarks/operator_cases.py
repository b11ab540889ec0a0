"""The operator benchmark's cases, and the reason for each operator that has none.

The sizes are those of common models: a ResNet's feature maps, a BERT's hidden states, a YOLO's
boxes, a language model's logits. To time another operator, add a call of `case`.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks.operator_models import (
    Case,
    Check,
    Items,
    Tensor,
    boxes,
    flags,
    integers,
    normal,
    shuffled,
    uniform,
    weights,
    words,
)

CASES: list[Case] = []


def case(
    operators: str,
    *operands: Any,
    note: str = "",
    opset: int = 22,
    outputs: int = 1,
    check: Check = "close",
    captured: tuple[Tensor, ...] = (),
    **attributes: Any,
) -> None:
    """Adds a `Case` for each of the operators, whose names are separated by spaces."""
    for operator in operators.split():
        CASES.append(Case(operator, operands, attributes, note, opset, outputs, check, captured))


def vendor(operators: str) -> str:
    return " ".join(f"com.microsoft.{operator}" for operator in operators.split())


def ml(operators: str) -> str:
    return " ".join(f"ai.onnx.ml.{operator}" for operator in operators.split())


def _because(reason: str, operators: str) -> dict[str, str]:
    return dict.fromkeys(operators.split(), reason)


WITHOUT_A_CASE = {
    **_because(
        "it does no work at run time",
        "Constant Dropout Flatten Identity Reshape Shape Size Squeeze Unsqueeze "
        + vendor("ExpandDims"),
    ),
    **_because(
        "it needs reorders around it, and is what the peer turns the standard operator's case into",
        vendor(
            """nchwc.AveragePool nchwc.Conv nchwc.GlobalAveragePool nchwc.GlobalMaxPool
            nchwc.MaxPool nchwc.ReorderInput nchwc.ReorderOutput nchwc.Upsample"""
        ),
    ),
    **_because(
        "its operands are constants in a model, so it is computed at load",
        "BlackmanWindow HammingWindow HannWindow MelWeightMatrix",
    ),
    **_because(
        "ONNX Runtime has no kernel for it on a CPU",
        """DequantizePacked Expm1 GeGLU GroupedMatMul ImageDecoder Log1p LogCumSumExp Pack
        SwiGLU Unpack com.microsoft.QLinearReduceMean ai.onnx.preview.training.Adagrad
        ai.onnx.preview.training.Adam ai.onnx.preview.training.Momentum
        com.microsoft.BiasSoftmax""",
    ),
    **_because(
        "benchmarks/classical.py times it, in a pipeline that scikit-learn has fitted",
        ml("TreeEnsembleClassifier SVMClassifier LinearClassifier"),
    ),
    **_because(
        "it is lowered as the classifier of its kind is, without the choice of a label",
        ml("TreeEnsemble TreeEnsembleRegressor SVMRegressor"),
    ),
    **_because(
        "it only rearranges a list at load, unless data decides a length or a position",
        """SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
        SequenceMap Optional OptionalGetElement OptionalHasElement""",
    ),
    **_because(
        "it reads one dict, so a run's fixed cost is all its time", ml("CastMap DictVectorizer")
    ),
}

MAP = (1, 64, 112, 112)  # an early feature map
DEEP = (1, 256, 56, 56)
STATES = (8, 128, 768)  # a batch of hidden states
SCORES = (8, 12, 128, 128)  # of attention
IMAGE, DEEP_MAP, HIDDEN = normal(*MAP), normal(*DEEP), normal(*STATES)
POSITIVE = uniform(0.1, 10, *STATES)
FLOAT, SAME = TensorProto.FLOAT, [1, 1, 1, 1]

# Elementwise
case(
    """Abs Asinh Atan Ceil Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tanh
    ThresholdedRelu Celu""",
    HIDDEN,
)
case("Acos Asin Atanh Tan", uniform(-0.99, 0.99, *STATES))
case("Log Reciprocal Sqrt", POSITIVE)
case("Acosh", uniform(1, 10, *STATES))
case("Gelu", HIDDEN, approximate="tanh", note="tanh")
case("Swish", HIDDEN, opset=24)
case("Clip", IMAGE, 0.0, 6.0)
case("PRelu", IMAGE, weights(64, 1, 1))
case("Add Sub Mul Div Max Min Equal Greater GreaterOrEqual Less LessOrEqual", HIDDEN, POSITIVE)
case("Add", HIDDEN, weights(768), note="a bias")
case("Mul", normal(1, 640, 640, 3), weights(3), note="3 channels last")
case("Add", *[normal(*STATES, dtype="float16")] * 2, note="float16")
case("Sum Mean", HIDDEN, HIDDEN, HIDDEN)
case("Pow", POSITIVE, uniform(-2, 2, *STATES))
case("Pow", HIDDEN, 2.0, note="a square")
case("Pow", POSITIVE, 0.5, note="a root")
case("Pow", integers(-9, 9, *STATES), integers(0, 9, *STATES), note="int64")
case("Mod", HIDDEN, POSITIVE, fmod=1)
case("Mod Div", integers(0, 10**6, *STATES), np.array(80), note="int64")
case("And Or Xor", flags(*SCORES), flags(*SCORES))
case("Not", flags(*SCORES))
case("Where", flags(8, 1, 128, 128), normal(*SCORES), -1e4)
WORDS = integers(0, 2**31, *STATES, dtype="int32")
case("BitwiseAnd BitwiseOr BitwiseXor", WORDS, WORDS)
case("BitwiseNot", WORDS)
case("BitShift", integers(0, 256, *STATES, dtype="uint8"), np.array(4, "uint8"), direction="RIGHT")
case("Cast", integers(0, 256, 1, 3, 640, 640, dtype="uint8"), to=FLOAT, note="from uint8")
case("Cast", HIDDEN, to=TensorProto.FLOAT16, note="to float16")
case("Cast", POSITIVE, to=TensorProto.INT64, note="to int64")
case("CastLike", integers(0, 256, *STATES), 1.0)
case("BitCast", HIDDEN, to=TensorProto.INT32, opset=26)
case(vendor("Gelu QuickGelu"), HIDDEN)
case(vendor("BiasGelu FastGelu"), HIDDEN, weights(768))

# Products and convolutions
case("MatMul", normal(1, 128, 768), weights(768, 3072))
case("MatMul", normal(8, 12, 128, 64), normal(8, 12, 64, 128), note="attention")
case("Gemm", normal(1, 2048), weights(1000, 2048), weights(1000), transB=1)
case(vendor("FusedMatMul"), *[normal(8, 12, 128, 64)] * 2, transB=1, alpha=0.125)
case("Einsum", *[normal(8, 128, 12, 64)] * 2, equation="bqhd,bkhd->bhqk")
case("Det", Tensor(lambda random: random.normal(np.eye(4), 0.3, (10_000, 4, 4))))
case("Conv", normal(1, 64, 56, 56), weights(64, 64, 3, 3), weights(64), pads=SAME)
case("Conv", DEEP_MAP, weights(64, 256, 1, 1), note="1 x 1")
case("Conv", IMAGE, weights(64, 1, 3, 3), group=64, pads=SAME, note="depthwise")
case("Conv", normal(1, 80, 3000), weights(384, 80, 3), pads=[1, 1], note="1-D")
case("ConvTranspose", normal(1, 128, 56, 56), weights(128, 64, 4, 4), strides=[2, 2], pads=SAME)
case("DeformConv", normal(1, 64, 56, 56), weights(64, 64, 3, 3), normal(1, 18, 56, 56), pads=SAME)
case("Col2Im", normal(1, 64 * 9, 56 * 56), [56, 56], [3, 3], pads=SAME)
case("Attention", *[normal(1, 12, 512, 64)] * 3, is_causal=1, opset=23)
case("RotaryEmbedding", normal(1, 12, 512, 64), *[uniform(-1, 1, 1, 512, 32)] * 2, opset=23)
case("CausalConvWithState", normal(1, 1536, 512), weights(1536, 1, 4), outputs=2, opset=27)
case(
    "LinearAttention",
    *[normal(1, 128, 512, scale=0.1)] * 3,
    q_num_heads=8,
    kv_num_heads=8,
    update_rule="linear",
    outputs=2,
    opset=27,
)

# Pools and resampling
case("MaxPool AveragePool LpPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=SAME)
case("MaxPool", normal(1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4, note="5 x 5")
case("MaxPool", normal(1, 80, 128, 128), kernel_shape=[3, 3], pads=SAME, note="peaks")
case(
    "MaxPool AveragePool",
    normal(1, 1, 512, 512),
    kernel_shape=[31, 31],
    pads=[15] * 4,
    note="31 x 31",
)
case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2, note="with indices")
case(
    "MaxUnpool",
    normal(1, 64, 56, 56),
    Tensor(lambda _: np.arange(np.prod(MAP)).reshape(MAP)[..., ::2, 1::2], "int64"),
    kernel_shape=[2, 2],
    strides=[2, 2],
)
case("GlobalAveragePool GlobalMaxPool", DEEP_MAP)
case("GlobalAveragePool", normal(8, 2048, 7, 7), note="7 x 7")
case("GlobalLpPool", DEEP_MAP, opset=21)
DOUBLE = [1.0, 1.0, 2.0, 2.0]
case("Resize", normal(1, 256, 40, 40), "", DOUBLE, note="nearest")
case("Resize", normal(1, 256, 40, 40), "", DOUBLE, mode="linear", note="linear")
PHOTO = Tensor(lambda random: random.standard_normal((1, 3, 720, 1280)).cumsum(2).cumsum(3))
case("Resize", PHOTO, "", "", [1, 3, 224, 224], mode="linear", note="a photo")
case("Resize", PHOTO, "", "", [1, 3, 224, 224], mode="cubic", antialias=1, note="antialiased")
case("Upsample", normal(1, 256, 40, 40), DOUBLE, opset=9)
case("GridSample", normal(1, 32, 128, 128), uniform(-1, 1, 1, 128, 128, 2))
case("AffineGrid", normal(8, 2, 3), [8, 3, 224, 224])

# Detection
CANDIDATES = boxes(640, 1, 8400)
case("NonMaxSuppression", CANDIDATES, uniform(0, 1, 1, 80, 8400), [100], [0.5], [0.25])
case(
    "NonMaxSuppression",
    CANDIDATES,
    Tensor(lambda random: random.beta(0.02, 10, (1, 80, 8400))),
    *([2**63 - 1], [0.5], [0.25]),
    note="few candidates",
)
case(
    "NonMaxSuppression",
    boxes(640, 1, 4000),
    uniform(0, 1, 1, 1, 4000),
    [1000],
    [0.7],
    note="proposals",
)
FEATURES = normal(1, 256, 50, 50)
case(
    "RoiAlign",
    *(FEATURES, boxes(50, 300), integers(0, 1, 300)),
    output_height=7,
    output_width=7,
    sampling_ratio=2,
    opset=21,
)
case(
    "RoiAlign",
    FEATURES,
    boxes(50, 300),
    integers(0, 1, 300),
    output_height=7,
    output_width=7,
    note="adaptive",
    opset=21,
)
case(
    "MaxRoiPool",
    FEATURES,
    Tensor(lambda random: np.pad(boxes(50, 300).draw(random), [(0, 0), (1, 0)])),
    pooled_shape=[7, 7],
    opset=21,
)

# Normalisation and reduction
CHANNELS, GAIN = uniform(0.5, 2, 64).constant, weights(768, scale=1)
case("BatchNormalization", IMAGE, *[CHANNELS] * 4)
case("InstanceNormalization", IMAGE, CHANNELS, CHANNELS)
case("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=32)
case("LayerNormalization", HIDDEN, GAIN, GAIN)
case("RMSNormalization", HIDDEN, GAIN, opset=23)
case("SimplifiedLayerNormalization", HIDDEN, GAIN)
case(vendor("SkipLayerNormalization"), HIDDEN, HIDDEN, GAIN, GAIN)
case(vendor("SkipSimplifiedLayerNormalization"), HIDDEN, HIDDEN, GAIN)
case("LpNormalization", HIDDEN)
case("MeanVarianceNormalization", IMAGE)
case("LRN", normal(1, 96, 55, 55), size=5)
case("Softmax LogSoftmax Hardmax", normal(*SCORES))
case("Softmax", normal(1, 21, 256, 256), axis=1, note="over channels")
case("Softmax", normal(1, 17_640, 2), note="2 classes")
REDUCTIONS = "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin"
case(REDUCTIONS + " ReduceSum ReduceSumSquare", POSITIVE, [-1])
case("ReduceProd", uniform(0.9, 1.1, *STATES), [-1])
case("ReduceSum ReduceMax", HIDDEN, [1], note="a middle axis")
case("ReduceSum", normal(100_000, 3), [1], note="rows of 3")
case("ArgMax ArgMin", normal(16, 50_257), axis=-1)
case("ArgMax", normal(1, 21, 256, 256), axis=1, note="over channels")
case("CumSum", HIDDEN, -1)
case("CumSum", HIDDEN, 1, note="a middle axis")
case("CumProd", uniform(0.9, 1.1, *STATES), -1, opset=26)
LABELS = integers(0, 1000, 1024)
case("SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss", normal(1024, 1000), LABELS)

# Ranking, gathering and scattering
case("TopK", normal(64, 50_257), [50], outputs=2)
case("TopK", normal(1, 672_000), [300], outputs=2, note="one row")
case("TopK", normal(4096, 64), [2], outputs=2, note="short rows")
case("TopK", normal(1, 50_257), [50_257], outputs=2, note="a whole sort")
case("Gather", weights(30_522, 768), integers(0, 30_522, 8, 128))
case("Gather", HIDDEN, shuffled(768, 384), axis=2, note="the last axis")
case("GatherElements", HIDDEN, integers(0, 768, *STATES), axis=2)
case("GatherND", normal(200, 200, 64), integers(0, 200, 12_000, 2))
case("Scatter", HIDDEN, shuffled(768, 8, 128, 384), normal(8, 128, 384), axis=2, opset=10)
case("ScatterElements", HIDDEN, shuffled(768, 8, 128, 384), normal(8, 128, 384), axis=2)
EDGES = Tensor(lambda random: random.integers(0, 10_000, (50_000, 1)).repeat(64, 1), "int64")
NODES, MESSAGES = normal(10_000, 64), normal(50_000, 64)
for kind in ("add", "max"):
    case("ScatterElements", NODES, EDGES, MESSAGES, reduction=kind, note=kind)
for kind in ("add", "mul", "max", "min"):
    case("ScatterND", NODES, integers(0, 10_000, 50_000, 1), MESSAGES, reduction=kind, note=kind)
case(
    "ScatterND",
    *(normal(1000, 1000), integers(0, 1000, 500_000, 2), normal(500_000)),
    reduction="add",
    note="add to elements",
)
PILLARS = Tensor(lambda random: random.permutation(40_000)[:12_000, None], "int64")
case("ScatterND", normal(40_000, 64), PILLARS, normal(12_000, 64))
case("TensorScatter", normal(1, 8, 2048, 64), normal(1, 8, 1, 64), integers(0, 2048, 1), opset=24)
case("OneHot", LABELS, 1000, [0.0, 1.0])
case("ReverseSequence", normal(128, 8, 768), integers(1, 129, 8))
case("NonZero", flags(640, 640))
case("Compress", normal(8400, 84), flags(8400), axis=0)
case("Unique", integers(0, 5000, 100_000), outputs=4)

# Movement
case("Transpose", IMAGE, perm=[0, 2, 3, 1])
case("Transpose", normal(8, 128, 12, 64), perm=[0, 2, 1, 3], note="heads")
case("Transpose", normal(1, 640, 640, 3), perm=[0, 3, 1, 2], note="a picture")
case("Transpose", integers(0, 256, 1, 640, 640, 3, dtype="uint8"), perm=[0, 3, 1, 2], note="bytes")
case("Concat", IMAGE, IMAGE, axis=1)
case("Concat", *[normal(100_000, 1)] * 4, axis=1, note="columns")
case("Split", normal(8, 128, 2304), axis=2, num_outputs=3, outputs=3)
case("Slice", HIDDEN, [0], [384], [2])
case("Slice", normal(1, 3, 640, 640), [0, 1], [640, 640], [2, 3], [2, 2], note="in steps")
case("Pad", IMAGE, [0, 0, 1, 1] * 2)
case("Pad", IMAGE, [0, 0, 3, 3] * 2, mode="reflect", note="reflect")
case("CenterCropPad", PHOTO, [640, 640], axes=[2, 3])
case("Expand", normal(8, 1, 1, 128), list(SCORES))
case("Tile", normal(1, 128, 768), [8, 1, 1])
case("DepthToSpace SpaceToDepth", IMAGE, blocksize=2)
case("DepthToSpace", normal(1, 48, 180, 320), blocksize=4, mode="CRD", note="pixel shuffle")
case("Trilu EyeLike", normal(1024, 1024))
ONE = numpy_helper.from_array(np.ones(1, "float32"))
case("ConstantOfShape", Tensor(lambda _: STATES, "int64"), value=ONE)
case("Range", 0, Tensor(lambda _: 500_000, "int64"), 1)

# Operators that the standard dropped, and ONNX Runtime's own forms of others
case("Affine ParametricSoftplus ScaledTanh", HIDDEN, alpha=1.5, beta=0.5, opset=9)
case("Scale", HIDDEN, scale=0.5, opset=9)
case("ImageScaler", PHOTO, scale=0.5, bias=[1.0, 2.0, 3.0], opset=9)
case("Crop", IMAGE, border=[4] * 4, opset=9)
case("DynamicSlice", HIDDEN, [0], [384], [2], opset=9)
case(vendor("FusedConv"), DEEP_MAP, weights(64, 256, 1, 1), weights(64), activation="Relu")
case(vendor("FusedGemm"), normal(128, 768), weights(768, 3072), weights(3072), activation="Relu")
case(vendor("TransposeMatMul"), *[normal(8, 12, 128, 64)] * 2, transB=1)
case(vendor("GatherND"), normal(200, 200, 64), integers(0, 200, 12_000, 2))
case(vendor("GridSample"), normal(1, 32, 128, 128), uniform(-1, 1, 1, 128, 128, 2))
case(vendor("Pad"), IMAGE, [0, 0, 1, 1] * 2)
case(vendor("Range"), 0, Tensor(lambda _: 500_000, "int64"), 1)
case(vendor("Trilu"), normal(1024, 1024))
case(vendor("MultiHeadAttention"), HIDDEN, HIDDEN, HIDDEN, num_heads=12)
case(
    vendor("GroupQueryAttention"),
    *(normal(1, 256, 15 * 64), *[""] * 4, np.array([255], "int32"), np.array(256, "int32")),
    *[weights(256, 32)] * 2,
    **{"num_heads": 9, "kv_num_heads": 3, "do_rotary": 1, "outputs": 3},
)
case(vendor("RotaryEmbedding"), HIDDEN, integers(0, 128, 8, 128), *[weights(128, 32)] * 2)
case(vendor("Attention"), normal(1, 128, 768), weights(768, 2304), weights(2304), num_heads=12)
TOKENS = [integers(0, count, 8, 128, dtype="int32") for count in (30_522, 2)]
TABLES = 30_522, 512, 2  # the rows for words, positions and segments
case(
    vendor("EmbedLayerNormalization"),
    *TOKENS,
    *(weights(n, 768) for n in TABLES),
    GAIN,
    GAIN,
    outputs=2,
)

# Signals and random numbers
case("DFT", normal(300, 512, 1), "", 1, onesided=1)
case("STFT", normal(1, 160_000, 1), 160, np.hanning(400).astype("float32"), 400)
for operator in ("RandomNormal", "RandomUniform"):
    case(operator, shape=STATES, check="distribution", opset=21)
    case(f"{operator}Like", HIDDEN, check="distribution", opset=21)
case("Bernoulli", uniform(0, 1, *STATES), check="distribution", opset=21)
case("Multinomial", normal(16, 50_257), sample_size=64, check="distribution", opset=21)

# Recurrent layers and control flow
STEPS = normal(100, 1, 256)
for operator, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
    case(operator, STEPS, *[weights(1, gates * 256, 256, scale=0.03)] * 2, hidden_size=256)


def graph_of(nodes: list[Any], inputs: dict[str, int], outputs: dict[str, int]) -> Any:
    """A body. Its floats have any shape, and its other values are scalars."""

    def declared(values: dict[str, int]) -> list[Any]:
        describe = helper.make_tensor_value_info
        return [
            describe(name, kind, None if kind == FLOAT else []) for name, kind in values.items()
        ]

    return helper.make_graph(nodes, "body", declared(inputs), declared(outputs))


node, BOOL = helper.make_node, TensorProto.BOOL
SUM = graph_of([node("Add", ["sum", "row"], ["y"])], {"sum": FLOAT, "row": FLOAT}, {"y": FLOAT})
case("Scan", normal(768), normal(1000, 768), num_scan_inputs=1, body=SUM)
ROUND = [node("Tanh", ["state"], ["y"]), node("Identity", ["going"], ["goes_on"])]
FORMALS = {"round": TensorProto.INT64, "going": BOOL, "state": FLOAT}
case("Loop", 1000, "", normal(768), body=graph_of(ROUND, FORMALS, {"goes_on": BOOL, "y": FLOAT}))
THEN, ELSE = (graph_of([node(op, ["x0"], ["y"])], {}, {"y": FLOAT}) for op in ("Tanh", "Relu"))
case("If", flags(), captured=(HIDDEN,), then_branch=THEN, else_branch=ELSE)

# Quantization. Weights are small enough that the peer's 16-bit pairs cannot saturate on AVX2.
AT = 0.05, np.array(128, "uint8")  # a scale and a zero point
WIDE, ZERO = (2.0, AT[1]), np.array(0, "int8")


def codes(*shape: int) -> Tensor:
    return integers(0, 256, *shape, dtype="uint8")


def byte_weights(*shape: int) -> Tensor:
    return integers(-60, 60, *shape, dtype="int8").constant


ROWS, MATRIX = codes(128, 768), byte_weights(768, 3072)
CELLS, FILTERS = codes(1, 64, 56, 56), byte_weights(64, 64, 3, 3)
case("QuantizeLinear " + vendor("QuantizeLinear"), IMAGE, *AT, check="codes")
case("DequantizeLinear " + vendor("DequantizeLinear"), codes(*MAP), *AT)
case("DynamicQuantizeLinear", HIDDEN, outputs=3, check="codes")
case("MatMulInteger", ROWS, MATRIX, AT[1])
case("QLinearMatMul", ROWS, *AT, MATRIX, 0.01, ZERO, *WIDE, check="codes")
case("ConvInteger", CELLS, FILTERS, AT[1], pads=SAME)
case("QLinearConv", CELLS, *AT, FILTERS, 0.01, ZERO, *WIDE, pads=SAME, check="codes")
case(
    vendor("QLinearConv"),
    *(codes(1, 56, 56, 64), *AT, FILTERS, 0.01, ZERO, *WIDE),
    pads=SAME,
    channels_last=1,
    check="codes",
)
case(vendor("QGemm"), ROWS, *AT, MATRIX, 0.01, ZERO, "", *WIDE, check="codes")
case(vendor("MatMulIntegerToFloat"), ROWS, MATRIX, 0.05, 0.01, AT[1])
case(vendor("DynamicQuantizeMatMul"), normal(128, 768), MATRIX, 0.01, check="direction")
case(
    vendor("DynamicQuantizeLSTM"),
    *(STEPS, *[byte_weights(1, 256, 1024)] * 2, *[""] * 5, *[[0.001], ZERO[None]] * 2),
    hidden_size=256,
    check="direction",
)
for rows in (1, 128):
    case(
        vendor("MatMulNBits"),
        *(normal(rows, 2048), codes(2048, 64, 16).constant, weights(2048 * 64)),
        **{"K": 2048, "N": 2048, "block_size": 32, "note": f"{rows} x 2048"},
    )
case(
    vendor("GatherBlockQuantized"),
    *(codes(8192, 384).constant, integers(0, 8192, 1, 128), weights(8192, 24)),
    block_size=32,
)
CODES = codes(*MAP), *AT
case(vendor("QLinearAdd QLinearMul"), *CODES, *CODES, 0.2, AT[1], check="codes")
case(vendor("QLinearLeakyRelu QLinearGlobalAveragePool"), *CODES, *AT, check="codes")
case(vendor("QLinearSigmoid"), *CODES, 1 / 256, np.array(0, "uint8"), check="codes")
case(vendor("QLinearAveragePool"), *CODES, *AT, kernel_shape=[2, 2], strides=[2, 2], check="codes")
case(vendor("QLinearConcat"), 0.07, AT[1], *CODES, *CODES, axis=1, check="codes")
case(vendor("QLinearWhere"), flags(*MAP), *CODES, *CODES, 0.07, AT[1], check="codes")
case(vendor("NhwcMaxPool"), codes(1, 112, 112, 64), kernel_shape=[3, 3], strides=[2, 2], pads=SAME)
case(
    vendor("QAttention"),
    *(codes(1, 128, 768), byte_weights(768, 2304), weights(2304), 0.01, 0.001, "", AT[1], ZERO),
    num_heads=12,
)
case(
    vendor("QEmbedLayerNormalization"),
    *(*TOKENS, *(codes(n, 768).constant for n in TABLES), *[codes(768).constant] * 2, ""),
    *(*[AT[0]] * 5, *[AT[1]] * 5),
    outputs=2,
)
CASES.append(
    Case(
        vendor("QLinearSoftmax"),
        (codes(*SCORES), *AT, 1 / 256, np.array(0, "uint8")),
        {"axis": -1, "opset": 13},
        check="codes",
    )
)

# Classical machine learning, on a batch of rows
TABLE, COLUMNS = normal(10_000, 30), [0.5] * 30
CATEGORIES = integers(0, 20, 10_000, 1)
case(ml("Scaler"), TABLE, offset=COLUMNS, scale=COLUMNS)
case(ml("Imputer"), TABLE, imputed_value_floats=COLUMNS, replaced_value_float=np.nan)
case(ml("Binarizer"), TABLE)
case(ml("Normalizer"), TABLE, norm="L2")
case(ml("LinearRegressor"), TABLE, coefficients=COLUMNS, intercepts=[1.0])
case(ml("ArrayFeatureExtractor"), TABLE, list(range(0, 30, 3)))
case(ml("FeatureVectorizer"), TABLE, TABLE, inputdimensions=[30, 30])
case(ml("OneHotEncoder"), CATEGORIES, cats_int64s=list(range(20)))
case(ml("LabelEncoder"), CATEGORIES, keys_int64s=list(range(20)), values_floats=COLUMNS[:20])
case(ml("CategoryMapper"), CATEGORIES, cats_int64s=[1, 2], cats_strings=["one", "two"])
case(ml("ZipMap"), normal(1000, 3), classlabels_int64s=[0, 1, 2])
case(vendor("CDist"), normal(1000, 30), weights(1000, 30), metric="sqeuclidean")
case(vendor("MurmurHash3"), integers(0, 10**6, 100_000, dtype="int32"))

# Text and sequences
WORDS, SENTENCES = words(10_000, 1), words(1000, 20)
case("StringConcat", WORDS, WORDS)
case("StringNormalizer", WORDS, case_change_action="UPPER", stopwords=["w1"], locale="C")
case("StringSplit", SENTENCES, outputs=2)
case("RegexFullMatch", WORDS, pattern="w[0-9]*7")
case(vendor("Tokenizer"), SENTENCES, mark=0, mincharnum=1, pad_value="#", tokenexp="[a-z0-9]+")
case(
    "TfIdfVectorizer",
    integers(0, 1000, 100, 200),
    **{"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF"},
    **{"ngram_counts": [0], "ngram_indexes": range(1000), "pool_int64s": range(1000)},
)
case("SplitToSequence", HIDDEN)
case("ConcatFromSequence", Items(normal(128, 768), 8), axis=0)
