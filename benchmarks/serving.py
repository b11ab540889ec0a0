"""Loads `flowengine serve` with ResNet-50 from 64 loopback connections, beside a local stream.

The client is Triton's, with binary tensors, and shares the machine's cores with the server. Every
answer is checked against ONNX Runtime's for that very picture.
"""

import argparse
import statistics
from collections import deque
from functools import partial

import numpy as np
import tritonclient.http as triton

import flowengine as fe
from benchmarks import models
from benchmarks.timing import timed
from tests.support.nets import assert_matches, peer
from tests.support.serving import serving

CONNECTIONS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--requests", type=int, default=256, help="in each round")
    options, path = parser.parse_args(), models.resnet50()
    random = np.random.default_rng(0)
    feeds = [{"pixel_values": x} for x in random.standard_normal((67, 1, 3, 224, 224), np.float32)]
    expected = [peer(path, feed) for feed in feeds]
    order = [number % len(feeds) for number in range(options.requests)]

    def remote(client: triton.InferenceServerClient) -> None:
        def send(number: int) -> triton.InferAsyncRequest:
            tensor = triton.InferInput("pixel_values", [1, 3, 224, 224], "FP32")
            tensor.set_data_from_numpy(feeds[number]["pixel_values"])
            return client.async_infer("resnet50", [tensor])

        for number, pending in [(number, send(number)) for number in order]:
            result, wanted = pending.get_result(), expected[number]
            assert_matches({name: result.as_numpy(name) for name in wanted}, wanted, 1e-4)

    with fe.Engine() as engine, serving(f"resnet50={path}") as server:
        model, ratios = engine.load(path), []
        client = triton.InferenceServerClient(server.url, concurrency=CONNECTIONS)
        remote(client)
        for _ in range(options.rounds):
            local = timed(lambda: deque(model.stream(feeds[number] for number in order), 0))
            served = timed(partial(remote, client))
            ratios.append(local / served)
            resident = server.metric("process_resident_memory_bytes") / 1e6
            print(
                f"stream {len(order) / local:.1f}/s, server {len(order) / served:.1f}/s, "
                f"{resident:.0f} MB resident, {server.metric('process_open_fds'):.0f} open files"
            )
        answered = server.metric("flowengine_requests_total", model="resnet50", status="200")
    print(f"{answered:.0f} right answers to {len(order) * (options.rounds + 1)} requests")
    print(f"Server over stream: {statistics.median(ratios):.2f}, at least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
