"""Joins the convolutions around a depthwise one, where the pictures between them are large.

Such layers do little arithmetic for each element, so they mostly wait for memory. MobileNet's
expand, depthwise and project layers are the usual case.
"""

from collections.abc import Callable, Sequence

from flowengine.ops.conv_chain import ConvChain
from flowengine.ops.dense import MAX_DEPTHWISE_WIDTH, Conv, in_order
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.sizes import evaluate, names_in, product
from flowengine.ops.types import FLOAT32
from flowengine.passes.rewrite import Rewriter, drop_dead_nodes

_LARGE = 1 << 19  # bytes. A smaller picture stays in a core's cache anyway
_LEAST_WIDTH = 48  # pixels. In shorter rows, too much of each one's last tile is wasted
_TYPICAL_SIDE = 512  # stands in for an open height or width of the model's input
# A depthwise window reaches into the rows of its neighbours, so each thread computes a few of the
# rows before it again. That pays only if those are cheap, and if few windows widen the overlap.
_CHEAP_DEPTH, _MOST_OVERLAPS = 48, 2
_MOST_WEIGHTS = 1 << 16  # of a pointwise convolution, since each row of pixels reads them all


def chain_convolutions(
    graph: Graph, is_supported: Callable[[Workload, Sequence[Workload]], bool]
) -> None:
    """`is_supported` says whether the devices can run a chain in place of its members.

    A chain keeps its last member's name, so a name stands for the same tensor with or without it.
    """
    for members in _find_chains(graph):
        last = members[-1]
        convs = tuple(each.op for each in members if isinstance(each.op, Conv))
        op = ConvChain(convs, tuple(each.name for each in members))
        inputs = members[0].inputs[0], *(x for each in members for x in each.inputs[1:])
        if is_supported(Workload(last.name, op, inputs, last.outputs, (), last.pin), members):
            last.sources = tuple(dict.fromkeys(name for each in members for name in each.sources))
            last.op, last.inputs = op, inputs
    drop_dead_nodes(graph)


def _find_chains(graph: Graph) -> list[list[Workload]]:
    private_producer = Rewriter(graph).private_producer
    chains: dict[Workload | None, list[Workload]] = {}  # by their last members so far
    for workload in filter(_may_be_in_chain, graph.workloads):
        x, *others = workload.inputs
        before = private_producer(x)
        follows = before in chains and x not in others and _is_large(x)
        joins = follows and _may_follow(chains[before], workload)
        chains[workload] = [*chains.pop(before), workload] if joins else [workload]
    return [chain for chain in chains.values() if len(chain) > 1]


def _may_be_in_chain(workload: Workload) -> bool:
    op = workload.op
    if not (isinstance(op, Conv) and len(op.window.kernel) == 2):
        return False
    x, weights = workload.inputs[:2]
    types = (each.type for each in (*workload.inputs, *workload.outputs))
    if any(each.is_halved for each in types) or {x.dtype, workload.outputs[0].dtype} != {FLOAT32}:
        return False
    has_fixed_channels = isinstance(in_order(x.dims, op.order)[-1], int) and weights.type.is_static
    if not has_fixed_channels or weights.storage.data is None or not weights.type.size:
        return False
    if _is_depthwise(workload):
        return op.window.kernel[1] <= MAX_DEPTHWISE_WIDTH
    is_cheap = _is_pointwise(workload) or _depth(workload) <= _CHEAP_DEPTH
    return op.groups == 1 and is_cheap and evaluate(weights.type.size, {}) <= _MOST_WEIGHTS


def _may_follow(chain: Sequence[Workload], workload: Workload) -> bool:
    if workload.pin != chain[0].pin:
        return False
    if not _is_depthwise(workload):
        return _is_pointwise(workload) and _is_depthwise(chain[-1])
    overlaps = sum(map(_is_depthwise, chain[1:]))
    return overlaps < _MOST_OVERLAPS and max(map(_depth, chain)) <= _CHEAP_DEPTH


def _is_depthwise(workload: Workload) -> bool:
    op, x, y = workload.op, workload.inputs[0], workload.outputs[0]
    return isinstance(op, Conv) and op.is_depthwise(x.type, y.type)


def _is_pointwise(workload: Workload) -> bool:
    op = workload.op
    assert isinstance(op, Conv)
    is_plain = op.window.kernel == op.window.strides == (1, 1) and not op.order
    return is_plain and op.window.padding == ((0, 0), (0, 0))


def _depth(workload: Workload) -> int:
    return evaluate(product(workload.inputs[1].dims[1:]), {})


def _is_large(x: Value) -> bool:
    """For one sample of the batch."""
    sizes = dict.fromkeys(names_in(x.dims), _TYPICAL_SIDE)
    height, width, channels = (evaluate(dim, sizes) for dim in x.dims[1:])
    return width >= _LEAST_WIDTH and 4 * height * width * channels >= _LARGE
