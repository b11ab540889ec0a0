"""Converters for the operators of `ai.onnx.ml` that map categories and labels, or handle dicts."""

from typing import Any

import numpy as np

from flowengine import layers
from flowengine.importers.onnx.casts import any_converted
from flowengine.importers.onnx.ml_operands import ML, Floats, Ints, Strings, chosen, one_of
from flowengine.importers.onnx.node import Node, converts
from flowengine.layers import elements
from flowengine.layers.conversion import cast
from flowengine.layers.graph import Value
from flowengine.layers.lookup import find, key_order, non_negative_keys, take, values_at
from flowengine.layers.movement import view
from flowengine.layers.structures import Map, Records
from flowengine.layers.terms import trace
from flowengine.layers.text import AnyTensor, moved
from flowengine.ops import limits
from flowengine.ops.text import TEXT
from flowengine.ops.types import FLOAT32, INT64, Array, may_equal, require

_CAST_TO = {"TO_FLOAT": FLOAT32, "TO_STRING": TEXT, "TO_INT64": INT64}
_NO_CATEGORY = np.iinfo(INT64).min
_LARGEST_CATEGORY = 2.0**63


def _mapped(x: AnyTensor, keys: Array, values: Array, default: Any) -> AnyTensor:
    require(len(keys) == len(values), f"there are {len(keys)} keys and {len(values)} values")
    return take(np.concatenate([values, np.array([default], values.dtype)]), find(x, keys))


def _as_row(x: AnyTensor) -> AnyTensor:
    row: AnyTensor = moved(lambda data: view(data, (1, *data.dims)), x)
    return row


@converts(f"{ML}.CategoryMapper")
def category_mapper(
    node: Node,
    x: AnyTensor,
    *,
    cats_int64s: Ints = (),
    cats_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> AnyTensor:
    """Text becomes integers, and integers become text."""
    numbers, strings = np.array(cats_int64s, INT64), np.array(cats_strings, TEXT)
    if x.dtype == TEXT:
        return _mapped(x, strings, numbers, default_int64)
    return _mapped(x, numbers, strings, default_string)


@converts(f"{ML}.LabelEncoder")
def label_encoder(
    node: Node,
    x: AnyTensor,
    *,
    classes_strings: Strings | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> AnyTensor:
    if classes_strings is not None:  # the first version
        return category_mapper(
            node,
            x,
            cats_int64s=range(len(classes_strings)),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )
    keys = one_of(
        keys_floats=keys_floats,
        keys_int64s=keys_int64s,
        keys_strings=keys_strings,
        keys_tensor=keys_tensor,
    )
    values = one_of(
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    if default_tensor is None:
        default = {"f": default_float, "i": default_int64}.get(values.dtype.kind, default_string)
        return _mapped(x, keys, values, default)
    fits = default_tensor.size == 1 and default_tensor.dtype == values.dtype
    require(fits, "default_tensor must be one element of the values' type")
    return _mapped(x, keys, values, default_tensor.item())


@converts(f"{ML}.OneHotEncoder")
def one_hot_encoder(
    node: Node, x: AnyTensor, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Value:
    """A float loses its fraction. Without `zeros`, an unknown category is an error."""
    categories = one_of(cats_int64s=cats_int64s, cats_strings=cats_strings)
    if isinstance(x, Value) and x.dtype.kind == "f":  # devices differ in what NaN is cast to
        x = trace(lambda t: t.cast(INT64).where(t.call("abs") < _LARGEST_CATEGORY, _NO_CATEGORY), x)
    places = find(cast(x, INT64) if isinstance(x, Value) else x, categories, must_exist=not zeros)
    on, off = node.constant(1, FLOAT32), node.constant(0, FLOAT32)
    return elements.one_hot(places, len(categories), on, off, -1)


@converts(f"{ML}.DictVectorizer")
def dict_vectorizer(
    node: Node, x: Map, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()
) -> AnyTensor:
    vocabulary = one_of(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary)
    return _as_row(values_at(x.keys, x.values, vocabulary))


@converts(f"{ML}.CastMap")
def cast_map(
    node: Node, x: Map, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1
) -> AnyTensor:
    """DENSE gives the values in the order of their keys. SPARSE puts each at its key."""
    chosen("cast_to", cast_to, tuple(_CAST_TO))
    keys, values = x.keys, any_converted(x.values, _CAST_TO[cast_to])
    require(keys.dtype == INT64, "the keys must be int64")
    assert isinstance(keys, Value)
    if chosen("map_form", map_form, ("DENSE", "SPARSE")) == "sparse":
        require(max_map > 0, f"max_map must be positive, got {max_map}")
        limits.require_within(max_map * INT64.itemsize, limits.SPARSE_BYTES, "max_map in bytes")
        return _as_row(values_at(non_negative_keys(keys), values, np.arange(max_map, dtype=INT64)))
    return _as_row(moved(layers.gather, values, key_order(keys)))


@converts(f"{ML}.ZipMap")
def zip_map(
    node: Node, x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> Records:
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    fits = x.rank in (1, 2) and may_equal(x.dims[-1], len(labels))
    require(fits, f"the input must have a column for each of {len(labels)} labels, got {x.type}")
    return Records(tuple(labels.tolist()), view(x, (x.dims[0] if x.rank == 2 else 1, len(labels))))
