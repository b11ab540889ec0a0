"""How a request fails. Both transports and the metrics name each failure by its HTTP status."""

from http import HTTPStatus

from flowengine.devices.errors import DeviceLostError, OutOfMemoryError
from flowengine.ops.errors import FlowError, InputError, UnsupportedError


class Refusal(Exception):
    """The server's own reason not to answer a request, as opposed to an error of the engine's."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


_STATUSES: dict[type[Exception], int] = {
    InputError: HTTPStatus.BAD_REQUEST,
    UnsupportedError: HTTPStatus.BAD_REQUEST,
    OutOfMemoryError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    DeviceLostError: HTTPStatus.SERVICE_UNAVAILABLE,
    TimeoutError: HTTPStatus.GATEWAY_TIMEOUT,
    FlowError: HTTPStatus.INTERNAL_SERVER_ERROR,
}
# Any other exception is a fault of the server, and goes to its log.
EXPECTED: tuple[type[Exception], ...] = (Refusal, *_STATUSES)


def status_of(error: Exception) -> int:
    if isinstance(error, Refusal):
        return error.status
    known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(known, HTTPStatus.INTERNAL_SERVER_ERROR)


def message_of(error: Exception) -> str:
    """What the client is told."""
    return str(error) if isinstance(error, EXPECTED) else "an internal error: see the server's log"
