"""If and Loop: ops that hold graphs of their own, with what those capture as explicit inputs.

Such an op only says which body to run next, and on what. An executor runs the body as it runs any
model, so its workloads are placed, compiled and cancelled like all others.
"""

from abc import abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowengine.ops.deferred import Declared, OpenResults
from flowengine.ops.errors import ModelError
from flowengine.ops.graph import BaseGraph, Workload
from flowengine.ops.sizes import Dims
from flowengine.ops.types import INT64, Array, require

Body: TypeAlias = BaseGraph[Any]


class Run(NamedTuple):
    body: Body
    inputs: Sequence[Array]
    kept: int = 0  # the bytes of earlier runs' outputs that the op holds meanwhile


# Yields each run, is sent that body's outputs, and returns the op's own.
Runs: TypeAlias = Generator[Run, Sequence[Array], list[Array]]


@dataclass(frozen=True)
class ControlOp(OpenResults):
    bodies: tuple[Body, ...]
    needs: Dims  # the sizes from outside that the bodies use

    @abstractmethod
    def runs(self, inputs: Sequence[Array]) -> Runs: ...

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        raise NotImplementedError("only an executor can run the bodies")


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
        first = sum(len(body.inputs) for body in self.bodies[:branch])
        body = self.bodies[branch]
        return list((yield Run(body, captured[first : first + len(body.inputs)])))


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

    def runs(self, inputs: Sequence[Array]) -> Runs:
        limit, goes_on, *rest = inputs
        states, rest = rest[: self.states], rest[self.states :]
        scanned, captured = rest[: self.scanned], rest[self.scanned :]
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
    return [*graph.workloads, *(w for body in bodies_of(graph) for w in all_workloads(body))]


def _stacked(entries: Sequence[Array], result: Declared) -> Array:
    if entries:
        return np.stack(entries)
    return np.empty([dim if isinstance(dim, int) else 0 for dim in result.dims], result.dtype)
