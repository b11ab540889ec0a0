"""What the scheduler gains from two devices, and how quickly it overtakes, stops and hands off.

`cpu` and PoCL get one core each. Every round measures every contender, and a figure is the median
of the rounds' ratios.
"""

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import anyio
import numpy as np
import trio

import flowengine as fe
from benchmarks import models
from benchmarks.timing import in_new_process, timed, turn
from flowengine import layers

DEVICES = ["cpu", "opencl"]
STREAM_SECONDS = 2.5
CLASSIFIERS = {"ResNet-50": models.resnet50, "MobileNetV2": models.mobilenet_v2}


def rate(model: fe.Model, inputs: Any) -> float:
    """Requests a second, over a whole stream, its start and its end included."""
    start = time.perf_counter()
    more = itertools.takewhile(
        lambda _: time.perf_counter() < start + STREAM_SECONDS, itertools.repeat(inputs)
    )
    return sum(1 for _ in model.stream(more)) / (time.perf_counter() - start)


def contenders(stack: ExitStack, source: Any, inputs: Any, policies: list[str]) -> dict[str, Any]:
    """The model on each device alone, and under each policy on both."""
    loaded = {}
    for name in DEVICES + policies:
        engine = stack.enter_context(fe.Engine([name] if name in DEVICES else DEVICES, threads=1))
        loaded[name] = engine.load(source, placement="ordered" if name in DEVICES else name)
        loaded[name].prepare({key: array.shape for key, array in inputs.items()})
        outputs = loaded[name].run(inputs)
        for key, expected in loaded["cpu"].run(inputs).items():
            np.testing.assert_allclose(outputs[key], expected, 0, 1e-4 * np.abs(expected).max())
    return loaded


def in_rounds(
    measure: Callable[[Any], float], loaded: Mapping[str, Any], rounds: int
) -> dict[str, Any]:
    figures = [[measure(model) for model in loaded.values()] for _ in range(rounds)]
    return dict(zip(loaded, np.transpose(figures), strict=True))


def best_alone(speeds: Mapping[str, Any]) -> Any:
    return max((speeds[name] for name in DEVICES), key=np.median)


def throughput(rounds: int) -> None:
    inputs = models.image()
    for name, fetch in CLASSIFIERS.items():
        with ExitStack() as stack:
            loaded = contenders(stack, fetch(), inputs, ["auto", "pipeline", "replicas"])
            rates = in_rounds(partial(rate, inputs=inputs), loaded, rounds)
            lone = {key: loaded[key] for key in (*DEVICES, "auto")}
            speeds = in_rounds(lambda model: 1 / turn(partial(model.run, inputs)), lone, rounds)
        alone = ", ".join(f"{np.median(rates[device]):.1f} on {device}" for device in DEVICES)
        print(f"{name}, streamed. Requests a second: {alone}")
        for policy in list(loaded)[2:]:
            of_sum = np.median(rates[policy] / (rates["cpu"] + rates["opencl"]))
            of_best = np.median(rates[policy] / best_alone(rates))
            print(f"  {policy:9} {of_sum:.2f} of their sum, {of_best:.2f} times the better one")
        ratio = np.median(speeds["auto"] / best_alone(speeds))
        print(f"  one at a time, auto has {ratio:.2f} of the better device's speed", flush=True)


def two_branches(depths: Mapping[str, int]) -> fe.Graph:
    graph, random = fe.Graph(), np.random.default_rng(0)
    x, ends = graph.input("x", (256, 512)), []
    for depth in depths.values():
        y = x
        for _ in range(depth):
            y = layers.tanh(y @ (random.standard_normal((512, 512), np.float32) / 20))
        ends.append(y)
    graph.output("y", layers.concat(ends, axis=1))
    return graph


def branches(rounds: int) -> None:
    inputs = {"x": np.random.default_rng(0).standard_normal((256, 512), np.float32)}

    def speeds(depths: Mapping[str, int], policies: list[str]) -> dict[str, Any]:
        with ExitStack() as stack:
            loaded = contenders(stack, two_branches(depths), inputs, policies)
            return in_rounds(lambda model: 1 / turn(partial(model.run, inputs)), loaded, rounds)

    first = {name: np.median(each) for name, each in speeds({"one": 4}, []).items()}
    depths = {name: max(round(24 * first[name] / sum(first.values())), 1) for name in DEVICES}
    found = speeds(depths, ["latency", "auto"])
    print(f"Branches of {depths['cpu']} and {depths['opencl']} products, against the better device")
    for policy in ("latency", "auto"):
        print(f"  {policy:9} {np.median(found[policy] / best_alone(found)):.2f}", flush=True)


def urgency(threads: int, rounds: int) -> None:
    inputs, random = models.image(), np.random.default_rng(0)
    with fe.Engine(["cpu"], threads=threads) as engine:
        heavy, light = engine.load(models.resnet50()), engine.load(models.mobilenet_v2())

        def slowest() -> tuple[float, float]:
            times = []
            for pause in random.uniform(0.01, 0.03, 60):
                time.sleep(pause)
                times.append(timed(partial(light.run, inputs, priority=1)))
            return float(np.percentile(times, 95)), statistics.median(times)

        pairs = []
        for _ in range(rounds):
            alone = slowest()
            with heavy.stream(itertools.repeat(inputs)) as stream:
                threading.Thread(target=lambda: all(stream)).start()
                pairs.append((*alone, *slowest()))
    slow_alone, usual_alone, slow, _ = np.transpose(pairs)
    print(
        f"Urgent MobileNetV2 behind ResNet-50, threads={threads}: 95th percentile "
        f"{1e3 * np.median(slow):.1f} ms, which is {np.median(slow / slow_alone):.2f} times "
        f"its own alone, and {np.median(slow / usual_alone):.2f} times its median alone",
        flush=True,
    )


async def cancelling(threads: int) -> None:
    inputs, delays = models.image(), []
    async with fe.AsyncEngine(["cpu"], threads=threads) as engine:
        model = await engine.load(models.resnet50())
        for after in np.random.default_rng(0).uniform(0.002, 0.03, 100):
            with trio.move_on_after(after) as scope:
                await model.run(inputs)
            delays += [1e3 * (trio.current_time() - scope.deadline)] * scope.cancelled_caught
    print(
        f"A cancelled ResNet-50, threads={threads}, returns after "
        f"{statistics.median(delays):.1f} ms (median of {len(delays)}; worst {max(delays):.1f})",
        flush=True,
    )


async def awaiting(loop: str) -> None:
    graph = fe.Graph()
    graph.output("y", layers.neg(graph.input("x", (16,))))
    x, times = np.ones(16, np.float32), []
    async with fe.AsyncEngine(["cpu"]) as engine:
        model = await engine.load(graph)
        for _ in range(5000):
            start = time.perf_counter()
            await model.run(x)
            times.append(time.perf_counter() - start)
    print(
        f"An awaited run of one tiny kernel under {loop}: {1e6 * statistics.median(times):.0f} µs"
    )


def main() -> None:
    parts = ["throughput", "branches", "urgency", "cancelling", "awaiting"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduler", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for part in (throughput, branches):
        if part.__name__ in options.parts:
            in_new_process(1, part, options.rounds)
    for threads in (1, 2):
        if "urgency" in options.parts:
            urgency(threads, options.rounds)
        if "cancelling" in options.parts:
            trio.run(cancelling, threads)
    for loop in ("trio", "asyncio") if "awaiting" in options.parts else ():
        anyio.run(awaiting, loop, backend=loop)


if __name__ == "__main__":
    main()
