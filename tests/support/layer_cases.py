"""Every layer, with what it should give. The definitions work on real numbers, in float64.

They use NumPy, or ask ONNX Runtime or LiteRT. None uses flowengine.
"""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.signal
from flatbuffers import flexbuffers

import flowengine as fe
from flowengine import layers
from tests.support.nets import Net, peer
from tests.support.tflite_files import Operand, constant, options, result, run_operator

FLOATS = ("float32", "float16")
CODES = ("quint8", "qint8", "qint16")
REALS = FLOATS + CODES
NUMBERS = (*REALS, "int32", "int64")
EVERY = (*NUMBERS, "bool")
DENSE = (*REALS, "qint8 per axis")


@dataclass(frozen=True)
class In:
    """An operand. `role` is constant, weights, bias, or one of three kinds of input.

    Those are input, positive, and sliced, which like weights may have a scale for each slice.
    """

    shape: tuple
    role: str = "input"
    filter_axis: int = 0


@dataclass(frozen=True)
class Case:
    layer: str
    types: tuple
    operands: list
    build: object  # from values and quant=, to a value or several
    define: object  # from real arrays, to an array or several
    result: str  # computed (needs quant=), inherited, or plain (never quantized)


CASES = []


def case(layer, types, operands, define, *arguments, result="computed", build=None, **keywords):
    def call(*values, **quant):
        return getattr(layers, layer)(*values, *arguments, **keywords, **quant)

    operands = [x if isinstance(x, In) else In(x) for x in operands]
    CASES.append(Case(layer, types, operands, build or call, define, result))


def spatial(layer, types, operands, define, *arguments, turned=1, **keywords):
    """In both layouts. The first `turned` operands have their channels moved for NCHW."""
    case(layer, types, operands, define, *arguments, **keywords)
    operands = [x if isinstance(x, In) else In(x) for x in operands]
    for number, x in enumerate(operands[:turned]):
        operands[number] = In((x.shape[0], x.shape[3], *x.shape[1:3]), x.role)

    def channels_first(*arrays):
        moved = [a.transpose(0, 2, 3, 1) for a in arrays[:turned]]
        return define(*moved, *arrays[turned:]).transpose(0, 3, 1, 2)

    case(layer, types, operands, channels_first, *arguments, layout="NCHW", **keywords)


def onnx(operator_name, x, *weights, **attributes):
    """An ONNX operator on a channels-last tensor."""
    net = Net(19)
    first = np.moveaxis(x, -1, 1)
    operands = net.input(first.shape, values=first), *(w.astype("float32") for w in weights)
    [y] = peer(net.model(getattr(net, operator_name)(*operands, **attributes)), net.feed).values()
    return np.moveaxis(y, 1, -1).astype(float)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


X, POSITIVE = [(3, 19)], [In((3, 19), "positive")]
for name, define in {
    "ceil": np.ceil,
    "cos": np.cos,
    "exp": np.exp,
    "floor": np.floor,
    "sin": np.sin,
    "sigmoid": sigmoid,
}.items():
    case(name, REALS, X, define)
for name, define in {"abs": np.abs, "neg": np.negative, "square": np.square}.items():
    case(name, NUMBERS, X, define)
for name, define in {"log": np.log, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}.items():
    case(name, REALS, POSITIVE, define)
case("linear", NUMBERS, X, lambda x: 3 * x - 2, 3, -2)
case("tanh", REALS, X, lambda x: 2 * np.tanh(0.5 * x), 2, 0.5)
case("relu", NUMBERS, X, lambda x: np.maximum(x, 0), result="inherited")
case("bounded_relu", NUMBERS, X, lambda x: np.clip(x, -1, 2), 2, -1, result="inherited")
case("soft_relu", REALS, X, lambda x: np.log1p(np.exp(x)))
case("leaky_relu", REALS, X, lambda x: np.where(x < 0, 0.2 * x, x), 0.2)
case("elu", REALS, X, lambda x: np.where(x < 0, 0.7 * np.expm1(x), x), 0.7)
case("hard_swish", REALS, X, lambda x: x * np.clip(x + 3, 0, 6) / 6)
case("gelu", REALS, X, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))))
case("prelu", REALS, [(3, 19), (19,)], lambda x, a: np.where(x < 0, a * x, x))
case("softmax", REALS, [(2, 5, 3)], lambda x: softmax(0.7 * x, 1), beta=0.7, axis=1)
case("log_softmax", REALS, [(2, 5, 3)], lambda x: np.log(softmax(2 * x, 0)), beta=2, axis=0)

