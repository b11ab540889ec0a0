"""Reads the attributes that ONNX's convolutions and pools share."""

from collections.abc import Sequence

from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.ops.sizes import Dims
from flowengine.ops.types import format_shape, may_equal, require
from flowengine.ops.window import Window


def window_over(
    dims: Dims,
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    """`dims` are those of a channels-first input."""
    rank = len(kernel)
    fits = rank > 0 and len(dims) == rank + 2
    require(fits, f"a kernel of {list(kernel)} does not fit {format_shape(dims)}")
    require(len(pads) in (0, 2 * rank), f"pads must have {2 * rank} entries, got {len(pads)}")
    require(auto_pad in ("NOTSET", "") or not any(pads), "pads and auto_pad exclude each other")
    pads = pads or [0] * 2 * rank
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    ones = [1] * rank
    window = Window(tuple(kernel), tuple(strides or ones), tuple(dilations or ones), padding)
    if auto_pad in ("NOTSET", "VALID", ""):
        return window
    require(auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"unknown auto_pad {auto_pad!r}")
    return window.padded_same(dims[2:], extra_first=auto_pad == "SAME_LOWER")


def kernel_of(
    x: Value, weights: Value, kernel_shape: Sequence[int]
) -> tuple[Value, tuple[int, ...]]:
    """The weights with their kernel's extents fixed, and the kernel's size."""
    require(weights.rank == x.rank, f"weights {weights.type} do not fit {x.type}")
    exact, dims = x.graph.assumptions.exact, weights.dims
    kernel = tuple(kernel_shape) or tuple(exact(n, "its kernel's size varies") for n in dims[2:])
    fits = len(kernel) == len(dims[2:]) and all(map(may_equal, kernel, dims[2:]))
    require(fits, "the weights do not match the kernel size")
    return view(weights, (*dims[:2], *kernel)), kernel
