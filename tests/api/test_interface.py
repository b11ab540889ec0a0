"""Pins the public names, signatures and options. Programs rely on each line of interface.txt.

After adding to the interface, `python -m tests.api.test_interface` writes the file again. A line
may change only in a way that keeps old calls working.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import typer.main

import flowengine as fe
from flowengine import compat, layers, onnx_backend, plugins, testing
from flowengine.cli.app import app
from flowengine.compat import errors, litert
from flowengine.serving.grpc_server import Methods
from flowengine.serving.http_app import make_app
from flowengine.serving.limits import Limits
from flowengine.serving.service import Service

PINNED = Path(__file__).parents[1] / "interface.txt"


def signature(function):
    """Without annotations, whose text depends on the versions of Python and NumPy."""
    given = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in given.parameters.values()]
    prefix = " [async]" * inspect.iscoroutinefunction(function)
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"{inspect.Signature(parameters)}{prefix}")


def describe_class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name}: {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    if issubclass(kind, enum.Enum):
        yield f"{name}: {', '.join(kind.__members__)}"
        return
    yield f"{name}{signature(kind) if name in CONSTRUCTED else ''}"
    own = [base for base in kind.__mro__ if base.__module__.startswith("flowengine")]
    fields = (
        {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else ()
    )
    fields = {*fields, *(inspect.get_annotations(kind) if name.startswith("plugins.") else ())}
    for member in sorted({*fields, *(member for base in own for member in vars(base))}):
        if not member.startswith("_") and member in MEMBERS.get(name, [member]):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


CONSTRUCTED = {"Engine", "AsyncEngine", "BatchPredictor", "Graph", "Quant", "layers.LstmGate"}
CONSTRUCTED |= {"testing.SimulatedDevice", "compat.InferenceSession", "compat.litert.Interpreter"}
# These classes serve the engine too. The manual lists only these of their members.
MEMBERS = {
    "Graph": ["call", "constant", "dag", "input", "output"],
    "Value": ["dtype", "name", "quant", "rank", "shape", "type"],
    "TensorType": ["dequantize", "dtype", "of", "quant", "quantize", "rank", "shape"],
    "Quant": ["axis", "scale", "zero_point"],
    "Plan": ["dag", "describe", "to_dict", "to_dot"],
    "testing.SimulatedDevice": ["from_trace"],
}


def interface():
    for module in (fe, layers, testing, compat, errors, litert, onnx_backend, plugins):
        for member in sorted(module.__all__):
            name = f"{module.__name__}.{member}".removeprefix("flowengine.")
            value = getattr(module, member)
            if inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield f"{name}{signature(value) if callable(value) else ''}"
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        options = (option for each in command.params for option in each.opts if option[0] == "-")
        yield " ".join(["flowengine", name, *options])
    yield from served_routes()


def served_routes():
    service = Service({}, [], Limits(*[1] * len(dataclasses.fields(Limits))), None)
    for route in sorted(make_app(service).routes, key=lambda route: route.path):
        yield f"{min(route.methods)} {route.path}"
    yield from (f"rpc {name}" for name in sorted(Methods(service).handlers))


def test_the_interface_is_as_it_was_pinned():
    assert list(interface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
