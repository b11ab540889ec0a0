"""The benchmark's models, each with its inputs."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models

TOLERANCE = 1e-4  # of the largest output


class Case(NamedTuple):
    fetch: Callable[[], Path]
    make_inputs: Callable[[], dict[str, Any]]
    is_8_bit: bool = False
    tolerance: float = TOLERANCE


def _stored_inputs(path: Path) -> dict[str, Any]:
    return dict(np.load(path.with_suffix(".npz")))


def of_file(path: Path) -> Case:
    """A model with an .npz of inputs beside it. Its name says whether its weights have 8 bits."""
    is_8_bit = any(word in path.name for word in ("int8", "int16", "hybrid"))
    return Case(partial(Path, path), partial(_stored_inputs, path), is_8_bit)


def _picture(name: str, size: tuple[int, int], box: tuple[int, int, int, int] | None = None) -> Any:
    """One of the folder's pictures, or a box in it, as (1, 3, height, width) from 0 to 1."""
    from PIL import Image

    with Image.open(Path(os.environ["FLOWENGINE_TEST_MODELS"], "pictures", name)) as picture:
        pixels = np.asarray(picture.convert("RGB").resize(size[::-1], box=box), np.float32)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 255)


def _photograph() -> dict[str, Any]:
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return {"pixel_values": (_picture("chelsea.png", (224, 224)) - mean) / deviation}


def _page(size: tuple[int, int], box: tuple[int, int, int, int] | None = None) -> dict[str, Any]:
    return {"x": 2 * _picture("page.png", size, box) - 1}


FETCHED = {
    "resnet50": Case(models.resnet50, models.image),
    "mobilenet_v2": Case(models.mobilenet_v2, models.image),
    "minilm_16": Case(models.minilm, partial(models.prose, 16)),
    "minilm_128": Case(models.minilm, partial(models.prose, 128)),
    "vit": Case(models.vit, models.image),
    "dinov2": Case(models.dinov2, models.image),
    "ocr_detector": Case(models.ocr_detector, partial(models.picture, 640, 640)),
    "ocr_recogniser": Case(models.ocr_recogniser, partial(models.picture, 48, 320)),
    # It magnifies rounding: the outputs of ONNX Runtime and OpenVINO are 1.3e-4 apart.
    "piper": Case(models.piper, models.phonemes, tolerance=3e-4),
    "minilm_int8": Case(models.minilm_int8, partial(models.prose, 128), True),
}
# With the folder of models, its pictures take the place of made-up ones.
_REAL_INPUTS = dict.fromkeys(("resnet50", "mobilenet_v2", "vit", "dinov2"), _photograph) | {
    "ocr_detector": partial(_page, (640, 640)),
    "ocr_recogniser": partial(_page, (48, 320), box=(0, 4, 300, 40)),  # its first line
}
_IN_FOLDER = (
    "ultraface_rfb320.onnx",
    "deeplabv3_257_f32.tflite",
    "mobilenet_v2_224_uint8.tflite",
    "mobilenet_v2_224_int8.tflite",
    "ssd_mobilenet_v1_uint8.tflite",
    "resnet8_cifar_f32.tflite",
    "mnist_opset8.onnx",
    "kws_dscnn_int8.tflite",
    "kws_dscnn_int16.tflite",
    "kws_dscnn_hybrid.tflite",
)


def available() -> dict[str, Case]:
    """Those that can be fetched, and those in the folder that FLOWENGINE_TEST_MODELS names."""
    if not (folder := os.environ.get("FLOWENGINE_TEST_MODELS")):
        return FETCHED
    real = {name: FETCHED[name]._replace(make_inputs=make) for name, make in _REAL_INPUTS.items()}
    return FETCHED | real | {Path(name).stem: of_file(Path(folder, name)) for name in _IN_FOLDER}
