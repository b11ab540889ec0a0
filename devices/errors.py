"""The errors that devices raise."""

from flowengine.ops.errors import FlowError, InputError


class DeviceError(FlowError):
    """A device is missing, or its driver reported a failure."""


class OutOfMemoryError(DeviceError):
    """A device could not provide the memory that a model, request or handle needs."""


class DeviceLostError(DeviceError):
    """A device has stopped working for good, and the work was running on it or needs it."""


class HandleError(InputError):
    """A tensor handle, or memory of the caller's, cannot be used in the way that was asked."""


class ClosedError(FlowError):
    """The engine or model was closed before the work could finish."""


def engine_closed() -> ClosedError:
    return ClosedError("the engine is closed")
