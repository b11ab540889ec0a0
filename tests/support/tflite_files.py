"""Writes small TFLite files, and asks LiteRT what they should give."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import flowengine as fe
from tests.support.nets import assert_matches


@dataclass
class Operand:
    """An input of the model, unless it is constant or variable. For an output, only the type."""

    data: np.ndarray
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    role: str = "input"
    open_axes: tuple = ()
    fields: dict = field(default_factory=dict)  # of the file's tensor, to be set as they are


def constant(data, dtype="int32", **quant):
    return Operand(np.asarray(data, getattr(data, "dtype", dtype)), role="constant", **quant)


def result(dtype, scale=None, zero_point=0):
    return Operand(np.zeros((), dtype), scale, zero_point)


def handle():
    """A tensor that refers to a resource variable."""
    return Operand(np.zeros((), "int32"), fields={"type": schema.TensorType.RESOURCE})


def options(kind, **fields):
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        assert hasattr(table, name), name
        setattr(table, name, value)
    return table


def _tensor(name, operand, buffers):
    tensor = schema.TensorT()
    tensor.name, tensor.shape = name, list(operand.data.shape)
    tensor.type = getattr(schema.TensorType, operand.data.dtype.name.upper())
    tensor.isVariable = operand.role == "variable"
    if operand.open_axes:
        tensor.shapeSignature = [
            -1 if a in operand.open_axes else n for a, n in enumerate(tensor.shape)
        ]
    if operand.role == "constant":
        tensor.buffer = len(buffers)
        buffers.append(schema.BufferT())
        buffers[-1].data = np.frombuffer(operand.data.tobytes(), "uint8")
    if operand.scale is not None:
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.ravel(operand.scale).tolist()
        tensor.quantization.zeroPoint = [operand.zero_point] * np.size(operand.scale)
        tensor.quantization.quantizedDimension = operand.axis
    vars(tensor).update(operand.fields)
    return tensor


class Subgraph:
    """Collects tensors and operators. A tensor goes by its number."""

    def __init__(self, *inputs):
        self.tensors, self.operators, self.outputs, self.results = [], [], [], 0
        self.inputs = [self.tensor(operand) for operand in inputs]

    def tensor(self, operand, name=None):
        self.tensors.append((name or f"x{len(self.tensors)}", operand))
        return len(self.tensors) - 1

    def add(self, kind, inputs, outputs, table=None):
        """An input is a tensor's number, a new operand or None. Returns the outputs' numbers."""
        reads = [
            -1 if x is None else self.tensor(x) if isinstance(x, Operand) else x for x in inputs
        ]
        new = zip(reads, inputs, strict=True)
        self.inputs += [n for n, x in new if isinstance(x, Operand) and x.role == "input"]
        writes = [self.tensor(y, f"y{n}") for n, y in enumerate(outputs, self.results)]
        self.results += len(writes)
        self.operators.append((kind, reads, writes, table))
        return writes

    def one(self, kind, *inputs, dtype="float32", table=None):
        return self.add(kind, inputs, [result(dtype)], table)[0]

    def handle(self, name, container=""):
        table = options("VarHandle", sharedName=name, container=container)
        return self.add("VAR_HANDLE", [], [handle()], table)[0]

    def assign(self, variable, value):
        self.add("ASSIGN_VARIABLE", [variable, value], [])
        return self

    def giving(self, *outputs):
        self.outputs = list(outputs)
        return self


def _operator(kind, reads, writes, table, codes):
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    operator.opcodeIndex, operator.inputs, operator.outputs = len(codes), reads, writes
    codes.append(code)
    code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = {"BROADCAST_TO": 2}.get(kind, 1)
    name = type(table).__name__[:-1]
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode, operator.customOptions = kind, table and list(table)
    elif hasattr(schema.BuiltinOptions, name):
        operator.builtinOptions = table
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
    elif table is not None:
        operator.builtinOptions2 = table
        operator.builtinOptions2Type = getattr(schema.BuiltinOptions2, name)
    return operator


def assemble(main, *others):
    """The model as objects, and its inputs."""
    model = schema.ModelT()
    model.version, model.buffers, model.subgraphs, model.operatorCodes = (
        3,
        [schema.BufferT()],
        [],
        [],
    )
    for source in (main, *others):
        graph = schema.SubGraphT()
        graph.tensors = [_tensor(*each, model.buffers) for each in source.tensors]
        graph.operators = [_operator(*each, model.operatorCodes) for each in source.operators]
        graph.inputs, graph.outputs = source.inputs, source.outputs
        model.subgraphs.append(graph)
    return model, {name: x.data for name, x in (main.tensors[number] for number in main.inputs)}


def describe(kind, inputs, outputs, table=None, *subgraphs):
    """A model of one operator. `table` is builtin options, or a custom operator's bytes."""
    main = Subgraph()
    return assemble(main.giving(*main.add(kind, inputs, outputs, table)), *subgraphs)


def serialise(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert(data, feed, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    outputs = interpreter.get_output_details()  # before DENSIFY renames its own
    for entry in interpreter.get_input_details():
        interpreter.resize_tensor_input(entry["index"], feed[entry["name"]].shape)
    interpreter.allocate_tensors()
    for entry in interpreter.get_input_details():
        interpreter.set_tensor(entry["index"], feed[entry["name"]])
    interpreter.invoke()
    return {entry["name"]: interpreter.get_tensor(entry["index"]) for entry in outputs}


class Session:
    """One LiteRT interpreter, which carries its variables from each call to the next."""

    def __init__(self, data, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        self.interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
        self.interpreter.allocate_tensors()
        details = self.interpreter.get_tensor_details()
        self.places = {each["name"] or f"tensor{each['index']}": each["index"] for each in details}

    def run(self, feed):
        for name, array in feed.items():
            self.interpreter.set_tensor(self.places[name], array)
        self.interpreter.invoke()
        outputs = self.interpreter.get_output_details()
        return self.read(y["name"] or f"tensor{y['index']}" for y in outputs)

    def read(self, names):
        return {name: self.interpreter.get_tensor(self.places[name]) for name in names}


def assert_as_in_litert(engine, description, feed):
    """Codes may differ by one step."""
    data = serialise(description)
    model, expected = engine.load(data), litert(data, feed)
    outputs = model.run(feed)
    assert list(outputs) == list(expected)
    for name, wanted in expected.items():
        if model.outputs[name].quant:
            assert (outputs[name].dtype, outputs[name].shape) == (wanted.dtype, wanted.shape)
            np.testing.assert_allclose(outputs[name].astype(int), wanted, rtol=0, atol=1)
        elif wanted.dtype.kind == "c":
            np.testing.assert_allclose(outputs[name], wanted, rtol=0, atol=1e-5, strict=True)
        else:
            assert_matches({name: outputs[name]}, {name: wanted})
    return model


def refusals_of_damaged(descriptions, copies):
    """Reads copies of each model that have one byte changed. Any error but a FlowError escapes."""
    random, refused = np.random.default_rng(0), 0
    for data in map(serialise, descriptions):
        for _ in range(copies):
            damaged = bytearray(data)
            damaged[random.integers(8, len(data))] = random.integers(256)
            try:
                fe.read_graph(damaged)
            except fe.FlowError:
                refused += 1
    return refused


def run_operator(*description):
    model, feed = describe(*description)
    return list(litert(serialise(model), feed).values())
