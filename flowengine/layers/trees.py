"""Ensembles of decision trees: checks their nodes and leaves, and packs them for the op."""

from dataclasses import dataclass

import numpy as np

from flowengine.layers.creation import constant
from flowengine.layers.graph import Value
from flowengine.layers.terms import trace
from flowengine.ops import limits
from flowengine.ops.trees import (
    COMBINE,
    EQUAL,
    FEATURE,
    GREATER,
    LESS,
    MISSING,
    NEUTRAL,
    THRESHOLD,
    Aggregate,
    TreeEnsemble,
)
from flowengine.ops.types import INT32, Array, DType, require

# For each test, the ways of comparing with the threshold that pass it. NaN passes only "!=".
_PASSING = {
    "<=": (LESS, EQUAL),
    "<": (LESS,),
    ">=": (GREATER, EQUAL),
    ">": (GREATER,),
    "==": (EQUAL,),
    "!=": (LESS, GREATER, MISSING),
    "in": (),  # see `_with_searches`
}


@dataclass(frozen=True)
class Trees:
    """The roots, and vectors with an entry for each node that tests a feature.

    A root or a child is such a node's number, or `~number` for a leaf.
    """

    roots: Array
    features: Array
    tests: Array  # such as "<=", or "in" for membership of a set
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array  # whether NaN passes the test
    sets: tuple[Array, ...] = ()  # one for each "in", in their order


@dataclass(frozen=True)
class Leaves:
    """What `count` leaves give: for each weight, the leaf that has it and the target it is for."""

    count: int
    owners: Array
    targets: Array
    weights: Array


def tree_scores(
    x: Value, trees: Trees, leaves: Leaves, targets: int, aggregate: Aggregate = "add"
) -> Value:
    """Combines the trees' weights for each row of floats. A target that gets none scores 0."""
    require(len(trees.roots) > 0, "there must be at least one tree")
    require(0 < targets < 2**31, f"the number of targets cannot be {targets}")
    _require_within(trees.features, 0, 2**31 - 1, "feature")
    _require_within(leaves.targets, 0, targets, "target")
    for places in (trees.roots, trees.if_true, trees.if_false):
        _require_within(places[places >= 0], 0, len(trees.features), "node")
        _require_within(~places[places < 0], 0, leaves.count, "leaf")
    _require_no_cycle(np.stack([trees.if_true, trees.if_false], 1))

    op = TreeEnsemble(aggregate, int(trees.features.max(initial=-1)) + 1, targets)
    weights = _packed_leaves(leaves, op, x.dtype)
    tables = _packed_nodes(trees, x.dtype), trees.roots.astype(INT32), *weights
    y = x.graph.emit(op, x, *(constant(x.graph, table) for table in tables))
    if aggregate == "add":
        return y
    return trace(lambda t: t.where(~t.equals(NEUTRAL[aggregate]), 0), y)


def _require_within(numbers: Array, low: int, high: int, what: str) -> None:
    strays = numbers[(numbers < low) | (numbers >= high)]
    require(not strays.size, f"there is no {what} {strays[0] if strays.size else ''}")


def _require_no_cycle(children: Array) -> None:
    """Removes the nodes that have no parents, level by level. Those of a cycle are left over."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    while level.size:
        below = children[level]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        level = below[parents[below] == 0]
    require(not parents.any(), "a tree has a cycle")


def _packed_nodes(trees: Trees, dtype: DType) -> Array:
    passes = np.zeros((len(trees.tests), FEATURE), bool)
    for test, ways in _PASSING.items():
        passes[np.ix_(trees.tests == test, np.array(ways, int))] = True
    with np.errstate(over="ignore"):
        thresholds = trees.thresholds.astype(dtype)
    is_nan = np.isnan(thresholds)  # every number then compares as a missing one would
    passes[is_nan], thresholds[is_nan] = passes[is_nan, MISSING, None], 0
    passes[:, MISSING] |= trees.missing_is_true

    children = np.where(passes, trees.if_true[:, None], trees.if_false[:, None])
    nodes, thresholds = _with_searches(trees, np.c_[children, trees.features], thresholds)
    bits = thresholds.view(INT32).reshape(len(nodes), dtype.itemsize // INT32.itemsize)
    return np.hstack([nodes.astype(INT32), bits])


def _with_searches(trees: Trees, nodes: Array, thresholds: Array) -> tuple[Array, Array]:
    """Makes each test of membership lead to new nodes, which are a binary search of its set."""
    testers = np.flatnonzero(trees.tests == "in")
    problem = f"{len(testers)} nodes test membership, but there are {len(trees.sets)} sets"
    require(len(testers) == len(trees.sets), problem)
    added: list[Array] = []
    pivots: list[float] = []

    def search(tester: int, members: Array) -> int:
        if not members.size:
            return int(trees.if_false[tester])
        middle, node = len(members) // 2, nodes[tester].copy()
        node[LESS] = search(tester, members[:middle])
        node[GREATER] = search(tester, members[middle + 1 :])
        node[EQUAL] = trees.if_true[tester]
        added.append(node)
        pivots.append(members[middle])
        return len(nodes) + len(added) - 1

    for tester, members in zip(testers.tolist(), trees.sets, strict=True):
        nodes[tester, [LESS, GREATER, EQUAL]] = search(tester, np.unique(members))
    nodes = np.concatenate([nodes, np.array(added, nodes.dtype).reshape(-1, THRESHOLD)])
    return nodes, np.concatenate([thresholds, np.array(pivots, thresholds.dtype)])


def _packed_leaves(leaves: Leaves, op: TreeEnsemble, dtype: DType) -> tuple[Array, Array]:
    """Each leaf's weights for a run of targets, and the first of those.

    A forest's run is all of the classes. In boosting it is just one, however many there are.
    """
    firsts = np.full(leaves.count, op.targets)
    np.minimum.at(firsts, leaves.owners, leaves.targets)
    width = int((leaves.targets - firsts[leaves.owners]).max(initial=0)) + 1
    firsts = np.minimum(firsts, op.targets - width)
    nbytes = leaves.count * width * dtype.itemsize
    limits.require_within(nbytes, limits.SPARSE_BYTES, "the leaves' dense size in bytes")
    weights = np.full((leaves.count, width), NEUTRAL[op.aggregate], dtype)
    cells = leaves.owners, leaves.targets - firsts[leaves.owners]
    COMBINE[op.aggregate].at(weights, cells, leaves.weights.astype(dtype))
    return weights, firsts.astype(INT32)
