"""The modules of the package onnxruntime that `install` provides, and the names in each.

Beside the interface for inference, they have the tools that libraries import whether or not they
use them. flowengine lacks those tools, so using one raises an error.
"""

import enum
import importlib
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NoReturn

from flowengine.compat import errors
from flowengine.ops.errors import UnsupportedError

PACKAGE, _COMPAT = "onnxruntime", "flowengine.compat"
VERSION: str = importlib.import_module(_COMPAT).__version__

Names = dict[str, Any]


class QuantType(enum.Enum):
    """The element types of ONNX Runtime's quantizer. Libraries' defaults name them."""

    QInt8, QUInt8, QFLOAT8E4M3FN, QInt16, QUInt16, QInt4, QUInt4 = range(7)


class QuantFormat(enum.Enum):
    """The ways in which that quantizer writes a model."""

    QOperator, QDQ = range(2)


class QuantizationMode(enum.Enum):
    """The families of operators that it can use."""

    IntegerOps, QLinearOps = range(2)


class CalibrationMethod(enum.Enum):
    """The ways in which it chooses scales."""

    MinMax, Entropy, Percentile, Distribution = range(4)


class _MissingTool(type):
    """The type of a class or function that can be imported and derived from, but not used."""

    def __call__(cls, *args: Any, **keywords: Any) -> NoReturn:
        raise cls._error()

    def __getattr__(cls, name: str) -> NoReturn:
        raise errors.also(cls._error(), AttributeError)

    def _error(cls) -> UnsupportedError:
        return UnsupportedError(
            f"{cls.__name__} needs ONNX Runtime's tools for changing models, which flowengine "
            "lacks: prepare the model in a process that has onnxruntime and does not call install()"
        )


@cache
def _missing_tool(name: str) -> type:
    return _MissingTool(name, (), {})


def _tools(*missing: str, **present: Any) -> Callable[[], Names]:
    return lambda: {name: _missing_tool(name) for name in missing} | present


def _from(module: str, *names: str) -> Names:
    """Those names, or else all that the module lists, except for flowengine's own `install`."""
    found = importlib.import_module(module)
    return {name: getattr(found, name) for name in names or found.__all__ if name != "install"}


def _interface() -> Names:
    names = _from(_COMPAT)
    return {**names, "__all__": list(names), "__version__": VERSION, "__file__": __file__}


def _native() -> Names:
    names = _from(_COMPAT) | _from(errors.__name__)
    names["SessionIOBinding"] = names.pop("IOBinding")
    del names["preload_dlls"]
    return names


_KINDS = {kind.__name__: kind for kind in (QuantType, QuantFormat, QuantizationMode)}
_CALIBRATION = "CalibraterBase", "CalibrationDataReader", "create_calibrator"
_QUANTIZING = "quantize", "quantize_dynamic", "quantize_static", "quant_pre_process", "QDQQuantizer"

_SUBMODULES: dict[str, Callable[[], Names]] = {
    "capi": dict,
    "capi._pybind_state": _native,
    "capi.build_and_package_info": lambda: {"package_name": PACKAGE, "__version__": VERSION},
    "capi.onnxruntime_inference_collection": partial(
        _from, _COMPAT, "InferenceSession", "IOBinding", "OrtValue"
    ),
    "capi.onnxruntime_pybind11_state": _native,
    "quantization": _tools(
        *_CALIBRATION, *_QUANTIZING, **_KINDS, CalibrationMethod=CalibrationMethod
    ),
    "quantization.calibrate": _tools(*_CALIBRATION, CalibrationMethod=CalibrationMethod),
    "quantization.onnx_quantizer": _tools("ONNXQuantizer"),
    "quantization.qdq_quantizer": _tools("QDQQuantizer"),
    "quantization.quant_utils": _tools(**_KINDS),
    # The operators that can be quantized, of which there are none.
    "quantization.registry": _tools(IntegerOpsRegistry={}, QDQRegistry={}, QLinearOpsRegistry={}),
    "transformers": dict,
    "transformers.fusion_options": _tools("FusionOptions"),
    "transformers.io_binding_helper": partial(_from, f"{_COMPAT}.type_helper"),
    "transformers.onnx_model": _tools("OnnxModel"),
    "transformers.onnx_model_bert": _tools("BertOnnxModel"),
    "transformers.optimizer": _tools("optimize_model"),
}
MODULES = {PACKAGE: _interface} | {f"{PACKAGE}.{name}": fill for name, fill in _SUBMODULES.items()}


@cache
def capi() -> SimpleNamespace:
    """`onnxruntime.capi` and its modules, for a program that has changed only its import."""
    fills = {name[5:]: fill for name, fill in _SUBMODULES.items() if name.startswith("capi.")}
    return SimpleNamespace(**{name: SimpleNamespace(**fill()) for name, fill in fills.items()})
