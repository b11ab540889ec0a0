"""The server's HTTP routes, as a Starlette application.

`http_connections.py` cancels a handler whose client has left, and that stops its run.
"""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
import prometheus_client
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from flowengine.ops.errors import InputError
from flowengine.serving import http_bodies
from flowengine.serving.errors import EXPECTED, Refusal, message_of, status_of
from flowengine.serving.http_bodies import JSON_LENGTH
from flowengine.serving.limits import PIECE
from flowengine.serving.protocol import ModelCodec
from flowengine.serving.sequences import Client
from flowengine.serving.service import NO_DEVICE, Service

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[ASGIApp]]

_QUICK_JSON = 16384  # bytes that take less time to convert than a hand-off to a thread
_ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


def make_app(service: Service) -> Starlette:
    endpoints = _Endpoints(service)

    def guarded(path: str, endpoint: Endpoint, method: str = "GET") -> Route:
        async def check(request: Request) -> ASGIApp:
            service.authorise(request.headers.get("Authorization", ""))
            return await endpoint(request)

        return Route(path, check, methods=[method])

    routes = []
    if "stats" not in service.metrics.statistics:  # or else that path is a model's metadata
        routes.append(guarded("/v2/models/stats", endpoints.statistics))
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            guarded(f"{model}/infer", endpoints.infer, "POST"),
            guarded(model, endpoints.model_metadata),
            guarded(f"{model}/ready", endpoints.model_ready),
            guarded(f"{model}/config", endpoints.configuration),
            guarded(f"{model}/stats", endpoints.statistics),
        ]
    routes += [
        Route("/v2/health/live", endpoints.live),
        Route("/v2/health/ready", endpoints.ready),
        *(guarded(path, endpoints.metadata) for path in ("/v2", "/v2/")),
        guarded("/v2/repository/index", endpoints.index, "POST"),
        guarded("/metrics", endpoints.metrics),
    ]
    kinds = [HTTPException, Exception, *EXPECTED]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _explain))
    app.router.redirect_slashes = False
    return app


class _IndexRequest(msgspec.Struct):
    """The body of a request for the repository index."""

    ready: bool = False


class _Endpoints:
    """The handlers of the routes. Each turns a request into a call of the service."""

    def __init__(self, service: Service) -> None:
        self._service, self._converter = service, trio.CapacityLimiter(1)

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        """It needs no token, so it names no model."""
        return _readiness(self._service.is_ready())

    async def metadata(self, request: Request) -> Response:
        return JSONResponse(self._service.metadata())

    async def model_ready(self, request: Request) -> Response:
        codec = self._find(request)
        return _readiness(self._service.is_ready(codec), name=codec.name)

    async def model_metadata(self, request: Request) -> Response:
        return JSONResponse(self._find(request).metadata())

    async def configuration(self, request: Request) -> Response:
        return JSONResponse(self._service.configuration(self._find(request)))

    async def statistics(self, request: Request) -> Response:
        codec = self._find(request) if request.path_params else None
        return JSONResponse(self._service.statistics(codec))

    async def index(self, request: Request) -> Response:
        def check(size: int) -> None:
            if size > PIECE:
                problem = f"a request for the index may have at most {PIECE} bytes"
                raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)

        try:
            body = await self._read(request, check)
            asked = msgspec.json.decode(body or b"{}", type=_IndexRequest)
        except (RecursionError, ValueError, msgspec.DecodeError) as error:
            raise InputError(f"the body is not a request for the index in JSON: {error}") from None
        return JSONResponse(self._service.index(asked.ready))

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def infer(self, request: Request) -> ASGIApp:
        codec, admission = self._find(request), self._service.admission
        with self._service.metrics.recording(codec.name):
            json_length = _count(request, JSON_LENGTH)
            body = await self._read(request, partial(self._check_size, json_length))
            if (json_length or 0) > len(body):
                raise InputError(f"{JSON_LENGTH} exceeds the body")
            json_length = len(body) if json_length is None else json_length
            with admission.body_bytes.holding(len(body)), admission.queued():
                client = Client(request.state.connection)
                return partial(self._send, await self._answer(codec, body, json_length, client))

    async def _read(self, request: Request, check: Callable[[int], None]) -> bytes:
        """The whole body. `check` sees its declared size, and then its size as it arrives."""
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "send the body uncompressed")
        check(_count(request, "Content-Length") or 0)
        held, patience = self._service.admission.body_bytes, self._service.limits.patience
        chunks, size = [], 0
        try:
            with trio.move_on_after(patience) as wait:
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    held.add(len(chunk))
                    check(size)
                    if size % PIECE < len(chunk):
                        wait.relative_deadline = patience
        finally:
            held.add(-size)
        if wait.cancelled_caught:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the body stopped arriving")
        return b"".join(chunks)

    def _check_size(self, json_length: int | None, size: int) -> None:
        limits = self._service.limits
        json_length = size if json_length is None else min(size, json_length)
        if size <= limits.body and json_length > limits.json:
            rule = f"a body may have at most {limits.json} bytes of JSON"
            advice = "send large tensors as binary data"
            raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{rule}: {advice}")
        self._service.admission.check_request(size)

    async def _answer(
        self, codec: ModelCodec, body: bytes, json_length: int, client: Client
    ) -> Response:
        asked = await self._convert(json_length, http_bodies.decode, codec, body, json_length)
        outputs = await self._service.infer(codec, asked, client)
        as_json, _ = asked.answer_bytes(outputs)
        head, *tails = await self._convert(as_json, http_bodies.encode, codec, asked, outputs)
        if not tails:
            return Response(head, media_type="application/json")
        headers = {JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"}
        return Response(b"".join([head, *tails]), headers=headers)

    async def _send(self, response: Response, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admission.unsent_bytes.holding(len(response.body)):
            await response(scope, receive, send)

    async def _convert(self, json_bytes: int, function: Callable[..., T], *arguments: Any) -> T:
        """Decodes or encodes a body, on a worker thread if it has much JSON.

        Those run one at a time, since each holds the GIL, and many times its JSON's size in memory.
        """
        if json_bytes <= _QUICK_JSON:
            return function(*arguments)
        return await trio.to_thread.run_sync(function, *arguments, limiter=self._converter)

    def _find(self, request: Request) -> ModelCodec:
        return self._service.find(**request.path_params)


def _count(request: Request, header: str) -> int | None:
    text = request.headers.get(header)
    if text is not None and not (text.isdecimal() and len(text) < 20):
        raise InputError(f"{header} must be a number of bytes")
    return None if text is None else int(text)


def _readiness(is_ready: bool, **about: str) -> Response:
    if is_ready:
        return JSONResponse({**about, "ready": True})
    content = {**about, "ready": False, "error": NO_DEVICE}
    return JSONResponse(content, HTTPStatus.SERVICE_UNAVAILABLE)


async def _explain(request: Request, error: Exception) -> Response:
    """Turns an exception into the protocol's JSON error response."""
    if isinstance(error, HTTPException):  # the router's own
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status, message = status_of(error), message_of(error)
        headers = _ERROR_HEADERS.get(status)
    return Response(json.dumps({"error": message}), status, headers, "application/json")
