"""One-operator TFLite models. A case makes the arguments of `describe` for each type."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from tests.support.tflite_files import Operand, Subgraph, constant, options, result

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


def given(values, dtype="int32"):
    """An input, where most models have a constant."""
    return Operand(np.asarray(values, dtype))


NUMBERS = ["float32", "int32"]
one("ATAN2", F, lambda m: [m.x(3, 19), m.x(3, 19)])
for dtype in ["int8", "uint8", "int32", "uint32"]:
    # Not quantized. The counts of the shift go beyond both ends.
    bits = [given(np.arange(-20, 40) * 123456789 % 2**32, "uint32"), given(np.arange(-20, 40))]
    plain = [Operand(each.data.astype(dtype)) for each in bits]
    for kind in ["BITWISE_XOR", "RIGHT_SHIFT"]:
        case(kind, [dtype], lambda m, x=plain, d=dtype: (x, [result(d)], None))
case("BITCAST", NUMBERS, lambda m: ([m.x(3, 5)], [result("uint8")], None))
case("BITCAST", F, lambda m: ([m.x(3, 5)], [result("int32")], None))
case("BITCAST", ["int32"], lambda m: ([m.x(3, 2)], [result("int64")], None))
for flags in ({}, {"exclusive": True}, {"reverse": True}, {"exclusive": True, "reverse": True}):
    one(
        "CUMSUM",
        [*NUMBERS, "int64"],
        lambda m: [m.x(2, 5, 3), constant(-2)],
        options("Cumsum", **flags),
    )
case("WHERE", ["bool", "int32"], lambda m: ([m.x(4, 5, 3)], [result("int64")], None))
case("WHERE", F, lambda m: ([given([0, -0.0, np.nan], "float32")], [result("int64")], None))
case("UNIQUE", MOVED, lambda m: ([m.x(40)], [m.y(), result("int32")], options("Unique")))
table = options("Bucketize", boundaries=[-3.0, -0.5, 0.0, 0.0, 2.0])
case("BUCKETIZE", [*NUMBERS, "int64"], lambda m, t=table: ([m.x(3, 19)], [result("int32")], t))
table = options("ReverseSequence", seqDim=0, batchDim=2)
one("REVERSE_SEQUENCE", [*NUMBERS, "uint8"], lambda m: [m.x(4, 2, 3), given([4, 0, 2])], table)
one("MATRIX_DIAG", MOVED, lambda m: [m.x(2, 3)])
for shape in (2, 3, 4), (2, 4, 3):
    one("MATRIX_SET_DIAG", MOVED, lambda m, s=shape: [m.x(*s), m.x(2, 3)])
table = options("SparseToDense")
one(
    "SPARSE_TO_DENSE",
    MOVED,
    lambda m: [given([[0, 1], [2, 3]]), constant([3, 4]), m.x(2), m.x()],
    table,
)
one("SPARSE_TO_DENSE", F, lambda m: [given([1, 3]), given([5]), m.x(), m.x()], table)
one("SEGMENT_SUM", NUMBERS, lambda m: [m.x(5, 3), given([0, 0, 1, 2, 2])])
for kind in ["SUM", "PROD", "MAX", "MIN"]:
    one(
        f"UNSORTED_SEGMENT_{kind}",
        NUMBERS,
        lambda m: [m.x(5, 3), given([3, -1, 0, 3, -7]), constant(5)],
    )
one("UNSORTED_SEGMENT_SUM", F, lambda m: [m.x(2, 2, 3), given([[1, 0], [1, 2]]), given([3])])
for starts in [0, 1, 0], [7, -2, 1]:
    one(
        "DYNAMIC_UPDATE_SLICE",
        [*SIGNED, "int32", "bool"],
        lambda m, s=starts: [m.x(3, 5, 4), m.x(2, 2, 4), given(s)],
    )
one("DYNAMIC_UPDATE_SLICE", F, lambda m: [m.x(3, 5), m.x(3, 5), given([1, 1], "int64")])
for padding, shape in (0, (1, 4, 6, 4, 5)), (1, (1, 4, 7, 6, 5)):
    table = options("Conv3D", padding=padding, strideD=2, strideH=2, strideW=1, dilationWFactor=2)
    one(
        "CONV_3D_TRANSPOSE",
        F,
        lambda m, s=shape: [
            constant(s),
            m.x(2, 3, 2, 5, 3, role="constant"),
            m.x(1, 2, 3, 4, 3),
            m.x(5, role="constant"),
        ],
        table,
    )
one(
    "FULLY_CONNECTED",
    F,
    lambda m: [m.x(4), m.x(5, 4), None],
    options("FullyConnected", keepNumDims=True),
)
one("PAD", CODES, lambda m: [m.x(2, 3, zero=40), constant([[1, 0], [2, 3]])])

one("RANGE", F, lambda m: [constant(each, "float32") for each in (-1, 1.2, 0.1)])
one("NEG", ["int8"], lambda m: [m.x(19)])
one("SIGN", F, lambda m: [given([np.nan, -0.0, 1e-45, -np.inf], "float32")])
one("ROUND", ["float16"], lambda m: [m.x(19)])
one("CONCATENATION", ["int16"], lambda m: [m.x(9, scale=0.03), m.x(4)], options("Concatenation"))
one("SELECT", F, lambda m: [given([True], "bool"), m.x(), m.x()])
for kind in ["FLOOR_DIV", "FLOOR_MOD"]:
    one(kind, ["int8", "int16"], lambda m: [m.x(3, 19), m.x(19, zero=9, positive=True)])
for bits in (6, 8):
    one("FAKE_QUANT", F, lambda m: [m.x(40)], options("FakeQuant", min=-1.0, max=1.0, numBits=bits))
table = options("ResizeNearestNeighbor", alignCorners=True, halfPixelCenters=True)
one("RESIZE_NEAREST_NEIGHBOR", F, lambda m: [m.x(1, 6, 11, 2), constant([15, 1])], table)
plain = given(np.arange(18).reshape(1, 3, 3, 2) * 1000, "int16")
case("AVERAGE_POOL_2D", ["int16"], lambda m, x=plain: ([x], [result("int16")], POOL))

# Shapes, axes, paddings and bounds that come from data.
one("FILL", F, lambda m: [given([2, 3]), m.x()])
one("BROADCAST_TO", F, lambda m: [m.x(3, 1), given([2, 3, 4])])
one("BROADCAST_ARGS", ["int32"], lambda m: [given([3, 1]), given([2, 1, 4])])
one("TILE", F, lambda m: [m.x(2, 3), given([2, 3])])
one("EXPAND_DIMS", F, lambda m: [m.x(2, 3), given(-2)])
one("CUMSUM", F, lambda m: [m.x(2, 5, 3), given(1)], options("Cumsum"))
one("PAD", SIGNED, lambda m: [m.x(2, 3), given([[1, 0], [2, 3]])])
one("MIRROR_PAD", F, lambda m: [m.x(3, 4), given([[2, 0], [1, 3]])], options("MirrorPad"))
one("SLICE", SIGNED, lambda m: [m.x(4, 5), given([1, 2]), given([-1, 2])])
one("SLICE", F, lambda m: [m.x(4, 5), given([1, 2]), constant([-1, 2])])
table = options("SplitV", numSplits=3)
case("SPLIT_V", F, lambda m, t=table: ([m.x(2, 6), given([1, -1, 2]), constant(1)], [m.y()] * 3, t))
for kind in ["MEAN", "REDUCE_MAX"]:
    for keep in (False, True):
        one(
            kind, SIGNED, lambda m: [m.x(2, 3, 4), given([2, 0])], options("Reducer", keepDims=keep)
        )
for masks in (
    {"beginMask": 1, "endMask": 4},
    {"shrinkAxisMask": 1},
    {"ellipsisMask": 1, "newAxisMask": 2},
):
    for steps in constant, given:
        bounds = [given([-2, 0, -2]), given([3, 9, 0]), steps([1, 2, -1])]
        one(
            "STRIDED_SLICE",
            F,
            lambda m, b=bounds: [m.x(3, 4, 5), *b],
            options("StridedSlice", **masks),
        )
for make in constant, given:
    bounds = [make([-2, 1, 3]), constant([2, 2, -2]), constant([1, 1, -1])]
    one(
        "STRIDED_SLICE",
        F,
        lambda m, b=bounds: [m.x(3, 4, 5), *b],
        options("StridedSlice", offset=True),
    )
for kind, name in (
    ("RESIZE_BILINEAR", "ResizeBilinear"),
    ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
):
    one(kind, F, lambda m: [m.x(1, 5, 9, 3), given([9, 6])], options(name))
table = options("TransposeConv", strideH=2, strideW=2)
one(
    "TRANSPOSE_CONV",
    F,
    lambda m: [given([1, 7, 10, 6]), m.filters(6, 3, 2, 3)[0], m.x(1, 4, 5, 3)],
    table,
)
one("SPACE_TO_BATCH_ND", F, lambda m: [m.x(2, 3, 4, 2), blocks[0], given(blocks[1].data)])
one("BATCH_TO_SPACE_ND", F, lambda m: [m.x(12, 2, 2, 2), blocks[0], given(blocks[1].data)])


def suppression(m, most, *settings):
    """Either corner of a box may come first."""
    boxes, scores = (m.random.uniform(0, 1, shape).astype("float32") for shape in ((60, 4), 60))
    outputs = [result("int32"), *[m.y()] * (len(settings) - 2), result("int32")]
    numbers = [constant(each, "float32") for each in settings]
    return [Operand(boxes), Operand(scores), most, *numbers], outputs, None


for most in constant(5), constant(70), given(40), constant(0):
    case("NON_MAX_SUPPRESSION_V4", F, lambda m, n=most: suppression(m, n, 0.3, 0.2))
for settings in (0.3, 0.2, 0), (0.6, 0.2, 0.1), (1, 0.05, 0.5), (0, 0, 0):
    case("NON_MAX_SUPPRESSION_V5", F, lambda m, s=settings: suppression(m, constant(50), *s))
# An overlap that equals its threshold suppresses, and a score that equals its own is too low.
edges = [
    given([[0, 0, 1, 1], [0, 0, 1, 0.5], [2, 2, 3, 3]], "float32"),
    given([0.9, 0.8, 0.25], "float32"),
]
edges += [constant(3), constant(0.5, "float32"), constant(0.25, "float32")]
case("NON_MAX_SUPPRESSION_V4", F, lambda m: (edges, [result("int32")] * 2, None))


def rnn_operands(m, width=5):
    weights = [m.x(*shape, role="constant") for shape in ((6, width), (6, 6), (6,))]
    return [*weights, m.x(3, 6, role="variable")]


def two_way_rnn(m, has_second, is_weighted, **flags):
    extra = [m.x(6, 5, role="constant") if is_weighted else None for _ in range(2)]
    operands = [
        m.x(3, 3, 5),
        *rnn_operands(m),
        *rnn_operands(m),
        m.x(3, 3, 5) if has_second else None,
    ]
    table = options("BidirectionalSequenceRNN", fusedActivationFunction=4, **flags)
    return [*operands, *extra], [m.y()] * (1 if table.mergeOutputs else 2), table


def two_way_lstm(m, has_second, is_weighted, **flags):
    x, *forwards = lstm_operands(m, (3, 3, 5), 3)
    _, *backwards = lstm_operands(m, (3, 3, 5), 3)
    extra = [m.x(6, 5, role="constant") if is_weighted else None for _ in range(8)]
    operands = [x, *forwards[:17], *backwards[:17], *forwards[17:19], *backwards[17:19]]
    operands += [m.x(3, 3, 5) if has_second else None, *extra]
    table = options("BidirectionalSequenceLSTM", **clips, **flags)
    return operands, [m.y()] * (1 if table.mergeOutputs else 2), table


for flag in (False, True):
    table = options("SequenceRNN", timeMajor=flag, fusedActivationFunction=4)
    one("UNIDIRECTIONAL_SEQUENCE_RNN", F, lambda m: [m.x(3, 3, 5), *rnn_operands(m)], table)
one("RNN", F, lambda m: [m.x(3, 5), *rnn_operands(m)], options("RNN", fusedActivationFunction=4))
for kind, make in ("RNN", two_way_rnn), ("LSTM", two_way_lstm):
    for inputs, flag in ((False, False), False), ((True, False), True), ((True, True), True):
        flags = {"timeMajor": flag, "mergeOutputs": inputs[1]}
        case(
            f"BIDIRECTIONAL_SEQUENCE_{kind}", F, lambda m, f=make, i=inputs, k=flags: f(m, *i, **k)
        )


def svdf(m, rank, function=1, has_bias=True, batch=3):
    """Six filters with a memory of four frames."""
    x, features = m.x(batch, 5), m.x(6, 5, scale=0.004, zero=0, role="constant")
    if m.is_code:
        times = constant(m.random.integers(-900, 900, (6, 4)).astype("int16"), scale=0.001)
        bias = constant(m.random.integers(-9e5, 9e5, 6 // rank).astype("int32"), scale=3e-7)
        state = Operand(np.zeros((batch, 24), "int16"), 0.0003, role="variable")
    else:
        times, bias = m.x(6, 4, role="constant"), m.x(6 // rank, role="constant")
        state = m.x(batch, 24, role="variable")
    table = options("SVDF", rank=rank, fusedActivationFunction=function)
    return [x, features, times, bias if has_bias else None, state], [m.y(0.04)], table


case("SVDF", SIGNED, lambda m: svdf(m, 2))
case("SVDF", SIGNED, lambda m: svdf(m, 1, has_bias=False))
case("SVDF", F, lambda m: svdf(m, 3, function=4))
case(
    "SOFTMAX",
    ["int8"],
    lambda m: ([m.x(3, 1)], [result("int16", 2**-16, -(2**15))], options("Softmax", beta=1.0)),
)
case("QUANTIZE", ["int16"], lambda m: ([m.x(3, 7)], [result("int32", 3e-6)], None))


def sparse(dense, order, compressed, block=(), index_type="Int32", **quant):
    """A constant whose levels take the axes in `order`. `block` has (axis, size) pairs."""
    tree = dense
    for axis, size in block:
        tree = tree.reshape(*tree.shape[:axis], -1, size, *tree.shape[axis + 1 :])
        tree = np.moveaxis(tree, axis + 1, -1)
    nodes, levels = [tree.transpose(order)], []
    for level, axis in enumerate(order):
        levels.append(schema.DimensionMetadataT(denseSize=tree.shape[axis]))
        kept = [
            [n for n, child in enumerate(node) if level not in compressed or child.any()]
            for node in nodes
        ]
        if level in compressed:
            vector, kind = (
                getattr(schema, f"{index_type}VectorT"),
                getattr(schema.SparseIndexVector, f"{index_type}Vector"),
            )
            segments = vector(np.cumsum([0, *map(len, kept)]).tolist())
            vars(levels[-1]).update(format=1, arraySegmentsType=kind, arraySegments=segments)
            vars(levels[-1]).update(
                arrayIndicesType=kind, arrayIndices=vector([n for row in kept for n in row])
            )
        nodes = [node[n] for node, row in zip(nodes, kept, strict=True) for n in row]
    sparsity = schema.SparsityParametersT(list(order), [axis for axis, _ in block], levels)
    return constant(
        np.array(nodes, dense.dtype), fields={"shape": dense.shape, "sparsity": sparsity}, **quant
    )


def thinned(m, *shape):
    """Single elements, and whole rows and blocks, are zero."""
    data = m.x(*shape).data * (m.random.random(shape) < 0.5)
    data[1], data[2:, ..., :4] = 0, 0
    return data


for shape, form in [
    ((4, 8), ((0, 1), [1])),
    ((4, 8), ((1, 0), [0, 1], (), "Uint16")),
    ((4, 8), ((0, 1), [])),
    ((4, 8), ((0, 1, 2), [1], [(1, 4)], "Uint8")),
    ((4, 8), ((0, 1, 2, 3), [1], [(0, 2), (1, 4)])),
    ((4, 8), ((1, 0, 3, 2), [0, 1], [(0, 2), (1, 4)])),
    ((4, 1, 3, 8), ((0, 1, 2, 3, 4), [3], [(3, 2)])),
    ((4, 2, 8), ((2, 0, 1), [0, 2])),
]:
    one(
        "DENSIFY",
        ["float32", "float16", "int8"],
        lambda m, s=shape, f=form: [sparse(thinned(m, *s), *f)],
    )
for form in ((0, 1), [1]), ((0, 1, 2), [1], [(1, 4)]):
    one(
        "FULLY_CONNECTED",
        F,
        lambda m, f=form: [m.x(3, 8), sparse(thinned(m, 4, 8), *f), m.x(4)],
        options("FullyConnected"),
    )


def packed(codes, bits, **quant):
    """A constant of int4 or int2."""
    parts = np.pad(codes.ravel() % 2**bits, (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    data = (parts << np.arange(0, 8, bits)).sum(1).astype("uint8")
    fields = {"shape": codes.shape, "type": getattr(schema.TensorType, f"INT{bits}")}
    return constant(data, fields=fields, **quant)


for bits in (2, 4):
    codes = np.arange(32).reshape(4, 8) * 3 % 2**bits - 2 ** (bits - 1)
    rows = packed(codes, bits, scale=[1, 2, 3, 0.5])
    one(
        "EMBEDDING_LOOKUP",
        F,
        lambda m, x=rows: [given([3, 0]), x],
    )
nibbles = packed(np.arange(-8, 7).reshape(3, 5), 4, scale=0.5)
case("DEQUANTIZE", ["int8"], lambda m: ([nibbles], [result("float32")], None))
one(
    "FULLY_CONNECTED",
    ["int8"],
    lambda m: [m.x(3, 8), packed(codes, 4, scale=0.03), None],
    options("FullyConnected"),
)


def subgraph_of(kind, *inputs, dtype="float32"):
    graph = Subgraph(*inputs)
    return graph.giving(graph.one(kind, *graph.inputs, dtype=dtype))


def branches(m, flag):
    table = options("If", thenSubgraphIndex=1, elseSubgraphIndex=2)
    sides = [subgraph_of(kind, m.x(5), m.x(5)) for kind in ("MAXIMUM", "SQUARED_DIFFERENCE")]
    return [flag, m.x(5), m.x(5)], [m.y()], table, *sides


def powers(m, limit):
    """Multiplies by the last operand, which the body only passes on, until a count is reached."""
    operands = [given(0), limit, m.x(5), m.x(5, role="constant")]
    condition, body = (
        Subgraph(given(0), given(0), m.x(5), m.x(5)),
        Subgraph(given(0), given(0), m.x(5), m.x(5)),
    )
    condition.giving(condition.one("LESS", 0, 1, dtype="bool"))
    count = body.one("ADD", 0, constant(1), dtype="int32", table=options("Add"))
    body.giving(count, 1, body.one("MUL", 2, 3, table=options("Mul")), 3)
    outputs = [result("int32"), result("int32"), m.y(), m.y()]
    return (
        operands,
        outputs,
        options("While", condSubgraphIndex=1, bodySubgraphIndex=2),
        condition,
        body,
    )


for flag in (False, True):
    for condition in constant([flag], "bool"), given([flag], "bool"):
        case("IF", F, lambda m, c=condition: branches(m, c))
for limit in given(0), given(3), constant(2):
    case("WHILE", F, lambda m, n=limit: powers(m, n))
table = options(
    "StableHLOComposite",
    name="example.larger",
    decompositionSubgraphIndex=1,
    compositeAttributes=list(flexbuffers.Dumps({"a": 1})),
    version=2,
)
case(
    "STABLEHLO_COMPOSITE",
    F,
    lambda m, t=table: ([m.x(5), m.x(5)], [m.y()], t, subgraph_of("MAXIMUM", m.x(5), m.x(5))),
)

for kind in ["ADD", "MULTIPLY", "MAXIMUM", "MINIMUM"]:
    one(f"STABLEHLO_{kind}", NUMBERS, lambda m: [m.x(3, 19), m.x(3, 19)])
one("STABLEHLO_AND", ["int32", "bool"], lambda m: [m.x(3, 19), m.x(3, 19)])
one("STABLEHLO_SHIFT_LEFT", ["int32"], lambda m: [m.x(4), given([0, 1, 7, 20])])
one("DILATE", MOVED, lambda m: [m.x(2, 3, 4), constant([2, 1, 3]), m.x()])
table = options(
    "StablehloPad", edgePaddingLow=[1, -2], edgePaddingHigh=[-1, 3], interiorPadding=[0, 2]
)
one("STABLEHLO_PAD", NUMBERS, lambda m: [m.x(3, 4), m.x()], table)
for function, dtypes in (1, NUMBERS), (2, F), (3, F), (4, NUMBERS):
    window = [constant(each, "int64") for each in ([2, 1, 3], [1, 2, 2], [2, 1, 1])]
    one(
        "REDUCE_WINDOW",
        dtypes,
        lambda m, w=window: [m.x(4, 3, 8), m.x(), *w],
        options("ReduceWindow", reduceFunction=function),
    )


def combining(m, kind):
    """A subgraph of two numbers. Without a kind it gives the second."""
    if kind is None:
        return Subgraph(m.x(), m.x()).giving(1)
    return subgraph_of(kind, m.x(), m.x(), dtype=m.dtype)


table = options(
    "StablehloReduceWindow",
    windowDimensions=[2, 3],
    windowStrides=[1, 2],
    baseDilations=[2, 1],
    windowDilations=[1, 2],
    padding=[1, 0, -1, 2],
    bodySubgraphIndex=1,
)
for kind in ["STABLEHLO_ADD", "STABLEHLO_MAXIMUM"]:
    case(
        "STABLEHLO_REDUCE_WINDOW",
        F,
        lambda m, t=table, k=kind: ([m.x(3, 9), m.x(1)], [m.y()], t, combining(m, k)),
    )
table = options(
    "StablehloGather",
    offsetDims=[2, 3],
    collapsedSliceDims=[0],
    startIndexMap=[1, 0],
    indexVectorDim=2,
    sliceSizes=[1, 2, 2],
)
corners = given([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [9, 2]]], "int64")
case(
    "STABLEHLO_GATHER", NUMBERS, lambda m, t=table: ([m.x(3, 4, 2), corners], [m.x(2, 3, 2, 2)], t)
)
table = options(
    "StablehloGather",
    offsetDims=[0],
    collapsedSliceDims=[1],
    startIndexMap=[1],
    indexVectorDim=1,
    sliceSizes=[2, 1],
)
case(
    "STABLEHLO_GATHER", F, lambda m, t=table: ([m.x(3, 4), given([[3], [0], [1]])], [m.x(2, 3)], t)
)
table = options(
    "StablehloScatter",
    updateWindowDims=[2, 3],
    insertedWindowDims=[0],
    scatterDimsToOperandDims=[1, 0],
    indexVectorDim=2,
    updateComputationSubgraphIndex=1,
)
for kind in ["STABLEHLO_ADD", "STABLEHLO_MULTIPLY", "STABLEHLO_MINIMUM", None]:
    places = given([[[0, 2], [1, 0], [2, 1]], [[0, 1], [1 if kind else 9, 0], [0, 9]]], "int64")
    case(
        "STABLEHLO_SCATTER",
        F,
        lambda m, t=table, k=kind, p=places: (
            [m.x(3, 4, 2), p, m.x(2, 3, 2, 2)],
            [m.y()],
            t,
            combining(m, k),
        ),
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
