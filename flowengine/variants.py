"""A loaded model's variants: it is compiled once for each case of its inputs that needs it.

Most models have one, which serves all their shapes. Another is compiled when a request gives an
optional input, a sequence of another length, a tensor of another rank, or two extents for one axis
name, or breaks an assumption that the graph was built on (layers/assumptions.py).
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from flowengine.devices.errors import ClosedError, OutOfMemoryError
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.forms import Form, case_of, declared_parts, unusual_cases, with_fixed_axes
from flowengine.importers import ModelSource, Source
from flowengine.importers.interface import Given, InputCase, Interface
from flowengine.importers.parsing import Builder
from flowengine.inputs import sizes_of
from flowengine.layers.assumptions import NeedsExample
from flowengine.layers.graph import Graph
from flowengine.loading import LoadOptions, Prepared, declared_outputs, prepare_graph
from flowengine.ops import limits
from flowengine.ops.errors import InputError, ModelError, UnsupportedError
from flowengine.ops.guards import Guard, fails
from flowengine.ops.sizes import Dim, Sizes, evaluate
from flowengine.ops.types import TensorType
from flowengine.ops.value_types import ValueType, is_numeric
from flowengine.runtime import Runtime
from flowengine.schedulers.caching import remember
from flowengine.schedulers.execution.effects import Call, Steps
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.router import Router

MOST_VARIANTS = 8  # besides the one that was compiled at load; each has a copy of the weights
_CACHED_SHAPES = 1024


@dataclass(eq=False)
class Variant:
    """The model as it is compiled for one case of its inputs."""

    given: Given
    parts: Mapping[str, TensorType]
    assumptions: Mapping[Dim, int]
    outputs: Mapping[str, ValueType]
    router: Router | None  # until it is closed
    lease: Lease  # on the weights
    background: Cancellation  # of what the variant does by itself
    form: Form | None  # of the request that it was compiled for
    last_use: int = 0

    @cached_property
    def gives_numbers(self) -> bool:
        return all(map(is_numeric, self.outputs.values()))

    def sizes_for(self, form: Form) -> Sizes | None:
        """None unless it can run that request."""
        if form.given != self.given or form.squeezed != (self.form.squeezed if self.form else ()):
            return None
        try:
            sizes = sizes_of(form.shapes, self.parts)
        except InputError:
            return None
        holds = all(evaluate(dim, sizes) == value for dim, value in self.assumptions.items())
        return sizes if holds else None

    def close(self) -> None:
        """Frees its memory once its running requests end."""
        self.router = None
        self.background.cancel()
        self.lease.let_go(self.background)


class Choice(NamedTuple):
    """The variant for a request, and the values of its named sizes."""

    variant: Variant
    sizes: Sizes


class Variants:
    """Loads a model, finds the variant for each request, and compiles those that are missing."""

    interface: Interface

    def __init__(self, runtime: Runtime, source: Source, options: LoadOptions) -> None:
        self.runtime, self._options = runtime, options
        self.first: Variant | None = None  # unless nothing can be compiled before a request comes
        self._recent: dict[Hashable, Choice] = {}  # by any key that tells forms apart
        self._others: list[Variant] = []
        self._guards: dict[Hashable, list[Guard]] = {}  # of cases that were not worth compiling
        self._compiling = PrioritySemaphore("compiling", 1)
        self._uses = itertools.count(1)
        self._source: ModelSource | None = None
        self._closing = Cancellation()
        work = Work(runtime.context, Cancellation())
        call_with_cleanup(partial(self._load, source, work), work.end)

    @property
    def outputs(self) -> Mapping[str, ValueType]:
        return self.first.outputs if self.first else declared_outputs(self.interface, self._options)

    def require_open(self) -> None:
        self._closing.check()

    def close(self) -> None:
        self._closing.cancel(_closed)
        self._source = None
        for variant in self._all():
            variant.close()

    def usual(self, key: Hashable) -> tuple[Choice, Router] | None:
        """The first variant, if it has run this form before and its outputs need no joining.

        It is never freed to make room, so a request may use it without `acquire`.
        """
        choice, first = self._recent.get(key), self.first
        if choice and first and choice.variant is first and first.gives_numbers and first.router:
            return choice, first.router
        return None

    def find(self, form: Form, key: Hashable = None) -> Choice | None:
        """The oldest variant that fits. With a key, the answer is noted in the cache."""
        for variant in self._all():
            if (sizes := variant.sizes_for(form)) is not None:
                if key is not None:
                    remember(self._recent, key, Choice(variant, sizes), _CACHED_SHAPES)
                return Choice(variant, sizes)
        return None

    def acquire(
        self, work: Work, leases: list[Lease], form: Form, key: Hashable = None
    ) -> Steps[tuple[Choice, Router]]:
        """Begins the work, and makes it hold the variant for this form. `leases` are the work's."""
        work.begin()
        while True:
            choice = self._recent.get(key) or self.find(form, key)
            if choice is None:
                case = self._case_of(form)
                add = partial(self._add, form, case)
                yield Call(
                    partial(self._compiling.call, JobContext(ORDINARY, work.cancellation), add)
                )
                work.cancellation.check()
                continue
            leases.append(choice.variant.lease)
            work.begin()
            if router := choice.variant.router:
                choice.variant.last_use = next(self._uses)
                return choice, router
            self._recent.pop(key, None)  # it has just made way for a newer one

    def _all(self) -> list[Variant]:
        return [self.first, *self._others] if self.first else self._others

    def _load(self, given: Source, work: Work) -> None:
        work.begin()
        source = ModelSource(given, self._options.signature, self._options.shapes)
        self.interface, build = source.parse()
        graph = _usual_graph(self.interface, build)
        del build  # which holds the whole file
        if graph is not None:
            prepared = prepare_graph(
                graph, self._options, self.runtime.devices, not source.is_graph
            )
            self.first = self._compiled(
                self.interface.usual_case(), None, prepared, work.cancellation
            )
        has_others = self.interface.optional_inputs or self.interface.repeats_names
        has_others = has_others or (graph is not None and graph.assumptions.checks_data)
        is_final = self.first and not (self.first.assumptions or has_others)
        if not (is_final or source.is_graph):
            source.detach()
            self._source = source

    def _case_of(self, form: Form) -> InputCase:
        """Raises InputError for a request that no variant could run."""
        case = case_of(self.interface, form)
        self.require_open()
        if self._source is None:
            self._blame_axis_names(form)
            raise InputError(
                "these inputs change a rank in this Graph, which was read for other ones: "
                "load the model's file itself"
            )
        self._require_guards(form, case, self._guards.get(_key_of(case), []))
        return case

    def _require_guards(self, form: Form, case: InputCase, guards: Sequence[Guard]) -> None:
        """Two extents for one axis name are a mistake after all, if a node needs them equal."""
        if any(fails(guard, case.example or {}) for guard in guards):
            self._blame_axis_names(form)

    def _blame_axis_names(self, form: Form) -> None:
        """Raises the error that names two inputs, if the form has two extents for one name."""
        sizes_of(form.shapes, declared_parts(self.interface, form))

    def _add(self, form: Form, case: InputCase) -> None:
        """Only closing stops it, or requests that give up early would never get their variant."""
        if (source := self._source) is None or self.find(form):
            return
        graph = self._graph_for(form, case, source.parse().build)
        prepared = prepare_graph(graph, self._options, self.runtime.devices, is_ours=True)
        if case.parts != declared_parts(self.interface, form):
            guards = list({g: None for w in prepared.graph.workloads for g in w.guards()})
            if not prepared.assumptions:
                remember(self._guards, _key_of(case), guards, _CACHED_SHAPES)
            self._require_guards(form, case, guards)
        try:
            new = self._compiled(case, form, prepared, self._closing)
        except OutOfMemoryError:
            if not self._others:
                raise
            self._keep([])  # and the request asks again
            return
        new.last_use = next(self._uses)
        needed = [old for old in self._others if old.form and new.sizes_for(old.form) is None]
        newest = sorted([*needed, new], key=lambda variant: variant.last_use)[-MOST_VARIANTS:]
        self._keep([variant for variant in (*needed, new) if variant in newest])
        if self._closing.flag[0]:
            new.close()

    def _keep(self, variants: list[Variant]) -> None:
        """Frees all the others, except the first."""
        before, self._others = self._others, variants
        for variant in set(before) - set(variants):
            variant.close()

    def _graph_for(self, form: Form, case: InputCase, build: Builder) -> Graph:
        """Where a layer cannot take an open axis, vectors are fixed, and then all inputs."""
        attempts = [case, with_fixed_axes(case, 1), with_fixed_axes(case, limits.RANK)]
        for attempt in {_key_of(each): each for each in attempts}.values():
            try:
                return build(attempt)
            except (ModelError, UnsupportedError) as error:
                problem = type(error), str(error)
            self._blame_axis_names(form)
        if problem[0] is not ModelError:
            raise UnsupportedError(problem[1])
        raise InputError(f"the model cannot run on these inputs: {problem[1]}")

    def _compiled(
        self, case: InputCase, form: Form | None, prepared: Prepared, cancellation: Cancellation
    ) -> Variant:
        graph, outputs, assumptions = prepared
        parts = {name: value.type for name, value in graph.inputs.items()}
        compiled = self.runtime.compile(graph, self._options, cancellation)
        return Variant(case.given, parts, assumptions, outputs, *compiled, form)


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


def _closed() -> ClosedError:
    return ClosedError("the model, or its engine, is closed")


def _key_of(case: InputCase) -> Hashable:
    return case.given, tuple(case.parts.items()), case.squeezed
