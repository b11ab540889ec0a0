"""Writes TFLite files of one operator, and asks LiteRT what they should give."""

from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


@dataclass
class Operand:
    """An input of the model, unless it is constant or variable. For an output, only the type."""

    data: np.ndarray
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    role: str = "input"
    open_axes: tuple = ()


def constant(data, dtype="int32", **quant):
    return Operand(np.asarray(data, getattr(data, "dtype", dtype)), role="constant", **quant)


def result(dtype, scale=None, zero_point=0):
    return Operand(np.zeros((), dtype), scale, zero_point)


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
    return tensor


def describe(kind, inputs, outputs, table=None):
    """The model as objects, and its inputs. `table` is builtin options, or a custom op's bytes."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    model.version, model.buffers = 3, [schema.BufferT()]
    model.subgraphs, model.operatorCodes, graph.operators = [graph], [code], [operator]
    code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode, operator.customOptions = kind, table and list(table)
    elif table is not None:
        operator.builtinOptions = table
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(table).__name__[:-1])
    code.version = {"BROADCAST_TO": 2}.get(kind, 1)

    graph.tensors, graph.inputs, operator.inputs, feed = [], [], [], {}
    for operand in inputs:
        number = len(graph.tensors)
        operator.inputs.append(-1 if operand is None else number)
        if operand is not None:
            graph.tensors.append(_tensor(f"x{number}", operand, model.buffers))
            if operand.role == "input":
                graph.inputs.append(number)
                feed[f"x{number}"] = operand.data
    graph.outputs = operator.outputs = [len(graph.tensors) + n for n in range(len(outputs))]
    graph.tensors += [_tensor(f"y{n}", operand, model.buffers) for n, operand in enumerate(outputs)]
    return model, feed


def serialise(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert(data, feed, kernels=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=kernels)
    for entry in interpreter.get_input_details():
        interpreter.resize_tensor_input(entry["index"], feed[entry["name"]].shape)
    interpreter.allocate_tensors()
    for entry in interpreter.get_input_details():
        interpreter.set_tensor(entry["index"], feed[entry["name"]])
    interpreter.invoke()
    return {e["name"]: interpreter.get_tensor(e["index"]) for e in interpreter.get_output_details()}


def run_operator(*description):
    model, feed = describe(*description)
    return list(litert(serialise(model), feed).values())
