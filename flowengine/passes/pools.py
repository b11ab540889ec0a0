"""Splits a pool into one for each axis, where that reads fewer cells or fills the vectors better.

A maximum or a mean over a box is the same as one along each of its axes in turn. A window of
31 x 31 then reads 62 cells for an output, not 961.
"""

import math
from dataclasses import replace

from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Reshape
from flowengine.ops.reductions import Pool
from flowengine.ops.sizes import Dim, product
from flowengine.ops.window import Window
from flowengine.passes.rewrite import Rewriter, rewrite

_FEW_CHANNELS = 4  # with fewer, most lanes of a vector across the channels would be idle
_LANES = 16  # of the widest vectors
_PASS_COST = 4  # of storing a cell and loading it again, relative to reading one in a window


def separate_pools(graph: Graph) -> None:
    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        op, [y] = workload.op, workload.outputs
        if not isinstance(op, Pool) or op.epilogue or not op.window.is_compact:
            return None
        [x] = workload.inputs
        # The mean of 8-bit codes is defined by its one exact sum.
        if x.dtype != y.dtype or not (_is_few(x.dims[-1]) or _saves_reads(op.window)):
            return None
        for axis in range(len(op.window.kernel)):
            x = _along(rewriter, workload, op, x, axis)
        return x

    rewrite(graph, rule)


def _is_few(count: Dim) -> bool:
    return isinstance(count, int) and count < _FEW_CHANNELS


def _saves_reads(window: Window) -> bool:
    """An axis is pooled before the strides of the later ones have thinned the tensor out."""
    passes = (
        (taps + _PASS_COST) * math.prod(window.strides[axis + 1 :])
        for axis, taps in enumerate(window.kernel)
    )
    return sum(passes) < math.prod(window.kernel)


def _along(rewriter: Rewriter, workload: Workload, op: Pool, x: Value, axis: int) -> Value:
    """Pools one spatial axis. All that follows it counts as channels."""
    whole, (before, extent, after) = (
        op.window,
        (x.dims[: axis + 1], x.dims[axis + 1], x.dims[axis + 2 :]),
    )
    taps, stride, padding = whole.kernel[axis], whole.strides[axis], whole.padding[axis]
    if (taps, stride, padding) == (1, 1, (0, 0)):
        return x
    # Channels that cannot fill a vector join the axis, and the window steps over them.
    width = product(after)
    joined = width if isinstance(width, int) and 0 < width < _LANES and stride == 1 else 1
    padding, counted = ((a * joined, b * joined) for a, b in (padding, op.counted[axis]))
    window = Window((taps,), (stride,), (whole.dilations[axis] * joined,), (padding,))
    rows = rewriter.add(Reshape((product(before), extent * joined, width // joined)), [x], workload)
    y = rewriter.add(replace(op, window=window, counted=(counted,)), [rows], workload)
    return rewriter.add(
        Reshape((*before, workload.outputs[0].dims[axis + 1], *after)), [y], workload
    )
