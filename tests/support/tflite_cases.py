"""One-operator TFLite models. A case makes (inputs, outputs, options) for each of its types."""

import numpy as np
from flatbuffers import flexbuffers

from tests.support.tflite_files import Operand, constant, options, result

F, Q = ["float32"], ["float32", "uint8", "int8"]
SIGNED = ["float32", "int8"]
MOVED = [*Q, "int32"]
CASES = []


class Maker:
    """Makes operands of one type. The 8-bit ones are quantized."""

    def __init__(self, dtype):
        self.dtype = np.dtype(dtype)
        self.is_code = self.dtype.itemsize == 1 and dtype != "bool"
        self.middle = 128 if dtype == "uint8" else 0
        self.random = np.random.default_rng(1)

    def x(self, *shape, scale=0.02, zero=-5, positive=False, role="input"):
        if self.is_code:
            codes = self.random.integers(zero + 8 if positive else -127, 128, shape) + self.middle
            return Operand(codes.astype(self.dtype), scale, zero + self.middle, role=role)
        data = self.random.standard_normal(shape) * (1 if self.dtype.kind == "f" else 9)
        data = data > 0 if self.dtype == bool else np.abs(data) + 1 if positive else data
        return Operand(np.asarray(data, self.dtype), role=role)

    def y(self, scale=0.02, zero=-5):
        return result(self.dtype, scale, zero + self.middle) if self.is_code else result(self.dtype)

    def filters(self, *shape, axis=0, per_axis=True):
        """Weights and their bias. int8 weights are symmetric, with a scale for each filter."""
        weights, count = self.x(*shape, scale=0.004, zero=7, role="constant"), shape[axis]
        if not self.is_code:
            return weights, self.x(count, role="constant")
        if self.dtype == "int8":
            weights.zero_point, weights.axis = 0, axis
            weights.scale = np.linspace(0.002, 0.005, count) if per_axis else 0.004
        bias = self.random.integers(-9000, 9000, count).astype("int32")
        return weights, constant(bias, scale=0.02 * weights.scale)


class WideMaker(Maker):
    """The int8 maker's operands in int16: symmetric, and 256 times finer. Weights stay int8."""

    def __init__(self):
        super().__init__("int8")

    def x(self, *shape, scale=0.02, zero=0, positive=False, role="input"):
        codes = self.random.integers(2000 if positive else -32767, 32768, shape).astype("int16")
        return Operand(codes, scale / 256, role=role)

    def y(self, scale=0.02, zero=0):
        return result("int16", scale / 256)

    def filters(self, *shape, **keywords):
        weights, bias = Maker("int8").filters(*shape, **keywords)
        return weights, constant(bias.data.astype("int64") * 256, scale=bias.scale / 256)


def maker_for(dtype):
    return WideMaker() if dtype == "int16" else Maker(dtype)


def case(kind, dtypes, make):
    CASES.extend((kind, dtype, make) for dtype in dtypes)


def one(kind, dtypes, inputs, table=None, **output):
    case(kind, dtypes, lambda m: (inputs(m), [m.y(**output)], table))


for kind in ["CEIL", "COS", "EXP", "FLOOR", "NEG", "ROUND", "SIGN", "SIN", "SQUARE", "ZEROS_LIKE"]:
    one(kind, F, lambda m: [m.x(3, 19)])
for kind in ["LOG", "RSQRT", "SQRT"]:
    one(kind, F, lambda m: [m.x(3, 19, positive=True)])
for kind in ["HARD_SWISH", "RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1"]:
    one(kind, Q, lambda m: [m.x(3, 19, scale=0.06)], scale=0.04)
for kind in ["ABS", "ELU"]:
    one(kind, SIGNED, lambda m: [m.x(3, 19)])
