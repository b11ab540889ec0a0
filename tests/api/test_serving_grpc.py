"""What only the server's gRPC form has: its schema, typed contents, streams and its port."""

import queue
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import grpc
import numpy as np
import onnx
import pytest
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from flowengine.serving.grpc_schema import MESSAGES, SERVICE
from tests.support.nets import wait_until
from tests.support.served_models import DTYPES, ENDLESS, FOR_EVER, echo, entry, extremes, saved
from tests.support.serving import is_closed, serving
from tests.support.triton_clients import GrpcClient

TRITONS = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
TYPED_DTYPES = [name for name in DTYPES if name != "float16"]  # which has no typed contents


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def server(models):
    onnx.save(echo(TYPED_DTYPES), path := models[0].with_name("typed.onnx"))
    with serving(*models, path, "--max-queue=40", grpc=True) as server:
        yield server


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_url) as channel:
        yield channel


class Stream(GrpcClient):
    """Triton's client, with a stream open."""

    def __init__(self, server):
        super().__init__(server)
        self.answers = queue.SimpleQueue()
        self.start_stream(lambda result, error: self.answers.put(error or result))

    def send(self, key, *x, start=False, end=False, n=0):
        options = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
        self.async_stream_infer("diary", self.tensors(entry(*x, n=n)), **options)

    def take(self):
        """All that the sequence held, or else the error's text."""
        answer = self.answers.get(timeout=60)
        return str(answer) if isinstance(answer, Exception) else answer.as_numpy("all").tolist()


@contextmanager
def refusal(code, cause):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code and cause in caught.value.details()


def test_every_field_has_the_number_and_type_that_it_has_in_tritons_schema():
    seen = set()

    def compare(ours, theirs):
        seen.add(ours.name)
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            facts = [(each.number, each.type, each.is_repeated) for each in (field, other)]
            assert facts[0] == facts[1], field.full_name
            if field.message_type:
                compare(field.message_type, other.message_type)
            if field.enum_type:
                values = [[(v.name, v.number) for v in x.enum_type.values] for x in (field, other)]
                assert values[0] == values[1]

    for method in TRITONS.methods:
        for theirs in (method.input_type, method.output_type):
            if theirs.name in MESSAGES:
                compare(MESSAGES[theirs.name].DESCRIPTOR, theirs)
    assert seen == set(MESSAGES) and TRITONS.full_name == SERVICE


def typed(feed):
    """A request with typed contents."""
    request = service_pb2.ModelInferRequest(model_name="typed", id="é")
    for name, x in feed.items():
        tensor = request.inputs.add(name=name, datatype=np_to_triton_dtype(x.dtype), shape=x.shape)
        field = {"b": "bool", "f": f"fp{8 * x.itemsize}", "i": "int", "u": "uint"}[x.dtype.kind]
        field += "64" * (x.dtype.kind in "iu" and x.itemsize == 8)
        getattr(tensor.contents, f"{field}_contents").extend(x.ravel().tolist())
    return request


def test_typed_contents_come_back_exactly(channel):
    feed = extremes(TYPED_DTYPES)
    response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(typed(feed))
    assert (response.id, response.model_name, response.model_version) == ("é", "typed", "1")
    for name, array in feed.items():
        found = InferResult(response).as_numpy(f"{name} again:0")
        np.testing.assert_array_equal(found, array, strict=True)


