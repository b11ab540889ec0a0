"""If and Loop as a flat list of steps, which one device runs with no help from the host.

The steps are ordinary workloads between *markers*, much as in structured assembly:

    Assign state <- first value          Branch flag
    Repeat count, while flag                 Check, the body, Assign its results
        Check, LoadRow, the body         Otherwise
        StoreRow, Assign state <- new        Check, the other body, Assign its results
    EndRepeat                            EndBranch

Unlike in a graph, a value may be written more than once. Memory is still planned as for a straight
line of workloads, because `EndRepeat` lists as its inputs all that the next round needs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from flowengine.ops.graph import Workload
from flowengine.ops.guard_table import GuardTable
from flowengine.ops.op import Op
from flowengine.ops.sizes import Dim, Dims, Sizes
from flowengine.ops.types import Array, TensorType


class InlineOp(Op):
    """An op that exists only in a loaded model. Its types are given, and only devices run it."""

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return []

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError(f"{self.name} has no NumPy definition")


@dataclass(frozen=True, eq=False)
class InlinedControl(InlineOp):
    """A whole If or Loop. It is placed as one workload, and compiled as its steps."""

    label: str
    steps: list[Workload]
    body_workloads: list[Workload]  # the steps that came from the model, and not from inlining
    results: tuple[TensorType, ...]
    needs: Dims  # the sizes that the steps use
    operations: Dim  # of all its rounds, at a guess unless it `is_bounded`
    is_bounded: bool  # whether sizes alone limit its number of rounds

    @property
    def name(self) -> str:
        return self.label

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return list(self.results)

    def cost(self, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> Dim:
        return self.operations


class Assign(InlineOp):
    """Copies its input into its output."""


class LoadRow(InlineOp):
    """Takes a tensor and a round's number, and gives that entry along the first axis."""


class StoreRow(InlineOp):
    """Takes an entry and a round's number, and writes it to that place in its output."""


class Marker(InlineOp):
    """A step that has no kernel, and only decides which step comes next."""


@dataclass(frozen=True)
class Repeat(Marker):
    """Runs the steps up to its `EndRepeat`: `count` times, or with None while its input is true.

    Its outputs are the tensors that the rounds fill row by row.
    """

    count: Dim | None


class EndRepeat(Marker):
    """Goes back for the next round."""


class Branch(Marker):
    """Runs the steps up to its `Otherwise` if its input is true, and else those after that."""


class Otherwise(Marker):
    """Separates the two sides of a `Branch`."""


class EndBranch(Marker):
    """Where the two sides of a `Branch` meet again."""


@dataclass(frozen=True)
class Check(Marker):
    """Fails the request if the body that follows does not fit its sizes.

    So a body's guards count only in a request that reaches it. A body that fits no sizes at all has
    a `problem` instead.
    """

    guards: GuardTable = field(repr=False)
    problem: str | None = None

    def passes(self, sizes: Sizes) -> bool:
        return self.problem is None and self.guards.hold(sizes)


def flattened(workloads: Iterable[Workload]) -> Iterator[Workload]:
    """The workloads, with each inlined If or Loop replaced by its steps."""
    for workload in workloads:
        yield from workload.op.steps if isinstance(workload.op, InlinedControl) else [workload]
