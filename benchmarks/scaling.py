"""Whether cost is linear: ten times the workloads to load and plan, or the items to stream."""

import argparse
import statistics
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import trio

import flowengine as fe
from benchmarks.timing import timed
from tests.support.nets import Net, chain


def deep(count: int) -> onnx.ModelProto:
    """Residual blocks."""
    net = Net()
    x = net.input([("rows", 4), 16], name="x")
    for _ in range(count // 2):
        x = net.Add(net.MatMul(net.Softmax(x), net.weights(16, 16)), x)
    return net.model(x)


def wide(count: int) -> onnx.ModelProto:
    """Branches that are all alive until one node joins them."""
    net = Net()
    x = net.input([("rows", 4), 16], name="x")
    return net.model(
        net.Concat(*(net.MatMul(x, net.weights(16, 16)) for _ in range(count)), axis=1)
    )


def pointwise(count: int) -> onnx.ModelProto:
    """Nodes that would all fuse."""
    net = Net()
    x = net.input([("rows", 4), 16], name="x")
    for _ in range(count // 2):
        x = net.Tanh(net.Add(x, "x"))
    return net.model(x)


def sliced(count: int) -> onnx.ModelProto:
    """Parts of one tensor, as in a recurrent layer that an exporter has written out."""
    net, parts = Net(), count // 2
    x = net.Expand(net.ReduceSum(net.input([("rows", 4), 16], name="x")), [parts, 16])
    pieces = net.Split(net.Softmax(x), [1] * parts, outputs=parts)
    return net.model(net.Sum(*map(net.Tanh, pieces)))


FORMS = deep, wide, pointwise, sliced


def phases(engine: fe.Engine, source: onnx.ModelProto, cost: Callable[..., float]) -> list[float]:
    """Of loading, and of the first run, which makes the plan."""
    models = []
    loading = cost(lambda: models.append(engine.load(source)))
    return [loading, cost(partial(models.pop().run, np.ones((4, 16), "float32")))]


def streams(count: int) -> list[float]:
    source, feed = chain()

    async def awaited() -> float:
        async with fe.AsyncEngine(["cpu"]) as engine:
            model, start = await engine.load(source), trio.current_time()
            async with model.stream([feed] * count) as results:
                async for _ in results:
                    pass
            return trio.current_time() - start

    with fe.Engine(["cpu"]) as engine:
        model = engine.load(source)
        return [timed(lambda: deque(model.stream([feed] * count), 0)), trio.run(awaited)]


def report(
    labels: list[str], measure: Callable[[int], list[float]], count: int, rounds: int
) -> None:
    measure(count // 10)
    pairs = np.array([[measure(count), measure(10 * count)] for _ in range(rounds)])
    for label, (small, large) in zip(labels, pairs.T, strict=True):
        times = f"{np.median(small):.2f} s at {count}, {np.median(large):.2f} s at {10 * count}"
        print(f"{label:22}{times}: {statistics.median(large / small):.1f} times", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", type=int, default=2000)
    options = parser.parse_args()
    with fe.Engine(["cpu"]) as engine:
        for form in FORMS:
            labels = [f"{form.__name__}, {phase}" for phase in ("load", "plan")]
            measure = lambda count, form=form: phases(engine, form(count), timed)  # noqa: E731
            report(labels, measure, options.workloads, options.rounds)
    report(["blocking stream", "async stream"], streams, 1000, options.rounds)


if __name__ == "__main__":
    main()
