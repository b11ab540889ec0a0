"""Writes docs/support.md, by asking each device about the workloads of the test suites' cases.

Run `python -m tests.support.tables` after changing a layer, an operator or a kernel.
"""

import textwrap
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import flowengine as fe
from flowengine.devices.kernels.lowering import refusal
from flowengine.devices.kernels.target import Target
from flowengine.devices.opencl.platforms import GPU_TARGET
from flowengine.importers.onnx.node import CONVERTERS
from flowengine.importers.tflite.coverage import LEFT_OUT
from flowengine.ops.control import ControlOp
from flowengine.ops.deferred import Decision
from flowengine.ops.types import NARROW_DTYPES
from tests.devices.test_operators import FAMILIES
from tests.support import layer_cases, tflite_cases
from tests.support.nets import Net
from tests.support.tflite_files import describe, serialise

PAGE = Path(__file__).parents[2] / "docs" / "support.md"
TARGETS = {"cpu": replace(Target.for_cpu(8), narrow_dtypes=NARROW_DTYPES), "opencl": GPU_TARGET}
SHORT = {
    "float32": "f32",
    "float16": "f16",
    "int32": "i32",
    "int64": "i64",
    "bool": "bool",
    "quint8": "qu8",
    "qint8": "qi8",
    "qint8 per axis": "qi8/axis",
    "qint16": "qi16",
    "uint8": "u8",
    "int8": "i8",
}
INTRODUCTION = """\
# Layers and operators by device and type

`python -m tests.support.tables` generates this page. Each row has the types in which the test suite
checks that layer or operator, and the devices that run it wholly in their own kernels. Other types
may work too: `plan.to_dict()` says where each workload of your model runs.

`qu8`, `qi8` and `qi16` are quantized, and `qi8/axis` has weights with a scale for each channel.
"""
TFLITE_OTHERS = """
MediaPipe's Convolution2DTransposeBias runs as TRANSPOSE_CONV does. MULTINOMIAL, RANDOM_UNIFORM and
RANDOM_STANDARD_NORMAL run on `reference`. VAR_HANDLE, READ_VARIABLE, ASSIGN_VARIABLE and
CALL_ONCE become [a model's state](tflite.md#variables), and need no kernel. Every other builtin
operator is refused at load:

"""


def devices_for(workloads):
    real = [workload for workload in workloads if not isinstance(workload.op, ControlOp | Decision)]
    able = {name for name, target in TARGETS.items() if not any(refusal(w, target) for w in real)}
    return able | {"reference"}


def layer_rows():
    for case in layer_cases.CASES:
        for type_name in case.types:
            graph = fe.Graph()
            layer_cases.Trial(case, type_name, graph)
            yield case.layer, type_name, devices_for(graph.workloads)


def tflite_rows():
    for kind, dtype, make in tflite_cases.CASES:
        maker = tflite_cases.maker_for(dtype)
        inputs, outputs, *rest = make(maker)
        graph = fe.read_graph(serialise(describe(kind, inputs, outputs, *rest)[0]))
        is_code = maker.is_code and any(x and x.scale is not None for x in (*inputs, *outputs))
        yield kind, "q" * is_code + dtype, devices_for(graph.workloads)


def onnx_rows():
    for opset, build in FAMILIES.values():
        net = Net(opset)
        graph = fe.read_graph(net.model(*build(net)))
        for node in net.nodes:
            operand = graph.tensors[node.input[node.op_type == "Where"]]
            workloads = [w for w in graph.workloads if node.name in w.sources]
            yield node.op_type, operand.dtype.name, devices_for(workloads)


def table(title, heading, rows):
    found = defaultdict(dict)
    for name, type_name, devices in rows:
        found[name][type_name] = found[name].get(type_name, devices) & devices
    lines = [
        f"## {title}",
        "",
        f"| {heading} | `reference` | `cpu` | `opencl` |",
        "|---|---|---|---|",
    ]
    for name, types in sorted(found.items()):
        cells = [
            " ".join(short for full, short in SHORT.items() if device in types.get(full, ()))
            for device in ("reference", "cpu", "opencl")
        ]
        cells[1:] = ["all" if cell == cells[0] else cell or "none" for cell in cells[1:]]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def tflite_reasons():
    kinds = defaultdict(list)
    for kind, reason in sorted(LEFT_OUT.items()):
        kinds[reason].append(kind)
    rows = [f"| {', '.join(each)} | {reason} |" for reason, each in kinds.items()]
    return "\n".join(["| Operators | Reason |", "|---|---|", *rows]) + "\n"


def page():
    layers = table("Layers", "Layer", layer_rows())
    tflite = table("TFLite operators", "Operator", tflite_rows()) + TFLITE_OTHERS + tflite_reasons()
    onnx = table("ONNX operators", "Operator", onnx_rows())
    every = "These have a converter. The rest of the standard is [run otherwise](onnx.md)."
    listed = textwrap.fill(", ".join(sorted(CONVERTERS)), 100) + "\n"
    return "\n".join([INTRODUCTION, layers, tflite, onnx, every + "\n", listed])


if __name__ == "__main__":
    PAGE.write_text(page())
