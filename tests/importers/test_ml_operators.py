"""Hand-made nodes of ai.onnx.ml, other than trees, against ONNX Runtime."""

import numpy as np
import pytest

import flowengine as fe
from tests.support.classical import (
    MICROSOFT,
    ON_EVERY_DEVICE,
    check,
    floats,
    ints,
    one_node,
    run,
    text,
)

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
X = floats([1, -2, 0], [0, 0, 0], [-3, -1, -2], [0.5, 7, 2])
SMALL = floats([0.1, 0.2, 0], [0, 0, 0.3], [0.3, 0.1, 0.2])  # scores stay between 0 and 1
WEIGHTS = [1.0, 0.5, 0, 0, 1, 0.25, 0.5, 0, 2]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def machine(classes, has_probabilities=False):
    pairs = classes * (classes - 1) // 2
    return {
        "classlabels_ints": list(range(10, 10 + classes)),
        "vectors_per_class": [2] * classes,
        "support_vectors": normal(2 * classes * 3).tolist(),
        "coefficients": normal((classes - 1) * 2 * classes).tolist(),
        "rho": normal(pairs).tolist(),
        "kernel_type": "RBF",
        "kernel_params": [0.3, 0.5, 2.0],
        "prob_a": (normal(pairs) - 2).tolist() if has_probabilities else None,
        "prob_b": normal(pairs).tolist() if has_probabilities else None,
    }


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_each_type_of_features(cpu, dtype):
    x = X.astype(dtype)
    check(cpu, "Scaler", x, offset=[1.0, 2, 3], scale=[0.5, 2, -1])
    check(cpu, "Scaler", x[0], offset=[1.5], scale=[3.0])
    check(cpu, "FeatureVectorizer", x, x, inputdimensions=[2, 5])
    check(cpu, "ArrayFeatureExtractor", x, ints([2, 0], [0, 1]))
    check(cpu, "ArrayFeatureExtractor", x[0], ints(1))
    for norm in ("MAX", "L1", "L2"):
        check(cpu, "Normalizer", x, norm=norm)
    labels = {"classlabels_strings": ["a", "b", "c"], "intercepts": [0.0, 1, 0]}
    check(cpu, "LinearClassifier", x, coefficients=WEIGHTS, **labels)
    check(cpu, "SVMClassifier", x, **machine(3))


@ON_EVERY_DEVICE
def test_imputing_and_binarizing(engine):
    gappy = np.where(X == 0, np.nan, X)
    check(engine, "Imputer", gappy, imputed_value_floats=[4.0, 5, 6], replaced_value_float=np.nan)
    check(engine, "Imputer", gappy, imputed_value_floats=[4.0], replaced_value_float=-2.0)
    check(
        engine,
        "Imputer",
        ints([2**60, 2**60 + 1]),
        imputed_value_int64s=[3],
        replaced_value_int64=2**60,
    )
    check(engine, "Binarizer", X, threshold=0.5)


def test_doubles_are_scaled_before_they_are_rounded(cpu):
    check(cpu, "Scaler", np.array([[1e6 + 1e-3]]), offset=[1e6], scale=[1e3])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(cpu, transform):
    options = {"post_transform": transform, "coefficients": WEIGHTS, "intercepts": [0.0] * 3}
    check(cpu, "LinearRegressor", SMALL, targets=3, **options)
    check(cpu, "LinearClassifier", SMALL, classlabels_ints=[4, 5, 6], **options)
    check(cpu, "LinearRegressor", SMALL[0], coefficients=WEIGHTS[:3], post_transform=transform)
    check(cpu, "SVMClassifier", X, post_transform=transform, **machine(2, has_probabilities=True))


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_two_classes_with_one_score(cpu, transform):
    options = {"coefficients": WEIGHTS[:3], "intercepts": [0.1], "classlabels_strings": ["n", "y"]}
    check(cpu, "LinearClassifier", X, post_transform=transform, **options)
    check(cpu, "SVMClassifier", X, post_transform=transform, **machine(2))


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_kernels(cpu, kernel):
    check(cpu, "SVMClassifier", X, **machine(4) | {"kernel_type": kernel})
    vectors = {"n_supports": 3, "support_vectors": WEIGHTS, "coefficients": [1.0, -2, 0.5]}
    options = {"kernel_type": kernel, "kernel_params": [0.3, -0.5, 5], "rho": [0.1], **vectors}
    check(cpu, "SVMRegressor", X, **options)
    check(cpu, "SVMRegressor", X, one_class=1, **options)


