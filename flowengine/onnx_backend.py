"""ONNX's standard backend interface, as `onnx.backend.test` and other tools expect it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from flowengine.engine import Engine, Model
from flowengine.inputs import listed
from flowengine.ops.errors import InputError, UnsupportedError

__all__ = [
    "Backend",
    "Prepared",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class Prepared(base.BackendRep):
    """A loaded model behind ONNX's `BackendRep` interface. `model` is the flowengine `Model`."""

    def __init__(self, model: Model, names: Sequence[str] | None = None) -> None:
        """`names` are those of the inputs that a list holds: by default the required ones."""
        self.model, self._names = model, list(model.inputs if names is None else names)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes a dict, a list in the model's order, or one array. The options are `Model.run`'s.

        The results can be indexed by position and by name.
        """
        if isinstance(inputs, list | tuple):
            if len(inputs) != len(self._names):
                raise InputError(
                    f"got {len(inputs)} inputs, but the model takes {listed(self._names)}"
                )
            inputs = dict(zip(self._names, inputs, strict=True))
        outputs = self.model.run(inputs, **options)
        return base.namedtupledict("Outputs", list(outputs))(*outputs.values())


class Backend(base.Backend):
    """flowengine as an ONNX backend. Its methods are also functions of this module."""

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        engine: Engine | None = None,
        **options: Any,
    ) -> Prepared:
        """Loads onto `engine`, or onto a default one. The options are `Engine.load`'s."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"device must be 'CPU', got {device!r}: pass engine= for others")
        loaded = (engine or _default_engine()).load(model, **options)
        if not isinstance(model, onnx.ModelProto):
            return Prepared(loaded)
        inputs = model.graph.input
        names = [
            x.name for x in inputs if x.name in loaded.inputs or x.type.HasField("optional_type")
        ]
        return Prepared(loaded, names)

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **options)
        try:
            return prepared.run(inputs)
        finally:
            prepared.model.close()

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest by default. The outputs' types need no `outputs_info`."""
        if not isinstance(inputs, Mapping):
            names = list(filter(None, node.input))
            if len(inputs) != len(names):
                raise InputError(f"got {len(inputs)} inputs, but the node takes {listed(names)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        codes = {n: onnx.helper.np_dtype_to_tensor_dtype(a.dtype) for n, a in arrays.items()}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.helper.make_tensor_value_info(n, codes[n], a.shape) for n, a in arrays.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        domain = "" if node.domain == "ai.onnx" else node.domain
        known = (s.since_version for s in onnx.defs.get_all_schemas() if s.domain == domain)
        opset = onnx.helper.make_opsetid(
            domain, options.pop("opset_version", max(known, default=1))
        )
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, arrays, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


@functools.cache
def _default_engine() -> Engine:
    return Engine()


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
