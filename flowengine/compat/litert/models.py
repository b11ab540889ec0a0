"""Loads a subgraph as a model, and again when its inputs get shapes that the model cannot take."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from flowengine.compat.engines import shared_engine
from flowengine.devices import host
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.engine import Engine, Model
from flowengine.importers.tflite.names import distinct_names, end_names, tensor_name, updated_name
from flowengine.importers.tflite.outline import Outline
from flowengine.ops.sizes import Sizes, names_in
from flowengine.ops.types import TensorType
from flowengine.schedulers.execution import blocking
from flowengine.schedulers.routing.auto_placer import ORDINARY
from flowengine.schedulers.routing.router import Router

Shape: TypeAlias = tuple[int, ...]
_OpenShape: TypeAlias = tuple[int | None, ...]


class Settings(NamedTuple):
    """What all the subgraphs of one interpreter are loaded from, and with."""

    file: Outline
    name: str | None
    threads: int | None
    preserves_all: bool


class SubgraphModel:
    """The model for one subgraph. `inputs` and `outputs` map its names to tensors' numbers.

    It starts with the shapes that the file declares. The first other shape of an input is compiled
    as it is. An axis that then changes again is left open, and so serves all later extents.
    """

    def __init__(self, settings: Settings, number: int) -> None:
        self._settings, self._outline = settings, settings.file.subgraphs[number]
        signatures = settings.file.signatures
        keys = (key for key, each in signatures.items() if each.subgraph == number)
        self._signature = next(keys, None) if number else None
        if self._signature is None:
            self.inputs = self._named(self._outline.inputs)
            self._ends = self._named(self._outline.outputs)
        else:
            _, inputs, outputs = signatures[self._signature]
            self.inputs, self._ends = dict(inputs), dict(outputs)
        self.variable_inputs = [
            n for n in self.inputs.values() if self._outline.tensor(n).is_variable
        ]
        self._engine: Engine | None = None  # which is shared only while someone holds it
        self._model: Model | None = None
        self._process = host.process_id()
        self._declared = {name: self._declared_shape(n) for name, n in self.inputs.items()}
        self._replaced: dict[str, _OpenShape] = {}  # by an input's name, or a resource's key

    @cached_property
    def outputs(self) -> dict[str, int]:
        """With the other tensors that a caller may read, if there are any."""
        outline, wanted = self._outline, list[int]()
        for signature in self._settings.file.signatures.values():
            if self._settings.file.subgraphs[signature.subgraph] is outline:
                wanted += signature.outputs.values()
        if self._settings.preserves_all:
            wanted += (n for n in outline.results() if outline.tensor(n).type_name != "resource")
        found = self._ends | {updated_name(n): n for n in self.variable_inputs}
        if others := [n for n in wanted if n not in found.values()]:
            names = distinct_names([self._name_of(n) for n in range(outline.size)])
            found |= {names[n]: n for n in others if names[n] not in found}
        return found

    @property
    def is_inherited(self) -> bool:
        """Whether it was loaded before a fork, which an engine's threads do not survive."""
        return self._process != host.process_id()

    def model_for(self, shapes: Mapping[str, Shape]) -> Model:
        """`shapes` are the inputs' by name, and the resource variables' by key."""
        if self.is_inherited:
            self._engine, self._model, self._process = None, None, host.process_id()
        self._engine = self._engine or shared_engine(["cpu"], self._settings.threads)
        model, replaced = self._model, dict(self._replaced)
        while (misfits := self._misfits(shapes, model, replaced)) or model is None:
            for name in misfits:
                replaced[name] = self._widened(name, replaced.get(name), shapes[name])
            model = self._engine.load(
                self._settings.file.data,
                signature=self._signature,
                outputs=None if self.outputs == self._ends else list(self.outputs),
                shapes=dict(replaced),
                name=self._settings.name,
            )
        self._model, self._replaced = model, replaced
        return model

    def _misfits(
        self, shapes: Mapping[str, Shape], model: Model | None, replaced: Mapping[str, _OpenShape]
    ) -> list[str]:
        accepted = {**self._declared, **replaced}
        for variable in model._interface.variables.values() if model else ():
            dims = variable.type.dims
            accepted[str(variable.origin)] = tuple(n if isinstance(n, int) else None for n in dims)
        return [name for name, shape in shapes.items() if not _fits(shape, accepted.get(name))]

    def _widened(self, name: str, old: _OpenShape | None, shape: Shape) -> _OpenShape:
        """The axes that the file leaves open stay so."""
        if old is not None and len(old) == len(shape):
            return tuple(a if a == b else None for a, b in zip(old, shape, strict=True))
        declared = self._declared.get(name, ())
        return tuple(None if declared[a : a + 1] == (None,) else n for a, n in enumerate(shape))

    def _declared_shape(self, number: int) -> _OpenShape:
        tensor = self._outline.tensor(number)
        return tuple(None if n == -1 else n for n in tensor.shape_signature or tensor.shape)

    def _named(self, numbers: Sequence[int]) -> dict[str, int]:
        return dict(zip(end_names([self._name_of(n) for n in numbers]), numbers, strict=True))

    def _name_of(self, number: int) -> str:
        return tensor_name(self._outline.tensor(number).name, number)


def result_shapes(model: Model, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """Those of the outputs and the variables after a run on such inputs, unless data decides them.

    It raises if the model cannot run on such inputs.
    """

    def check(router: Router, sizes: Sizes, cancellation: Cancellation) -> None:
        router.prepare(sizes, ORDINARY, cancellation)
        router.choose(sizes, None, 0)[0].planner.plan(sizes)  # which the first run will reuse

    blocking.run(*model._work(shapes, check))
    choice = model._variants.find(model._form(shapes))
    assert choice is not None
    types, sizes = {**choice.variant.outputs, **choice.variant.carry.next_types}, choice.sizes
    return {
        name: kind.shape_at(sizes)
        for name, kind in types.items()
        if isinstance(kind, TensorType) and names_in(kind.dims) <= sizes.keys()
    }


def _fits(shape: Shape, accepted: _OpenShape | None) -> bool:
    if accepted is None or len(accepted) != len(shape):
        return False
    return all(axis in (None, extent) for axis, extent in zip(accepted, shape, strict=True))
