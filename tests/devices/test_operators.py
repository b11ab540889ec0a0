"""Each family of operators against ONNX Runtime, on every device and tiling.

A family is one model with many outputs, so that OpenCL builds one program for it.
"""

import numpy as np
import pyopencl as cl
import pytest
from onnx import TensorProto, numpy_helper

import flowengine as fe
from flowengine.devices.opencl import platforms
from tests.support.nets import Net, assert_matches, peer

FAMILIES = {}
END = 2**63 - 1


def family(opset=19):
    def register(build):
        FAMILIES[build.__name__] = opset, build

    return register


def picture(net, channels, height=9, width=11):
    return net.input([("n", 2), channels, (f"h{height}", height), (f"w{width}", width)])


@family()
def convolution(net):
    x, w = picture(net, 6), net.weights
    yield net.Conv(x, w(21, 6, 3, 3), w(21), pads=[1, 0, 2, 1], strides=[2, 1])
    yield net.Conv(x, w(8, 6, 3, 2), dilations=[2, 3], pads=[2, 2, 2, 2])
    yield net.Conv(x, w(70, 6, 1, 1), w(70), strides=[2, 2])
    yield net.Conv(x, w(4, 6, 4, 4), auto_pad="SAME_UPPER", strides=[2, 3])
    yield net.Conv(x, w(4, 6, 2, 2), auto_pad="SAME_LOWER")
    yield net.Relu(net.Add(net.Conv(x, w(6, 3, 3, 3), w(6), group=2, pads=[1] * 4), x))
    yield net.Conv(x, net.input([5, 6, 2, 3]), net.input([5]))


@family()
def convolution_in_other_ranks(net):
    w = net.weights
    yield net.Conv(net.input([2, 4, 19]), w(5, 4, 3), pads=[1, 2], strides=[2])
    yield net.Conv(net.input([1, 4, 19]), w(4, 1, 3), group=4)
    yield net.Conv(net.input([2, 19, ("t", 21)]), w(19, 1, 4), group=19, pads=[3, 0], strides=[2])
    yield net.Conv(net.input([1, 2, 4, 5, 6]), w(3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1])
    yield net.Conv(net.input([1, 1, 5, 5]), w(1, 1, 5, 5))


@family()
def convolutions_with_few_filters(net):
    """Each width suits another height of tile."""
    for width, filters in ((7, 3), (11, 8), (17, 8), (28, 16), (32, 5)):
        x = net.input([("n", 2), 2, 3, width])
        yield net.Relu(net.Conv(x, net.weights(filters, 2, 2, 5), pads=[0, 2, 1, 2]))


@family()
def depthwise(net):
    x, w = picture(net, 19), net.weights
    yield net.Clip(net.Conv(x, w(19, 1, 3, 3), w(19), group=19, pads=[1] * 4), 0.0, 6.0)
    yield net.Conv(x, w(19, 1, 5, 2), group=19, pads=[0, 3, 4, 1], strides=[2, 3], dilations=[1, 2])
    yield net.Conv(x, w(38, 1, 3, 3), group=19)
    for few in (3, 8):  # channels, which take half a vector
        narrow = net.Conv(picture(net, few), w(few, 1, 3, 3), w(few), group=few, pads=[1] * 4)
        yield from (narrow, net.Conv(narrow, w(few, few, 2, 2)))
    yield net.Conv(net.input([1, 32, 7, 7]), net.input([32, 1, 3, 3]), group=32, pads=[1] * 4)


@family()
def matrix_products(net):
    w, rows = net.weights, ("rows", 13)
    x = net.input([3, rows, 17])
    yield net.Add(net.MatMul(x, w(17, 75)), net.input([rows, 1]))
    yield net.MatMul(x, net.input([2, 1, 17, ("columns", 37)]))
    yield net.MatMul(x, w(3, 17, 5))
    yield net.MatMul(w(4, 13), x)
    yield net.MatMul(x, w(17))
    yield net.MatMul(net.input([17]), net.input([17]))
    yield net.Gemm(net.input([17, 5]), w(9, 17), w(9), alpha=0.5, beta=-2.0, transA=1, transB=1)
    # Weights that do not stay in the cache, with more rows than one block.
    yield net.MatMul(net.input([("many", 203), 600]), w(600, 150))


