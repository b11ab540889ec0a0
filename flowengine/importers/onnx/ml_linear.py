"""Converters for linear models and support vector machines, and for the distances of CDist."""

from flowengine import layers
from flowengine.importers.onnx.ml_operands import (
    ML,
    Floats,
    Ints,
    Strings,
    as_rows,
    chosen,
    floats_of,
    one_of,
    transform_of,
)
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers import svm
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.lookup import take
from flowengine.layers.movement import pick
from flowengine.layers.products import matmul
from flowengine.layers.scores import both_classes, transformed
from flowengine.layers.terms import apply, trace
from flowengine.layers.text import AnyTensor
from flowengine.ops.types import FLOAT32, FLOAT64, INT32, require


def _linear(node: Node, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    require(count > 0, f"there must be at least one target, got {count}")
    weights = floats_of("coefficients", coefficients, count, -1)
    y = matmul(as_rows(x, weights.shape[1]), node.constant(weights.T))
    return y + floats_of("intercepts", intercepts, count) if intercepts else y


@converts(f"{ML}.LinearRegressor")
def linear_regressor(
    node: Node,
    x: Value,
    *,
    coefficients: Floats = (),
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    scores = _linear(node, x, coefficients, intercepts, targets)
    return transformed(scores, transform_of(post_transform))


@converts(f"{ML}.LinearClassifier")
def linear_classifier(
    node: Node,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[AnyTensor]:
    """`multi_class` only records how it was trained. Two classes may share one score."""
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    transform = transform_of(post_transform)
    has_one_row = len(intercepts) == 1 if intercepts else x.dims[-1:] == (len(coefficients),)
    if len(labels) == 2 and has_one_row:
        score = _linear(node, x, coefficients, intercepts, 1)
        winners = cast(pick(score, 1, 0) > 0, INT32)
        return [take(labels, winners), both_classes(score, transform, is_probability=True)]
    scores = _linear(node, x, coefficients, intercepts, len(labels))
    return [take(labels, layers.argmax(scores)), transformed(scores, transform)]


def _kernel(kernel_type: str, kernel_params: Floats) -> svm.KernelFunction:
    kind = chosen("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    numbers = floats_of("kernel_params", kernel_params or (0, 0, 0), 3)
    return svm.KernelFunction(kind, *numbers.tolist())


@converts(f"{ML}.SVMRegressor")
def svm_regressor(
    node: Node,
    x: Value,
    *,
    coefficients: Floats = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Floats = (),
    support_vectors: Floats = (),
) -> Value:
    """Without support vectors it is a linear model. `one_class` gives 1 or -1."""
    kernel, offset = _kernel(kernel_type, kernel_params), floats_of("rho", rho, 1)
    require(n_supports >= 0, f"n_supports must not be negative, got {n_supports}")
    if n_supports:
        vectors = floats_of("support_vectors", support_vectors, n_supports, -1)
        weights = floats_of("coefficients", coefficients, n_supports, 1)
        y = kernel.weighted_sums(as_rows(x, vectors.shape[1]), vectors, weights) + offset
    else:
        y = _linear(node, x, coefficients, rho, 1)
    if one_class:
        y = trace(lambda t: t.number(1).where(t > 0, -1), y)
    return transformed(y, transform_of(post_transform))


@converts(f"{ML}.SVMClassifier")
def svm_classifier(
    node: Node,
    x: Value,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> list[AnyTensor]:
    """The label comes from the votes. Without `prob_a`, the scores are the pairs' decisions."""
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    kernel, transform = _kernel(kernel_type, kernel_params), transform_of(post_transform)
    classes, count = len(labels), sum(vectors_per_class)
    require(min(vectors_per_class, default=0) >= 0, "vectors_per_class must not be negative")
    if not count:  # a linear model, whose classes all have the first intercept in ONNX Runtime
        require(bool(rho), "attribute 'rho' is missing")
        require(not prob_a and not prob_b, "prob_a and prob_b need support vectors")
        scores = _linear(node, x, coefficients, [rho[0]] * classes, classes)
        return [take(labels, layers.argmax(scores)), transformed(scores, transform)]

    require(classes > 1, "there must be at least two classes")
    require(len(vectors_per_class) == classes, f"vectors_per_class must have {classes} numbers")
    pairs = classes * (classes - 1) // 2
    offsets = floats_of("rho", rho, pairs)
    vectors = floats_of("support_vectors", support_vectors, count, -1)
    duals = floats_of("coefficients", coefficients, classes - 1, count)
    weights = svm.pair_weights(duals, vectors_per_class)
    decisions = kernel.weighted_sums(as_rows(x, vectors.shape[1]), vectors, weights) + offsets
    if prob_a or prob_b:
        platt = floats_of("prob_a", prob_a, pairs), floats_of("prob_b", prob_b, pairs)
        scores = transformed(svm.class_probabilities(decisions, *platt, classes), transform)
    elif classes == 2:
        scores = both_classes(decisions, transform, is_probability=transform != "none")
    else:
        scores = transformed(decisions, transform)
    return [take(labels, svm.most_voted(decisions, classes)), scores]


@converts("com.microsoft.CDist")
def pairwise_distances(node: Node, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    require(a.dtype in (FLOAT32, FLOAT64), f"the points cannot be {a.dtype}")
    squares = svm.squared_distances(a, b)
    is_squared = chosen("metric", metric, ("sqeuclidean", "euclidean")) == "sqeuclidean"
    return squares if is_squared else apply("sqrt", squares)
