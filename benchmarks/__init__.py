"""Paired speed comparisons. Run them with `make bench`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports each use to its makers
