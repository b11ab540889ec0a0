"""Workloads as a user's `seconds` and `fail` see them: in a named model, with real shapes."""

from functools import cached_property
from typing import Any

from flowengine.ops.graph import Value, Workload
from flowengine.ops.op import Op
from flowengine.ops.sizes import Sizes, evaluate
from flowengine.ops.types import TensorType


class _Standing:
    """Stands for an object of the graph. It equals that, and has its other attributes."""

    def __init__(self, original: Any, sizes: Sizes) -> None:
        self._original, self._sizes = original, sizes

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __eq__(self, other: object) -> bool:
        return self._original is getattr(other, "_original", other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


class SizedValue(_Standing):
    """A workload's input or output. Its `shape`, `dims` and `type` hold only numbers."""

    _original: Value

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return self._original.type.shape_at(self._sizes)

    @cached_property
    def dims(self) -> tuple[int, ...]:
        return self.shape

    @cached_property
    def type(self) -> TensorType:
        declared = self._original.type
        return TensorType(declared.dtype, self.shape, declared.quant, declared.is_halved)


class SizedWorkload(_Standing):
    """A workload at one request's sizes."""

    _original: Workload

    def __init__(self, workload: Workload, sizes: Sizes, model_name: str) -> None:
        super().__init__(workload, sizes)
        self.name, self.model_name = workload.name, model_name

    @cached_property
    def op(self) -> Op:
        return self._original.op.bind(self._sizes)

    @cached_property
    def inputs(self) -> tuple[SizedValue, ...]:
        return tuple(SizedValue(x, self._sizes) for x in self._original.inputs)

    @cached_property
    def outputs(self) -> tuple[SizedValue, ...]:
        return tuple(SizedValue(y, self._sizes) for y in self._original.outputs)

    @cached_property
    def work(self) -> int:
        """Roughly how many arithmetic operations it takes."""
        return evaluate(self._original.work, self._sizes)
