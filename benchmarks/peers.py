"""The other engines, told the input shapes beforehand, and held to float32 unless noted."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

Arrays = Mapping[str, Any]
Run = Callable[[], Sequence[Any]]
ByName = Callable[[Arrays], Arrays]  # from inputs to outputs, like our `run`
Many = Callable[[int], object]  # runs that many requests, as fast as it can


def _session(path: Path, threads: int, extents: Mapping[str, int]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, extent in extents.items():
        options.add_free_dimension_override_by_name(name, extent)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_runtime(path: Path, inputs: Arrays, threads: int) -> Run:
    import onnx

    extents = {}
    for info in onnx.load(path, load_external_data=False).graph.input:
        shape = inputs[info.name].shape if info.name in inputs else ()
        for dim, extent in zip(info.type.tensor_type.shape.dim, shape, strict=False):
            if dim.dim_param not in ("", "?"):
                extents[dim.dim_param] = extent
    return partial(_session(path, threads, extents).run, None, inputs)


def onnx_runtime_at_any_shape(path: Path, threads: int) -> ByName:
    """For inputs that change from run to run, so this one is not told their shapes."""
    session = _session(path, threads, {})
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def litert(path: Path, inputs: Arrays, threads: int) -> Run:
    """With its default delegate, XNNPACK."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    places = {entry["name"]: entry["index"] for entry in interpreter.get_input_details()}
    outputs = [entry["index"] for entry in interpreter.get_output_details()]

    def run() -> Sequence[Any]:
        for name, array in inputs.items():
            interpreter.set_tensor(places[name], array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it sends nothing
    import openvino

    return openvino


def _compiled_by_openvino(
    path: Path, inputs: Arrays, threads: int, hint: str, is_exact: bool = True
) -> Any:
    core = _import_openvino().Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": threads}
    options |= {"INFERENCE_PRECISION_HINT": "f32"} if is_exact else {}
    options |= {"NUM_STREAMS": threads} if hint == "THROUGHPUT" else {}
    return core.compile_model(model, "CPU", {"PERFORMANCE_HINT": hint, **options})


def openvino(path: Path, inputs: Arrays, threads: int, is_exact: bool = True) -> Run:
    """Unless it `is_exact`, it has its default precision, which is bfloat16 if the CPU has that."""
    compiled = _compiled_by_openvino(path, inputs, threads, "LATENCY", is_exact)
    request = compiled.create_infer_request()
    return lambda: request.infer(dict(inputs), share_inputs=True).to_tuple()


def onnx_runtime_from_threads(path: Path, inputs: Arrays, threads: int) -> Many:
    run, pool = onnx_runtime(path, inputs, 1), ThreadPoolExecutor(threads)
    return lambda count: list(pool.map(lambda _: run(), range(count)))


def openvino_queue(path: Path, inputs: Arrays, threads: int) -> Many:
    compiled = _compiled_by_openvino(path, inputs, threads, "THROUGHPUT")
    queue = _import_openvino().AsyncInferQueue(compiled, 2 * threads)
    queue.set_callback(lambda request, _: request.results)

    def run(count: int) -> None:
        for _ in range(count):
            queue.start_async(dict(inputs), share_inputs=True)
        queue.wait_all()

    return run


# The first for a format is the one whose outputs count as right.
BY_FORMAT = {
    ".onnx": {"ONNX Runtime": onnx_runtime, "OpenVINO": openvino},
    ".tflite": {"LiteRT": litert, "OpenVINO": openvino},
}
# Only OpenVINO's default precision is not float32.
AT_DEFAULTS = {"OpenVINO": partial(openvino, is_exact=False)}
FOR_THROUGHPUT = {"ONNX Runtime": onnx_runtime_from_threads, "OpenVINO": openvino_queue}
