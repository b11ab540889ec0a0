"""The errors that scheduling raises."""

from flowengine.ops.errors import FlowError


class ClosedError(FlowError):
    """The engine or model was closed before the request could finish."""