@family()
def winograd(net):
    """On cpu: in blocks, in three calls, and with the smaller patch. Each has partial patches."""
    w = net.weights
    x = picture(net, 19, 13, 22)
    yield net.Relu(net.Conv(x, w(37, 19, 3, 3), w(37), pads=[1, 0, 2, 1]))
    y = net.input([1, 32, 14, 13])
    yield net.Add(net.Conv(y, w(32, 32, 3, 3), pads=[1] * 4), y)
    yield net.Conv(net.input([("n", 2), 70, 7, 6]), w(64, 70, 3, 3), pads=[1] * 4)


@family()
def winograd_along_sequences(net):
    """On cpu: with 5 to 8 points, one to three segments, and partial patches, tiles and panels."""
    w = net.weights
    x = net.input([("n", 3), 37, ("t", 131)])
    yield net.Relu(net.Add(net.Conv(x, w(37, 37, 7), w(37), pads=[9, 9], dilations=[3]), x))
    yield net.Conv(x, w(21, 37, 13), pads=[12, 0])
    yield net.Conv(x, w(1, 37, 7), pads=[3, 3])
    yield net.Conv(net.input([1, 120, ("short", 5)]), w(270, 120, 2), dilations=[2])
    yield net.Conv(net.input([2, 48, 3, 50]), w(40, 48, 1, 3), pads=[0, 1, 0, 4])


@family(23)
def attention(net):
    """Wide tiles, narrow ones and a lone query, over more than one block of keys."""
    k, v = (net.input([1, 2, ("keys", 70), features]) for features in (18, 7))
    q = net.input([1, 4, ("queries", 35), 18])
    q = net.RotaryEmbedding(q, *(net.input([1, ("queries", 35), 9]) for _ in range(2)))
    yield net.Attention(q, k, v, is_causal=1)
    yield net.Attention(net.input([1, 4, 1, 18]), k, v, net.input([1, ("keys", 70)]))
    yield net.RMSNormalization(q, net.weights(18))


@family()
def transposed_products(net):
    """Transposes, which the products absorb."""
    q, k, v = (
        net.input([("n", 2), (name, n), 3, 21]) for name, n in (("a", 9), ("b", 70), ("b", 70))
    )
    scores = net.MatMul(net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1]))
    mixed = net.MatMul(net.Add(scores, net.input([("b", 70)])), net.Transpose(v, perm=[0, 2, 1, 3]))
    yield net.Transpose(mixed, perm=[0, 2, 1, 3])
    yield net.MatMul(net.input([5, 70]), net.Transpose(net.input([19, 70])))
    yield net.Transpose(
        net.MatMul(net.Transpose(q, perm=[2, 1, 0, 3]), net.weights(21, 8)), perm=[1, 2, 0, 3]
    )
    x = net.Pad(picture(net, 3), [0, 0, 1, 0, 0, 0, 2, 1])
    yield net.Conv(x, net.weights(20, 3, 3, 3), strides=[2, 2], pads=[0, 1, 0, 0])
    yield net.Conv(net.input([1, 3, 17, 17]), net.input([8, 3, 7, 7]), pads=[3] * 4)