one("LOGISTIC", Q, lambda m: [m.x(3, 19)], scale=1 / 256, zero=-128)
one("TANH", Q, lambda m: [m.x(3, 19)], scale=1 / 128, zero=0)
one("SOFTMAX", Q, lambda m: [m.x(3, 19)], options("Softmax", beta=1.5), scale=1 / 256, zero=-128)
one("LOG_SOFTMAX", Q, lambda m: [m.x(3, 19)], scale=1 / 16, zero=127)
one("LEAKY_RELU", Q, lambda m: [m.x(3, 19)], options("LeakyRelu", alpha=0.2))
one("GELU", Q, lambda m: [m.x(3, 19)], options("Gelu", approximate=True))
one("PRELU", Q, lambda m: [m.x(1, 2, 3, 19), m.x(1, 1, 19, scale=0.005, role="constant")])
one("L2_NORMALIZATION", Q, lambda m: [m.x(3, 19)], options("L2Norm"), scale=1 / 128, zero=0)
lrn = options("LocalResponseNormalization", radius=2, bias=1.5, alpha=0.3, beta=0.75)
one("LOCAL_RESPONSE_NORMALIZATION", F, lambda m: [m.x(1, 2, 3, 9)], lrn)
one("FAKE_QUANT", F, lambda m: [m.x(40)], options("FakeQuant", min=-1.03, max=1.5, numBits=4))


def pair(m):
    return [m.x(2, 3, 19), m.x(3, 1, scale=0.013, zero=-90, positive=True)]


for kind in ["Add", "Sub", "Mul"]:
    one(kind.upper(), MOVED, pair, options(kind, fusedActivationFunction=2), scale=0.03)
one("DIV", ["float32", "int32"], pair, options("Div"))
# No numerator is zero here: LiteRT's uint8 kernel turns 0 / y into the lowest or the highest code.
one("DIV", ["uint8"], lambda m: [m.x(3, 19, positive=True), pair(m)[1]], options("Div"), scale=0.1)
one("FLOOR_DIV", ["float32", "int32"], pair)
one("FLOOR_MOD", ["float32", "int32"], pair)
one("POW", ["int32"], lambda m: [m.x(19), constant(3)])
one("ROUND", F, lambda m: [Operand(np.float32([-2.5, -1.5, 0.5, 1.5, 2.5, 2**23 + 1, 1e30]))])
one("SQUARED_DIFFERENCE", SIGNED, pair, scale=0.1, zero=-128)
one("POW", F, lambda m: pair(m)[::-1])
one("ADD_N", F, lambda m: [m.x(5), m.x(5), m.x(5)])
for kind in ["MAXIMUM", "MINIMUM"]:
    one(kind, MOVED, lambda m: [m.x(2, 3, 19), m.x(3, 1)])
for kind in ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]:
    case(kind, MOVED, lambda m: ([m.x(9, 19), m.x(19)], [result("bool")], None))
for kind in ["LOGICAL_AND", "LOGICAL_OR"]:
    one(kind, ["bool"], lambda m: [m.x(3, 19), m.x(19)])
one("LOGICAL_NOT", ["bool"], lambda m: [m.x(19)])
one("SELECT", MOVED, lambda m: [Operand(np.array([True, False, True])), m.x(3, 3), m.x(3, 3)])
one("SELECT_V2", MOVED, lambda m: [Operand(np.array([True, False, True])), m.x(3, 3), m.x(1)])

case("CAST", ["float32", "int64", "uint8"], lambda m: ([m.x(19)], [result("int32")], None))
case("QUANTIZE", Q, lambda m: ([m.x(3, 19)], [result("int8", 0.03, 9)], None))
case("QUANTIZE", F, lambda m: ([m.x(3, 19)], [result("int16", 0.001)], None))
case("DEQUANTIZE", ["uint8", "int8", "float16"], lambda m: ([m.x(19)], [result("float32")], None))

for kind, dtypes in {
    "MEAN": Q, "SUM": MOVED, "REDUCE_MAX": MOVED, "REDUCE_MIN": MOVED, "REDUCE_PROD": F,
    "REDUCE_ANY": ["bool"], "REDUCE_ALL": ["bool"],
}.items():  # fmt: skip
    one(kind, dtypes, lambda m: [m.x(2, 3, 2, 19), constant([0, -2])], options("Reducer"))
one(
    "MEAN",
    Q,
    lambda m: [m.x(1, 3, 4, 19), constant([1, 2])],
    options("Reducer", keepDims=True),
    scale=0.01,
)
for kind in ["ArgMax", "ArgMin"]:
    table = options(kind, outputType=4)
    case(
        f"ARG_{kind[3:].upper()}",
        MOVED,
        lambda m, t=table: ([m.x(3, 40, 2), constant(1)], [result("int64")], t),
    )

