"""Each rewrite happens where it is valid, and only there. ONNX Runtime checks every result."""

import math

import numpy as np
import pytest
from onnx import TensorProto

import flowengine as fe
from flowengine.importers import read_graph
from flowengine.loading import prepare_graph
from flowengine.options import LoadOptions
from flowengine.passes import run_passes
from tests.support.nets import Net, assert_matches, ops_of, peer


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def optimised(cpu, net):
    def check(*outputs, tolerance=1e-5):
        source = net.model(*outputs)
        model = cpu.load(source)
        assert_matches(model.run(net.feed), peer(source, net.feed), tolerance)
        return [op for op in ops_of(model, net.feed) if op != "reshape"]

    return check


def conv(net, x):
    return net.Conv(x, net.weights(4, 4, 3, 3), pads=[1] * 4)


def batch_norm(net, x):
    w = net.weights
    return net.BatchNormalization(x, w(4), w(4), w(4), w(4) ** 2)


def test_constants_shapes_and_dead_nodes_leave_nothing_to_run(net, optimised):
    x = net.input([("n", 3), 4])
    net.Exp(x)
    shape = net.Concat(net.Gather(net.Shape(x), [0]), [2, 2], axis=0)
    assert optimised(net.Add(net.Reshape(x, shape), net.Sqrt(net.Abs(net.weights(2))))) == ["add"]


def test_duplicates_merge_but_different_constants_do_not(net, optimised):
    x = net.input([3, 4])
    outputs = [net.Softmax(net.Mul(x, factor)) for factor in (2.0, 2.0, 3.0)]
    assert optimised(*outputs) == ["mul", "softmax"] * 2


def test_a_residual_block_is_two_convolutions_in_one_layout(net, optimised):
    x = net.Relu(net.MaxPool(net.input([1, 4, 7, 7]), kernel_shape=[2, 2]))
    y = net.Relu(batch_norm(net, conv(net, net.Pad(x, [0] * 8))))
    y = net.Relu(net.Add(batch_norm(net, conv(net, y)), x))
    assert optimised(y) == ["transpose", "max_pool", "conv", "conv", "transpose"]


@pytest.mark.parametrize(
    "shape, is_view", [([2, 1, 7, 5], True), ([2, 4, 1, 1], True), ([5], True), ([4, 7, 1], False)]
)
def test_a_mask_or_a_scale_between_convolutions_keeps_their_layout(net, optimised, shape, is_view):
    y = conv(net, net.Mul(net.input(shape), conv(net, net.input([2, 4, 7, 5]))))
    between = [] if is_view else ["transpose", "mul"]
    assert optimised(y) == ["conv", *between, "conv", "transpose"]


def test_a_filled_operand_is_never_made_unless_it_gives_the_shape(net, optimised):
    x, row = net.input([("n", 3), 4]), net.input([4])
    filled = net.Expand(2.5, net.Shape(x))
    assert optimised(net.Sub(filled, x)) == ["sub"]
    assert optimised(net.Sub(filled, row)) == ["broadcast", "sub"]


@pytest.mark.parametrize("channels, side, pools", [(16, 3, 1), (16, 9, 2), (3, 3, 2)])
def test_a_pool_goes_by_axes_if_it_is_large_or_has_few_channels(
    net, optimised, channels, side, pools
):
    y = net.MaxPool(net.input([1, channels, 10, 10]), kernel_shape=[side, side])
    assert optimised(y).count("max_pool") == pools


def test_only_a_resize_between_convolutions_is_channels_last(net, optimised):
    x, scales = net.input([1, 4, 5, 5]), [1.0, 1.0, 2.0, 2.0]
    assert optimised(net.Resize(x, "", scales, mode="linear")) == ["blend"] * 2
    between = conv(net, net.Resize(conv(net, x), "", scales))
    assert optimised(between) == ["conv", "gather", "gather", "conv", "transpose"]


@pytest.mark.parametrize("shape, copies", [((2, 3, 4, 5), 1), ((6, 2, 2, 5), 1), ((4, 3, 2, 5), 2)])
def test_transposes_merge_across_a_reshape_that_only_splits_axes(net, optimised, shape, copies):
    reshaped = net.Reshape(net.Transpose(net.input([5, 6, 4]), perm=[1, 2, 0]), shape)
    assert len(optimised(net.Transpose(reshaped, perm=[1, 0, 3, 2]))) == copies


def test_a_reduction_computes_the_terms_that_only_it_reads(net, optimised):
    x = net.input([3, 4])
    assert optimised(net.ReduceSum(net.Mul(x, x), [1])) == ["reduce_sum"]
    shared = net.Exp(x)
    assert optimised(net.ReduceSum(shared, [1]), shared) == ["exp", "reduce_sum"]


def test_batch_norm_goes_into_the_weights(net):
    source = net.model(batch_norm(net, conv(net, net.input([1, 4, 5, 5]))))
    [workload] = [
        w for w in run_passes(fe.read_graph(source), True).workloads if w.op.name == "conv"
    ][-1:]
    assert workload.op.epilogue is None
    assert workload.sources == ("conv0", "batchnormalization1")


