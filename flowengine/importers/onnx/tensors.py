"""Converters for ONNX's constants, shapes and data movement."""

import itertools
from collections.abc import Sequence

import numpy as np

from flowengine.importers.onnx.node import Node, converts
from flowengine.importers.operands import Integers
from flowengine.layers.graph import Value
from flowengine.ops.errors import UnsupportedError
from flowengine.ops.movement import Broadcast, Concat, Gather, Pad, Slice, cut_of
from flowengine.ops.shapes import Shape
from flowengine.ops.sizes import Dim, ceil_div, maximum, product
from flowengine.ops.types import FLOAT32, INT64, Array, axis_in, may_equal, require


@converts("Constant")
def constant(
    node: Node,
    *inputs: Value,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    forms = [
        (value, None),
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    ]
    given = [node.constant(data, dtype) for data, dtype in forms if data is not None]
    require(len(given) == 1 and not inputs, "needs exactly one value, and no inputs")
    return given[0]


@converts("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: Array | None = None) -> Value:
    fill = node.constant(np.zeros((), FLOAT32) if value is None else value)
    return expand(node, node.reshape(fill, ()), shape)


@converts("Identity")
def identity(node: Node, x: Value) -> Value:
    return x


@converts("Shape")
def shape_of(node: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return node.add(Shape(x.dims[start:end]))


@converts("Size")
def size_of(node: Node, x: Value) -> Value:
    return node.reshape(node.add(Shape((x.type.size,))), (), "squeeze")


@converts("Reshape")
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return node.reshape(x, node.reshape_target(x, shape, zero_copies=not allowzero))


@converts("Flatten")
def flatten(node: Node, x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.type.rank else axis_in(axis, x.type.rank)
    return node.reshape(x, (product(x.dims[:axis]), product(x.dims[axis:])))


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Integers) -> Value:
    numbers = node.integers(axes, "axes")
    dims = list(x.dims)
    for axis in sorted(node.axes(numbers, x.type.rank + len(numbers))):
        dims.insert(axis, 1)
    return node.reshape(x, dims)


@converts("Squeeze")
def squeeze(node: Node, x: Value, axes: Integers | None = None) -> Value:
    chosen = node.axes(axes or (), x.type.rank)
    if not chosen:
        if not x.type.is_static:
            raise UnsupportedError(f"without axes, the rank of the squeezed {x.type} would vary")
        chosen = [axis for axis, dim in enumerate(x.dims) if dim == 1]
    require(all(may_equal(x.dims[a], 1) for a in chosen), f"cannot squeeze {chosen} of {x.type}")
    return node.reshape(x, (dim for axis, dim in enumerate(x.dims) if axis not in chosen))


@converts("Transpose")
def transpose(node: Node, x: Value, *, perm: Sequence[int] = ()) -> Value:
    return node.transpose(x, perm or reversed(range(x.type.rank)))


@converts("Expand")
def expand(node: Node, x: Value, shape: Value) -> Value:
    return node.add(Broadcast(tuple(node.dims(shape, "sizes"))), x)


@converts("Concat")
def concat(node: Node, *inputs: Value, axis: int) -> Value:
    return node.add(Concat(axis_in(axis, inputs[0].type.rank)), *inputs)


@converts("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int = 0) -> Value:
    return node.add(Gather(axis_in(axis, x.type.rank)), x, indices)


@converts("Slice")
def slice_(
    node: Node,
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    firsts, lasts = node.dims(starts, "starts"), node.dims(ends, "ends")
    chosen = node.axes(axes or range(len(firsts)), x.type.rank)
    strides = node.integers(steps or [1] * len(firsts), "steps")
    same_length = len(firsts) == len(lasts) == len(chosen) == len(strides)
    require(same_length, "starts, ends, axes and steps must have one length")
    bounds = zip(chosen, firsts, lasts, strides, strict=True)
    cuts = {axis: cut_of(x.dims[axis], first, last, step) for axis, first, last, step in bounds}
    return node.add(Slice.of(x.dims, cuts), x)


@converts("Split")
def split_(
    node: Node, x: Value, split: Integers | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Value]:
    axis = axis_in(axis, x.type.rank)
    extent, parts = x.dims[axis], node.output_count
    require(num_outputs in (0, parts), f"num_outputs is {num_outputs}, but there are {parts}")
    counts = node.dims(split or (), "sizes")
    if not counts:
        counts = [ceil_div(extent, parts)] * parts
        if num_outputs:  # only this form lets the last part be smaller
            counts[-1] = extent - sum(counts[:-1])
    require(len(counts) == parts, f"{len(counts)} sizes do not fit {parts} outputs")
    # Through a reshape, a sum that is only known for each shape is checked for each shape.
    require(may_equal(sum(counts), extent), f"cannot split {extent} into {counts}")
    x = node.reshape(x, (*x.dims[:axis], sum(counts), *x.dims[axis + 1 :]), "check")
    starts = itertools.accumulate(counts[:-1], initial=0)
    return [
        node.add(Slice.of(x.dims, {axis: (s, 1, n)}), x)
        for s, n in zip(starts, counts, strict=True)
    ]


@converts("Pad")
def pad(
    node: Node,
    x: Value,
    pads: Integers,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    if mode != "constant":
        raise UnsupportedError(f"mode {mode!r} is not supported")
    fill = value if constant_value is None else node.number(constant_value)
    if fill is None:
        raise UnsupportedError("a padding value that is not one constant is not supported")
    chosen = node.axes(axes or range(x.type.rank), x.type.rank)
    widths = node.dims(pads, "pads")
    require(len(widths) == 2 * len(chosen), f"pads must have {2 * len(chosen)} entries")
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * x.type.rank
    crops = {}
    for axis, before, after in zip(chosen, widths, widths[len(chosen) :], strict=False):
        padding[axis] = (maximum(before, 0), maximum(after, 0))
        if padding[axis] != (before, after):  # negative padding crops
            crops[axis] = (maximum(-before, 0), 1, x.dims[axis] + before + after)
    y = node.add(Pad(tuple(padding), fill), x)
    return node.add(Slice.of(y.dims, crops), y, part="crop") if crops else y