for padding, activation in ((0, 3), (1, 0)):
    window = {"padding": padding, "strideH": 2, "strideW": 1, "fusedActivationFunction": activation}
    dilated = {**window, "dilationHFactor": 1, "dilationWFactor": 2}
    table = options("Conv2D", **dilated)
    one("CONV_2D", Q, lambda m: [m.x(2, 8, 9, 5), *m.filters(19, 3, 2, 5)], table, scale=0.04)
    for multiplier in (1, 2):
        table = options("DepthwiseConv2D", **dilated, depthMultiplier=multiplier)
        one(
            "DEPTHWISE_CONV_2D",
            Q,
            lambda m, n=19 * multiplier: [m.x(1, 8, 9, 19), *m.filters(1, 3, 3, n, axis=3)],
            table,
        )
    for kind, dtypes in (("AVERAGE", Q), ("MAX", Q), ("L2", F)):
        table = options("Pool2D", **window, filterHeight=3, filterWidth=2)
        one(f"{kind}_POOL_2D", dtypes, lambda m: [m.x(2, 8, 5, 19)], table)
    table = options("Conv3D", **dilated, strideD=2, dilationDFactor=1)
    one("CONV_3D", F, lambda m: [m.x(1, 4, 5, 6, 3), *m.filters(2, 3, 2, 3, 4, axis=4)], table)
    for height in (7, 8) if padding == 0 else (9, 10):

        def transposed(m, shape=(1, height, 5 + padding, 6)):
            weights, bias = m.filters(6, 3, 2, 3)
            return [constant(shape), weights, m.x(1, 4, 5, 3), bias]

        one("TRANSPOSE_CONV", Q, transposed, options("TransposeConv", **window))
one(
    "CONV_2D",
    SIGNED,
    lambda m: [m.x(1, 3, 3, 8), *m.filters(6, 1, 1, 4)],
    options("Conv2D", strideH=1, strideW=1),
)

for keep in (False, True):
    table = options("FullyConnected", fusedActivationFunction=1, keepNumDims=keep)
    one("FULLY_CONNECTED", Q, lambda m: [m.x(2, 3, 21), *m.filters(19, 21, per_axis=False)], table)
one("FULLY_CONNECTED", F, lambda m: [m.x(2, 3, 4), m.x(5, 12), None], options("FullyConnected"))
table = options("BatchMatMul", adjX=True, adjY=True)
one("BATCH_MATMUL", SIGNED, lambda m: [m.x(2, 1, 5, 3), m.x(4, 7, 5, zero=9)], table, scale=0.1)

for kind, name in (
    ("RESIZE_BILINEAR", "ResizeBilinear"),
    ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
):
    for flags in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
        one(kind, Q, lambda m: [m.x(1, 5, 9, 3), constant([9, 6])], options(name, **flags))

