"""A detector and a classifier as one graph, beside the same pipeline written by hand for LiteRT.

A frame is resized for SSD, and each box that scores over 0.5 is cut out of the whole frame for
MobileNetV2. FLOWENGINE_TEST_MODELS must name the folder that has those models and the pictures.
"""

import argparse
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import flowengine as fe
from benchmarks.compare import paired
from benchmarks.timing import PAUSE, timed, turn
from flowengine import layers

DETECTOR, CLASSIFIER = "ssd_mobilenet_v1_uint8.tflite", "mobilenet_v2_224_uint8.tflite"
DETECTOR_SIDE, CROP_SIDE, LEAST_SCORE = 300, 224, 0.5
FRAMES_A_TURN = 40

Array = np.typing.NDArray[Any]
Stream = Callable[[list[Array]], Iterable[object]]


def one_graph(folder: Path) -> fe.Graph:
    graph = fe.Graph()
    frame = graph.input("frame", (1, "height", "width", 3), "uint8")
    small = layers.resize(frame, (DETECTOR_SIDE, DETECTOR_SIDE))
    boxes, _, scores, _ = graph.call(folder / DETECTOR, small, name="detector").values()
    found = layers.compress(boxes, scores > LEAST_SCORE)
    crops = layers.crop_and_resize(frame, found, (CROP_SIDE, CROP_SIDE))
    [classes] = graph.call(folder / CLASSIFIER, crops, name="classifier", batched=True).values()
    graph.output("labels", layers.argmax(classes, 1))
    return graph


def sampled(picture: Array, down: Array, across: Array) -> Array:
    """Bilinear, and 0 outside. Only the pixels that it needs become floats, in long flat rows."""
    height, width, channels = picture.shape
    rows, columns = down.clip(0, height - 1), across.clip(0, width - 1)
    top, left = np.floor(rows), np.floor(columns)
    lines = picture.reshape(height, -1).take(np.append(top, np.ceil(rows)).astype(int), 0)
    a, b = (
        lines.take((each.astype(int)[:, None] * channels + np.arange(channels)).ravel(), 1)
        for each in (left, np.ceil(columns))
    )
    blended = np.subtract(b, a, dtype="float32")
    blended *= (columns - left).repeat(channels)
    blended += a
    upper, y = np.split(blended, 2)
    y -= upper
    y *= (rows - top)[:, None]
    y += upper
    y += 0.5
    y = y.astype("uint8").reshape(len(down), len(across), channels)
    y[rows != down], y[:, columns != across] = 0, 0
    return y


class ByHand:
    """Each model has an interpreter, with XNNPACK. The crops go one by one, as the file needs."""

    def __init__(self, folder: Path, threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._models = {}
        for name in (DETECTOR, CLASSIFIER):
            model = Interpreter(str(folder / name), num_threads=threads)
            model.allocate_tensors()
            outputs = [each["index"] for each in model.get_output_details()]
            self._models[name] = model, model.get_input_details()[0]["index"], outputs

    def __call__(self, frame: Array) -> list[int]:
        [boxes], _, [scores], _ = self._run(DETECTOR, self.resized(frame[0]))
        crops = (self.cropped(frame[0], box) for box in boxes[scores > LEAST_SCORE])
        return [int(self._run(CLASSIFIER, crop)[0].argmax()) for crop in crops]

    def resized(self, picture: Array) -> Array:
        steps = np.arange(DETECTOR_SIDE, dtype="float32")
        places = (np.minimum(steps * (n / DETECTOR_SIDE), n - 1) for n in picture.shape[:2])
        return sampled(picture, *places)

    def cropped(self, picture: Array, box: Array) -> Array:
        first, last = box.reshape(2, 2) * (np.array(picture.shape[:2], "float32") - 1)
        return sampled(picture, *np.linspace(first, last, CROP_SIDE, dtype="float32").T)

    def _run(self, name: str, picture: Array) -> list[Array]:
        model, source, outputs = self._models[name]
        model.set_tensor(source, picture[None])
        model.invoke()
        return list(map(model.get_tensor, outputs))


class WithOpenCv(ByHand):
    """OpenCV samples the pictures. It rounds positions, so its labels need not be the same."""

    def resized(self, picture: Array) -> Array:
        import cv2

        cv2.setNumThreads(1)  # its own threads would compete with LiteRT's
        return cv2.resize(picture, (DETECTOR_SIDE, DETECTOR_SIDE))

    def cropped(self, picture: Array, box: Array) -> Array:
        import cv2

        first, last = box.reshape(2, 2) * (np.array(picture.shape[:2]) - 1)
        down, across = (last - first) / (CROP_SIDE - 1)
        matrix = np.array([[across, 0, first[1]], [0, down, first[0]]])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(picture, matrix, (CROP_SIDE, CROP_SIDE), flags=flags)


def from_threads(kind: type[ByHand], folder: Path, threads: int) -> Stream:
    """A frame at a time on each thread, so that one samples while another is in LiteRT."""
    own = threading.local()
    pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(own, "run", kind(folder, 1)))
    return partial(pool.map, lambda frame: own.run(frame))


def frames(folder: Path) -> dict[str, Array]:
    """Two photographs, one of them also as large as a camera's frame, and its plain background."""
    cat, portrait = (
        Image.open(folder / "pictures" / name).convert("RGB")
        for name in ("chelsea.png", "grace_hopper.bmp")
    )
    pictures = {
        "cat": cat,
        "portrait": portrait,
        "cat, enlarged": cat.resize((1280, 720)),
        "background": portrait.resize((640, 480), box=(400, 0, 512, 84)),
    }
    return {name: np.asarray(picture)[None] for name, picture in pictures.items()}


def compare(folder: Path, kind: type[ByHand], threads: int, rounds: int) -> None:
    def each_frame(stream: Stream, frame: Array) -> float:
        time.sleep(PAUSE)
        list(stream([frame] * 2 * threads))
        return timed(lambda: list(stream([frame] * FRAMES_A_TURN))) / FRAMES_A_TURN

    by_hand, pooled = kind(folder, threads), from_threads(kind, folder, threads)
    with fe.Engine(["cpu"], threads=threads) as engine:
        model = engine.load(one_graph(folder))
        for name, frame in frames(folder).items():
            labels, theirs = model.run(frame)["labels"].tolist(), by_hand(frame)
            print(f"{name}, {frame.shape[2]} x {frame.shape[1]}: labels {labels}, by hand {theirs}")
            if kind is ByHand and labels != theirs:
                raise SystemExit("our labels differ from those of the pipeline written by hand")
            rivals = {"by hand": partial(turn, partial(by_hand, frame))}
            ours = partial(turn, partial(model.run, frame))
            paired(f"  one frame at a time, {threads}", ours, rivals, rounds)
            rivals = {"by hand": partial(each_frame, pooled, frame)}
            ours = partial(each_frame, model.stream, frame)
            paired(f"  streamed, {threads}", ours, rivals, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[2])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--opencv", action="store_true", help="the rival samples with OpenCV")
    options = parser.parse_args()
    if not (folder := os.environ.get("FLOWENGINE_TEST_MODELS")):
        raise SystemExit("FLOWENGINE_TEST_MODELS must name the folder of public models")
    print("Way and threads; our frame rate over the rival's, and its range; ms a frame")
    for threads in options.threads:
        compare(Path(folder), WithOpenCv if options.opencv else ByHand, threads, options.rounds)


if __name__ == "__main__":
    main()
