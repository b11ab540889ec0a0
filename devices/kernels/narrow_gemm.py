"""Matrix products of floats with weights of 16 bits or fewer, which are widened as they are loaded.

Each replaces only `Gemm`'s inner loop. With weights in blocks, a tile sums one block at a time, and
then adds that sum, times the block's scale, to its totals. ops/weight_formats.py has the layouts.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

from flowengine.devices.kernels.gemm import LINE, Block, Gemm, add_outer_product
from flowengine.devices.kernels.indexing import unravel
from flowengine.devices.kernels.kernel import Kernel
from flowengine.devices.kernels.language import BYTE, SIGN_BITS, Builder, Cell, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.teams import Member
from flowengine.ops.sizes import Dim
from flowengine.ops.types import FLOAT32, INT32
from flowengine.ops.weight_formats import LARGEST_CODE, LEAST_PEAK, WORD_BYTES, Blocks

_MAGNITUDE = 0x7FFFFFFF  # all the bits of a float32 but its sign
_FRACTION_BITS = 23  # of a float32
_SHORT = 2  # with up to so many rows, unpacking the weights costs a tile more than multiplying
_INPUT_HEADER = 2  # the words of a quantized block of A before its codes: its scale, and their sum
_AHEAD = 2048  # words of B to prefetch ahead. Fewer would not cover the memory's latency


@dataclass(frozen=True)
class BFloatGemm(Gemm):
    """The GEMM for bfloat16 weights. Each is the upper half of a float32."""

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        a_rows = [block.row(block.top + i) for i in range(self.tile.height)]
        sums = _zeros(k, self)
        for step in block.team.range(0, k.size(self.run)):
            self._prefetch(k, block, step)
            b_row = block.b + (step * self.tile.width + block.left)
            halves = [k.widen(b_row.load(j, k.lanes)) for j in self.tile.columns]
            floats = [k.reinterpret(half << 16, FLOAT32) for half in halves]
            add_outer_product(k, sums, (a + step for a in a_rows), floats)
        return sums


@dataclass(frozen=True)
class _BlockGemm(Gemm):
    """The loop over the blocks of B, which the products with such weights share."""

    form: Blocks

    def _panel_depth(self, k: Builder) -> Index:
        return self.form.stored_depth

    def _multiply(self, k: Builder, block: Block) -> list[list[Cell]]:
        a_rows = [block.row(block.top + i) for i in range(self.tile.height)]
        totals = _zeros(k, self)
        for number, length in self._blocks(k, block.team):
            b = block.b + (number * (self.form.words * self.tile.width) + block.left)
            self._add_block(k, totals, a_rows, b, number, length)
        return totals

    def _blocks(self, k: Builder, team: Member) -> Iterator[tuple[Index, int]]:
        """Loops over the blocks: the number of each, and its length."""
        return _pieces(k, self.form.depth, self.form.size, team)

    def _words(self, k: Builder, b: Pointer, number: Index) -> list[Var]:
        """One word of a block for each of the tile's columns."""
        row = b + number * self.tile.width
        for line in range(0, self.tile.width, LINE):
            k.prefetch(row + (_AHEAD + line))
        return [row.load(j, k.lanes) for j in self.tile.columns]

    def _floats(self, k: Builder, b: Pointer, number: int) -> list[Var]:
        """A block's scales, which are its word 0, or its zero points, which are word 1."""
        return [k.reinterpret(word, FLOAT32) for word in self._words(k, b, number)]

    def _zero_points(self, k: Builder, b: Pointer) -> list[Var]:
        if self.form.has_zero_points:
            return self._floats(k, b, 1)
        return [k.var(self.form.middle, FLOAT32)] * self.tile.vectors

    @abstractmethod
    def _add_block(
        self,
        k: Builder,
        totals: Sequence[Sequence[Cell]],
        a_rows: Sequence[Pointer],
        b: Pointer,
        number: Index,
        length: int,
    ) -> None:
        """Adds the products of block `number`, which starts at `b`."""


