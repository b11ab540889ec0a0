"""The 8-bit matrix product on Arm, with the best of three instructions that the CPU has.

- `smmla` multiplies two rows of A by two columns of B, over eight steps of the depth.
- `sdot` multiplies one row by four columns, over four steps.
- `smull`, which every NEON has, gives 16-bit products. Two of them are combined before they are
  widened. Their sum can overflow, at twice -128 · -128, but their difference cannot. So the second
  is subtracted, with A's bits inverted: -(~a)·b = a·b + b. The extra Σ b is a constant.

All take signed bytes. An unsigned B is shifted by 128 as it is packed, and an unsigned A by s = 128
as it is loaded, unless `usmmla` can take it as it is. Over a depth of n,

    Σ (a - za)(b - zb) = Σ (a - s)·b - zb·Σ a + (n·za·zb - (za - s)·Σ b)

The last term is packed as the first row of each panel. The sums start from it and from the middle
term, which has a loop of its own where zb is not 0. So the inner loop has no zero points.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from flowengine.devices.kernels.gemm import Block, Gemm
from flowengine.devices.kernels.indexing import dot
from flowengine.devices.kernels.language import BYTE, SIGN_BITS, Builder, Cell, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.ops.types import INT32, Array, DType

_LANES, _WORD, _VECTOR = 4, 4, 16  # the words in a vector, and the bytes in each of those
_UPPER_HALF = -0x10000  # of a word
_SHORT = np.dtype("int16")


@dataclass(frozen=True)
class NeonForm:
    """How an 8-bit product's B is packed for an instruction, with the product's zero points."""

    instruction: str
    a_shift: int
    a_zero: int
    b_zero: int  # once B is signed

    @staticmethod
    def of(a: DType, b: DType, zero_points: tuple[int, int], target: Target) -> "NeonForm":
        is_unsigned, instruction = a.kind == "u", str(target.byte_dot)
        if is_unsigned and instruction == "smmla":
            is_unsigned, instruction = False, "usmmla"
        a_zero, b_zero = zero_points
        return NeonForm(instruction, 128 * is_unsigned, a_zero, b_zero - 128 * (b.kind == "u"))

    @property
    def pairs_rows(self) -> bool:
        return self.instruction.endswith("mmla")

    @property
    def step(self) -> int:
        """The bytes of a row of A that are multiplied at a time."""
        return 2 * _WORD if self.pairs_rows else _WORD

    def words_in(self, run: int) -> int:
        """Each contiguous run of the depth is padded to whole steps."""
        return math.ceil(run / self.step) * self.step // _WORD

    def shape_of_words(self, shape: Sequence[int], run: int) -> tuple[int, ...]:
        *batch, depth, columns = shape
        rows = 1 + depth // max(run, 1) * self.words_in(run)
        return *batch, rows, math.ceil(columns / _LANES) * _LANES

    def words(self, matrices: Array, run: int) -> Array:
        """Packs B, of shape (..., depth, columns), into int32 rows. The first is the constant."""
        *batch, depth, columns = matrices.shape
        *_, rows, width = self.shape_of_words(matrices.shape, run)
        count, taps, words = math.prod(batch), depth // max(run, 1), self.words_in(run)
        signed = (matrices ^ 128 if matrices.dtype.kind == "u" else matrices).view(np.int8)
        padded = np.zeros((count, width, taps, words * _WORD), np.int8)
        padded[:, :columns, :, :run] = signed.swapaxes(-1, -2).reshape(count, columns, taps, run)
        start = depth * self.a_zero * self.b_zero
        start -= (self.a_zero - self.a_shift) * padded.sum((2, 3), np.int64)

        # The axes are the matrix, the vector, its column, the step, and the byte of that.
        extents = count, width // _LANES, _LANES, taps * words * _WORD // self.step
        steps = padded.reshape(*extents, self.step)
        if self.pairs_rows:  # a step is two rows, with two of a vector's columns in each
            pairs = steps.reshape(*extents[:2], 2, 2, extents[3], self.step)
            arranged = pairs.transpose(0, 4, 2, 1, 3, 5)
        elif self.instruction == "smull":  # a vector has its words' lower halves, then their upper
            start -= steps[..., 2:].sum((3, 4), np.int64).reshape(count, width)
            arranged = steps.reshape(*extents, 2, 2).transpose(0, 3, 1, 4, 2, 5)
        else:
            arranged = steps.transpose(0, 3, 1, 2, 4)
        packed = np.ascontiguousarray(arranged).reshape(count, rows - 1, width * _WORD).view(INT32)
        first = np.asarray(start).astype(INT32)[:, None]
        return np.concatenate([first, packed], 1).reshape(*batch, rows, width)


class _Piece(NamedTuple):
    """A part of the depth that is loaded from each row of A at once."""

    start: Index  # in the row
    length: int  # in bytes, at most a vector's

    def load(self, row: Pointer) -> Var:
        """As a whole vector of words. Its bytes past `length` mean nothing."""
        k, size = row.k, max(1 << (self.length - 1).bit_length(), _WORD)
        loaded = row.load(self.start, size, None if size == self.length else self.length)
        return k.reinterpret(k.shuffle([loaded], [n % size for n in range(_VECTOR)]), INT32)


@dataclass(frozen=True)
class NeonGemm(Gemm):
    """The GEMM for 8-bit operands on Arm, with int32 sums. It replaces only `Gemm`'s inner loop."""

    form: NeonForm

    element_bytes: ClassVar[int] = 1

    def _panel_depth(self, k: Builder) -> Index:
        return 1 + math.prod(map(k.size, self.taps)) * self.form.words_in(self._run)

    @property
    def _run(self) -> int:
        assert isinstance(self.run, int)  # since B is constant
        return self.run

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        form, b = self.form, block.b + block.left
        a_rows = [block.row(block.top + i) for i in range(self.tile.height)]
        starts = self._starts(k, a_rows, b)
        lines = _in_squares(starts) if form.pairs_rows else starts
        sums = _cells(k, lines)

        depth = k.cell(1)
        for piece in self._pieces(k):
            vectors = [piece.load(row) ^ self._inverted_bits for row in a_rows]
            for step in range(math.ceil(piece.length / form.step)):
                operands = self._operands(vectors, step)
                # A row of squares takes a row of B to itself, since each has half of the columns.
                for half in range(form.step // _WORD):
                    number = depth.get()
                    self._prefetch(k, block, number)
                    served = sums[half :: form.step // _WORD]
                    for j, column in enumerate(self.tile.columns):
                        weights = b.load(number * self.tile.width + column, _LANES)
                        for a, line in zip(operands, served, strict=True):
                            line[j].set(self._add_product(line[j].get(), a, weights))
                    depth.set(number + 1)

        if not form.pairs_rows:
            return sums
        squares = [[cell.get() for cell in line] for line in sums]
        return _cells(k, _in_squares(squares)[: self.tile.height])

    def _pieces(self, k: Builder) -> Iterator[_Piece]:
        """Loops over the depth in whole vectors, and then the rest of each run in halves of one."""
        run, half = self._run, _VECTOR // 2
        whole = run // _VECTOR * _VECTOR
        for tap in k.nested([(0, k.size(extent)) for extent in self.taps]):
            offset = dot(k, tap, self.tap_strides)
            for at in k.range(0, whole, _VECTOR):
                yield _Piece(offset + at, _VECTOR)
            for rest in range(whole, run, half):
                yield _Piece(offset + rest, min(run - rest, half))

    def _starts(self, k: Builder, a_rows: Sequence[Pointer], b: Pointer) -> list[list[Var]]:
        """For each of the tile's rows, the terms that come from the zero points."""
        constants = [b.load(j, _LANES) for j in self.tile.columns]
        if not self.form.b_zero:
            return [constants for _ in a_rows]
        instruction = "udot" if a_rows[0].dtype.kind == "u" else "sdot"
        sums = [k.cell(0, INT32, _LANES) for _ in a_rows]
        for piece in self._pieces(k):
            ones = k.select(k.first_lanes(piece.length, _VECTOR), k.var(1, BYTE), 0)
            for row, cell in zip(a_rows, sums, strict=True):
                operands = cell.get(), piece.load(row), k.reinterpret(ones, INT32)
                cell.set(k.apply(instruction, *operands))
        terms = [k.fold(cell.get(), lambda x, y: x + y) * self.form.b_zero for cell in sums]
        return [[constant - term for constant in constants] for term in terms]

    @property
    def _inverted_bits(self) -> int:
        """Those of each word of A."""
        signs = SIGN_BITS if self.form.a_shift else 0
        return signs ^ _UPPER_HALF if self.form.instruction == "smull" else signs

    def _operands(self, vectors: Sequence[Var], step: int) -> list[list[Var]]:
        """One step of each row of A, or of each pair of rows, in the order of B's bytes."""
        k = vectors[0].k
        if self.form.pairs_rows:
            picks = [row + 2 * step + word for row in (0, _LANES) for word in (0, 1)]
            return [[k.shuffle(pair, picks)] for pair in _pairs(vectors)]
        if self.form.instruction == "sdot":
            return [[k.shuffle([vector], [step] * _LANES)] for vector in vectors]

        def repeated(vector: Var, half: int) -> Var:
            halves = k.reinterpret(vector, _SHORT)
            return k.reinterpret(k.shuffle([halves], [2 * step + half] * halves.lanes), INT32)

        return [[repeated(vector, 0), repeated(vector, 1)] for vector in vectors]

    def _add_product(self, total: Var, a: Sequence[Var], b: Var) -> Var:
        """Only the last operand of `sdot` can be one lane of a register."""
        operands = (*a, b) if self.form.pairs_rows else (b, *a)
        return total.k.apply(self.form.instruction, total, *operands)


def _pairs(rows: Sequence[Var]) -> list[tuple[Var, Var]]:
    """An odd row at the end is paired with itself."""
    return [(rows[n], rows[min(n + 1, len(rows) - 1)]) for n in range(0, len(rows), 2)]


def _in_squares(lines: Sequence[Sequence[Var]]) -> list[list[Var]]:
    """Turns each pair of rows into its left and its right 2 x 2 squares, or those back again."""
    columns = [
        [
            pair[0].k.shuffle(pair, [left, left + 1, _LANES + left, _LANES + left + 1])
            for pair in _pairs(column)
            for left in (0, 2)
        ]
        for column in zip(*lines, strict=True)
    ]
    return [list(line) for line in zip(*columns, strict=True)]


def _cells(k: Builder, lines: Sequence[Sequence[Var]]) -> list[list[Cell]]:
    return [[k.cell(value, INT32, _LANES) for value in line] for line in lines]
