"""Hand-made tree ensembles against ONNX Runtime, for what exporters do not write."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.classical import ON_EVERY_DEVICE, assert_same, check, floats, one_node, peer, run

MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
NUMBERS = [-np.inf, -1, -0.0, 0, 1e-42, 0.5, 1, 2, np.inf, np.nan]


def rows(count=70, dtype="float32"):
    choices = NUMBERS if np.dtype(dtype).kind == "f" else [-1, 0, 1, 2]
    return np.random.default_rng(1).choice(choices, (count, 3)).astype(dtype)


def forest(prefix="target", trees=11, targets=3, scale=1.0):
    """Random trees of every mode, whose ids have gaps, with leaves that skip some targets."""
    random, nodes, weights = np.random.default_rng(0), [], []

    def grow(tree, depth):
        number = len(nodes)
        node = [tree, number, 0, "LEAF", 0.0, 0, 0, 0]
        nodes.append(node)
        if depth and random.random() < 0.85:
            node[2:5] = int(random.integers(3)), str(random.choice(MODES)), random.choice(NUMBERS)
            node[5:] = grow(tree, depth - 1), grow(tree, depth - 1), int(random.integers(2))
        else:
            for target in random.choice(targets, min(targets, 2), replace=False).tolist():
                weights.append((tree, number, target, scale * random.random()))
        return number

    for tree in range(trees):
        grow(2 * tree, 4)
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in [*names.split(), "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*weights, strict=True)]
    return dict(zip(names, map(list, columns), strict=True))


def stump(prefix, weights):
    """Feature 0 up to 0.5 leads to leaf 1, and else to leaf 2. A weight is (leaf, target, size)."""
    leaves, targets, sizes = map(list, zip(*weights, strict=True))
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.5, 0.0, 0.0],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        f"{prefix}_treeids": [0] * len(leaves),
        f"{prefix}_nodeids": leaves,
        f"{prefix}_ids": targets,
        f"{prefix}_weights": sizes,
    }


def test_every_mode_on_every_tiling(any_tiling):
    check(any_tiling, "TreeEnsembleRegressor", rows(), n_targets=37, **forest(targets=37))


@pytest.mark.parametrize("aggregate", ["AVERAGE", "MIN", "MAX"])
@ON_EVERY_DEVICE
def test_aggregates(engine, aggregate):
    """A target that gets no weight keeps its base value, which ONNX Runtime would drop."""
    trees, base = forest(trees=3, targets=5, scale=-1), [1.0, 2, 3, 4, 5]
    options = {"n_targets": 5, "aggregate_function": aggregate, **trees}
    [expected] = peer(*one_node("TreeEnsembleRegressor", rows(), **options)).values()
    [found] = run(engine, "TreeEnsembleRegressor", rows(), base_values=base, **options)
    assert (expected == 0).any()
    assert_same({"y": found}, {"y": expected + floats(*base)})


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 4])
def test_transforms(cpu, transform, targets):
    trees = forest(trees=2, targets=targets, scale=0.5)
    check(
        cpu, "TreeEnsembleRegressor", rows(), n_targets=targets, post_transform=transform, **trees
    )


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_a_class_without_a_weight_is_not_the_label(cpu, dtype):
    trees, labels = forest("class", trees=2, targets=4, scale=-1), ["a", "b", "c", "d"]
    check(cpu, "TreeEnsembleClassifier", rows(dtype=dtype), classlabels_strings=labels, **trees)


def test_doubles_are_compared_as_doubles(cpu):
    tree = stump("target", [(1, 0, 1.0), (2, 0, 2.0)])
    tree |= {"nodes_values": None, "nodes_values_as_tensor": np.array([0.1, 0, 0])}
    check(cpu, "TreeEnsembleRegressor", np.array([[0.1], [0.1 + 1e-12]]), n_targets=1, **tree)


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("low", [0.2, -0.2])
@pytest.mark.parametrize(("column", "base"), [(0, None), (0, [0.25]), (1, None)])
def test_two_classes_with_one_score(cpu, transform, low, column, base):
    tree = stump("class", [(1, column, low), (2, column, 0.7)])
    options = {"classlabels_int64s": [5, 7], "post_transform": transform, "base_values": base}
    check(cpu, "TreeEnsembleClassifier", floats([0], [1]), **options, **tree)


def test_two_classes_with_a_score_each_give_the_better(cpu):
    tree = stump("class", [(1, 0, 0.75), (1, 1, 0.25), (2, 0, 0.125), (2, 1, 0.875)])
    x = floats([0], [1])
    labels, scores = run(cpu, "TreeEnsembleClassifier", x, classlabels_int64s=[5, 7], **tree)
    assert (labels.tolist(), scores.tolist()) == ([5, 7], [[0.75, 0.25], [0.125, 0.875]])


def by_position(dtype="float32"):
    """The first tree tests two sets, and the second is one threshold."""
    return {
        "version": 5,
        "n_targets": 2,
        "tree_roots": [0, 2],
        "nodes_modes": np.array([6, 6, 1], np.uint8),
        "nodes_featureids": [0, 1, 2],
        "nodes_splits": np.array([0, 0, 1], dtype),
        "nodes_truenodeids": [0, 1, 3],
        "nodes_trueleafs": [1, 1, 1],
        "nodes_falsenodeids": [1, 2, 4],
        "nodes_falseleafs": [0, 1, 1],
        "nodes_missing_value_tracks_true": [0, 1, 1],
        "membership_values": np.array([2, 5, 7, 0, 9, np.nan, 1, np.nan], dtype),
        "leaf_targetids": [0, 1, 0, 1, 0],
        "leaf_weights": np.array([0.1, 0.2, 0.3, 0.4, 0.5], dtype),
    }


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 4), (1, 1), (2, 2), (3, 3), (1, 0)])
def test_sets_and_codes(cpu, dtype, aggregate, transform):
    """ONNX Runtime has the standard's codes for SOFTMAX and LOGISTIC the other way round."""
    options = {"aggregate_function": aggregate, **by_position(dtype)}
    ours, theirs = (
        one_node("TreeEnsemble", rows(dtype=dtype), post_transform=code, **options)
        for code in (transform, {1: 2, 2: 1}.get(transform, transform))
    )
    assert_same(cpu.load(ours[0]).run(ours[1]), peer(*theirs))


