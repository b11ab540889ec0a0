"""Deferred ops: those that run on the host between two stages, because data decides a size.

Each gives values to new named sizes, listed in its `defines`, which the later stages then use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from flowengine.ops.errors import ModelError
from flowengine.ops.host import refusing_odd_data
from flowengine.ops.op import DeferredOp
from flowengine.ops.sizes import Dim, Dims, evaluate
from flowengine.ops.types import INT64, Array, DType, TensorType, require


@dataclass(frozen=True)
class Decision(DeferredOp):
    """Computes sizes from tensor data, such as the target of a Reshape that a model computes.

    The values of the sizes are `function(extents, *inputs)`, where `extents` are those of `dims`.
    """

    label: str
    function: Callable[..., Sequence[int]]
    dims: Dims = ()
    is_check: bool = False  # if so, it runs even though nothing uses its sizes

    @property
    def name(self) -> str:
        return self.label

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [TensorType(INT64, (len(self.defines),))]

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        with refusing_odd_data():
            numbers = self.function(tuple(evaluate(dim, {}) for dim in self.dims), *inputs)
            return [np.array(checked_sizes(numbers), INT64)]

    def sizes_from(self, outputs: Sequence[Array]) -> dict[str, int]:
        return dict(zip(self.defines, outputs[0].tolist(), strict=True))


def checked_sizes(numbers: Sequence[int]) -> list[int]:
    sizes = list(map(int, numbers))
    require(all(0 <= size < 2**63 for size in sizes), f"sizes must not be negative, got {sizes}")
    return sizes


@dataclass(frozen=True)
class Declared:
    """The declared type of a result. A string in `dims` names an extent that only a run reveals."""

    dtype: DType
    dims: tuple[Dim | str, ...]

    @property
    def type(self) -> TensorType:
        return TensorType.of(self.dims, self.dtype)


@dataclass(frozen=True)
class OpenResults(DeferredOp):
    """The base of ops whose results have data-dependent shapes.

    The sizes that it defines are read from the shapes of the arrays that it returns.
    """

    results: tuple[Declared, ...]

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return [result.type for result in self.results]

    def sizes_from(self, outputs: Sequence[Array]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for result, array in zip(self.results, outputs, strict=True):
            fits = (array.dtype, array.ndim) == (result.dtype, len(result.dims)) and all(
                extent == (sizes.setdefault(dim, extent) if isinstance(dim, str) else dim)
                for dim, extent in zip(result.dims, array.shape, strict=True)
            )
            if not fits:
                raise ModelError(f"a result must be {result.type}, got {array.dtype}{array.shape}")
        return sizes


@dataclass(frozen=True)
class DynamicHostOp(OpenResults):
    """A Python function whose results have data-dependent shapes, such as NonZero."""

    label: str
    function: Callable[[Sequence[Array]], Sequence[Array]]

    @property
    def name(self) -> str:
        return self.label

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        return list(self.function(inputs))
