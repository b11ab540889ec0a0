"""Lowers a ConvChain: each convolution as it would be alone, and then one kernel of them all."""

import bisect
import itertools
import math
from collections.abc import Sequence

from flowengine.devices.kernels.conv_chain import ConvChainKernel, Stage, ring_shapes
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.lowering_dense import DenseLowering
from flowengine.devices.kernels.routines import Place
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.windows import Depthwise
from flowengine.ops.conv_chain import ConvChain
from flowengine.ops.graph import Value
from flowengine.ops.sizes import evaluate
from flowengine.ops.types import TensorType

_WIDEST_STRIP = 1024
_MOST_CHANNELS = 1024  # so that the rows that are rounded to int16 fit the workspace too


def has_chain_kernel(op: ConvChain, inputs: Sequence[Value], target: Target) -> bool:
    """Whether the ring buffers fit the thread's workspace."""
    if not target.workspace:
        return False
    pictures = op.pictures([value.type for value in inputs])
    channels = sum(evaluate(picture.dims[-1], {}) for picture in pictures[1:])
    return channels <= _MOST_CHANNELS and _widest_strip(op, pictures, target) > 0


def chain_calls(
    dense: DenseLowering, op: ConvChain, inputs: Sequence[Value], y: Value, target: Target
) -> list[Call]:
    pictures = op.pictures([value.type for value in inputs])
    steps = itertools.pairwise([inputs[0], *(Value("rows", each) for each in pictures[1:])])
    before, stages, places = list[Call](), list[Stage](), list[Place]()
    for (conv, others), (x, result) in zip(op.links(inputs), steps, strict=True):
        *preparing, call = dense.conv_by_rows(conv, [x, *others], result)
        source, weights, _, *operands = call.places
        assert isinstance(call.kernel, Gemm | Depthwise)
        places += [weights, *operands] if stages else [source, weights, *operands]
        stages.append(Stage(call.kernel, conv.window, x.dims, result.dims, 1 + len(operands)))
        before += preparing

    strip, width = _widest_strip(op, pictures, target), y.dims[2]
    if isinstance(width, int):  # then the strips are made equal
        strip = math.ceil(width / math.ceil(width / strip))
    return [*before, Call(ConvChainKernel(tuple(stages), strip), y, *places)]


def _widest_strip(op: ConvChain, pictures: Sequence[TensorType], target: Target) -> int:
    """As many columns as let the ring buffers stay in the cache."""
    windows = [conv.window for conv in op.convs[1:]]
    channels = [evaluate(picture.dims[-1], {}) for picture in pictures[1:-1]]

    def ring_bytes(strip: int) -> int:
        return 4 * sum(map(math.prod, ring_shapes(windows, channels, strip)))

    return bisect.bisect(range(1, _WIDEST_STRIP + 1), target.cache_bytes, key=ring_bytes)
