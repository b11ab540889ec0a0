"""Converters for the operators of `ai.onnx.ml` that scale, fill in, select and join features."""

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.ml_operands import ML, Floats, Ints, chosen, float_dtype, one_of
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.known import known_array
from flowengine.layers.movement import cut, view
from flowengine.layers.padding import padded
from flowengine.layers.terms import apply, trace
from flowengine.layers.text import AnyTensor, moved
from flowengine.ops.sizes import minimum, product
from flowengine.ops.types import FLOAT32, Array, may_equal, require


def _per_feature(node: Node, x: Value, what: str, numbers: Floats | Array) -> Value:
    """One number for all the features of `x`, or one for each."""
    if len(numbers) == 1:
        return node.constant(numbers[0], x.dtype)
    fits = x.rank > 0 and may_equal(x.dims[-1], len(numbers))
    require(fits, f"{what} has {len(numbers)} numbers, which does not fit {x.type}")
    return node.constant(numbers, x.dtype)


def _with_features(x: Value, *operands: Value) -> Value:
    """Checks an open number of features in each run, where broadcasting would let 1 pass."""
    for operand in operands:
        x = view(x, (*x.dims[:-1], *operand.dims), "check") if operand.rank else x
    return x


@converts(f"{ML}.Scaler")
def scaler(node: Node, x: Value, *, offset: Floats = (0,), scale: Floats = (1,)) -> Value:
    x = cast(x, float_dtype(x))
    operands = _per_feature(node, x, "offset", offset), _per_feature(node, x, "scale", scale)
    return cast((_with_features(x, *operands) - operands[0]) * operands[1], FLOAT32)


@converts(f"{ML}.Imputer")
def imputer(
    node: Node,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    given = one_of(
        imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s
    )
    require(given.dtype.kind == x.dtype.kind, f"{given.dtype} cannot be imputed into {x.dtype}")
    fills = _per_feature(node, x, "the imputed value", given)
    replaced = replaced_value_float if x.dtype.kind == "f" else replaced_value_int64
    return trace(
        lambda t, fill: fill.where(~t.equals(t) if np.isnan(replaced) else t.equals(replaced), t),
        _with_features(x, fills),
        fills,
    )


@converts(f"{ML}.Binarizer")
def binarizer(node: Node, x: Value, *, threshold: float = 0) -> Value:
    return cast(cast(x, float_dtype(x)) > threshold, x.dtype)


@converts(f"{ML}.Normalizer")
def normalizer(node: Node, x: Value, *, norm: str = "MAX") -> Value:
    """MAX divides by the largest element, not by the largest magnitude."""
    require(x.rank in (1, 2), f"the input must be a vector or a matrix, got {x.type}")
    x = cast(x, float_dtype(x))
    match chosen("norm", norm, ("MAX", "L1", "L2")):
        case "max":
            divisors = layers.reduce_max(x, -1, keep_dims=True)
        case "l1":
            divisors = layers.reduce_sum(abs(x), -1, keep_dims=True)
        case _:
            divisors = apply("sqrt", layers.reduce_sum(x * x, -1, keep_dims=True))
    return trace(lambda t, d: t.where(d.equals(0), t / d).cast(FLOAT32), x, divisors)


@converts(f"{ML}.ArrayFeatureExtractor")
def array_feature_extractor(node: Node, x: AnyTensor, indices: Value) -> AnyTensor:
    """The indices are flattened, and a vector gives a matrix of one row."""
    require(x.rank > 0, "the input must not be a scalar")
    known = known_array(indices)
    require(known is None or not (known < 0).any(), "the indices must not be negative")
    dims, flat = (*(x.dims[:-1] or (1,)), indices.type.size), view(indices, (indices.type.size,))
    picked: AnyTensor = moved(lambda data: view(layers.gather(data, flat, -1), dims), x)
    return picked


@converts(f"{ML}.FeatureVectorizer")
def feature_vectorizer(node: Node, *inputs: Value, inputdimensions: Ints = ()) -> Value:
    """Each input's features are cut, or padded with zeros, to its entry of `inputdimensions`."""
    fits = len(inputdimensions) == len(inputs) and min(inputdimensions) >= 0
    require(fits, f"inputdimensions must have a size for each of the {len(inputs)} inputs")
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        dims = (x.dims[0], product(x.dims[1:])) if x.rank > 1 else (1, x.type.size)
        kept = minimum(dims[1], width)
        part = cut(view(cast(x, FLOAT32), dims), {1: (0, 1, kept)})
        parts.append(view(padded(part, ((0, 0), (0, width - kept)), 0), (dims[0], width)))
    return layers.concat(parts, 1)
