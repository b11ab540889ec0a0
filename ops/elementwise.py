"""Ops that apply a formula to each element: on its own, or as the epilogue of a heavier op."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from flowengine.ops.formula import Formula
from flowengine.ops.op import Op
from flowengine.ops.types import Array, TensorType, broadcast_dims, require


@dataclass(frozen=True)
class Elementwise(Op):
    """Applies a formula to each element of its inputs, which broadcast against each other."""

    formula: Formula

    @property
    def name(self) -> str:
        functions = self.formula.functions
        return functions[0] if len(functions) == 1 else "elementwise"

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [_result_type(self.formula, inputs)]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return [self.formula.evaluate(inputs)]

    def permuted(self, order: Sequence[int]) -> Op:
        return self

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return range(count)


@dataclass(frozen=True)
class EpilogueOp(Op):
    """An op whose result can pass through a formula before it is stored.

    The op's own `arity` inputs come first. The epilogue takes their result, then the other inputs.
    """

    arity: ClassVar[int]
    epilogue: Formula | None

    @abstractmethod
    def infer_core(self, inputs: Sequence[TensorType]) -> TensorType: ...

    @abstractmethod
    def evaluate_core(self, inputs: Sequence[Array]) -> Array: ...

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        core = self.infer_core(inputs[: self.arity])
        if self.epilogue is None:
            return [core]
        return [_result_type(self.epilogue, [core, *inputs[self.arity :]])]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        own = inputs[: self.arity]
        dtype = self.infer_core([TensorType(array.dtype, array.shape) for array in own]).dtype
        core = self.evaluate_core(own).astype(dtype, copy=False)
        if self.epilogue is None:
            return [core]
        return [self.epilogue.evaluate([core, *inputs[self.arity :]])]

    def pointwise_inputs(self, count: int) -> Sequence[int]:
        return range(self.arity, count)


def _result_type(formula: Formula, inputs: Sequence[TensorType]) -> TensorType:
    dtypes = tuple(tensor.dtype for tensor in inputs)
    require(dtypes == formula.inputs, "the operands do not have the formula's dtypes")
    return TensorType(formula.dtype, broadcast_dims([tensor.dims for tensor in inputs]))
