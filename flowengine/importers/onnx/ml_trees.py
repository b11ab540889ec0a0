"""Converters for ensembles of decision trees. ml_tree_tables.py reads their nodes and leaves."""

from dataclasses import replace
from typing import Any

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.ml_operands import (
    ML,
    TRANSFORMS,
    Floats,
    Ints,
    Strings,
    as_rows,
    chosen,
    float_dtype,
    one_of,
    transform_of,
)
from flowengine.importers.onnx.ml_tree_tables import by_id, by_position, floats_or_tensor
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.lookup import take
from flowengine.layers.movement import pick
from flowengine.layers.scores import both_classes, transformed
from flowengine.layers.text import AnyTensor
from flowengine.layers.trees import Leaves, Trees, tree_scores
from flowengine.ops.trees import Aggregate
from flowengine.ops.types import FLOAT32, INT32, Array, require

# In the order of their codes.
_AGGREGATES: dict[str, Aggregate] = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}


def _scores(x: Value, trees: Trees, leaves: Leaves, targets: int, aggregate: str = "SUM") -> Value:
    chosen("aggregate_function", aggregate, tuple(_AGGREGATES))
    rows = as_rows(x, dtype=float_dtype(x))
    y = tree_scores(rows, trees, leaves, targets, _AGGREGATES[aggregate])
    return y / len(trees.roots) if aggregate == "AVERAGE" else y


def _plus(scores: Value, base: Array) -> Value:
    fits = len(base) in (0, scores.dims[1])
    require(fits, f"base_values must have {scores.dims[1]} numbers, got {len(base)}")
    return scores + base.astype(scores.dtype) if base.size else scores


def _decoded(what: str, code: int, names: Strings) -> str:
    require(0 <= code < len(names), f"{what} must be from 0 to {len(names) - 1}, got {code}")
    return names[code]


@converts(f"{ML}.TreeEnsemble")
def tree_ensemble(
    node: Node,
    x: Value,
    *,
    n_targets: int | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **tables: Any,
) -> Value:
    trees, leaves = by_position(**tables)
    targets = int(leaves.targets.max(initial=0)) + 1 if n_targets is None else n_targets
    aggregate = _decoded("aggregate_function", aggregate_function, tuple(_AGGREGATES))
    transform = transform_of(_decoded("post_transform", post_transform, TRANSFORMS))
    return cast(transformed(_scores(x, trees, leaves, targets, aggregate), transform), x.dtype)


@converts(f"{ML}.TreeEnsembleRegressor")
def tree_ensemble_regressor(
    node: Node,
    x: Value,
    *,
    n_targets: int | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    target_treeids: Ints = (),
    target_nodeids: Ints = (),
    target_ids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
    **nodes: Any,
) -> Value:
    weights = floats_or_tensor("target_weights", target_weights, target_weights_as_tensor)
    base = floats_or_tensor("base_values", base_values, base_values_as_tensor)
    trees, leaves = by_id("target", (target_treeids, target_nodeids), target_ids, weights, **nodes)
    targets = max(target_ids, default=0) + 1 if n_targets is None else n_targets
    if targets == 1:
        leaves = _first_weights(leaves)
    scores = _plus(_scores(x, trees, leaves, targets, aggregate_function), base)
    return cast(transformed(scores, transform_of(post_transform)), FLOAT32)


def _first_weights(leaves: Leaves) -> Leaves:
    """With one target, ONNX Runtime reads one weight of a leaf, and skl2onnx relies on that."""
    owners, firsts = np.unique(leaves.owners, return_index=True)
    return Leaves(leaves.count, owners, leaves.targets[firsts], leaves.weights[firsts])


@converts(f"{ML}.TreeEnsembleClassifier")
def tree_ensemble_classifier(
    node: Node,
    x: Value,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    post_transform: str = "NONE",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_treeids: Ints = (),
    class_nodeids: Ints = (),
    class_ids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    **nodes: Any,
) -> list[AnyTensor]:
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    weights = floats_or_tensor("class_weights", class_weights, class_weights_as_tensor)
    base = floats_or_tensor("base_values", base_values, base_values_as_tensor)
    trees, leaves = by_id("class", (class_treeids, class_nodeids), class_ids, weights, **nodes)
    transform, scored = transform_of(post_transform), set(class_ids)
    if len(labels) == 2 and scored in ({0}, {1}):
        winners, scores = _binary(x, trees, leaves, scored.pop(), base, transform)
    else:
        if len(labels) == 2 and len(base) == 1:  # it is the first class's
            base = np.append(base, 0)
        raw = _plus(_scores(x, trees, leaves, len(labels)), base)
        scores = transformed(raw, transform)
        if not base.size and not _unscored_classes_lose(leaves, len(labels)):
            ones = replace(leaves, weights=np.ones_like(leaves.weights))
            raw = layers.select(_scores(x, trees, ones, len(labels)) > 0, raw, -np.inf)
        winners = layers.argmax(raw)
    return [take(labels, winners), cast(scores, FLOAT32)]


def _binary(
    x: Value, trees: Trees, leaves: Leaves, column: int, base: Array, transform: str
) -> tuple[Value, Value]:
    """Two classes, with weights in only one column. In either column they are for the second class.

    As in ONNX Runtime, their sum is a probability if no weight is negative, and else a margin.
    """
    is_probability = bool((leaves.weights >= 0).all())
    if column == 0 and len(base) < 2:
        raw = _plus(_scores(x, trees, leaves, 1), base)
        scores = both_classes(raw, transform, is_probability)
    else:
        raw = _plus(_scores(x, trees, leaves, 2), np.append(0, base) if len(base) == 1 else base)
        scores = transformed(raw, transform)
    return cast(pick(raw, 1, column) > (0.5 if is_probability else 0), INT32), scores


def _unscored_classes_lose(leaves: Leaves, classes: int) -> bool:
    """A class that gets no weight scores 0, but must not be the label. This rules out that it is.

    So it holds if all weights are positive, or if each leaf has one for every class.
    """
    pairs = np.unique(leaves.owners * classes + leaves.targets)
    return bool((leaves.weights > 0).all()) or len(pairs) == leaves.count * classes
