"""Formulas: short straight-line programs of scalar functions.

One `run` serves three purposes. With arrays it evaluates, with a kernel builder it emits code, and
with a `Recorder` it copies one formula into another.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, TypeVar

import numpy as np

from flowengine.ops.scalar import FUNCTIONS, result_dtype
from flowengine.ops.sizes import WithoutSizes
from flowengine.ops.types import COMPUTE_DTYPES, NARROW_DTYPES, Array, DType

T = TypeVar("T")

_COMPUTED = frozenset(COMPUTE_DTYPES)
_result_dtype = lru_cache(maxsize=1024)(result_dtype)


@dataclass(frozen=True)
class Literal:
    """A step of a formula that is a scalar constant."""

    data: bytes  # unlike numbers, bytes tell -0.0 from 0.0 and make a NaN equal to itself
    dtype: DType

    @staticmethod
    def of(value: Array) -> Literal:
        return Literal(value.tobytes(), value.dtype)

    @property
    def value(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(())


@dataclass(frozen=True)
class Instruction:
    """A step of a formula that calls one of the functions in `ops.scalar`."""

    function: str
    operands: tuple[int, ...]  # positions among the formula's inputs, then its steps
    dtype: DType


class Interpreter(Protocol[T]):
    """What `Formula.run` carries out each step with. `T` is its kind of value."""

    def literal(self, value: Array) -> T: ...

    def call(self, function: str, operands: Sequence[T], dtype: DType) -> T: ...


@dataclass(frozen=True)
class Formula(WithoutSizes):
    """A straight-line program that computes one output element from one element of each input.

    Its result is that of the last step. With no steps, it is the only input.
    """

    inputs: tuple[DType, ...]
    steps: tuple[Instruction | Literal, ...] = ()

    @staticmethod
    def of(function: str, inputs: Sequence[DType], dtype: DType | None = None) -> Formula:
        """One call on all the inputs. Only `cast` needs `dtype`."""
        recorder = Recorder(inputs)
        recorder.call(function, range(len(inputs)), dtype)
        return recorder.formula()

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (*self.inputs, *[step.dtype for step in self.steps])

    @property
    def dtype(self) -> DType:
        return self.steps[-1].dtype if self.steps else self.inputs[-1]

    @property
    def functions(self) -> list[str]:
        return [step.function for step in self.steps if isinstance(step, Instruction)]

    @property
    def plain_function(self) -> str | None:
        """The function's name, if the formula is just one call on its inputs in order."""
        match self.steps:
            case (Instruction(function, operands),) if operands == tuple(range(len(self.inputs))):
                return function
        return None

    @property
    def unusual_dtypes(self) -> set[DType]:
        """The dtypes in the formula that kernels cannot store, or cannot do its arithmetic in."""
        dtypes = self.dtypes
        if _COMPUTED.issuperset(dtypes):
            return set()
        computed = {
            dtypes[position]
            for step in self.steps
            if isinstance(step, Instruction) and step.function not in ("cast", "where")
            for position in step.operands
        }
        return (computed | set(dtypes) - set(NARROW_DTYPES)) - _COMPUTED

    def run(self, interpreter: Interpreter[T], inputs: Sequence[T]) -> T:
        results = list(inputs)
        for step in self.steps:
            if isinstance(step, Literal):
                results.append(interpreter.literal(step.value))
            else:
                operands = [results[position] for position in step.operands]
                results.append(interpreter.call(step.function, operands, step.dtype))
        return results[-1]

    def evaluate(self, inputs: Sequence[Array]) -> Array:
        return self.run(_NumPy(), inputs)


class Recorder:
    """The interpreter that builds a new formula from the steps that it is given.

    Its values are positions in that formula: the inputs are 0, 1, 2 and so on, and the steps
    follow.
    """

    def __init__(self, inputs: Sequence[DType]) -> None:
        self._inputs = tuple(inputs)
        self._steps: list[Instruction | Literal] = []
        self._dtypes = list(inputs)  # at each position

    def literal(self, value: Array) -> int:
        return self._append(Literal.of(value))

    def call(self, function: str, operands: Sequence[int], dtype: DType | None = None) -> int:
        natural = _result_dtype(function, tuple([self._dtypes[each] for each in operands]))
        return self._append(
            Instruction(function, tuple(operands), natural if dtype is None else dtype)
        )

    def include(self, formula: Formula, operands: Sequence[int]) -> int:
        """Adds all the steps of a formula, which reads `operands`. This is how fusion works."""
        if (
            self._steps
            or formula.inputs != self._inputs
            or list(operands) != [*range(len(self._inputs))]
        ):
            return formula.run(self, operands)
        self._steps += formula.steps  # no position changes
        self._dtypes = list(formula.dtypes)
        return len(self._dtypes) - 1

    def formula(self) -> Formula:
        return Formula(self._inputs, tuple(self._steps))

    def _append(self, step: Instruction | Literal) -> int:
        self._steps.append(step)
        self._dtypes.append(step.dtype)
        return len(self._dtypes) - 1


class _NumPy:
    """The interpreter that evaluates a formula on arrays."""

    def literal(self, value: Array) -> Array:
        return value

    def call(self, function: str, operands: Sequence[Array], dtype: DType) -> Array:
        return np.asarray(FUNCTIONS[function].numpy(*operands)).astype(dtype, copy=False)