@dataclass(frozen=True)
class FloatBlockGemm(_BlockGemm):
    """The GEMM for float activations and weights in blocks. Codes become floats in registers."""

    def _add_block(
        self,
        k: Builder,
        totals: Sequence[Sequence[Cell]],
        a_rows: Sequence[Pointer],
        b: Pointer,
        number: Index,
        length: int,
    ) -> None:
        form, sums = self.form, _zeros(k, self)
        zero_points = self._zero_points(k, b)
        for word, steps in _pieces(k, length, len(form.shifts)):
            words = self._words(k, b, form.header + word)
            first = number * form.size + word * len(form.shifts)
            for step, shift in enumerate(form.shifts[:steps]):
                pairs = zip(words, zero_points, strict=True)
                centred = [self._centred(each, shift, zero_point) for each, zero_point in pairs]
                add_outer_product(k, sums, (a + (first + step) for a in a_rows), centred)
        scales = self._floats(k, b, 0)
        for row_totals, row_sums in zip(totals, sums, strict=True):
            for total, part, scale in zip(row_totals, row_sums, scales, strict=True):
                total.set(k.fma(part.get(), scale, total.get()))

    def _centred(self, word: Var, shift: int, zero_point: Var) -> Var:
        """The code that starts at bit `shift`, less its zero point. Both ways give the same float.

        A short tile spends most of its time here. It leaves the code where it is in its half of
        the word, and sets the exponent at which that bit is worth 1, which gives a power of two
        plus the code. A tall tile has no registers for so many constants, and converts the code.
        """
        k, form, low = word.k, self.form, shift % 16
        if self.tile.height > _SHORT:
            return k.convert(k.apply("shift_right", word, shift) & form.mask, FLOAT32) - zero_point
        half = word if shift == low else k.apply("shift_right", word, 16)
        power = 2.0 ** (_FRACTION_BITS - low)
        exponent = k.reinterpret(k.var(power, FLOAT32), INT32)
        raised = k.reinterpret(half & form.mask << low | exponent, FLOAT32)
        if form.has_zero_points:
            return raised - power - zero_point
        return raised - (power + form.middle)


