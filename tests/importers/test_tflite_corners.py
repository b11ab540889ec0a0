"""TFLite operators on data that LiteRT refuses too, damaged sparse tensors, and random numbers."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.tflite_cases import Maker, given, sparse
from tests.support.tflite_files import (
    Operand,
    Subgraph,
    assemble,
    constant,
    describe,
    litert,
    options,
    result,
    serialise,
)

M = Maker("float32")
HALF = constant(0.5, "float32")


@pytest.mark.parametrize(
    "kind, operands, table",
    [
        ("GATHER", [M.x(3), given([-1])], options("Gather")),
        ("GATHER_ND", [M.x(3, 2), given([[0, -1]])], None),
        ("EMBEDDING_LOOKUP", [given([-1]), M.x(3, 2)], None),
        ("SEGMENT_SUM", [M.x(2), given([1, 0])], None),
        ("UNSORTED_SEGMENT_SUM", [M.x(2), given([0, 2]), constant(2)], None),
        ("SLICE", [M.x(3), given([1]), given([-2])], None),
        ("SLICE", [M.x(3), given([2]), given([2])], None),
        ("PAD", [M.x(3), given([[-1, 0]])], None),
        ("FILL", [given([-1]), M.x()], None),
        ("STRIDED_SLICE", [M.x(3), given([0]), given([2]), given([0])], options("StridedSlice")),
    ],
)
def test_data_that_litert_refuses(engine, kind, operands, table):
    description, feed = describe(kind, operands, [M.y()], table)
    with pytest.raises(RuntimeError):
        litert(data := serialise(description), feed)
    model = engine.load(data)
    with pytest.raises(fe.InputError):
        model.run(feed)


def test_a_negative_constant_index():
    description, _ = describe("GATHER", [M.x(3), constant([-2])], [M.y()], options("Gather"))
    with pytest.raises(fe.ModelError, match="index -2 is negative"):
        fe.read_graph(serialise(description))


def test_an_input_whose_channel_axis_counts_from_the_end(cpu):
    x = Operand(np.int8([[1, 2], [3, 4]]), [0.5, 2], axis=-1)
    description, feed = describe("DEQUANTIZE", [x], [M.y()])
    assert cpu.load(serialise(description)).run(feed)["y0"].tolist() == [[0.5, 4], [1.5, 8]]


def test_a_shape_from_data_with_billions_of_axes():
    shape = Operand(np.int32([1]), fields={"shape": [2**31 - 1]})
    with pytest.raises(fe.ModelError, match="2147483647 sizes are too many"):
        fe.read_graph(serialise(describe("FILL", [shape, M.x()], [M.y()])[0]))


def test_suppression_with_room_for_no_box_writes_nothing(any_tiling):
    operands = [given([[0, 0, 1, 1]], "float32"), given([1], "float32"), given(0), HALF, HALF]
    description, feed = describe("NON_MAX_SUPPRESSION_V4", operands, [result("int32")] * 2)
    found = any_tiling.load(serialise(description)).run(feed)
    assert [each.tolist() for each in found.values()] == [[], 0]


def test_a_fused_tanh_which_litert_passes_over_is_refused():
    table = options("Add", fusedActivationFunction=4)
    description, feed = describe("ADD", [given([2], "float32")] * 2, [M.y()], table)
    assert litert(serialise(description), feed)["y0"] == 4
    with pytest.raises(fe.UnsupportedError, match="fused activation 4"):
        fe.read_graph(serialise(description))


@pytest.mark.parametrize("sigma", [0, 0.5])
def test_suppression_takes_an_empty_box_once_and_equal_scores_in_order(engine, sigma):
    boxes = given([[0, 0, 0, 0], [1, 1, 1, 1], [2, 2, 3, 3]], "float32")
    operands = [
        boxes,
        given([1, 1, 1], "float32"),
        constant(4),
        HALF,
        HALF,
        constant(sigma, "float32"),
    ]
    outputs = [result("int32"), M.y(), result("int32")]
    description, feed = describe("NON_MAX_SUPPRESSION_V5", operands, outputs)
    found = engine.load(serialise(description), fallback=bool(sigma)).run(feed)
    assert [each.tolist() for each in found.values()] == [[0, 1, 2, 0], [1, 1, 1, 0], 3]


def damaged(change):
    """Its rows are dense, and its columns compressed, in blocks of two."""
    weights = sparse(np.float32([[0, 0, 1, 2], [3, 4, 0, 0]]), (0, 1, 2), [1], [(1, 2)])
    change(weights.fields["sparsity"], weights.fields["sparsity"].dimMetadata)
    return serialise(describe("DENSIFY", [weights], [M.y()])[0])


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda s, levels: setattr(s, "traversalOrder", [0, 1, 1]), "take each of 3 axes once"),
        (lambda s, levels: levels.pop(), "take each of 3 axes once"),
        (lambda s, levels: setattr(s, "blockMap", [2]), "do not divide axis 2"),
        (lambda s, levels: setattr(levels[2], "denseSize", 3), "blocks of 3 do not divide"),
        (lambda s, levels: setattr(levels[2], "denseSize", 0), "blocks of 0 do not divide"),
        (lambda s, levels: setattr(levels[0], "denseSize", 2**30), "is for an axis of 2"),
        (lambda s, levels: setattr(levels[1], "format", 7), "a sparse format is unknown"),
        (lambda s, levels: setattr(levels[1], "arrayIndices", None), "lacks its segments or"),
        (lambda s, levels: setattr(levels[1].arrayIndices, "values", [2, 0]), "outside an axis"),
        (lambda s, levels: setattr(levels[1].arrayIndices, "values", [-1, 0]), "outside an axis"),
        (lambda s, levels: setattr(levels[1].arraySegments, "values", [0, 3, 2]), "its segments"),
        (lambda s, levels: setattr(levels[1].arraySegments, "values", [0, 2]), "its segments"),
        (lambda s, levels: setattr(levels[2], "denseSize", 1), "it has 4 elements, not 2"),
    ],
)
def test_damaged_sparsity(change, words):
    with pytest.raises(fe.ModelError, match=words):
        fe.read_graph(damaged(change))


def test_sparse_tensors_are_limited_together():
    weights = sparse(np.zeros((1, 4), "float32"), (0, 1), [1])
    weights.fields["shape"] = (1, 2**26)
    main = Subgraph()
    main.giving(*(main.one("DENSIFY", weights) for _ in range(5)))
    with pytest.raises(fe.UnsupportedError, match="the sparse tensors' dense size"):
        fe.read_graph(serialise(assemble(main)[0]))


def test_a_sparse_tensor_may_store_nothing(cpu):
    description, _ = describe(
        "DENSIFY", [sparse(np.zeros((2, 3), "float32"), (0, 1), [1])], [M.y()]
    )
    assert cpu.load(serialise(description)).run({})["y0"].tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    "kind, operands, dtype",
    [
        ("RANDOM_UNIFORM", [given([2, 5000])], "float32"),
        ("RANDOM_STANDARD_NORMAL", [constant([2, 5000])], "float32"),
        ("MULTINOMIAL", [given([[0, 1, 2], [3, 0, 0]], "float32"), constant(5000)], "int64"),
    ],
)
def test_random_numbers_have_litert_s_distribution(cpu, kind, operands, dtype):
    seeded, feed = describe(kind, operands, [result(dtype)], options("Random", seed=1, seed2=2))
    model, expected = cpu.load(serialise(seeded)), litert(serialise(seeded), feed)["y0"]
    found = model.run(feed)["y0"]
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    for statistic in np.mean, np.std:  # within four standard errors of their difference
        np.testing.assert_allclose(
            statistic(found, 1), statistic(expected, 1), 0, 0.08 * expected.std()
        )
    np.testing.assert_array_equal(model.run(feed)["y0"], found)
    unseeded = cpu.load(serialise(describe(kind, operands, [result(dtype)], options("Random"))[0]))
    assert (unseeded.run(feed)["y0"] != unseeded.run(feed)["y0"]).any()
