"""Runs the server: loads the models, listens, serves, and drains on a signal."""

import ipaddress
import signal
from collections.abc import Awaitable, Callable, Mapping

import trio

from flowengine.async_engine import AsyncEngine, AsyncModel
from flowengine.ops.errors import InputError
from flowengine.serving.app import make_app
from flowengine.serving.connections import serve_connections
from flowengine.serving.intake import Limits

TOKEN_VARIABLE = "FLOWENGINE_SERVE_TOKEN"


async def serve(
    engine: AsyncEngine,
    load: Callable[[], Awaitable[Mapping[str, AsyncModel]]],
    address: tuple[str, int],
    limits: Limits,
    token: str | None,
    say: Callable[[str], None],
) -> None:
    """Serves until SIGTERM or SIGINT. A second signal stops it without finishing its requests.

    It listens only once every model is loaded, so any client that can connect finds it ready.
    """
    async with engine:
        models = await load()
        devices = [engine.device(device.name) for device in engine._runtime.named]
        app = make_app(models, devices, limits, token)
        listeners = await _listen(*address)
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            for listener in listeners:
                host, port = listener.socket.getsockname()[:2]
                if not token and not ipaddress.ip_address(host).is_loopback:
                    say(f"Anyone who can reach {host} may run the models: set {TOKEN_VARIABLE}.")
                place = f"[{host}]" if ":" in host else host
                say(f"Serving {', '.join(models)} on http://{place}:{port}")

            async def stopped() -> None:
                await anext(signals)
                nursery.start_soon(stop_at_once)

            async def stop_at_once() -> None:
                await anext(signals)
                nursery.cancel_scope.cancel()

            async with trio.open_nursery() as nursery:
                await serve_connections(app, listeners, limits, stopped)
                nursery.cancel_scope.cancel()


async def _listen(host: str, port: int) -> list[trio.SocketListener]:
    try:
        return await trio.open_tcp_listeners(port, host=host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
