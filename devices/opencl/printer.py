"""Prints the kernel language as OpenCL C.

A bool is an int, as C's comparisons give it: 1 for true in a scalar, and -1 in a vector's lane.
A float16 is a ushort of its bits, so that no device needs `cl_khr_fp16`.
Where indices may have 32 bits, int64 is printed as a word that the compiler replaces (indices.py).
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.language import Builder, Index, Pointer, Var
from flowengine.devices.kernels.target import Target
from flowengine.devices.opencl.indices import OPEN_TYPE, may_be_narrow
from flowengine.ops.scalar import LIBRARY_FUNCTIONS
from flowengine.ops.types import BOOL, FLOAT16, FLOAT32, INT32, INT64, DType

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_OTHERS = {FLOAT32: "float", FLOAT16: "ushort", BOOL: "int"}
_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "quotient": "(u{index}){} / (u{index}){}",
    "remainder": "(u{index}){} % (u{index}){}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "xor": "{} ^ {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "!{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "fma": "{} * {} + {}",  # contracted where that is fast, unlike fma(), which may be emulated
    "abs": "fabs({})",
    "sqrt": "sqrt({})",
    "floor": "floor({})",
    "ceil": "ceil({})",
    "rint": "rint({})",
    "log": "log({})",
    "sin": "sin({})",
    "cos": "cos({})",
    "pow": "pow({}, {})",
    "fmod": "fmod({}, {})",
} | {name: name + "({})" for name in LIBRARY_FUNCTIONS}

# On x86, PoCL cannot always inline vload, vstore, convert and their forms for halves, and a call in
# the inner loop makes GEMM five times slower. Clang's own forms need no call. Everywhere else the
# standard ones serve, but NVIDIA's GPUs move a vector in one instruction only if it is aligned.
# There the other branch loads single elements: clang would merge a vload with the aligned load.
PREAMBLE = """
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_subgroups
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#define ALIGNED(space, type, n, p) (*(space type##n *)(p))
#if defined(__NV_CL_C_VERSION) || defined(__NVPTX__)
#define IS_ALIGNED(type, n, p) ((size_t)(p) % sizeof(type##n) == 0)
#define EACH4(p) (p)[0], (p)[1], (p)[2], (p)[3]
#define EACH8(p) EACH4(p), EACH4(p + 4)
#define EACH16(p) EACH8(p), EACH8(p + 8)
#define LOAD(space, type, n, p) \\
  (IS_ALIGNED(type, n, p) ? ALIGNED(space, type, n, p) : (type##n)(EACH##n(p)))
#define STORE(space, type, n, p, v) \\
  if (IS_ALIGNED(type, n, p)) ALIGNED(space, type, n, p) = v; else vstore##n(v, 0, p)
#define CONVERT(type, n, v) convert_##type##n(v)
#elif defined(__clang__) && defined(__SSE2__)
#define UNALIGNED(space, type, n) \\
  typedef type##n __attribute__((aligned(sizeof(type)), may_alias)) loose; space loose *at
#define LOAD(space, type, n, p) ({ UNALIGNED(space, type, n) = (space loose *)(p); *at; })
#define STORE(space, type, n, p, v) ({ UNALIGNED(space, type, n) = (space loose *)(p); *at = v; })
#define CONVERT(type, n, v) __builtin_convertvector(v, type##n)
#else
#define LOAD(space, type, n, p) vload##n(0, p)
#define STORE(space, type, n, p, v) vstore##n(v, 0, p)
#define CONVERT(type, n, v) convert_##type##n(v)
#endif

#if defined(__clang__) && defined(__F16C__)
#define EIGHT(name, from, to, call) \\
  INLINE to##8 name##8(from##8 v) { return as_##to##8(call); } \\
  INLINE to name##1(from v) { return name##8((from##8)(v)).s0; } \\
  INLINE to##4 name##4(from##4 v) { return name##8((from##8)(v, v)).lo; } \\
  INLINE to##16 name##16(from##16 v) { return (to##16)(name##8(v.lo), name##8(v.hi)); }
#define INLINE static inline __attribute__((always_inline))
EIGHT(from_half, ushort, float, __builtin_ia32_vcvtph2ps256(as_short8(v)))
EIGHT(to_half, float, ushort, __builtin_ia32_vcvtps2ph256(v, 0))
#else
#define HALVES(lanes, n) \\
  typedef union { ushort##n bits; uchar bytes[2 * lanes]; } halves##lanes; \\
  float##n from_half##lanes(ushort##n v) { \\
    halves##lanes h = {v}; return vload_half##n(0, (private half *)h.bytes); } \\
  ushort##n to_half##lanes(float##n v) { \\
    halves##lanes h; vstore_half##n##_rte(v, 0, (private half *)h.bytes); return h.bits; }
HALVES(1, ) HALVES(4, 4) HALVES(8, 8) HALVES(16, 16)
#endif
"""
_ALIGNED = "__attribute__((aligned(64)))"


class OpenClPrinter(Builder):
    """Prints the body of one kernel as OpenCL C, into `lines`."""

    def __init__(self, target: Target, int64: str = "long") -> None:
        super().__init__(target)
        self._integers = _INTEGERS | {8: int64}
        self.lines: list[str] = []
        self._numbers = itertools.count()
        self._depth = 1

    def let(self, expression: str, dtype: DType = INT64, lanes: int = 1) -> Var:
        name = self._name()
        self._line(f"{self._type(dtype, lanes)} {name} = {expression};")
        return Var(self, name, dtype, lanes)

    def let_pointer(self, expression: str, like: Pointer) -> Pointer:
        name, kind = self._name(), f"{like.space} {self._type(like.stored)} *"
        self._line(f"{kind}{name} = ({kind})({expression});")
        return replace(like, text=name)

    def when(self, condition: Var) -> AbstractContextManager[None]:
        return self._block(f"if ({condition.text})")

    def forever(self) -> AbstractContextManager[None]:
        return self._block("for (;;)")

    def range(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Var]:
        start, stop = (0, start) if stop is None else (start, stop)
        return (self._gpu_loop if self.target.is_gpu else super().range)(start, stop, step)

    def rolled_range(self, start: Index, stop: Index, step: int) -> Iterator[Var]:
        """It tests at its start, since Rusticl aborts on a `do` loop that has this hint."""
        counter, end = self.cell(start), self.var(stop)
        with self._block(f'_Pragma("unroll 1") while ({counter.place.text} < {end.text})'):
            yield (index := counter.get())
            counter.set(index + step)

    def _gpu_loop(self, start: Index, stop: Index, step: int) -> Iterator[Var]:
        """It tests at its end, or Intel's compiler would copy each sum in every round."""
        counter = self.cell(start)
        with self.when(counter.get() < stop):
            with self._block("do"):
                yield (index := counter.get())
                counter.set(index + step)
            self._line(f"while ({counter.place.text} < {self.var(stop).text});")

    def leave(self) -> None:
        self._line("break;")

    def array(self, dtype: DType, length: int) -> Pointer:
        pointer = Pointer(self, self._name(), dtype, space="private")
        self._line(f"{self._type(pointer.stored)} {pointer.text}[{length}] {_ALIGNED};")
        return pointer

    def local_array(self, dtype: DType, length: int) -> Pointer:
        pointer = Pointer(self, self._name(), dtype, space="local", is_aligned=True)
        # It must be declared in the kernel's outermost block.
        self.lines.insert(
            0, f"  local {self._type(pointer.stored)} {pointer.text}[{length}] {_ALIGNED};"
        )
        return pointer

    def barrier(self) -> None:
        self._line("barrier(CLK_LOCAL_MEM_FENCE);")

    def subgroup(self) -> tuple[Var, Var, Var]:
        number, count = self.let("get_sub_group_id()"), self.let("get_num_sub_groups()")
        return number, count, self.let("get_sub_group_local_id()").equals(0)

    def reduce_subgroup(self, operation: str, value: Var) -> Var:
        lanes = (self.extract(value, lane).text for lane in range(value.lanes))
        return self._vector(value.dtype, [f"sub_group_reduce_{operation}({x})" for x in lanes])

    def is_first_to_raise(self, flag: Pointer) -> Var:
        return self.let(f"atomic_xchg((volatile global int *){flag.text}, 1)", INT32).equals(0)

    def lane_numbers(self, dtype: DType, lanes: int) -> Var:
        return self._vector(dtype, [f"({self._type(dtype)}){lane}" for lane in range(lanes)])

    def any(self, mask: Var) -> Var:
        return mask if mask.lanes == 1 else ~self.fold(mask, operator.or_).equals(False)

    def dot_bytes(self, total: Var, unsigned: Var, signed: Var) -> Var:
        if self.target.byte_dot == "packed":
            pairs = (
                (self.extract(unsigned, n), self.extract(signed, n)) for n in range(total.lanes)
            )
            dots = [f"dot_4x8packed_us_int(as_uint({a.text}), as_uint({b.text}))" for a, b in pairs]
            return total + self._vector(INT32, dots)
        for shift in (0, 8, 16, 24):
            a = self.apply("shift_right", unsigned, shift) & 255
            total = total + a * self.apply("shift_right", signed << (24 - shift), 24)
        return total

    def convert(self, value: Var, dtype: DType) -> Var:
        lanes, scalar = value.lanes, self._type(dtype)
        if value.dtype == FLOAT16:
            return self.let(f"from_half{lanes}({value.text})", dtype, lanes)
        if dtype == FLOAT16:
            return self.let(f"to_half{lanes}({value.text})", dtype, lanes)
        text = (
            f"CONVERT({scalar}, {lanes}, {value.text})" if lanes > 1 else f"({scalar}){value.text}"
        )
        # Without a sum between them, Rusticl drops a conversion from long to float and back.
        is_fragile = (value.dtype, dtype) == (INT64, FLOAT32)
        return self.let(f"{text} + 0.0f" if is_fragile else text, dtype, lanes)

    def reinterpret(self, value: Var, dtype: DType) -> Var:
        lanes = value.lanes * value.dtype.itemsize // dtype.itemsize
        return self.let(f"as_{self._type(dtype, lanes)}({value.text})", dtype, lanes)

    def print_literal(self, value: Any, dtype: DType) -> Var:
        if dtype == FLOAT16:
            text = str(np.float16(value).view(np.uint16))
        elif dtype != FLOAT32:
            text = "LONG_MIN" if int(value) == -(2**63) else f"{int(value)}L"
        elif math.isfinite(value):
            text = f"{float(value).hex()}f"
        else:
            text = "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return Var(self, f"(({self._type(dtype)}){text})", dtype)

    def print_splat(self, scalar: Var, lanes: int) -> Var:
        sign = "-" if scalar.dtype == BOOL else ""
        return self.let(
            f"({self._type(scalar.dtype, lanes)})({sign}{scalar.text})", scalar.dtype, lanes
        )

    def print_half(self, vector: Var, which: int) -> Var:
        return self.let(f"{vector.text}.{('lo', 'hi')[which]}", vector.dtype, vector.lanes // 2)

    def shuffle(self, vectors: Sequence[Var], picks: Sequence[int]) -> Var:
        places = (divmod(pick, len(picks)) for pick in picks)
        elements = [f"{vectors[number].text}.s{lane:x}" for number, lane in places]
        return self._vector(vectors[0].dtype, elements)

    def print_primitive(self, name: str, operands: Sequence[Var], dtype: DType) -> Var:
        lanes = operands[0].lanes
        texts = [operand.text for operand in operands]
        if name == "fma":  # the only place where a driver may skip a rounding
            result = self.print_variable(dtype, lanes)
            with self._block(""):
                self._line("#pragma OPENCL FP_CONTRACT ON")
                self._line(f"{result.text} = {_SPELLINGS[name].format(*texts)};")
            return result
        is_index = self._type(dtype) == OPEN_TYPE  # which cannot overflow
        if name in ("add", "sub", "mul", "neg") and dtype in (INT32, INT64) and not is_index:
            # These must wrap round, and a signed overflow is undefined.
            kind = self._type(dtype, lanes)
            unsigned = _SPELLINGS[name].format(*(f"as_u{kind}({text})" for text in texts))
            return self.let(f"as_{kind}({unsigned})", dtype, lanes)
        expression = _SPELLINGS[name].format(*texts, index=self._type(INT64))
        if dtype == BOOL and lanes > 1 and self._mask_type(operands[0].dtype) != "int":
            expression = f"CONVERT(int, {lanes}, {expression})"
        return self.let(expression, dtype, lanes)

    def print_select(self, condition: Var, chosen: Var, otherwise: Var) -> Var:
        mask = condition.text
        if condition.lanes > 1 and self._mask_type(chosen.dtype) != "int":
            mask = f"CONVERT({self._mask_type(chosen.dtype)}, {condition.lanes}, {mask})"
        return self.let(f"{mask} ? {chosen.text} : {otherwise.text}", chosen.dtype, chosen.lanes)

    def print_variable(self, dtype: DType, lanes: int) -> Var:
        variable = Var(self, self._name(), dtype, lanes)
        self._line(f"{self._type(dtype, lanes)} {variable.text};")
        return variable

    def print_get(self, variable: Var) -> Var:
        return self.let(variable.text, variable.dtype, variable.lanes)

    def print_set(self, variable: Var, value: Var) -> None:
        self._line(f"{variable.text} = {value.text};")

    def print_offset(self, pointer: Pointer, elements: Var) -> Pointer:
        return self.let_pointer(f"{pointer.text} + {elements.text}", pointer)

    def print_load(self, pointer: Pointer, lanes: int) -> Var:
        access = "ALIGNED" if pointer.is_aligned else "LOAD"
        text = f"*{pointer.text}" if lanes == 1 else f"{access}({self._vector_at(pointer, lanes)})"
        return self.let(text, pointer.stored, lanes)

    def print_gather(self, pointer: Pointer, places: Var) -> Var:
        elements = [f"{pointer.text}[{places.text}.s{lane:x}]" for lane in range(places.lanes)]
        return self._vector(pointer.stored, elements)

    def print_store(self, pointer: Pointer, value: Var) -> None:
        if value.lanes == 1:
            self._line(f"*{pointer.text} = {value.text};")
        elif pointer.is_aligned:
            self._line(f"ALIGNED({self._vector_at(pointer, value.lanes)}) = {value.text};")
        else:
            self._line(f"STORE({self._vector_at(pointer, value.lanes)}, {value.text});")

    def print_partial_load(self, pointer: Pointer, count: Var, fill: Var) -> Var:
        if self.target.is_gpu:  # where an array with a run-time index would not be in registers
            lanes = (
                f"{count.text} > {n} ? {pointer.text}[{n}] : {self.extract(fill, n).text}"
                for n in range(fill.lanes)
            )
            return self._vector(fill.dtype, [f"({self._type(fill.dtype)})({x})" for x in lanes])
        staging = self.array(fill.dtype, fill.lanes)
        self.print_store(staging, fill)
        self._copy(staging, pointer, count)
        return self.print_load(staging, fill.lanes)

    def print_partial_store(self, pointer: Pointer, value: Var, count: Var) -> None:
        if self.target.is_gpu:
            for n in range(value.lanes):
                with self.when(count > n):
                    self.print_store(pointer + n, self.extract(value, n))
            return
        staging = self.array(value.dtype, value.lanes)
        self.print_store(staging, value)
        self._copy(pointer, staging, count)

    def _type(self, dtype: DType, lanes: int = 1) -> str:
        scalar = _OTHERS.get(dtype) or "u" * (dtype.kind == "u") + self._integers[dtype.itemsize]
        return scalar + (str(lanes) if lanes > 1 else "")

    def _mask_type(self, dtype: DType) -> str:
        """A vector's mask is as wide as what it compares or selects."""
        return "int" if dtype == BOOL else self._integers[dtype.itemsize]

    def _vector_at(self, pointer: Pointer, lanes: int) -> str:
        return f"{pointer.space}, {self._type(pointer.stored)}, {lanes}, {pointer.text}"

    def _vector(self, dtype: DType, elements: Sequence[str]) -> Var:
        lanes = len(elements)
        return self.let(f"({self._type(dtype, lanes)})({', '.join(elements)})", dtype, lanes)

    def _copy(self, target: Pointer, source: Pointer, count: Var) -> None:
        self._line(f"for (int i = 0; i < {count.text}; i++) {target.text}[i] = {source.text}[i];")

    @contextmanager
    def _block(self, header: str) -> Iterator[None]:
        self._line(header + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _name(self) -> str:
        return f"v{next(self._numbers)}"

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)


def _own_items(k: OpenClPrinter, group: int, items: Var, share: Var) -> Iterator[Var]:
    """A work-item takes one item on a GPU, and a share of them on a CPU."""
    own = k.let("get_global_id(0)")
    if group > 1:  # its items are all real, and must all reach each barrier
        yield own
    elif k.target.is_gpu:
        # The second number is always 0. Intel's CPU runtime turns a plain `own < items` into the
        # bound of its loop over items, and reverses it if an earlier kernel tests `n - own > 0`.
        with k.when(own + k.let("get_local_id(1)") < items):
            yield own
    else:
        yield from k.range(own * share, k.minimum((own + 1) * share, items))


def print_kernel(signature: Signature, target: Target, name: str) -> str:
    """A kernel of one buffer for each pointer, and a block of words.

    The words are: the number of items, how many each work-item takes, each pointer's byte offset,
    and then the arguments.
    """
    k = OpenClPrinter(target, OPEN_TYPE if target.is_gpu and may_be_narrow(signature) else "long")
    count = len(signature.dtypes)
    words = [f"words.at[{n}]" for n in range(2 + count + signature.argument_count)]
    items, share, *arguments = map(k.let, words[:2] + words[2 + count :])
    pointers = [
        k.let_pointer(f"buffer{number} + {words[2 + number]}", Pointer(k, "", *element))
        for number, element in enumerate(zip(signature.dtypes, signature.halved, strict=True))
    ]
    group = signature.kernel.group
    signature.emit(k, pointers, arguments, _own_items(k, group, items, share))
    required = f"__attribute__((reqd_work_group_size({group}, 1, 1))) " if group > 1 else ""
    buffers = "".join(f"global char *buffer{number}, " for number in range(count))
    return "\n".join(
        [
            f"typedef struct {{ long at[{len(words)}]; }} {name}_words;",
            f"{required}kernel void {name}({buffers}{name}_words words) {{",
            *k.lines,
            "}",
        ]
    )
