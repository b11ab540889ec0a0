"""How much of the engine's speed `flowengine serve` delivers, over HTTP and over gRPC.

On ResNet-50 it compares 64 clients with a local stream. On MiniLM it compares 64 clients with one,
for sentences of 5 to 20 tokens. Each client has a loopback connection of its own, and sends its
next request when the last is answered.

The clients share the cores with the server, so they do as little as they can: Triton's library
encodes the requests beforehand and decodes the answers afterwards. Every answer is checked against
ONNX Runtime's for that very input.
"""

import argparse
import asyncio
import re
import statistics
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

import flowengine as fe
from benchmarks import models, peers
from benchmarks.cases import TOLERANCE
from benchmarks.timing import PAUSE, timed
from tests.support.nets import assert_matches
from tests.support.serving import Server, serving

CLIENTS = 64
Ask = Callable[[bytes], Awaitable[Any]]


class Http:
    """A minimal client of the HTTP form, with binary tensors."""

    name = "HTTP"

    def encode(self, feed: peers.Arrays) -> bytes:
        make = tritonclient.http.InferInput
        inputs = [
            make(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for name, x in feed.items()
        ]
        body, length = tritonclient.http.InferenceServerClient.generate_request_body(inputs)
        head = "POST /v2/models/model/infer HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Length: {len(body)}\r\nInference-Header-Content-Length: {length}\r\n\r\n"
        return head.encode() + body

    async def connect(self, server: Server, stack: AsyncExitStack) -> Ask:
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        stack.callback(writer.close)

        async def ask(request: bytes) -> tuple[bytes, bytes]:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
            return head, await reader.readexactly(_header(head, b"content-length"))

        return ask

    def decode(self, answer: tuple[bytes, bytes]) -> Any:
        head, body = answer
        length = _header(head, b"inference-header-content-length")
        return tritonclient.http.InferResult.from_response_body(body, header_length=length)


def _header(head: bytes, name: bytes) -> int:
    if not (match := re.search(rb"(?i)\n" + name + rb": (\d+)", head)):
        raise SystemExit(f"the server answered {head!r}")
    return int(match[1])


class Grpc:
    """A minimal client of the gRPC form, with raw contents."""

    name = "gRPC"

    def encode(self, feed: peers.Arrays) -> bytes:
        request = service_pb2.ModelInferRequest(model_name="model")
        for name, x in feed.items():
            request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
            request.raw_input_contents.append(x.tobytes())
        return request.SerializeToString()

    async def connect(self, server: Server, stack: AsyncExitStack) -> Ask:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_retries", 0)]
        channel = await stack.enter_async_context(
            grpc.aio.insecure_channel(server.grpc_url, options)
        )
        await channel.channel_ready()
        return channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    def decode(self, answer: bytes) -> Any:
        return tritonclient.grpc.InferResult(service_pb2.ModelInferResponse.FromString(answer))


class Load:
    """Sends one model's inputs to a server in one form."""

    def __init__(
        self,
        server: Server,
        form: Http | Grpc,
        feeds: Sequence[peers.Arrays],
        expected: Sequence[peers.Arrays],
    ) -> None:
        self._server, self._form, self._expected = server, form, expected
        self._requests = [form.encode(feed) for feed in feeds]
        # Each turn's CPU seconds a request, in the server and in the clients, by number of clients.
        self.cpu: dict[int, list[tuple[float, float]]] = {}

    def seconds(self, clients: int, count: int) -> float:
        """For each request, when that many clients share `count` of them."""
        time.sleep(PAUSE)
        return asyncio.run(self._turn(clients, count))

    async def _turn(self, clients: int, count: int) -> float:
        answers, requests = [], self._requests

        async def client(ask: Ask, numbers: Iterator[int]) -> None:
            for number in numbers:
                answers.append((number, await ask(requests[number])))

        async with AsyncExitStack() as stack:
            connections = [await self._form.connect(self._server, stack) for _ in range(clients)]
            numbers = (number % len(requests) for number in range(count))
            before, start = self._cpu_seconds(), time.perf_counter()
            await asyncio.gather(*(client(ask, numbers) for ask in connections))
            seconds = time.perf_counter() - start
            self.cpu.setdefault(clients, []).append((self._cpu_seconds() - before) / count)
        for number, answer in answers:
            result, wanted = self._form.decode(answer), self._expected[number]
            assert_matches({name: result.as_numpy(name) for name in wanted}, wanted, TOLERANCE)
        return seconds / count

    def _cpu_seconds(self) -> Any:
        return np.array([self._server.metric("process_cpu_seconds_total"), time.process_time()])


def _loads(server: Server, path: Path, feeds: Sequence[peers.Arrays]) -> dict[str, Load]:
    expected = list(map(peers.onnx_runtime_at_any_shape(path, 1), feeds))
    return {form.name: Load(server, form, feeds, expected) for form in (Http(), Grpc())}


def _report(label: str, pairs: Sequence[tuple[float, float]], load: Load) -> None:
    """Each pair has a round's seconds a request: the baseline's, and those of 64 clients."""
    ratios = [baseline / crowd for baseline, crowd in pairs]
    baseline, crowd = 1 / np.median(pairs, axis=0)
    server, clients = 1e3 * np.median(load.cpu[CLIENTS], axis=0)
    print(
        f"{label}: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"{crowd:.1f}/s over {baseline:.1f}/s. "
        f"CPU ms a request: {server:.2f} in the server, {clients:.2f} in the clients",
        flush=True,
    )


def resnet50(rounds: int, count: int) -> None:
    path, random = models.resnet50(), np.random.default_rng(0)
    feeds = [{"pixel_values": x} for x in random.standard_normal((17, 1, 3, 224, 224), np.float32)]
    arguments = f"model={path}", "--devices=cpu"
    with fe.Engine(["cpu"]) as engine, serving(*arguments, grpc=True) as server:
        model, loads = engine.load(path), _loads(server, path, feeds)

        def local(count: int) -> float:
            time.sleep(PAUSE)
            items = (feeds[number % len(feeds)] for number in range(count))
            return timed(lambda: deque(model.stream(items), 0)) / count

        turns = [partial(load.seconds, CLIENTS) for load in loads.values()]
        turns.insert(1, local)  # so that it is next to both
        for turn in turns:
            turn(CLIENTS)
        http, stream, rpc = zip(
            *([turn(count) for turn in turns] for _ in range(rounds)), strict=True
        )
        for (name, load), served in zip(loads.items(), (http, rpc), strict=True):
            pairs = list(zip(stream, served, strict=True))
            _report(f"ResNet-50 by {name}, {CLIENTS} clients over a local stream", pairs, load)


def minilm(rounds: int, count: int) -> None:
    path, feeds = models.minilm(), [models.tokens(1, length) for length in range(5, 21)]
    with serving(f"model={path}", "--devices=cpu", grpc=True) as server:
        for name, load in _loads(server, path, feeds).items():
            load.seconds(CLIENTS, count // 4)
            pairs = [
                (load.seconds(1, count // 4), load.seconds(CLIENTS, count)) for _ in range(rounds)
            ]
            _report(f"MiniLM by {name}, {CLIENTS} clients over one", pairs, load)


def main() -> None:
    cases = {"resnet50": partial(resnet50, count=256), "minilm": partial(minilm, count=1280)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print("The ratio of the rates: the rounds' median, and their range")
    for name in options.models:
        cases[name](options.rounds)


if __name__ == "__main__":
    main()
