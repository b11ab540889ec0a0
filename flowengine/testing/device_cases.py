"""The workloads with which `check_device` tries a device.

Most differ from their op's plainest case in one way, so that a failure points at that attribute.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flowengine.devices.plugins.workloads import FUNCTIONS
from flowengine.ops import scalar
from flowengine.ops.dense import Conv, MatMul
from flowengine.ops.elementwise import Elementwise
from flowengine.ops.formula import Formula, Recorder
from flowengine.ops.graph import Graph, Workload
from flowengine.ops.movement import Transpose
from flowengine.ops.op import Op
from flowengine.ops.reductions import LayerNorm, Pool, Reduce, Softmax
from flowengine.ops.types import BOOL, FLOAT32, INT32, Array, DType, TensorType
from flowengine.ops.window import Window

OPEN = "n"  # the name of an axis that differs between runs
_INT8, _UINT8 = np.dtype("int8"), np.dtype("uint8")
_UNPADDED = ((0, 0), (0, 0))
_WINDOW = Window((3, 3), (1, 1), (1, 1), _UNPADDED)
_WINDOWS = {
    "with padding": replace(_WINDOW, padding=((1, 1), (1, 1))),
    "with uneven padding": replace(_WINDOW, padding=((0, 1), (2, 1))),
    "with strides": replace(_WINDOW, strides=(2, 2)),
    "with uneven strides": replace(_WINDOW, strides=(1, 2)),
    "with dilations": replace(_WINDOW, dilations=(2, 3)),
}
_PADDED = _WINDOWS["with padding"]
_PICTURE = (1, 8, 9, 16)
_PICTURES = {
    "on a batch": (3, 8, 9, 16),
    "with an open batch": (OPEN, 8, 9, 16),
    "with an open height": (1, OPEN, 9, 16),
}
_ROWS = {"": (8, 32), " of odd extents": (2, 3, 7), " with an open axis": (OPEN, 32)}


def all_cases() -> Iterator[Workload]:
    """Each one's name says what is special about it."""
    for family in (_convolutions, _products, _pools, _row_ops, _elementwise):
        yield from family()


def random_values(random: np.random.Generator, shape: Sequence[int], dtype: DType) -> Array:
    if dtype == FLOAT32:
        return np.asarray(random.standard_normal(shape), dtype)
    low, high = {BOOL: (0, 1), _INT8: (-128, 127), _UINT8: (0, 255), INT32: (-999, 999)}[dtype]
    return np.asarray(random.integers(low, high + 1, shape), dtype)


def _case(name: str, op: Op, *operands: TensorType | Array) -> Workload:
    """An array is a constant, and a type is an input."""
    graph = Graph()
    inputs = [
        graph.input(f"x{n}", x.dims, x.dtype) if isinstance(x, TensorType) else graph.constant(x)
        for n, x in enumerate(operands)
    ]
    return graph.add(op, inputs, name)


def _x(*shape: Any, dtype: DType = FLOAT32) -> TensorType:
    return TensorType.of(shape, dtype)


def _weights(*shape: int, dtype: DType = FLOAT32) -> Array:
    return random_values(np.random.default_rng(shape), shape, dtype)


def _chain(inputs: Sequence[DType], *calls: tuple[str, Any]) -> Formula:
    """Passes the first input through calls. Each has a dtype, a scalar or an input's position."""
    recorder, last = Recorder(inputs), 0
    for function, other in calls:
        if function == "cast":
            last = recorder.call(function, [last], other)
        else:
            position = other if isinstance(other, int) else recorder.literal(np.asarray(other))
            last = recorder.call(function, [last, position])
    return recorder.formula()


def _requantizing(codes: DType) -> Formula:
    """Scales each channel's sums by its second input, as a quantized layer does."""
    low, high = np.float32(np.iinfo(codes).min), np.float32(np.iinfo(codes).max)
    scaling = ("cast", FLOAT32), ("mul", 1), ("max", low), ("min", high), ("add", np.float32(0.25))
    return _chain([INT32, FLOAT32], *scaling, ("cast", INT32), ("cast", codes))


