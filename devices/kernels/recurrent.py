"""The kernel for LstmCell."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.functions import FormulaEmitter
from flowengine.devices.kernels.indexing import split_spans
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import Builder, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.recurrent import LstmCell
from flowengine.ops.sizes import Dim, ceil_div


@dataclass(frozen=True)
class LstmCellKernel(Kernel):
    """Reads each gate's sums in place, and writes both the output and the new cell state."""

    op: LstmCell
    rows: Dim
    width: Dim

    has_bounded_indices = True

    def items(self, target: Target) -> Dim:
        return self.rows * ceil_div(self.width, target.span)

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        width, gates = k.size(self.width), range(self.op.gates)
        row, span = split_spans(item, width)
        output, new, old = (pointer + row * width for pointer in pointers[:3])
        sums = pointers[3] + row * width * len(gates)
        for column, count in k.vectors(width, span):
            totals = [sums.load(column + gate * width, k.lanes, count) for gate in gates]
            state = old.load(column, k.lanes, count)
            state = self.op.state.run(FormulaEmitter(k), [*totals, state])
            shown = self.op.output.run(FormulaEmitter(k), [*totals, state])
            new.store(column, k.var(state, lanes=k.lanes), count)
            output.store(column, k.var(shown, lanes=k.lanes), count)