PAIR, DIVISIBLE = [(2, 3, 19), (3, 1)], [(2, 3, 19), In((3, 1), "positive")]
for name, define in {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}.items():
    case(name, NUMBERS, PAIR, define)
case("squared_difference", NUMBERS, PAIR, lambda a, b: (a - b) ** 2)
case("maximum", NUMBERS, PAIR, np.maximum, result="inherited")
case("minimum", NUMBERS, PAIR, np.minimum, result="inherited")
case("divide", REALS, DIVISIBLE, np.divide)
case("divide", ("int32", "int64"), DIVISIBLE, lambda a, b: np.trunc(a / b))
case("floor_divide", (*FLOATS, "int32", "int64"), DIVISIBLE, np.floor_divide)
case("power", REALS, [In((3, 19), "positive"), (19,)], np.power)
for name in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
    case(name, NUMBERS, [(9, 19), (19,)], getattr(np, name), result="plain")
for name in ["logical_and", "logical_or"]:
    case(name, ("bool",), PAIR, getattr(np, name), result="plain")
case("logical_not", ("bool",), X, np.logical_not, result="plain")
case(
    "select",
    NUMBERS,
    PAIR,
    lambda a, b: np.where(a < 0, a, b),
    result="inherited",
    build=lambda a, b: layers.select(a < 0, a, b),
)


def oihw(weights):
    return np.moveaxis(weights, -1, 1)


def convolution(x, w, b, **attributes):
    return onnx("Conv", x, oihw(w), b, **attributes)


def filters(*shape, axis=0):
    return [In(shape, "weights", axis), In((shape[axis],), "bias")]


PICTURE, PADS = (2, 7, 8, 6), {"padding": ((1, 0), (2, 1))}
define = partial(convolution, strides=[2, 1], dilations=[1, 2], pads=[1, 2, 0, 1])
spatial(
    "convolution2d",
    DENSE,
    [PICTURE, *filters(19, 3, 2, 6)],
    define,
    stride=(2, 1),
    dilation=(1, 2),
    turned=2,
    **PADS,
)
define = partial(convolution, strides=[2, 2], auto_pad="SAME_UPPER", group=2)
case(
    "convolution2d",
    DENSE,
    [PICTURE, *filters(4, 3, 3, 3)],
    define,
    stride=2,
    padding="same",
    groups=2,
)
case("convolution2d", REALS, [PICTURE, (5, 2, 2, 6)], lambda x, w: onnx("Conv", x, oihw(w)))
case("convolution3d", DENSE, [(1, 3, 4, 5, 2), *filters(3, 2, 2, 3, 2)], convolution)
for count in (6, 12):
    spatial(
        "depthwise_convolution2d",
        DENSE,
        [PICTURE, *filters(1, 3, 2, count, axis=3)],
        lambda x, w, b: convolution(
            x,
            w.transpose(3, 1, 2, 0),
            b,
            group=6,
            strides=[1, 2],
            dilations=[2, 1],
            pads=[1, 2, 0, 1],
        ),
        stride=(1, 2),
        dilation=(2, 1),
        **PADS,
    )


def transposed(x, w, b, **attributes):
    return onnx("ConvTranspose", x, w.transpose(3, 0, 1, 2), b, strides=[2, 3], **attributes)