@family()
def pooling(net):
    x = picture(net, 19, 10, 12)
    yield net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    yield net.MaxPool(x, kernel_shape=[3, 2], strides=[2, 3], dilations=[2, 1], ceil_mode=1)
    yield net.MaxPool(x, kernel_shape=[2, 2], strides=[3, 3], pads=[0, 0, 1, 1], ceil_mode=1)
    for counts in (0, 1):
        options = {"strides": [2, 2], "pads": [1] * 4, "count_include_pad": counts}
        yield net.AveragePool(x, kernel_shape=[3, 3], ceil_mode=1, **options)
    yield net.AveragePool(x, kernel_shape=[3, 4], strides=[2, 2], auto_pad="SAME_LOWER")
    yield net.MaxPool(net.input([1, 3, 9]), kernel_shape=[2])
    yield net.GlobalAveragePool(x)
    yield net.GlobalMaxPool(x)
    for channels in (4, 7, 19):  # at fixed extents, a small window with padding is unrolled too
        fixed = net.input([2, channels, 6, 7])
        yield net.MaxPool(fixed, kernel_shape=[3, 3], strides=[2, 1], pads=[2, 1, 1, 2])
        yield net.MaxPool(fixed, kernel_shape=[2, 2], dilations=[2, 3], pads=[1] * 4)
        yield net.AveragePool(fixed, kernel_shape=[2, 3], strides=[2, 2])


@family()
def pooling_by_axes(net):
    """Large windows, few channels, and pictures that are wide enough to stay channels-first."""
    for x in (picture(net, 1, 8, 37), net.input([1, 3, 8, 21]), net.input([1, 9, 7, 7])):
        yield net.MaxPool(x, kernel_shape=[7, 6], pads=[3, 2, 1, 4])
        yield net.Relu(net.AveragePool(x, kernel_shape=[6, 7], pads=[2, 3, 2, 3]))
        yield net.MaxPool(x, kernel_shape=[1, 3], strides=[2, 5], dilations=[1, 2], ceil_mode=1)
    wide = net.input([("n", 2), 2, 3, 101])
    yield net.AveragePool(
        wide, kernel_shape=[2, 3], strides=[1, 2], pads=[0, 1, 1, 1], count_include_pad=1
    )
    yield net.MaxPool(net.input([1, 1, 2, 50], "int8"), kernel_shape=[2, 3], pads=[1] * 4)
    yield net.MaxPool(net.input([1, 1, 3, 5]), kernel_shape=[2, 2], strides=[2**30, 2**30])
    yield net.LRN(net.input([1, 21, 2, 2]), size=5)


@family()
def places_of_maxima(net):
    x = net.input([("n", 2), 19, ("h", 5), 6], values=net.random.integers(0, 3, (2, 19, 5, 6)))
    for order in (0, 1):
        window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 1]}
        yield from net.MaxPool(x, **window, storage_order=order, outputs=2)
    window = {"kernel_shape": [2], "strides": [2]}
    yield net.MaxUnpool(*net.MaxPool(net.input([1, 2, 8]), **window, outputs=2), **window)


@family(opset=21)
def regions(net):
    """Some regions are empty, reach beyond the picture, or lie far off it."""
    x, images = picture(net, 19), [0, 1, 1, 0, 1]
    corners = [
        [1.3, 2, 17, 15.1],
        [-9, -7, 40, 33],
        [4, 4, 4, 4],
        [60, 60, 70, 70],
        [-300, 2, 9, 7],
    ]
    boxes = net.input([("regions", 5), 4], values=corners)
    bins = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
    for mode, ratio, mapping in (
        ("avg", 0, "half_pixel"),
        ("avg", 2, "output_half_pixel"),
        ("max", 0, "output_half_pixel"),
    ):
        options = {"mode": mode, "sampling_ratio": ratio, "coordinate_transformation_mode": mapping}
        yield net.RoiAlign(
            x, boxes, net.input([("regions", 5)], "int64", values=images), **bins, **options
        )
    rois = net.input([("regions", 5), 5], values=np.column_stack([images, corners]))
    yield net.MaxRoiPool(x, rois, pooled_shape=[3, 2], spatial_scale=0.5)


@family(opset=22)
def sliding_blocks(net):
    yield net.Col2Im(net.input([("n", 2), 2 * 6, 3 * 21]), [4, 20], [3, 2], pads=[1, 2, 0, 0])
    image, steps = net.input([2], "int64", values=[7, 9]), {"strides": [2, 3], "dilations": [1, 2]}
    yield net.Col2Im(net.input([1, 4, 12]), image, [2, 2], pads=[1, 1, 1, 0], **steps)


