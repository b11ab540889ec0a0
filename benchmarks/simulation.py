"""What a virtual minute of an application costs, and how closely it follows the real one.

Cameras feed a detector and a classifier as one graph, beside a voice detector at top priority. That
runs for a few seconds on `cpu`, and then on a device made from the trace, with zeros for results.
FLOWENGINE_TEST_MODELS must name the folder that has the models and the pictures.
"""

import argparse
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import numpy as np
import trio
import trio.testing

import flowengine as fe
from benchmarks import loops, models, pipeline
from flowengine.testing import SimulatedDevice

FRAME_RATE, CHUNK_RATE = 30, loops.SAMPLE_RATE / loops.CHUNK


async def repeated(item: Any, rate: float, seconds: float, phase: float = 0) -> AsyncIterator[Any]:
    start = trio.current_time()
    for number in range(int(seconds * rate)):
        await trio.sleep_until(start + (number + phase) / rate)
        yield item


async def drain(stream: Any) -> None:
    async with stream as results:
        async for _ in results:
            pass


async def application(
    device: str | SimulatedDevice, folder: Path, cameras: int, seconds: float, threads: int
) -> tuple[fe.Trace, float]:
    """Its trace, and the CPU time that it took once its models were loaded."""
    frame, chunk = pipeline.frames(folder)["cat"], {"input": loops.sound()[0]}
    async with fe.AsyncEngine([device], threads=threads) as engine:
        vision = await engine.load(pipeline.one_graph(folder), name="vision")
        fixed = {"carry": {"stateN": "state"}, "constants": {"sr": loops.SAMPLE_RATE}}
        voice = await engine.load(models.silero_vad(), name="voice", **fixed)
        state = voice.new_state({"state": np.zeros((2, 1, 128), "float32")})
        await vision.run(frame)
        await voice.run(chunk, state=state)
        began = time.process_time()
        with engine.trace() as trace:
            async with trio.open_nursery() as nursery:
                for number in range(cameras):
                    frames = repeated(frame, FRAME_RATE, seconds, number / cameras)
                    nursery.start_soon(drain, vision.stream(frames, when_full="drop_oldest"))
                sound = repeated(chunk, CHUNK_RATE, seconds)
                nursery.start_soon(drain, voice.stream(sound, state=state, priority=10))
        return trace, time.process_time() - began


def report(label: str, trace: fe.Trace, seconds: float) -> None:
    for name in ("vision", "voice"):
        latencies = [1e3 * (r.end - r.start) for r in trace.requests if r.model_name == name]
        median, tail = np.percentile(latencies, [50, 99])
        rate = len(latencies) / seconds
        print(f"  {label} {name}: {rate:.0f} a second, median {median:.2f} ms, 99% {tail:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulation", description=__doc__)
    parser.add_argument("--cameras", nargs="+", type=int, default=[1, 4])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=5, help="of the real run")
    options = parser.parse_args()
    if not (folder := os.environ.get("FLOWENGINE_TEST_MODELS")):
        raise SystemExit("FLOWENGINE_TEST_MODELS must name the folder of public models")
    for cameras in options.cameras:
        setting = Path(folder), cameras
        real, _ = trio.run(application, "cpu", *setting, options.seconds, options.threads)
        twin = SimulatedDevice.from_trace(real, "cpu", results="zeros")
        clock = trio.testing.MockClock(autojump_threshold=0)
        virtual, cost = trio.run(application, twin, *setting, 60, options.threads, clock=clock)
        each = 1e6 * cost / len(virtual.requests)
        print(f"Cameras: {cameras}. A virtual minute: {cost:.1f} s of CPU, {each:.0f} µs a request")
        report("real", real, options.seconds)
        report("simulated", virtual, 60)


if __name__ == "__main__":
    main()
