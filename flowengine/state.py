"""States: the tensors that a model carries from one run to the next, and the order of those runs.

A run never changes the bytes that a state holds. It writes new buffers, or appends beyond the end
of the old ones, and the state takes on the result only once the run has succeeded. So a failure
leaves nothing to undo, and a copy of a state can share its buffers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from flowengine.devices.errors import ClosedError
from flowengine.devices.memory import copies
from flowengine.devices.memory.buffers import Buffer, Data
from flowengine.devices.memory.pool import Lease
from flowengine.devices.sync.cancellation import Cancellation
from flowengine.devices.sync.job_context import JobContext, Rank
from flowengine.devices.sync.semaphore import PrioritySemaphore
from flowengine.devices.tensors.handle import Tensor
from flowengine.importers.interface import next_of
from flowengine.inputs import as_array, listed, require_shape
from flowengine.ops.errors import InputError
from flowengine.ops.movement import inverse, to_front
from flowengine.ops.sizes import Dim, evaluate, names_in
from flowengine.ops.types import Array, TensorType, format_shape
from flowengine.schedulers.execution.effects import Steps
from flowengine.schedulers.execution.port_binding import CarriedTensors
from flowengine.schedulers.execution.request import Request
from flowengine.schedulers.execution.waits import wait_for_slot
from flowengine.variants import Variant, Variants

Shape: TypeAlias = Sequence[int]


class Contents(NamedTuple):
    """A state's tensors at one moment, by name. Nothing in it ever changes."""

    buffers: Mapping[str, Buffer]
    shapes: Mapping[str, Shape]  # as the model declares them
    first_axes: Mapping[str, int]  # of the tensors that are stored with their growing axis first
    leases: Mapping[str, Lease]  # each ends when the last contents that have it are dropped
    may_append: bool = False  # whether the bytes past the tensors' ends are this state's to write


