"""An interpreter's variables, which live in the states of its subgraphs' models.

A variable tensor belongs to one subgraph. A resource variable belongs to the whole interpreter, so
its value moves from state to state when another signature runs.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from flowengine.engine import Model
from flowengine.ops.types import Array

if TYPE_CHECKING:
    from flowengine.state import State

# By a variable tensor's number, or by a resource variable's key.
Values = Mapping[int | str, Array]


class Variables:
    """The variables of one subgraph. It has none until `reset` gives it a model."""

    model: Model

    def __init__(self) -> None:
        self.names: dict[int | str | None, str] = {}  # the model's, by number or key
        self._state: State | None = None
        self._shapes: Mapping[str, Sequence[int]] = {}
        self._views: dict[int, Array] = {}  # of variable tensors, which the caller may write

    def reset(self, model: Model, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
        """Starts from the initial values. Without `shapes`, the variable tensors keep theirs.

        The shapes are needed because a model with an open batch starts such a tensor as one row.
        """
        self._shapes = self._shapes if shapes is None else shapes
        initial: Values = {
            each.origin: np.broadcast_to(each.initial, self._shapes[name])
            for name, each in model._interface.variables.items()
            if isinstance(each.origin, int) and name in self._shapes
        }
        self.start(model, initial)

    def start(self, model: Model, values: Values) -> None:
        """Starts from those of `values` that the model carries."""
        self.model = model
        self.names = {each.origin: name for name, each in model._interface.variables.items()}
        if self.names:
            initial = {self.names[key]: x for key, x in values.items() if key in self.names}
            self._state = model.new_state(initial)
        self._update_views()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if not self._views:
            return self.model.run(inputs, state=self._state)
        self.start(self.model, self.read())
        outputs = self.model.run(inputs, state=self._state)
        self._update_views()
        return outputs

    def read(self) -> dict[int | str, Array]:
        return self._stored() | {number: view.copy() for number, view in self._views.items()}

    def shape(self, number: int) -> Sequence[int] | None:
        """None unless the tensor is one of the variables."""
        return self._shapes.get(self.names[number]) if number in self.names else None

    def view(self, number: int) -> Array:
        """Each later run takes the tensor from this array, and leaves its next value there."""
        if number not in self._views:
            self._views[number] = self._stored()[number]
        return self._views[number]

    def _stored(self) -> dict[int | str, Array]:
        arrays = self._state.read() if self._state else {}
        return {origin: arrays[name] for origin, name in self.names.items() if origin is not None}

    def _update_views(self) -> None:
        stored = self._stored() if self._views else {}
        for number, view in self._views.items():
            if view.shape == stored[number].shape:
                np.copyto(view, stored[number])
            else:
                self._views[number] = stored[number]


class Resources:
    """The resource variables that an interpreter's runs have assigned.

    Their newest values are in the state of the subgraph that ran last, which is `holder`.
    """

    def __init__(self) -> None:
        self.holder: Variables | None = None
        self._values: dict[str, Array] = {}

    def collect(self) -> Mapping[str, Array]:
        """Their values by key. The next run must start a state from them."""
        if self.holder:
            self._values |= {
                key: x for key, x in self.holder.read().items() if isinstance(key, str)
            }
            self.holder = None
        return self._values
