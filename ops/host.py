"""An op that is a Python function: a user's own, or an algorithm too rare to deserve a kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from flowengine.ops.errors import FlowError, InputError
from flowengine.ops.op import Op
from flowengine.ops.types import Array, TensorType, require


@dataclass(frozen=True)
class HostFunction(Op):
    """An op that calls a Python function on NumPy arrays, with output types known in advance.

    Only the reference device runs it. Unless `is_pure`, it is never constant-folded.
    """

    label: str
    function: Callable[[Sequence[Array]], Sequence[Array]]
    outputs: tuple[TensorType, ...]
    is_pure: bool = True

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
    """Turns the errors that bad data causes in flowengine's own host functions into InputError."""
    try:
        yield
    except FlowError:
        raise
    except (ArithmeticError, IndexError, MemoryError, TypeError, ValueError) as error:
        raise InputError(str(error) or type(error).__name__) from None