def _fused(name: str, op: Any, *operands: TensorType | Array) -> Iterator[Workload]:
    """A float op alone, and with the steps that most often follow it."""
    yield (plain := _case(name, op, *operands))
    result, relu = plain.outputs[0].type, ("max", np.float32(0))
    for words, calls, extra in (
        ("ReLU", [relu], []),
        ("a clip", [relu, ("min", np.float32(0.5))], []),
        ("a bias", [("add", 1)], [_weights(result.shape_at({})[-1])]),
        ("a residual sum", [("add", 1), relu], [result]),
    ):
        fused = replace(op, epilogue=_chain([FLOAT32] * (1 + len(extra)), *calls))
        yield _case(f"{name} with {words} in its steps", fused, *operands, *extra)


def _quantized(
    name: str, op: Any, x: TensorType, weights: Sequence[int], *rest: Array
) -> Iterator[Workload]:
    """A product of codes, with 16 channels in its result."""
    scales = np.linspace(2e-4, 1e-3, 16, dtype=FLOAT32)
    for a, b, zeros in (
        (_INT8, _INT8, (-9, 0)),
        (_UINT8, _INT8, (9, 0)),
        (_UINT8, _UINT8, (9, 99)),
    ):
        operands: list[TensorType | Array] = [replace(x, dtype=a), _weights(*weights, dtype=b)]
        operands += rest
        words, shifted = f"{name} of {a} by {b}", replace(op, zero_points=zeros)
        yield _case(words, op, *operands)
        yield _case(f"{words} with zero points", shifted, *operands)
        requantized = replace(shifted, epilogue=_requantizing(a))
        yield _case(f"{words} with zero points, requantized", requantized, *operands, scales)


