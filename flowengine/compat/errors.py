"""ONNX Runtime's exception classes, and errors that belong both to those and to flowengine's.

ONNX Runtime's class for an invalid node depends on which of its checks finds the fault. Where that
is so, an error here belongs to each class that ONNX Runtime might raise.
"""

import functools
from typing import Any, TypeAlias

from flowengine.devices.errors import DeviceError, OutOfMemoryError
from flowengine.ops.errors import FlowError, InputError, ModelError, UnsupportedError

__all__ = [
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelLoaded",
    "NoModel",
    "NoSuchFile",
    "NotFound",
    "NotImplemented",
    "RuntimeException",
]

Classes: TypeAlias = tuple[type[Exception], ...]


class Fail(FlowError):
    """A model could not be loaded, or one of its nodes could not run, or the run was terminated."""


class InvalidArgument(FlowError):
    """An input, a name or an option does not fit the model."""


class NoSuchFile(FlowError):
    """The model's file does not exist."""


class InvalidProtobuf(FlowError):
    """The file or the bytes are not an ONNX model."""


class InvalidGraph(FlowError):
    """The model's graph is not valid."""


class NotImplemented(FlowError):
    """The model needs an operator or a type that the engine lacks."""


class RuntimeException(FlowError):
    """A node could not run, or memory ran out."""


class EPFail(FlowError):
    """An execution provider's device is missing, or has failed."""


class EngineError(FlowError):
    """Programs may catch it, but no failure here corresponds to it."""


class ModelLoaded(FlowError):
    """Programs may catch it, but no failure here corresponds to it."""


class NoModel(FlowError):
    """Programs may catch it, but no failure here corresponds to it."""


class NotFound(FlowError):
    """Programs may catch it, but no failure here corresponds to it."""


def also(error: Exception, *classes: type[Exception]) -> Exception:
    """The same error, as an instance of these classes too."""
    made = _made((*classes, type(error)), error.args)
    vars(made).update(vars(error))
    return made.with_traceback(error.__traceback__)


def misuse(message: str) -> Exception:
    """For `OrtValue` and `IOBinding`, where ONNX Runtime raises Python's RuntimeError."""
    return also(InputError(message), RuntimeError)


def of_load(error: FlowError) -> Exception:
    """For a model that could not be loaded."""
    if isinstance(error, DeviceError):
        return _of_device(error)
    if isinstance(error, UnsupportedError):
        return also(error, NotImplemented, Fail, InvalidGraph)
    if not isinstance(error, ModelError):
        return also(error, InvalidArgument, Fail)
    if error.stage == "file":
        is_folder = isinstance(error.__context__, IsADirectoryError)
        return also(error, InvalidProtobuf if is_folder else NoSuchFile)
    if error.stage == "format":  # ONNX Runtime parses an empty file, and then finds no graph
        return also(error, InvalidProtobuf, InvalidArgument)
    return also(error, InvalidGraph, Fail, InvalidArgument)


def of_run(error: FlowError, fits_declarations: bool) -> Exception:
    """If the inputs fit what the model declares for them, it is a node that has failed."""
    if isinstance(error, Fail):  # it was terminated
        return error
    if isinstance(error, DeviceError):
        return _of_device(error)
    if isinstance(error, UnsupportedError):
        return also(error, NotImplemented, Fail)
    if not fits_declarations:
        return also(error, InvalidArgument)
    return also(error, Fail, InvalidArgument, RuntimeException)


def _of_device(error: DeviceError) -> Exception:
    if isinstance(error, OutOfMemoryError):
        return also(error, Fail, RuntimeException)
    return also(error, EPFail, Fail, RuntimeError)


def _made(bases: Classes, args: tuple[Any, ...]) -> Exception:
    return _combined(bases)(*args)  # type: ignore[arg-type]


@functools.cache
def _combined(bases: Classes) -> type[Exception]:
    """It has the first one's name. Its errors can be pickled, as a process pool needs."""
    members = {
        "__module__": __name__,
        "__reduce__": lambda self: (_made, (bases, self.args), vars(self)),
    }
    # A base that a later one already derives from must be left out, or no order would suit both.
    distinct = [a for n, a in enumerate(bases) if not any(issubclass(b, a) for b in bases[n + 1 :])]
    return type(bases[0].__name__, tuple(distinct), members)