OPERANDS = [(1, 4, 3, 5), *filters(4, 3, 3, 5)]
define = partial(transposed, pads=[3, 0, 0, 2], dilations=[1, 2])
spatial(
    "transpose_convolution2d",
    DENSE,
    OPERANDS,
    define,
    stride=(2, 3),
    dilation=(1, 2),
    padding=((3, 0), (0, 2)),
    turned=2,
)
case(
    "transpose_convolution2d",
    FLOATS,
    OPERANDS,
    partial(transposed, auto_pad="SAME_UPPER"),
    stride=(2, 3),
    padding="same",
)
case(
    "fully_connected",
    DENSE,
    [(2, 3, 7), *filters(19, 21)],
    lambda x, w, b: x.reshape(2, 21) @ w.T + b,
)
case(
    "gemm", REALS, [(5, 7), (7, 19), (19,)], lambda a, b, c: 0.5 * a @ b - 2 * c, alpha=0.5, beta=-2
)


def adjugate(m):
    """Of 3 by 3 matrices: its rows are the cross products of the columns."""
    a, b, c = np.moveaxis(m, -1, 0)
    return np.stack([np.cross(b, c), np.cross(c, a), np.cross(a, b)], -2)


PRODUCTS = (*REALS, "int32")
case("batch_matmul", PRODUCTS, [(2, 1, 5, 7), (3, 7, 19)], np.matmul)
case("batch_matmul", DENSE, [(2, 5, 7), In((2, 7, 19), "weights", 2)], np.matmul)
case(
    "batch_matmul",
    PRODUCTS,
    [(7, 5), (2, 3, 4, 7)],
    lambda x, y: x.T @ y.mT,
    transpose_x=True,
    transpose_y=True,
    layout="NCHW",
)
case(
    "batch_matmul",
    PRODUCTS,
    [(2, 5, 7, 3), (7, 4, 1)],
    lambda x, y: np.einsum("nikc,kj->nijc", x, y[..., 0]),
    layout="NHWC",
)
case(
    "batch_matmul",
    REALS,
    [(2, 7, 5, 3), (2, 7, 4, 3)],
    partial(np.einsum, "nkic,nkjc->nijc"),
    transpose_x=True,
    layout="NHWC",
)
for flag, define in {
    "adjoint_x": lambda x, y: adjugate(x) @ y,
    "adjoint_y": lambda x, y: x @ adjugate(y),
}.items():
    build = partial(layers.batch_matmul, **{flag: True})
    case("batch_matmul with an adjoint", PRODUCTS, [(2, 3, 3), (3, 3)], define, build=build)

for ceil, counts in itertools.product((False, True), repeat=2):
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "ceil_mode": int(ceil)}
    average = partial(
        onnx, "AveragePool", **window, pads=[1, 0, 0, 0], count_include_pad=int(counts)
    )
    largest = partial(onnx, "MaxPool", **window, pads=[1 - counts, 0, 0, 0])
    zeros = [(0, 0), (int(counts), 0), (0, 0), (0, 0)]
    add = spatial if ceil and counts else case
    pool = partial(
        add,
        "pooling2d",
        REALS,
        [(2, 7, 7, 19)],
        stride=(2, 3),
        padding=((1, 0), (0, 0)),
        ceil=ceil,
        count_padding=counts,
    )
    pool(average, "average", (3, 2))
    pool(lambda x, f=average: np.sqrt(f(x * x)), "l2", (3, 2))
    pool(lambda x, f=largest, z=zeros: f(np.pad(x, z)), "max", (3, 2), result="inherited")


def resized(kind, table, x):
    operands = [Operand(x.astype("float32")), constant([9, 4])]
    return run_operator(kind, operands, [result("float32")], table)[0]


for corners, centres in [(False, False), (True, False), (False, True)]:
    theirs = {"alignCorners": corners, "halfPixelCenters": centres}
    ours = {"align_corners": corners, "half_pixel_centers": centres}
    add = partial(spatial if centres else case, "resize", REALS, [(2, 5, 6, 3)], **ours)
    add(partial(resized, "RESIZE_BILINEAR", options("ResizeBilinear", **theirs)), (9, 4))
    nearest = partial(
        resized, "RESIZE_NEAREST_NEIGHBOR", options("ResizeNearestNeighbor", **theirs)
    )
    add(nearest, (9, 4), "nearest", result="inherited")

