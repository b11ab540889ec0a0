"""A loaded model's variants: it is compiled once for each case of its inputs that needs it.

Most models have one, which serves all their shapes. Another is compiled when a request gives an
optional input, a sequence of another length, a tensor of another rank, or two extents for one axis
name, or breaks an assumption that the graph was built on (ops/assumptions.py).
"""

import itertools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple

from flowengine.cache.models import ModelCache
from flowengine.devices.device import ModelOutline
from flowengine.devices.errors import ClosedError, OutOfMemoryError
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.cleanup import call_with_cleanup
from flowengine.devices.sync.job_context import JobContext
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.forms import Form, blame_axis_names, case_of, declared_parts, key_of
from flowengine.importers import ModelSource, Source
from flowengine.importers.interface import Carry, Given, InputCase, Interface, next_of
from flowengine.inputs import chosen_names, sizes_of
from flowengine.ops.errors import InputError
from flowengine.ops.guards import Guard, fails
from flowengine.ops.sizes import Dim, Sizes, evaluate
from flowengine.ops.types import TensorType
from flowengine.ops.value_types import UnrankedType, ValueType, is_numeric
from flowengine.options import LoadOptions
from flowengine.runtime import Runtime
from flowengine.schedulers.caching import remember
from flowengine.schedulers.execution.effects import Call, Steps
from flowengine.schedulers.execution.work import Work
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.images import Image
from flowengine.schedulers.routing.router import Router
from flowengine.schedulers.tracing.trace import ModelLabel

if TYPE_CHECKING:
    from flowengine.loading import Prepared

MOST_VARIANTS = 8  # besides the one that was compiled at load; each has a copy of the weights
UNNAMED = "model"  # the name of one that has no file
_CACHED_SHAPES = 1024


@dataclass(eq=False)
class Variant:
    """The model as it is compiled for one case of its inputs."""

    given: Given
    parts: Mapping[str, TensorType]
    assumptions: Mapping[Dim, int]
    outputs: Mapping[str, ValueType]
    carry: Carry
    router: Router | None  # until it is closed
    lease: Lease  # on the weights
    background: Cancellation  # of what the variant does by itself
    form: Form | None  # of the request that it was compiled for
    last_use: int = 0
    has_answered: bool = False

    @cached_property
    def gives_numbers(self) -> bool:
        return all(map(is_numeric, self.outputs.values()))

    def sizes_for(self, form: Form) -> Sizes | None:
        """None unless it can run that request."""
        if form.given != self.given or form.squeezed != (self.form.squeezed if self.form else ()):
            return None
        return _sizes_for(form, self.parts, self.assumptions)

    def close(self) -> None:
        """Frees its memory once its running requests end."""
        self.router = None
        self.background.cancel()
        self.lease.let_go(self.background)


class StoredVariant(NamedTuple):
    """What the cache keeps of a variant."""

    given: Given
    parts: Mapping[str, TensorType]
    assumptions: Mapping[Dim, int]
    outputs: Mapping[str, ValueType]
    carry: Carry
    guards: list[Guard]  # of all its workloads, if it sets apart axes that share a name
    image: Image


class StoredModel(NamedTuple):
    """What the cache keeps of a load."""

    interface: Interface
    first: StoredVariant | None
    is_final: bool  # whether no request can need another variant


class Choice(NamedTuple):
    """The variant for a request, and the values of its named sizes."""

    variant: Variant
    sizes: Sizes


