"""One subgraph of an interpreter: its tensors' present shapes and contents, and its runs."""

import operator
from typing import Any

import numpy as np

from flowengine.compat.errors import also
from flowengine.compat.litert.details import Details, constant_of, details_of, element_type
from flowengine.compat.litert.errors import raising
from flowengine.compat.litert.models import Settings, Shape, SubgraphModel, result_shapes
from flowengine.compat.litert.variables import Resources, Variables
from flowengine.importers.tflite.outline import DeclaredTensor
from flowengine.ops.errors import FlowError, InputError
from flowengine.ops.types import Array, format_shape


class Subgraph:
    """A tensor goes by its index in the file. Inputs and outputs are held in arrays."""

    def __init__(
        self, settings: Settings, number: int, resources: Resources, compresses_zero_points: bool
    ) -> None:
        self.outline = settings.file.subgraphs[number]
        self._resources, self._compresses_zero_points = resources, compresses_zero_points
        self._loader = SubgraphModel(settings, number)
        self._variables = Variables()
        self._is_allocated = False
        self._shapes: dict[int, Shape] = {}  # of tensors that have been resized, and have no array
        self._arrays: dict[int, Array] = {}
        self._feed: dict[str, Array] = {}  # the inputs' arrays, by the model's names
        self._results: dict[str, int] = {}  # the model's outputs that go into arrays
        self._in_place = set(self._loader.variable_inputs)  # tensors whose arrays a run must keep

    def details(self, index: int) -> Details:
        tensor, shape = self.outline.tensor(index), self._shape(index)
        return details_of(tensor, index, shape, self._compresses_zero_points)

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        """Scripts also resize outputs and variables, whose shapes then follow the inputs'."""
        with raising(RuntimeError):
            index = self._checked(index)
            if shape == self._shape(index):
                return
            tensor = self.outline.tensor(index)
            declared = tensor.shape_signature or tensor.shape
            problem = f"cannot resize {self._subject(index)} to {format_shape(shape)}"
            if tensor.raw.size:
                raise InputError(f"{problem}: it is a constant")
            if min(shape, default=0) < 0:
                raise InputError(f"{problem}: an extent is negative")
            if len(shape) != len(declared) and (strict or (declared and self._is_input(index))):
                raise InputError(f"{problem}: the file gives it {len(declared)} axes")
            if strict and any(a not in (-1, b) for a, b in zip(declared, shape, strict=True)):
                raise InputError(
                    f"{problem}: with strict=True only an axis of -1 may change, and its shape "
                    f"signature is {format_shape(declared)}"
                )
        self._shapes[index], self._is_allocated = shape, False
        self._arrays.pop(index, None)

    def allocate(self) -> None:
        """After a resize it starts the variable tensors anew, as LiteRT does."""
        if self._is_allocated:
            return
        loader = self._loader
        with raising(RuntimeError):
            inputs = {name: self._shape(index) for name, index in loader.inputs.items()}
            held = {key: x.shape for key, x in self._resources.collect().items()}
            model = loader.model_for(inputs | held)
            after = result_shapes(model, inputs)
            self._variables.reset(model, after)
            self._results = {name: n for name, n in loader.outputs.items() if self._is_result(n)}
            shapes = {loader.inputs[name]: shape for name, shape in inputs.items()}
            for name, index in self._results.items():
                if name in after and shapes.setdefault(index, after[name]) != after[name]:
                    needed = format_shape(after[name])
                    raise InputError(f"{self._subject(index)} must be resized to {needed}")
            self._arrays = {index: self._array_for(index, s) for index, s in shapes.items()}
        self._feed = {name: self._arrays[index] for name, index in loader.inputs.items()}
        self._shapes, self._is_allocated = {}, True
        self._reset_variable_inputs()

    def invoke(self) -> None:
        if not self._is_allocated:
            problem = "call allocate_tensors() before invoke(), and again after a resize"
            raise also(InputError(problem), RuntimeError)
        try:
            if self._resources.holder is not self._variables or self._loader.is_inherited:
                self._take_resources()
            results = self._variables.run(self._feed)
        except FlowError as error:  # `raising` is too slow to enter in every run
            raise also(error, RuntimeError) from None
        for name, index in self._results.items():
            array = self._arrays.get(index) if index in self._in_place else None
            if array is not None and array.shape == results[name].shape:
                np.copyto(array, results[name])
            else:
                self._arrays[index] = results[name]

    def reset_variable_tensors(self) -> None:
        if self._variables.names:
            self._resources.collect()
            self._variables.reset(self._variables.model)
        self._reset_variable_inputs()

    def get(self, index: int) -> Array:
        """As in LiteRT, a tensor with no axes comes as a NumPy scalar."""
        if (index := self._checked(index)) in self._variables.names:
            return self._variables.read()[index]
        return self._array(index).copy()[()]

    def set(self, index: int, value: Any) -> None:
        index, value = self._checked(index), np.asarray(value)
        array = self._array(index)
        if value.dtype != array.dtype:
            raise InputError(
                f"{self._subject(index)} must have dtype {array.dtype}, got {value.dtype}"
            )
        if value.shape != array.shape:
            raise InputError(
                f"{self._subject(index)} must have shape {format_shape(array.shape)}, got "
                f"{format_shape(value.shape)}. To change it, call resize_tensor_input() and then "
                "allocate_tensors()"
            )
        if not array.flags.writeable:
            raise InputError(f"{self._subject(index)} is a constant, which cannot be set")
        array[...] = value

    def view(self, index: int) -> Array:
        array = self._array(index := self._checked(index))
        self._in_place.add(index)
        return array.view()

    def _reset_variable_inputs(self) -> None:
        for index in self._loader.variable_inputs:
            if index in self._arrays:
                self._arrays[index].fill(self.details(index)["quantization"][1])

    def _take_resources(self) -> None:
        """Starts a state from the resource variables' newest values, if there are any."""
        values = self._resources.collect()
        if values or self._loader.is_inherited:
            arrays = {**self._feed, **values}
            model = self._loader.model_for({name: x.shape for name, x in arrays.items()})
            newest = self._variables.read()
            newest.update(values.items())
            self._variables.start(model, newest)
        self._resources.holder = self._variables

    def _array(self, index: int) -> Array:
        if (array := self._arrays.get(index)) is not None:
            return array
        if index in self._variables.names:
            return self._variables.view(index)
        if (tensor := self.outline.tensor(index)).raw.size:
            return constant_of(tensor)
        raise InputError(f"{self._subject(index)} has no data: {self._why_empty(index, tensor)}")

    def _why_empty(self, index: int, tensor: DeclaredTensor) -> str:
        if not self._is_allocated:
            return "call allocate_tensors() first"
        if index in self._loader.outputs.values():
            return "its shape depends on the inputs' data, so call invoke() first"
        if index in self.outline.results() and tensor.type_name != "resource":
            return "intermediate tensors are kept only with experimental_preserve_all_tensors=True"
        return "it is a resource variable's handle, or no operator computes it"

    def _array_for(self, index: int, shape: Shape) -> Array:
        if (array := self._arrays.get(index)) is not None and array.shape == shape:
            return array
        return np.zeros(shape, element_type(self.outline.tensor(index)))

    def _shape(self, index: int) -> Shape:
        if index in self._arrays:
            return self._arrays[index].shape
        unresized = self._variables.shape(index) or self.outline.tensor(index).shape
        return self._shapes.get(index, tuple(unresized))

    def _is_result(self, index: int) -> bool:
        """An output may also be an input, a constant or a variable, and is then held as one."""
        tensor = self.outline.tensor(index)
        if self._is_input(index):
            return tensor.is_variable
        return not (tensor.raw.size or index in self._variables.names)

    def _is_input(self, index: int) -> bool:
        return index in self.outline.inputs

    def _checked(self, index: int) -> int:
        number = operator.index(index)
        if not 0 <= number < self.outline.size:
            raise InputError(f"there is no tensor {number}: the subgraph has {self.outline.size}")
        return number

    def _subject(self, index: int) -> str:
        return f"tensor {index} ({self.outline.tensor(index).name!r})"