one("RESHAPE", MOVED, lambda m: [m.x(2, 6), constant([3, -1])])
one("RESHAPE", F, lambda m: [m.x(2, 6), Operand(np.int32([4, -1]))])
one("RESHAPE", F, lambda m: [m.x(2, 6)], options("Reshape", newShape=[12]))
one("SQUEEZE", MOVED, lambda m: [m.x(1, 3, 1)], options("Squeeze", squeezeDims=[-1]))
one("EXPAND_DIMS", MOVED, lambda m: [m.x(2, 3), constant(-2)])
one("TRANSPOSE", MOVED, lambda m: [m.x(2, 3, 4), constant([2, 0, 1])])
one("BROADCAST_TO", MOVED, lambda m: [m.x(3, 1), constant([2, 3, 4])])
one("TILE", MOVED, lambda m: [m.x(2, 3), constant([2, 3])])
one("REVERSE_V2", MOVED, lambda m: [m.x(2, 3, 4), constant([1])])
one("FILL", ["float32", "int32"], lambda m: [constant([2, 3]), m.x()])
one("RANGE", ["int32"], lambda m: [constant(9), constant(-2), constant(-3)])
one("CONCATENATION", MOVED, lambda m: [m.x(2, 3), m.x(2, 1)], options("Concatenation", axis=-1))
one("CONCATENATION", ["uint8"], lambda m: [m.x(9, scale=0.03), m.x(4)], options("Concatenation"))
one("PACK", MOVED, lambda m: [m.x(2, 3), m.x(2, 3)], options("Pack", valuesCount=2, axis=1))
case("UNPACK", MOVED, lambda m: ([m.x(2, 3)], [m.y()] * 3, options("Unpack", num=3, axis=-1)))
case(
    "SPLIT", MOVED, lambda m: ([constant(1), m.x(2, 6)], [m.y()] * 3, options("Split", numSplits=3))
)
case(
    "SPLIT_V",
    MOVED,
    lambda m: (
        [m.x(2, 6), constant([-1, 2]), constant(1)],
        [m.y()] * 2,
        options("SplitV", numSplits=2),
    ),
)
case("SHAPE", Q, lambda m: ([m.x(2, 6)], [result("int32")], options("Shape", outType=2)))
case("RANK", F, lambda m: ([m.x(2, 6)], [result("int32")], None))
one("PAD", MOVED, lambda m: [m.x(2, 3), constant([[1, 0], [2, 3]])])
one("PADV2", MOVED, lambda m: [m.x(2, 3), constant([[1, 0], [2, 3]]), m.x(1, role="constant")])
for mode in (0, 1):
    one(
        "MIRROR_PAD",
        MOVED,
        lambda m: [m.x(3, 4), constant([[2, 0], [1, 3]])],
        options("MirrorPad", mode=mode),
    )
one("SLICE", MOVED, lambda m: [m.x(4, 5), constant([1, 2]), constant([-1, 2])])
for masks in (
    {"beginMask": 1, "endMask": 4},
    {"shrinkAxisMask": 1},
    {"ellipsisMask": 1, "newAxisMask": 2},
):
    bounds = [constant([1, 0, -2]), constant([2, 9, 0]), constant([1, 2, -1])]
    one(
        "STRIDED_SLICE",
        MOVED,
        lambda m, b=bounds: [m.x(3, 4, 5), *b],
        options("StridedSlice", **masks),
    )
for batch in (0, 1):
    table = options("Gather", axis=2, batchDims=batch)
    one(
        "GATHER",
        MOVED,
        lambda m: [m.x(2, 3, 4, 2), Operand(np.int32([[3, 0, 1], [2, 2, 0]]))],
        table,
    )
one("EMBEDDING_LOOKUP", F, lambda m: [Operand(np.int32([2, 0])), m.x(3, 4, role="constant")])
one(
    "ONE_HOT",
    F,
    lambda m: [Operand(np.int32([[2, 0], [-1, 1]])), constant(3), m.x(), m.x()],
    options("OneHot", axis=1),
)
one("BROADCAST_ARGS", ["int32"], lambda m: [constant([3, 1]), constant([2, 1, 4])])
one("GATHER_ND", MOVED, lambda m: [m.x(3, 4, 2), Operand(np.int32([[2, 3], [0, 1]]))])
one(
    "SCATTER_ND",
    ["float32", "int32"],
    lambda m: [Operand(np.int32([[2], [0], [2]])), m.x(3, 2), constant([4, 2])],
)
one("SPACE_TO_DEPTH", MOVED, lambda m: [m.x(2, 4, 6, 3)], options("SpaceToDepth", blockSize=2))
one("DEPTH_TO_SPACE", MOVED, lambda m: [m.x(2, 2, 3, 12)], options("DepthToSpace", blockSize=2))
blocks = [constant([2, 3]), constant([[1, 0], [0, 2]])]
one("SPACE_TO_BATCH_ND", MOVED, lambda m: [m.x(2, 3, 4, 2), *blocks])
one("BATCH_TO_SPACE_ND", MOVED, lambda m: [m.x(12, 2, 2, 2), *blocks])
case("TOPK_V2", MOVED, lambda m: ([m.x(3, 90), constant(20)], [m.y(), result("int32")], None))
case("RFFT2D", F, lambda m: ([m.x(2, 3, 10), constant([4, 8])], [result("complex64")], None))
for kind in ["COMPLEX_ABS", "REAL", "IMAG"]:
    case(kind, F, lambda m: ([Operand(np.complex64([3 - 4j, 1j]))], [m.y()], None))


