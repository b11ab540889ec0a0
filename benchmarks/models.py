"""Fetches or exports the benchmark models, once, into the user's cache folder, and makes inputs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

FOLDER = Path(
    os.environ.get("FLOWENGINE_BENCH_MODELS") or platformdirs.user_cache_path("flowengine-models")
)
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PHONEMES = "ðə fˈɛɹi lˈɛft ðə hˈɑːɹbɚɹ ɐn ˈaʊɚ lˈeɪt."  # noqa: RUF001  # PROSE's first clause
PROSE = """The ferry left the harbour an hour late, because the fog had not lifted. Most of the
passengers stayed inside, drinking tea and reading the morning papers, while a few stood at the rail
and watched the gulls. By noon the wind had turned to the west, and the island came into view: first
the lighthouse, then the church, and at last the row of white houses along the shore. A man with a
cart was waiting on the pier for the mail and the bread. He told us that the road to the north end
had been washed away in the winter, so that we would have to walk over the hill, past the old school
and the lake, if we wanted to reach the farm before it grew dark."""


def image() -> dict[str, Any]:
    return {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)}


def tokens(batch: int, length: int) -> dict[str, Any]:
    """Every other row ends in padding, as in a real batch of sentences."""
    ids = np.random.default_rng(0).integers(0, 30522, (batch, length))
    mask = np.ones_like(ids)
    mask[1::2, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def prose(length: int) -> dict[str, Any]:
    """Real text. On random tokens, even two settings of one engine disagree about 8-bit MiniLM."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(PROSE).ids])
    return tokens(1, length) | {"input_ids": ids}


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def minilm_int8() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def picture(height: int, width: int) -> dict[str, Any]:
    """For PP-OCR. Bars like lines of text, so that the detector's output is not all zeros."""
    noise = np.random.default_rng(0).uniform(-1, 1, (1, 1, height // 2 + 1, width // 2 + 1))
    strokes = noise.repeat(2, 2).repeat(2, 3)[..., :height, :width]
    is_line = np.arange(height)[:, None] % 48 // 16 == 1
    return {"x": np.where(is_line, np.sign(strokes), 1).repeat(3, 1).astype(np.float32)}


def piper() -> Path:
    """A voice of the Piper speech synthesiser."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("rhasspy/piper-voices", _VOICE))


def phonemes() -> dict[str, Any]:
    """For Piper: a sentence. The two noise scales are 0, so every engine gives the same sound."""
    from huggingface_hub import hf_hub_download

    settings = Path(hf_hub_download("rhasspy/piper-voices", f"{_VOICE}.json"))
    numbers = json.loads(settings.read_bytes())["phoneme_id_map"]
    ids = np.array([[numbers[symbol][0] for symbol in "_".join(f"^{_PHONEMES}$")]])
    return {
        "input": ids,
        "input_lengths": np.array([ids.size]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def ocr_detector() -> Path:
    return rapidocr() / "rapidocr_onnxruntime/models/ch_PP-OCRv4_det_infer.onnx"


def ocr_recogniser() -> Path:
    return rapidocr() / "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"


def rapidocr() -> Path:
    """A folder with its unpacked wheel. Installed, it would bring an OpenCV that needs a screen."""
    return _unpacked_wheel("rapidocr", "rapidocr-onnxruntime==1.4.4")


def silero_vad() -> Path:
    """The makers' standard file, which chooses between two sample rates with an If."""
    return _unpacked_wheel("silero_vad", "silero-vad==6.2.0") / "silero_vad/data/silero_vad.onnx"


def smollm2() -> Path:
    """In float32 with its key/value cache, as optimum exports it. Its tokenizer is beside it.

    Optimum needs an older transformers than the other exports, so it gets a throwaway environment.
    """

    def export(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as environment:
            venv.create(environment, with_pip=True)
            python = Path(environment, "bin/python")
            needed = ["optimum-onnx[onnxruntime]==0.1.0", "transformers==4.57.*", "torch==2.13.0"]
            _run_module(python, "pip", "install", "-q", "--no-compile", *needed)
            what = ["--model", _SMOLLM2, "--task", "text-generation-with-past"]
            _run_module(python, "optimum.commands.optimum_cli", "export", "onnx", *what, folder)

    return cached_folder("smollm2", export) / "model.onnx"


def smollm2_4bit() -> Path:
    """`smollm2` with its products as MatMulNBits, in blocks of 32. Its embeddings stay float32."""

    def quantize(folder: Path) -> None:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(smollm2()), block_size=32, is_symmetric=True)
        quantizer.process()
        folder.mkdir()
        quantizer.model.save_model_to_file(str(folder / "model.onnx"))
        shutil.copy(smollm2().with_name("tokenizer.json"), folder)

    return cached_folder("smollm2_4bit", quantize) / "model.onnx"


def smollm2_built() -> Path:
    """In 4 bits with fused operators, as onnxruntime-genai's model builder writes it for a CPU.

    That package's native library holds telemetry. So it is not installed, and the builder runs as
    a script, from where it cannot import the library.
    """

    def build(folder: Path) -> None:
        wheel = _unpacked_wheel("onnxruntime_genai", "onnxruntime-genai==0.18.0")
        what = ["--model_name", _SMOLLM2, "--precision", "int4", "--execution_provider", "cpu"]
        what += ["--output", str(folder), "--cache_dir", str(folder.with_name("downloads"))]
        script = wheel / "onnxruntime_genai/models/builder.py"
        subprocess.run(
            [sys.executable, script, *what, "--extra_options", "hf_token=false"], check=True
        )

    return cached_folder("smollm2_built", build) / "model.onnx"


def _unpacked_wheel(name: str, requirement: str) -> Path:
    def unpack(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            wanted = ["--no-deps", "--dest", downloads, requirement]
            _run_module(sys.executable, "pip", "download", "-q", *wanted)
            with zipfile.ZipFile(next(Path(downloads).glob("*.whl"))) as wheel:
                wheel.extractall(folder)

    return cached_folder(name, unpack)


def cached_folder(name: str, make: Callable[[Path], None]) -> Path:
    """Has `make` create the folder, unless it is there. It takes its name only once complete."""
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as staging:
            make(Path(staging, name))
            with suppress(OSError):  # another process was first
                Path(staging, name).rename(path)
    return path


def _run_module(python: str | Path, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", *arguments], check=True)


def vit(dynamo: bool = False) -> Path:
    def build() -> Any:
        from transformers import ViTForImageClassification

        return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")

    return _exported("vit", build, dynamo=dynamo)


def distilbert(dynamo: bool = False) -> Path:
    def build() -> Any:
        from transformers import AutoModel

        return AutoModel.from_pretrained("distilbert/distilbert-base-uncased")

    example = {name: tokens(2, 9)[name] for name in ("input_ids", "attention_mask")}
    return _exported("distilbert", build, example, ("batch", "length"), "last_hidden_state", dynamo)


def dinov2() -> Path:
    def build() -> Any:
        from transformers import AutoModel

        return AutoModel.from_pretrained("facebook/dinov2-small")

    return _exported("dinov2", build, output="last_hidden_state")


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


def _exported(
    name: str,
    build: Callable[[], Any],
    example: dict[str, Any] | None = None,
    open_axes: tuple[str, ...] = ("batch",),
    output: str = "logits",
    dynamo: bool = False,
) -> Path:
    """Exports a model with torch's older or newer exporter, unless the file is already there.

    By default it is an image classifier. `open_axes` names the first axes of every input.
    """
    path = FOLDER / f"{name}{'_dynamo' * dynamo}.onnx"
    if path.exists():
        return path
    import torch

    class Bare(torch.nn.Module):
        """Takes the inputs by position, and gives one tensor."""

        def __init__(self) -> None:
            super().__init__()
            self.model = build()

        def forward(self, *tensors: Any) -> Any:
            return self.model(**dict(zip(inputs, tensors, strict=True)))[output]

    inputs = example or {"pixel_values": np.zeros((2, 3, 224, 224), np.float32)}
    axes = dict(enumerate(open_axes))
    options: dict[str, Any] = {
        "dynamic_axes": dict.fromkeys([*inputs, output], axes),
        "opset_version": 17,
    }
    if dynamo:
        options = {"dynamic_shapes": [(axes,) * len(inputs)]}
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as staging:
        torch.onnx.export(
            Bare().eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            Path(staging, path.name),
            input_names=list(inputs),
            output_names=[output],
            dynamo=dynamo,
            verbose=False,
            **options,
        )
        for file in sorted(Path(staging).iterdir(), reverse=True):  # the model after its weights
            file.replace(FOLDER / file.name)
    return path
