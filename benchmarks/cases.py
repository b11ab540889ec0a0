"""The benchmark's models, each with its inputs."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models


class Case(NamedTuple):
    fetch: Callable[[], Path]
    make_inputs: Callable[[], dict[str, Any]]
    is_8_bit: bool = False


def _stored_inputs(path: Path) -> dict[str, Any]:
    return dict(np.load(path.with_suffix(".npz")))


def of_file(path: Path) -> Case:
    """A model with an .npz of inputs beside it. Its name says whether it has 8 bits."""
    return Case(partial(Path, path), partial(_stored_inputs, path), "int8" in path.name)


FETCHED = {
    "resnet50": Case(models.resnet50, models.image),
    "mobilenet_v2": Case(models.mobilenet_v2, models.image),
    "minilm_16": Case(models.minilm, partial(models.tokens, 1, 16)),
    "minilm_128": Case(models.minilm, partial(models.tokens, 1, 128)),
    "vit": Case(models.vit, models.image),
    "ocr_detector": Case(models.ocr_detector, partial(models.picture, 640, 640)),
    "ocr_recogniser": Case(models.ocr_recogniser, partial(models.picture, 48, 320)),
    "minilm_int8": Case(models.minilm_int8, partial(models.prose, 128), True),
}
_IN_FOLDER = (
    "ultraface_rfb320.onnx",
    "deeplabv3_257_f32.tflite",
    "mobilenet_v2_224_uint8.tflite",
    "mobilenet_v2_224_int8.tflite",
    "ssd_mobilenet_v1_uint8.tflite",
)


def available() -> dict[str, Case]:
    """Those that can be fetched, and those in the folder that FLOWENGINE_TEST_MODELS names."""
    folder = os.environ.get("FLOWENGINE_TEST_MODELS")
    paths = [Path(folder, name) for name in _IN_FOLDER] if folder else []
    return FETCHED | {path.stem: of_file(path) for path in paths}
