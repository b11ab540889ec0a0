"""Lowers MatMul and Conv: chooses the algorithm and the tile, and packs constant weights once."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flowengine.devices.device import WeightSources
from flowengine.devices.kernels import int16_rows
from flowengine.devices.kernels.byte_gemm import ByteForm, ByteGemm
from flowengine.devices.kernels.gemm import Gemm
from flowengine.devices.kernels.indexing import Grid, broadcast_strides, strides_of
from flowengine.devices.kernels.int16_gemm import Int16Gemm
from flowengine.devices.kernels.kernel import Call
from flowengine.devices.kernels.language import SHORT
from flowengine.devices.kernels.lowering_int16 import (
    int16_calls,
    int16_product,
    rounding_gemm,
    suits_int16,
)
from flowengine.devices.kernels.lowering_winograd import patch_size, winograd_calls
from flowengine.devices.kernels.lowering_winograd_1d import sequence_winograd
from flowengine.devices.kernels.movement import Map, PadKernel
from flowengine.devices.kernels.narrow_gemm import (
    BFloatGemm,
    ByteBlockGemm,
    FloatBlockGemm,
    QuantizeBlocks,
    quantized_words,
)
from flowengine.devices.kernels.neon_gemm import NeonForm, NeonGemm
from flowengine.devices.kernels.packing import Pack, pack, packed_shape
from flowengine.devices.kernels.staged_gemm import StagedGemm
from flowengine.devices.kernels.target import Target
from flowengine.devices.kernels.tiles import GPU_STEPS, Product, Tile, Tiler, estimate
from flowengine.devices.kernels.windows import Depthwise
from flowengine.devices.kernels.winograd import transformed_weights
from flowengine.devices.kernels.writer import Writer
from flowengine.ops.dense import MAX_DEPTHWISE_WIDTH, Conv, MatMul, Order, in_order
from flowengine.ops.formula import Formula, Literal, Recorder
from flowengine.ops.graph import Value
from flowengine.ops.movement import inverse
from flowengine.ops.sizes import (
    Dim,
    Dims,
    ceil_div,
    evaluate,
    known_divisor,
    maximum,
    minimum,
    product,
)
from flowengine.ops.types import FLOAT16, FLOAT32, INT32, Array, DType, TensorType, is_byte
from flowengine.ops.weight_formats import Blocks, WeightFormat
from flowengine.ops.window import Window


def epilogue_writer(epilogue: Formula | None, y: Value, operands: Sequence[Value]) -> Writer:
    return Writer.over(epilogue or Formula((y.dtype,)), y.dims, *_writer_strides(y, operands))


def _writer_strides(y: Value, operands: Sequence[Value]) -> list[Dims]:
    return [strides_of(y.dims), *(broadcast_strides(value.dims, y.dims) for value in operands)]


def _with_bias(epilogue: Formula | None, dtype: DType) -> Formula:
    """The epilogue, with a bias as its second input that is added first."""
    epilogue = epilogue or Formula((dtype,))
    recorder = Recorder((dtype, *epilogue.inputs))
    epilogue.run(recorder, [recorder.call("add", [0, 1]), *range(2, len(epilogue.inputs) + 1)])
    return recorder.formula()


def _scratch(dims: Dims, like: Value) -> Value:
    return Value("scratch", replace(like.type, dims=dims, quant=None))


def constant_of(value: Value) -> Array | None:
    data = value.storage.data
    if data is None or not value.type.is_static:
        return None
    return data.reshape(value.type.shape_at({}))


def _has_depthwise_kernel(op: Conv, x: Value, y: Value) -> bool:
    kernel = op.window.kernel
    return (
        op.is_depthwise(x.type, y.type) and len(kernel) <= 2 and kernel[-1] <= MAX_DEPTHWISE_WIDTH
    )


def _quantized(a: Value, form: Blocks) -> tuple[list[Call], Value]:
    """A in 8 bits, with the same rows."""
    dims = (*a.dims[:-1], form.count * quantized_words(form))
    codes = Value("scratch", TensorType(INT32, dims))
    return [Call(QuantizeBlocks(product(a.dims[:-1]), form), codes, a)], codes


def _by_rows(kernel: Gemm, target: Target) -> list[tuple[Gemm, Dim | None]]:
    """The forms of a product, with their work. Each run gives rows only to the one that suits it.

    An open number of rows may be 1, as in a decoder's step. On a GPU, teams then share the depth,
    and read the same panels.
    """
    tile, rows = kernel.tile, kernel.rows
    splits = min(target.team // tile.group[1], estimate(kernel.run) // GPU_STEPS)
    if splits < 2 or isinstance(rows.size, int) or known_divisor(rows.size) > 1:
        return [(kernel, None)]
    is_one = minimum(rows.size, 1) * maximum(2 - rows.size, 0)
    many = replace(rows, extents=(rows.extents[0] - is_one, *rows.extents[1:]))
    for_one: dict[str, Any] = vars(kernel) | {
        "tile": Tile(1, tile.vectors, tile.lanes, (1, tile.group[1]), splits=splits),
        "rows": Grid((is_one,), ((0,),)),
    }
    forms = replace(kernel, rows=many), (Gemm if tile.staging else type(kernel))(**for_one)
    row_work = 2 * kernel.batch.size * kernel.run * kernel.writer.width
    return [(form, form.rows.size * row_work) for form in forms]


class _RightOperand(NamedTuple):
    """A packed B, the calls that make it, and the kernel that can read it."""

    calls: list[Call]
    packed: Value
    kernel: Callable[[Grid, Grid, Dims, Dims, Dim, Writer], Gemm]

    @property
    def stride(self) -> Dim:
        """From one matrix of the batch to the next."""
        return product(self.packed.dims[-3:])


class DenseLowering:
    """Turns MatMul and Conv workloads into kernel calls.

    Workloads with the same constants share the rearranged forms of those. Packing is put off until
    the device has a place for the result, so that the weights never exist twice.
    """

    def __init__(self, target: Target, tiler: Tiler) -> None:
        self._target, self._tiler = target, tiler
        self._rearranged: dict[Hashable, Value] = {}
        self._packers: WeightSources = {}
        self._widths: dict[Value, int] = {}  # of each constant B's panels

    def take_sources(self, operands: Iterable[Value]) -> WeightSources:
        """Hands over what the constants among the operands are made from, and keeps none of it."""
        sources: WeightSources = {}
        for value in dict.fromkeys(operand.storage for operand in operands):
            if (source := self._packers.get(value, value.data)) is not None:
                sources[value] = source
        for value in self._rearranged.values():
            value.drop_data()
        self._packers.clear()
        return sources

    def panels_of(self, b: Value) -> Value:
        """A constant in blocks, as a product has packed it, or else a column at a time."""
        data, width = constant_of(b), self._widths.get(b, 1)
        assert data is not None
        return self._packed((b, data.dtype), data.shape, data.dtype, width, lambda: data)

    def matmul(self, op: MatMul, inputs: Sequence[Value], y: Value) -> list[Call]:
        a, b, *operands = inputs
        undone = inverse(op.result_order)
        dims, b_dims = in_order(y.dims, undone), in_order(b.dims, op.orders[1])
        # With one B for the whole batch, the batch is just more rows.
        split, depth = 0 if product(b_dims[:-2]) == 1 else len(dims) - 2, b_dims[-2]
        extents = product(dims[:split]), product(dims[split:-1])
        if form := op.b_format:
            right, depth = self._narrow_right(b, form, extents[1]), form.depth
        elif not op.orders[1] and self._suits_int16(op, b, (depth,)):
            right = self._int16_right(b, *extents, (depth,))
        else:
            right = self._right(a, b, op.zero_points, *extents, (depth,), op.orders[1])
        if isinstance(form, Blocks) and form.quantizes_input:
            preparing, a = _quantized(a, form)
        else:
            preparing, a = self._widened(a)

        a_dims, own = (in_order(each, op.orders[0]) for each in (a.dims, strides_of(a.dims)))
        a_strides = broadcast_strides(a_dims, (*dims[:-1], a_dims[-1]), own)
        b_strides = [step * right.stride for step in broadcast_strides(b_dims[:-2], dims[:-2])]
        batch = Grid.merged(dims[:split], a_strides[:split], tuple(b_strides[:split]))
        rows = Grid.merged(dims[split:-1], a_strides[split:-1])
        strides = (in_order(each, undone) for each in _writer_strides(y, operands))
        writer = Writer.over(op.epilogue or Formula((y.dtype,)), dims, *strides)
        kernel = right.kernel(batch, rows, (), (), depth, writer)
        tensors = a, right.packed, y, *operands
        return [*preparing, *right.calls, *self._calls(kernel, tensors, may_be_one_row=True)]

    def conv(self, op: Conv, inputs: Sequence[Value], y: Value) -> list[Call]:
        x = inputs[0]
        if op.order and (self._target.is_gpu or self._suits_int16_if_channels_last(op, inputs[1])):
            # A GPU's items need long runs of channels to share their loads, and so does rounding.
            last = _scratch(in_order(x.dims, op.order), x)
            strides = strides_of(last.dims), in_order(strides_of(x.dims), op.order)
            transpose = Call(Map.over(Formula((x.dtype,)), last.dims, *strides), last, x)
            return [transpose, *self.conv(replace(op, order=()), [last, *inputs[1:]], y)]
        op = replace(op, epilogue=_with_bias(op.epilogue, inputs[2].dtype))
        if _has_depthwise_kernel(op, x, y):
            return self._depthwise(op, inputs, y)
        if size := patch_size(op, x, inputs[1], y, self._target):
            return self._winograd(op, size, inputs, y)
        if call := self._sequence_winograd(op, inputs, y):
            return [call]
        preparing, kernel, tensors = self._implicit_gemm(op, inputs, y, product(y.dims[:-1]))
        kernel = kernel.fitted_to_picture(self._target) if type(kernel) is Gemm else kernel
        is_dense = not kernel.taps and product(y.dims[1:-1]) == 1  # so its rows are the batch
        return [*preparing, *self._calls(kernel, tensors, may_be_one_row=is_dense)]

    def conv_by_rows(self, op: Conv, inputs: Sequence[Value], y: Value) -> list[Call]:
        """The calls whose last kernel can also be emitted for a row of pixels at a time."""
        op = replace(op, epilogue=_with_bias(op.epilogue, inputs[2].dtype))
        if _has_depthwise_kernel(op, inputs[0], y):
            return self._depthwise(op, inputs, y)
        preparing, kernel, tensors = self._implicit_gemm(op, inputs, y, y.dims[-2])
        kernel = rounding_gemm(kernel, self._target) if isinstance(kernel, Int16Gemm) else kernel
        return [*preparing, Call(kernel, *tensors)]

    def _padded(self, op: Conv, x: Value) -> tuple[list[Call], Value]:
        """Padding once costs a copy, and spares the inner loop any test of its bounds."""
        if all(pads == (0, 0) for pads in op.window.padding):
            return self._widened(x)
        padding = in_order(((0, 0), *op.window.padding, (0, 0)), inverse(op.order))
        padded = _scratch(tuple(d + a + b for d, (a, b) in zip(x.dims, padding, strict=True)), x)
        if self._target.widens_first:
            padded.type = replace(padded.type, is_halved=False)
        pad = PadKernel.over(x.dims, padding, Literal.of(np.array(op.zero_points[0], x.dtype)))
        return [Call(pad, padded, x)], padded

    def _depthwise(self, op: Conv, inputs: Sequence[Value], y: Value) -> list[Call]:
        x, weights, *operands = inputs
        calls, by_tap = self._filters_last(weights, 1)
        if is_byte(x.dtype) and (codes := by_tap.data) is not None:
            zero = op.zero_points[1]
            by_tap = self._once((by_tap, zero, "centred"), lambda: codes.astype(np.int16) - zero)
        writer = epilogue_writer(op.epilogue, y, operands)
        window, source, result = op.window, x.dims, y.dims
        if len(window.kernel) == 1:  # a sequence is a picture of one row
            parts = (1, *window.kernel), (1, *window.strides), (1, *window.dilations)
            window = Window(*parts, ((0, 0), *window.padding))
            source, result = ((dims[0], 1, *dims[1:]) for dims in (source, result))
        kernel = Depthwise(window, source, result, op.zero_points[0], writer)
        return [*calls, Call(kernel, x, by_tap, y, *operands)]

    def _winograd(self, op: Conv, size: int, inputs: Sequence[Value], y: Value) -> list[Call]:
        x, weights, *operands = inputs
        data, writer = constant_of(weights), epilogue_writer(op.epilogue, y, operands)
        assert data is not None

        def packed(width: int) -> Value:
            shape = (size + 2) ** 2, data.shape[-1], len(data)
            matrices = partial(transformed_weights, data, size)
            return self._packed((weights, size, "winograd"), shape, FLOAT32, width, matrices)

        return winograd_calls(
            op, size, [x, y, *operands], writer, self._target, self._tiler, packed
        )

    def _sequence_winograd(self, op: Conv, inputs: Sequence[Value], y: Value) -> Call | None:
        x, weights, *operands = inputs
        data, writer = constant_of(weights), epilogue_writer(op.epilogue, y, operands)
        kernel = sequence_winograd(op, x, weights, y, writer, self._target, self._tiler)
        if kernel is None or data is None:
            return None
        segments = kernel.segments
        shape = segments.points * segments.count * kernel.channels, kernel.filters
        matrix = partial(segments.transformed_weights, data)
        packed = self._packed((weights, "winograd"), shape, FLOAT32, kernel.tile.width, matrix)
        return Call(kernel, x, packed, y, *operands)

    def _implicit_gemm(
        self, op: Conv, inputs: Sequence[Value], y: Value, tiled_rows: Dim
    ) -> tuple[list[Call], Gemm, Sequence[Value]]:
        """The calls that come first, and the product with its tensors. Its batch is the groups.

        The tile is chosen for `tiled_rows` pixels at a time.
        """
        x, weights, *operands = inputs
        padding, x = self._padded(op, x)
        window, channels, filters = op.window, weights.dims[-1], y.dims[-1] // op.groups
        image, *spatial, channel = in_order(strides_of(x.dims), op.order)
        steps = [a * b for a, b in zip(spatial, window.strides, strict=True)]
        rows = Grid.merged(y.dims[:-1], (image, *steps))

        # Taps that lie next to each other in x merge into one longer run.
        tap_steps = [a * b for a, b in zip(spatial, window.dilations, strict=True)]
        depth = Grid.merged((*window.kernel, channels), (*tap_steps, channel))
        taps, [tap_strides] = depth.extents, depth.strides
        run: Dim = 1
        if tap_strides[-1] == 1:
            taps, tap_strides, run = taps[:-1], tap_strides[:-1], taps[-1]

        arranging, matrices = self._filters_last(weights, op.groups)
        if self._suits_int16(op, matrices, (*taps, run)):
            right = self._int16_right(matrices, op.groups, tiled_rows, (*taps, run))
        else:
            right = self._right(x, matrices, op.zero_points, op.groups, tiled_rows, (*taps, run))
        batch = Grid.merged((op.groups,), (channels * channel,), (right.stride,))
        by_group = [(s[-1] * filters, *s) for s in _writer_strides(y, operands)]
        assert op.epilogue is not None
        writer = Writer.over(op.epilogue, (op.groups, *y.dims[:-1], filters), *by_group)
        kernel = right.kernel(batch, rows, taps, tap_strides, run, writer)
        return [*padding, *arranging, *right.calls], kernel, (x, right.packed, y, *operands)

    def _calls(self, kernel: Gemm, tensors: Sequence[Value], may_be_one_row: bool) -> list[Call]:
        """`tensors` are A, packed B, then the writer's."""
        if isinstance(kernel, Int16Gemm):
            return int16_calls(kernel, tensors, may_be_one_row, self._target)
        forms = _by_rows(kernel, self._target) if may_be_one_row else [(kernel, None)]
        return [Call(each, *tensors, work=work) for each, work in forms]

    def _suits_int16(self, op: Conv | MatMul, b: Value, depth: Dims) -> bool:
        data = constant_of(b)
        return op.allow_16_bits and data is not None and suits_int16(data, depth, self._target)

    def _suits_int16_if_channels_last(self, op: Conv, weights: Value) -> bool:
        data, (*taps, last) = constant_of(weights), op.window.kernel
        if not op.allow_16_bits or data is None or op.window.dilations[-1] > 1:
            return False
        depth = *taps, last * data.shape[-1]
        return suits_int16(data.reshape(len(data), math.prod(depth)).T, depth, self._target)

    def _int16_right(self, b: Value, count: Dim, rows: Dim, depth: Dims) -> _RightOperand:
        data = constant_of(b)
        assert data is not None
        tile = self._tile(Product(SHORT, count, rows, depth, b.dims[-1]), b)
        blocks = int16_rows.block_count([evaluate(extent, {}) for extent in depth])
        words = partial(int16_rows.rounded_columns, data, blocks)
        shape = int16_rows.shape_of_words(data.shape)
        packed = self._packed((b, SHORT, blocks), shape, INT32, tile.width, words)
        return _RightOperand([], packed, partial(int16_product, tile))

    def _filters_last(self, weights: Value, groups: int) -> tuple[list[Call], Value]:
        """Rearranges convolution weights into a (depth, filters) matrix for each group."""
        filters, depth = weights.dims[0] // groups, product(weights.dims[1:])
        dims = (groups, depth, filters)
        if (data := constant_of(weights)) is not None:
            shape = weights.type.with_dims((groups, filters, depth)).shape_at({})
            return [], self._once((weights, groups), lambda: data.reshape(shape).swapaxes(1, 2))
        result = _scratch(dims, weights)
        kernel = Map.over(
            Formula((weights.dtype,)), dims, strides_of(dims), (filters * depth, 1, depth)
        )
        return [Call(kernel, result, weights)], result

    def _widened(self, a: Value) -> tuple[list[Call], Value]:
        if not (a.type.is_halved and self._target.widens_first):
            return [], a
        wide, strides = Value("scratch", a.type.with_dims(a.dims)), strides_of(a.dims)
        return [Call(Map.over(Formula((a.dtype,)), a.dims, strides, strides), wide, a)], wide

    def _right(
        self,
        a: Value,
        b: Value,
        zero_points: tuple[int, int],
        count: Dim,
        rows: Dim,
        depth: Dims,
        order: Order = (),
    ) -> _RightOperand:
        """Chooses the tile and packs B for it: now if B is constant, or else in each run."""
        *batch, steps, columns = in_order(b.dims, order)
        data = None if order else constant_of(b)
        shape = Product(b.type.stored, count, rows, depth, columns)
        if is_byte(a.dtype) and data is not None:
            form: ByteForm | NeonForm
            if self._target.is_neon:
                form = NeonForm.of(a.dtype, b.dtype, zero_points, self._target)
                gemm: Callable[..., Gemm] = partial(NeonGemm, form=form)
            else:
                form = ByteForm.of(a.dtype, b.dtype, zero_points)
                gemm = partial(ByteGemm, form=form)
                shape = replace(shape, sums_rows=form.b_zero != 0)
            tile, run = self._tile(shape, b), evaluate(depth[-1], {})
            extents, words = form.shape_of_words(data.shape, run), partial(form.words, data, run)
            packed = self._packed((b, form, run), extents, INT32, tile.width, words)
            return _RightOperand([], packed, partial(gemm, tile))
        tile = self._tile(shape, b)
        kernel = partial(StagedGemm if tile.staging else Gemm, tile)
        if data is not None:
            packed = self._packed((b, "packed"), data.shape, data.dtype, tile.width, lambda: data)
            return _RightOperand([], packed, kernel)
        packed = _scratch((*batch, ceil_div(columns, tile.width), steps, tile.width), b)
        *starts, down, across = in_order(strides_of(b.dims), order)
        is_transposed = bool(order) and order[-1] != len(order) - 1
        layout = (
            Grid.merged(tuple(batch), tuple(starts)),
            steps,
            columns,
            across if is_transposed else down,
        )
        packing = Call(Pack(*layout, is_transposed, tile.width, tile.lanes), packed, b)
        return _RightOperand([packing], packed, kernel)

    def _narrow_right(self, b: Value, form: WeightFormat, rows: Dim) -> _RightOperand:
        """Like `_right`, for a constant B of 16 bits or fewer."""
        data = constant_of(b)
        assert data is not None
        shape = Product(FLOAT32, 1, rows, (form.depth,), b.dims[-1], b_format=form)
        kernel: Callable[..., Gemm] = BFloatGemm
        dtype, matrix = form.dtype, lambda: data
        if isinstance(form, Blocks):
            kernel = partial(ByteBlockGemm if form.quantizes_input else FloatBlockGemm, form=form)
        elif form.kind == "float16" and FLOAT16 in self._target.narrow_dtypes:
            kernel, dtype, matrix = Gemm, FLOAT16, partial(data.view, FLOAT16)
        elif form.kind == "float16":  # which this target cannot convert
            kernel, dtype, matrix = Gemm, FLOAT32, partial(form.decode, data)
        tile = self._tile(shape, b)
        packed = self._packed((b, dtype), data.shape, dtype, tile.width, matrix)
        return _RightOperand([], packed, partial(kernel, tile))

    def _tile(self, shape: Product, b: Value) -> Tile:
        """The best tile, or the best that can read B as it has been packed for another reader."""
        tiles = list(self._tiler(shape))
        if b.storage.data is None:
            return tiles[0]
        width = self._widths.setdefault(b, tiles[0].width)
        return next((tile for tile in tiles if tile.width == width), tiles[0])

    def _once(self, key: Hashable, arrange: Callable[[], Array]) -> Value:
        if key not in self._rearranged:
            data = arrange()
            self._rearranged[key] = _weights(data.shape, data.dtype, data)
        return self._rearranged[key]

    def _packed(
        self,
        key: Hashable,
        shape: Sequence[int],
        dtype: DType,
        width: int,
        matrices: Callable[[], Array],
    ) -> Value:
        """The panels of matrices that will have this shape and dtype."""
        if (key, width) not in self._rearranged:
            value = _weights(packed_shape(shape, width), dtype, np.empty(0, dtype))
            self._rearranged[key, width] = value
            self._packers[value] = lambda packed: pack(matrices(), packed)
        return self._rearranged[key, width]


def _weights(shape: Dims, dtype: DType, data: Array) -> Value:
    is_halved = dtype == FLOAT16  # no kernel multiplies any other float16
    return Value(
        "weights", TensorType(FLOAT32 if is_halved else dtype, shape, None, is_halved), data
    )