@family(opset=22)
def affine_grids(net):
    yield net.AffineGrid(net.input([2, 2, 3]), net.input([4], "int64", values=[2, 3, 5, 19]))
    yield net.AffineGrid(net.input([1, 3, 4]), [1, 1, 2, 1, 5], align_corners=1)


@family(opset=23)
def rotary_embedding(net):
    places = net.input([2, ("steps", 3)], "int64", values=[0, 1, 2, 6, 5, 4])
    x, w = net.input([2, 2, ("steps", 3), 40]), net.weights
    yield net.RotaryEmbedding(x, w(7, 20), w(7, 20), places)
    yield net.RotaryEmbedding(x, w(7, 18), w(7, 18), places, interleaved=1, rotary_embedding_dim=36)
    yield net.RotaryEmbedding(net.input([2, 3, 16]), w(2, 3, 4), w(2, 3, 4), num_heads=2)


@family()
def gathering_elements(net):
    x = net.input([3, ("a", 5), ("b", 19)])
    for axis, shape in ((2, (3, 4, 37)), (1, (2, 7, 19)), (2, (3, 5, 2))):
        places = net.input(shape, "int64", values=net.random.integers(-5, 5, shape))
        yield net.GatherElements(x, places, axis=axis)
    picks = net.input([("picks", 21)], "int32", values=net.random.integers(-9, 9, 21))
    for dtype in ("float32", "int64", "uint8", "bool"):
        yield net.Gather(net.input([2, 9], dtype), picks, axis=1)
    for few in ([7, -1], [0, 3, 3, 8, -9, 1]):
        yield net.Gather(net.input([("rows", 70), 9]), few, axis=1)


@family()
def short_strides(net):
    """Rows of 2 to 4 elements are interleaved, and steps of up to 4 are shuffled out of vectors."""
    for width, dtype in ((2, "float32"), (3, "uint8"), (4, "int64"), (3, "bool")):
        yield net.Transpose(net.input([width, ("long", 37)], dtype))
        yield net.Transpose(net.input([("long", 37), width], dtype))
    yield net.Relu(net.Mul(net.Neg(net.input([("long", 37), 3])), net.weights(3)))
    yield from (
        net.Slice(net.input([70]), [start], [end], [0], [step])
        for start, end, step in ((1, END, 4), (END, -END, -1), (END, -END, -3))
    )
    x = net.input([("n", 2), 8, 2, 18])
    yield from (net.DepthToSpace(x, blocksize=2, mode=mode) for mode in ("DCR", "CRD"))
    yield net.SpaceToDepth(x, blocksize=2)
    yield net.Resize(x, "", [1.0, 1.0, 2.0, 3.0])


@family()
def reductions(net):
    x = net.input([3, ("a", 5), 2, ("b", 37)])
    yield net.ReduceSum(x, [1, 3])
    yield net.ReduceMean(x, [0, 2], keepdims=0)
    yield net.ReduceMax(x, [-1])
    yield net.ReduceMin(x, keepdims=0)
    yield net.ReduceSum(x, noop_with_empty_axes=1)
    yield net.ReduceMax(net.input([4, 21], "int32"), [1])
    yield net.ReduceSum(net.input([4, 21], "int64"), [0])
    # The formula before each is fused into it, and must not be applied to the unused lanes.
    yield net.ReduceSum(net.Exp(net.input([3, ("long", 150)])), [1])
    yield net.ReduceMin(net.Abs(x), [3])
    yield net.ReduceSum(net.input([2, 3, 128]), [1])
    yield net.ReduceMean(net.Cast(net.input([5, 19], "int8"), to=TensorProto.FLOAT), [0])


@family()
def normalisation(net):
    x, w = net.input([2, 5, ("width", 37)]), net.weights
    yield net.Softmax(x)
    yield net.Softmax(net.Mul(x, 100.0), axis=1)
    yield net.LogSoftmax(net.Mul(x, 100.0), axis=1)
    yield net.LayerNormalization(x, w(37), w(37), epsilon=0.1)
    yield net.LayerNormalization(net.input([3, 4, 8]), w(4, 8), axis=1)
    yield net.BatchNormalization(x, w(5), w(5), w(5), w(5) ** 2, epsilon=0.01)
    masked = [[0, -np.inf, 1], [-3.4e38] * 3]
    yield net.Softmax(net.input([2, 3], values=masked))


