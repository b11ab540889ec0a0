"""The geometry of a sliding window, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from flowengine.ops.sizes import Dim, Dims, evaluate
from flowengine.ops.types import Array, format_shape, require

Padding: TypeAlias = tuple[tuple[Dim, Dim], ...]


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis of a (batch, *spatial, channels) tensor."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    def __post_init__(self) -> None:
        parts = (self.kernel, self.strides, self.dilations, self.padding)
        require(
            len(set(map(len, parts))) == 1,
            "kernel, strides, dilations and padding must cover the same axes",
        )
        require(
            all(n > 0 for n in self.kernel + self.strides + self.dilations),
            "kernel sizes, strides and dilations must be positive",
        )
        require_padding(self.padding)

    @property
    def reach(self) -> tuple[int, ...]:
        """How many cells the dilated kernel spans."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    def output_dims(self, dims: Dims) -> Dims:
        """The spatial extents of the result, given all the extents of the input."""
        rank = len(self.kernel) + 2
        require(len(dims) == rank, f"the input must have rank {rank}, got {format_shape(dims)}")
        result = []
        for dim, pads, reach, stride in zip(
            dims[1:-1], self.padding, self.reach, self.strides, strict=True
        ):
            slack = dim + pads[0] + pads[1] - reach
            if isinstance(slack, int) and slack < 0:
                require(
                    False, f"a window of {reach} does not fit a padded extent of {slack + reach}"
                )
            result.append(slack // stride + 1)
        return tuple(result)

    def taps(self, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each kernel position, with the input cell that it covers for every output."""
        counts = [evaluate(dim, {}) for dim in self.output_dims(x.shape)]
        padded = pad_array(x, ((0, 0), *self.padding, (0, 0)), fill)
        for tap in itertools.product(*map(range, self.kernel)):
            cuts = [
                slice(t * dilation, t * dilation + (count - 1) * stride + 1, stride)
                for t, dilation, stride, count in zip(
                    tap, self.dilations, self.strides, counts, strict=True
                )
            ]
            yield tap, padded[:, *cuts]


def require_padding(padding: Padding) -> None:
    negative = any(isinstance(n, int) and n < 0 for pair in padding for n in pair)
    require(not negative, "padding must not be negative")


def pad_array(x: Array, padding: Padding, fill: float | Array) -> Array:
    widths = [(evaluate(before, {}), evaluate(after, {})) for before, after in padding]
    return np.pad(x, widths, constant_values=fill) if widths else x
