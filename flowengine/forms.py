"""The form of a request, and the case of a model's inputs that it belongs to."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flowengine.importers.interface import Given, InputCase, Interface, axis_size
from flowengine.inputs import as_shape, by_name, require_shape, sizes_of
from flowengine.ops.assumptions import USUAL_SIZE, Squeezed
from flowengine.ops.errors import InputError
from flowengine.ops.sizes import Dim, names_in
from flowengine.ops.types import TensorType
from flowengine.ops.value_types import input_parts, is_sequence, members_of
from flowengine.python_values import members


class Form(NamedTuple):
    """Which inputs a request gives, and the shapes of their parts."""

    given: Given
    shapes: Mapping[str, Sequence[int]]
    squeezed: Squeezed = ()  # which an earlier attempt at the request has found


def form_of(interface: Interface, shapes: Any) -> Form:
    """From a shape for each input, or for a sequence a list of them. Fixed ones may be left out."""
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"shapes must be a dict from input names to shapes, got {shapes!r}")
    required, types = interface.inputs, interface.all_inputs
    fixed = {n: t.shape for n, t in required.items() if isinstance(t, TensorType) and t.is_static}
    named = by_name({**fixed, **(shapes or {})}, required, interface.optional_inputs)
    given, parts = [], dict[str, Sequence[int]]()
    for name, shape in named.items():
        kind = types[name]
        items = members(name, shape, kind) if is_sequence(kind) else None
        given.append((name, len(items or ())))
        for number, (member, tensor) in enumerate(members_of(name, kind, given[-1][1]).items()):
            parts.update(dict.fromkeys(input_parts(member, tensor), (1,)))  # for a text's table
            extents = as_shape(member, shape if items is None else items[number])
            parts[member] = () if tensor.shape == () and extents == (1,) else extents  # as in a run
    return Form(tuple(given), parts)


def declared_parts(interface: Interface, form: Form) -> dict[str, TensorType]:
    """The parts' types as the model declares them. An unknown rank is the one in the form."""
    types = {}
    for name, kind in interface.parts(form.given).items():
        shape = form.shapes[name]
        assert kind.dtype is not None
        dims = tuple(axis_size(name, axis) for axis in range(len(shape)))
        types[name] = kind if isinstance(kind, TensorType) else TensorType(kind.dtype, dims)
        require_shape(name, shape, types[name])
    return types


def case_of(interface: Interface, form: Form) -> InputCase:
    """Axes that share a name in the file, but differ in extent here, get different names."""
    sizes: dict[Dim, dict[int, Dim]] = defaultdict(dict)  # for each extent that a name stands for

    def renamed(name: str, axis: int, dim: Dim) -> Dim:
        if isinstance(dim, int) or str(dim) in interface.callers_names:
            return dim
        new = axis_size(name, axis) if sizes[dim] else dim
        return sizes[dim].setdefault(form.shapes[name][axis], new)

    parts = {
        name: replace(tensor, dims=tuple(renamed(name, *pair) for pair in enumerate(tensor.dims)))
        for name, tensor in declared_parts(interface, form).items()
    }
    return InputCase(form.given, parts, sizes_of(form.shapes, parts), form.squeezed)


def with_fixed_axes(case: InputCase, highest_rank: int) -> InputCase:
    """The inputs of up to that rank get the example's extents, for a layer that needs numbers."""
    parts = {
        name: replace(kind, dims=kind.shape_at(case.example or {}))
        for name, kind in case.parts.items()
        if kind.rank <= highest_rank
    }
    return replace(case, parts={**case.parts, **parts})


def unusual_cases(interface: Interface) -> Iterator[InputCase]:
    """A few cases to try before calling a model invalid, because its usual case is."""
    usual = interface.usual_case()
    if interface.optional_inputs:
        yield interface.case_giving(interface.all_inputs)
    if interface.repeats_names:
        yield replace(usual, parts={n: _with_own_sizes(n, t) for n, t in usual.parts.items()})
    if names := names_in(tuple(usual.parts.values())):
        ones = dict.fromkeys(names, 1)
        yield replace(usual, example=ones)
        firsts = names_in(tuple(kind.dims[:1] for kind in usual.parts.values()))
        yield replace(usual, example=ones | dict.fromkeys(names - firsts, USUAL_SIZE))


def _with_own_sizes(name: str, tensor: TensorType) -> TensorType:
    dims = (d if isinstance(d, int) else axis_size(name, n) for n, d in enumerate(tensor.dims))
    return replace(tensor, dims=tuple(dims))


def blame_axis_names(interface: Interface, form: Form) -> None:
    """Raises the error that names two inputs, if the form has two extents for one name."""
    sizes_of(form.shapes, declared_parts(interface, form))


def key_of(case: InputCase) -> Hashable:
    """All of a case but its example."""
    return case.given, tuple(case.parts.items()), case.squeezed