@family(opset=20)
def activations(net):
    x = net.input([3, ("width", 37)])
    for name in [
        "Relu",
        "Sigmoid",
        "Tanh",
        "Erf",
        "Exp",
        "Gelu",
        "HardSwish",
        "Floor",
        "Ceil",
        "Neg",
    ]:
        yield getattr(net, name)(x)
    yield net.Gelu(x, approximate="tanh")
    yield net.HardSigmoid(net.LeakyRelu(x, alpha=0.3), alpha=0.4, beta=0.6)
    yield net.Pow(net.Sqrt(net.Abs(x)), net.Log(net.Reciprocal(net.Abs(x))))
    yield net.Clip(net.Pow(x, 3.0), "", net.input([]))


@family(opset=22)
def library_functions(net):
    x = net.input([3, ("width", 37)])
    for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atanh"):
        yield getattr(net, name)(net.Mul(net.Tanh(x), 0.9))
    for name in ("Atan", "Sinh", "Cosh", "Asinh", "Elu", "Celu", "Softplus", "Sign"):
        yield getattr(net, name)(x)
    yield net.Acosh(net.Add(net.Abs(x), 1.5))
    yield net.Round(net.input([37], values=np.arange(-18, 19) / 4))
    yield net.Mod(x, net.input([37]), fmod=1)


@family()
def remainders_and_bits(net):
    for dtype in ("int32", "int64"):
        a, b = net.input([2, 37], dtype), net.input([37], dtype, values=np.arange(37) * 2 - 31)
        yield from (net.Mod(a, b), net.Mod(a, b, fmod=1), net.BitwiseNot(a))
        yield from (net.BitwiseAnd(a, b), net.BitwiseOr(a, b), net.BitwiseXor(a, b))
    codes = net.input([37], "uint8", values=np.arange(37) * 7)
    counts = net.input([37], "uint8", values=np.arange(37) % 8)
    yield from (net.BitShift(codes, counts, direction=way) for way in ("LEFT", "RIGHT"))
    yield net.Xor(net.input([37], "bool"), net.input([2, 37], "bool"))


@family()
def running_sums(net):
    x = net.input([3, ("a", 5), ("b", 37)])
    yield net.CumSum(x, 1)
    yield net.CumSum(x, -1, exclusive=1, reverse=1)
    yield net.CumSum(net.input([4, 21], "int32"), 0, exclusive=1)
    yield net.CumSum(net.input([4, 21], "int64"), 1, reverse=1)


@family()
def ranking(net):
    """Rows of less than a vector, and of several blocks, with ties, zeros of both signs and NaN."""
    tied = net.random.choice([-np.inf, -2, -0.0, 0.0, 1, 1.5, np.inf, np.nan], (3, 300))
    x = net.input([("n", 3), ("width", 300)], values=tied)
    extremes = net.random.choice([-END - 1, -(2**40), 0, 2**32, 2**32 + 1, END], (2, 70))
    for largest in (0, 1):
        yield from net.TopK(x, [300], largest=largest, outputs=2)
        yield from net.TopK(
            net.input([2, 70], "int64", values=extremes), [66], largest=largest, outputs=2
        )
    yield from net.TopK(net.input([2, 1000]), [7], outputs=2)
    yield from net.TopK(net.input([5, 3], "int32"), [2], axis=0, outputs=2)
    yield from net.TopK(net.input([("none", 0), 9]), [2], outputs=2)


