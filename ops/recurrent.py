"""The part of an LSTM's step that follows its matrix product."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.ops.composite import AddOp, Composite
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula
from flowengine.ops.graph import Value
from flowengine.ops.movement import Slice
from flowengine.ops.sizes import Dim
from flowengine.ops.types import TensorType, may_equal, require


@dataclass(frozen=True)
class LstmCell(Composite):
    """Takes the gates' sums as (rows, gates * cells), and the cell state as (rows, cells).

    It gives the output and the new cell state. Each formula takes a number from each gate, then
    one from the cell state: the old one for `state`, and the new one for `output`.
    """

    state: Formula
    output: Formula

    @property
    def gates(self) -> int:
        return len(self.state.inputs) - 1

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        sums, cells = inputs
        fits = sums.rank == cells.rank == 2 and sums.dtype == cells.dtype == self.state.dtype
        fits = fits and all(map(may_equal, sums.dims, (cells.dims[0], self.gates * cells.dims[1])))
        require(fits, f"the sums {sums} of {self.gates} gates do not fit the cell state {cells}")
        return [cells.with_dims(cells.dims)] * 2

    def expand(self, add: AddOp, inputs: Sequence[Value]) -> list[Value]:
        sums, old = inputs
        width = old.dims[1]
        gates = [
            add(Slice.of(sums.dims, {1: (number * width, 1, width)}), sums)
            for number in range(self.gates)
        ]
        new = add(Elementwise(self.state), *gates, old)
        return [add(Elementwise(self.output), *gates, new), new]

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return 16 * inputs[0].size