def test_machines_without_support_vectors_are_linear(cpu):
    options = {"rho": [0.5], "kernel_params": [0.0] * 3}
    check(cpu, "SVMRegressor", X, coefficients=WEIGHTS[:3], **options)
    check(cpu, "SVMClassifier", X, coefficients=WEIGHTS, classlabels_ints=[1, 2, 3], **options)


def test_coupling_more_classes_than_are_written_out(cpu):
    check(cpu, "SVMClassifier", X, **machine(34, has_probabilities=True))


def test_distances_on_every_tiling(any_tiling):
    check(any_tiling, "CDist", normal(7, 5), normal(37, 5), domain=MICROSOFT, metric="sqeuclidean")


def test_euclidean_distances_of_doubles(cpu):
    a, b = (normal(rows, 5).astype(np.float64) for rows in (2, 3))
    check(cpu, "CDist", a, b, domain=MICROSOFT, metric="euclidean")


def test_a_radial_kernel_keeps_the_digits_of_points_far_from_the_origin(cpu):
    options = machine(2)
    options["support_vectors"] = (normal(12) + 1e4).tolist()
    check(cpu, "SVMClassifier", X + 1e4, **options)


@pytest.mark.parametrize("count", [1, 2, 5, 64])
@ON_EVERY_DEVICE
def test_numbers_are_looked_up_in_kernels(engine, count):
    keys = np.random.default_rng(0).permutation(100)[:count] - 50
    options = {"keys_int64s": keys.tolist(), "values_strings": [f"#{key}" for key in keys]}
    x = np.arange(-60, 60).reshape(4, 30)
    check(engine, "LabelEncoder", x, **options)
    engine.load(one_node("LabelEncoder", x, **options)[0], fallback=False)


def test_label_encoders(cpu):
    words, numbers = text(["b", "", "é"], ["a", "z", "b"]), floats(1.5, np.nan, -0.0, 3, np.inf)
    for x in (words, ints(-1, 0, 2, 3)):
        check(cpu, "LabelEncoder", x, version=1, classes_strings=["a", "b", "é"])
        check(
            cpu, "CategoryMapper", x, cats_strings=["a", ""], cats_int64s=[2, -1], default_int64=9
        )
    check(cpu, "LabelEncoder", words, keys_strings=["a", "é"], values_floats=[1.5, 2])
    keys = {"version": 4, "keys_floats": [np.nan, 0, np.inf, 1.5]}
    check(cpu, "LabelEncoder", numbers, values_int64s=[1, 2, 3, 4], **keys)
    tensors = {
        "keys_tensor": np.array([0.1]),
        "values_tensor": text("a"),
        "default_tensor": text("?"),
    }
    check(cpu, "LabelEncoder", np.array([0.1, 0.1 + 1e-12]), version=4, **tensors)


def test_the_last_of_equal_keys_counts_as_the_standard_says(cpu):
    [y] = run(
        cpu, "LabelEncoder", ints(1), version=4, keys_int64s=[1, 2, 1], values_int64s=[4, 5, 6]
    )
    assert y.tolist() == [6]


@ON_EVERY_DEVICE
def test_one_hot(engine):
    check(engine, "OneHotEncoder", floats([1.5, -0.5], [np.nan, 9]), cats_int64s=[2, 0, 1])
    check(engine, "OneHotEncoder", text("b", "z"), cats_strings=["a", "b"])
    with pytest.raises(fe.InputError, match="unknown_category"):
        run(engine, "OneHotEncoder", ints(1, 3), cats_int64s=[1, 2], zeros=0)
    with pytest.raises(fe.InputError, match="'z' is not one of the categories"):
        run(engine, "OneHotEncoder", text("b", "z"), cats_strings=["a", "b"], zeros=0)


