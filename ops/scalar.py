"""The scalar functions from which elementwise ops and epilogues are made."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from flowengine.ops.types import BOOL, Array, DType, require

_FLOAT, _INTEGER, _BITS, _NUMBER, _ANY = "f", "iu", "iub", "fiu", "fiub"

# Functions of one float for which kernels call the device's own maths library, by this name.
LIBRARY_FUNCTIONS = ("tan", "sinh", "cosh", "asinh", "acosh", "atanh")


class Function(NamedTuple):
    """A scalar function's NumPy definition, and the operands that it takes."""

    numpy: Callable[..., Array]
    arity: int
    kinds: str  # the NumPy dtype kinds that it accepts
    compares: bool = False  # whether its result is bool


def _divide(a: Array, b: Array) -> Array:
    """Integers round towards zero, and give 0 where the divisor is 0."""
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _floor_divide(a: Array, b: Array) -> Array:
    quotient: Array = np.floor(a / b) if a.dtype.kind == "f" else a // b
    return quotient


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


def _gelu(x: Array) -> Array:
    tails = np.frompyfunc(math.erfc, 1, 1)(np.asarray(x, np.float64) * -math.sqrt(0.5))
    return np.where(x == -np.inf, 0, x * 0.5 * np.asarray(tails, np.float64))


FUNCTIONS = {
    "add": Function(np.add, 2, _NUMBER),
    "sub": Function(np.subtract, 2, _NUMBER),
    "mul": Function(np.multiply, 2, _NUMBER),
    "div": Function(_divide, 2, _NUMBER),
    "floor_div": Function(_floor_divide, 2, _NUMBER),
    "fmod": Function(np.fmod, 2, _NUMBER),
    "min": Function(np.minimum, 2, _NUMBER),
    "max": Function(np.maximum, 2, _NUMBER),
    "neg": Function(np.negative, 1, _NUMBER),
    "abs": Function(np.abs, 1, _NUMBER),
    "pow": Function(np.power, 2, _FLOAT),
    "sqrt": Function(np.sqrt, 1, _FLOAT),
    "floor": Function(np.floor, 1, _FLOAT),
    "ceil": Function(np.ceil, 1, _FLOAT),
    "rint": Function(np.rint, 1, _FLOAT),
    "exp": Function(np.exp, 1, _FLOAT),
    "expm1": Function(np.expm1, 1, _FLOAT),
    "log": Function(np.log, 1, _FLOAT),
    "log1p": Function(np.log1p, 1, _FLOAT),
    "sin": Function(np.sin, 1, _FLOAT),
    "cos": Function(np.cos, 1, _FLOAT),
    "asin": Function(np.asin, 1, _FLOAT),
    "acos": Function(np.acos, 1, _FLOAT),
    "atan": Function(np.atan, 1, _FLOAT),
    "tanh": Function(np.tanh, 1, _FLOAT),
    "sigmoid": Function(lambda x: 1 / (1 + np.exp(-x)), 1, _FLOAT),
    "erf": Function(_erf, 1, _FLOAT),
    "gelu": Function(_gelu, 1, _FLOAT),
    "equal": Function(np.equal, 2, _ANY, compares=True),
    "less": Function(np.less, 2, _NUMBER, compares=True),
    "less_equal": Function(np.less_equal, 2, _NUMBER, compares=True),
    "and": Function(np.bitwise_and, 2, _BITS),
    "or": Function(np.bitwise_or, 2, _BITS),
    "xor": Function(np.bitwise_xor, 2, _BITS),
    "shift_left": Function(np.left_shift, 2, _INTEGER),
    "shift_right": Function(np.right_shift, 2, _INTEGER),
    "not": Function(np.logical_not, 1, "b"),
    "where": Function(np.where, 3, _ANY + "V"),
    "cast": Function(np.asarray, 1, _ANY + "V"),  # every step's result takes the step's dtype
} | {name: Function(getattr(np, name), 1, _FLOAT) for name in LIBRARY_FUNCTIONS}


def result_dtype(name: str, operands: Sequence[DType]) -> DType:
    """Checks a call. Operands are never promoted: they must already have one dtype."""
    function = FUNCTIONS[name]
    require(len(operands) == function.arity, f"{name} takes {function.arity} operands")
    if name == "where":
        require(operands[0] == BOOL, f"the condition must be bool, got {operands[0]}")
        operands = operands[1:]
    listed = " and ".join(map(str, operands))
    require(len(set(operands)) == 1, f"{name} needs operands of one dtype, got {listed}")
    require(operands[0].kind in function.kinds, f"{name} is not defined for {operands[0]}")
    return BOOL if function.compares else operands[0]