def _convolutions() -> Iterator[Workload]:
    conv, x, bias = Conv(None, _WINDOW, 1), _x(*_PICTURE), _weights(16)
    weights = _weights(16, 3, 3, 16)
    yield from _fused("conv", conv, x, weights, bias)
    for words, window in _WINDOWS.items():
        yield _case(f"conv {words}", replace(conv, window=window), x, weights, bias)
    for words, shape in _PICTURES.items():
        yield _case(f"conv {words}", conv, _x(*shape), weights, bias)
    for kernel in (1, 1), (2, 3):
        sized = replace(conv, window=replace(_WINDOW, kernel=kernel))
        yield _case(f"conv with a kernel of {kernel}", sized, x, _weights(16, *kernel, 16), bias)
    for groups in 2, 16:
        grouped, own = replace(conv, groups=groups), _weights(16, 3, 3, 16 // groups)
        yield _case(f"conv with {groups} groups", grouped, x, own, bias)
    turned = replace(conv, order=(0, 2, 3, 1))
    yield _case("conv with an order", turned, _x(1, 16, 16, 16), weights, bias)
    yield _case("conv of odd extents", conv, _x(1, 5, 7, 3), _weights(5, 3, 3, 3), _weights(5))
    yield _case("conv whose weights are inputs", conv, x, _x(16, 3, 3, 16), _x(16))
    for axes in 1, 3:
        window = Window((2,) * axes, (1,) * axes, (1,) * axes, ((0, 0),) * axes)
        operands = _x(1, *[4] * axes, 16), _weights(16, *window.kernel, 16), bias
        yield _case(f"conv in {axes}-D", replace(conv, window=window), *operands)
    padded, sums = replace(conv, window=_PADDED), _weights(16, dtype=INT32)
    yield from _quantized("padded conv", padded, x, weights.shape, sums)


def _products() -> Iterator[Workload]:
    product, x, weights = MatMul(None), _x(8, 32), _weights(32, 16)
    yield from _fused("matmul", product, x, weights)
    yield _case("matmul of one row", product, _x(1, 32), weights)
    yield _case("matmul of odd extents", product, _x(3, 7), _weights(7, 5))
    yield _case("matmul with an open axis", product, _x(OPEN, 32), weights)
    yield _case("matmul of a batch", product, _x(2, 8, 32), weights)
    yield _case("matmul of two inputs", product, x, _x(32, 16))
    yield _case("matmul that broadcasts", product, _x(2, 1, 8, 32), _x(3, 32, 16))
    yield _case("matmul of int32", product, _x(8, 32, dtype=INT32), _weights(32, 16, dtype=INT32))
    for which, op in (
        ("a", replace(product, orders=((1, 0), ()))),
        ("b", replace(product, orders=((), (1, 0)))),
        ("the result", replace(product, result_order=(1, 0))),
    ):
        yield _case(f"matmul with an order for {which}", op, _x(16, 16), _weights(16, 16))
    yield from _quantized("matmul", product, x, weights.shape)


def _pools() -> Iterator[Workload]:
    x = _x(*_PICTURE)
    for pool in Pool(None, "max", _WINDOW, _UNPADDED), Pool(None, "mean", _WINDOW, _UNPADDED):
        yield from _fused(pool.name, pool, x)
        for words, window in _WINDOWS.items():
            yield _case(f"{pool.name} {words}", replace(pool, window=window), x)
        for words, shape in _PICTURES.items():
            yield _case(f"{pool.name} {words}", pool, _x(*shape))
        for codes in _INT8, _UINT8:
            padded = replace(pool, window=_PADDED, zero_point=9 * (pool.kind == "mean"))
            yield _case(f"padded {pool.name} of {codes}", padded, replace(x, dtype=codes))
    yield _case(
        "mean_pool that counts its padding", Pool(None, "mean", _PADDED, _PADDED.padding), x
    )


def _row_ops() -> Iterator[Workload]:
    norms = LayerNorm(None, 1e-5), LayerNorm(None, 1e-5, centres=False)
    for norm in norms:
        yield from _fused(norm.name, norm, _x(4, 64))
        yield _case(f"{norm.name} with a large epsilon", replace(norm, epsilon=0.5), _x(8, 32))
    for words, shape in _ROWS.items():
        for op in (Softmax(), *norms, Transpose((*range(1, len(shape)), 0))):
            yield _case(f"{op.name}{words}", op, _x(*shape))
    yield _case("softmax of large numbers", Softmax(), 100 * _weights(8, 32))
    yield _case("transpose of uint8", Transpose((0, 3, 1, 2)), _x(*_PICTURE, dtype=_UINT8))
    for reduce in Reduce("sum", ()), Reduce("mean", ()), Reduce("max", ()):
        for axes, shape in ((1,), (8, 32)), ((1, 2), _PICTURE), ((0,), (OPEN, 32)):
            yield _case(f"{reduce.name} of axes {axes}", replace(reduce, axes=axes), _x(*shape))


def _elementwise() -> Iterator[Workload]:
    def call(name: str, function: str, *operands: TensorType, to: DType | None = None) -> Workload:
        formula = Formula.of(function, [x.dtype for x in operands], to)
        return _case(f"elementwise {name}", Elementwise(formula), *operands)

    x = _x(8, 32)
    for function in sorted(set(FUNCTIONS) - {"cast", "where"}):
        _, arity, kinds, _ = scalar.FUNCTIONS[function]
        for dtype in (FLOAT32, INT32) if "i" in kinds else (FLOAT32,):
            yield call(f"{function} of {dtype}", function, *[replace(x, dtype=dtype)] * arity)
    yield call("where", "where", replace(x, dtype=BOOL), x, x)
    for source in BOOL, _INT8, _UINT8, INT32:
        yield call(f"cast of {source}", "cast", replace(x, dtype=source), to=FLOAT32)
    yield call("cast of float32", "cast", x, to=INT32)
    yield call("add that broadcasts", "add", _x(3, 1, 7), _x(5, 1))
    yield call("add of scalars", "add", _x(), _x())
    yield call("add with an open axis", "add", _x(OPEN, 32), _x(32))
    steps = _chain([FLOAT32] * 2, ("mul", 1), ("add", np.float32(2)), ("max", 0))
    yield _case("elementwise of several steps", Elementwise(steps), x, x)
