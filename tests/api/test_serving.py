"""The server's HTTP form, in a real process: with Triton's client, and with plain requests."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import h2.connection
import h2.events
import ml_dtypes
import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from flowengine.ops.errors import InputError
from flowengine.ops.types import TensorType
from flowengine.serving.http_bodies import decode
from flowengine.serving.protocol import ModelCodec
from tests.support.nets import assert_matches, chain, peer, wait_until
from tests.support.served_models import DTYPES, FOR_EVER, echo, extremes, outer, spin
from tests.support.serving import answer_of, is_closed, serving

INFER, SPIN = "/v2/models/chain/infer", "/v2/models/spin/infer"
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    models = {"chain": chain(branch=True)[0], "spin": spin(), "outer": outer()}
    models |= {"echo": echo(DTYPES), "brain": echo(["bfloat16"]), "unnamed": chain()[0]}
    for name, model in models.items():
        onnx.save(model, folder / f"{name}.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    files = [folder / f"{name}.onnx" for name in ("chain", "spin", "outer", "brain")]
    limits = "--max-body 4 --max-json 1 --max-answer 8 --devices cpu"
    with serving(*files, f"same={folder / 'echo.onnx'}", *limits.split()) as server:
        yield server
        wait_until(lambda: not server.queue_length())


@pytest.fixture(scope="module")
def impatient_server(folder):
    limits = "--keep-alive=0.5", "--client-timeout=0.5", "--devices=cpu"
    with serving(folder / "spin.onnx", folder / "outer.onnx", *limits) as server:
        yield server


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.url) as client:
        yield client


def tensors(feed, binary=True):
    made = [triton.InferInput(n, x.shape, np_to_triton_dtype(x.dtype)) for n, x in feed.items()]
    return [each.set_data_from_numpy(feed[each.name()], binary) for each in made]


def row(**changes):
    given = {"name": "x", "shape": [1, 16], "datatype": "FP32", "data": [0.5] * 16} | changes
    return {"inputs": [{key: value for key, value in given.items() if value is not None}]}


def rounds(count, **parameters):
    return row(name="n", shape=[], datatype="INT64", data=[count]) | {"parameters": parameters}


def assert_it_serves(server):
    status, answer = server.ask(INFER, row())
    assert status == 200 and answer["outputs"][1]["data"] == [-0.5] * 16


def test_a_raw_request_is_the_bytes_of_the_only_input(server):
    source, feed = chain(branch=True)
    with closing(server.send(INFER, feed["x"].tobytes(), {LENGTH: "0"})) as connection:
        response = connection.getresponse()
        length, body = int(response.getheader(LENGTH)), response.read()
    result = triton.InferenceServerClient.parse_response_body(body, header_length=length)
    expected = peer(source, feed)
    assert_matches({name: result.as_numpy(name) for name in expected}, expected)


@pytest.mark.parametrize("model, words", [("chain", "takes 128 bytes, got 65"), ("same", "has 12")])
def test_a_raw_request_that_is_not_one_whole_input_is_refused(server, model, words):
    status, answer = server.ask(f"/v2/models/{model}/infer", bytes(65), {LENGTH: "0"})
    assert status == 400 and words in answer["error"]


@pytest.mark.parametrize(
    "declared, shape",
    [((2, 3), (2, 3)), (("n", 2), (3, 2)), (("n", "t"), (1, 6)), ((1, "h", "w"), None)],
)
def test_a_raw_requests_length_decides_one_axis(declared, shape):
    codec = ModelCodec("model", {"x": TensorType.of(declared, "float32")}, {})
    if shape:
        assert decode(codec, bytes(24), 0).inputs["x"].shape == shape
    else:
        with pytest.raises(InputError, match="does not tell the shape"):
            decode(codec, bytes(24), 0)


def test_the_servers_metadata_is_also_behind_a_slash(server):
    status, answer = server.ask("/v2/")
    assert status == 200 and answer["name"] == "flowengine"


def test_a_model_named_stats_keeps_its_metadata(folder):
    with serving(f"stats={folder / 'chain.onnx'}", "--devices=cpu") as server:
        assert server.ask("/v2/models/stats")[1]["name"] == "stats"
        assert server.ask("/v2/models/stats/stats")[1]["model_stats"][0]["name"] == "stats"


def test_an_idle_connection_is_closed_after_the_keep_alive_time(impatient_server):
    with closing(impatient_server.send("/v2")) as idle:
        idle.getresponse().read()
        assert idle.sock.recv(1) == b""  # with the default, its own timeout would come first


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("chain") and client.is_model_ready("same", "1")
    assert not client.is_model_ready("chain", "2")
    assert not any(map(client.is_model_ready, ["unnamed", "echo", "../unnamed.onnx"]))
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata = client.get_model_metadata("chain")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 16]}]
    assert [output["name"] for output in metadata["outputs"]] == ["layer1/tanh:0", "side:0"]


@pytest.mark.parametrize("binary_in", [False, True])
@pytest.mark.parametrize("binary_out", [False, True])
@pytest.mark.parametrize("rows", [0, 3, 700])
def test_tritons_client_gets_the_peers_answer(client, binary_in, binary_out, rows):
    feed = chain(rows=rows)[1]
    expected = peer(chain(branch=True)[0], feed)
    wanted = [triton.InferRequestedOutput(name, binary_out) for name in expected]
    result = client.infer("chain", tensors(feed, binary_in), outputs=wanted, request_id="é")
    assert_matches({name: result.as_numpy(name) for name in expected}, expected)
    assert result.get_response()["id"] == "é"
    assert all(("data" in each) != binary_out for each in result.get_response()["outputs"])


@pytest.mark.parametrize("binary", [False, True])
def test_every_type_comes_back_exactly(client, binary):
    feed = extremes(DTYPES)
    wanted = [triton.InferRequestedOutput(f"{name} again:0", binary) for name in DTYPES]
    result = client.infer("same", tensors(feed, binary), outputs=wanted)
    for name, array in feed.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name} again:0"), array, strict=True)


def test_bfloat16_as_bytes_and_as_json(server):
    array = np.array([[1.5, -3e38]], ml_dtypes.bfloat16)
    body = row(name="bfloat16", shape=[1, 2], datatype="BF16", data=None)
    body["inputs"][0]["parameters"] = {"binary_data_size": 4}
    head = json.dumps(body).encode()
    _, answer = server.ask("/v2/models/brain/infer", head + array.tobytes(), {LENGTH: len(head)})
    assert answer["outputs"][0]["data"] == array.astype(float).ravel().tolist()


def test_chosen_outputs_nested_data_and_the_clients_own_labels(server):
    body = row(data=[list(range(16))]) | {"outputs": [{"name": "side:0"}], "parameters": {"a": 1}}
    status, answer = server.ask("/v2/models/chain/versions/1/infer", body)
    assert status == 200
    assert answer["outputs"] == [
        {"name": "side:0", "datatype": "FP32", "shape": [1, 16], "data": [-n for n in range(16)]}
    ]


def test_many_connections_each_get_their_own_answer(server):
    source, _ = chain(branch=True)
    feeds = [{"x": np.full((n % 5 + 1, 16), n / 100, "float32")} for n in range(200)]
    with triton.InferenceServerClient(server.url, concurrency=64) as client:
        pending = [client.async_infer("chain", tensors(feed)) for feed in feeds]
        for feed, result in zip(feeds, [each.get_result() for each in pending], strict=True):
            expected = peer(source, feed)
            assert_matches({name: result.as_numpy(name) for name in expected}, expected)


BAD_BODIES = {
    "not an inference request in JSON": [b"", b"{", b"\xff\xfe\x00", b"[" * 100_000, b"[]", {}],
    "at `$.inputs[0].shape": [row(shape=[-1, 16]), row(shape=[1.5]), row(shape=[1] * 99)],
    "at `$.parameters": [row() | {"parameters": {k: -1}} for k in ("priority", "timeout")],
    "carries nothing": [row() | {"parameters": {"sequence_id": 7}}],
    "at `$.parameters.sequence_": [
        *(row() | {"parameters": {"sequence_id": bad}} for bad in (-1, 1.5, True, [], "a" * 129)),
        row() | {"parameters": {"sequence_id": 1, "sequence_start": "yes"}},
    ],
    "'classification' is not supported": [
        row() | {"outputs": [{"name": "side:0", "parameters": {"classification": 3}}]}
    ],
    "missing input 'x'": [{"inputs": []}],
    "no input": [row(name="y"), row(name="\ud800")],
    "no output 'y'": [row() | {"outputs": [{"name": "y"}]}],
    "listed twice": [{"inputs": row()["inputs"] * 2}],
    "must be FP32": [row(datatype="FP64"), row(datatype="BYTES")],
    "must have shape (rows, 16)": [row(shape=[2, 8]), row(shape=[16])],
    "a flat list of": [row(data=[1]), row(data=1), row(data=[[1] * 8] * 2), row(shape=[2**40, 16])],
    "cannot hold a": [row(data=[1] * 15 + [odd]) for odd in ("1", None, True, [1], {})],
    "input 'x'": [row(data=[1e300] * 16), row(data=[10**400] * 16), row(shape=[0, 2**62], data=[])],
    "either 'data' or": [row(data=None), row(parameters={"binary_data_size": 64})],
    "takes 64 bytes, got 60": [row(data=None, parameters={"binary_data_size": 60})],
    "has only 0 more": [row(data=None, parameters={"binary_data_size": 64})],
}


@pytest.mark.parametrize("cause", BAD_BODIES)
def test_a_bad_body_gets_400_and_its_cause(server, cause):
    for body in BAD_BODIES[cause]:
        status, answer = server.ask(INFER, body)
        assert status == 400 and cause in answer["error"], (body, answer)
    assert_it_serves(server)


def test_other_mistakes(server, client):
    head = json.dumps(row()).encode()
    for path, body, headers, expected, cause in [
        (INFER, head + b"..", {LENGTH: len(head)}, 400, "2 bytes that belong to no input"),
        (INFER, head, {LENGTH: 10**9}, 400, "exceeds the body"),
        (INFER, head, {LENGTH: "-1"}, 400, "must be a number"),
        (INFER, head, {"Content-Encoding": "gzip"}, 415, "uncompressed"),
        (SPIN, rounds(1.5), {}, 400, "INT64 data cannot hold a float"),
        (SPIN, rounds(2**63), {}, 400, "input 'n'"),
        ("/v2/models/unnamed/infer", head, {}, 404, "no model 'unnamed'"),
        ("/v2/repository/models/unnamed/load", head, {}, 404, "Not Found"),
        ("/v2/repository/index", b"[", {}, 400, "not a request for the index"),
        ("/v2/repository/index", bytes(70_000), {}, 413, "at most 65536 bytes"),
        (INFER, None, {}, 405, "Not Allowed"),
    ]:
        status, answer = server.ask(path, body, headers)
        assert status == expected and cause in answer["error"]
    with pytest.raises(InferenceServerException, match=r"\[400\] input 'x' must have shape"):
        client.infer("chain", tensors({"x": np.ones((2, 3), "float32")}))


def test_a_large_body_is_refused_before_it_is_sent(server):
    request = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: {2**40}\r\n\r\n"
    with server.raw(request.encode()) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_client_that_sends_it_anyway_is_told_why(server, client):
    with pytest.raises(InferenceServerException, match=r"\[413\].* at most 4194304 bytes"):
        client.infer("chain", tensors({"x": np.ones((200_000, 16), "float32")}))
    status, answer = server.ask(INFER, (b" " * 65536 for _ in range(40)))  # no length is declared
    assert status == 413 and "1048576 bytes of JSON" in answer["error"]
    assert client.is_server_ready()


def test_a_small_request_cannot_exhaust_memory(client):
    with pytest.raises(InferenceServerException, match=r"\[413\].*limit"):
        client.infer("outer", tensors({"x": np.ones((1_000_000, 1), "float32")}))
    with pytest.raises(InferenceServerException, match=r"\[413\] the answer may take 16000000"):
        client.infer("outer", tensors({"x": np.ones((2000, 1), "float32")}))
    assert client.infer("outer", tensors({"x": np.float32([[3]])})).as_numpy("square:0") == 9


@pytest.mark.parametrize(
    "data",
    [
        b"\x00\xff" * 100,
        b"GET /v2 HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: \xff\r\n\r\n",
        b"GET /v2 HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nHTTP2-Settings: a\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\x01" * 100,
        b"GET /v2 HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: a\r\n\r\n",
        f"POST {INFER} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n".encode(),
        f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{{".encode(),
    ],
    ids=["noise", "upgrade", "short upgrade", "http2", "websocket", "chunks", "half a body"],
)
def test_broken_http_ends_only_its_own_connection(server, data):
    with server.raw(data) as connection, suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(4096):
            pass
    assert_it_serves(server)


def test_a_timeout_reaches_the_scheduler(server):
    status, answer = server.ask(SPIN, rounds(FOR_EVER, timeout=50_000))
    assert status == 504 and "0.05" in answer["error"]
    status, answer = server.ask(SPIN, rounds(5, timeout=2**63 - 1))
    assert status == 200 and answer["outputs"][0]["data"] == [4]


def test_a_dropped_connection_cancels_its_request(server):
    with closing(server.send(SPIN, rounds(FOR_EVER))):
        wait_until(lambda: server.queue_length() == 1)
        assert_it_serves(server)
    wait_until(lambda: server.queue_length() == 0)
    assert server.metric("flowengine_requests_total", model="spin", status="499") == 1
    body = json.dumps(rounds(FOR_EVER))
    request = f"POST {SPIN} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    with server.raw(f"{request}\r\n".encode()):  # after which hypercorn itself stops reading
        wait_until(lambda: server.queue_length() == 1)
    wait_until(lambda: server.queue_length() == 0)


def http2_client():
    """Its state, and a function that gives the bytes of a request."""
    connection = h2.connection.H2Connection()
    connection.initiate_connection()

    def post(number, path, body):
        head = {":method": "POST", ":scheme": "http", ":authority": "a", ":path": path}
        connection.send_headers(number, list(head.items()))
        connection.send_data(number, json.dumps(body).encode(), end_stream=True)
        return connection.data_to_send()

    return connection, post


@pytest.mark.parametrize("then", ["nothing", "a reset", "an unread answer"])
def test_an_http2_connection_that_idles_or_stalls_is_closed(impatient_server, then):
    connection, post = http2_client()
    data = connection.data_to_send()
    if then == "a reset":
        data += post(1, SPIN, rounds(FOR_EVER))
        connection.reset_stream(1)
    elif then == "an unread answer":  # the client never lets the server send more than 64 KiB
        data += post(1, "/v2/models/outer/infer", row(shape=[300, 1], data=[1] * 300))
    with impatient_server.raw(data + connection.data_to_send()) as client:
        received = b"".join(iter(lambda: client.recv(65536), b""))
    assert (b"square" in received) == (then == "an unread answer")


def test_http2_is_answered_and_a_reset_cancels_only_its_own_request(server):
    connection, post = http2_client()
    with server.raw(post(1, SPIN, rounds(FOR_EVER))) as client:
        wait_until(lambda: server.queue_length() == 1)
        connection.reset_stream(1)
        client.sendall(post(3, SPIN, rounds(5)))
        events = []
        while not any(isinstance(event, h2.events.StreamEnded) for event in events):
            data = client.recv(4096)
            assert data
            events += connection.receive_data(data)
        answer = b"".join(e.data for e in events if isinstance(e, h2.events.DataReceived))
        assert json.loads(answer)["outputs"][0]["data"] == [4]
        wait_until(lambda: server.queue_length() == 0)


def test_pipelined_requests_and_one_that_expects_100_continue_are_answered(server):
    body = json.dumps(row())
    head = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n"
    with server.raw(f"{head}Expect: 100-continue\r\n\r\n".encode()) as client:
        answers = client.makefile("rb")
        assert answers.read(12) == b"HTTP/1.1 100"
        client.sendall(f"{body}{head}\r\n{body}{head}Connection: close\r\n\r\n{body}".encode())
        with answers:
            assert answers.read().count(b"HTTP/1.1 200") == 3


def test_unread_answers_are_bounded_and_keep_no_small_one_out(folder):
    path, binary = "/v2/models/outer/infer", {"parameters": {"binary_data_output": True}}
    large, small = (row(shape=[n, 1], data=[1] * n) | binary for n in (2500, 2))
    with serving(folder / "outer.onnx", "--max-answer=25", "--devices=cpu") as server:
        with ExitStack() as unread:
            connections = (
                unread.enter_context(closing(server.send(path, large))) for _ in range(5)
            )
            responses = [connection.getresponse() for connection in connections]
            assert [response.status for response in responses] == [200] * 4 + [503]
            assert server.ask(path, small)[0] == 200
        wait_until(lambda: server.ask(path, large)[0] == 200)


def test_closed_connections_leave_no_file_open(server):
    before = server.metric("process_open_fds")
    for _ in range(100):
        assert_it_serves(server)
    assert server.metric("process_open_fds") < before + 10


def test_metrics_count_answers(server):
    def counts():
        total = [("flowengine_requests_total", {"status": status}) for status in ("200", "400")]
        named = [*total, ("flowengine_request_seconds_count", {})]
        return np.array([server.metric(n, model="chain", **labels) for n, labels in named])

    before = counts()
    for body in (row(), row(), {}):
        server.ask(INFER, body)
    assert (counts() - before).tolist() == [2, 1, 2]
    assert server.metric("flowengine_memory_bytes", device="cpu") > 0


def test_a_full_queue_refuses_at_once_and_priority_goes_first(folder):
    files = folder / "spin.onnx", folder / "chain.onnx"
    with serving(*files, "--threads=1", "--max-queue=5", "--devices=cpu") as server:
        with ExitStack() as crowd:

            def add(count):
                total = server.queue_length() + count
                for _ in range(count):
                    crowd.enter_context(closing(server.send(SPIN, rounds(FOR_EVER, priority=2))))
                wait_until(lambda: server.queue_length() == total)

            add(4)
            assert server.ask(INFER, row() | {"parameters": {"priority": 1}})[0] == 200
            for lower in (0, 3):
                waiting = {"priority": lower, "timeout": 200_000}
                assert server.ask(INFER, row() | {"parameters": waiting})[0] == 504
            add(1)
            assert server.ask(INFER, b" " * 3_000_000) == (503, {"error": "the queue is full"})
            assert server.ask("/v2/health/ready")[0] == 200
        wait_until(lambda: not server.queue_length())
        assert_it_serves(server)


def test_stalled_clients_take_no_place_and_are_dropped(folder):
    files = folder / "chain.onnx", folder / "outer.onnx"
    with serving(*files, "--max-queue=1", "--client-timeout=1", "--devices=cpu") as server:
        request = f"POST {INFER} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{{"
        assert_it_serves(server)
        idle = server.metric("process_open_fds")
        with server.raw(request.encode()) as silent:
            assert_it_serves(server)
            assert silent.recv(12) == b"HTTP/1.1 408"
        large = row(shape=[4000, 1], data=[1] * 4000) | {"parameters": {"binary_data_output": True}}
        with closing(server.send("/v2/models/outer/infer", large)):  # and never reads the answer
            wait_until(lambda: server.metric("flowengine_request_seconds_count", model="outer"))
            assert_it_serves(server)
            wait_until(lambda: server.metric("process_open_fds") <= idle)


def test_a_token_guards_all_but_health(folder):
    with serving(folder / "chain.onnx", "--devices=cpu", token="s3cret") as server:
        assert server.ask("/v2/health/live")[0] == server.ask("/v2/health/ready")[0] == 200
        for wrong in ("", "Bearer", "Bearer s3cre", "Basic s3cret", "Bearer \xe9"):
            for path, body in [(INFER, row()), ("/v2", None), ("/metrics", None)]:
                status, answer = server.ask(path, body, {"Authorization": wrong})
                assert status == 401 and "token" in answer["error"]
        assert server.ask("/v2/models/unnamed/ready")[0] == 401
        assert server.ask(INFER, row(), {"Authorization": "Bearer s3cret"})[0] == 200


def test_sigterm_finishes_requests_and_takes_no_more(folder):
    with serving(folder / "chain.onnx", "--devices=cpu") as server:
        body = json.dumps(row()).encode()
        idle = server.send("/v2")
        idle.getresponse().read()
        unfinished = server.send(INFER, body[:9], {"Content-Length": len(body)})
        assert_it_serves(server)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_closed(server.port))
        unfinished.send(body[9:])
        assert answer_of(unfinished)[1]["outputs"][1]["data"] == [-0.5] * 16
        assert server.process.wait(20) == 0
        idle.close()


@pytest.mark.parametrize(
    "drain, signals", [(0.5, [signal.SIGINT]), (99, [signal.SIGINT, signal.SIGTERM])]
)
def test_draining_has_an_end(folder, drain, signals):
    with serving(folder / "spin.onnx", f"--drain={drain}") as server, ThreadPoolExecutor() as pool:
        endless = pool.submit(server.ask, SPIN, rounds(FOR_EVER))
        wait_until(lambda: server.queue_length() == 1)
        for number in signals:
            server.process.send_signal(number)
        assert server.process.wait(20) == 0
        assert endless.exception() or endless.result()[0] >= 500


def test_mistakes_at_the_start(folder, server):
    onnx.save(echo(["float8_e4m3fn"]), folder / "odd.onnx")
    for arguments, token, cause in [
        ("chain.onnx chain=spin.onnx", None, "'chain' is taken"),
        ("odd.onnx", None, "no name for float8"),
        (f"chain.onnx --port {server.port}", None, "cannot listen"),
        ("chain.onnx", "", "printable ASCII"),
        ("chain.onnx spin.onnx --carry y=x", None, "must begin with a model's name"),
        ("chain.onnx --carry chain:y", None, "takes [NAME:]OUTPUT=INPUT"),
        ("chain.onnx --carry side:0=y", None, "no input 'y', for output 'side:0'"),
    ]:
        command = [sys.executable, "-m", "flowengine", "serve", "--port=0", *arguments.split()]
        variables = os.environ | ({} if token is None else {"FLOWENGINE_SERVE_TOKEN": token})
        done = subprocess.run(command, capture_output=True, cwd=folder, env=variables, timeout=60)
        assert done.returncode == 1 and cause in done.stderr.decode()
        assert b"Traceback" not in done.stderr
