"""The properties of the hardware that kernels are shaped for."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from typing import Literal

from flowengine.ops.sizes import Dim
from flowengine.ops.types import DType


@dataclass(frozen=True)
class Target:
    """The properties of the hardware that kernels are shaped for."""

    lanes: int  # floats in a vector
    registers: int  # vectors that a tile may keep live
    span: int  # elements of a row in one work item: many for a core, few for a GPU thread
    cache_bytes: int  # what one core can keep close while it streams through something else
    narrow_dtypes: tuple[DType, ...] = ()  # the 8 and 16-bit types that it can load, store, convert
    # How it multiplies bytes. "packed" is OpenCL's cl_khr_integer_dot_product.
    byte_dot: Literal["vnni", "smull", "sdot", "smmla", "packed"] | None = None
    has_pmaddubsw: bool = False  # x86's products of bytes, which suit `dot_nibbles`
    widens_first: bool = False  # whether a GEMM converts a float16 A up front, not per load
    workspace: int = 0  # bytes of scratch memory that each thread has
    unrolls: bool = False  # whether unrolled code is worth the extra compile time
    pairs_halves: bool = False  # whether two half-width vectors cost only as much as a full one
    team: int = 1  # the most items that may share a reduction
    has_subgroups: bool = False  # whether items that run together can reduce without a barrier

    @property
    def is_gpu(self) -> bool:
        return self.team > 1

    @property
    def is_neon(self) -> bool:
        """Whether its products of bytes are Arm's, which take two signed operands."""
        return self.byte_dot in ("smull", "sdot", "smmla")

    @property
    def gains_from_int16(self) -> bool:
        """Whether it multiplies pairs of 16-bit integers faster than floats.

        AVX-512 without VNNI needs two instructions for that, on the ports that floats would use.
        """
        return self.byte_dot == "vnni" or (self.has_pmaddubsw and self.lanes < 16)

    def lanes_for(self, width: Dim) -> int:
        """For rows of this width. Half a vector needs no masks, and crosses fewer cache lines."""
        half = self.lanes // 2
        fits_half = isinstance(width, int) and width <= half
        return half if fits_half and self.unrolls and half >= 4 else self.lanes

    @staticmethod
    def for_cpu(lanes: int, is_x86: bool = platform.machine() in ("x86_64", "AMD64")) -> Target:
        """x86 has 16 vector registers, or 32 with AVX-512. Arm has 32."""
        few = is_x86 and lanes < 16
        return Target(
            lanes, 16 if few else 32, span=2048, cache_bytes=256 * 1024, widens_first=True
        )
