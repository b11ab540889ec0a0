"""Decides where a GPU's kernel may compute its indices in 32 bits.

GPUs have 32-bit registers, and take several instructions for each step on a 64-bit number. So a
kernel's source leaves the type of its indices open, and is built with 32 bits. A guard checks each
launch's sizes, and gives a larger launch the same source, built with 64 bits.
"""

import dataclasses
from collections.abc import Collection

import numpy as np

from flowengine.devices.kernels.kernel import Signature
from flowengine.devices.kernels.program import KernelProgram, Opcode, Operands
from flowengine.ops.formula import Formula
from flowengine.ops.size_table import SizeTable
from flowengine.ops.sizes import Sizes
from flowengine.ops.types import INT64

OPEN_TYPE = "INDEX"  # stands in the source for `int` or `long`
# Of a tensor's elements, and of each number that a kernel is given. An index may be a sum of a few
# of those, such as an extent and its padding on both sides.
LIMIT = 2**29


def may_be_narrow(signature: Signature) -> bool:
    """Whether all of a kernel's int64 values are indices that the guard's limit bounds."""
    is_bounded = signature.kernel.has_bounded_indices and INT64 not in signature.dtypes
    return is_bounded and _is_small(signature.kernel)


def _is_small(field: object) -> bool:
    """Whether what is compiled in has no large number, and no formula that computes with int64."""
    if isinstance(field, Formula):
        return INT64 not in field.dtypes
    if dataclasses.is_dataclass(field):
        field = tuple(getattr(field, each.name) for each in dataclasses.fields(field))
    if isinstance(field, tuple):
        return all(map(_is_small, field))
    return not isinstance(field, int) or abs(field) < LIMIT


class IndexGuard:
    """Finds the calls of a program that are too large for 32-bit indices."""

    def __init__(self, program: KernelProgram) -> None:
        instructions, self._table = program.instructions, SizeTable()
        positions = [n for n, each in enumerate(instructions) if each.opcode == Opcode.CALL]
        calls = (call for step, routine in program.routines.items() for call in routine.calls[step])
        tensors = [
            (position, place.value.storage.type.size)
            for position, call in zip(positions, calls, strict=True)
            for place in call.places
        ]
        self._elements = self._table.add_all(size for _, size in tensors)
        # The position of the instruction for each number that `too_large` looks at.
        owners = [*range(len(instructions)), *(position for position, _ in tensors)]
        owners += (n for n, each in enumerate(instructions) for _ in each.arguments)
        self._owners = np.array(owners, np.intp)

    def too_large(self, sizes: Sizes, operands: Operands) -> Collection[int]:
        """The positions of those calls."""
        elements = self._table.evaluate(sizes)[self._elements]
        numbers = np.concatenate([operands.items, elements, operands.arguments])
        return set(self._owners[(numbers >= LIMIT) | (numbers <= -LIMIT)].tolist())