class CarriedInputs:
    """One model's carried inputs: their types, and how a state of them starts."""

    def __init__(self, variants: Variants) -> None:
        interface, self._variants = variants.interface, variants
        inputs = interface.inputs.items()
        self.types = {
            n: t for n, t in inputs if n in interface.carried and isinstance(t, TensorType)
        }
        self.given = tuple((name, 0) for name in self.types)
        self.by_output = {next_of(name): name for name in self.types}
        self._others = {n: t for n, t in interface.all_inputs.items() if n not in self.types}
        self._defaults, runtime = interface.initial, variants.runtime
        self.is_tight = bool(runtime.budget.limit)
        self._host = next(d.memory for d in runtime.devices if not d.memory.isolation)

    def new_state(self, initial: Any) -> State:
        """The values that the caller gives are copied, and count towards the memory limit."""
        self._variants.require_open()
        if not isinstance(initial, Mapping | None):
            raise InputError(f"initial must be a dict of arrays, got {type(initial).__name__}")
        arrays = {}
        for name, value in (initial or {}).items():
            if name not in self.types:
                carried = listed(self.types) or "nothing"
                raise InputError(f"initial names {name!r}, but the model carries {carried}")
            value = value.numpy() if isinstance(value, Tensor) else value
            arrays[name] = as_array(name, value, self.types[name])
            require_shape(name, arrays[name].shape, self.types[name])
        first, budget = self._variants.first, self._variants.runtime.budget
        axes = {n: a for n, a in first.carry.first_axes.items() if n in arrays} if first else {}
        buffers, leases = {}, {}
        arrays = {name: arrays[name] for name in self.types if name in arrays}  # in their order
        for name, array in arrays.items():
            [buffers[name]], leases[name] = budget.allocate(
                "the state", self._host, [array.nbytes], Cancellation()
            )
            self._host.upload(_as_stored(array, axes.get(name, 0)), buffers[name], 0)
        origin = Contents(buffers, {name: x.shape for name, x in arrays.items()}, axes, leases)
        return State(self, origin, origin)

    def turn(self, state: object) -> Turn:
        if not isinstance(state, State):
            raise InputError(f"state must come from model.new_state(), got {type(state).__name__}")
        if state._carried._variants is not self._variants:
            raise InputError("the state belongs to another model: pass state.read() to new_state")
        return Turn(self, state._opened()[1])

    def starting_shape(self, name: str, inputs: Mapping[str, Shape]) -> Shape | None:
        """For a first run on inputs of these shapes. None if those leave an extent unknown."""
        if name in self._defaults:
            return self._defaults[name].shape
        sizes: dict[str, int] = {}
        for other, kind in self._others.items():
            if isinstance(kind, TensorType) and other in inputs:
                pairs = zip(kind.shape, inputs[other], strict=False)
                sizes |= {axis: extent for axis, extent in pairs if isinstance(axis, str)}

        def extent(dim: Dim, later: Dim) -> int | None:
            if isinstance(dim, int):
                return dim
            if _lengthens(dim, later):
                return 0
            if names_in(dim) <= sizes.keys():
                return evaluate(dim, sizes)
            # An extent of 1 takes on that of whatever it is broadcast with.
            is_known = later != dim and names_in(later) - names_in(dim) <= sizes.keys()
            return evaluate(later, dict.fromkeys(names_in(dim), 1) | sizes) if is_known else None

        first, dims = self._variants.first, self.types[name].dims
        extents = [*map(extent, dims, first.carry.next_types[name].dims if first else dims)]
        return None if None in extents else tuple(each or 0 for each in extents)

    def shapes(self, held: Mapping[str, Shape], inputs: Mapping[str, Shape]) -> Mapping[str, Shape]:
        """Those that a state holds, and the others as they start for these inputs."""
        shapes = {}
        for name, kind in self.types.items():
            shape = held[name] if name in held else self.starting_shape(name, inputs)
            if shape is None:
                raise InputError(
                    f"the inputs do not tell the shape of carried input {name!r}, which is {kind}: "
                    f"give its initial value, as in model.new_state({{{name!r}: array}})"
                )
            shapes[name] = shape
        return shapes

    def buffers(
        self, contents: Contents, shapes: Mapping[str, Shape], first_axes: Mapping[str, int]
    ) -> Mapping[str, Buffer]:
        """All the tensors, laid out as a variant reads them."""
        if len(contents.buffers) == len(self.types) and contents.first_axes == first_axes:
            return contents.buffers

        def buffer(name: str) -> Buffer:
            axis, is_held = first_axes.get(name, 0), name in contents.buffers
            if is_held and contents.first_axes.get(name, 0) == axis:
                return contents.buffers[name]
            x = self.read(contents, name) if is_held else self.starting_value(name, shapes[name])
            return Buffer.of(np.require(_as_stored(x, axis), requirements=["C", "A"]))

        return {name: buffer(name) for name in self.types}

    def starting_value(self, name: str, shape: Shape) -> Array:
        """The file's own, or else zeros: for a quantized tensor, the code of zero."""
        kind = self.types[name]
        if name in self._defaults:
            return self._defaults[name]
        return (
            kind.quantize(np.zeros(shape, np.float32))
            if kind.quant
            else np.zeros(shape, kind.dtype)
        )

    def read(self, contents: Contents, name: str) -> Array:
        self._variants.runtime.handles.require_open()
        shape = contents.shapes[name]
        order = to_front(contents.first_axes.get(name, 0), len(shape))
        data = contents.buffers[name].data(tuple(shape[a] for a in order), self.types[name].dtype)
        return np.asarray(copies.to_host(data, self._host).transpose(inverse(order)), order="C")


