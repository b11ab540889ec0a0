"""Joins the convolutions around a depthwise one, where the pictures between them are large.

Such layers do little arithmetic for each element, so they mostly wait for memory. MobileNet's
expand, depthwise and project layers are the usual case.
"""

from collections.abc import Callable, Sequence

from flowengine.ops.conv_chain import ConvChain
from flowengine.ops.dense import MAX_DEPTHWISE_WIDTH, Conv
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.sizes import evaluate, names_in, product
from flowengine.ops.types import FLOAT32
from flowengine.passes.rewrite import Rewriter, rewrite

_LARGE = 1 << 19  # bytes. A smaller picture stays in a core's cache anyway
_LEAST_WIDTH = 48  # pixels. In shorter rows, too much of each one's last tile is wasted
_TYPICAL_SIDE = 512  # stands in for an open height or width of the model's input
# A depthwise window reaches into the rows of its neighbours, so each thread computes a few of the
# rows before it again. That pays only if those are cheap, and if few windows widen the overlap.
_CHEAP_DEPTH, _MOST_OVERLAPS = 48, 2
_MOST_WEIGHTS = 1 << 16  # of a pointwise convolution, since each row of pixels reads them all


def chain_convolutions(graph: Graph, is_supported: Callable[[Workload], bool]) -> None:
    """`is_supported` says whether the devices can run a chain."""
    chains = _find_chains(graph)

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if not (chain := chains.get(workload)):
            return None
        op = ConvChain(tuple(each.op for each in chain if isinstance(each.op, Conv)))
        inputs = chain[0].inputs[0], *(x for each in chain for x in each.inputs[1:])
        if not is_supported(Workload("", op, inputs, workload.outputs, (), workload.pin)):
            return None
        return rewriter.add(op, inputs, *chain)

    if chains:
        rewrite(graph, rule)


def _find_chains(graph: Graph) -> dict[Workload, list[Workload]]:
    """By their last workloads."""
    readers, chains = Rewriter(graph), dict[Workload, list[Workload]]()
    for workload in filter(_may_be_in_chain, graph.workloads):
        x, *others = workload.inputs
        before = readers.private_producer(x)
        chain = [*chains[before], workload] if before in chains and x not in others else []
        if before and chain and _is_large(x) and _may_end_with_last(chain):
            del chains[before]
            chains[workload] = chain
        else:
            chains[workload] = [workload]
    return {last: c for last, c in chains.items() if len(c) > 1 and any(map(_is_depthwise, c))}


def _may_be_in_chain(workload: Workload) -> bool:
    op = workload.op
    if not (isinstance(op, Conv) and len(op.window.kernel) == 2):
        return False
    x, weights = workload.inputs[:2]
    types = (each.type for each in (*workload.inputs, *workload.outputs))
    if any(each.is_halved for each in types) or {x.dtype, workload.outputs[0].dtype} != {FLOAT32}:
        return False
    if not all(
        isinstance(n, int) for n in (x.dims[op.order[-1] if op.order else -1], *weights.dims)
    ):
        return False
    if weights.storage.data is None or not weights.type.size:
        return False
    if _is_depthwise(workload):
        return op.window.kernel[1] <= MAX_DEPTHWISE_WIDTH
    is_cheap = _is_pointwise(workload) or _depth(workload) <= _CHEAP_DEPTH
    return op.groups == 1 and is_cheap and evaluate(weights.type.size, {}) <= _MOST_WEIGHTS


def _may_end_with_last(chain: Sequence[Workload]) -> bool:
    *earlier, last = chain
    if last.pin != earlier[0].pin:
        return False
    if not _is_depthwise(last):
        return _is_pointwise(last) and _is_depthwise(earlier[-1])
    overlaps = sum(map(_is_depthwise, chain[1:]))
    return overlaps <= _MOST_OVERLAPS and max(map(_depth, earlier)) <= _CHEAP_DEPTH


def _is_depthwise(workload: Workload) -> bool:
    op, x, y = workload.op, workload.inputs[0], workload.outputs[0]
    return isinstance(op, Conv) and op.groups == x.dims[-1] == y.dims[-1] and not op.order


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
