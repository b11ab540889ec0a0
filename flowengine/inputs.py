"""Checks what a caller passes against a model's inputs, and finds the named sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from flowengine.ops.errors import InputError
from flowengine.ops.types import Array, DType, TensorType, format_shape, is_small_type, kind_of
from flowengine.ops.value_types import Tensorlike

WhenFull: TypeAlias = Literal["wait", "drop_oldest"]


def by_name(
    given: Any, required: Mapping[str, object], optional: Mapping[str, object]
) -> dict[str, Any]:
    """`given` is a mapping by name, or a bare value if there is just one input.

    The result is in the model's order. An optional input that is None counts as left out.
    """
    if not isinstance(given, Mapping):
        if len(required or optional) != 1:
            raise InputError(f"pass a dict with the model's inputs: {listed(required or optional)}")
        given = dict.fromkeys(required or optional, given)
    _require_names(given, required, optional)
    named = {name: given[name] for name in required}
    return named | {name: given[name] for name in optional if given.get(name) is not None}


def sizes_of(
    shapes: Mapping[str, Sequence[int]], expected: Mapping[str, TensorType]
) -> dict[str, int]:
    """The value of each named size."""
    _require_names(shapes, expected, {})
    sizes: dict[str, int] = {}
    deciders: dict[str, str] = {}
    checked = None
    for name, tensor in expected.items():
        shape = shapes[name]
        if type(shape) is tuple and checked == (checked := (shape, tensor.shape)):
            continue  # a decoder's cache is dozens of inputs like the one before
        require_shape(name, shape, tensor)
        for axis, extent in zip(tensor.shape, shape, strict=True):
            if isinstance(axis, str) and sizes.setdefault(axis, int(extent)) != extent:
                raise InputError(
                    f"size {axis!r} is {sizes[axis]} in input {deciders[axis]!r}, but {extent} in "
                    f"input {name!r}, whose shape must be {format_shape(tensor.shape)}"
                )
            if isinstance(axis, str):
                deciders.setdefault(axis, name)
    return sizes


def require_shape(name: str, shape: Sequence[int], tensor: TensorType) -> None:
    if not _fits(shape, tensor):
        raise InputError(_shape_problem(name, shape, tensor))


def as_count(option: str, value: object) -> int | None:
    if value is None:
        return None
    if not (isinstance(value, int | np.integer) and value > 0):
        raise InputError(f"{option} must be a positive integer, or None, got {value!r}")
    return int(value)


def drops_oldest(when_full: WhenFull) -> bool:
    if when_full not in get_args(WhenFull):
        raise InputError(f"when_full must be one of {get_args(WhenFull)}, got {when_full!r}")
    return when_full == "drop_oldest"


def as_names(option: str, value: object) -> list[str]:
    """One name, or several."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{option} must be a list of names, got {value!r}")
    return list(map(str, names))


def chosen_names(
    outputs: Iterable[str], asked: Sequence[str] | None, carried: Mapping[str, str]
) -> Sequence[str]:
    """The outputs that a model returns: those asked for, or else all that are not carried."""
    hidden = set(carried.values())
    names = [name for name in outputs if name not in hidden] if asked is None else asked
    if not (names or carried):
        raise InputError("a model needs at least one output")
    return names


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(repr, names))


def as_shape(name: str, shape: Any) -> Sequence[int]:
    if not isinstance(shape, Sequence | np.ndarray) or isinstance(shape, str):
        raise InputError(f"the shape of input {name!r} must be a tuple of extents, got {shape!r}")
    return tuple(shape)


def _require_names(
    given: Mapping[str, object], required: Mapping[str, object], optional: Mapping[str, object]
) -> None:
    if given.keys() == required.keys():
        return
    if unknown := [name for name in given if name not in required and name not in optional]:
        others = f", and optionally {listed(optional)}" if optional else ""
        raise InputError(
            f"the model has no input {listed(unknown)}: it takes {listed(required)}{others}"
        )
    if missing := [f"{name!r}, {kind}" for name, kind in required.items() if name not in given]:
        raise InputError(f"missing input {'; '.join(missing)}")


