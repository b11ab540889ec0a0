"""If and Loop: ops that hold graphs of their own, with what those capture as explicit inputs.

Most are replaced at load by the steps of ops/inline.py. The others are deferred nodes: the op says
which body to run next, and on what, and the request runs that body as it runs any model.
"""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from flowengine.ops.deferred import Declared, OpenResults
from flowengine.ops.errors import ModelError
from flowengine.ops.graph import Body, Workload
from flowengine.ops.inline import flattened
from flowengine.ops.sizes import Dim, Dims
from flowengine.ops.types import INT64, Array, require

T = TypeVar("T")


class Run(NamedTuple):
    """One run of a body that an op asks for."""

    body: Body
    inputs: Sequence[Array]
    kept: int = 0  # the bytes of earlier runs' outputs that the op holds meanwhile


# Yields each run, is sent that body's outputs, and returns the op's own.
Runs: TypeAlias = Generator[Run, Sequence[Array], list[Array]]


@dataclass(frozen=True)
class ControlOp(OpenResults):
    """An op that holds graphs, which are called its bodies."""

    bodies: tuple[Body, ...]
    needs: Dims  # the sizes from outside that the bodies use

    @abstractmethod
    def runs(self, inputs: Sequence[Array]) -> Runs: ...

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError("only a request can run the bodies")


@dataclass(frozen=True)
class If(ControlOp):
    """Takes a condition, then the inputs of each body in turn.

    `branches` has, for false and for true, a body's number, or why that branch cannot run.
    """

    branches: tuple[int | str, int | str]

    def runs(self, inputs: Sequence[Array]) -> Runs:
        condition, *captured = inputs
        branch = self.branches[bool(condition)]
        if isinstance(branch, str):
            raise ModelError(branch)
        return list((yield Run(*self.taken(branch, captured))))

    def taken(self, number: int, captured: Sequence[T]) -> tuple[Body, Sequence[T]]:
        """A body, and its share of the inputs that follow the condition."""
        first, body = sum(len(body.inputs) for body in self.bodies[:number]), self.bodies[number]
        return body, captured[first : first + len(body.inputs)]


@dataclass(frozen=True)
class Loop(ControlOp):
    """Takes the most rounds, whether to start, the states, the scanned tensors and the captures.

    Its body takes the round's number, the states, that round's entry of each scanned tensor, and
    the captures. It gives the new states, the entries to be stacked, and, if the loop `may_stop`,
    whether to go on. The results are the last states and the stacks.
    """

    states: int
    scanned: int
    may_stop: bool
    rounds: Dim | None  # how many there are, if sizes alone decide that

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The states, the scanned tensors and the captures, from the inputs after the first two."""
        end = self.states + self.scanned
        return inputs[: self.states], inputs[self.states : end], inputs[end:]

    def runs(self, inputs: Sequence[Array]) -> Runs:
        limit, goes_on, *rest = inputs
        states, scanned, captured = self.split(rest)
        stacks: list[list[Array]] = [[] for _ in self.results[self.states :]]
        stacked = kept = 0
        for number in range(int(limit) if goes_on else 0):
            entries = [tensor[number, ...] for tensor in scanned]
            arrays = [np.array(number, INT64), *states, *entries, *captured]
            outputs = yield Run(self.bodies[0], arrays, kept)
            states = list(outputs[: self.states])
            for stack, entry in zip(stacks, outputs[self.states :], strict=False):
                fits = not stack or entry.shape == stack[0].shape
                require(fits, f"round {number} gives an entry of another shape: {entry.shape}")
                stack.append(entry)
                stacked += entry.nbytes
            kept = stacked + sum(state.nbytes for state in states)
            if self.may_stop and not outputs[-1]:
                break
        return [*states, *map(_stacked, stacks, self.results[self.states :])]


def bodies_of(graph: Body) -> list[Body]:
    return [b for w in graph.workloads if isinstance(w.op, ControlOp) for b in w.op.bodies]


def all_workloads(graph: Body) -> list[Workload]:
    """Its own, and those of the bodies in it."""
    inner = (workload for body in bodies_of(graph) for workload in all_workloads(body))
    return [*flattened(graph.workloads), *inner]


def _stacked(entries: Sequence[Array], result: Declared) -> Array:
    if entries:
        return np.stack(entries)
    return np.empty([dim if isinstance(dim, int) else 0 for dim in result.dims], result.dtype)
