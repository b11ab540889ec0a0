"""The protocol's gRPC form, on grpcio's asyncio server.

Its event loop has a thread of its own, and calls the service directly, so a request never passes
through trio. When a client leaves or its deadline passes, grpcio cancels the call's task, and that
stops the run.

Every method is registered as taking a stream of messages, which is the same on the wire. A handler
thus starts before its message is read, so that it can refuse it unread, or stop waiting for it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any, TypeAlias

import grpc

from flowengine.ops.errors import InputError
from flowengine.schedulers.execution.awaiting import ungrouped
from flowengine.serving import grpc_messages
from flowengine.serving.errors import EXPECTED, Refusal, message_of, status_of
from flowengine.serving.grpc_schema import MESSAGES, SERVICE
from flowengine.serving.limits import Limits
from flowengine.serving.sequences import Client
from flowengine.serving.service import Service

Call: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_log = logging.getLogger("flowengine.serve")
_CODES: dict[int, grpc.StatusCode] = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.REQUEST_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    HTTPStatus.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.INTERNAL_SERVER_ERROR: grpc.StatusCode.INTERNAL,
    HTTPStatus.NOT_IMPLEMENTED: grpc.StatusCode.UNIMPLEMENTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_NEEDS_NO_TOKEN = ("ServerLive", "ServerReady")
_STREAM_WINDOW = 32  # a stream's requests that are read and not yet answered: a lock-step group
# Triton may answer one request on a stream several times, so clients wait for this mark.
_FINAL_RESPONSE = {"parameters": [{"key": "triton_final_response", "value": {"bool_param": True}}]}
_LONGEST_DETAILS = 600  # characters. They travel escaped in a header, which clients limit to 8 KiB.
_LARGEST_OPTION = 2**31 - 1


class GrpcServer:
    """Listens for gRPC. Call its methods in one asyncio loop."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def start(self, hosts: Sequence[str], port: int) -> list[int]:
        """Returns the port that it has on each host."""
        self._methods, self._earlier_tasks = Methods(self._service), asyncio.all_tasks()
        self._server = grpc.aio.server(
            handlers=[self._methods], options=_options(self._service.limits)
        )
        ports = []
        for host in hosts:
            try:
                ports.append(self._server.add_insecure_port(f"{host}:{port}"))
            except RuntimeError:
                problem = f"cannot listen for gRPC on {host}, port {port}"
                raise InputError(f"{problem}: it is in use, or not allowed") from None
        await self._server.start()
        return ports

    async def stop(self, drain: float) -> None:
        """Closes the port, and cancels the calls that are left after `drain` seconds."""
        self._methods.stopping.set()
        await self._server.stop(drain)

    async def close(self) -> None:
        """Stops at once, and waits for the calls' tasks, which grpcio leaves running."""
        await self.stop(0)
        if tasks := asyncio.all_tasks() - self._earlier_tasks - {asyncio.current_task()}:
            await asyncio.wait(tasks)


def _options(limits: Limits) -> list[tuple[str, int]]:
    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently share the port
        "grpc.max_receive_message_length": limits.body,
        "grpc.compression_enabled_algorithms_bitset": 1 << grpc.Compression.NoCompression,
        "grpc.max_connection_idle_ms": limits.keep_alive * 1000,
        # Pings find a client that has frozen or vanished during a call.
        "grpc.keepalive_time_ms": limits.keep_alive * 1000,
        "grpc.keepalive_timeout_ms": limits.patience * 1000,
        "grpc.http2.ping_timeout_ms": limits.patience * 1000,
    }
    return [(name, int(min(value, _LARGEST_OPTION))) for name, value in options.items()]


