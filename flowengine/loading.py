"""The way from a model's graph to the one that is placed: choose outputs, pin, optimise."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple, cast

from flowengine import carrying
from flowengine.devices.device import Device
from flowengine.devices.discovery import canonical_name
from flowengine.devices.errors import DeviceError
from flowengine.importers.graph_ends import output_types
from flowengine.importers.interface import Carry, Interface, next_of
from flowengine.inputs import chosen_names
from flowengine.layers.graph import Graph as SourceGraph
from flowengine.ops.control import ControlOp, bodies_of
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.errors import InputError, ModelError
from flowengine.ops.formula import Formula
from flowengine.ops.graph import Body, Graph, Value, Workload
from flowengine.ops.inline import InlinedControl
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, TensorType
from flowengine.ops.value_types import ValueType, output_parts
from flowengine.options import LoadOptions
from flowengine.passes import run_passes
from flowengine.passes.composites import expand_composites
from flowengine.passes.conv_chains import chain_convolutions
from flowengine.passes.inlining import inline_control
from flowengine.passes.precision import allow_16_bits, store_halves
from flowengine.passes.rewrite import copy_graph


class Prepared(NamedTuple):
    """The graph that is ready to be placed."""

    graph: Graph
    parts: Mapping[str, TensorType]  # its inputs, as the caller sees them
    outputs: dict[str, ValueType]  # likewise
    assumptions: Mapping[Dim, int]
    carry: Carry


def prepare_graph(
    model: SourceGraph,
    options: LoadOptions,
    devices: Sequence[Device],
    is_ours: bool = False,
    interface: Interface | None = None,
) -> Prepared:
    """`model` stays as it is, unless it `is_ours`: then it is emptied, to save memory.

    `interface` says which inputs are constant or carried, if any are.
    """
    carried, constants = (interface.carried, interface.constants) if interface else ({}, {})
    pins = _match_pins(model, options.pins or {}, [device.name for device in devices])
    outputs, types = _chosen_outputs(model, options.outputs, carried)
    graph = _copied(model, outputs, pins, is_ours)
    carrying.fix_constants(graph, constants)
    parts = {name: x.type for name, x in graph.inputs.items()}
    next_types = {name: carrying.next_type(graph, name) for name in carried}
    for name, output in carried.items():
        carrying.require_fit(name, parts[name], output, next_types[name])
    first_axes = carrying.store_growing_axes_first(graph, carried)
    graph = _optimised(graph, pins, options, devices, is_ours)
    if options.precision == "fp16":
        _store_halves(graph)
    if options.precision == "fast":
        allow_16_bits(graph)
    is_simulated = any(device.is_simulated for device in devices)  # and times the model's own nodes
    if options.optimize and not is_simulated:
        chain_convolutions(graph, partial(_suits_chain, devices))
    if options.returns_everything:
        _return_everything(graph)
        types = {name: value.type for name, value in graph.outputs.items()}
    if not is_simulated:
        inline_control(graph, partial(_suits_one_device, devices))
    carrying.note_appends(graph, first_axes)
    assumptions = dict(model.assumptions.values)
    return Prepared(graph, parts, types, assumptions, Carry(first_axes, next_types))


def _return_everything(graph: Graph) -> None:
    """A result that is stored as halves stays so for its readers, and is returned as a copy."""
    copy = Elementwise(Formula((FLOAT32,)))
    graph.outputs = {name: value for name, value in graph.outputs.items() if not value.producer}
    for y in [y for workload in graph.workloads for y in workload.outputs]:
        graph.outputs[y.name] = graph.add(copy, [y], "copy").outputs[0] if y.type.is_halved else y


def _deciding(devices: Sequence[Device], workload: Workload) -> list[Device]:
    """The devices that have a say in whether a composite, an If or a Loop stays whole.

    A plug-in can take only their parts. Splitting them for its sake would slow cpu and opencl, so
    beside those it takes a pin.
    """
    if workload.pin:
        return [device for device in devices if device.name == workload.pin]
    has_kernels = any(device.runs_control for device in devices)
    return [device for device in devices if not (device.is_plugin and has_kernels)]


def _suits_every_device(devices: Sequence[Device], workload: Workload) -> bool:
    """All placements share one graph, so a composite stays whole only if that rules none out."""
    return not any(device.refusal(workload) for device in _deciding(devices, workload))


def _suits_chain(devices: Sequence[Device], chain: Workload, members: Sequence[Workload]) -> bool:
    """Whether a device can run it, and none would lose a convolution that it could run alone."""
    allowed = [device for device in devices if chain.pin in (None, device.name)]
    refusing = [device for device in allowed if device.refusal(chain)]
    return refusing != allowed and all(d.refusal(each) for d in refusing for each in members)


def _suits_one_device(devices: Sequence[Device], control: Workload) -> bool:
    """Whether all of an inlined If or Loop would go to one device first, and that can run it."""
    assert isinstance(control.op, InlinedControl)

    def first_choice(workload: Workload) -> Device | None:
        return next((d for d in _deciding(devices, workload) if not d.refusal(workload)), None)

    device = first_choice(control)
    inner = (w for w in control.op.body_workloads if not (w.is_view or isinstance(w.op, ControlOp)))
    return bool(device and device.runs_control) and all(first_choice(w) is device for w in inner)


def _chosen_outputs(
    graph: SourceGraph, names: Sequence[str] | None, carried: Mapping[str, str]
) -> tuple[dict[str, Value], dict[str, ValueType]]:
    """The outputs' parts with the carried inputs' next values, and the outputs' types."""
    names = chosen_names(output_types(graph), names, carried)
    tensors = graph.outputs if graph.outputs.keys() >= set(names) else _named_tensors(graph)
    parts, types = dict[str, Value](), dict[str, ValueType]()
    for name in names:
        if name not in tensors and name not in graph.structured_results:
            raise InputError(f"the model has no tensor {name!r}{_suggestion(name, tensors)}")
        kind = types[name] = graph.structured_results.get(name) or tensors[name].type
        if not tensors.keys() >= set(output_parts(name, kind)):
            raise InputError(f"{name!r} is a {kind}, which only the model's own outputs can be")
        parts |= {part: tensors[part] for part in output_parts(name, kind)}
    for name, output in carried.items():
        if output not in graph.outputs:
            kind = graph.structured_results[output]
            raise InputError(f"output {output!r} is {kind}, which cannot be carried")
        parts[next_of(name)] = graph.outputs[output]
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


def _copied(
    source: Body, outputs: Mapping[str, Value], pins: Mapping[str, str], is_ours: bool
) -> Graph:
    graph = copy_graph(source, outputs, partial(_pin_of, pins))
    if is_ours:
        source.dismantle()
    return graph


def _optimised(
    graph: Graph,
    pins: Mapping[str, str],
    options: LoadOptions,
    devices: Sequence[Device],
    is_ours: bool,
) -> Graph:
    """The same is done to copies of the bodies in it."""
    graph = expand_composites(graph, partial(_suits_every_device, devices))
    graph = run_passes(graph, options.optimize)
    _require_declared_inputs(graph)
    for workload in graph.workloads:
        if isinstance(op := workload.op, ControlOp):
            copies = (_copied(body, body.outputs, pins, is_ours) for body in op.bodies)
            bodies = (_optimised(body, pins, options, devices, is_ours) for body in copies)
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
