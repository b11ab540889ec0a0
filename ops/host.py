"""An op that is a Python function: a user's own, or an algorithm too rare to deserve a kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flowengine.ops.errors import FlowError, InputError
from flowengine.ops.op import Op
from flowengine.ops.types import Array, TensorType, require


@dataclass(frozen=True)
class HostFunction(Op):
    """Only the reference device runs it. An impure one is never folded away."""

    label: str
    function: Callable[[Sequence[Array]], Sequence[Array]]
    outputs: tuple[TensorType, ...]
    is_pure: bool = True
    library: str | None = None  # that does the work, if it is not flowengine

    @property
    def name(self) -> str:
        return self.label

    def infer(self, inputs: Sequence[TensorType]) -> list[TensorType]:
        return list(self.outputs)

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        results = list(self.function(inputs))
        found = [TensorType(array.dtype, array.shape) for array in results]
        expected = [tensor.with_dims(tensor.dims) for tensor in self.outputs]
        require(found == expected, f"the function must return {expected}, got {found}")
        return results


@contextmanager
def refusing_odd_data() -> Iterator[None]:
    """For functions of our own, where these errors mean that the data is beyond their reach."""
    try:
        yield
    except FlowError:
        raise
    except (ArithmeticError, IndexError, MemoryError, TypeError, ValueError) as error:
        raise InputError(str(error) or type(error).__name__) from None
