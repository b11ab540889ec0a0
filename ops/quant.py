"""Quantization: how a tensor's integer codes stand for real numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from flowengine.ops.errors import ModelError

# Adding this, with the number's own sign, and truncating rounds a float32 with ties away from zero.
# One half itself would also lift the largest float below a half.
ALMOST_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))


@dataclass(frozen=True, init=False)
class Quant:
    """A tensor's quantization: the integer `code` stands for `scale * (code - zero_point)`.

    With `axis`, it is per channel: `scale` has one number for each slice along that axis.
    """

    scale: float | tuple[float, ...]
    zero_point: int
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: int = 0, axis: int | None = None) -> None:
        if np.asarray(scale).dtype.kind not in "fiu":
            raise ModelError(f"a scale must be a number, got {scale!r}")
        scales = np.asarray(scale, float)
        if scales.ndim != (axis is not None):
            raise ModelError("a scale must be one number, or with `axis` a sequence of numbers")
        if not np.all((scales >= np.finfo("f").smallest_subnormal) & (scales <= np.finfo("f").max)):
            raise ModelError(f"a scale must be positive and finite in float32, got {scales}")
        if not isinstance(zero_point, int | np.integer):
            raise ModelError(f"a zero point must be an integer, got {zero_point!r}")
        object.__setattr__(self, "scale", float(scales) if axis is None else tuple(scales.tolist()))
        object.__setattr__(self, "zero_point", int(zero_point))
        object.__setattr__(self, "axis", axis)

    def scales(self, rank: int = 0) -> NDArray[np.float32]:
        """The scale, shaped to broadcast against a tensor of this rank."""
        scales = np.asarray(self.scale, np.float32)
        return scales if self.axis is None else scales.reshape(-1, *[1] * (rank - 1 - self.axis))

    def check_dtype(self, dtype: np.dtype[Any]) -> None:
        if dtype.name not in ("uint8", "int8", "int16", "int32", "int64"):
            raise ModelError(f"a tensor of {dtype} cannot be quantized")
        if not np.iinfo(dtype).min <= self.zero_point <= np.iinfo(dtype).max:
            raise ModelError(f"zero point {self.zero_point} is out of range for {dtype}")
        is_probability = dtype == np.int16 and self.zero_point == -(2**15)  # as TFLite stores one
        if self.zero_point and dtype.itemsize > 1 and not is_probability:
            raise ModelError(f"quantized {dtype} is symmetric: its zero point must be 0")

    def fitted(self, dtype: np.dtype[Any], dims: Sequence[object]) -> Quant:
        """Checks it against a tensor's dtype and shape, and returns it with a non-negative axis."""
        self.check_dtype(dtype)
        if self.axis is None:
            return self
        count = np.size(self.scale)
        if not -len(dims) <= self.axis < len(dims) or dims[self.axis] != count:
            raise ModelError(f"{count} scales do not fit axis {self.axis} of shape {tuple(dims)}")
        return Quant(self.scale, self.zero_point, self.axis % len(dims))

    def __repr__(self) -> str:
        if isinstance(self.scale, float):
            return f"Quant(scale={self.scale:g}, zero_point={self.zero_point})"
        return f"Quant(<{len(self.scale)} scales>, zero_point={self.zero_point}, axis={self.axis})"
