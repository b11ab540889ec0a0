"""Reads a model, and builds and optimises its graph for one case of its inputs.

A model that comes from the cache needs none of this, nor the importers, layers and passes.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from flowengine.carrying import with_carry, with_constants
from flowengine.devices.device import Device
from flowengine.forms import Form, blame_axis_names, key_of, unusual_cases, with_fixed_axes
from flowengine.importers import ModelSource
from flowengine.importers.interface import InputCase, Interface
from flowengine.importers.parsing import Builder
from flowengine.layers.graph import Graph
from flowengine.loading import Prepared, prepare_graph
from flowengine.ops import limits
from flowengine.ops.assumptions import NeedsExample
from flowengine.ops.errors import InputError, ModelError, UnsupportedError
from flowengine.options import LoadOptions


class Built(NamedTuple):
    """A model as it is for its usual inputs."""

    interface: Interface
    prepared: Prepared | None  # None if it needs a request's shapes, or unusual inputs
    is_final: bool  # whether no request can need another graph


def build_usual(
    source: ModelSource,
    options: LoadOptions,
    devices: Sequence[Device],
    once_parsed: Callable[[Interface], object],
) -> Built:
    interface, build = _parsed(source, options, once_parsed)
    graph = _usual_graph(interface, build)
    del build  # which holds the whole file
    if graph is None:
        return Built(interface, None, False)
    prepared = prepare_graph(graph, options, devices, not source.is_graph, interface)
    has_cases = interface.optional_inputs or interface.repeats_names
    has_others = has_cases or graph.assumptions.checks_data or prepared.assumptions
    return Built(interface, prepared, not has_others)


def build_case(
    source: ModelSource,
    options: LoadOptions,
    devices: Sequence[Device],
    form: Form,
    case: InputCase,
) -> Prepared:
    """`case` is that of the request whose form is given."""
    interface, build = _parsed(source, options)
    graph = _graph_for(form, case, interface, build)
    del build
    return prepare_graph(graph, options, devices, True, interface)


def _parsed(
    source: ModelSource,
    options: LoadOptions,
    once_parsed: Callable[[Interface], object] = lambda _: None,
) -> tuple[Interface, Builder]:
    """With `constants=` and `carry=` applied."""
    declared, build_as_declared, default_of = source.parse()
    once_parsed(declared)
    fixed = with_constants(declared, options.constants or {})
    interface = with_carry(fixed, options.carry or {})

    def build(case: InputCase) -> Graph:
        return build_as_declared(replace(case, constants=fixed.constants))

    if defaulted := interface.carried.keys() & declared.optional_inputs.keys():
        defaults = {name: default_of(name) for name in sorted(defaulted)}
        interface = replace(interface, initial={**interface.initial, **defaults})
    return interface, build


def _graph_for(form: Form, case: InputCase, interface: Interface, build: Builder) -> Graph:
    """Where a layer cannot take an open axis, vectors are fixed, and then all inputs."""
    attempts = [case, with_fixed_axes(case, 1), with_fixed_axes(case, limits.RANK)]
    for attempt in {key_of(each): each for each in attempts}.values():
        try:
            return build(attempt)
        except (ModelError, UnsupportedError) as error:
            problem = type(error), str(error)
        blame_axis_names(interface, form)
    if problem[0] is not ModelError:
        raise UnsupportedError(problem[1])
    raise InputError(f"the model cannot run on these inputs: {problem[1]}")


def _usual_graph(interface: Interface, build: Builder) -> Graph | None:
    """None if the model needs a request's shapes, or is valid only for unusual inputs."""
    with suppress(NeedsExample):
        try:
            return build(interface.usual_case())
        except ModelError:
            if not any(_builds(case, build) for case in unusual_cases(interface)):
                raise
    return None


def _builds(case: InputCase, build: Builder) -> bool:
    try:
        build(case)
    except NeedsExample:
        raise
    except (ModelError, UnsupportedError):
        return False
    return True
