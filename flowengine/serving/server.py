"""Runs the server: loads the models, listens, serves, and drains on a signal."""

import ipaddress
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import trio
from anyio.from_thread import start_blocking_portal

from flowengine.async_engine import AsyncEngine, AsyncModel
from flowengine.ops.errors import InputError
from flowengine.serving.http_app import make_app
from flowengine.serving.http_connections import serve_connections
from flowengine.serving.limits import Limits
from flowengine.serving.service import Service

TOKEN_VARIABLE = "FLOWENGINE_SERVE_TOKEN"
_EXPIRY_PERIOD = 1.0  # seconds for which an expired sequence may keep its memory


async def serve(
    engine: AsyncEngine,
    load: Callable[[], Awaitable[Mapping[str, AsyncModel]]],
    address: tuple[str, int],
    limits: Limits,
    token: str | None,
    say: Callable[[str], None],
    grpc_port: int | None = None,
) -> None:
    """Serves until SIGTERM or SIGINT. A second signal stops it without finishing its requests.

    It listens only once every model is loaded, so any client that can connect finds it ready.
    """
    async with engine:
        models = await load()
        devices = [engine.device(device.name) for device in engine._runtime.named]
        service = Service(models, devices, limits, token)
        with (
            trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
            ExitStack() as stack,
        ):
            listeners = await _listen(*address)
            places = [stack.enter_context(each.socket).getsockname()[:2] for each in listeners]
            for host, _ in places:
                if not token and not ipaddress.ip_address(host).is_loopback:
                    say(f"Anyone who can reach {host} may run the models: set {TOKEN_VARIABLE}.")
            hosts = [f"[{host}]" if ":" in host else host for host, _ in places]
            urls = [f"http://{host}:{port}" for host, (_, port) in zip(hosts, places, strict=True)]
            drain_grpc = None
            if grpc_port is not None:
                ports, drain_grpc = _start_grpc(service, hosts, grpc_port, stack)
                urls += [f"grpc://{host}:{port}" for host, port in zip(hosts, ports, strict=True)]
            for url in urls:
                say(f"Serving {', '.join(models)} on {url}")

            stopping = trio.Event()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_expire_sequences, service)
                nursery.start_soon(_obey, signals, stopping, nursery.cancel_scope)
                async with trio.open_nursery() as transports:
                    app = make_app(service)
                    transports.start_soon(serve_connections, app, listeners, limits, stopping.wait)
                    await stopping.wait()
                    if drain_grpc:
                        await trio.to_thread.run_sync(drain_grpc, abandon_on_cancel=True)
                nursery.cancel_scope.cancel()


async def _listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None


def _start_grpc(
    service: Service, hosts: Sequence[str], port: int, stack: ExitStack
) -> tuple[list[int], Callable[[], None]]:
    """Serves gRPC until the stack closes. Returns its ports, and a blocking call that drains it."""
    from flowengine.serving.grpc_server import GrpcServer  # since HTTP alone needs no grpcio

    loop, server = stack.enter_context(start_blocking_portal("asyncio")), GrpcServer(service)
    ports = loop.call(server.start, hosts, port)
    stack.callback(loop.call, server.close)
    return ports, partial(loop.call, server.stop, service.limits.drain)


async def _obey(signals: AsyncIterator[int], stopping: trio.Event, life: trio.CancelScope) -> None:
    await anext(signals)
    stopping.set()
    await anext(signals)
    life.cancel()


async def _expire_sequences(service: Service) -> None:
    while True:
        await trio.sleep(min(_EXPIRY_PERIOD, service.limits.sequence_idle))
        service.sequences.expire()