CHANNELS = In((6,), "constant")
spatial(
    "batch_normalization",
    REALS,
    [PICTURE, CHANNELS, In((6,), "positive"), CHANNELS, CHANNELS],
    lambda x, mean, variance, beta, gamma: gamma * (x - mean) / np.sqrt(variance + 0.1) + beta,
    epsilon=0.1,
)
spatial(
    "instance_normalization",
    REALS,
    [PICTURE, CHANNELS, CHANNELS],
    partial(onnx, "InstanceNormalization", epsilon=0.1),
    epsilon=0.1,
)
spatial(
    "l2_normalization", REALS, [PICTURE], lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)
)
LRN = {"alpha": 0.2, "beta": 0.75, "k": 1.5}
spatial(
    "local_response_normalization",
    REALS,
    [PICTURE],
    partial(onnx, "LRN", size=5, alpha=1.0, beta=0.75, bias=1.5),
    5,
    **LRN,
)


def within_channel(x):
    padded = np.pad(x * x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    sums = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)).sum((-1, -2))
    return x / (1.5 + 0.2 * sums) ** 0.75


spatial(
    "local_response_normalization", REALS, [PICTURE], within_channel, 3, within_channel=True, **LRN
)
CUBE = [(3, 4, 19)]
case("mean", REALS, CUBE, partial(np.mean, axis=(0, 2), keepdims=True), (0, -1), keep_dims=True)
case("reduce_sum", NUMBERS, CUBE, partial(np.sum, axis=1), 1)
case("reduce_product", NUMBERS, CUBE, partial(np.prod, axis=0), 0)
case("reduce_max", EVERY, CUBE, np.max, result="inherited")
case("reduce_min", EVERY, CUBE, partial(np.min, axis=2), 2, result="inherited")
case("argmax", EVERY, CUBE, lambda x: x.argmax(-1).astype("int32"), result="plain")
case("argmin", EVERY, CUBE, lambda x: x.argmin(1), 1, dtype="int64", result="plain")

move = partial(case, result="inherited")
move(
    "concat",
    EVERY,
    [(2, 3), (2, 19)],
    lambda *x: np.concatenate(x, 1),
    build=lambda *x: layers.concat(x, 1),
)
move(
    "stack",
    EVERY,
    [(2, 3), (2, 3)],
    lambda *x: np.stack(x, -1),
    build=lambda *x: layers.stack(x, -1),
)
move("split", EVERY, CUBE, lambda x: np.split(x, [2, 16], 2), [2, -1, 3])
move("unstack", EVERY, CUBE, list)
move("reshape", EVERY, CUBE, lambda x: x.reshape(6, -1), (6, -1))
move("expand_dims", EVERY, X, lambda x: x[:, None], 1)
move("squeeze", EVERY, [(1, 3, 1)], np.squeeze)
move("transpose", EVERY, CUBE, lambda x: x.transpose(1, 2, 0), (1, 2, 0))
move("permute", EVERY, CUBE, lambda x: np.moveaxis(x, (0, 1, 2), (1, 2, 0)), (1, 2, 0))
move("reverse", EVERY, CUBE, lambda x: x[::-1, :, ::-1], (0, -1))
move("tile", EVERY, X, lambda x: np.tile(x, (2, 3)), (2, 3))
move("broadcast_to", EVERY, [(3, 1)], lambda x: np.broadcast_to(x, (2, 3, 19)), (2, 3, 19))
move("pad", EVERY, X, lambda x: np.pad(x, [(1, 0), (2, 3)], constant_values=1), [(1, 0), (2, 3)], 1)
for mode in ("reflect", "symmetric"):
    move(
        "pad",
        EVERY,
        X,
        partial(np.pad, pad_width=[(2, 0), (1, 3)], mode=mode),
        [(2, 0), (1, 3)],
        mode=mode,
    )
