"""The TFLite importer. Importing the operator modules registers their converters."""

from flowengine.importers.tflite import arithmetic, neural, rare, tensors

__all__ = ["arithmetic", "neural", "rare", "tensors"]