class Variants:
    """Loads a model, finds the variant for each request, and compiles those that are missing."""

    interface: Interface

    def __init__(
        self, runtime: Runtime, source: Source, options: LoadOptions, name: str | None = None
    ) -> None:
        if not (name is None or (isinstance(name, str) and name)):
            raise InputError(f"name must be some text, or None, got {name!r}")
        self.runtime, self.options = runtime, options
        stem = PurePath(source).stem if isinstance(source, str | os.PathLike) else UNNAMED
        self.name = name or stem
        self.first: Variant | None = None  # unless nothing can be compiled before a request comes
        self._recent: dict[Hashable, Choice] = {}  # by any key that tells forms apart
        self._others: list[Variant] = []
        self._guards: dict[Hashable, list[Guard]] = {}  # of cases that were not worth compiling
        self._compiling = PrioritySemaphore("compiling", 1)
        self._uses = itertools.count(1)
        self._source: ModelSource | None = None  # if it may be needed for another variant
        self._cache: ModelCache | None = None  # likewise
        self._closing = Cancellation()
        self.require_open = self._closing.check
        work = Work(runtime.context, Cancellation())
        call_with_cleanup(partial(self._load, source, work), work.end)
        _ = self.label  # even a model with no variant yet has its number by now

    @cached_property
    def label(self) -> ModelLabel:
        """Made on first use, so that a file which cannot be read takes no number."""
        return ModelLabel(next(self.runtime.context.tracer.model_numbers), self.name)

    @property
    def outputs(self) -> Mapping[str, ValueType]:
        return self.first.outputs if self.first else _declared_outputs(self.interface, self.options)

    @property
    def routers(self) -> list[Router]:
        return [router for variant in self._all() if (router := variant.router)]

    def close(self) -> None:
        self._closing.cancel(_closed)
        self._source = self._cache = None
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
        options = self.options
        source = ModelSource(given, options.signature, options.shapes, options.overrides)
        cache = ModelCache(self.runtime, source, options)
        with self.runtime.loading():
            stored = cache.find(None, partial(self._restore_first, work.cancellation))
            stored = stored or self._compile_first(source, cache, work.cancellation)
        self.interface = stored.interface
        if not (stored.is_final or source.is_graph):
            source.detach()
            self._source, self._cache = source, cache

    def _restore_first(self, cancellation: Cancellation, stored: StoredModel) -> StoredModel:
        self.first = stored.first and self._restored(stored.first, None, cancellation)
        return stored

    def _compile_first(
        self, source: ModelSource, cache: ModelCache, cancellation: Cancellation
    ) -> StoredModel:
        from flowengine.building import build_usual

        interface, prepared, is_final = build_usual(
            source, self.options, self.runtime.devices, cache.note_parsed
        )
        first = None
        if prepared:
            given = interface.usual_case().given
            self.first, first = self._compiled(given, None, prepared, [], cancellation)
        stored = StoredModel(interface, first, is_final)
        cache.store(None, stored, _awaiting_answer(self.first))
        return stored

    def _case_of(self, form: Form) -> InputCase:
        """Raises InputError for a request that no variant could run."""
        case = case_of(self.interface, form)
        self.require_open()
        if self._source is None:
            blame_axis_names(self.interface, form)
            raise InputError(
                "these inputs change a rank, or how an attention's cache is filled, in this Graph, "
                "which was read for other ones: load the model's file itself"
            )
        self._require_guards(form, case, self._guards.get(key_of(case), []))
        return case

    def _require_guards(self, form: Form, case: InputCase, guards: Sequence[Guard]) -> None:
        """Two extents for one axis name are a mistake after all, if a node needs them equal."""
        if any(fails(guard, case.example or {}) for guard in guards):
            blame_axis_names(self.interface, form)

    def _check_guards(
        self, form: Form, case: InputCase, guards: list[Guard], assumptions: Mapping[Dim, int]
    ) -> None:
        """For a new variant. If its guards hold for the whole case, they are kept for next time."""
        if guards and not assumptions:
            remember(self._guards, key_of(case), guards, _CACHED_SHAPES)
        self._require_guards(form, case, guards)

    def _add(self, form: Form, case: InputCase) -> None:
        """Only closing stops it, or requests that give up early would never get their variant."""
        source, cache = self._source, self._cache
        if source is None or cache is None or self.find(form):
            return
        try:
            with self.runtime.loading():
                new = self._new_variant(form, case, source, cache)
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

    def _new_variant(
        self, form: Form, case: InputCase, source: ModelSource, cache: ModelCache
    ) -> Variant:
        """The cache has one variant for a case, and one for each example that this does not fit."""
        general, is_taken = (case.given, dict(case.parts), case.squeezed), False
        particular = general, case.example

        def restore(stored: StoredVariant) -> Variant | None:
            nonlocal is_taken
            is_taken = True
            if _sizes_for(form, stored.parts, stored.assumptions) is None:
                return None
            self._check_guards(form, case, stored.guards, stored.assumptions)
            return self._restored(stored, form, self._closing)

        source.require_unchanged()
        if found := cache.find(general, restore) or cache.find(particular, restore):
            return found

        from flowengine.building import build_case

        prepared = build_case(source, self.options, self.runtime.devices, form, case)
        guards = []
        if case.parts != declared_parts(self.interface, form):
            guards = list({g: None for w in prepared.graph.workloads for g in w.guards()})
        self._check_guards(form, case, guards, prepared.assumptions)
        new, stored = self._compiled(case.given, form, prepared, guards, self._closing)
        cache.store(particular if is_taken else general, stored, _awaiting_answer(new))
        return new

    def _show_to_devices(self, prepared: "Prepared") -> None:
        graph, names = prepared.graph, prepared.carry.next_types
        carried = {graph.inputs[name]: graph.outputs[next_of(name)] for name in names}
        number, devices = self.label.number, [device.name for device in self.runtime.devices]
        model = ModelOutline(graph, self.name, number, prepared.outputs, carried, devices)
        for device in self.runtime.devices:
            device.study(model)

    def _compiled(
        self,
        given: Given,
        form: Form | None,
        prepared: "Prepared",
        guards: list[Guard],
        cancellation: Cancellation,
    ) -> tuple[Variant, StoredVariant]:
        self._show_to_devices(prepared)
        graph, parts, outputs, assumptions, carry = prepared
        compiled, image = self.runtime.compile(graph, self.options, self.label, cancellation)
        stored = StoredVariant(given, parts, assumptions, outputs, carry, guards, image)
        return Variant(given, parts, assumptions, outputs, carry, *compiled, form), stored

    def _restored(
        self, stored: StoredVariant, form: Form | None, cancellation: Cancellation
    ) -> Variant:
        given, parts, assumptions, outputs, carry, _, image = stored
        compiled = self.runtime.restore(image, self.options, self.label, cancellation)
        return Variant(given, parts, assumptions, outputs, carry, *compiled, form)


def _sizes_for(
    form: Form, parts: Mapping[str, TensorType], assumptions: Mapping[Dim, int]
) -> Sizes | None:
    try:
        sizes = sizes_of(form.shapes, parts)
    except InputError:
        return None
    holds = all(evaluate(dim, sizes) == value for dim, value in assumptions.items())
    return sizes if holds else None


def _awaiting_answer(variant: Variant | None) -> Callable[[], bool]:
    """It does not keep the variant alive."""
    reference = weakref.ref(variant) if variant else lambda: None
    return lambda: bool((found := reference()) and found.router and not found.has_answered)


def _declared_outputs(interface: Interface, options: LoadOptions) -> dict[str, ValueType]:
    """For a model that has no graph yet."""
    names = chosen_names(interface.outputs, options.outputs, interface.carried)
    return {name: interface.outputs.get(name, UnrankedType(None)) for name in names}


def _closed() -> ClosedError:
    return ClosedError("the model, or its engine, is closed")
