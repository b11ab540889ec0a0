"""The geometry of a sliding window, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from flowengine.ops.guards import at_least, may_hold
from flowengine.ops.sizes import Dim, Dims, ceil_div, evaluate, maximum, minimum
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

    @property
    def is_along_rows(self) -> bool:
        """Whether it has several taps on its last axis, one on the others, and strides of 1."""
        others = zip(self.kernel[:-1], self.padding[:-1], strict=True)
        is_flat = all(each == (1, (0, 0)) for each in others)
        return is_flat and self.kernel[-1] > 1 and set(self.strides) == {1}

    @property
    def is_compact(self) -> bool:
        """Whether its steps are so short that multiples of them by a few lanes fit in an int32."""
        return max(self.reach + self.strides + self.dilations, default=0) <= 2**16

    def output_dims(self, dims: Dims) -> Dims:
        """The spatial extents of the result, given all the extents of the input."""
        rank = len(self.kernel) + 2
        require(len(dims) == rank, f"the input must have rank {rank}, got {format_shape(dims)}")
        require_padding(self.padding)
        result = []
        for dim, pads, reach, stride in zip(
            dims[1:-1], self.padding, self.reach, self.strides, strict=True
        ):
            slack = dim + pads[0] + pads[1] - reach
            if not may_hold(at_least(slack, 0)):
                require(
                    False, f"a window of {reach} does not fit a padded extent of {slack + reach}"
                )
            result.append(slack // stride + 1)
        return tuple(result)

    def padded_same(self, spatial: Dims, extra_first: bool = False) -> "Window":
        """Padded so that each output extent is the input's over the stride, rounded up."""
        padding = []
        for dim, reach, stride in zip(spatial, self.reach, self.strides, strict=True):
            total = maximum((ceil_div(dim, stride) - 1) * stride + reach - dim, 0)
            before = total - total // 2 if extra_first else total // 2
            padding.append((before, total - before))
        return replace(self, padding=tuple(padding))

    def for_pooling(self, spatial: Dims, round_up: bool) -> "Window":
        """With `round_up`, padded so that a partial last window counts if it has a real cell."""
        padding = []
        for dim, (before, after), reach, stride in zip(
            spatial, self.padding, self.reach, self.strides, strict=True
        ):
            last = minimum(
                ceil_div(dim + before + after - reach, stride), (dim + before - 1) // stride
            )
            padding.append((before, maximum(last * stride + reach - dim - before, after)))
        return replace(self, padding=tuple(padding)) if round_up else self

    @property
    def no_padding(self) -> Padding:
        return ((0, 0),) * len(self.kernel)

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
    fits = all(may_hold(at_least(n, 0)) for pair in padding for n in pair)
    require(fits, "padding must not be negative")


def pad_array(x: Array, padding: Padding, fill: float | Array) -> Array:
    widths = [(evaluate(before, {}), evaluate(after, {})) for before, after in padding]
    return np.pad(x, widths, constant_values=fill) if widths else x
