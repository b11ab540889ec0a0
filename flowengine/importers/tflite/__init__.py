"""The TFLite importer. Importing the operator modules registers their converters."""

from flowengine.importers.tflite import (
    arithmetic,
    control,
    indexing,
    neural,
    random,
    rare,
    recurrent,
    resources,
    slicing,
    stablehlo,
    suppression,
    tensors,
)

__all__ = [
    "arithmetic",
    "control",
    "indexing",
    "neural",
    "random",
    "rare",
    "recurrent",
    "resources",
    "slicing",
    "stablehlo",
    "suppression",
    "tensors",
]
