"""The server's HTTP endpoints, as a Starlette application."""

import importlib.metadata
import json
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import outcome
import prometheus_client
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from flowengine.async_engine import AsyncModel
from flowengine.devices.errors import DeviceLostError, OutOfMemoryError
from flowengine.devices.tensors.handle import DeviceHandle
from flowengine.ops.errors import FlowError, InputError, UnsupportedError
from flowengine.serving.intake import Intake, Limits
from flowengine.serving.metrics import Metrics
from flowengine.serving.protocol import JSON_LENGTH, ModelCodec

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[ASGIApp]]

_GONE = 499  # nginx's status for a client that has disconnected. Only the metrics see it.
_STATUSES: dict[type[Exception], int] = {
    InputError: HTTPStatus.BAD_REQUEST,
    UnsupportedError: HTTPStatus.BAD_REQUEST,
    OutOfMemoryError: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    DeviceLostError: HTTPStatus.SERVICE_UNAVAILABLE,
    ClientDisconnect: _GONE,
    TimeoutError: HTTPStatus.GATEWAY_TIMEOUT,
    FlowError: HTTPStatus.INTERNAL_SERVER_ERROR,
}
_QUICK_JSON = 16384  # bytes that take less time to convert than a hand-off to a thread


def make_app(
    models: Mapping[str, AsyncModel],
    devices: Sequence[DeviceHandle],
    limits: Limits,
    token: str | None,
) -> Starlette:
    service = _Service(models, devices, limits)
    guarded = partial(_guarded, token)
    routes = [
        Route("/v2/health/live", _constant({"live": True})),
        Route("/v2/health/ready", service.confirm_all),
        *(Route(path, guarded(_constant(_server_metadata()))) for path in ("/v2", "/v2/")),
        Route("/metrics", guarded(service.report)),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(model, guarded(service.describe)),
            Route(f"{model}/ready", guarded(service.confirm)),
            Route(f"{model}/infer", guarded(service.infer), methods=["POST"]),
        ]
    kinds = [HTTPException, Exception, *_STATUSES]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _explain))
    app.router.redirect_slashes = False
    return app


class _Service:
    """The handlers for the model and metrics endpoints, and the state that they share."""

    def __init__(
        self, models: Mapping[str, AsyncModel], devices: Sequence[DeviceHandle], limits: Limits
    ) -> None:
        self._models, self._converter = models, trio.CapacityLimiter(1)
        self._codecs = {n: ModelCodec(n, each.inputs, each.outputs) for n, each in models.items()}
        self._intake = Intake(limits)
        self._metrics = Metrics(self._intake, devices)

    async def describe(self, request: Request) -> Response:
        return JSONResponse(self._find(request).metadata())

    async def confirm(self, request: Request) -> Response:
        name = self._find(request).name
        return _readiness(self._models[name].has_devices, name=name)

    async def confirm_all(self, request: Request) -> Response:
        """It needs no token, so it names no model."""
        return _readiness(all(model.has_devices for model in self._models.values()))

    async def report(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def infer(self, request: Request) -> ASGIApp:
        codec, start, status = self._find(request), trio.current_time(), _GONE
        try:
            async with self._intake.admit(request) as (body, json_length):
                answer = partial(self._answer, codec, body, json_length)
                response = await _while_connected(request, answer)
            status = response.status_code
            return partial(self._send, response)
        except Exception as error:
            status = _status_of(error)
            raise
        finally:
            self._metrics.record(codec.name, status, trio.current_time() - start)

    async def _send(self, response: Response, scope: Scope, receive: Receive, send: Send) -> None:
        with self._intake.sending(len(response.body)):
            await response(scope, receive, send)

    async def _answer(self, codec: ModelCodec, body: bytes, json_length: int) -> Response:
        asked = await self._convert(json_length, codec.decode, body, json_length)
        model = self._models[codec.name]
        outputs = await model.run(asked.inputs, priority=asked.priority, timeout=asked.timeout)
        as_json, as_binary = asked.answer_bytes(outputs)
        self._intake.check_answer(as_json, as_binary)
        head, *tails = await self._convert(as_json, codec.encode, asked, outputs)
        if not tails:
            return Response(head, media_type="application/json")
        headers = {JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
        return Response(b"".join([head, *tails]), headers=headers)

    async def _convert(self, json_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Decodes or encodes a body, on a worker thread if it has much JSON.

        Those run one at a time, since each holds the GIL, and many times its JSON's size in memory.
        """
        if json_bytes <= _QUICK_JSON:
            return function(*arguments)
        return await trio.to_thread.run_sync(function, *arguments, limiter=self._converter)

    def _find(self, request: Request) -> ModelCodec:
        name, version = request.path_params["name"], request.path_params.get("version", "1")
        if name not in self._codecs:
            problem = f"there is no model {name!r}: the models are {list(self._codecs)}"
            raise HTTPException(HTTPStatus.NOT_FOUND, problem)
        if version != "1":
            raise HTTPException(HTTPStatus.NOT_FOUND, f"{name!r} has only version 1")
        return self._codecs[name]


async def _while_connected(request: Request, work: Callable[[], Awaitable[T]]) -> T:
    """Runs `work`, and cancels it if the client disconnects.

    The body must have been read already, so that the only message left to receive is the
    disconnect.
    """

    async def watch() -> None:
        await request.receive()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        result = await outcome.acapture(work)  # so that no exception group forms round an error
        is_gone = nursery.cancel_scope.cancel_called
        nursery.cancel_scope.cancel()
    if is_gone:
        raise ClientDisconnect
    return result.unwrap()


def _guarded(token: str | None, endpoint: Endpoint) -> Endpoint:
    """Wraps an endpoint so that it requires the bearer token, if the server has one."""

    async def check(request: Request) -> ASGIApp:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.encode("latin-1"), (token or "").encode())
        if token and not (is_right and scheme.lower() == "bearer"):
            problem = "send the server's token as 'Authorization: Bearer TOKEN'"
            raise HTTPException(HTTPStatus.UNAUTHORIZED, problem, {"WWW-Authenticate": "Bearer"})
        return await endpoint(request)

    return check


def _readiness(is_ready: bool, **about: str) -> Response:
    if is_ready:
        return JSONResponse({**about, "ready": True})
    content = {**about, "ready": False, "error": "a model has no working device left"}
    return JSONResponse(content, HTTPStatus.SERVICE_UNAVAILABLE)


def _constant(content: Mapping[str, object]) -> Endpoint:
    async def answer(request: Request) -> Response:
        return JSONResponse(content)

    return answer


def _server_metadata() -> dict[str, object]:
    version = importlib.metadata.version("flowengine")
    return {"name": "flowengine", "version": version, "extensions": ["binary_tensor_data"]}


def _status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    known = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return next(known, HTTPStatus.INTERNAL_SERVER_ERROR)


async def _explain(request: Request, error: Exception) -> Response:
    """Turns an exception into the protocol's JSON error response."""
    message, headers = "an internal error: see the server's log", None
    if isinstance(error, HTTPException):
        message, headers = error.detail, error.headers
    elif isinstance(error, tuple(_STATUSES)):
        message = str(error)
    return Response(json.dumps({"error": message}), _status_of(error), headers, "application/json")
