"""Works out the block size of a file that ONNX Runtime saved at ORT_ENABLE_ALL.

At that level it gives convolutions the NCHWc layout: channels are padded to whole blocks, and a
block's channels are the innermost axis, in tensors and in weights. A block has 8 or 16 channels,
to suit the CPU that saved the file. The file does not say which, and the tensors' declared shapes
are the same in both. But its channel counts often fit only one of the two. If they fit both,
the file is read as ONNX Runtime would read it on this CPU.

The converters keep the padding, and leave tensors in their ordinary order.
"""

import copy
import warnings
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper

from flowengine.importers.onnx.protos import array_of
from flowengine.importers.onnx.structure import in_order
from flowengine.importers.onnx.views import GraphView, NodeView
from flowengine.importers.onnx.wire import TensorData
from flowengine.ops.errors import UnsupportedError

DOMAIN = "com.microsoft.nchwc"
_BLOCK_SIZES = (8, 16)
# What ONNX Runtime applies to blocked tensors as they are. The order within them does not matter.
_ORDERLESS = {
    *("Add", "Sum", "Mul", "Concat", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Clip", "Gelu"),
    *("HardSigmoid", "HardSwish", "com.microsoft.Gelu", "com.microsoft.QuickGelu"),
}


def has_blocks(main: GraphView) -> bool:
    return any(node.domain == DOMAIN for graph in _graphs(main) for node in graph.nodes)


def with_block_size(main: GraphView, data: TensorData) -> GraphView:
    """If it has NCHWc nodes, a copy in which each has the attribute `block_size`."""
    if not has_blocks(main):
        return main
    changed = copy.deepcopy(main.proto)
    graphs = list(_graphs(GraphView(changed)))
    sizes = [size for size in _BLOCK_SIZES if all(_fits(g, size, data) for g in graphs)]
    nodes = [node for graph in graphs for node in graph.nodes if node.domain == DOMAIN]
    if not sizes:
        raise _refusal("its channel counts fit blocks of neither 8 nor 16")
    if len(sizes) > 1 and any(node.op_type == "Conv" for node in nodes):
        sizes = [_own_block_size()]
    for node in nodes:
        node.proto.attribute.append(helper.make_attribute("block_size", sizes[0]))
    for graph in graphs:
        for node in _blocked_nodes(graph):
            if node.op_type == "Reshape":  # it only sets the blocks apart, for a broadcast
                node.proto.op_type = "Identity"
                del node.proto.input[1:], node.proto.attribute[:]
    return GraphView(changed)


def _own_block_size() -> int:
    """The one that ONNX Runtime uses on this CPU."""
    simd = np.show_config("dicts")["SIMD Extensions"]
    features = {*simd["baseline"], *simd.get("found", ())}
    if features.isdisjoint({"SSE2", "X86_V2"}):
        raise _refusal("it does not show whether its weights are in blocks of 8 or 16 channels")
    size = 8 if features.isdisjoint({"AVX512F", "X86_V4"}) else 16
    warnings.warn(
        f"ONNX Runtime saved this model in a layout for one kind of CPU ({DOMAIN}). Its results "
        f"are right only if that CPU had {'AVX-512' if size == 16 else 'no AVX-512'}, like this "
        "one. Save it at ORT_ENABLE_EXTENDED to use it anywhere",
        stacklevel=2,
    )
    return size


def _refusal(problem: str) -> UnsupportedError:
    return UnsupportedError(
        f"ONNX Runtime saved this model in a layout for one kind of CPU ({DOMAIN}), and {problem}: "
        "use the original model, or save it at ORT_ENABLE_EXTENDED"
    )


def _graphs(graph: GraphView) -> Iterator[GraphView]:
    yield graph
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _graphs(subgraph)


def _blocked_nodes(graph: GraphView) -> Iterator[NodeView]:
    """The nodes that read or write blocked tensors, in order."""
    blocked: set[str] = set()
    scalars = {tensor.name for tensor in graph.proto.initializer if set(tensor.dims) <= {1}}
    for node in in_order(graph.nodes):
        if node.domain != DOMAIN and blocked.isdisjoint(node.inputs):
            continue
        is_orderless = node.operator in _ORDERLESS and set(node.inputs) <= {*blocked, *scalars, ""}
        if not (is_orderless or node.domain == DOMAIN or node.operator == "Reshape"):
            raise _refusal(f"node {node.name!r} ({node.op_type}) depends on that layout")
        blocked.update(node.outputs if node.op_type != "ReorderOutput" else ())
        yield node


def _fits(graph: GraphView, size: int, data: TensorData) -> bool:
    """Whether a CPU with this block size could have written the graph."""
    constants: dict[str, TensorProto] = {tensor.name: tensor for tensor in graph.proto.initializer}
    channels: dict[str, int | None] = {}  # of each blocked tensor, with the padding, if known
    for node in _blocked_nodes(graph):
        numbers = {name: attribute.i for name, attribute in node.attributes.items()}
        counts = [channels.get(name) for name in node.inputs]
        operand = constants.get(node.inputs[1]) if len(node.inputs) > 1 else None
        count, fits = next(iter(counts), None), True
        if node.op_type == "Conv" and operand and len(operand.dims) == 4:
            count, depth = operand.dims[:2]
            if node.inputs[0] in channels:
                fits = depth % size == 0 or (depth == 1 and numbers.get("group") == count)
            else:  # with fewer channels than a block, it reads an ordinary tensor
                fits = depth < size
            fits &= count % size == 0
        elif node.op_type == "ReorderOutput" and count is not None:
            fits = 0 <= count - numbers.get("channels", 0) < size
        elif node.op_type == "Reshape":
            shape = array_of(operand, data).ravel().tolist() if operand else []
            fits = len(shape) == 4 or (len(shape) == 5 and shape[-1] == size)
        elif node.op_type == "Concat":
            count = None if None in counts else sum(filter(None, counts))
        if not fits:
            return False
        channels.update(
            dict.fromkeys(node.outputs if node.op_type != "ReorderOutput" else (), count)
        )
    return True
