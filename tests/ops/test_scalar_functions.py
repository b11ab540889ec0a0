"""Every scalar function over all magnitudes, from ONNX, from TFLite and from `layers`.

The definitions are NumPy's and `math`'s, in float64.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import flowengine as fe
from flowengine import layers
from flowengine.ops.scalar import FUNCTIONS
from tests.support import tflite_files as lite
from tests.support.nets import Net

LIMITS = np.finfo("float32")
# Kernels may give 0 for a result that is barely a normal number: see `_EXP_LOWEST`.
NEGLIGIBLE = 3e-38


def with_both_signs(*parts):
    edges = [0, LIMITS.smallest_subnormal, LIMITS.tiny, LIMITS.max, np.inf]
    magnitudes = np.concatenate([edges, *parts])
    return np.concatenate([magnitudes, -magnitudes, [np.nan]]).astype("float32")


NEAR_ONE = 1 + np.outer([-1, 1], np.logspace(-7, -1, 30)).ravel()
X = with_both_signs(np.logspace(-45, 38.5, 1500), np.arange(0, 110, 1 / 16), NEAR_ONE, [2**23 + 1])
X = np.random.default_rng(0).permutation(X)  # so that one vector holds very different numbers
FEW = with_both_signs(np.logspace(-44, 38, 42), [0.1, 0.5, 1, 1.5, 2, 3, 4, 7, 2**24 + 2])
A, B = (each.ravel() for each in np.meshgrid(FEW, FEW))


class Function(NamedTuple):
    """A definition, and its name in each of the three ways in, where it has one."""

    definition: Callable
    onnx: str | tuple | None = None  # with its attributes, if it has any
    tflite: str | tuple | None = None  # with its options
    layer: Callable | None = None
    relative: float = 6e-7
    tail: float = NEGLIGIBLE  # the absolute error below -1/4
    opset: int = 22


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(x):
    return np.where(x == -np.inf, 0, x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2)


def gelu_with_tanh(x):
    return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


def elu(x, alpha=1.0):
    return np.where(x < 0, alpha * np.expm1(x), x)


def plain(name, definition, **tolerances):
    return Function(definition, name, name.upper(), getattr(layers, name.lower()), **tolerances)


UNARY = {
    "abs": plain("Abs", np.abs),
    "neg": plain("Neg", np.negative),
    "ceil": plain("Ceil", np.ceil),
    "floor": plain("Floor", np.floor),
    "sqrt": plain("Sqrt", np.sqrt),
    "exp": plain("Exp", np.exp),
    "log": plain("Log", np.log),
    "sin": plain("Sin", np.sin),
    "cos": plain("Cos", np.cos),
    "tanh": plain("Tanh", np.tanh),
    "relu": plain("Relu", lambda x: np.maximum(x, 0)),
    "elu": plain("Elu", elu),
    # The kernels' polynomial is fitted for its absolute error.
    "gelu": plain("Gelu", gelu, tail=3e-7),
    "gelu_with_tanh": Function(
        gelu_with_tanh,
        ("Gelu", {"approximate": "tanh"}),
        ("GELU", lite.options("Gelu", approximate=True)),
        functools.partial(layers.gelu, approximate=True),
        relative=2e-5,  # the tail magnifies the rounding of an exponent of up to 87
    ),
    "sigmoid": Function(sigmoid, "Sigmoid", "LOGISTIC", layers.sigmoid),
    "rint": Function(np.rint, "Round", "ROUND"),
    "sign": Function(np.sign, "Sign", "SIGN"),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), None, "RSQRT", layers.rsqrt),
    "square": Function(np.square, None, "SQUARE", layers.square),
    "reciprocal": Function(np.reciprocal, "Reciprocal"),
    "relu6": Function(lambda x: np.clip(x, 0, 6), None, "RELU6", layers.bounded_relu),
    "relu_0_to_1": Function(lambda x: np.clip(x, 0, 1), None, "RELU_0_TO_1"),
    "relu_n1_to_1": Function(lambda x: np.clip(x, -1, 1), None, "RELU_N1_TO_1"),
    "leaky_relu": Function(
        lambda x: np.where(x < 0, x / 4, x),
        ("LeakyRelu", {"alpha": 0.25}),
        ("LEAKY_RELU", lite.options("LeakyRelu", alpha=0.25)),
        functools.partial(layers.leaky_relu, alpha=0.25),
    ),
    "hard_swish": Function(
        lambda x: x * np.clip(x + 3, 0, 6) / 6, "HardSwish", "HARD_SWISH", layers.hard_swish
    ),
    "hard_sigmoid": Function(
        lambda x: np.clip(x / 4 + 0.5, 0, 1), ("HardSigmoid", {"alpha": 0.25})
    ),
    "softplus": Function(lambda x: np.logaddexp(0, x), "Softplus", None, layers.soft_relu),
    "softsign": Function(lambda x: x / (1 + np.abs(x)), "Softsign"),
    "celu": Function(lambda x: np.where(x < 0, 2 * np.expm1(x / 2), x), ("Celu", {"alpha": 2.0})),
    "selu": Function(lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772), "Selu"),
    "mish": Function(lambda x: x * np.tanh(np.logaddexp(0, x)), "Mish", tail=90 * NEGLIGIBLE),
    "swish": Function(lambda x: x * sigmoid(x), "Swish", tail=90 * NEGLIGIBLE, opset=24),
    "thresholded_relu": Function(lambda x: np.where(x > 1, x, 0), "ThresholdedRelu"),
    "erf": Function(np.vectorize(math.erf), "Erf"),
    "expm1": Function(np.expm1, "Expm1", opset=29),
    "log1p": Function(np.log1p, "Log1p", opset=29),
    "is_nan": Function(np.isnan, "IsNaN"),
    "is_inf": Function(np.isinf, "IsInf"),
} | {
    name: Function(getattr(np, name), name.title())
    for name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
}
BINARY = {
    "add": Function(np.add, "Add", ("ADD", lite.options("Add")), layers.add),
    "sub": Function(np.subtract, "Sub", ("SUB", lite.options("Sub")), layers.subtract),
    "mul": Function(np.multiply, "Mul", ("MUL", lite.options("Mul")), layers.multiply),
    "div": Function(np.divide, "Div", ("DIV", lite.options("Div")), layers.divide),
    "floor_div": Function(
        lambda a, b: np.floor((a / b).astype("float32")), None, "FLOOR_DIV", layers.floor_divide
    ),
    "fmod": Function(np.fmod, ("Mod", {"fmod": 1})),
    "floor_mod": Function(np.mod, "Mod", "FLOOR_MOD", opset=29),
    "pow": Function(np.power, "Pow", "POW", layers.power),
    "min": Function(np.minimum, "Min", "MINIMUM", layers.minimum),
    "max": Function(np.maximum, "Max", "MAXIMUM", layers.maximum),
    "atan2": Function(np.atan2, None, "ATAN2"),
    "prelu": Function(lambda a, b: np.where(a < 0, a * b, a), "PRelu", "PRELU", layers.prelu),
    "squared_difference": Function(
        lambda a, b: (a - b) ** 2, None, "SQUARED_DIFFERENCE", layers.squared_difference
    ),
    "equal": Function(np.equal, "Equal", "EQUAL", layers.equal),
    "not_equal": Function(np.not_equal, None, "NOT_EQUAL", layers.not_equal),
    "less": Function(np.less, "Less", "LESS", layers.less),
    "less_equal": Function(np.less_equal, "LessOrEqual", "LESS_EQUAL", layers.less_equal),
    "greater": Function(np.greater, "Greater", "GREATER", layers.greater),
    "greater_equal": Function(
        np.greater_equal, "GreaterOrEqual", "GREATER_EQUAL", layers.greater_equal
    ),
}


def from_onnx(function, operands, dtype):
    name, attributes = function.onnx if isinstance(function.onnx, tuple) else (function.onnx, {})
    net = Net(function.opset)
    inputs = [net.input(x.shape, values=x) for x in operands]
    return net.model(getattr(net, name)(*inputs, **attributes))


def from_tflite(function, operands, dtype):
    name, table = function.tflite if isinstance(function.tflite, tuple) else (function.tflite, None)
    inputs = list(map(lite.Operand, operands))
    return lite.serialise(lite.describe(name, inputs, [lite.result(dtype)], table)[0])


def from_layers(function, operands, dtype):
    graph = fe.Graph()
    inputs = [graph.input(f"x{number}", x.shape) for number, x in enumerate(operands)]
    graph.output("y", function.layer(*inputs))
    return graph


@pytest.mark.parametrize("name", UNARY | BINARY)
def test_a_function_is_right_at_every_magnitude(engine, name):
    function, operands = (UNARY[name], [X]) if name in UNARY else (BINARY[name], [A, B])
    with np.errstate(all="ignore"):
        expected = function.definition(*(x.astype("float64") for x in operands))
        expected = expected if expected.dtype == bool else expected.astype("float32")
    absolute = np.where(operands[0] < -0.25, function.tail, NEGLIGIBLE)
    feed = {f"x{number}": x for number, x in enumerate(operands)}
    ways = {from_onnx: function.onnx, from_tflite: function.tflite, from_layers: function.layer}
    for way in filter(ways.get, ways):
        model = engine.load(way(function, operands, expected.dtype), fallback=False)
        [found] = model.run(feed).values()
        assert found.dtype == expected.dtype
        wrong = ~np.isclose(found, expected, function.relative, absolute, equal_nan=True)
        rows = np.stack([*operands, found, expected], 1)[wrong]
        assert not rows.size, f"{way.__name__}: operands, found and expected: {rows[:5].tolist()}"


def test_every_function_of_floats_is_listed():
    of_floats = {name for name, function in FUNCTIONS.items() if "f" in function.kinds}
    assert of_floats - {"cast", "where"} <= (UNARY | BINARY).keys()
