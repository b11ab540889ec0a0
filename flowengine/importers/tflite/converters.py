"""The table of converters, once importing the operator modules has filled it."""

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
from flowengine.importers.tflite.node import CONVERTERS

__all__ = [
    "CONVERTERS",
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
