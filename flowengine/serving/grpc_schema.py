"""The protobuf messages of the protocol's gRPC form, with only the fields that the server uses.

They are built from the table below, in a descriptor pool of their own, so that a process can also
import tritonclient, whose messages have the same names. On the wire a map is a repeated message of
a key and a value, and a oneof is ordinary fields, so the table declares them that way.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

_MODEL = "string name = 1; string version = 2"
_TENSOR = "string name = 1; string datatype = 2; repeated int64 shape = 3"
_INFERENCE = "string model_name = 1; string model_version = 2; string id = 3"
_FIELDS = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live = 1",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready = 1",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": f"{_MODEL}; repeated string extensions = 3",
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": "bool ready = 1",
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": """
        string name = 1; repeated string versions = 2; string platform = 3;
        repeated TensorMetadata inputs = 4; repeated TensorMetadata outputs = 5""",
    "TensorMetadata": _TENSOR,
    # Inference
    "ModelInferRequest": f"""
        {_INFERENCE}; repeated ParametersEntry parameters = 4; repeated InferInputTensor inputs = 5;
        repeated InferRequestedOutputTensor outputs = 6; repeated bytes raw_input_contents = 7""",
    "ParametersEntry": "string key = 1; InferParameter value = 2",
    "InferParameter": """
        bool bool_param = 1; int64 int64_param = 2; string string_param = 3;
        double double_param = 4; uint64 uint64_param = 5""",
    "InferInputTensor": f"""
        {_TENSOR}; repeated ParametersEntry parameters = 4; InferTensorContents contents = 5""",
    "InferTensorContents": """
        repeated bool bool_contents = 1; repeated int32 int_contents = 2;
        repeated int64 int64_contents = 3; repeated uint32 uint_contents = 4;
        repeated uint64 uint64_contents = 5; repeated float fp32_contents = 6;
        repeated double fp64_contents = 7; repeated bytes bytes_contents = 8""",
    "InferRequestedOutputTensor": "string name = 1; repeated ParametersEntry parameters = 2",
    "ModelInferResponse": f"""
        {_INFERENCE}; repeated ParametersEntry parameters = 4;
        repeated InferOutputTensor outputs = 5; repeated bytes raw_output_contents = 6""",
    "InferOutputTensor": _TENSOR,
    "ModelStreamInferResponse": "string error_message = 1; ModelInferResponse infer_response = 2",
    # Triton's extensions
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": "ModelConfig config = 1",
    "ModelConfig": """
        string name = 1; string platform = 2; int32 max_batch_size = 4;
        repeated ModelInput input = 5; repeated ModelOutput output = 6;
        ModelSequenceBatching sequence_batching = 13; string backend = 17""",
    "ModelInput": "string name = 1; DataType data_type = 2; repeated int64 dims = 4",
    "ModelOutput": "string name = 1; DataType data_type = 2; repeated int64 dims = 3",
    "ModelSequenceBatching": "uint64 max_sequence_idle_microseconds = 1; repeated State state = 5",
    "State": "string input_name = 1; DataType data_type = 3; repeated int64 dims = 4",
    "ModelStatisticsRequest": _MODEL,
    "ModelStatisticsResponse": "repeated ModelStatistics model_stats = 1",
    "ModelStatistics": f"""
        {_MODEL}; uint64 last_inference = 3; uint64 inference_count = 4; uint64 execution_count = 5;
        InferStatistics inference_stats = 6""",
    "InferStatistics": """
        StatisticDuration success = 1; StatisticDuration fail = 2; StatisticDuration queue = 3;
        StatisticDuration compute_input = 4; StatisticDuration compute_infer = 5;
        StatisticDuration compute_output = 6; StatisticDuration cache_hit = 7;
        StatisticDuration cache_miss = 8""",
    "StatisticDuration": "uint64 count = 1; uint64 ns = 2",
    "RepositoryIndexRequest": "string repository_name = 1; bool ready = 2",
    "RepositoryIndexResponse": "repeated ModelIndex models = 1",
    "ModelIndex": f"{_MODEL}; string state = 3; string reason = 4",
}
# The enum DataType, in the order of its numbers.
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64"
_DATA_TYPES += " STRING BF16"


def _message_classes() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(
        name="inference", package="inference", syntax="proto3"
    )
    enum = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        enum.value.add(name=f"TYPE_{name}", number=number)
    for name, fields in _FIELDS.items():
        message = file.message_type.add(name=name)
        for declaration in filter(None, fields.split(";")):
            *repeated, kind, field_name, _, tag = declaration.split()
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(tag), label=label)
            if kind.islower():
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".inference.{kind}"
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"inference.{name}"] for name in _FIELDS}


MESSAGES = _message_classes()