@pytest.mark.parametrize("fill, folds", [(0.0, True), (1.0, False)])
def test_only_zero_padding_folds_into_a_convolution(net, optimised, fill, folds):
    padded = net.Pad(conv(net, net.input([1, 4, 5, 5])), [0, 0, 1, 2, 0, 0, 0, 1], fill)
    assert ("pad" not in optimised(conv(net, padded))) == folds


def test_a_tensor_with_another_reader_is_not_fused_away(net, optimised):
    y = net.MatMul(net.input([3, 4]), net.weights(4, 4))
    assert optimised(y, net.Relu(y)) == ["matmul", "max"]


def test_folding_leaves_shared_weights_alone(net, optimised):
    x, shared = net.input([1, 4, 5, 5]), net.Identity(net.weights(4, 4, 1, 1))
    assert (
        optimised(batch_norm(net, net.Conv(x, shared)), net.Conv(net.Neg(x), shared)).count("conv")
        == 2
    )


def test_a_full_size_constant_is_no_bias(net, optimised):
    y = net.Mul(conv(net, net.input([1, 4, 4, 4])), net.weights(4))  # along the width
    assert optimised(net.Add(y, net.weights(1, 4, 4, 4))) == ["conv", "transpose"]


def test_a_broadcast_that_raises_the_rank_stays_out_of_the_epilogue(net, optimised):
    y = net.MatMul(net.input([3, 4]), net.weights(4, 4))
    assert optimised(net.Add(y, net.weights(1, 1, 1))) == ["matmul", "add"]


def test_a_lossy_pair_of_casts_still_rounds(net, optimised):
    x = net.Cast(net.Mul(net.input([9]), 5.0), to=TensorProto.INT32)
    assert optimised(net.Cast(x, to=TensorProto.FLOAT)) == ["elementwise"]


def test_a_diamond_becomes_one_epilogue(net, optimised):
    y = net.Add(net.MatMul(net.input([3, 4]), net.weights(4, 4)), net.weights(4))
    assert optimised(net.Mul(y, net.Sigmoid(y))) == ["matmul"]


def test_a_reversing_slice_is_no_identity(net, optimised):
    assert optimised(net.Slice(net.input([5]), [-1], [-99], [0], [-1])) == ["slice"]


@pytest.mark.parametrize("root, expected", [(math.sqrt(2), "gelu"), (1.4, "elementwise")])
@pytest.mark.parametrize("order", ["xgh", "xhg", "ghx"])
def test_gelu_is_recognised_in_any_order(net, optimised, order, root, expected):
    x = net.input([3, 20])
    factors = {"x": x, "h": 0.5, "g": net.Add(net.Erf(net.Div(x, root)), 1.0)}
    a, b, c = map(factors.get, order)
    assert optimised(net.Mul(c, net.Mul(a, b))) == [expected]


@pytest.mark.parametrize("top, divides", [(6.0, False), (5.0, True)])
def test_hard_swish_needs_no_division(net, optimised, top, divides):
    x = net.input([3, 20], values=np.linspace(-7, 7, 60))
    y = net.Div(net.Mul(net.Clip(net.Add(x, 3.0), 0.0, top), x), 6.0)
    assert optimised(y, tolerance=2e-7) == ["elementwise"]
    [workload] = prepare_graph(read_graph(net.model(y)), LoadOptions("ordered"), []).graph.workloads
    assert ("div" in workload.op.formula.functions) == divides


@pytest.mark.parametrize(
    "shape, is_hoisted", [((4, 1, 1), True), ((), True), ((14,), False), ((4, 10, 14), False)]
)
def test_work_for_each_channel_joins_a_transposed_convolution(net, optimised, shape, is_hoisted):
    x = net.input([("n", 2), 6, 5, 7])
    y = net.ConvTranspose(x, net.weights(6, 4, 2, 2), strides=[2, 2])
    y = net.Relu(net.Mul(batch_norm(net, y), np.asarray(net.weights(*shape))))
    assert ("elementwise" not in optimised(y)) == is_hoisted


def test_work_for_each_channel_stays_after_a_shuffle_of_the_channels(net, optimised):
    groups = net.Reshape(conv(net, net.input([1, 4, 3, 3])), np.array([1, 2, 2, 9]))
    y = net.Relu(net.Mul(net.Transpose(groups, perm=[0, 3, 2, 1]), net.weights(2)))
    assert "elementwise" in optimised(y)


@pytest.mark.parametrize("axis, recognised", [(-1, True), (0, False)])
def test_layer_norm_is_recognised_along_the_last_axis(net, optimised, axis, recognised):
    x = net.input([("n", 3), 20])
    centred = net.Sub(x, net.ReduceMean(x, axes=[axis]))
    variance = net.ReduceMean(net.Pow(centred, 2.0), axes=[axis])
    y = net.Div(centred, net.Sqrt(net.Add(variance, 0.01)))
    y = net.Add(net.Mul(y, net.weights(20)), net.weights(20))
    assert (optimised(y) == ["layer_norm"]) == recognised


def test_a_type_without_kernels_does_not_drag_its_producer_along(cpu, net):
    y = net.MatMul(net.input([3, 4]), np.eye(4, dtype="float32"))
    model = cpu.load(net.model(net.Cast(y, to=TensorProto.DOUBLE)))
    assert [w["device"] for w in model.plan().to_dict()["workloads"]] == ["cpu", "reference"]
