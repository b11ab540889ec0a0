"""An interpreter's variables, which live in the states of its subgraphs' models.

A variable tensor belongs to one subgraph. A resource variable belongs to the whole interpreter, so
its value moves from state to state when another signature runs.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from flowengine.engine import Model
from flowengine.ops.types import Array

if TYPE_CHECKING:
    from flowengine.state import State

# By a variable tensor's number, or by a resource variable's key.
Values = Mapping[int | str, Array]


class Variables:
    """The state of one model, which starts from those of `values` that the model carries."""

    def __init__(self, model: Model, values: Values) -> None:
        self.model = model
        self.names = {each.origin: name for name, each in model._interface.variables.items()}
        self.state: State | None = None
        self._views: dict[int, Array] = {}  # of variable tensors, which the caller may write
        self._start(values)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if not self._views:
            return self.model.run(inputs, state=self.state)
        self._start(self.read())
        outputs = self.model.run(inputs, state=self.state)
        after = self._stored()
        for number, view in self._views.items():
            if view.shape == after[number].shape:
                np.copyto(view, after[number])
            else:
                self._views[number] = after[number]
        return outputs

    def read(self) -> dict[int | str, Array]:
        return self._stored() | {number: view.copy() for number, view in self._views.items()}

    def view(self, number: int) -> Array:
        """Each later run takes the tensor from this array, and leaves its next value there."""
        if number not in self._views:
            self._views[number] = self._stored()[number]
        return self._views[number]

    def _stored(self) -> dict[int | str, Array]:
        arrays = self.state.read() if self.state else {}
        return {origin: arrays[name] for origin, name in self.names.items() if origin is not None}

    def _start(self, values: Values) -> None:
        if self.names:
            initial = {self.names[key]: x for key, x in values.items() if key in self.names}
            self.state = self.model.new_state(initial)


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
