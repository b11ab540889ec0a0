"""Guards accept exactly the sizes that the type rules accept, and refuse others in their words."""

import itertools

import numpy as np
import pytest

import flowengine as fe
from flowengine.ops.blend import Blend
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.graph import Graph
from flowengine.ops.guard_table import GuardTable
from flowengine.ops.movement import Broadcast, Concat, Pad, Reshape, Slice
from flowengine.ops.ordering import Ranking, Scatter
from flowengine.ops.reductions import Pool
from flowengine.ops.shapes import Iota
from flowengine.ops.sizes import Size, evaluate
from flowengine.ops.window import Window
from flowengine.testing import assert_no_leaks
from tests.support.nets import Net, assert_matches, peer

A, B, C = map(Size.named, "abc")
GRID = [dict(zip("abc", each, strict=True)) for each in itertools.product(range(6), repeat=3)]


def window(kernel, stride=1, dilation=1, padding=(0, 0)):
    return Window((kernel,), (stride,), (dilation,), (padding,))


def pool(geometry):
    return Pool(None, "max", geometry, geometry.no_padding)


# An op, and its inputs' shapes. A dtype comes first in a shape that is not of floats.
RULES = {
    "broadcast": (Broadcast((B,)), [A]),
    "broadcast to a number": (Broadcast((3, B)), [A, 4]),
    "broadcast of a broadcast": (MatMul(None), [A, B, 2, 2], [B, C, 2, 2]),
    "reshape": (Reshape((C, 2)), [A, B]),
    "reshape into thirds": (Reshape((3, A * B // 3)), [A, B]),
    "reshape to what is left": (Reshape((C, A * 4 // C)), [A, 4]),
    "reshape to two negative extents": (Reshape((B - 3, C - 3)), [A]),
    "concat": (Concat(1), [A, 1], [B, C], [3, A]),
    "pad": (Pad(((B - 2, 4 - C),), 0.0), [A]),
    "slice": (Slice((B,), (2,), (C,)), [A]),
    "slice backwards": (Slice((B - 1,), (-2,), (C - 1,)), [A]),
    "slice by an open step": (Slice((1,), (B - 2,), (C,)), [A]),
    "matmul": (MatMul(None), [2, A], [B, C]),
    "matmul of turned operands": (MatMul(None, orders=((1, 0), (1, 0))), [A, B], [B, C]),
    "conv": (Conv(None, window(3, 2, 2, (1, 0)), 1), [1, A, B], [4, 3, C], [4]),
    "conv in groups": (Conv(None, window(1), 2), [1, 3, A], [B, 1, C], [B]),
    "conv with open padding": (
        Conv(None, window(4, padding=(B - 1, C)), 1),
        [1, A, 2],
        [4, 4, 2],
        [4],
    ),
    "pool": (pool(window(3, 2)), [B, A, C]),
    "pool that rounds up": (pool(window(4, 3).for_pooling((A,), True)), [1, A, 1]),
    "pool padded to the same": (pool(window(3, 2).padded_same((A,))), [1, A, 1]),
    "ranking": (Ranking(B - 1, True), [C, A]),
    "scatter": (Scatter("add"), [5, A], ["int64", B], [C, 3]),
    "blend": (Blend(0), [A], ["int32", 2, B], [2, B]),
    "iota": (Iota(A - B),),
}


def added(op, shapes):
    graph, inputs = Graph(), []
    for number, shape in enumerate(shapes):
        dtype, *dims = shape if isinstance(shape[0], str) else ["float32", *shape]
        inputs.append(graph.input(f"x{number}", dims, dtype))
    return graph.add(op, inputs, "node")


def shapes_at_fixed_sizes(op, shapes, sizes):
    """The results' shapes in a graph that has no named size, or None if that is refused."""
    fixed = [[n if isinstance(n, str) else evaluate(n, sizes) for n in shape] for shape in shapes]
    try:
        return [y.dims for y in added(op.bind(sizes), fixed).outputs]
    except fe.ModelError:
        return None


@pytest.mark.parametrize("name", RULES)
def test_guards_agree_with_the_type_rule(name):
    op, *shapes = RULES[name]
    workload = added(op, shapes)
    table, verdicts = GuardTable([workload]), set()
    for sizes in GRID:
        expected = shapes_at_fixed_sizes(op, shapes, sizes)
        verdicts.add(table.hold(sizes))
        assert table.hold(sizes) == (expected is not None), sizes
        if expected is None:
            with pytest.raises(fe.InputError, match="do not fit node 'node'"):
                table.check(sizes)
        else:
            table.check(sizes)
            assert [y.type.shape_at(sizes) for y in workload.outputs] == expected, sizes
    assert verdicts == {False, True}


def test_a_result_too_large_to_address_is_refused():
    table = GuardTable([added(Broadcast((A, B, C)), [[1]])])
    assert table.hold({"a": 2**29, "b": 2**29, "c": 1})
    for c in (0, 1, 2**40):  # an empty axis does not excuse the others
        with pytest.raises(fe.InputError, match="too large to address"):
            table.check({"a": 2**29, "b": 2**30, "c": c})


def test_the_first_node_that_does_not_fit_is_blamed():
    graph = Graph()
    x, y = graph.input("x", (A, B)), graph.input("y", (C, 2))
    for name in ("first", "same again"):
        graph.add(MatMul(None), [x, y], name)
    graph.add(Concat(0), [x, y], "last")
    for b, c, name in [(3, 4, "first"), (2, 4, "first"), (3, 3, "last")]:
        with pytest.raises(fe.InputError, match=f"node '{name}'"):
            GuardTable(graph.workloads).check({"a": 1, "b": b, "c": c})


# A node on x (1, 2, a) and y (b, c), sizes that fit, sizes that do not, and the error's words.
NODES = {
    "Add": (lambda x, y: ([x, y], {}), [(3, 2, 3), (1, 1, 4)], (3, 2, 4), "do not broadcast"),
    "Reshape": (lambda x, y: ([x, [3, -1]], {}), [(3, 1, 1), (6, 1, 1)], (4, 1, 1), "reshape"),
    "MatMul": (lambda x, y: ([x, y], {}), [(3, 3, 2), (5, 5, 1)], (3, 1, 2), "cannot multiply"),
    "Concat": (
        lambda x, y: ([y, np.ones((1, 3), "f")], {"axis": 0}),
        [(1, 2, 3), (1, 0, 3)],
        (1, 2, 1),
        r"cannot join float32\(2, 1\) and float32\(1, 3\)",
    ),
    "Conv": (
        lambda x, y: ([x, np.ones((4, 2, 3), "f")], {"dilations": [2]}),
        [(5, 1, 1), (9, 1, 1)],
        (4, 1, 1),
        "a window of 5 does not fit a padded extent of 4",
    ),
    "MaxPool": (
        lambda x, y: ([x], {"kernel_shape": [4], "strides": [2], "pads": [1, 0]}),
        [(3, 1, 1), (8, 1, 1)],
        (2, 1, 1),
        "a window of 4 does not fit a padded extent of 3",
    ),
    "Split": (
        lambda x, y: ([y, [2, 3]], {"outputs": 2}),
        [(1, 5, 1), (1, 5, 4)],
        (1, 4, 1),
        r"\(4, 1\) to \(5, 1\)",
    ),
}


@pytest.mark.parametrize("operator", NODES)
def test_a_run_names_the_node_that_its_sizes_do_not_fit(cpu, operator):
    build, fitting, unfit, words = NODES[operator]
    net = Net()
    operands, attributes = build(net.input([1, 2, ("a", 1)]), net.input([("b", 1), ("c", 1)]))
    results = getattr(net, operator)(*operands, name="picky", **attributes)
    source = net.model(*([results] if isinstance(results, str) else results))
    model = cpu.load(source)
    for sizes in fitting:
        feed, refused = (
            {"x0": net.weights(1, 2, a), "x1": net.weights(b, c)} for a, b, c in (sizes, unfit)
        )
        with assert_no_leaks(cpu), pytest.raises(fe.InputError, match=f"node 'picky.*{words}"):
            model.run(refused)
        assert_matches(model.run(feed), peer(source, feed))
