"""What the scheduler gains from two devices, and how quickly it overtakes and stops a request.

`cpu` and PoCL get one core each. Every round measures every contender, and a figure is the median
of the rounds' ratios.
"""

import argparse
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
import numpy as np

import flowengine as fe
from benchmarks import models
from benchmarks.timing import in_new_process, timed, turn
from flowengine import layers

DEVICES = ["cpu", "opencl"]
STREAM_SECONDS = 2.5
LATEST_STOP = 0.04  # seconds into a run


@dataclass(frozen=True)
class Subject:
    """A model that is stopped or overtaken, or that overtakes."""

    name: str
    source: Callable[[], Any]  # gives what an engine loads
    inputs: Mapping[str, Any]


RESNET = Subject("ResNet-50", models.resnet50, models.image())
MOBILENET = Subject("MobileNetV2", models.mobilenet_v2, models.image())


def rate(model: fe.Model, inputs: Any) -> float:
    """Requests a second, over a whole stream, its start and its end included."""
    start = time.perf_counter()
    more = itertools.takewhile(
        lambda _: time.perf_counter() < start + STREAM_SECONDS, itertools.repeat(inputs)
    )
    return sum(1 for _ in model.stream(more)) / (time.perf_counter() - start)


def speed(model: fe.Model, inputs: Any) -> float:
    """Requests a second, one at a time."""
    return 1 / turn(partial(model.run, inputs))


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
    for subject in (RESNET, MOBILENET):
        name, inputs = subject.name, subject.inputs
        with ExitStack() as stack:
            loaded = contenders(stack, subject.source(), inputs, ["auto", "pipeline", "replicas"])
            rates = in_rounds(partial(rate, inputs=inputs), loaded, rounds)
            lone = {key: loaded[key] for key in (*DEVICES, "auto")}
            speeds = in_rounds(partial(speed, inputs=inputs), lone, rounds)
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
            return in_rounds(partial(speed, inputs=inputs), loaded, rounds)

    first = {name: np.median(each) for name, each in speeds({"one": 4}, []).items()}
    depths = {name: max(round(24 * first[name] / sum(first.values())), 1) for name in DEVICES}
    found = speeds(depths, ["latency", "auto"])
    print(f"Branches of {depths['cpu']} and {depths['opencl']} products, against the better device")
    for policy in ("latency", "auto"):
        print(f"  {policy:9} {np.median(found[policy] / best_alone(found)):.2f}", flush=True)


def urgency(light: Subject, heavy: Subject, threads: int, rounds: int, requests: int = 60) -> None:
    """How long urgent requests take: alone, and then while a stream keeps every thread busy."""
    random = np.random.default_rng(0)
    with fe.Engine(["cpu"], threads=threads) as engine:
        busy, urgent = engine.load(heavy.source()), engine.load(light.source())

        def slowest() -> tuple[float, float]:
            times = []
            for pause in random.uniform(0.01, 0.03, requests):
                time.sleep(pause)
                times.append(timed(partial(urgent.run, light.inputs, priority=1)))
            return float(np.percentile(times, 95)), statistics.median(times)

        pairs = []
        for _ in range(rounds):
            alone = slowest()
            with busy.stream(itertools.repeat(heavy.inputs)) as stream:
                threading.Thread(target=lambda: all(stream)).start()
                pairs.append((*alone, *slowest()))
    slow_alone, usual_alone, slow, usual = np.transpose(pairs)
    print(
        f"Urgent {light.name} behind {heavy.name}, threads={threads}: "
        f"median {1e3 * np.median(usual):.2f} ms; 95th percentile "
        f"{1e3 * np.median(slow):.2f} ms, which is {np.median(slow / slow_alone):.2f} times "
        f"its own alone, and {np.median(slow / usual_alone):.2f} times its median alone",
        flush=True,
    )


def cancelling(subject: Subject, threads: int, trials: int = 100) -> None:
    """How long after its deadline a run returns, whether it was stopped or went on to its end."""
    with fe.Engine(["cpu"], threads=threads) as engine:
        run = partial(engine.load(subject.source()).run, subject.inputs)
        run()
        latest = min(0.8 * timed(run), LATEST_STOP)
        waits = np.random.default_rng(0).uniform(0.1 * latest, latest, trials).tolist()
        delays = {"a timeout": [delay_of_timeout(run, wait) for wait in waits]}
    for loop in ("trio", "asyncio"):
        delays[loop] = anyio.run(delays_of_cancels, subject, threads, waits, backend=loop)
    for cause, seconds in delays.items():
        late = [1e3 * delay for delay in seconds if delay > 0]  # the others had finished in time
        print(
            f"{subject.name} cancelled by {cause}, threads={threads}, returns after "
            f"{statistics.median(late):.2f} ms (median of {len(late)}; worst {max(late):.2f})",
            flush=True,
        )


def delay_of_timeout(run: Callable[..., Any], wait: float) -> float:
    deadline = time.perf_counter() + wait
    with suppress(TimeoutError):
        run(timeout=wait)
    return time.perf_counter() - deadline


async def delays_of_cancels(subject: Subject, threads: int, waits: list[float]) -> list[float]:
    delays = []
    async with fe.AsyncEngine(["cpu"], threads=threads) as engine:
        model = await engine.load(subject.source())
        await model.run(subject.inputs)
        for wait in waits:
            with anyio.move_on_after(wait) as scope:
                await model.run(subject.inputs)
            delays.append(anyio.current_time() - scope.deadline)
    return delays


def main() -> None:
    parts = ["throughput", "branches", "urgency", "cancelling"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduler", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for part in (throughput, branches):
        if part.__name__ in options.parts:
            in_new_process(1, part, options.rounds)
    for threads in (1, 2):
        if "urgency" in options.parts:
            urgency(MOBILENET, RESNET, threads, options.rounds)
        if "cancelling" in options.parts:
            cancelling(RESNET, threads)


if __name__ == "__main__":
    main()
