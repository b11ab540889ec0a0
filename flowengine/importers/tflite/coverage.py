"""Which operators and versions are read, and why each other builtin operator is not."""

from collections import defaultdict

from flowengine.importers.operands import unsupported_operators
from flowengine.importers.tflite.converters import CONVERTERS
from flowengine.importers.tflite.model import Model

# An operator's version rises when it gains a type or an option. A file with a later one than this
# may have an option that the schema here cannot show. Operators that are not listed have only 1.
_BY_NEWEST_VERSION = {
    2: """COS DEPTH_TO_SPACE DIV EXP FAKE_QUANT FLOOR_MOD L2_NORMALIZATION LEAKY_RELU LESS_EQUAL LOG
        LOG_SOFTMAX RANGE REDUCE_PROD SELECT_V2 SIGN SIN SPACE_TO_DEPTH SQRT SQUARED_DIFFERENCE
        SQUEEZE SUM WHERE""",
    3: """ARG_MAX ARG_MIN AVERAGE_POOL_2D BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN
        FLOOR_DIV GELU GREATER GREATER_EQUAL LESS LOGISTIC MAX_POOL_2D MEAN MIRROR_PAD REDUCE_MAX
        REDUCE_MIN RELU RELU6 RNN RSQRT SPARSE_TO_DENSE SPLIT_V TANH TILE TOPK_V2
        UNIDIRECTIONAL_SEQUENCE_RNN""",
    4: """BATCH_TO_SPACE_ND LSTM MAXIMUM MINIMUM NOT_EQUAL RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
        REVERSE_V2 SELECT SOFTMAX SPACE_TO_BATCH_ND SVDF UNIDIRECTIONAL_SEQUENCE_LSTM""",
    5: """ABS BATCH_MATMUL BROADCAST_TO EMBEDDING_LOOKUP EQUAL FILL PACK QUANTIZE SPLIT SUB
        TRANSPOSE_CONV""",
    6: "ADD DYNAMIC_UPDATE_SLICE GATHER_ND PAD PADV2 UNPACK",
    7: "CONCATENATION DEPTHWISE_CONV_2D",
    8: "CONV_2D GATHER MUL SLICE STRIDED_SLICE",
    9: "TRANSPOSE",
    10: "CAST DEQUANTIZE",
    14: "FULLY_CONNECTED",
}
_BY_REASON = {
    "It needs text tensors": "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE SKIP_GRAM",
    "It serves hand-made models, and no converter writes it for an operator of its framework": """
        EMBEDDING_LOOKUP_SPARSE HASHTABLE_LOOKUP LSH_PROJECTION""",
    "Its results are those of XLA's own random generators, which flowengine lacks": """
        STABLEHLO_RNG_BIT_GENERATOR""",
    "Its options are newer than the schema of the tflite package": "STABLEHLO_CASE",
    "It is a marker in the format, and not an operator": """CUSTOM DELEGATE
        PLACEHOLDER_FOR_GREATER_OP_CODES""",
    "LiteRT has no kernel for it either": """CALL CONCAT_EMBEDDINGS STABLEHLO_ABS
        STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CBRT STABLEHLO_CLAMP STABLEHLO_COMPARE
        STABLEHLO_CONCATENATE STABLEHLO_CONVERT STABLEHLO_CONVOLUTION STABLEHLO_COSINE
        STABLEHLO_CUSTOM_CALL STABLEHLO_DIVIDE STABLEHLO_DOT_GENERAL STABLEHLO_DYNAMIC_SLICE
        STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_IOTA
        STABLEHLO_LOG STABLEHLO_LOGISTIC STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER
        STABLEHLO_REDUCE STABLEHLO_REMAINDER STABLEHLO_RESHAPE STABLEHLO_RSQRT STABLEHLO_SELECT
        STABLEHLO_SLICE STABLEHLO_SORT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_TRANSPOSE
        STABLEHLO_WHILE""",
}

NEWEST_VERSIONS = {kind: n for n, kinds in _BY_NEWEST_VERSION.items() for kind in kinds.split()}
LEFT_OUT = {kind: reason for reason, kinds in _BY_REASON.items() for kind in kinds.split()}


def require_supported(model: Model) -> None:
    """Refuses all of a model's unknown operators and versions in one message."""
    nodes: dict[str, list[str]] = defaultdict(list)
    advice: dict[str, None] = {}
    for subgraph in model.subgraphs.values():
        for operator in subgraph.operators:
            kind, newest = operator.kind, NEWEST_VERSIONS.get(operator.kind, 1)
            if kind not in CONVERTERS:
                nodes[kind].append(subgraph.name_of(operator))
                advice.update(dict.fromkeys(_advice(kind)))
            elif not 1 <= operator.version <= newest:
                nodes[f"{kind} version {operator.version}"].append(subgraph.name_of(operator))
                advice[f"The newest version of {kind} that flowengine knows is {newest}."] = None
    if nodes:
        raise unsupported_operators(nodes, *advice)


def _advice(kind: str) -> list[str]:
    if kind.startswith("Flex"):
        return ["Flex operators need TensorFlow itself: convert without SELECT_TF_OPS."]
    if kind == "edgetpu-custom-op":
        return ["The model is compiled for an Edge TPU: use the file that it was compiled from."]
    return [f"{kind}: {LEFT_OUT[kind]}."] if kind in LEFT_OUT else []
