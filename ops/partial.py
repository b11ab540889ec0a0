"""Partial evaluation: what can be known about a value before any input arrives.

Constants are known outright. Shape arithmetic is known in terms of named sizes, and is held as
NumPy arrays of objects, which the movement ops' own definitions can already rearrange. In such an
array None is an element that depends on data: a shape often has just one or two of those.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flowengine.ops import limits, sizes
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.errors import InputError, ModelError
from flowengine.ops.graph import Value, Workload
from flowengine.ops.host import HostFunction
from flowengine.ops.movement import Broadcast, Concat, Gather, Reshape, Slice, Transpose
from flowengine.ops.op import DeferredOp
from flowengine.ops.reductions import Reduce
from flowengine.ops.shapes import Shape
from flowengine.ops.sizes import Dim, Size, never_negative
from flowengine.ops.types import FLOAT32, INT32, INT64, Array

# Shape arithmetic works on a few numbers. Anything larger is data, and is left to the devices.
_MAX_SYMBOLIC_ELEMENTS = 64


class _ShapeArithmetic:
    """The scalar functions on symbolic sizes. Each gives None where the answer is unknown."""

    def __init__(self) -> None:
        self.extents: set[Dim] = set()  # of real tensors: never negative, whatever their form

    @property
    def functions(self) -> dict[str | None, Callable[..., Any]]:
        return {
            "add": operator.add,
            "sub": operator.sub,
            "mul": operator.mul,
            "neg": operator.neg,
            "div": self._divide,
            "floor_div": lambda a, b: a // b if b and self._is_natural(b) else None,
            "min": sizes.minimum,
            "max": sizes.maximum,
            "fmod": self._remainder,
            "abs": lambda a: sizes.maximum(a, -a),
            "equal": self._equal,
            "less": self._less,
            "less_equal": lambda a, b: self._less(a, b + 1),
            "where": lambda condition, a, b: a if condition else b,
            "cast": lambda a: a,
        }

    def _is_natural(self, dim: Dim) -> bool:
        return dim in self.extents or never_negative(dim)

    def _divide(self, a: Dim, b: Dim) -> Dim | None:
        """Towards zero."""
        if not b or not self._is_natural(b):
            return None
        return (
            a // b if self._is_natural(a) else sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b
        )

    def _remainder(self, a: Dim, b: Dim) -> Dim | None:
        quotient = self._divide(a, b)
        return None if quotient is None else a - quotient * b

    def _less(self, a: Dim, b: Dim) -> bool | None:
        if self._is_at_most(a + 1, b):
            return True
        return False if self._is_at_most(b, a) else None

    def _is_at_most(self, a: Dim, b: Dim) -> bool:
        return never_negative(b - a) or (self._is_natural(b) and never_negative(-a))

    def _equal(self, a: Dim, b: Dim) -> bool | None:
        if self._less(a, b) or self._less(b, a):
            return False
        return True if a == b else None


class PartialEvaluator:
    """Works out the contents of values at load time, from constants and shapes alone.

    It evaluates on demand, and caches the results.
    """

    def __init__(self) -> None:
        self._known: dict[Value, Array | None] = {}
        self._arithmetic = _ShapeArithmetic()
        self._grown = 0

    def known(self, value: Value) -> Array | None:
        """The value's contents, with dtype object if they involve named sizes, or else None."""
        array = self.partly_known(value)
        return None if array is None or _has_gaps(array) else array

    def assume(self, value: Value, elements: Sequence[Dim]) -> None:
        """Records that a deferred node has given names to the value's elements."""
        if value.type.is_static:
            self._known[value] = np.array(elements, object).reshape(value.type.shape_at({}))

    def partly_known(self, value: Value) -> Array | None:
        """Like `known`, but elements that depend on data may be None."""
        known, pending = self._known, [value]
        while pending:
            current = pending.pop()
            workload = current.producer
            if workload is None or current in known:
                continue
            if missing := [x for x in workload.inputs if x.producer and x not in known]:
                pending += [current, *missing]
            else:
                results = self._evaluate(workload, [known.get(x, x.data) for x in workload.inputs])
                for index, output in enumerate(workload.outputs):
                    known[output] = results[index] if results else None
        return known.get(value, value.data)

    def forget(self, value: Value) -> None:
        """Frees the contents of a value that nothing will read again."""
        del self._known[value]

    def _evaluate(self, workload: Workload, known: Sequence[Array | None]) -> list[Array] | None:
        op = workload.op
        inputs = [array for array in known if array is not None]
        if 0 < len(inputs) < len(known) and isinstance(op, Concat | Elementwise):
            pairs = zip(workload.inputs, known, strict=True)
            known = [_gaps(value) if array is None else array for value, array in pairs]
            inputs = [array for array in known if array is not None]
        if len(inputs) < len(known) or isinstance(op, DeferredOp):
            return None
        if isinstance(op, HostFunction) and not op.is_pure:
            return None
        if isinstance(op, Shape):
            self._arithmetic.extents.update(dim for dim in op.dims if isinstance(dim, Size))
            return [_settled(np.array(op.dims, object), workload.outputs[0])]
        if op.size_names or not all(value.type.is_static for value in workload.outputs):
            return None
        try:
            if any(array.dtype == object for array in inputs):
                return _evaluate_symbolic(workload, inputs, self._arithmetic)
            if not self._can_afford(workload, [array.size for array in inputs]):
                return None
            # A formula that ignores an operand still takes its shape.
            results = zip(workload.evaluate(inputs, {}), workload.outputs, strict=True)
            return [_with_shape(array, value.type.shape_at({})) for array, value in results]
        except InputError as error:
            raise ModelError(f"a constant is invalid: {error}") from None
        except MemoryError:
            return None

    def _can_afford(self, workload: Workload, given: Sequence[int]) -> bool:
        """Whether folding stays within the limits on work and on growth."""
        produced = sum(sizes.evaluate(value.type.size, {}) for value in workload.outputs)
        is_quick = sizes.evaluate(workload.work, {}) <= limits.FOLDED_WORK
        return is_quick and self.may_grow(produced, given)

    def may_grow(self, produced: int, given: Sequence[int]) -> bool:
        """Whether constants of `given` sizes may be folded into `produced` elements.

        If so, that is counted against the limit on all growth. A result much larger than its
        operands costs more in memory than it saves in time.
        """
        growth = max(produced - max(given, default=0), 0)
        fits = produced <= sum(given) + limits.FOLDED_GROWTH and (
            growth <= _MAX_SYMBOLIC_ELEMENTS or self._grown + growth <= limits.FOLDED_TOTAL
        )
        self._grown += growth * fits
        return fits


