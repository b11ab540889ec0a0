"""Reads the inputs and attributes that the operators of `ai.onnx.ml` have in common."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.movement import view
from flowengine.ops.text import TEXT
from flowengine.ops.types import FLOAT32, FLOAT64, INT64, Array, DType, may_equal, require

ML = "ai.onnx.ml"
Floats: TypeAlias = Sequence[float]
Ints: TypeAlias = Sequence[int]
Strings: TypeAlias = Sequence[str]

TRANSFORMS = (
    "NONE",
    "SOFTMAX",
    "LOGISTIC",
    "SOFTMAX_ZERO",
    "PROBIT",
)  # in the order of their codes


def chosen(what: str, name: str, names: Sequence[str]) -> str:
    """An attribute that must be one of `names`, in lower case as the layers take it."""
    require(name in names, f"{what} must be one of {', '.join(names)}, got {name!r}")
    return name.lower()


def transform_of(post_transform: str) -> str:
    return chosen("post_transform", post_transform, TRANSFORMS)


def one_of(**attributes: Sequence[Any] | Array | None) -> Array:
    """The vector in the one attribute that is given. A list's name says what it holds."""
    given = {name: x for name, x in attributes.items() if x is not None and np.size(x)}
    require(len(given) == 1, f"it needs exactly one of {', '.join(attributes)}")
    [(name, x)] = given.items()
    if isinstance(x, np.ndarray):
        return x.ravel()
    return np.array(x, TEXT if "string" in name else INT64 if "int" in name else FLOAT32)


def floats_of(what: str, numbers: Floats, *shape: int) -> Array:
    """An attribute as an array of this shape, whose last extent may be -1."""
    count = int(np.prod([n for n in shape if n != -1], dtype=object))
    if -1 in shape:
        fits, wanted = len(numbers) > 0 and len(numbers) % count == 0, f"a multiple of {count}"
    else:
        fits, wanted = len(numbers) == count, str(count)
    require(fits, f"{what} must have {wanted} numbers, got {len(numbers)}")
    return np.array(numbers, FLOAT32).reshape(shape)


def float_dtype(x: Value) -> DType:
    """What it is compared and scaled in. As in ONNX Runtime, integers become float32."""
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def as_rows(x: Value, features: int | None = None, dtype: DType = FLOAT32) -> Value:
    """The input as a matrix with a row for each sample. A vector is one sample."""
    require(x.rank in (1, 2), f"the input must be a vector or a matrix, got {x.type}")
    width = x.dims[-1] if features is None else features
    require(may_equal(x.dims[-1], width), f"it takes {width} features, got {x.type}")
    return cast(view(x, (x.dims[0] if x.rank == 2 else 1, width)), dtype)
