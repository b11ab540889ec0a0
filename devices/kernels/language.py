"""The kernel language: typed scalars and vectors, pointers, loops and conditions.

A kernel is Python that runs once, at compile time, and prints code as it goes. So `range` unrolls
and `k.range` emits a loop; `if` chooses what to emit and `k.when` emits a branch. An index is a
Python int where it is known, and a `Var` where it arrives at run time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeGuard

import numpy as np

from flowengine.devices.kernels.target import Target
from flowengine.ops.sizes import Dim
from flowengine.ops.types import BOOL, FLOAT16, FLOAT32, INT32, INT64, DType, compute_dtype

BYTE: DType = np.dtype("uint8")  # how a bool is stored
SHORT: DType = np.dtype("int16")
SIGN_BITS = -0x7F7F7F80  # an int32 with the top bit of each byte set

Index: TypeAlias = "int | Var"
Operand: TypeAlias = "float | Var"
# How many lanes of a vector are real. None means all, and needs no mask.
Count: TypeAlias = "Index | None"


def is_near(stride: object) -> TypeGuard[int]:
    """Whether elements so far apart are best loaded as whole vectors, and then shuffled."""
    return isinstance(stride, int) and abs(stride) <= 4


def _binary(primitive: str, swapped: bool = False) -> Callable[[Var, Operand], Var]:
    def method(self: Var, other: Operand) -> Var:
        return self.k.apply(primitive, *((other, self) if swapped else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Var:
    """An immutable scalar or vector in the generated code. Python's operators emit instructions.

    `//` and `%` are only for indices, which are never negative.
    """

    k: Builder
    text: str
    dtype: DType
    lanes: int = 1

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("quotient"), _binary("quotient", swapped=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__ = _binary("shift_left")
    equals = _binary("equal")

    def __neg__(self) -> Var:
        return self.k.apply("neg", self)

    def __invert__(self) -> Var:
        return self.k.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value cannot steer Python: use k.when or k.select")


@dataclass(frozen=True, eq=False)
class Pointer:
    """A typed address in the generated code.

    Loads give `dtype` and stores take it, even where the elements are stored as another type: bools
    as bytes, and with `is_halved` floats as float16. `is_aligned` promises that each vector that is
    loaded or stored through it starts at a multiple of its own size.
    """

    k: Builder
    text: str
    dtype: DType
    is_halved: bool = False
    space: Literal["global", "local", "private"] = "global"
    is_aligned: bool = False

    @property
    def stored(self) -> DType:
        return BYTE if self.dtype == BOOL else FLOAT16 if self.is_halved else self.dtype

    def __add__(self, elements: Index) -> Pointer:
        return self.k.print_offset(self, self.k.var(elements))

    def load(self, at: Index = 0, lanes: int = 1, count: Count = None, fill: Operand = 0) -> Var:
        """Lanes past `count` are not read, and hold `fill`."""
        k = self.k
        if self.is_halved and count is not None and fill != 0:  # `fill` need not be a half
            staging = k.array(self.dtype, lanes)
            staging.store(0, self.load(at, lanes, count))
            return staging.load(0, lanes, count, fill)
        if count is None:
            loaded = k.print_load(self + at, lanes)
        else:
            loaded = k.print_partial_load(self + at, k.var(count), k.var(fill, self.stored, lanes))
        return self._decoded(loaded)

    def gather(self, places: Var) -> Var:
        """Each lane is the element at that lane of `places`. All of them are read."""
        if places.lanes == 1:
            return self.load(self.k.as_index(places))
        return self._decoded(self.k.print_gather(self, places))

    def _decoded(self, loaded: Var) -> Var:
        loaded = self.k.widen(loaded) if self.is_halved else loaded
        return ~loaded.equals(0) if self.dtype == BOOL else loaded

    def load_strided(self, at: Index, stride: Index, lanes: int, count: Count) -> Var:
        """Lane `i` is the element at `at + i * stride`."""
        k = self.k
        if lanes == 1 or stride == 0:
            return k.var(self.load(at), self.dtype, lanes)
        if stride == 1:
            return self.load(at, lanes, count)
        if is_near(stride) and count is None:
            return self._load_near(at, stride, lanes)
        steps = k.lane_numbers(INT64, lanes)
        places = (steps if count is None else k.minimum(steps, count - 1)) * stride
        if isinstance(stride, int):
            return (self + at).gather(places)
        result = k.cell(0, self.dtype, lanes)
        with k.when(stride.equals(1)):
            result.set(self.load(at, lanes, count))
        with k.when(~stride.equals(1)):
            result.set((self + at).gather(places))
        return result.get()

    def _load_near(self, at: Index, stride: int, lanes: int) -> Var:
        """Shuffles the elements out of the few vectors that cover them, and nothing beyond them."""
        offsets = [lane * stride for lane in range(lanes)]
        first, end = min(offsets), max(offsets) + 1
        starts = [min(start, end - lanes) for start in range(first, end, lanes)]
        sources = [(offset - first) // lanes for offset in offsets]
        picks = [n * lanes + offset - starts[n] for n, offset in zip(sources, offsets, strict=True)]
        return self.k.shuffle([self.load(at + start, lanes) for start in starts], picks)

    def store(self, at: Index, value: Var, count: Count = None) -> None:
        k = self.k
        if self.dtype == BOOL:
            value = k.select(value, k.var(1, BYTE, value.lanes), 0)
        if self.is_halved:
            value = k.convert(value, FLOAT16)
        if count is None:
            k.print_store(self + at, value)
        else:
            k.print_partial_store(self + at, value, k.var(count))


@dataclass(frozen=True, eq=False)
class Cell:
    """A mutable variable in the generated code, such as an accumulator."""

    place: Var

    def get(self) -> Var:
        return self.place.k.print_get(self.place)

    def set(self, value: Operand) -> None:
        place = self.place
        place.k.print_set(place, place.k.var(value, place.dtype, place.lanes))


class Builder(ABC):
    """The object with which a kernel emits its code. Kernels call it `k`.

    Each device has a subclass, its printer, that implements the abstract methods in its language.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lanes = target.lanes
        self.arguments: Mapping[Dim, Var] = {}

    def size(self, dim: Dim) -> Index:
        """One of the kernel's extents: an int if it is fixed, or else its run-time argument."""
        return dim if isinstance(dim, int) else self.arguments[dim]

    def var(self, value: Operand, dtype: DType = INT64, lanes: int = 1) -> Var:
        """A number as a `Var` of `dtype`, and a scalar in every lane."""
        if not isinstance(value, Var):
            value = self.print_literal(dtype.type(value), dtype)
        return value if value.lanes == lanes else self.print_splat(value, lanes)

    def apply(self, primitive: str, *operands: Operand) -> Var:
        values = self._alike(operands, 1)
        compares = primitive in ("less", "less_equal", "equal")
        return self.print_primitive(primitive, values, BOOL if compares else values[0].dtype)

    def select(self, condition: Var, chosen: Operand, otherwise: Operand) -> Var:
        return self.print_select(condition, *self._alike([chosen, otherwise], condition.lanes))

    def minimum(self, a: Operand, b: Operand) -> Var:
        """A NaN in `a` is kept."""
        a, b = self._alike([a, b], 1)
        return self.select(b < a, b, a)

    def maximum(self, a: Operand, b: Operand) -> Var:
        a, b = self._alike([a, b], 1)
        return self.select(a < b, b, a)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Var:
        x, y, z = self._alike([a, b, c], 1)
        return self.apply("fma", x, y, z) if x.dtype == FLOAT32 else x * y + z

    def polynomial(self, x: Var, coefficients: Sequence[float]) -> Var:
        """The coefficients run from the constant term up."""
        total = self.var(coefficients[-1], FLOAT32)
        for coefficient in reversed(coefficients[:-1]):
            total = self.fma(total, x, coefficient)
        return total

    def widen(self, value: Var) -> Var:
        """The value in the type in which its arithmetic is done."""
        dtype = compute_dtype(value.dtype)
        return value if dtype == value.dtype else self.convert(value, dtype)

    def first_lanes(self, count: Index, lanes: int = 0) -> Var:
        """A mask of the first `count` lanes."""
        return self.lane_numbers(INT32, lanes or self.lanes) < self.convert(self.var(count), INT32)

    def as_index(self, value: Var) -> Var:
        """An integer of any width as an int64."""
        return value if value.dtype == INT64 else self.convert(value, INT64)

    def fold(self, vector: Var, combine: Callable[[Var, Var], Var]) -> Var:
        """Combines a vector's lanes into a scalar."""
        while vector.lanes > 1:
            vector = combine(self.print_half(vector, 0), self.print_half(vector, 1))
        return vector

    def extract(self, vector: Var, number: int) -> Var:
        while vector.lanes > 1:
            half, number = divmod(number, vector.lanes // 2)
            vector = self.print_half(vector, half)
        return vector

    def vector(self, scalars: Sequence[Var]) -> Var:
        """The vector with these lanes."""
        numbers = self.lane_numbers(INT32, len(scalars))
        vector = self.var(scalars[0], lanes=len(scalars))
        for number, scalar in enumerate(scalars[1:], 1):
            vector = self.select(numbers.equals(number), scalar, vector)
        return vector

    def interleaved(self, vectors: Sequence[Var]) -> list[Var]:
        """The first lane of each vector, then the second of each, and so on, in as many vectors."""
        lanes = vectors[0].lanes
        picks = [number * lanes + lane for lane in range(lanes) for number in range(len(vectors))]
        return [self.shuffle(vectors, picks[n : n + lanes]) for n in range(0, len(picks), lanes)]

    def transposed(self, square: Sequence[Var]) -> Sequence[Var]:
        """Transposes a square of as many vectors as they have lanes, by perfect shuffles."""
        half = len(square) // 2
        for _ in range(half.bit_length()):
            pairs = zip(square[:half], square[half:], strict=True)
            square = [vector for pair in pairs for vector in self.interleaved(pair)]
        return square

    def cell(self, value: Operand, dtype: DType = INT64, lanes: int = 1) -> Cell:
        cell = Cell(self.print_variable(dtype, lanes))
        cell.set(value)
        return cell

    def range(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Var]:
        """Emits a loop around the body of the `for` statement that iterates over it."""
        start, stop = (0, start) if stop is None else (start, stop)
        counter = self.cell(start)
        with self.forever():
            index = counter.get()
            with self.when(index >= stop):
                self.leave()
            yield index
            counter.set(index + step)

    def rolled_range(self, start: Index, stop: Index, step: int) -> Iterator[Var]:
        """A loop that should not be unrolled, as its loads would take too many registers."""
        return self.range(start, stop, step)

    def nested(self, bounds: Sequence[tuple[Index, Index]]) -> Iterator[tuple[Var, ...]]:
        """One loop inside another for each (start, stop)."""
        if not bounds:
            yield ()
            return
        for index in self.range(*bounds[0]):
            for rest in self.nested(bounds[1:]):
                yield (index, *rest)

    def vectors(
        self, extent: Index, span: Var | None = None, lanes: int = 0
    ) -> Iterator[tuple[Var, Count]]:
        """Covers a row, or span number `span` of it: a loop over whole vectors, then the tail."""
        lanes = lanes or self.lanes
        start = self.var(0) if span is None else span * self.target.span
        stop = self.var(extent) if span is None else self.minimum(start + self.target.span, extent)
        whole = stop // lanes * lanes
        for column in self.range(start, whole, lanes):
            yield column, None
        if lanes > 1 and extent % lanes != 0:
            with self.when(whole < stop):
                yield whole, extent % lanes

    def vector_at(self, column: Var, extent: Index) -> Iterator[Count]:
        """Branches on whether a row's vector is whole, or its tail. One past the end is neither."""
        with self.when(column + self.lanes <= extent):
            yield None
        if extent % self.lanes != 0:
            with self.when((column < extent) & (column + self.lanes > extent)):
                yield extent % self.lanes

    def _alike(self, operands: Sequence[Operand], lanes: int) -> list[Var]:
        values = [operand for operand in operands if isinstance(operand, Var)]
        dtype = values[0].dtype if values else INT64
        assert all(value.dtype == dtype for value in values), "operands of different dtypes"
        lanes = max([lanes] + [value.lanes for value in values])
        return [self.var(operand, dtype, lanes) for operand in operands]

    def dot_nibbles(self, total: Var, unsigned: Sequence[Var], signed: Sequence[Var]) -> Var:
        """`dot_bytes` of up to eight pairs of operands, whose unsigned bytes are all below 16."""
        for pair in zip(unsigned, signed, strict=True):
            total = self.dot_bytes(total, *pair)
        return total

    def prefetch(self, pointer: Pointer) -> None:  # noqa: B027
        """A hint that the cache line will be read soon. The address need not be valid."""

    def local_array(self, dtype: DType, length: int) -> Pointer:
        """Uninitialised memory that the items of a group share. Its vectors must be aligned."""
        raise NotImplementedError("only a device with groups has local memory")

    def workspace(self, length: Index, dtype: DType = FLOAT32) -> Pointer:
        """Uninitialised memory of the thread's own, which is likely to be in its cache."""
        raise NotImplementedError("only a target with a workspace has one")

    def barrier(self) -> None:
        """Waits for all the items of the group, and for their writes to local memory."""
        raise NotImplementedError("only a device with groups has barriers")

    def subgroup(self) -> tuple[Var, Var, Var]:
        """The number of the item's subgroup, how many its group has, and whether it comes first.

        A subgroup is some items that run in step. The driver decides which, and how many.
        """
        raise NotImplementedError("the target has no subgroups")

    def reduce_subgroup(self, operation: str, value: Var) -> Var:
        """The "add", "max" or "min" of its items' values, lane by lane. A NaN may be lost."""
        raise NotImplementedError("the target has no subgroups")

    @abstractmethod
    def lane_numbers(self, dtype: DType, lanes: int) -> Var:
        """The vector 0, 1, 2 and so on, of integers."""

    @abstractmethod
    def any(self, mask: Var) -> Var:
        """Whether any lane is true."""

    @abstractmethod
    def dot_bytes(self, total: Var, unsigned: Var, signed: Var) -> Var:
        """Adds, in each int32 lane, the four products of the operands' bytes. It is exact."""

    @abstractmethod
    def is_first_to_raise(self, flag: Pointer) -> Var:
        """Atomically sets a flag word, and returns whether it was still clear."""

    @abstractmethod
    def array(self, dtype: DType, length: int) -> Pointer:
        """Uninitialised memory of the work item's own."""

    @abstractmethod
    def when(self, condition: Var) -> AbstractContextManager[None]: ...

    @abstractmethod
    def forever(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def leave(self) -> None:
        """Leaves the innermost loop."""

    @abstractmethod
    def convert(self, value: Var, dtype: DType) -> Var:
        """Between number types. Floats round towards zero."""

    @abstractmethod
    def reinterpret(self, value: Var, dtype: DType) -> Var: ...

    @abstractmethod
    def print_literal(self, value: Any, dtype: DType) -> Var: ...

    @abstractmethod
    def print_splat(self, scalar: Var, lanes: int) -> Var: ...

    @abstractmethod
    def print_half(self, vector: Var, which: int) -> Var: ...

    @abstractmethod
    def shuffle(self, vectors: Sequence[Var], picks: Sequence[int]) -> Var:
        """One more vector, of their lanes. `picks` count those through all of the vectors."""

    @abstractmethod
    def print_primitive(self, name: str, operands: Sequence[Var], dtype: DType) -> Var: ...

    @abstractmethod
    def print_select(self, condition: Var, chosen: Var, otherwise: Var) -> Var: ...

    @abstractmethod
    def print_variable(self, dtype: DType, lanes: int) -> Var: ...

    @abstractmethod
    def print_get(self, variable: Var) -> Var: ...

    @abstractmethod
    def print_set(self, variable: Var, value: Var) -> None: ...

    @abstractmethod
    def print_offset(self, pointer: Pointer, elements: Var) -> Pointer: ...

    @abstractmethod
    def print_load(self, pointer: Pointer, lanes: int) -> Var: ...

    @abstractmethod
    def print_gather(self, pointer: Pointer, places: Var) -> Var: ...

    @abstractmethod
    def print_store(self, pointer: Pointer, value: Var) -> None: ...

    @abstractmethod
    def print_partial_load(self, pointer: Pointer, count: Var, fill: Var) -> Var: ...

    @abstractmethod
    def print_partial_store(self, pointer: Pointer, value: Var, count: Var) -> None: ...