@family()
def scattering(net):
    """Places repeat, and the widths are of one element, a partial vector and several bands."""
    rows = net.input([("updates", 6), 1], "int64", values=[4, -1, 0, 4, 2, 0])
    spoilt = net.random.choice([np.nan, 1, 2, 3], (11, 19))
    for reduction in ("none", "add", "mul", "max", "min"):
        x, updates = (
            net.input([(f"of{len(v)}", len(v)), 19], values=v) for v in np.split(spoilt, [5])
        )
        yield net.ScatterND(x, rows, updates, reduction=reduction)
        places = net.input([2, 9], "int32", values=net.random.integers(-4, 4, (2, 9)))
        operands = net.input([3, 4], "int64"), places, net.input([2, 9], "int64")
        yield net.ScatterElements(*operands, axis=1, reduction=reduction)
    for dtype, width in (("float32", ("width", 300)), ("int8", 21), ("bool", 21)):
        x, updates = net.input([5, width], dtype), net.input([("updates", 6), width], dtype)
        yield net.ScatterND(x, rows, updates, reduction="add")
    yield net.ScatterND(
        net.input([5, 2]), net.input([("none", 0), 1], "int64"), net.input([("none", 0), 2])
    )


@family()
def suppression(net):
    """Scores are tied, and boxes are flipped, empty or NaN. Over a vector of them are kept."""
    corners = net.random.integers(0, 12, (2, 150, 4)).astype("float32")
    corners[0, 5] = np.nan
    boxes = net.input([("n", 2), ("boxes", 150), 4], values=corners)
    levels = net.random.choice([-np.inf, 0.25, 0.5, 0.75, 1], (2, 3, 150))
    scores = net.input([("n", 2), 3, ("boxes", 150)], values=levels)
    overlap = net.input([1], values=[0.3])
    yield net.NonMaxSuppression(boxes, scores, [END], overlap)
    yield net.NonMaxSuppression(boxes, scores, [5], [0.0], [0.25], center_point_box=1)
    spoilt = net.Where(net.Equal(scores, 0.75), np.nan, scores)
    yield net.NonMaxSuppression(boxes, spoilt, net.input([1], "int64", values=[40]), overlap, [0.3])
    yield net.NonMaxSuppression(boxes, scores, [-1])
    none = net.input([1, ("none", 0), 4]), net.input([1, 2, ("none", 0)])
    yield net.NonMaxSuppression(*none, [3], overlap)


@family()
def resampling(net):
    x = picture(net, 3, 4, 5)
    yield net.Resize(x, "", [1.0, 1.0, 2.0, 1.5])
    yield net.Resize(x, "", [1.0, 1.0, 0.5, 2.0], mode="linear")
    yield net.ConvTranspose(x, net.weights(3, 5, 3, 2), strides=[2, 3], pads=[1, 0, 0, 1])
    yield net.Pad(x, [0, 0, 2, 0, 0, 0, 0, 3], mode="reflect")


@family()
def broadcasting(net):
    x = net.input([2, ("a", 3), ("b", 37)])
    yield net.Sub(x, net.input([("a", 3), 1]))
    yield net.Div(net.input([4, 1, 1, 1]), x)
    # Different names broadcast too, when one of them turns out to be 1.
    yield net.Mul(x, net.input([("c", 1), ("d", 1)]))
    yield net.Max(x, net.input([("e", 37)]), 0.5)
    yield net.Add(net.input([]), [[1.0]])
    yield net.Sum(net.input([40, 3]), net.weights(3), net.weights(40, 1))
    yield net.Min(net.input([5000]), 0.0)


@family()
def integers_and_logic(net):
    a, b = net.input([37], "int64"), net.input([37], "int64", values=np.arange(37) * 2 - 31)
    small, flags = net.input([37], "int32"), net.input([2, 37], "bool")
    yield net.Div(a, b)
    yield net.Add(net.Mul(a, 2**40), net.Abs(b))
    yield net.Where(net.And(net.Less(a, b), net.Not(flags)), a, net.Neg(b))
    yield net.Or(
        net.GreaterOrEqual(net.Cast(small, to=TensorProto.INT64), a), net.Equal(flags, True)
    )
    yield net.Cast(net.Mul(net.input([37]), 9.0), to=TensorProto.INT32)
    yield net.Cast(net.Cast(small, to=TensorProto.BOOL), to=TensorProto.FLOAT)