# Corners: codes that LiteRT passes on whatever their scales, nothing to reduce, and old files.
CODES, POOL = (
    ["uint8", "int8"],
    options("Pool2D", strideH=1, strideW=1, filterHeight=2, filterWidth=2),
)
one("MAXIMUM", CODES, lambda m: [m.x(19, scale=0.1), m.x(19, zero=30)], scale=0.3)
one("MAX_POOL_2D", CODES, lambda m: [m.x(1, 3, 3, 2, scale=0.1)], POOL)
case(
    "AVERAGE_POOL_2D",
    ["uint8"],
    lambda m: ([Operand(m.x(1, 3, 3, 2).data // 4 * 4)], [m.y(1, -128)], POOL),
)
one("REDUCE_ANY", ["bool"], lambda m: [m.x(2, 0), constant([1])], options("Reducer"))
one("SUM", F, lambda m: [m.x(), constant([0])], options("Reducer"))


def lstm_operands(m, shape, batch, cifg=False, extras=False):
    """With `extras`: peepholes, a projection and layer norm."""
    cells, size = 6, 4 if extras else 6

    def each(*dims, count=4, wanted=True):
        made = [m.x(*dims, role="constant") if wanted else None for _ in range(count)]
        return [None, *made[1:]] if cifg and count > 1 else made

    return [
        m.x(*shape),
        *each(cells, shape[-1]),
        *each(cells, size),
        *each(cells, count=3, wanted=extras),
        *each(cells),
        *each(size, cells, count=1, wanted=extras),
        *each(size, count=1, wanted=extras),
        m.x(batch, size, role="variable"),
        m.x(batch, cells, role="variable"),
        *each(cells, wanted=extras),
    ]


clips = {"fusedActivationFunction": 4, "cellClip": 0.8, "projClip": 0.7}
for flag in (False, True):
    table = options("UnidirectionalSequenceLSTM", **clips, timeMajor=flag)
    one(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        F,
        lambda m, f=flag: lstm_operands(m, (3, 3, 5), 3, f, not f),
        table,
    )
one(
    "LSTM",
    F,
    lambda m: lstm_operands(m, (2, 5), 2, cifg=True, extras=True),
    options("LSTM", **clips),
)


def detection(m, **settings):
    anchors = Operand(m.random.uniform(0.2, 0.8, (60, 4)).astype("float32"), role="constant")
    scores = Operand(m.random.uniform(0, 1, (1, 60, 4)).astype("float32"))
    settings = {"num_classes": 3, "max_detections": 7, "max_classes_per_detection": 1} | settings
    settings |= {"nms_score_threshold": 0.4, "nms_iou_threshold": 0.4}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    return [m.x(1, 60, 4), scores, anchors], [m.y()] * 4, flexbuffers.Dumps(settings)


case("TFLite_Detection_PostProcess", F, detection)
case("TFLite_Detection_PostProcess", F, lambda m: detection(m, max_classes_per_detection=2))
case(
    "TFLite_Detection_PostProcess",
    F,
    lambda m: detection(m, use_regular_nms=True, detections_per_class=3),
)

# int16. Bilinear resizing is checked against its definition only: LiteRT's has 10-bit weights.
WIDE = """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEQUANTIZE
FULLY_CONNECTED GATHER GELU LEAKY_RELU LESS MAXIMUM MAX_POOL_2D MEAN MUL PAD QUANTIZE RELU6 SUB SUM
TANH TRANSPOSE_CONV""".split()  # noqa: SIM905
CASES += [(kind, "int16", make) for kind, dtype, make in CASES if dtype == "int8" and kind in WIDE]
one(
    "PRELU",
    ["int16"],
    lambda m: [m.x(3, 19), Maker("int8").x(19, scale=0.005, zero=0, role="constant")],
)
one("SOFTMAX", ["int16"], lambda m: [m.x(3, 19)], options("Softmax", beta=1.0), scale=1 / 128)
one("LOGISTIC", ["int16"], lambda m: [m.x(3, 19)], scale=1 / 128)
