"""Months of use in minutes: mixed models, shapes, priorities, cancellations and device faults.

Threads and a trio loop each have an engine with cpu and a discrete OpenCL device. Every answer is
checked against ONNX Runtime's, and each caller's states against the runs of theirs that succeeded.
What the process holds is sampled after each tenth of the requests.
"""

import argparse
import faulthandler
import gc
import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import trio

import flowengine as fe
from flowengine.devices.cpu.pool import Pool
from flowengine.devices.host import return_free_memory
from flowengine.devices.opencl.memory import OpenClMemory
from flowengine.devices.opencl.queue import ComputeQueue
from flowengine.testing import assert_no_leaks
from tests.support.nets import Net, chain, parsed, peer

OPTIONS = {"devices": ["cpu", "opencl"], "threads": 2, "discrete": ["opencl"]}
FAULTY = [
    (Pool, "lead"),
    (ComputeQueue, "run"),
    (OpenClMemory, "upload"),
    (OpenClMemory, "download"),
]
CALLERS, LAPS = 4, 10
GROWTH = {"MB": 16, "objects": 20_000, "files": 0}  # allowed over the second half


def picture_net():
    net = Net()
    x = net.input([1, 8, ("rows", 1), 16], name="x")
    y = net.Relu(net.Conv(x, net.weights(16, 8, 3, 3), pads=[1] * 4), name="side")
    return net.model(net.GlobalAveragePool(y))


def selection():
    net = Net()
    x = net.input([("rows", 1), 16], name="x")
    return net.model(net.Exp(net.Compress(x, net.Reshape(net.Greater(x, 0.0), [-1])), name="side"))


def remembering():
    """One tensor that grows along its last axis, and one that is replaced."""
    signature = "(float[2, n] x, float[2, m] log, float[2, 1] total) => "
    signature += "(float[2, 1] y, float[2, k] longer, float[2, 1] next)"
    body = """
        last = Constant<value = int64[1] {1}>()
        longer = Concat<axis = 1>(log, x)
        added = ReduceSum(x, last)
        next = Add(total, added)
        whole = ReduceSum(longer, last)
        y = Add(whole, next)
    """
    return parsed(signature, body)


REMEMBERING = [
    {"carry": {"longer": "log", "next": "total"}, **options}
    for options in (
        {"placement": "replicas"},
        {"placement": "ordered", "pins": {"longer": "opencl", "whole": "opencl"}},
    )
]


class Conversation:
    """A state, and all that its runs have been given, apart from those that failed."""

    def __init__(self, model):
        self.model, self.state, self.log = model, model.new_state(), np.zeros((2, 0), "f")

    def case(self):
        if self.log.shape[1] > 5000:
            self.state.reset()
            self.log = self.log[:, :0]
        x = np.random.default_rng().integers(-9, 9, (2, random.randrange(1, 300))).astype("f")
        return {"x": x}, {"y": 2 * (self.log.sum(1, keepdims=True) + x.sum(1, keepdims=True))}

    def is_right_after(self, feed, has_answered):
        if has_answered:
            self.log = np.concatenate([self.log, feed["x"]], 1)
            return True
        while True:
            with suppress(fe.DeviceError):  # a download may be made to fail too
                held = self.state.read()
                break
        total = self.log.sum(1, keepdims=True)
        return np.array_equal(held["log"], self.log) and np.array_equal(held["total"], total)


def workloads():
    """Each model with its options, and its inputs with their answers. Plans cannot all be kept."""
    numbers, made = np.random.default_rng(0), []
    for source, options, lead in [
        (chain()[0], {"placement": "replicas"}, ()),
        (chain(4, branch=True)[0], {"placement": "ordered", "pins": {"side": "opencl"}}, ()),
        (picture_net(), {"placement": "pipeline"}, (1, 8)),
        (selection(), {"placement": "ordered", "pins": {"side": "opencl"}}, ()),
    ]:
        feeds = [{"x": numbers.standard_normal((*lead, n, 16), "f")} for n in range(1, 300)]
        made.append((source, options, [(feed, peer(source, feed)) for feed in feeds]))
    return made


@contextmanager
def faults(chance):
    def failing(function):
        def call(*arguments):
            if random.random() < chance:
                raise fe.DeviceError("injected")
            return function(*arguments)

        return call

    with ExitStack() as stack:
        for owner, name in FAULTY:
            stack.enter_context(mock.patch.object(owner, name, failing(getattr(owner, name))))
        yield