move("slice", EVERY, CUBE, lambda x: x[1:, :2, 3:8], (1, 0, 3), (-1, 2, 5))
move(
    "strided_slice",
    EVERY,
    CUBE,
    lambda x: x[:2, -1, 9::-2],
    (1, -1, 9),
    (2, 0, 5),
    (1, 1, -2),
    begin_mask=1,
    end_mask=4,
    shrink_axis_mask=2,
)
move(
    "strided_slice",
    EVERY,
    CUBE,
    lambda x: x[None, ..., 2:-3:4],
    (0, 0, 2),
    (0, 0, -3),
    (1, 1, 4),
    new_axis_mask=1,
    ellipsis_mask=2,
)
PICKS = np.array([[2, 0, -1], [1, 1, 0]], "int32")
move("gather", EVERY, CUBE, lambda x: x[:, PICKS], PICKS, 1)
for depth in (1, 2, 3):
    move("gather_nd", EVERY, CUBE, lambda x, n=depth: x[tuple(PICKS.T[:n])], PICKS[:, :depth])


def space_to_batch(x):
    padded = np.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)])
    return np.concatenate([padded[:, i::2, j::3] for i in range(2) for j in range(3)])


def batch_to_space(x):
    whole = np.empty((2, 4, 6, 3))
    for part, (i, j) in zip(np.split(x, 6), np.ndindex(2, 3), strict=True):
        whole[:, i::2, j::3] = part
    return whole[:, 1:, :-1]


blocks = partial(spatial, result="inherited")
blocks("space_to_batch_nd", EVERY, [(2, 3, 5, 3)], space_to_batch, (2, 3), [(1, 0), (0, 1)])
blocks("batch_to_space_nd", EVERY, [(12, 2, 2, 3)], batch_to_space, (2, 3), [(1, 0), (0, 1)])
blocks("space_to_depth", EVERY, [(2, 4, 6, 3)], partial(onnx, "SpaceToDepth", blocksize=2), 2)
blocks("depth_to_space", EVERY, [(2, 2, 3, 12)], partial(onnx, "DepthToSpace", blocksize=2), 2)

plain = partial(case, result="plain")
plain("cast", (*FLOATS, "int32", "int64", "bool"), X, lambda x: x.astype("int32"), "int32")
plain("cast", ("float16", "int64"), X, lambda x: x.astype("float32"), "float32")
TO_HALF = partial(layers.cast, dtype="float16")
plain(
    "cast to float16", ("float32", "int32", "bool"), X, lambda x: x.astype("float16"), build=TO_HALF
)
plain("dequantize", ("float16", *CODES), X, lambda x: x.astype("float32"))
plain("dequantize", ("qint8 per axis",), [In((3, 19), "sliced", 1)], lambda x: x.astype("float32"))
for dtype, zero in (("uint8", 100), ("int8", -3), ("int16", 0)):

    def codes(x, dtype=dtype, zero=zero):
        limits = np.iinfo(dtype)
        nearest = np.sign(x) * np.floor(np.abs(x) * 64 + 0.5)
        return np.clip(nearest + zero, limits.min, limits.max).astype(dtype)

    plain("quantize", REALS, X, codes, fe.Quant(1 / 64, zero), dtype)
case(
    "fake_quantization",
    FLOATS,
    X,
    lambda x: np.clip(np.sign(x) * np.floor(np.abs(x) * 64 + 0.5) + 55, 0, 255),
    -55 / 64,
    200 / 64,
)
move("debug", EVERY, X, lambda x: x, lambda *report: None)
move("custom", EVERY, X, np.flipud, build=lambda x: layers.custom(np.flipud, [x], x.type))


