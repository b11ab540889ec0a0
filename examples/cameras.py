"""Four cameras and a microphone on one engine, with deadlines, and a report of what was late.

Each frame goes through a detector and a classifier, which are joined into one graph. A voice
detector listens beside them at top priority, and keeps its state from chunk to chunk. Each camera
pans across one of your pictures. The microphone plays a 16 kHz mono WAV file, or else silence.

The models are TFLite's quantized COCO SSD MobileNetV1 and MobileNetV2, and Silero VAD's ONNX file.

    python examples/cameras.py ssd.tflite mobilenet.tflite silero_vad.onnx cat.png street.jpg
"""

import argparse
import itertools
import wave
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import trio
from numpy.typing import NDArray
from PIL import Image, ImageOps

import flowengine as fe
from flowengine import layers

T = TypeVar("T")

CAMERAS, WIDTH, HEIGHT, PAN = 4, 640, 480, 32  # in pixels
RATE, CHUNK, CONTEXT = 16000, 512, 64  # in samples. The model hears the end of the last chunk again
FRAME_DEADLINE, CHUNK_DEADLINE = 0.1, CHUNK / RATE  # in seconds


class Frame(NamedTuple):
    camera: int
    number: int
    pixels: NDArray[np.uint8]


@dataclass
class Findings:
    """How often each class was seen, how likely speech was in each chunk, and what was dropped."""

    classes: Counter[int] = field(default_factory=Counter)
    speech: list[float] = field(default_factory=list)
    frames: int = 0
    dropped_frames: int = 0
    dropped_chunks: int = 0


def labeller(detector: Path, classifier: Path) -> fe.Graph:
    """From a frame of any size to a class for each box."""
    graph = fe.Graph()
    frame = graph.input("frame", (1, "height", "width", 3), "uint8")
    small = layers.resize(frame, (300, 300))
    boxes, _, scores, _ = graph.call(detector, small, name="detector").values()
    crops = layers.crop_and_resize(frame, layers.compress(boxes, scores > 0.5), (224, 224))
    [classes] = graph.call(classifier, crops, name="classifier", batched=True).values()
    graph.output("classes", layers.argmax(classes, 1))
    return graph


async def load(engine: fe.AsyncEngine, graph: fe.Graph, voice: Path) -> tuple[fe.AsyncModel, ...]:
    vision = await engine.load(graph, name="vision")
    await vision.prepare({"frame": (1, HEIGHT, WIDTH, 3)})
    options = {"carry": {"stateN": "state"}, "constants": {"sr": RATE}}
    shapes = {"input": (1, CONTEXT + CHUNK), "state": (2, 1, 128)}
    return vision, await engine.load(voice, name="voice", shapes=shapes, **options)


async def paced(things: Iterable[T], period: float, delay: float = 0) -> AsyncIterator[T]:
    """Gives a thing every `period` seconds, as a camera or a microphone does."""
    start = trio.current_time() + delay
    for number, thing in enumerate(things):
        await trio.sleep_until(start + number * period)
        yield thing


def film(camera: int, picture: Image.Image, count: int) -> Iterable[Frame]:
    wide = np.asarray(ImageOps.fit(picture.convert("RGB"), (WIDTH + PAN, HEIGHT)))
    views = [wide[None, :, left : left + WIDTH].copy() for left in range(0, PAN, 4)]
    return map(Frame, itertools.repeat(camera), range(count), itertools.cycle(views))


async def watch(
    engine: fe.AsyncEngine,
    vision: fe.AsyncModel,
    frames: AsyncIterator[Frame],
    deadline: float,
    found: Findings,
) -> None:
    async def look(frame: Frame) -> list[int]:
        return (await vision.run(frame.pixels))["classes"].tolist()

    async with engine.stream(
        look,
        frames,
        when_full="drop_oldest",
        deadline=deadline,
        tag=lambda frame: f"camera {frame.camera}, frame {frame.number}",
    ) as results:
        async for _, classes in results:
            found.frames += 1
            found.classes.update(classes)
    found.dropped_frames += results.dropped


async def listen(
    engine: fe.AsyncEngine, voice: fe.AsyncModel, sound: NDArray[np.int16], found: Findings
) -> None:
    padded = np.pad(sound, (CONTEXT, 0))

    async def hear(start: int) -> float:
        with engine.span("scale samples"):
            samples = padded[None, start : start + CONTEXT + CHUNK] / np.float32(2**15)
        return (await voice.run(samples, state=state, priority=10))["output"].item()

    starts = paced(range(0, len(sound) - CHUNK + 1, CHUNK), CHUNK / RATE)
    with voice.new_state() as state:
        async with engine.stream(
            hear,
            starts,
            max_in_flight=1,  # so that the state hears the chunks in order
            when_full="drop_oldest",
            deadline=CHUNK_DEADLINE,
            tag=lambda start: f"sound at {start / RATE:.2f} s",
        ) as results:
            found.speech += [chance async for _, chance in results]
    found.dropped_chunks += results.dropped


async def run(
    engine: fe.AsyncEngine,
    models: Sequence[fe.AsyncModel],
    pictures: Sequence[Image.Image],
    sound: NDArray[np.int16],
    fps: float,
    deadline: float = FRAME_DEADLINE,
) -> Findings:
    """The cameras run for as long as the sound lasts."""
    (vision, voice), found = models, Findings()
    count, filmed = round(fps * len(sound) / RATE), itertools.cycle(pictures)
    films = [film(camera, next(filmed), count) for camera in range(CAMERAS)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(listen, engine, voice, sound, found)
        for camera, frames in enumerate(films):
            live = paced(frames, 1 / fps, delay=camera / CAMERAS / fps)
            nursery.start_soon(watch, engine, vision, live, deadline, found)
    return found


def read_sound(path: Path | None, seconds: float) -> NDArray[np.int16]:
    """The file's sound, repeated or cut to that length."""
    samples = np.zeros(1, np.int16)
    if path:
        with wave.open(str(path)) as file:
            if file.getparams()[:3] != (1, 2, RATE):
                raise SystemExit(f"{path} must be mono, with 16-bit samples at {RATE} Hz")
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return np.resize(samples, round(seconds * RATE))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("detector", "classifier", "voice"):
        parser.add_argument(name, type=Path)
    parser.add_argument("pictures", nargs="+", type=Image.open)
    parser.add_argument("--sound", type=Path)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--fps", type=float, default=30)
    parser.add_argument("--deadline", type=float, default=FRAME_DEADLINE, help="a frame's")
    parser.add_argument("--devices", nargs="+")
    parser.add_argument("--report", type=Path, default="report.html")
    options = parser.parse_args()
    sound = read_sound(options.sound, options.seconds)
    async with fe.AsyncEngine(options.devices) as engine:
        models = await load(engine, labeller(options.detector, options.classifier), options.voice)
        with engine.trace() as trace:
            found = await run(
                engine, models, options.pictures, sound, options.fps, options.deadline
            )
    fe.write_report(options.report, trace=trace)

    seen = ", ".join(f"{number} ({times} times)" for number, times in found.classes.most_common(3))
    print(f"{found.frames} frames labelled, {found.dropped_frames} dropped. Most seen: {seen}")
    spoken = sum(chance > 0.5 for chance in found.speech)
    print(f"{len(found.speech)} chunks heard, {found.dropped_chunks} dropped, {spoken} with speech")
    print(f"The report is in {options.report}")


if __name__ == "__main__":
    trio.run(main)