@dataclass(frozen=True)
class ByteBlockGemm(_BlockGemm):
    """The GEMM for weights in blocks, and activations from `QuantizeBlocks`.

    Within a block the sums are integers, and Σ a·(b - zero point) = Σ a·b - zero point · Σ a.
    """

    element_bytes: ClassVar[int] = 1

    def _blocks(self, k: Builder, team: Member) -> Iterator[tuple[Index, int]]:
        """The last block of A is padded with zeros, so it needs no code of its own."""
        return _pieces(k, self.form.count * self.form.size, self.form.size, team)

    def _add_block(
        self,
        k: Builder,
        totals: Sequence[Sequence[Cell]],
        a_rows: Sequence[Pointer],
        b: Pointer,
        number: Index,
        length: int,
    ) -> None:
        form, lows = self.form, self.form.shifts[::WORD_BYTES]
        a_blocks = [row + number * quantized_words(form) for row in a_rows]
        sums = [[k.cell(0, INT32, k.lanes) for _ in self.tile.columns] for _ in a_rows]
        is_shifted = form.bits == 8 and k.target.is_neon  # whose products take only signed bytes
        for word in k.range(length // len(form.shifts)):
            words = self._words(k, b, form.header + word)
            codes = [[self._codes(each, low) for low in lows] for each in words]
            for a, row_sums in zip(a_blocks, sums, strict=True):
                a_words = _in_every_lane(a + (_INPUT_HEADER + word * len(lows)), len(lows))
                for b_words, part in zip(codes, row_sums, strict=True):
                    if is_shifted:  # A has no -128, so two products fit 16 bits
                        part.set(k.apply("sdot", part.get(), b_words[0] ^ SIGN_BITS, a_words[0]))
                    elif form.bits == 8:
                        part.set(k.dot_bytes(part.get(), b_words[0], a_words[0]))
                    else:
                        part.set(k.dot_nibbles(part.get(), b_words, a_words))

        scales = self._floats(k, b, 0)
        zero_points = [each - 128 if is_shifted else each for each in self._zero_points(k, b)]
        for a, row_totals, row_sums in zip(a_blocks, totals, sums, strict=True):
            a_scale, a_sum = (k.reinterpret(a.load(n), FLOAT32) for n in range(_INPUT_HEADER))
            for total, part, scale, zero_point in zip(
                row_totals, row_sums, scales, zero_points, strict=True
            ):
                centred = k.convert(part.get(), FLOAT32) - a_sum * zero_point
                total.set(k.fma(centred, scale * a_scale, total.get()))

    def _codes(self, word: Var, low: int) -> Var:
        """The code that starts at that bit of each byte. Only Arm can shift single bytes."""
        k, mask = word.k, word.k.var(self.form.mask, BYTE, WORD_BYTES)
        if not k.target.is_neon:
            return k.apply("shift_right", word, low) & k.reinterpret(mask, INT32)
        shifted = k.apply("shift_right", k.reinterpret(word, BYTE), low)
        return k.reinterpret(shifted & self.form.mask, INT32)


def _in_every_lane(words: Pointer, count: int) -> list[Var]:
    """Arm can multiply by one lane of a register, and so loads the words together."""
    k = words.k
    if count == 1 or not k.target.is_neon:
        return [k.var(words.load(number), lanes=k.lanes) for number in range(count)]
    loaded = words.load(0, count)
    return [k.shuffle([loaded], [number] * k.lanes) for number in range(count)]


def quantized_words(form: Blocks) -> int:
    """The int32 words of one block of quantized activations."""
    return _INPUT_HEADER + form.size // WORD_BYTES


@dataclass(frozen=True)
class QuantizeBlocks(Kernel):
    """Rounds each block of each row of A to signed bytes. An item does one block.

    It stores the block's scale and the sum of its codes, both as float32, and then the codes.
    """

    rows: Dim
    form: Blocks

    has_bounded_indices = True

    def items(self, target: Target) -> Dim:
        return self.rows * self.form.count

    def emit(self, k: Builder, item: Var, pointers: Sequence[Pointer]) -> None:
        output, a = pointers
        form = self.form
        row, number = unravel(item, [form.count])
        output += item * quantized_words(form)
        a += row * form.depth + number * form.size

        def load(at: Var) -> Var:
            left = k.maximum(form.depth - number * form.size - at, 0)
            return a.load(at, k.lanes, k.minimum(left, k.lanes) if form.depth % form.size else None)

        # Magnitudes are compared as integers, among which a NaN is the largest, and so is kept.
        largest = k.cell(0, INT32, k.lanes)
        for at in k.range(0, form.size, k.lanes):
            largest.set(k.maximum(largest.get(), k.reinterpret(load(at), INT32) & _MAGNITUDE))
        peak = k.maximum(k.reinterpret(k.fold(largest.get(), k.maximum), FLOAT32), LEAST_PEAK)

        total, factor = k.cell(0, FLOAT32, k.lanes), LARGEST_CODE / peak
        for at in k.range(0, form.size, k.lanes):
            steps = k.apply("rint", load(at) * factor)
            total.set(total.get() + steps)
            codes = k.convert(k.convert(steps, INT32), BYTE)
            output.store(_INPUT_HEADER + at // WORD_BYTES, k.reinterpret(codes, INT32))
        output.store(0, k.reinterpret(peak / LARGEST_CODE, INT32))
        output.store(1, k.reinterpret(k.fold(total.get(), lambda x, y: x + y), INT32))


def _zeros(k: Builder, gemm: Gemm) -> list[list[Cell]]:
    tile = gemm.tile
    return [[k.cell(0, FLOAT32, k.lanes) for _ in tile.columns] for _ in range(tile.height)]


def _pieces(
    k: Builder, extent: int, size: int, team: Member | None = None
) -> Iterator[tuple[Index, int]]:
    """Covers an extent with a loop over whole pieces, then the rest: each one's number and size."""
    if extent >= size:
        for number in (team or k).range(0, extent // size):
            yield number, size
    if extent % size:
        with team.at_turn(extent // size) if team else nullcontext():
            yield extent // size, extent % size