@family()
def movement(net):
    x = net.input([2, ("a", 5), 3, ("b", 19)])
    yield net.Transpose(x, perm=[3, 0, 2, 1])
    yield net.Transpose(net.input([3, 21], "bool"))
    for dtype in ("float32", "int8"):
        yield net.Transpose(net.input([2, 35, 3, 18], dtype), perm=[3, 2, 0, 1])
    yield net.Transpose(net.input([2, 32, ("b", 19)]), perm=[0, 2, 1])
    yield net.Slice(x, [1, -2], [END, -END], [1, 3], [2, -3])
    yield net.Slice(x, [-100], [-1], [-1])
    yield net.Concat(x, net.input([2, ("c", 4), 3, ("b", 19)]), x, axis=1)
    yield net.Concat(net.input([9, 1], "int64"), net.input([9, 2], "int64"), axis=-1)
    yield from net.Split(x, axis=3, num_outputs=3, outputs=3)
    yield net.Pad(x, [0, 1, 0, 2, 1, 0, 0, -3], 1.5)
    yield net.Pad(net.input([2, 4100], "int32"), [1, 2047, 0, 5])
    yield net.Expand(net.input([3, 1]), [2, 1, 21])
    yield net.Gather(x, net.input([2, 2], "int32", values=[0, -1, 4, -5]), axis=1)
    yield net.Gather(x, 18, axis=3)
    yield net.Flatten(net.Squeeze(net.Unsqueeze(x, [0, -1]), [0]), axis=2)


@family()
def shape_arithmetic(net):
    x = net.input([("n", 2), ("length", 6), 4])
    shape = net.Shape(x)
    length = net.Gather(shape, [1])
    yield shape
    yield net.Reshape(x, net.Concat([0], net.Div(length, 2), [-1], axis=0))
    yield net.Slice(net.weights(50), [0], length)
    yield net.Div(x, net.Cast(net.Size(x), to=TensorProto.FLOAT))
    yield net.ConstantOfShape(length, value=numpy_helper.from_array(np.array([7], "int32")))
    target = net.Concat([-1], length, axis=0)
    yield net.Expand(net.input([3, 1]), net.Where(net.Equal(target, -1), 1, target))
    smaller = net.Slice(x, [1], [END], [1])
    rest = net.Sub(
        net.Shape(net.MaxPool(net.Transpose(smaller, perm=[0, 2, 1]), kernel_shape=[3])), 0
    )
    yield net.Slice(x, [0, 0, 0], net.Div(net.Sub(rest, [0, 7, 1]), 2))
    yield net.Expand(1.0, net.Where(net.Equal(rest, -1), 1, rest))


@family()
def empty_tensors(net):
    x = net.input([("n", 0), 5])
    yield net.Relu(net.MatMul(x, net.weights(5, 3)))
    yield net.MatMul(net.Transpose(x), x)
    yield net.Softmax(x)
    yield net.ReduceSum(x, [0])
    yield net.Concat(x, net.input([2, 5]), axis=0)
    yield net.Gather(net.input([3, 2]), net.input([0], "int64"))
    yield net.Conv(net.input([("n", 0), 2, 4, 4]), net.weights(3, 2, 3, 3), pads=[1] * 4)


@family(opset=9)
def older_opsets(net):
    x = net.input([2, 3, 4])
    yield net.Softmax(x)
    yield net.Clip(x, min=-0.5)
    yield net.Slice(x, starts=[1], ends=[3], axes=[2])
    yield net.Pad(net.Dropout(x, ratio=0.3, outputs=2)[0], pads=[0, 1, 0, 0, 0, 2], value=2.0)
    yield net.Squeeze(net.ReduceSum(net.Unsqueeze(x, axes=[1]), axes=[2]))
    yield from net.Split(x, axis=2, split=[1, 3], outputs=2)


