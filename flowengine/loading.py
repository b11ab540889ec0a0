"""The way from a model's graph to the one that is placed: choose outputs, pin, optimise."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple, cast

from flowengine.devices.device import Device
from flowengine.devices.discovery import canonical_name
from flowengine.devices.errors import DeviceError
from flowengine.importers.graph_ends import output_types
from flowengine.layers.graph import Graph as SourceGraph
from flowengine.ops.control import Body, ControlOp, bodies_of
from flowengine.ops.errors import InputError, ModelError
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.inline import InlinedControl
from flowengine.ops.sizes import Dim
from flowengine.ops.value_types import ValueType, output_parts
from flowengine.options import LoadOptions
from flowengine.passes import run_passes
from flowengine.passes.composites import expand_composites
from flowengine.passes.inlining import inline_control
from flowengine.passes.precision import store_halves
from flowengine.passes.rewrite import copy_graph


class Prepared(NamedTuple):
    """The graph that is ready to be placed."""

    graph: Graph
    outputs: dict[str, ValueType]  # as the caller sees them
    assumptions: Mapping[Dim, int]


def prepare_graph(
    model: SourceGraph, options: LoadOptions, devices: Sequence[Device], is_ours: bool = False
) -> Prepared:
    """`model` stays as it is, unless it `is_ours`: then it is emptied, to save memory."""
    pins = _match_pins(model, options.pins or {}, [device.name for device in devices])
    outputs, types = _chosen_outputs(model, options.outputs)
    graph = _optimised(model, outputs, pins, options, devices, is_ours)
    if options.returns_everything:
        folded = {name: value for name, value in graph.outputs.items() if not value.producer}
        graph.outputs = folded | {y.name: y for w in graph.workloads for y in w.outputs}
        types = {name: value.type for name, value in graph.outputs.items()}
    if options.precision == "fp16":
        _store_halves(graph)
    if not any(device.is_simulated for device in devices):  # which time the model's own nodes
        inline_control(graph, partial(_suits_one_device, devices))
    return Prepared(graph, types, dict(model.assumptions.values))


def _suits_every_device(devices: Sequence[Device], workload: Workload) -> bool:
    """All placements share one graph, so a composite stays whole only if that rules none out."""
    return not any(d.refusal(workload) for d in devices if workload.pin in (None, d.name))


def _suits_one_device(devices: Sequence[Device], control: Workload) -> bool:
    """Whether all of an inlined If or Loop would go to one device first, and that can run it."""
    assert isinstance(control.op, InlinedControl)

    def first_choice(workload: Workload) -> Device | None:
        asked = (device for device in devices if workload.pin in (None, device.name))
        return next((device for device in asked if not device.refusal(workload)), None)

    device = first_choice(control)
    inner = (w for w in control.op.body_workloads if not (w.is_view or isinstance(w.op, ControlOp)))
    return bool(device and device.runs_control) and all(first_choice(w) is device for w in inner)


def _chosen_outputs(
    graph: SourceGraph, names: Sequence[str] | None
) -> tuple[dict[str, Value], dict[str, ValueType]]:
    """The outputs' parts, and the outputs' types."""
    names = list(output_types(graph)) if names is None else names
    if not names:
        raise InputError("a model needs at least one output")
    tensors = graph.outputs if graph.outputs.keys() >= set(names) else _named_tensors(graph)
    parts, types = dict[str, Value](), dict[str, ValueType]()
    for name in names:
        if name not in tensors and name not in graph.structured_results:
            raise InputError(f"the model has no tensor {name!r}{_suggestion(name, tensors)}")
        kind = types[name] = graph.structured_results.get(name) or tensors[name].type
        if not tensors.keys() >= set(output_parts(name, kind)):
            raise InputError(f"{name!r} is a {kind}, which only the model's own outputs can be")
        parts |= {part: tensors[part] for part in output_parts(name, kind)}
    return parts, types


def _named_tensors(graph: SourceGraph) -> Mapping[str, Value]:
    """All that `outputs=` may ask for."""
    constants = {x for workload in graph.workloads for x in workload.inputs if x.is_constant}
    counts = Counter(x.name for x in constants)
    tensors: dict[str, Value] = {x.name: x for x in constants if counts[x.name] == 1}
    tensors |= {y.name: y for workload in graph.workloads for y in workload.outputs}
    return {**tensors, **graph.tensors, **graph.outputs}


def _match_pins(
    graph: SourceGraph, pins: Mapping[str, str], devices: Sequence[str]
) -> dict[str, str]:
    """The device of each source node that a pin matches."""
    matched: dict[str, tuple[str, str]] = {}
    for pattern, given in pins.items():
        device = canonical_name(given, devices)
        if device not in devices:
            raise DeviceError(f"pin {pattern!r} needs {device!r}: list it in the engine's devices")
        nodes = [node for node in graph.node_names if node == pattern or fnmatchcase(node, pattern)]
        if not nodes:
            raise InputError(
                f"pin {pattern!r} matches no node{_suggestion(pattern, graph.node_names)}"
            )
        for node in nodes:
            other, chosen = matched.setdefault(node, (pattern, device))
            if chosen != device:
                raise InputError(f"pins {other!r} and {pattern!r} put node {node!r} on two devices")
    return {node: device for node, (_, device) in matched.items()}


def _optimised(
    source: Body,
    outputs: Mapping[str, Value],
    pins: Mapping[str, str],
    options: LoadOptions,
    devices: Sequence[Device],
    is_ours: bool,
) -> Graph:
    """The same is done to the bodies in it."""
    graph = copy_graph(source, outputs, partial(_pin_of, pins))
    if is_ours:
        source.dismantle()
    graph = expand_composites(graph, partial(_suits_every_device, devices))
    graph = run_passes(graph, options.optimize)
    _require_declared_inputs(graph)
    for workload in graph.workloads:
        if isinstance(op := workload.op, ControlOp):
            bodies = (_optimised(b, b.outputs, pins, options, devices, is_ours) for b in op.bodies)
            workload.op = replace(op, bodies=tuple(bodies))
    return graph


def _require_declared_inputs(graph: Graph) -> None:
    read = [*(x for workload in graph.workloads for x in workload.inputs), *graph.outputs.values()]
    for x in {x for x in read if not (x.producer or x.is_constant)} - set(graph.inputs.values()):
        raise ModelError(f"input {x.name!r} is read, but it is no longer in graph.inputs")


def _store_halves(graph: Graph) -> None:
    store_halves(graph)
    for body in bodies_of(graph):
        _store_halves(cast(Graph, body))


def _pin_of(pins: Mapping[str, str], workload: Workload) -> str | None:
    """That of its own node, or else of the nearest node around it that has one."""
    nodes = (workload.sources[0], *workload.within)
    return next(filter(None, map(pins.get, nodes)), None) if pins else None


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=1)
    return f": did you mean {close[0]!r}?" if close else ""
