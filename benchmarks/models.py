"""Fetches or exports the benchmark models, once, into the user's cache folder, and makes inputs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

FOLDER = Path(
    os.environ.get("FLOWENGINE_BENCH_MODELS") or platformdirs.user_cache_path("flowengine-models")
)


def image() -> dict[str, Any]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def tokens(batch: int, length: int) -> dict[str, Any]:
    """Every other row ends in padding, as in a real batch of sentences."""
    ids = np.random.default_rng(0).integers(0, 30522, (batch, length))
    mask = np.ones_like(ids)
    mask[1::2, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def resnet50() -> Path:
    def build() -> Any:
        from transformers import ResNetForImageClassification

        return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    return _exported("resnet50", build)


def mobilenet_v2() -> Path:
    """The architecture with seeded weights, calibrated so that activations do not vanish."""

    def build() -> Any:
        import torch
        from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

        torch.manual_seed(0)
        config = MobileNetV2Config(initializer_range=0.1, num_labels=1001)
        model = MobileNetV2ForImageClassification(config)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(8, 3, 224, 224))
        return model

    return _exported("mobilenet_v2", build)


def _exported(name: str, build: Callable[[], Any]) -> Path:
    """Exports an image classifier with a dynamic batch, unless the file is already there."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        import torch

        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.onnx.export(
            build().eval(),
            (torch.zeros(1, 3, 224, 224),),
            partial,
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
        partial.replace(path)
    return path
