"""The errors that devices raise."""

from flowengine.ops.errors import FlowError


class DeviceError(FlowError):
    """A device is missing, or its driver reported a failure."""


class OutOfMemoryError(FlowError):
    """A device could not provide the memory that a model or request needs."""