def lstm_case(cifg, extras, steps):
    """With `extras`: peepholes, layer norm, a projection and both clips."""
    size, names = 4 if extras else 6, ["forget", "cell", "output"] + ["input"] * (not cifg)
    shapes = [(6, 5), (6, size), (6,), (6,), (6,)][: 5 if extras else 3]
    weights = shapes * len(names) + [(size, 6), (size,)] * extras

    def grouped(given):
        gates = {
            name: list(given[n * len(shapes) :][: len(shapes)]) for n, name in enumerate(names)
        }
        if extras:
            gates["cell"][3] = None
        return gates, given[len(names) * len(shapes) :]

    def build(x, h, c, *given, **quant):
        gates, projection = grouped(given)
        keywords = {f"{name}_gate": layers.LstmGate(*gate) for name, gate in gates.items()}
        keywords |= dict(zip(["projection", "projection_bias"], projection, strict=False))
        clips = {"cell_clip": 0.9, "projection_clip": 1.2} if extras else {}
        return layers.lstm(x, h, c, **{"input_gate": None} | keywords, **clips, **quant)[0]

    def define(x, h, c, *given):
        gates, projection = grouped(given)

        def total(name, step, h, c):
            w, r, bias, peephole, scale = [*gates[name], None, None][:5]
            y = step @ w.T + h @ r.T + (0 if peephole is None else peephole * c)
            if scale is not None:
                y = (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True) * scale
            return y + bias

        outputs = []
        for step in x.reshape(2, -1, 5).swapaxes(0, 1):
            f = sigmoid(total("forget", step, h, c))
            i = 1 - f if cifg else sigmoid(total("input", step, h, c))
            c = f * c + i * np.tanh(total("cell", step, h, c))
            c = np.clip(c, -0.9, 0.9) if extras else c
            h = sigmoid(total("output", step, h, c)) * np.tanh(c)
            h = np.clip(h @ projection[0].T + projection[1], -1.2, 1.2) if extras else h
            outputs.append(h)
        return np.stack(outputs, 1) if steps else h

    operands = [(2, *steps, 5), (2, size), (2, 6), *(In(shape, "constant") for shape in weights)]
    # Between steps a quantized state is rounded, which this definition leaves out.
    case("lstm", FLOATS if steps else REALS, operands, define, build=build)


lstm_case(cifg=False, extras=False, steps=(3,))
lstm_case(cifg=True, extras=True, steps=(3,))
lstm_case(cifg=False, extras=True, steps=())


def detections(regular, boxes, scores, anchors):
    settings = {"num_classes": 2, "max_detections": 4, "max_classes_per_detection": 1}
    settings |= {"nms_score_threshold": 0.3, "nms_iou_threshold": 0.6, "use_regular_nms": regular}
    settings |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    operands = [Operand(array.astype("float32")) for array in (boxes, scores, anchors)]
    table = flexbuffers.Dumps(settings)
    return run_operator("TFLite_Detection_PostProcess", operands, [result("float32")] * 4, table)


for regular in (False, True):
    plain(
        "detection_postprocess",
        ("float32", "float16", "qint16"),
        [(1, 12, 4), In((1, 12, 3), "positive"), In((12, 4), "positive")],
        partial(detections, regular),
        num_classes=2,
        max_detections=4,
        score_threshold=0.3,
        iou_threshold=0.6,
        scales=(10, 9, 5, 4),
        regular_nms=regular,
    )


def survivors(boxes, scores):
    net = Net()
    operands = net.input((1, 12, 4), values=boxes), net.input((1, 1, 12), values=scores)
    model = net.model(net.NonMaxSuppression(*operands, [5], [0.2], [0.5]))
    return next(iter(peer(model, net.feed).values()))[:, 2]


plain(
    "non_max_suppression",
    REALS,
    [(12, 4), In((12,), "positive")],
    survivors,
    5,
    iou_threshold=0.2,
    score_threshold=0.5,
)
move(
    "compress",
    NUMBERS,
    [(2, 3, 19), (2, 3)],
    lambda x, y: x[y > 0],
    build=lambda x, y: layers.compress(x, y > 0),
)
move(
    "top_k",
    NUMBERS,
    X,
    lambda x: -np.sort(-x)[:, :4],
    build=lambda x: layers.top_k(x, 4)[0],
)

BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.3, 0.8, 0.55], [0.9, 1, 0.2, 0], [-0.3, 0.4, 0.7, 1.3]])


def cropped(x, boxes=BOXES, size=(4, 7), images=None):
    """By ONNX Runtime's operator for TensorFlow's CropAndResize."""
    net, first = Net(), np.moveaxis(x, -1, 1)
    images = np.int32([0] * len(boxes) if images is None else images)
    operands = net.input(first.shape, values=first), boxes, images, np.int32(size)
    [y] = peer(net.model(net.CropAndResize(*operands, domain="com.microsoft")), net.feed).values()
    return np.moveaxis(y, 1, -1).astype(float)