class Methods(grpc.GenericRpcHandler):
    """The handlers of the calls. Each turns a message into a call of the service."""

    def __init__(self, service: Service) -> None:
        self.stopping, self._service = asyncio.Event(), service
        find = service.find
        descriptions: dict[str, Callable[[Any], dict[str, Any]]] = {
            "ServerLive": lambda _: {"live": True},
            "ServerReady": lambda _: {"ready": service.is_ready()},
            "ServerMetadata": lambda _: service.metadata(),
            "ModelReady": self._model_ready,
            "ModelMetadata": lambda m: find(m.name, m.version).metadata(),
            "ModelConfig": lambda m: {"config": service.configuration(find(m.name, m.version))},
            "ModelStatistics": lambda m: service.statistics(
                find(m.name, m.version) if m.name else None
            ),
            "RepositoryIndex": lambda m: {"models": service.index(m.ready)},
        }
        self.handlers: dict[str, Callable[[Call], Awaitable[bytes | None]]] = {
            "ModelInfer": self._infer,
            "ModelStreamInfer": self._stream,
            **{name: partial(self._describe, name, each) for name, each in descriptions.items()},
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """grpcio asks this for the handler of each call."""
        name = handler_call_details.method.removeprefix(f"/{SERVICE}/")
        authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")

        async def handle(_: object, call: Call) -> bytes | None:
            try:
                if name not in _NEEDS_NO_TOKEN:
                    self._service.authorise(str(authorization))
                if name not in self.handlers:
                    problem = f"{name} is not supported: the server has {', '.join(self.handlers)}"
                    raise Refusal(HTTPStatus.NOT_IMPLEMENTED, problem)
                return await self.handlers[name](call)
            except grpc.aio.BaseError:  # a write to a client that has gone
                pass
            except Exception as error:
                call.set_code(_CODES[status_of(error)])
                call.set_details(_explained(error)[:_LONGEST_DETAILS])
            return None

        if name == "ModelStreamInfer":
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.stream_unary_rpc_method_handler(handle)

    def _model_ready(self, message: Any) -> dict[str, Any]:
        """As in Triton, a model that does not exist is just not ready."""
        with suppress(Refusal):
            codec = self._service.find(message.name, message.version)
            return {"ready": self._service.is_ready(codec)}
        return {"ready": False}

    async def _describe(
        self, name: str, describe: Callable[[Any], dict[str, Any]], call: Call
    ) -> bytes:
        message = grpc_messages.parse(f"{name}Request", await self._read_one(call))
        answer: bytes = MESSAGES[f"{name}Response"](**describe(message)).SerializeToString()
        return answer

    async def _infer(self, call: Call) -> bytes:
        response, unsent = MESSAGES["ModelInferResponse"](), self._service.admission.unsent_bytes
        await self._answer(await self._read_one(call), Client(call.peer()), response)
        answer: bytes = response.SerializeToString()
        unsent.add(size := len(answer))
        call.add_done_callback(lambda _: unsent.add(-size))  # type: ignore[arg-type]
        return answer

    async def _read_one(self, call: Call) -> bytes:
        try:
            async with asyncio.timeout(self._service.limits.patience):
                data = await call.read()
        except TimeoutError:
            raise Refusal(
                HTTPStatus.REQUEST_TIMEOUT, "the message did not arrive in time"
            ) from None
        if not isinstance(data, bytes):
            raise InputError("the call has no message")
        return data

    async def _answer(self, data: bytes, client: Client, response: Any) -> None:
        """Fills in a ModelInferResponse. It has the request's id even if this then fails."""
        service, admission, size = self._service, self._service.admission, len(data)
        message = grpc_messages.parse("ModelInferRequest", data)
        response.id, response.model_name = message.id, message.model_name
        codec = service.find(message.model_name, message.model_version)
        with service.metrics.recording(codec.name), admission.body_bytes.holding(size):
            admission.check_request(size)
            with admission.queued():
                asked = grpc_messages.decode(codec, message)
                del data, message  # each is a copy of the inputs
                grpc_messages.encode(asked, await service.infer(codec, asked, client), response)

    async def _stream(self, call: Call) -> None:
        """Runs a stream's requests side by side, and answers them in order, as Triton does.

        It reads only so far ahead, and not at all while the queue is half full. Clients that send
        whole recordings at once are thus slowed down, and do not overflow the queue.
        """
        client, admission = Client(call.peer(), object()), self._service.admission
        window, unsent = asyncio.Semaphore(_STREAM_WINDOW), admission.unsent_bytes
        answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        held = 0  # bytes of answers that have not been sent

        async def answer(data: bytes) -> bytes:
            nonlocal held
            response = MESSAGES["ModelStreamInferResponse"](infer_response=_FINAL_RESPONSE)
            try:
                await self._answer(data, client, response.infer_response)
            except Exception as error:
                response.error_message = _explained(error)
            encoded: bytes = response.SerializeToString()
            held += len(encoded)
            unsent.add(len(encoded))
            return encoded

        async def read() -> None:
            while await window.acquire() and isinstance(data := await call.read(), bytes):
                answers.put_nowait(task := tasks.create_task(answer(data)))
                if 2 * (admission.requests.total + 1) >= self._service.limits.queue:
                    await asyncio.wait([task])

        async def stop_reading() -> None:
            await self.stopping.wait()
            reader.cancel()

        try:
            with ungrouped():
                async with asyncio.TaskGroup() as tasks:
                    reader, watcher = tasks.create_task(read()), tasks.create_task(stop_reading())
                    reader.add_done_callback(lambda _: answers.put_nowait(None))
                    while next_answer := await answers.get():
                        await call.write(encoded := await next_answer)
                        held -= len(encoded)
                        unsent.add(-len(encoded))
                        window.release()
                    watcher.cancel()
        finally:
            unsent.add(-held)
            self._service.sequences.end_stream(client.stream)
        if reader.cancelled():
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the server is stopping")


def _explained(error: Exception) -> str:
    if not isinstance(error, EXPECTED):
        _log.error("a gRPC request failed", exc_info=error)
    return message_of(error)
