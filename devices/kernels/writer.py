"""The last step of most kernels: apply a formula to a vector of results, and store it."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowengine.devices.kernels.functions import FormulaEmitter
from flowengine.devices.kernels.indexing import Grid
from flowengine.devices.kernels.language import Builder, Count, Index, Pointer, Var
from flowengine.ops.formula import Formula
from flowengine.ops.sizes import Dim, Dims


@dataclass(frozen=True)
class Writer:
    """A kernel's epilogue and output layout. It addresses the output as rows of `width` elements.

    Its pointers are the output, then the operands that the formula reads from memory.
    """

    formula: Formula
    rows: Grid
    width: Dim
    steps: Dims  # each tensor's stride along a row

    @staticmethod
    def over(formula: Formula, dims: Dims, *strides: Dims) -> "Writer":
        """The last of `dims` runs along a row."""
        rows = Grid.merged(dims[:-1], *(tensor[:-1] for tensor in strides))
        return Writer(formula, rows, dims[-1], tuple(tensor[-1] for tensor in strides))

    def row(self, k: Builder, pointers: Sequence[Pointer], number: Var) -> "Row":
        offsets = self.rows.offsets(k, number)
        return Row(k, self, [p + offset for p, offset in zip(pointers, offsets, strict=True)])


@dataclass(frozen=True)
class Row:
    """One row of a writer's output, with each of its pointers moved to the start of that row."""

    k: Builder
    writer: Writer
    pointers: Sequence[Pointer]

    def write(self, column: Index, count: Count, *results: Var, lanes: int = 0) -> None:
        """Applies the formula to one vector at `column`, and stores the result.

        `results` are the formula's first inputs. The output's step must be 1, or else `lanes` 1.
        """
        value = self.compute(column, count, *results, lanes=lanes)
        self.pointers[0].store(column * self.k.size(self.writer.steps[0]), value, count)

    def compute(self, column: Index, count: Count, *results: Var, lanes: int = 0) -> Var:
        """What `write` would store."""
        k, lanes = self.k, lanes or self.k.lanes
        operands = zip(self.pointers[1:], map(k.size, self.writer.steps[1:]), strict=True)
        loaded = [p.load_strided(column * step, step, lanes, count) for p, step in operands]
        return k.var(self.writer.formula.run(FormulaEmitter(k), [*results, *loaded]), lanes=lanes)
