"""`IOBinding`: the memory from which a session's runs read, and to which they write."""

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from flowengine.compat.errors import misuse
from flowengine.compat.values import ElementType, OrtValue, at_address, device_named, moved
from flowengine.devices.errors import HandleError
from flowengine.devices.tensors.handle import Tensor
from flowengine.engine import Engine, Model
from flowengine.inputs import listed
from flowengine.ops.errors import InputError
from flowengine.ops.types import format_shape
from flowengine.ops.value_types import is_numeric

if TYPE_CHECKING:
    from flowengine.compat.options import RunOptions


class _Session(Protocol):
    """What a binding uses of its `InferenceSession`."""

    _engine: Engine
    _model: Model

    def _run(
        self, feed: Any, options: "RunOptions | None", into: Any, keep_on_device: bool
    ) -> dict[str, Any]: ...


class IOBinding:
    """A session's inputs and outputs, each bound to some memory, for `run_with_iobinding`.

    Kernels read and write that memory itself, wherever their device can reach it.
    """

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, OrtValue] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._devices: dict[str, str] = {}  # of the outputs that runs allocate

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        """Each run reads the array as it is then."""
        self.bind_ortvalue_input(name, OrtValue(arr_on_cpu))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """The memory at `buffer_ptr` must stay allocated for as long as runs read it."""
        _require_host(device_type, device_id)
        self.bind_ortvalue_input(name, at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        model = self._session._model
        if name not in model.inputs and name not in model.optional_inputs:
            raise misuse(f"the model has no input {name!r}: it takes {listed(model.inputs)}")
        self._inputs[name] = _checked(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, a run allocates it, and later runs of that shape overwrite it."""
        if buffer_ptr is None:
            device = device_named(device_type, device_id)
            self.bind_ortvalue_output(name, OrtValue(None))
            self._devices[name] = device
            return
        if element_type is None or shape is None:
            raise InputError("an output with a buffer_ptr needs an element_type and a shape too")
        _require_host(device_type, device_id)
        self.bind_ortvalue_output(name, at_address(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if name not in (known := self._session._model.outputs):
            raise misuse(f"the model has no output {name!r}: it gives {listed(known)}")
        self._outputs[name] = _checked(ortvalue)
        self._devices.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were first bound."""
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [copy.deepcopy(value._for(None)) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._devices.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for: a copy to a device is complete when its call returns."""

    def synchronize_outputs(self) -> None:
        """There is nothing to wait for: the outputs are complete when the run returns."""

    def _run(self, options: "RunOptions | None") -> None:
        if not self._outputs:
            raise InputError("no output is bound: call bind_output first")
        session, engine = self._session, self._session._engine
        feed = {name: value._for(engine) for name, value in self._inputs.items()}
        into = {
            name: value._content
            for name, value in self._outputs.items()
            if value.is_tensor() and value._engine in (None, engine)
        }
        is_for_device = any(device != "cpu" for device in self._devices.values())
        keep = is_for_device and all(map(is_numeric, session._model.outputs.values()))
        try:
            results = session._run(feed, options, into, keep)
        except HandleError:
            # Kernels cannot write to an output that is also an input, as ONNX Runtime allows, or
            # whose shape has changed. So the results go to new memory, and are stored from there.
            into = {}
            results = session._run(feed, options, into, keep)
        values = {
            name: OrtValue(results[name], engine if isinstance(results[name], Tensor) else None)
            for name in self._outputs
            if name not in into
        }
        fitting = {name for name, value in values.items() if self._fits(name, value)}
        for name, value in values.items():
            if name in fitting:
                self._outputs[name].update_inplace(value)
            else:
                self._outputs[name] = moved(value, self._devices[name])

    def _fits(self, name: str, result: OrtValue) -> bool:
        """Whether it can be copied to the bound memory. That must be so if the caller gave it."""
        found, bound = _type_of(result), _type_of(self._outputs[name])
        if found != bound and name not in self._devices:
            raise InputError(f"output {name!r} is {found}, but it is bound to {bound}")
        return found == bound and result.is_tensor()


def _type_of(value: OrtValue) -> str:
    if not value.is_tensor():
        return "a value that is not a tensor"
    return f"{value._content.dtype}{format_shape(value.shape())}"


def _checked(value: object) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise misuse(f"expected one of flowengine's OrtValues, got {type(value)}")
    return value


def _require_host(device_type: str, device_id: int) -> None:
    if device_named(device_type, device_id) != "cpu":
        raise misuse("OpenCL memory has no addresses: bind an OrtValue instead")