def as_array(name: str, value: Any, tensor: Tensorlike) -> Array:
    return squeezed_if_scalar(_of_dtype(name, value, tensor), tensor)


def squeezed_if_scalar(array: Array, kind: object) -> Array:
    """As in ONNX Runtime, a scalar may be given as a vector of one element."""
    is_scalar = array.shape == (1,) and isinstance(kind, TensorType) and not kind.dims
    return array.reshape(()) if is_scalar else array


def _of_dtype(name: str, value: Any, tensor: Tensorlike) -> Array:
    dtype = tensor.dtype
    assert dtype is not None
    is_plain = isinstance(value, int | float | list | tuple) and not isinstance(value, np.generic)
    try:
        array = np.asarray(value)
        if is_plain and (not array.size or _holds(dtype, array.dtype)):
            if is_small_type(dtype):  # whose conversions say nothing of an overflow
                _require_range(array, dtype)
            elif dtype.kind in "iu" and array.size:  # nor do those of the arrays in a list
                np.array([int(array.min()), int(array.max())], dtype)
            with np.errstate(over="raise"):
                return np.asarray(value, dtype)
    except (TypeError, ValueError, OverflowError, FloatingPointError) as error:
        raise InputError(f"input {name!r} is not an array of {dtype}: {error}") from None
    if array.dtype == dtype or array.dtype.newbyteorder("=") == dtype:
        return array
    if array.dtype.kind not in "biuf" and not is_small_type(array.dtype):
        found = f"{type(value).__name__} ({array.dtype})"
        raise InputError(f"input {name!r} must be an array of {dtype}, got {found}")
    advice = f"Nothing is cast for you: try np.asarray(x).astype('{dtype}')."
    if tensor.quant and kind_of(array.dtype) == "f":
        advice = f"It takes quantized codes: try model.inputs[{name!r}].quantize(x)."
    raise InputError(f"input {name!r} must have dtype {dtype}, got {array.dtype}.\n{advice}")


def _holds(dtype: DType, natural: DType) -> bool:
    """Whether Python values of the `natural` kind can become `dtype` with no fraction cut off."""
    return natural.kind in {"b": "b", "i": "biu", "u": "biu", "f": "biuf"}.get(kind_of(dtype), "")


def _require_range(numbers: Array, dtype: DType) -> None:
    import ml_dtypes  # only models with its types need it

    limits = ml_dtypes.finfo(dtype) if kind_of(dtype) == "f" else ml_dtypes.iinfo(dtype)
    low, high = float(limits.min), float(limits.max)
    with np.errstate(all="ignore"):  # infinity and NaN fit the types that have them
        is_kept = np.isclose(numbers.astype(dtype).astype(float), numbers, 0, 0, equal_nan=True)
    if not (is_kept | ((low <= numbers) & (numbers <= high))).all():
        raise OverflowError(f"it holds numbers from {low:g} to {high:g}")


def _fits(shape: Sequence[int], tensor: TensorType) -> bool:
    return len(shape) == tensor.rank and all(
        extent == dim
        if isinstance(dim, int)
        else isinstance(extent, int | np.integer) and extent >= 0
        for extent, dim in zip(shape, tensor.dims, strict=True)
    )


def _shape_problem(name: str, shape: Sequence[int], tensor: TensorType) -> str:
    problem = (
        f"input {name!r} must have shape {format_shape(tensor.shape)}, got {format_shape(shape)}."
    )
    if len(shape) == 4 and _fits([shape[axis] for axis in (0, 3, 1, 2)], tensor):
        return f"{problem}\nThis looks like channels-last: try x.transpose(0, 3, 1, 2)."
    if len(shape) == 4 and _fits([shape[axis] for axis in (0, 2, 3, 1)], tensor):
        return f"{problem}\nThis looks like channels-first: try x.transpose(0, 2, 3, 1)."
    if _fits([1, *shape], tensor):
        return f"{problem}\nThe batch axis seems to be missing: try x[None]."
    return problem