def test_a_malformed_message_gets_its_cause(channel):
    infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer

    @contextmanager
    def changed(cause):
        yield (request := typed(extremes(TYPED_DTYPES)))
        with refusal("INVALID_ARGUMENT", cause):
            infer(request)

    with changed("UINT8 data cannot hold 256") as request:
        request.inputs[1].contents.uint_contents[0] = 256
    with changed("takes 2 elements in int_contents, got 3") as request:
        request.inputs[2].contents.int_contents.append(0)
    with changed("must be in bool_contents, not int_contents") as request:
        request.inputs[0].contents.int_contents.append(0)
    with changed("at `$.inputs[0].shape[2]`") as request:
        request.inputs[0].shape.append(-1)
    with changed("has 1 entries for 11 inputs") as request:
        request.raw_input_contents.append(b"")
    with changed("also has raw_input_contents") as request:
        request.raw_input_contents.extend([b"ab"] * 11)
    with changed("has no input 'ééé") as request:
        request.inputs[0].name = "é" * 100_000
    half = {"name": "float16", "datatype": "FP16", "shape": [1, 2]}
    with refusal("INVALID_ARGUMENT", "FP16 data must be in raw_input_contents"):
        infer(service_pb2.ModelInferRequest(model_name="echo", inputs=[half]))
    for method in ("ModelInfer", "ModelConfig"):
        with refusal("INVALID_ARGUMENT", f"is not a {method}Request"):
            channel.unary_unary(f"/{SERVICE}/{method}")(b"\xff" * 9)
        with refusal("INVALID_ARGUMENT", "has no message"):
            channel.stream_unary(f"/{SERVICE}/{method}")(iter([]))


def test_the_other_methods_say_that_they_are_not_supported(channel):
    others = [each.name for each in TRITONS.methods if each.input_type.name not in MESSAGES]
    assert "RepositoryModelLoad" in others
    for name in others:
        with refusal("UNIMPLEMENTED", f"{name} is not supported: the server has ModelInfer"):
            channel.unary_unary(f"/{SERVICE}/{name}")(b"")


def test_a_deadline_cancels_its_request(server):
    left = partial(server.metric, "flowengine_requests_total", model="spin", status="499")

    def has_reached_the_server():
        with GrpcClient(server) as client, client.refusal(504, "Deadline Exceeded"):
            client.run("spin", ENDLESS, client_timeout=0.2)
        return left()

    wait_until(has_reached_the_server)
    wait_until(lambda: not server.queue_length())


def test_a_stream_keeps_its_order_and_does_not_overflow_the_queue(server):
    with Stream(server) as stream:
        for x in range(100):  # all at once, which is more than the queue holds
            for key in (1, 2):
                stream.send(key, key * x, start=not x, end=x == 99, n=100_000 * (x % 3 == key))
        for x in range(100):
            assert [stream.take(), stream.take()] == [[k * n for n in range(x + 1)] for k in (1, 2)]


def test_several_streams_together_do_not_overflow_the_queue(server):
    with ExitStack() as stack:
        streams = [stack.enter_context(Stream(server)) for _ in range(4)]
        for x in range(30):
            for stream in streams:  # each one's first request holds up its others
                stream.send(1, x, start=not x, n=0 if x else 3_000_000)
        for stream in streams:
            assert [stream.take() for _ in range(30)] == [[*range(x + 1)] for x in range(30)]


def test_a_streams_answer_says_that_it_is_its_requests_last(server):
    with Stream(server) as stream:
        stream.send(0, 1)
        response = stream.answers.get(timeout=60).get_response()
    assert response.parameters["triton_final_response"].bool_param


def test_an_error_takes_its_place_in_a_stream_which_goes_on(server):
    with Stream(server) as stream:
        stream.send(1, 1, start=True, n=1_000_000)
        stream.send(2, 0)
        stream.async_stream_infer("absent", [])
        stream.send(1, 2, end=True)
        stream.send(1, 3)
        first, unopened, absent, last, late = (stream.take() for _ in range(5))
    assert (first, last) == ([1], [1, 2]) and "no model 'absent'" in absent
    assert "is not open on this stream" in unopened and "is not open" in late


def test_a_streams_sequences_are_its_own_and_end_with_it(server):
    with GrpcClient(server) as plain:
        run = partial(plain.run, "diary", sequence_id=1)
        run(entry(7), sequence_start=True)
        with Stream(server) as first, Stream(server) as second:
            for stream, x, start, expected in [
                (first, 1, True, [1]),
                (second, 2, True, [2]),
                (first, 3, False, [1, 3]),
                (first, 4, True, [4]),  # as in Triton, it starts again
                (second, 5, False, [2, 5]),
            ]:
                stream.send(1, x, start=start)
                assert stream.take() == expected
            assert server.metric("flowengine_sequences") == 3
        wait_until(lambda: server.metric("flowengine_sequences") == 1)
        assert run(entry(8), sequence_end=True).as_numpy("all").tolist() == [7, 8]