class _History:
    """A state since it was made or reset. A run keeps to the history that it was called on."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.turns = PrioritySemaphore("state", 1)


class State:
    """What a model remembers of one conversation or one signal. `model.new_state` makes it.

    Runs on it happen one at a time, in the order of their calls. A run that fails leaves it as it
    was. Its own methods never wait for a run, so async code calls them plainly too.
    """

    def __init__(self, carried: CarriedInputs, origin: Contents, contents: Contents) -> None:
        self._carried = carried
        self._open: tuple[Contents, _History] | None = origin, _History(contents)

    def read(self) -> dict[str, Array]:
        """Copies of its tensors after the last run that has ended, which `new_state` accepts.

        Before the first run it leaves out those whose shapes that run will decide.
        """
        carried, contents, arrays = self._carried, self._opened()[1].contents, {}
        for name in carried.types:
            if name in contents.buffers:
                arrays[name] = carried.read(contents, name)
            elif (shape := carried.starting_shape(name, {})) is not None:
                arrays[name] = carried.starting_value(name, shape).copy()
        return arrays

    def copy(self) -> State:
        """A state that goes on by itself from the last run that has ended."""
        origin, history = self._opened()
        return State(self._carried, origin, history.contents._replace(may_append=False))

    def reset(self) -> None:
        """The runs that are called from now on start again from its initial values."""
        origin, _ = self._opened()
        self._open = origin, _History(origin)

    def close(self) -> None:
        """Frees its memory, once the runs that were called on it have ended."""
        self._open = None

    def __copy__(self) -> State:
        return self.copy()

    def __deepcopy__(self, memo: object) -> State:
        return self.copy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<State {dict(self._open[1].contents.shapes) if self._open else 'closed'}>"

    def _opened(self) -> tuple[Contents, _History]:
        if (opened := self._open) is None:
            raise ClosedError("the state is closed")
        return opened


class Turn:
    """One run's use of a state: it waits for the earlier runs, and then may replace the contents.

    However the run ends, `end` must follow.
    """

    def __init__(self, carried: CarriedInputs, history: _History) -> None:
        self._carried, self.given, self._turns = carried, carried.given, history.turns
        self._history: _History | None = history
        self._context: JobContext | None = None
        self._tensors: CarriedTensors | None = None
        self._first_axes: Mapping[str, int] = {}

    def wait(self, request: Request, inputs: Mapping[str, Data]) -> Steps[Mapping[str, Shape]]:
        """Gives the shapes of the carried inputs, once the earlier runs have ended."""
        request.begin()
        if self._context is None:  # or else the run is starting again on another variant
            if request.callers:
                request.join_callers()
            self._context = JobContext(
                Rank(0, number=request.context.rank.number), request.cancellation
            )
            if wait := self._turns.try_enter(self._context):
                yield from wait_for_slot(request, None, self._turns, self._context, wait)
        assert self._history is not None
        if len(held := self._history.contents.shapes) == len(self.given):
            return held
        return self._carried.shapes(held, {name: data.shape for name, data in inputs.items()})

    def tensors(self, variant: Variant, shapes: Mapping[str, Shape]) -> CarriedTensors:
        assert self._history is not None
        contents, self._first_axes = self._history.contents, variant.carry.first_axes
        buffers = self._carried.buffers(contents, shapes, self._first_axes)
        may_append = contents.may_append and buffers is contents.buffers
        self._tensors = CarriedTensors(
            buffers, self._carried.by_output, may_append, self._carried.is_tight
        )
        return self._tensors

    def commit(self) -> None:
        """Call it once the run has succeeded."""
        tensors, axes, history = self._tensors, self._first_axes, self._history
        assert history is not None and tensors is not None
        shapes, types = {}, self._carried.types
        for output, name in tensors.by_output.items():
            stored, axis = tensors.output_shapes[output], axes.get(name, 0)
            shapes[name], fits = _as_declared(stored, axis, types[name].shape)
            if not fits:
                raise InputError(
                    f"cannot carry an output of shape {format_shape(shapes[name])} to input "
                    f"{name!r}, which is {types[name]}"
                )
        buffers = {**tensors.buffers, **tensors.new_buffers}
        leases = {**history.contents.leases, **tensors.new_leases}
        history.contents = Contents(buffers, shapes, axes, leases, may_append=True)

    def end(self) -> None:
        if self._context is not None:
            self._turns.leave(self._context)
        if self._tensors:
            self._tensors.clear()  # since a traceback may keep this alive
        self._history = None


def _lengthens(dim: Dim, later: Dim) -> bool:
    """Whether the next extent can be more than all that it is made from, unlike a broadcast's."""
    names = names_in(later)
    grows = any(evaluate(later, dict.fromkeys(names, extent)) > extent for extent in (1, 1024))
    return grows and names_in(dim) <= names


def _as_stored(array: Array, first_axis: int) -> Array:
    return array.transpose(to_front(first_axis, array.ndim))


@lru_cache(maxsize=256)  # a decoder has dozens of tensors of one shape
def _as_declared(
    stored: Shape, first_axis: int, declared: Sequence[int | str]
) -> tuple[Shape, bool]:
    """A stored tensor's shape with its axes in the model's order, and whether it fits the input."""
    shape = tuple(stored[axis] for axis in inverse(to_front(first_axis, len(stored))))
    pairs = zip(shape, declared, strict=True)
    return shape, all(isinstance(axis, str) or axis == extent for extent, axis in pairs)
