"""Lowers MatMul and Conv: chooses the algorithm and the tile, and packs constant weights once."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from flowengine.devices.kernels.gemm import Gemm, Pack, Tile, pack
from flowengine.devices.kernels.indexing import Grid, broadcast_strides, strides_of
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.language import Target
from flowengine.devices.kernels.movement import Map, Surround
from flowengine.devices.kernels.windows import MAX_DEPTHWISE_WIDTH, Depthwise
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.formula import Formula, Literal, Recorder
from flowengine.ops.graph import Value
from flowengine.ops.sizes import Dim, Dims, ceil_div, product
from flowengine.ops.types import FLOAT32, Array, TensorType

_IDENTITY = Formula((FLOAT32,))


def epilogue_writer(epilogue: Formula | None, y: Value, operands: Sequence[Value]) -> Writer:
    return Writer.over(epilogue or _IDENTITY, y.dims, *_writer_strides(y, operands))


def _writer_strides(y: Value, operands: Sequence[Value]) -> list[Dims]:
    return [strides_of(y.dims), *(broadcast_strides(value.dims, y.dims) for value in operands)]


def _with_bias(epilogue: Formula | None) -> Formula:
    """The epilogue, with a bias as its second input that is added first."""
    epilogue = epilogue or _IDENTITY
    recorder = Recorder((FLOAT32, *epilogue.inputs))
    epilogue.run(recorder, [recorder.call("add", [0, 1]), *range(2, len(epilogue.inputs) + 1)])
    return recorder.formula()


def _scratch(dims: Dims) -> Value:
    return Value("scratch", TensorType(FLOAT32, dims))


def _constant(value: Value) -> Array | None:
    data = value.storage.data
    return (
        None if data is None or not value.type.is_static else data.reshape(value.type.shape_at({}))
    )


class DenseLowering:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._weights: dict[Hashable, Value] = {}

    def matmul(self, op: MatMul, inputs: Sequence[Value], y: Value) -> list[Call]:
        a, b, *operands = inputs
        depth, columns = b.dims[-2:]
        # With one B for the whole batch, the batch is just more rows.
        split = 0 if product(b.dims[:-2]) == 1 else y.type.rank - 2
        tile = Tile.choose(self._target, product(y.dims[split:-1]), columns)
        calls, packed = self._packed(b, tile)

        a_strides = broadcast_strides(a.dims, (*y.dims[:-1], a.dims[-1]))
        panels = product(packed.dims[-3:])
        b_strides = [stride * panels for stride in broadcast_strides(b.dims[:-2], y.dims[:-2])]
        batch = Grid.merged(y.dims[:split], a_strides[:split], tuple(b_strides[:split]))
        rows = Grid.merged(y.dims[split:-1], a_strides[split:-1])
        kernel = Gemm(tile, batch, rows, (), (), depth, epilogue_writer(op.epilogue, y, operands))
        return [*calls, Call(kernel, a, packed, y, *operands)]

    def conv(self, op: Conv, inputs: Sequence[Value], y: Value) -> list[Call]:
        x = inputs[0]
        op = replace(op, epilogue=_with_bias(op.epilogue))
        kernel = op.window.kernel
        depthwise = op.groups == x.dims[-1] == y.dims[-1] and len(kernel) == 2
        if depthwise and kernel[1] <= MAX_DEPTHWISE_WIDTH:
            return self._depthwise(op, inputs, y)
        if all(pads == (0, 0) for pads in op.window.padding):
            return self._implicit_gemm(op, inputs, y)
        # Padding once costs a copy, and spares the inner loop any test of its bounds.
        padding = ((0, 0), *op.window.padding, (0, 0))
        padded = _scratch(tuple(d + a + b for d, (a, b) in zip(x.dims, padding, strict=True)))
        surround = Surround.over(x.dims, padding, Literal.of(np.zeros((), FLOAT32)))
        return [Call(surround, padded, x), *self._implicit_gemm(op, [padded, *inputs[1:]], y)]

    def _depthwise(self, op: Conv, inputs: Sequence[Value], y: Value) -> list[Call]:
        x, weights, *operands = inputs
        calls, by_tap = self._filters_last(weights, 1)
        kernel = Depthwise(op.window, x.dims, y.dims, epilogue_writer(op.epilogue, y, operands))
        return [*calls, Call(kernel, x, by_tap, y, *operands)]

    def _implicit_gemm(self, op: Conv, inputs: Sequence[Value], y: Value) -> list[Call]:
        """Each group is one product of the batch. `x` is already padded."""
        x, weights, *operands = inputs
        window, channels, filters = op.window, weights.dims[-1], y.dims[-1] // op.groups
        image, *spatial, _ = strides_of(x.dims)
        steps = [a * b for a, b in zip(spatial, window.strides, strict=True)]
        rows = Grid.merged(y.dims[:-1], (image, *steps))
        tile = Tile.choose(self._target, rows.size, filters)
        arranging, matrices = self._filters_last(weights, op.groups)
        packing, packed = self._packed(matrices, tile)

        # Taps that lie next to each other in x merge into one longer run.
        tap_steps = [a * b for a, b in zip(spatial, window.dilations, strict=True)]
        depth = Grid.merged((*window.kernel, channels), (*tap_steps, 1))
        taps, [tap_strides] = depth.extents, depth.strides
        run: Dim = 1
        if tap_strides[-1] == 1:
            taps, tap_strides, run = taps[:-1], tap_strides[:-1], taps[-1]

        batch = Grid.merged((op.groups,), (channels,), (product(packed.dims[-3:]),))
        by_group = [(s[-1] * filters, *s) for s in _writer_strides(y, operands)]
        assert op.epilogue is not None
        writer = Writer.over(op.epilogue, (op.groups, *y.dims[:-1], filters), *by_group)
        kernel = Gemm(tile, batch, rows, taps, tap_strides, run, writer)
        return [*arranging, *packing, Call(kernel, x, packed, y, *operands)]

    def _filters_last(self, weights: Value, groups: int) -> tuple[list[Call], Value]:
        """Convolution weights as a (depth, filters) matrix for each group."""
        filters, depth = weights.dims[0] // groups, product(weights.dims[1:])
        dims = (groups, depth, filters)
        if (data := _constant(weights)) is not None:
            shape = TensorType(FLOAT32, (groups, filters, depth)).shape_at({})
            return [], self._once((weights, groups), lambda: data.reshape(shape).swapaxes(1, 2))
        result = _scratch(dims)
        kernel = Map.over(_IDENTITY, dims, strides_of(dims), (filters * depth, 1, depth))
        return [Call(kernel, result, weights)], result

    def _packed(self, b: Value, tile: Tile) -> tuple[list[Call], Value]:
        if (data := _constant(b)) is not None:
            return [], self._once((b, tile.width, "packed"), lambda: pack(data, tile.width))
        *batch, depth, columns = b.dims
        packed = _scratch((*batch, ceil_div(columns, tile.width), depth, tile.width))
        return [Call(Pack(product(batch), depth, columns, tile.width), packed, b)], packed

    def _once(self, key: Hashable, arrange: Callable[[], Array]) -> Value:
        if key not in self._weights:
            data = arrange()
            self._weights[key] = Value("weights", TensorType(FLOAT32, data.shape), data)
        return self._weights[key]