def test_dicts_of_text_values(cpu):
    """ONNX Runtime's Python interface cannot be given these."""
    [y] = run(cpu, "DictVectorizer", {7: "x", 1: "y"}, int64_vocabulary=[1, 2, 7])
    assert y.tolist() == [["y", "", "x"]]
    [y] = run(cpu, "CastMap", {2: "15", 0: "-2"}, cast_to="TO_INT64", map_form="SPARSE", max_map=4)
    assert y.tolist() == [[-2, 0, 15, 0]]
    [y] = run(cpu, "CastMap", {4: "b", 0: "a"}, cast_to="TO_STRING")
    assert y.tolist() == [["a", "b"]]


def test_dicts(cpu):
    check(cpu, "DictVectorizer", {"a": 2.5, "z": 1.0}, string_vocabulary=["b", "a"])
    for form in ("DENSE", "SPARSE"):
        for kind in ("TO_FLOAT", "TO_INT64"):
            check(cpu, "CastMap", {4: 1.5, 0: -2.0, 9: 3.0}, cast_to=kind, map_form=form, max_map=6)
    with pytest.raises(fe.InputError, match="must not be negative"):
        run(cpu, "CastMap", {-1: 1.0}, map_form="SPARSE")
    check(cpu, "ZipMap", X, classlabels_strings=["a", "b", "c"])
    check(cpu, "ZipMap", X[0], classlabels_int64s=[1, 5, 9])


@pytest.mark.parametrize(
    ("op", "x", "attributes", "message"),
    [
        ("Scaler", X, {"offset": [1.0, 2.0]}, "offset has 2 numbers"),
        ("Imputer", X, {}, "exactly one of imputed_value_floats"),
        ("Imputer", X, {"imputed_value_int64s": [1]}, "cannot be imputed"),
        ("Normalizer", X, {"norm": "L3"}, "norm must be one of"),
        ("FeatureVectorizer", X, {"inputdimensions": [1, 2]}, "a size for each of the 1"),
        ("LinearRegressor", X, {"coefficients": [1.0, 2.0]}, "takes 2 features"),
        ("LinearRegressor", X, {"coefficients": WEIGHTS, "targets": 2}, "a multiple of 2"),
        ("LinearRegressor", X, {"coefficients": WEIGHTS, "targets": 0}, "at least one target"),
        ("LinearRegressor", X[None], {"coefficients": WEIGHTS[:3]}, "a vector or a matrix"),
        ("LinearClassifier", X, {"coefficients": WEIGHTS}, "exactly one of classlabels_ints"),
        ("SVMClassifier", X, machine(3) | {"rho": [1.0]}, "rho must have 3"),
        ("SVMClassifier", X, machine(3) | {"prob_a": [1.0] * 3}, "prob_b must have 3"),
        ("SVMClassifier", X, machine(3) | {"vectors_per_class": [3, 3]}, "must have 3"),
        ("SVMClassifier", X, machine(2) | {"vectors_per_class": [5, -1]}, "negative"),
        ("SVMClassifier", X, machine(2) | {"kernel_type": "CUBIC"}, "kernel_type must be"),
        ("SVMRegressor", X, {"rho": [0.0], "n_supports": 2**40}, "support_vectors must have"),
        ("LabelEncoder", X, {"keys_int64s": [1], "values_int64s": [1]}, "keys are int64"),
        ("LabelEncoder", X, {"keys_floats": [1.0], "values_int64s": [1, 2]}, "1 keys and 2"),
        ("OneHotEncoder", text("a"), {"cats_int64s": [1]}, "keys are int64"),
        ("ZipMap", X, {"classlabels_int64s": [1, 2]}, "a column for each of 2"),
        ("DictVectorizer", X, {"int64_vocabulary": [1]}, "cannot be float32"),
        ("CastMap", {1: 1.0}, {"map_form": "SPARSE", "max_map": 0}, "must be positive"),
    ],
)
def test_invalid_nodes(cpu, op, x, attributes, message):
    with pytest.raises(fe.ModelError, match=message):
        run(cpu, op, x, **attributes)
