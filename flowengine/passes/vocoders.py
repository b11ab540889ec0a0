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
_TYPICAL_SIZE = 512  # stands in for a named size


def before_waveforms(graph: Body) -> set[Workload]:
    """All that leads to the convolutions at which a sequence has first become far longer."""
    shortest: dict[Workload, float] = {}  # of the sequences convolved on the way to each workload
    is_waveform: dict[Workload, bool] = {}
    firsts = set()
    for workload in graph.workloads:
        producers, length = _producers(workload, shortest), _sequence_length(workload)
        shortest[workload] = min([length or math.inf, *(shortest[each] for each in producers)])
        is_waveform[workload] = any(is_waveform[each] for each in producers)
        if not is_waveform[workload] and length >= _LEAST_UPSAMPLING * shortest[workload]:
            is_waveform[workload] = True
            firsts.add(workload)

    found: set[Workload] = set()
    for workload in reversed(graph.workloads):
        if workload in firsts or workload in found:
            found.update(_producers(workload, shortest))
    return found


def _producers(workload: Workload, known: dict[Workload, float]) -> list[Workload]:
    return [x.producer for x in workload.inputs if x.producer and x.producer in known]


def _sequence_length(workload: Workload) -> int:
    """The length of the result, for a convolution whose window moves along one axis. Else 0."""
    if not isinstance(workload.op, Conv) or math.prod(workload.op.window.kernel) == 1:
        return 0
    extents = [extent for extent in workload.outputs[0].dims[1:-1] if extent != 1]
    if len(extents) != 1:
        return 0
    return evaluate(extents[0], dict.fromkeys(names_in(extents[0]), _TYPICAL_SIZE))
