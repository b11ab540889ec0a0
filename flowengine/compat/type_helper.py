"""`TypeHelper`, with which optimum turns a `NodeArg`'s type into NumPy's or PyTorch's."""

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from flowengine.compat.descriptions import element_name
from flowengine.ops.errors import InputError

if TYPE_CHECKING:
    from flowengine.compat.session import InferenceSession

__all__ = ["TypeHelper"]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = map(np.dtype, ["bool", "float16", "float32", "float64", *_INTEGERS])
_NUMPY_NAMES = {f"tensor({element_name(dtype)})": dtype.name for dtype in _DTYPES}
_TORCH_NAMES = {**_NUMPY_NAMES, "tensor(bfloat16)": "bfloat16"}


class TypeHelper:
    """Converts between the names of element types in ONNX Runtime, NumPy and PyTorch."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return np.dtype(_name(ort_type, _NUMPY_NAMES)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        """Only a caller that has PyTorch can have a use for this."""
        return getattr(importlib.import_module("torch"), _name(ort_type, _TORCH_NAMES))

    @staticmethod
    def get_io_numpy_type_map(ort_session: "InferenceSession") -> dict[str, type]:
        ends = *ort_session.get_inputs(), *ort_session.get_outputs()
        return {end.name: TypeHelper.ort_type_to_numpy_type(end.type) for end in ends}


def _name(ort_type: str, names: dict[str, str]) -> str:
    if ort_type not in names:
        raise InputError(f"{ort_type!r} has no counterpart: the types are {', '.join(names)}")
    return names[ort_type]
