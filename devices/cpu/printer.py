"""Prints the kernel language as LLVM IR."""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.language import BYTE, SHORT, Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.memory.buffers import ALIGNMENT, aligned
from flowengine.ops.scalar import LIBRARY_FUNCTIONS
from flowengine.ops.types import BOOL, FLOAT32, INT32, INT64, DType

_NAMED_TYPES = {"float32": "float", "float16": "half", "bool": "i1"}
# The instruction for floats, and for integers.
_INSTRUCTIONS = {
    "add": ("fadd", "add"),
    "sub": ("fsub", "sub"),
    "mul": ("fmul", "mul"),
    "div": ("fdiv", "sdiv"),
    "neg": ("fneg", ""),
    "quotient": ("", "udiv"),
    "remainder": ("", "urem"),
    "shift_left": ("", "shl"),
    "shift_right": ("", "ashr"),
    "and": ("", "and"),
    "or": ("", "or"),
    "xor": ("", "xor"),
    "less": ("fcmp olt", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp sle"),
    "equal": ("fcmp oeq", "icmp eq"),
}
_INTRINSICS = {"fma": "fmuladd", "abs": "fabs"} | {
    name: name for name in ("sqrt", "floor", "ceil", "rint", "log", "pow", "sin", "cos")
}
_NEON_PRODUCTS = "smull", "sdot", "udot", "smmla", "usmmla"
# `pmaddubsw` and `pmaddwd`, by the lanes of a vector.
_PAIR_SUMS = {
    4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}


@functools.cache  # NumPy is slow to spell a name
def _type(dtype: DType, lanes: int = 1) -> str:
    scalar = _NAMED_TYPES.get(dtype.name, f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(value: Var) -> str:
    """How an intrinsic's name spells the value's type."""
    scalar = f"f{8 * value.dtype.itemsize}" if value.dtype.kind == "f" else _type(value.dtype)
    return scalar if value.lanes == 1 else f"v{value.lanes}{scalar}"


def typed(value: Var | Pointer) -> str:
    kind = "ptr" if isinstance(value, Pointer) else _type(value.dtype, value.lanes)
    return f"{kind} {value.text}"


class LlvmPrinter(Builder):
    """Prints one function as LLVM IR. All its parameters, and its result, are 64-bit integers."""

    def __init__(self, target: Target, name: str, parameter_count: int) -> None:
        super().__init__(target)
        self.parameters = [Var(self, f"%p{number}", INT64) for number in range(parameter_count)]
        self._name = name
        self._numbers = itertools.count()
        self._declarations: dict[str, None] = {}
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._loop_exits: list[str] = []
        self._workspace_used = 0

    def finish(self, result: Var | None = None) -> str:
        parameters = ", ".join(map(typed, self.parameters))
        width = 32 * self.lanes
        # Without these, LLVM splits 512-bit vectors in two on most Intel cores.
        attributes = f'nounwind "min-legal-vector-width"="{width}" "prefer-vector-width"="{width}"'
        header = f"define i64 @{self._name}({parameters}) {attributes} {{"
        ending = "ret i64 0" if result is None else f"ret {typed(result)}"
        return "\n".join([*self._declarations, header, *self._stack, *self._lines, ending, "}"])

    def emit(self, instruction: str, dtype: DType = INT64, lanes: int = 1) -> Var:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Var(self, name, dtype, lanes)

    def statement(self, instruction: str) -> None:
        self._lines.append(instruction)

    def external(self, result: str, name: str, *arguments: str) -> str:
        """Declares a function, and returns the instruction that calls it with typed arguments."""
        types = ", ".join(argument.rsplit(" ", 1)[0] for argument in arguments)
        self._declarations[f"declare {result} @{name}({types})"] = None
        return f"call {result} @{name}({', '.join(arguments)})"

    def pointer(self, address: Var, dtype: DType = INT64, is_halved: bool = False) -> Pointer:
        return Pointer(self, self.emit(f"inttoptr {typed(address)} to ptr").text, dtype, is_halved)

    @contextmanager
    def when(self, condition: Var) -> Iterator[None]:
        then, after = self._label(), self._label()
        self.statement(f"br {typed(condition)}, label %{then}, label %{after}\n{then}:")
        yield
        self._jump(after, after)

    @contextmanager
    def forever(self) -> Iterator[None]:
        top, after = self._label(), self._label()
        self._jump(top, top)
        self._loop_exits.append(after)
        yield
        self._jump(top, self._loop_exits.pop())

    def leave(self) -> None:
        self._jump(self._loop_exits[-1], self._label())

    def array(self, dtype: DType, length: int) -> Pointer:
        return Pointer(self, self._allocate(f"[{length * dtype.itemsize} x i8]"), dtype)

    def workspace(self, length: Index, dtype: DType = FLOAT32) -> Pointer:
        assert isinstance(length, int)
        start, self._workspace_used = (
            self._workspace_used,
            self._workspace_used + aligned(dtype.itemsize * length),
        )
        assert self._workspace_used <= self.target.workspace + ALIGNMENT
        return self.pointer(self.parameters[-1] + start, dtype)

    def is_first_to_raise(self, flag: Pointer) -> Var:
        return self.emit(f"atomicrmw xchg {typed(flag)}, i64 1 monotonic").equals(0)

    def prefetch(self, pointer: Pointer) -> None:
        read, second_level, data = "i32 0", "i32 2", "i32 1"
        self.statement(
            self.external("void", "llvm.prefetch.p0", typed(pointer), read, second_level, data)
        )

    def convert(self, value: Var, dtype: DType) -> Var:
        grows = dtype.itemsize > value.dtype.itemsize
        if value.dtype.kind == "f":
            instruction = "fptosi" if dtype.kind != "f" else "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp"
        else:
            instruction = "trunc" if not grows else "zext" if value.dtype.kind == "u" else "sext"
        result = self._cast(instruction, value, dtype, value.lanes)
        if instruction != "fptosi":
            return result
        # A float that is out of range gives poison, which must not reach an index check.
        return self.emit(f"freeze {typed(result)}", dtype, value.lanes)

    def reinterpret(self, value: Var, dtype: DType) -> Var:
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self._cast("bitcast", value, dtype, lanes)

    def lane_numbers(self, dtype: DType, lanes: int) -> Var:
        return Var(self, _constants(range(lanes), dtype) if lanes > 1 else "0", dtype, lanes)

    def any(self, mask: Var) -> Var:
        if mask.lanes == 1:
            return mask
        function = f"llvm.vector.reduce.or.{_suffix(mask)}"
        return self.emit(self.external("i1", function, typed(mask)), BOOL)

    def dot_bytes(self, total: Var, unsigned: Var, signed: Var) -> Var:
        if self.target.byte_dot == "vnni":
            function = f"x86.avx512.vpdpbusd.{32 * total.lanes}"
            operands = (self.reinterpret(value, BYTE) for value in (unsigned, signed))
            return self._intrinsic(function, INT32, total.lanes, total, *operands)
        # The even bytes, then the odd ones, as 16-bit pairs: on x86 each becomes one `pmaddwd`.
        a, b = (self.reinterpret(value, SHORT) for value in (unsigned, signed))
        for shift in (8, 0):
            products = self._high_bytes("lshr", a << shift) * self._high_bytes("ashr", b << shift)
            even, odd = (self._shuffle(products, range(n, products.lanes, 2)) for n in (0, 1))
            total = total + (even + odd)
        return total

    def dot_nibbles(self, total: Var, unsigned: Sequence[Var], signed: Sequence[Var]) -> Var:
        """Such small products can be summed in 16 bits, and `pmaddubsw` does not saturate."""
        pairs = list(zip(unsigned, signed, strict=True))
        if self.target.is_neon:
            return self._neon_dot("s", total, pairs)
        if self.target.byte_dot or not self.target.has_pmaddubsw:
            return super().dot_nibbles(total, unsigned, signed)

        def pair_sums(function: str, a: Var, b: Var, dtype: DType) -> Var:
            return self._intrinsic(f"x86.{function}", dtype, a.lanes // 2, a, b)

        of_bytes, of_shorts = _PAIR_SUMS[total.lanes]
        first, *others = (
            pair_sums(of_bytes, self.reinterpret(a, BYTE), self.reinterpret(b, BYTE), SHORT)
            for a, b in pairs
        )
        ones = self.var(1, SHORT, first.lanes)
        return total + pair_sums(of_shorts, sum(others, first), ones, INT32)

    def _dot_shorts(self, total: Var, a: Var, b: Var) -> Var:
        """Adds, in each int32 lane, the two products of the operands' halves."""
        lanes, shorts = total.lanes, [self.reinterpret(each, SHORT) for each in (a, b)]
        if self.target.byte_dot == "vnni":
            function = f"x86.avx512.vpdpwssd.{32 * lanes}"
            return self._intrinsic(function, INT32, lanes, total, *shorts)
        return total + self._intrinsic(f"x86.{_PAIR_SUMS[lanes][1]}", INT32, lanes, *shorts)

    def _neon_product(self, name: str, total: Var, *factors: Var) -> Var:
        """Adds the products of the bytes in vectors of words. `neon_gemm.py` has the forms."""
        if name == "smull":  # each half of the first factor has a second factor of its own
            a, *others = factors
            lower, upper = (self._short_products("s", a, b, n) for n, b in enumerate(others))
            return self._add_pairs("s", total, lower - upper)
        a, b = factors
        if name in ("sdot", "udot"):
            return self._neon_dot(name[0], total, [(a, b)])
        return self._neon_bytes(name, total, a, b)

    def _neon_dot(self, sign: str, total: Var, pairs: Sequence[tuple[Var, Var]]) -> Var:
        """`sdot` or `udot` of each pair. Plain NEON has neither, and sums in 16 bits.

        So the products of two neighbouring bytes, from all the pairs, must add up within 16 bits.
        """
        if self.target.byte_dot != "smull":
            for pair in pairs:
                total = self._neon_bytes(f"{sign}dot", total, *pair)
            return total
        halves = ([self._short_products(sign, *pair, half) for pair in pairs] for half in (0, 1))
        sums = [sum(others, first) for first, *others in halves]
        neighbours = self._intrinsic("aarch64.neon.addp.v8i16", SHORT, 8, *sums)
        return self._add_pairs(sign, total, neighbours)

    def _neon_bytes(self, name: str, total: Var, a: Var, b: Var) -> Var:
        operands = total, self.reinterpret(a, BYTE), self.reinterpret(b, BYTE)
        return self._intrinsic(f"aarch64.neon.{name}.v4i32.v16i8", INT32, 4, *operands)

    def _short_products(self, sign: str, a: Var, b: Var, half: int) -> Var:
        """The products of the lower eight bytes, or of the upper eight."""
        operands = (self.print_half(self.reinterpret(each, BYTE), half) for each in (a, b))
        return self._intrinsic(f"aarch64.neon.{sign}mull.v8i16", SHORT, 8, *operands)

    def _add_pairs(self, sign: str, total: Var, shorts: Var) -> Var:
        return total + self._intrinsic(f"aarch64.neon.{sign}addlp.v4i32.v8i16", INT32, 4, shorts)

    def _intrinsic(self, name: str, dtype: DType, lanes: int, *operands: Var) -> Var:
        call = self.external(_type(dtype, lanes), f"llvm.{name}", *map(typed, operands))
        return self.emit(call, dtype, lanes)

    def _high_bytes(self, shift: str, pairs: Var) -> Var:
        eight = self.var(8, pairs.dtype, pairs.lanes)
        return self.widen(
            self.emit(f"{shift} {typed(pairs)}, {eight.text}", pairs.dtype, pairs.lanes)
        )

    def print_literal(self, value: Any, dtype: DType) -> Var:
        text = f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else str(int(value))
        return Var(self, text, dtype)

    def print_splat(self, scalar: Var, lanes: int) -> Var:
        kind = _type(scalar.dtype, lanes)
        first = self.emit(
            f"insertelement {kind} poison, {typed(scalar)}, i32 0", scalar.dtype, lanes
        )
        return self._shuffle(first, [0] * lanes)

    def print_half(self, vector: Var, which: int) -> Var:
        half = vector.lanes // 2
        if half == 1:
            return self.emit(f"extractelement {typed(vector)}, i32 {which}", vector.dtype)
        return self._shuffle(vector, range(which * half, (which + 1) * half))

    def shuffle(self, vectors: Sequence[Var], picks: Sequence[int]) -> Var:
        lanes = len(picks)
        result, places = vectors[0], [pick % lanes for pick in picks]
        for number, vector in enumerate(vectors[1:], 1):
            for lane, pick in enumerate(picks):
                if pick // lanes == number:
                    places[lane] = lanes + pick % lanes
            result, places = self._shuffle(result, places, vector), list(range(lanes))
        return result if len(vectors) > 1 else self._shuffle(result, places)

    def print_primitive(self, name: str, operands: Sequence[Var], dtype: DType) -> Var:
        first = operands[0]
        if name == "not":
            return first.equals(False)
        if name == "dot_shorts":
            return self._dot_shorts(*operands)
        if name in _NEON_PRODUCTS:
            return self._neon_product(name, *operands)
        if name == "neg" and dtype != FLOAT32:
            return 0 - first
        if name in (*LIBRARY_FUNCTIONS, "fmod"):
            return self._for_each_lane(f"{name}f", operands)
        if name in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[name]}.{_suffix(first)}"
            text = self.external(_type(dtype, first.lanes), function, *map(typed, operands))
        else:
            listed = ", ".join([typed(first), *(operand.text for operand in operands[1:])])
            text = f"{_INSTRUCTIONS[name][first.dtype != FLOAT32]} {listed}"
        return self.emit(text, dtype, first.lanes)

    def _for_each_lane(self, function: str, operands: Sequence[Var]) -> Var:
        lanes = operands[0].lanes
        staged = [self.array(FLOAT32, lanes) for _ in operands]
        for array, operand in zip(staged, operands, strict=True):
            array.store(0, operand)
        for lane in self.range(lanes):
            call = self.external("float", function, *(typed(each.load(lane)) for each in staged))
            staged[0].store(lane, self.emit(call, FLOAT32))
        return staged[0].load(0, lanes)

    def print_select(self, condition: Var, chosen: Var, otherwise: Var) -> Var:
        text = f"select {typed(condition)}, {typed(chosen)}, {typed(otherwise)}"
        return self.emit(text, chosen.dtype, chosen.lanes)

    def print_variable(self, dtype: DType, lanes: int) -> Var:
        return Var(self, self._allocate(_type(dtype, lanes)), dtype, lanes)

    def print_get(self, variable: Var) -> Var:
        kind = _type(variable.dtype, variable.lanes)
        return self.emit(f"load {kind}, ptr {variable.text}", variable.dtype, variable.lanes)

    def print_set(self, variable: Var, value: Var) -> None:
        self.statement(f"store {typed(value)}, ptr {variable.text}")

    def print_offset(self, pointer: Pointer, elements: Var) -> Pointer:
        moved = self.emit(
            f"getelementptr {_type(pointer.stored)}, {typed(pointer)}, {typed(elements)}"
        )
        return replace(pointer, text=moved.text)

    def print_load(self, pointer: Pointer, lanes: int) -> Var:
        dtype = pointer.stored
        text = f"load {_type(dtype, lanes)}, {typed(pointer)}, align {dtype.itemsize}"
        return self.emit(text, dtype, lanes)

    def print_gather(self, pointer: Pointer, places: Var) -> Var:
        dtype, lanes = pointer.stored, places.lanes
        addresses = self.emit(f"getelementptr {_type(dtype)}, {typed(pointer)}, {typed(places)}")
        unused = self.var(0, dtype, lanes)
        arguments = f"<{lanes} x ptr> {addresses.text}", typed(self.var(True, BOOL, lanes))
        function = f"llvm.masked.gather.{_suffix(unused)}.v{lanes}p0"
        call = self.external(_type(dtype, lanes), function, *arguments, typed(unused))
        return self.emit(call, dtype, lanes)

    def print_store(self, pointer: Pointer, value: Var) -> None:
        self.statement(f"store {typed(value)}, {typed(pointer)}, align {value.dtype.itemsize}")

    def print_partial_load(self, pointer: Pointer, count: Var, fill: Var) -> Var:
        if length := self._unmasked_length(count):
            loaded, picks = self.print_load(pointer, length), range(fill.lanes)
            whole = self._shuffle(loaded, [n % length for n in picks]) if length > 1 else loaded
            return self.select(self.first_lanes(length, fill.lanes), whole, fill)
        arguments = typed(pointer), typed(self.first_lanes(count, fill.lanes)), typed(fill)
        kind, function = _type(fill.dtype, fill.lanes), f"llvm.masked.load.{_suffix(fill)}.p0"
        return self.emit(self.external(kind, function, *arguments), fill.dtype, fill.lanes)

    def print_partial_store(self, pointer: Pointer, value: Var, count: Var) -> None:
        if length := self._unmasked_length(count):
            first = self._shuffle(value, range(length)) if length > 1 else self.extract(value, 0)
            return self.print_store(pointer, first)
        if value.dtype != FLOAT32:
            # LLVM 22 turns a truncation and a store with a constant mask of one lane into a store
            # of the whole untruncated lane, past the end. Empty assembly hides the constant.
            count = self.emit(f'call i64 asm "", "=r,0"({typed(count)})')
        arguments = typed(value), typed(pointer), typed(self.first_lanes(count, value.lanes))
        self.statement(self.external("void", f"llvm.masked.store.{_suffix(value)}.p0", *arguments))

    def _unmasked_length(self, count: Var) -> int:
        """The count of a partial vector, if it is fixed and best moved as a shorter vector. Or 0.

        A load must wait for a masked store that it overlaps, even where the mask is off. So a mask
        pays only with AVX-512, and only for a length that would otherwise take several moves.
        """
        length = int(count.text) if count.text.isdigit() else 0
        return length if length.bit_count() == 1 or self.target.lanes < 16 else 0

    def _shuffle(self, vector: Var, picks: Sequence[int], other: Var | None = None) -> Var:
        second = f"{_type(vector.dtype, vector.lanes)} poison" if other is None else typed(other)
        mask = f"{_type(INT32, len(picks))} {_constants(picks)}"
        return self.emit(
            f"shufflevector {typed(vector)}, {second}, {mask}", vector.dtype, len(picks)
        )

    def _cast(self, instruction: str, value: Var, dtype: DType, lanes: int) -> Var:
        return self.emit(f"{instruction} {typed(value)} to {_type(dtype, lanes)}", dtype, lanes)

    def _allocate(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {kind}, align {2 * ALIGNMENT}")
        return name

    def _label(self) -> str:
        return f"b{next(self._numbers)}"

    def _jump(self, to: str, next_block: str) -> None:
        self.statement(f"br label %{to}\n{next_block}:")


def _constants(numbers: Sequence[int], dtype: DType = INT32) -> str:
    return f"<{', '.join(f'{_type(dtype)} {number}' for number in numbers)}>"


def print_kernel(signature: Signature, target: Target, name: str) -> str:
    """A function of (words, bases, first item, end, workspace).

    `words` holds an index into `bases` and a byte offset for each pointer, then the arguments.
    So the words are fixed for a shape, and only the few bases differ between requests.
    """
    k = LlvmPrinter(target, name, 5)
    pointers, arguments = read_operands(k, signature, *k.parameters[:2])
    signature.emit(k, pointers, arguments, k.range(k.parameters[2], k.parameters[3]))
    return k.finish()


def read_operands(
    k: LlvmPrinter, signature: Signature, words_address: Var, bases_address: Var
) -> tuple[list[Pointer], list[Var]]:
    """A call's pointers and arguments."""
    words, bases = k.pointer(words_address), k.pointer(bases_address)
    pointers = [
        k.pointer(bases.load(words.load(2 * number)) + words.load(2 * number + 1), *element)
        for number, element in enumerate(zip(signature.dtypes, signature.halved, strict=True))
    ]
    arguments = [words.load(2 * len(pointers) + n) for n in range(signature.argument_count)]
    return pointers, arguments