spatial("crop_and_resize", REALS, [(1, 5, 6, 3)], cropped, BOXES, (4, 7), result="inherited")


def spectra(x):
    y = scipy.signal.stft(x, nperseg=16, noverlap=11, boundary=None, padded=False)[2] * 8
    return np.stack([y.real, y.imag], -1).swapaxes(1, 2)  # 8 is the sum of the window


def mel_bands(x):
    """The filters by their textbook formula: 5 from 100 to 4,000 Hz, over 19 bins."""
    edges = 700 * (np.geomspace(1 + 100 / 700, 1 + 4000 / 700, 7) - 1)
    hertz, widths = np.linspace(0, 4000, 19)[:, None], np.diff(edges)
    rising, falling = (hertz - edges[:-2]) / widths[:-1], (edges[2:] - hertz) / widths[1:]
    return x @ np.maximum(np.minimum(rising, falling), 0)


case("stft", FLOATS, [(2, 43)], spectra, 16, 5)
case("mel_filterbank", FLOATS, POSITIVE, mel_bands, 5, 8000, low=100)


class Trial:
    """A case in one type: adds its layer to a graph, and holds what the outputs should be."""

    def __init__(self, case, type_name, graph):
        self.type_name, self.graph, self.feed = type_name, graph, {}
        self.is_code = type_name.startswith("q")
        self.dtype = np.dtype(type_name.removeprefix("q").split()[0])
        self.random = np.random.default_rng(2)
        self.scales = []
        values, reals = zip(*map(self._operand, case.operands), strict=True)
        expected = case.define(*reals)
        self.expected = [
            np.asarray(y) for y in (expected if isinstance(expected, list) else [expected])
        ]
        self.quant = values[0].quant if case.result == "inherited" else None
        if self.is_code and case.result == "computed":
            peak = np.abs(self.expected[0]).max()
            self.quant = self._quant(peak / (100 if self.dtype.itemsize == 1 else 30000), -11)
        outputs = case.build(
            *values, **{"quant": self.quant} if self.quant and case.result == "computed" else {}
        )
        self.outputs = outputs if isinstance(outputs, list) else [outputs]
        self.dtypes = [y.dtype if case.result == "plain" else self.dtype for y in self.expected]

    def _quant(self, scale, zero):
        return fe.Quant(scale, {"uint8": 128 + zero, "int8": zero, "int16": 0}[self.dtype.name])

    def _operand(self, operand):
        data = self.random.standard_normal(operand.shape)
        data = np.abs(data) + 0.3 if operand.role == "positive" else data
        dtype, quant, number = self.dtype, None, len(self.scales)
        if not self.is_code:
            whole = np.ceil(3 * data) if dtype.kind == "i" else data > 0
            data = (data if dtype.kind == "f" else whole).astype(dtype)
            real, scale = data.astype(float), 1
        else:
            # Each operand has its own scale and zero point. The scales are exact in float32.
            scale = (3 + number % 3) / (128 if dtype.itemsize == 1 else 2**14)
            quant = self._quant(scale, 7 * (number % 3) - 9)
            if operand.role == "bias":
                dtype, quant, scale = (
                    np.dtype("int32"),
                    None,
                    self.scales[0] * np.ravel(self.scales[1]),
                )
            elif operand.role in ("weights", "sliced") and "axis" in self.type_name:
                axis = operand.filter_axis
                quant = fe.Quant(scale * (1 + np.arange(data.shape[axis]) / 8), 0, axis)
                scale = np.reshape(quant.scale, [-1] + [1] * (data.ndim - 1 - axis))
            zero, limits = quant.zero_point if quant else 0, np.iinfo(dtype)
            data = np.clip(np.round(data / scale) + zero, limits.min, limits.max).astype(dtype)
            real = (data.astype(float) - zero) * scale
        self.scales.append(scale)
        if operand.role in ("constant", "weights", "bias"):
            return self.graph.constant(data, quant=quant), real
        name = f"{self.type_name} {number}"
        self.feed[name] = data
        return self.graph.input(name, data.shape, dtype, quant=quant), real
