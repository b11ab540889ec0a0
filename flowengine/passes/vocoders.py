"""Finds the part of a speech synthesiser that cannot bear rounding.

A *vocoder* turns frames into a waveform, by making a sequence hundreds of times as long. A small
change to the frames moves the samples by a hundred times as much, or more. Changes to the longer
sequences of its later stages are not magnified in that way.
"""

import math

from flowengine.ops.dense import Conv
from flowengine.ops.graph import Body, Workload
from flowengine.ops.sizes import evaluate, names_in

_LEAST_UPSAMPLING = 32  # recognisers that work at several rates stay well below it
_LARGE_SIZE = 2**24  # stands in for a named size, so that what windows trim off does not count
_FIXED = ""  # in place of a named size, for a length that has none

# A sequence's length, under each named size that it depends on. Two lengths that share no name
# say nothing about upsampling.
Lengths = dict[str, int]


def before_waveforms(graph: Body) -> set[Workload]:
    """All that leads to a convolution of a far longer sequence, and is not yet that long itself."""
    shortest: dict[Workload, Lengths] = {}  # of the sequences convolved on the way to each workload
    waveforms, convolving = set[Workload](), set[Workload]()
    for workload in graph.workloads:
        producers, own = _producers(workload, shortest), _lengths(workload)
        least = dict(own)
        for producer in producers:
            least |= {name: min(n, least.get(name, n)) for name, n in shortest[producer].items()}
        shortest[workload] = least
        if any(length >= _LEAST_UPSAMPLING * least[name] for name, length in own.items()):
            waveforms.add(workload)
            convolving.add(workload)
        elif not own and not waveforms.isdisjoint(producers):
            waveforms.add(workload)

    leading = set(convolving)
    for workload in reversed(graph.workloads):
        if workload in leading:
            leading.update(_producers(workload, shortest))
    return leading - waveforms


def _producers(workload: Workload, known: dict[Workload, Lengths]) -> list[Workload]:
    return [x.producer for x in workload.inputs if x.producer and x.producer in known]


def _lengths(workload: Workload) -> Lengths:
    """The result's, for a convolution whose window moves along one axis. Otherwise there are none.

    One with a single channel in and out is left out, since channel attention slides such a window
    along the channels of a picture.
    """
    if not isinstance(workload.op, Conv) or math.prod(workload.op.window.kernel) == 1:
        return {}
    x, y = workload.inputs[0].dims, workload.outputs[0].dims
    extents = [extent for extent in y[1:-1] if extent != 1]
    if len(extents) != 1 or x[-1] == y[-1] == 1:
        return {}
    names = names_in(extents[0])
    length = evaluate(extents[0], dict.fromkeys(names, _LARGE_SIZE))
    return dict.fromkeys(names or [_FIXED], length) if length > 0 else {}