@family(opset=17)
def long_rows(net):
    """Around the lengths at which a GPU's team of items takes a second turn."""
    for width in (32, 131, ("open", 3), ("wide", 260)):
        x = net.input([2, width])
        extent = net.feed[x].shape[1]
        yield net.Softmax(net.Neg(x))
        yield net.LogSoftmax(x)
        yield net.ReduceMax(net.Cast(x, to=7), axes=[1])
        yield net.ReduceMean(net.Abs(x))
        if isinstance(width, int):
            yield net.LayerNormalization(net.Exp(x), net.weights(extent))


@family(opset=19)
def quantized(net):
    """The scales are powers of two, so that every engine must give the same codes."""

    def codes(dtype, *shape):  # small enough that ONNX Runtime's 16-bit pairs cannot saturate
        return net.random.integers(-60 * (dtype == "int8"), 60, shape).astype(dtype)

    def at(scale, zero, dtype="uint8"):
        return np.array(scale, "float32"), np.array(zero, dtype)

    ties = net.input([2, 3, 5], values=np.arange(-15, 15) * 10.25)
    per_channel = at([0.5, 1, 2], [-3, 0, 100], "int8")
    yield net.QuantizeLinear(ties, *at(0.5, 101))
    yield net.QuantizeLinear(ties, np.array(0.5, "float32"))
    yield net.DequantizeLinear(net.QuantizeLinear(ties, *per_channel), *per_channel)
    yield net.DequantizeLinear(net.input([4], "int32"), np.array(0.25, "float32"))

    x = net.input([("n", 2), 4, 5, 6], "uint8", values=codes("uint8", 2, 4, 5, 6) * 4)
    bias, slices = codes("int8", 6).astype("int32") * 50, at(2.0 ** -np.arange(6), [0] * 6, "int8")
    given, result = (x, *at(0.5, 120)), at(64, 128)
    yield net.QLinearConv(*given, codes("int8", 6, 4, 3, 3), *slices, *result, bias, pads=[1] * 4)
    yield net.QLinearConv(*given, codes("uint8", 4, 1, 3, 3), *at(1, 30), *result, group=4)
    weights = net.input([3, 4, 1, 2], "int8", values=codes("int8", 3, 4, 1, 2))
    yield net.QLinearConv(*given, weights, *at(1, 5, "int8"), *result, strides=[2, 1])
    yield net.QLinearMatMul(*given, codes("int8", 6, 3), *at(1, -2, "int8"), *result)
    yield net.QLinearMatMul(*given, codes("uint8", 6, 3), *at([1, 2, 1], [9, 30, 0]), *result)
    for dtype, zero in (("uint8", 128), ("int8", 0)):  # on cpu, through a table
        every = net.input([("codes", 259)], dtype, values=np.arange(259))
        yield net.Tanh(net.DequantizeLinear(every, *at(2**-5, zero, dtype)))
    # No sum is a tie, since ONNX Runtime's QLinearAdd rounds those one way on x86 and one on Arm.
    other = 2 * codes("uint8", 6), *at(1, 7)
    for operator in (net.QLinearAdd, net.QLinearMul):
        yield operator(*given, *other, *at(4, 100), domain="com.microsoft")


def check(name, engine, **options):
    opset, build = FAMILIES[name]
    net = Net(opset)
    model = net.model(*build(net))
    outputs = engine.load(model, fallback=False, **options).run(net.feed)
    assert_matches(outputs, peer(model, net.feed))


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name, any_tiling):
    check(name, any_tiling)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_without_passes(name, cpu):
    check(name, cpu, optimize=False)


def has_a_compiler(device):
    try:
        return cl.Program(cl.Context([device]), "kernel void empty() {}").build().num_kernels == 1
    except cl.RuntimeError:
        return False


def test_every_opencl_device_computes_or_names_its_drivers_fault(opencl):
    for name in opencl:
        if not has_a_compiler(platforms.list_devices()[name]):
            with pytest.raises(fe.DeviceError, match="cannot compile even an empty kernel"):
                fe.Engine([name])
            continue
        with fe.Engine([name]) as engine:
            check("activations", engine)
            check("integers_and_logic", engine)
