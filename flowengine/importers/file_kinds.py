"""Recognises files that are given as a model or as weights by mistake, to explain the error."""

import re
from pathlib import Path

from flowengine.ops.errors import ModelError

# These are long enough that no weights start with one by chance.
_FAILED_DOWNLOADS = {
    b"version https://git-lfs": "it is a Git LFS pointer, so run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype |html[ >]|\?xml )": (
        "it is a web page or XML, so check the address that it came from"
    ),
}
_EXPORT = "export the model to ONNX or TFLite"
_SIGNS = {
    rb"\Z": "it is empty, or truncated to nothing",
    **_FAILED_DOWNLOADS,
    rb"PK\x03\x04.*data\.pkl|\x80[\x02-\x05]": f"it is a PyTorch checkpoint or pickle: {_EXPORT}",
    rb"PK\x03\x04.*(config|metadata)\.json|\x89HDF": f"it is a Keras model, so {_EXPORT}",
    rb"PK\x03\x04|\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|.{257}ustar": (
        "it is an archive, so unpack it"
    ),
    rb'.{4}\0{4}\{"|GGUF': f"it holds only weights, as safetensors or GGUF, so {_EXPORT}",
    rb".{4}ORTM": "it is in ONNX Runtime's own .ort format, so use the .onnx file it came from",
    rb"[\t\n\r -~]+\Z": "it is text, perhaps a server's error message",
}
HEAD = 512  # the bytes at the start of a file that tell its kind


def not_a_model(head: bytes, size: int, subject: str) -> ModelError:
    problem = f"{subject} is not an ONNX or TFLite model"
    for sign, cause in _SIGNS.items():
        if re.match(sign, head, re.DOTALL):
            return ModelError(f"{problem}: {cause}", stage="format")
    return ModelError(f"{problem}, or is truncated ({size} bytes)", stage="format")


def require_weights(path: Path, subject: str) -> None:
    with path.open("rb") as file:
        head = file.read(HEAD)
    for sign, cause in _FAILED_DOWNLOADS.items():
        if re.match(sign, head):
            raise ModelError(f"{subject} holds no weights: {cause}")
