"""A loaded model's variants: it is compiled once for each case of its inputs that needs it.

Most models have one, which serves all their shapes. Another is compiled when a request gives an
optional input, a sequence of another length, a tensor of another rank, or two extents for one axis
name, or breaks an assumption that the graph was built on (layers/assumptions.py).
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from flowengine.devices.errors import ClosedError
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.forms import Form, case_of, declared_parts
from flowengine.importers import ModelSource, Source
from flowengine.importers.interface import Given, InputCase
from flowengine.inputs import sizes_of
from flowengine.layers.assumptions import NeedsExample
from flowengine.layers.graph import Graph
from flowengine.loading import LoadOptions, Prepared, declared_outputs, prepare_graph
from flowengine.ops.errors import InputError, ModelError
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
    last_use: int = 0

    def __post_init__(self) -> None:
        self.gives_numbers = all(map(is_numeric, self.outputs.values()))

    def sizes_for(self, form: Form) -> Sizes | None:
        """None unless it can run that request."""
        if form.given != self.given:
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

    def __init__(self, runtime: Runtime, source: Source, options: LoadOptions) -> None:
        self.runtime, self._options = runtime, options
        self.first: Variant | None = None  # unless nothing can be compiled before a request comes
        self.recent: dict[Hashable, Choice] = {}  # by any key that tells forms apart
        self._others: list[Variant] = []
        self._guards: dict[Hashable, list[Guard]] = {}  # of cases that were not worth compiling
        self._compiling = PrioritySemaphore("compiling", 1)
        self._uses = itertools.count(1)
        self._source: ModelSource | None = None
        self._is_closed = False
        work = Work(runtime.context, Cancellation())
        call_with_cleanup(partial(self._load, source, work), work.end)

    @property
    def outputs(self) -> Mapping[str, ValueType]:
        return self.first.outputs if self.first else declared_outputs(self.interface, self._options)

    def require_open(self) -> None:
        if self._is_closed:
            raise ClosedError("the model, or its engine, is closed")

    def close(self) -> None:
        self._is_closed, self._source = True, None
        for variant in self._all():
            variant.close()

    def find(self, form: Form, key: Hashable = None) -> Choice | None:
        """The oldest variant that fits. With a key, the answer is noted in `recent`."""
        for variant in self._all():
            if (sizes := variant.sizes_for(form)) is not None:
                if key is not None:
                    remember(self.recent, key, Choice(variant, sizes), _CACHED_SHAPES)
                return Choice(variant, sizes)
        return None

    def acquire(
        self, work: Work, leases: list[Lease], form: Form, key: Hashable = None
    ) -> Steps[tuple[Choice, Router]]:
        """Begins the work, and makes it hold the variant for this form. `leases` are the work's."""
        work.begin()
        while True:
            choice = self.recent.get(key) or self.find(form, key)
            if choice is None:
                case = self._case_of(form)
                add = partial(self._add, form, case, work.cancellation)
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
            self.recent.pop(key, None)  # it has just made way for a newer one

    def _all(self) -> list[Variant]:
        return [self.first, *self._others] if self.first else self._others

    def _load(self, given: Source, work: Work) -> None:
        work.begin()
        source = ModelSource(given, self._options.signature, self._options.shapes)
        self.interface, build = source.parse()
        try:
            case = self.interface.usual_case()
            graph = build(case)
        except NeedsExample:
            pass
        else:
            del build  # which holds the whole file
            self.first = self._compiled(case, self._prepared(graph, source), work.cancellation)
        is_final = self.first and not (self.first.assumptions or self.interface.has_other_cases)
        if not (is_final or source.is_graph):
            source.detach()
            self._source = source

    def _case_of(self, form: Form) -> InputCase:
        """Raises InputError for a request that no variant could run."""
        case = case_of(self.interface, form)
        self.require_open()
        if self._source is None:
            self._require_equal_extents(form)
            raise InputError(
                "these shapes change a rank in this Graph, which was read for other ones: "
                "load the model's file itself"
            )
        self._require_guards(form, case, self._guards.get(_key_of(case), []))
        return case

    def _require_guards(self, form: Form, case: InputCase, guards: Sequence[Guard]) -> None:
        """Two extents for one axis name are a mistake after all, if a node needs them equal."""
        if any(fails(guard, case.example or {}) for guard in guards):
            self._require_equal_extents(form)

    def _require_equal_extents(self, form: Form) -> None:
        sizes_of(form.shapes, declared_parts(self.interface, form))

    def _add(self, form: Form, case: InputCase, asker: Cancellation) -> None:
        if (source := self._source) is None or self.find(form):
            return
        _, build = source.parse()
        try:
            prepared = self._prepared(build(case), source)
        except ModelError as error:
            self._require_equal_extents(form)
            raise InputError(f"the model cannot run on these inputs: {error}") from None
        del build
        if case.parts != declared_parts(self.interface, form):
            guards = list({g: None for w in prepared.graph.workloads for g in w.guards()})
            if not prepared.assumptions:
                remember(self._guards, _key_of(case), guards, _CACHED_SHAPES)
            self._require_guards(form, case, guards)
        # Without the asker's deadline, or requests with a short timeout would never get a variant.
        cancellation = Cancellation()
        asker.listen(cancellation.cancel)
        new = self._compiled(case, prepared, cancellation)
        new.last_use = next(self._uses)
        unused = sorted(self._others, key=lambda v: v.last_use)[: 1 - MOST_VARIANTS]
        self._others = [*(variant for variant in self._others if variant not in unused), new]
        for variant in self._all() if self._is_closed else unused:
            variant.close()

    def _prepared(self, graph: Graph, source: ModelSource) -> Prepared:
        return prepare_graph(graph, self._options, self.runtime.devices, not source.is_graph)

    def _compiled(self, case: InputCase, prepared: Prepared, cancellation: Cancellation) -> Variant:
        graph, outputs, assumptions = prepared
        parts = {name: value.type for name, value in graph.inputs.items()}
        compiled = self.runtime.compile(graph, self._options, cancellation)
        return Variant(case.given, parts, assumptions, outputs, *compiled)


def _key_of(case: InputCase) -> Hashable:
    return case.given, tuple(case.parts.items())