def _with_shape(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else np.broadcast_to(array, shape)


def _evaluate_symbolic(
    workload: Workload, inputs: list[Array], arithmetic: _ShapeArithmetic
) -> list[Array] | None:
    op, output = workload.op, workload.outputs[0]
    if sizes.evaluate(output.type.size, {}) > _MAX_SYMBOLIC_ELEMENTS:
        return None
    if isinstance(op, Elementwise):
        name = op.formula.plain_function
        # Floats that are whole numbers, as in `int(float(width) * 2)`, behave like integers here.
        exact = (
            output.dtype in (INT32, INT64)
            or name in ("equal", "less", "less_equal")
            or (output.dtype == FLOAT32 and name in ("cast", "add", "sub", "mul"))
        )
        if not exact or (on_sizes := arithmetic.functions.get(name)) is None:
            return None
        function = partial(_on_whole_numbers, on_sizes)
        result = np.asarray(np.frompyfunc(function, len(inputs), 1)(*inputs), object)
    elif isinstance(op, Reduce) and op.kind in ("sum", "product") and output.dtype.kind == "i":
        if _has_gaps(inputs[0]):
            return None
        combine = np.sum if op.kind == "sum" else np.prod
        result = np.asarray(combine(inputs[0], op.axes, keepdims=True), object)
    elif isinstance(op, Broadcast | Concat | Reshape | Slice | Transpose) or (
        isinstance(op, Gather) and inputs[1].dtype != object
    ):
        [result] = workload.evaluate(inputs, {})
    else:
        return None
    return [_settled(result, output)]


def _on_whole_numbers(function: Callable[..., Any], *operands: Any) -> Any:
    if any(x is None or (isinstance(x, float) and not x.is_integer()) for x in operands):
        return None
    return function(*(int(x) if isinstance(x, float) else x for x in operands))


def _gaps(value: Value) -> Array | None:
    """An array of unknown elements (None) for a small integer tensor, and None for any other."""
    size = value.type.size
    is_small = isinstance(size, int) and size <= _MAX_SYMBOLIC_ELEMENTS and value.type.is_static
    return np.full(value.type.shape_at({}), None) if is_small and value.dtype.kind == "i" else None


def _has_gaps(array: Array) -> bool:
    return array.dtype == object and any(element is None for element in array.flat)


def _settled(array: Array, value: Value) -> Array:
    """An ordinary array again, once no named size and no gap is left in it."""
    is_open = any(element is None or isinstance(element, Size) for element in array.flat)
    return array if is_open else array.astype(value.dtype)