def test_cancelling_a_stream_cancels_its_requests(server):
    with Stream(server) as stream:
        stream.send(1, 1, start=True)
        for _ in range(3):
            stream.send(1, 2, n=FOR_EVER)
        assert stream.take() == [1]
        wait_until(lambda: server.queue_length() == 3)
        stream.stop_stream(cancel_requests=True)
    wait_until(lambda: not (server.queue_length() or server.metric("flowengine_sequences")))


def test_unread_answers_are_bounded_and_a_message_that_never_comes_is_not_awaited(models):
    limits = "--max-answer=25", "--client-timeout=2"
    with serving(*models, *limits, grpc=True) as server, GrpcClient(server) as client:
        x = np.ones((2500, 1), "float32")
        request = service_pb2.ModelInferRequest(
            model_name="outer", raw_input_contents=[x.tobytes()]
        )
        request.inputs.add(name="x", datatype="FP32", shape=x.shape)
        answered = partial(server.metric, "flowengine_requests_total", model="outer")
        with grpc.insecure_channel(server.grpc_url, [("grpc.http2.bdp_probe", 0)]) as channel:
            ended = threading.Event()
            silent = channel.stream_unary(f"/{SERVICE}/ModelInfer").future(iter(ended.wait, True))
            unread = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(
                iter([request] * 5)
            )
            wait_until(lambda: (answered(status="200"), answered(status="503")) == (4, 1))
            assert client.run("outer", {"x": x[:1]}).as_numpy("square:0") == 1
            unread.cancel()
            with refusal("DEADLINE_EXCEEDED", "did not arrive in time"):
                silent.result(60)
            ended.set()

        def has_room():
            with suppress(InferenceServerException):
                return client.run("outer", {"x": x})

        wait_until(has_room)
        for _ in range(5):  # answers that have been read do not count
            assert client.run("outer", {"x": x}).as_numpy("square:0").all()


def test_two_servers_cannot_share_a_port(server, models):
    command = [sys.executable, "-m", "flowengine", "serve", models[0], "--devices=cpu", "--port=0"]
    command += [f"--grpc-port={server.grpc_port}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "cannot listen for gRPC" in done.stderr
    assert "Traceback" not in done.stderr and not done.stdout


def test_sigterm_finishes_what_a_stream_has_sent_and_then_ends_it(models):
    with (
        serving(*models, "--drain=99", "--threads=1", grpc=True) as server,
        Stream(server) as stream,
    ):
        stream.send(1, 1, start=True)
        assert stream.take() == [1]
        with Stream(server) as other:  # it holds the device, so that the request has to wait
            for _ in range(8):
                other.async_stream_infer("spin", other.tensors(ENDLESS), priority=1)
            wait_until(lambda: server.queue_length() == 8)
            stream.send(1, 2, n=20_000_000)
            wait_until(lambda: server.queue_length() == 9)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_closed(server.grpc_port))
            other.stop_stream(cancel_requests=True)
        assert stream.take() == [1, 2]
        assert "UNAVAILABLE] the server is stopping" in stream.take()
        assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    "drain, signals", [(0.5, [signal.SIGINT]), (99, [signal.SIGINT, signal.SIGTERM])]
)
def test_draining_has_an_end(models, drain, signals, capfd):
    with serving(*models, f"--drain={drain}", grpc=True) as server, Stream(server) as stream:
        stream.async_infer("spin", stream.tensors(ENDLESS))
        stream.send(1, 1, start=True, n=FOR_EVER)
        wait_until(lambda: server.queue_length() == 2)
        for number in signals:
            server.process.send_signal(number)
        assert server.process.wait(20) == 0 and "UNAVAILABLE" in stream.take()
    assert "Traceback" not in capfd.readouterr().err
