"""Reads the two ways in which ONNX's attributes describe the nodes and leaves of trees.

TreeEnsemble refers to them by position. The older operators use a tree's id and a node's id.
"""

from typing import Any

import numpy as np

from flowengine.importers.onnx.ml_operands import Floats, Ints, Strings
from flowengine.layers.trees import Leaves, Trees
from flowengine.ops.errors import ModelError
from flowengine.ops.types import FLOAT32, INT64, Array, require

_TESTS = {  # in the order of their codes
    "BRANCH_LEQ": "<=",
    "BRANCH_LT": "<",
    "BRANCH_GTE": ">=",
    "BRANCH_GT": ">",
    "BRANCH_EQ": "==",
    "BRANCH_NEQ": "!=",
    "BRANCH_MEMBER": "in",
}


def floats_or_tensor(name: str, floats: Floats, tensor: Array | None) -> Array:
    if tensor is None:
        return np.array(floats, FLOAT32)
    require(not floats, f"it takes {name} or {name}_as_tensor, but not both")
    return tensor.ravel()


def _require_length(length: int, **attributes: Any) -> None:
    for name, entries in attributes.items():
        require(len(entries) == length, f"{name} must have {length} entries, got {len(entries)}")


def _integers(length: int, **attributes: Ints) -> list[Array]:
    _require_length(length, **attributes)
    return [np.array(entries, INT64) for entries in attributes.values()]


def by_position(
    *,
    tree_roots: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Ints,
    nodes_trueleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_falseleafs: Ints,
    leaf_targetids: Ints,
    leaf_weights: Array,
    nodes_missing_value_tracks_true: Ints = (),
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,  # a hint for speed, which changes no result
) -> tuple[Trees, Leaves]:
    modes, splits, weights = nodes_modes.ravel(), nodes_splits.ravel(), leaf_weights.ravel()
    _require_length(len(modes), nodes_splits=splits)
    features, trues, true_leaves, falses, false_leaves, missing = _integers(
        len(modes),
        nodes_featureids=nodes_featureids,
        nodes_truenodeids=nodes_truenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_falseleafs=nodes_falseleafs,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or [0] * len(modes),
    )
    roots = np.array(tree_roots, INT64)
    require(all((a >= 0).all() for a in (roots, trues, falses)), "a position is negative")
    is_valid = modes.dtype.kind in "iu" and np.isin(modes, range(len(_TESTS))).all()
    require(bool(is_valid), f"nodes_modes must be integers from 0 to {len(_TESTS) - 1}")
    tests = np.array(list(_TESTS.values()))[modes]
    children = np.where(true_leaves, ~trues, trues), np.where(false_leaves, ~falses, falses)
    sets = () if membership_values is None else _sets(membership_values.ravel())
    [targets] = _integers(len(weights), leaf_targetids=leaf_targetids)
    return (
        Trees(roots, features, tests, splits, *children, missing != 0, sets),
        Leaves(len(weights), np.arange(len(weights)), targets, weights),
    )


def _sets(members: Array) -> tuple[Array, ...]:
    """Each set ends with a NaN, though the last need not."""
    runs = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    return tuple(run[~np.isnan(run)] for run in runs if run.size)


def by_id(
    prefix: str,
    leaf_ids: tuple[Ints, Ints],
    targets: Ints,
    weights: Array,
    *,
    nodes_treeids: Ints = (),
    nodes_nodeids: Ints = (),
    nodes_featureids: Ints = (),
    nodes_modes: Strings = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_truenodeids: Ints = (),
    nodes_falsenodeids: Ints = (),
    nodes_missing_value_tracks_true: Ints = (),
    nodes_hitrates: Floats = (),  # hints for speed, which change no result
    nodes_hitrates_as_tensor: Array | None = None,
) -> tuple[Trees, Leaves]:
    """`leaf_ids` has the tree and the node of each weight, from the attributes with `prefix`.

    A tree's first node is its root.
    """
    count = len(nodes_modes)
    require(count > 0, "there must be at least one tree")
    unknown = set(nodes_modes) - {"LEAF", *list(_TESTS)[:-1]}
    require(not unknown, f"unknown node mode {min(unknown, default='')!r}")
    thresholds = floats_or_tensor("nodes_values", nodes_values, nodes_values_as_tensor)
    _require_length(count, nodes_values=thresholds)
    trees, nodes, features, trues, falses, missing = _integers(
        count,
        nodes_treeids=nodes_treeids,
        nodes_nodeids=nodes_nodeids,
        nodes_featureids=nodes_featureids,
        nodes_truenodeids=nodes_truenodeids,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or [0] * count,
    )
    tests = np.array([_TESTS.get(mode, "") for mode in nodes_modes])
    inner = tests != ""
    places = np.where(inner, inner.cumsum() - 1, -(~inner).cumsum())
    index = _Index(trees, nodes)
    roots = places[np.sort(np.unique(trees, return_index=True)[1])]
    if_true, if_false = (places[index.find(trees[inner], ids[inner])] for ids in (trues, falses))

    names = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids"))
    listed = dict(zip(names, (*leaf_ids, targets), strict=True))
    leaf_trees, leaf_nodes, leaf_targets = _integers(len(weights), **listed)
    owners = ~places[index.find(leaf_trees, leaf_nodes)]
    used = owners >= 0  # old exporters also gave weights to inner nodes, where no walk ends
    branches = features[inner], tests[inner], thresholds[inner], if_true, if_false
    return (
        Trees(roots, *branches, missing[inner] != 0),
        Leaves(count - int(inner.sum()), owners[used], leaf_targets[used], weights[used]),
    )


class _Index:
    """Finds the positions of many nodes at once, from their trees' ids and their own."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        self._trees, self._nodes = trees, nodes
        self._tree_ids, self._node_ids = np.unique(trees), np.unique(nodes)
        self._keys, self._places = np.unique(self._key(trees, nodes), return_index=True)
        require(len(self._keys) == len(nodes), "two nodes of one tree have the same id")

    def find(self, trees: Array, nodes: Array) -> Array:
        places = self._places.take(self._keys.searchsorted(self._key(trees, nodes)), mode="clip")
        for stray in np.flatnonzero(
            (self._trees[places] != trees) | (self._nodes[places] != nodes)
        ):
            raise ModelError(f"tree {trees[stray]} has no node {nodes[stray]}")
        return places

    def _key(self, trees: Array, nodes: Array) -> Array:
        first = self._tree_ids.searchsorted(trees) * len(self._node_ids)
        keys: Array = first + self._node_ids.searchsorted(nodes)
        return keys
