"""A live pipeline of two models that always works on the newest frame.

A simulated camera films a bright square that drifts across noise. One model finds it, Python
crops it, and a second model names its colour. The camera does not wait, so when the pipeline falls
behind, stale frames are dropped and the delay stays short.

    python examples/live_frames.py [--fps 200] [--frames 400] [--devices cpu opencl]
"""

import argparse
import itertools
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import trio

import flowengine as fe
from flowengine import layers

HEIGHT, WIDTH, SIDE = 240, 320, 16
COLOURS = ("red", "green", "blue")


@dataclass
class Frame:
    number: int
    taken: float
    pixels: Any
    colour: str  # the truth, to check the answers against


async def camera(fps: float, count: int) -> AsyncIterator[Frame]:
    noise = np.random.default_rng(0).random((1, HEIGHT, WIDTH, 3), np.float32) / 4
    start = trio.current_time()
    for number in range(count):
        await trio.sleep_until(start + number / fps)
        top, left = 2 * number % (HEIGHT - SIDE), 3 * number % (WIDTH - SIDE)
        pixels, channel = noise.copy(), number // 50 % 3
        pixels[0, top : top + SIDE, left : left + SIDE, channel] = 1
        yield Frame(number, trio.current_time(), pixels, COLOURS[channel])


def finder() -> fe.Graph:
    """Where a square's worth of pixels is brightest, as a position in the flattened heat map."""
    graph = fe.Graph()
    frame = graph.input("frame", (1, HEIGHT, WIDTH, 3))
    heat = layers.convolution2d(frame, np.ones((1, SIDE, SIDE, 3), np.float32))
    graph.output("peak", layers.argmax(layers.reshape(heat, (-1,)), axis=0))
    return graph


def namer() -> fe.Graph:
    graph = fe.Graph()
    crop = graph.input("crop", (1, SIDE, SIDE, 3))
    graph.output("scores", layers.softmax(layers.mean(crop, (1, 2))))
    return graph


async def watch(engine: fe.AsyncEngine, fps: float, count: int) -> list[tuple[Frame, str, float]]:
    """Each frame that was kept, its colour, and how late the answer came."""
    find, name = await engine.load(finder()), await engine.load(namer())

    async def look(frame: Frame) -> str:
        top, left = divmod(int((await find.run(frame.pixels))["peak"]), WIDTH - SIDE + 1)
        crop = frame.pixels[:, top : top + SIDE, left : left + SIDE]
        # A frame that is nearly done goes before one that has just begun.
        return COLOURS[(await name.run(crop, priority=1))["scores"].argmax()]

    frames = camera(fps, count)
    async with engine.stream(look, frames, max_in_flight=2, when_full="drop_oldest") as results:
        return [
            (frame, colour, trio.current_time() - frame.taken) async for frame, colour in results
        ]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fps", type=float, default=200)
    parser.add_argument("--frames", type=int, default=400)
    parser.add_argument("--devices", nargs="+")
    options = parser.parse_args()
    async with fe.AsyncEngine(options.devices) as engine:
        seen = await watch(engine, options.fps, options.frames)

    for colour, run in itertools.groupby(seen, lambda each: each[1]):
        print(f"from frame {next(run)[0].number}: {colour}")
    right = sum(frame.colour == colour for frame, colour, _ in seen)
    delay = statistics.median(late for *_, late in seen)
    print(f"{len(seen)} of {options.frames} frames kept, {right} right, {1e3 * delay:.1f} ms late")


if __name__ == "__main__":
    trio.run(main)
