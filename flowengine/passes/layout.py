"""Passes that remove the transposes between channels-first models and channels-last ops."""

from collections.abc import Sequence
from dataclasses import replace

from flowengine.ops.dense import Conv, MatMul, in_order
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.graph import Graph, Value, Workload
from flowengine.ops.movement import Pad, Reshape, Transpose, inverse
from flowengine.ops.sizes import Dims
from flowengine.ops.types import FLOAT32
from flowengine.passes.rewrite import Rewriter, may_absorb, rewrite

_FEW_CHANNELS = 4  # up to this many, reading a channels-first picture in place costs nothing


def sink_transposes(graph: Graph) -> None:
    """Moves each transpose past the ops that work in any layout, until it meets its inverse."""

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if isinstance(workload.op, Transpose):
            return _merge(rewriter, workload, workload.op.order)
        computed = [value for value in workload.inputs if value.data is None]
        orders = {order for value in computed if (order := _order(value))}
        if len(orders) != 1:
            return None
        [order] = orders
        fits = all(value.type.rank <= len(order) for value in workload.inputs)
        op = workload.op.permuted(order) if fits else None
        turned = [value for value in computed if _order(value)]
        if op is None or not all(_may_move(value, workload) for value in turned):
            return None
        # An operand such as a mask, or a scale for each channel, suits either layout as it is.
        others = [value for value in computed if not _order(value)]
        if others and not (
            isinstance(op, Elementwise)
            and any(value.dims == workload.outputs[0].dims for value in turned)
            and all(_is_view(_at_rank(value.dims, len(order)), inverse(order)) for value in others)
        ):
            return None

        def viewed(value: Value) -> Value:
            dims = in_order(_at_rank(value.dims, len(order)), inverse(order))
            return rewriter.add(Reshape(dims), [value], workload, part="operand")

        inputs = [
            viewed(value) if value in others else _before(rewriter, value, order)
            for value in workload.inputs
        ]
        result = rewriter.add(op, inputs, workload)
        return rewriter.add(Transpose(order), [result], workload, part="transpose")

    rewrite(graph, rule)


def transposes_to_views(graph: Graph) -> None:
    """A transpose that moves only axes of extent 1 leaves every element where it is."""

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        if not isinstance(workload.op, Transpose):
            return None
        if not _is_view(workload.inputs[0].dims, workload.op.order):
            return None
        return rewriter.add(Reshape(workload.outputs[0].dims), workload.inputs, workload)

    rewrite(graph, rule)


def _is_view(dims: Dims, order: Sequence[int]) -> bool:
    moved = [axis for axis in order if dims[axis] != 1]
    return moved == sorted(moved)


def _at_rank(dims: Dims, rank: int) -> Dims:
    return (1,) * (rank - len(dims)) + dims


def _may_move(value: Value, reader: Workload) -> bool:
    """Whether the transpose that made `value` may move past `reader`.

    One that is a node of the model must stay on its pinned device. One that an importer added is
    free.
    """
    transpose = value.producer
    return (
        transpose is None
        or transpose.stem not in transpose.sources
        or may_absorb(reader, transpose)
    )


def _order(value: Value) -> tuple[int, ...]:
    """The order of the transpose that made the value, if one did."""
    producer = value.producer
    return producer.op.order if producer and isinstance(producer.op, Transpose) else ()


def _before(rewriter: Rewriter, value: Value, order: Sequence[int]) -> Value:
    """What `transpose(order)` would turn into `value`, which is a constant or such a transpose."""
    if value.data is None:
        assert value.producer is not None
        return value.producer.inputs[0]
    full_rank = value.data.reshape((1,) * (len(order) - value.data.ndim) + value.data.shape)
    return rewriter.graph.constant(full_rank.transpose(inverse(order)), name=value.name)


def _merge(rewriter: Rewriter, workload: Workload, outer: Sequence[int]) -> Value | None:
    [x] = workload.inputs
    inner, pad = _order(x), rewriter.private_producer(x)
    if pad and isinstance(pad.op, Pad) and pad.pin == workload.pin:  # a convolution may absorb it
        turned = rewriter.add(workload.op, pad.inputs, workload)
        return rewriter.add(pad.op.permuted(inverse(outer)), [turned], pad)
    if not inner or x.producer is None:
        return None
    order = tuple(inner[axis] for axis in outer)
    if order == tuple(range(len(order))):
        return x.producer.inputs[0]
    if not may_absorb(workload, x.producer):
        return None
    return rewriter.add(Transpose(order), x.producer.inputs, workload, x.producer)


def absorb_transposes(graph: Graph) -> None:
    """Folds transposes into MatMul and Conv, which then read and write through strides.

    It must follow the passes that rewrite those ops, since they do not know of these orders.
    """

    def rule(rewriter: Rewriter, workload: Workload) -> Value | None:
        op, inputs = workload.op, list(workload.inputs)
        if not isinstance(op, (Conv, MatMul, Transpose)):
            return None
        if not (isinstance(op, Transpose) or any(map(_order, inputs[:2]))):
            return None
        if any(value.dtype != FLOAT32 for value in inputs[:2]):
            return None
        producers = (rewriter.private_producer(value) for value in inputs[:2])
        first, *second = (p if p and may_absorb(workload, p) else None for p in producers)
        order, last = _order(inputs[0]) if first else (), inputs[0].type.rank - 1
        if isinstance(op, Transpose) and op.order[-1:] == (last,):
            return _written_in_order(rewriter, first, workload, op.order) if first else None
        if isinstance(op, Conv) and first and order:
            channels = inputs[0].dims[-1]
            if op.groups == 1 and isinstance(channels, int) and channels <= _FEW_CHANNELS:
                inputs[0] = first.inputs[0]
                return rewriter.add(replace(op, order=order), inputs, workload, first)
        if not isinstance(op, MatMul):
            return None
        # A's rows must stay contiguous, and B's rows or columns.
        other = _order(inputs[1]) if second[0] else ()
        orders = (
            order if order[-1:] == (last,) else (),
            other if len(other) - 1 in other[-2:] else (),
        )
        absorbed = [p for p, each in zip((first, *second), orders, strict=True) if p and each]
        for position, each in enumerate(orders):
            inputs[position] = (
                _before(rewriter, inputs[position], each) if each else inputs[position]
            )
        return rewriter.add(replace(op, orders=orders), inputs, workload, *absorbed)

    rewrite(graph, rule)


def _written_in_order(
    rewriter: Rewriter, product: Workload, transpose: Workload, order: tuple[int, ...]
) -> Value | None:
    op = product.op
    if not isinstance(op, MatMul) or len(product.inputs) > op.arity or op.result_order:
        return None
    if not may_absorb(product, transpose):
        return None
    return rewriter.add(replace(op, result_order=order), product.inputs, product, transpose)
