"""The ONNX importer. Importing the operator modules registers their converters."""

from flowengine.importers.onnx import arithmetic, neural, quantized, tensors

__all__ = ["arithmetic", "neural", "quantized", "tensors"]