class Soak:
    def __init__(self):
        self.workloads, self.outcomes, self._lock = workloads(), Counter(), threading.Lock()

    @contextmanager
    def request(self, models, conversations):
        """Gives a model, its arguments, and a dict for the outputs, which are then judged."""
        timeout = random.random() / 200 if random.random() < 0.1 else None
        options, outputs = {"priority": random.randrange(3), "timeout": timeout}, {}
        conversation = random.choice([*conversations, *[None] * len(self.workloads)])
        if conversation:
            model, options["state"] = conversation.model, conversation.state
            feed, expected = conversation.case()
        else:
            model, (_, _, cases) = random.choice(list(zip(models, self.workloads, strict=False)))
            feed, expected = random.choice(cases)
        try:
            yield model, feed, options, outputs
            outcome = "right" if outputs else "cancelled"
        except TimeoutError:
            outcome = "timed out"
        except fe.DeviceError as error:
            outcome = "faulted" if "injected" in str(error) else repr(error)
        for name, array in outputs.items():
            is_alike = array.shape == expected[name].shape
            if not (is_alike and np.allclose(array, expected[name], 1e-4, 1e-4)):
                outcome = "wrong"
        if conversation and not conversation.is_right_after(feed, bool(outputs)):
            outcome = "wrong state"
        with self._lock:
            self.outcomes[outcome] += 1

    def call(self, models, count):
        conversations = [Conversation(model) for model in models if model.carried]
        for _ in range(count):
            with self.request(models, conversations) as (model, feed, options, outputs):
                outputs |= model.run(feed, **options)

    async def await_calls(self, models, count):
        conversations = [Conversation(model) for model in models if model.carried]
        for _ in range(count):
            with self.request(models, conversations) as (model, feed, options, outputs):
                patience = random.random() / 200 if random.random() < 0.1 else np.inf
                with trio.move_on_after(patience):
                    outputs |= await model.run(feed, **options)

    async def lap(self, blocking, engine, count):
        """Models are loaded and closed in every lap, so that doing so must leak nothing either."""
        mine = [await engine.load(source, **options) for source, options, _ in self.workloads]
        theirs = [blocking.load(source, **options) for source, options, _ in self.workloads]
        for a, b, (_, _, cases) in zip(mine, theirs, self.workloads, strict=True):
            shapes = {"x": cases[9][0]["x"].shape}
            await a.prepare(shapes)
            b.prepare(shapes)
        for options in REMEMBERING:
            mine.append(await engine.load(remembering(), **options))
            theirs.append(blocking.load(remembering(), **options))
            shapes = {"x": (2, 100), "log": (2, 1000)}
            await mine[-1].prepare(shapes)
            theirs[-1].prepare(shapes)
        with assert_no_leaks(engine), assert_no_leaks(blocking), faults(0.01):
            with ThreadPoolExecutor(CALLERS) as pool:
                threads = [pool.submit(self.call, theirs, count) for _ in range(CALLERS)]
                async with trio.open_nursery() as nursery:
                    for _ in range(CALLERS):
                        nursery.start_soon(self.await_calls, mine, count)
            for thread in threads:
                thread.result()
        for model in (*mine, *theirs):
            model.close()

    async def run(self, requests):
        samples = []
        with fe.Engine(**OPTIONS) as blocking:
            async with fe.AsyncEngine(**OPTIONS) as engine:
                for _ in range(LAPS):
                    faulthandler.dump_traceback_later(120 + requests / 200, exit=True)  # a hang
                    await self.lap(blocking, engine, -(-requests // (2 * CALLERS * LAPS)))
                    samples.append(holdings())
                    print(self.outcomes.total(), samples[-1], flush=True)
                    devices = [e.device(n) for e in (blocking, engine) for n in OPTIONS["devices"]]
                    assert not any(device.memory().in_use for device in devices)
        faulthandler.cancel_dump_traceback_later()
        return samples


def holdings():
    gc.collect()
    return_free_memory()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "MB": pages * os.sysconf("SC_PAGE_SIZE") >> 20,
        "objects": len(gc.get_objects()),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "threads": threading.active_count(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    soak = Soak()
    samples = trio.run(soak.run, parser.parse_args().requests)
    print(dict(soak.outcomes))
    assert set(soak.outcomes) == {"right", "cancelled", "timed out", "faulted"}
    assert soak.outcomes["right"] > 0.7 * soak.outcomes.total()
    for name, allowed in GROWTH.items():
        assert samples[-1][name] <= max(s[name] for s in samples[: LAPS // 2]) + allowed, name


if __name__ == "__main__":
    main()
