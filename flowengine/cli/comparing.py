"""What `flowengine compare` prints. Each function says whether the two runs were close enough."""

from collections.abc import Mapping, Sequence

from flowengine.cli.options import say
from flowengine.comparing import compare_devices, compare_passes, compare_precision
from flowengine.layers.graph import Graph
from flowengine.ops.types import Array
from flowengine.schedulers.formatting import table

_TOLERANCE, _PRECISION_TOLERANCE = 1e-3, 1e-2
_LISTED_LOSSES = 5


def first_difference(
    graph: Graph, inputs: Mapping[str, Array], devices: Sequence[str], tolerance: float | None
) -> bool:
    """Between two devices, or between the plain and optimised graphs on one."""
    tolerance = _TOLERANCE if tolerance is None else tolerance
    if len(devices) == 2:
        sides = " and ".join(devices)
        found = compare_devices(graph, inputs, devices[0], devices[1], tolerance)
    else:
        sides = f"the plain and optimised graphs on {devices[0]}"
        found = compare_passes(graph, inputs, devices[0], tolerance)
    for name, count in found.fallbacks.items():
        if count:
            say(f"Not checked: {name} has no kernel for {count} of the workloads. Try inspect.")
    if found.problem:
        say(f"Between {sides}, the first problem is at {found.place}:")
        say(f"  {found.problem}")
    else:
        say(f"No difference and no NaN between {sides}. Tensors compared: {found.tensors}")
    return not found.problem


def cost_of_precision(
    graph: Graph, inputs: Mapping[str, Array], device: str, precision: str, tolerance: float | None
) -> bool:
    """The errors of the outputs, and the workloads at which the error grows most."""
    tolerance = _PRECISION_TOLERANCE if tolerance is None else tolerance
    outputs, labels, losses = compare_precision(graph, inputs, device, precision)
    if not (losses or any(outputs.values())):
        say(f"On {device}, precision {precision!r} gives the exact results for this input.")
        return True
    say(f"Errors of precision {precision!r} on {device}, as shares of the largest exact value:")
    rows = []
    for name, error in outputs.items():
        figure = f"{error:.1e} of its elements differ" if name in labels else f"{error:.1e}"
        verdict = f"over the tolerance, {tolerance}" if error > tolerance else ""
        rows.append((f"output {name!r}", figure, verdict))
    for line in table(rows):
        say(f"  {line}")
    say("The workloads that lose most, with the errors of their inputs and of their results:")
    for loss in losses[:_LISTED_LOSSES]:
        say(f"  {loss.before:.1e} to {loss.after:.1e} at {loss.place}")
    return all(error <= tolerance for error in outputs.values())