@ON_EVERY_DEVICE
def test_a_tree_may_be_just_a_leaf(engine):
    leaf = {name: entries[1:2] for name, entries in stump("target", [(1, 0, 3.0)] * 2).items()}
    check(engine, "TreeEnsembleRegressor", rows(2), n_targets=1, **leaf)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "has a cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_LT", "LEAF"]}, "has a cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "tree 0 has no node 9"),
        ({"target_treeids": [0, 4]}, "tree 4 has no node 2"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_featureids": [3, 0, 0]}, "read 4 features, but the input has 3"),
        ({"nodes_featureids": [-1, 0, 0]}, "no feature -1"),
        ({"nodes_featureids": [2**32, 0, 0]}, "no feature"),
        ({"nodes_featureids": [0]}, "nodes_featureids must have 3 entries"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "unknown node mode 'BRANCH'"),
        ({"nodes_modes": None}, "at least one tree"),
        ({"nodes_values_as_tensor": floats(0, 0, 0)}, "not both"),
        ({"target_ids": [0, 1]}, "no target 1"),
        ({"n_targets": 0}, "targets cannot be 0"),
        ({"base_values": [1.0, 2.0]}, "base_values must have 1"),
        ({"aggregate_function": "MEDIAN"}, "aggregate_function must be one of"),
        ({"post_transform": "TANH"}, "post_transform must be one of"),
    ],
)
def test_invalid_trees(cpu, change, message):
    tree = stump("target", [(1, 0, 1.0), (2, 0, 2.0)]) | {"n_targets": 1} | change
    with pytest.raises(fe.ModelError, match=message):
        run(cpu, "TreeEnsembleRegressor", rows(), **tree)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_falseleafs": [0, 0, 1], "nodes_falsenodeids": [1, 0, 4]}, "has a cycle"),
        ({"tree_roots": [3]}, "no node 3"),
        ({"tree_roots": [-1]}, "negative"),
        ({"nodes_truenodeids": [0, 1, 5]}, "no leaf 5"),
        ({"membership_values": None}, "2 nodes test membership, but there are 0 sets"),
        ({"nodes_modes": np.array([7, 0, 0], np.uint8)}, "from 0 to 6"),
        ({"post_transform": -1}, "from 0 to 4"),
    ],
)
def test_invalid_trees_by_position(cpu, change, message):
    with pytest.raises(fe.ModelError, match=message):
        run(cpu, "TreeEnsemble", rows(), **by_position() | change)


def test_an_open_number_of_features_is_checked_in_each_run(cpu):
    model, _ = one_node("TreeEnsembleRegressor", rows(), n_targets=3, **forest())
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "features"
    loaded = cpu.load(model)
    assert loaded.run(rows())["y0"].shape == (70, 3)
    with pytest.raises(fe.InputError, match="read 3 features, but the input has 2"):
        loaded.run(rows()[:, :2])
