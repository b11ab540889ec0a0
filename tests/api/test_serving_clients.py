"""Triton's HTTP client and its gRPC client take the same tests, against a real server."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from ai_edge_litert.interpreter import Interpreter
from tritonclient.utils import InferenceServerException

import flowengine as fe
from flowengine.serving import sequences
from flowengine.serving.errors import Refusal
from flowengine.serving.limits import Limits
from flowengine.serving.protocol import Parameters
from flowengine.serving.server import serve
from tests.support.groups import company_of, device_held, encoder, members_of, sentence
from tests.support.nets import assert_matches, chain, peer, wait_until
from tests.support.served_models import DTYPES, ENDLESS, FOR_EVER, entry, extremes, saved
from tests.support.serving import Server, port_in, serving
from tests.support.tflite_cases import Maker, rnn_operands
from tests.support.tflite_files import describe, serialise
from tests.support.tflite_files import options as table_of
from tests.support.triton_clients import BOTH, GrpcClient, HttpClient

LIMITS = Limits(1 << 20, 1 << 20, 1 << 20, 8, 30, 1, 75, sequences=8, sequence_idle=60)
ROW = {"x": np.full((1, 16), 0.5, "float32")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def rnn(tmp_path_factory):
    """A TFLite file that has a variable."""
    m, path = Maker("float32"), tmp_path_factory.mktemp("served") / "rnn.tflite"
    table = table_of("RNN", fusedActivationFunction=4)
    path.write_bytes(serialise(describe("RNN", [m.x(3, 5), *rnn_operands(m)], [m.y()], table)[0]))
    return path


@pytest.fixture(scope="module")
def server(models, rnn):
    with serving(*models, rnn, "--max-body=4", "--max-answer=1", grpc=True) as server:
        yield server


@pytest.fixture(scope="module")
def small_server(models):
    limits = "--threads=1", "--max-queue=5", "--max-sequences=2"
    with serving(*models, *limits, grpc=True) as server:
        yield server


@pytest.fixture(params=BOTH)
def connect(request):
    with ExitStack() as stack:
        yield lambda server: stack.enter_context(request.param(server))


@pytest.fixture
def client(server, connect):
    return connect(server)


@pytest.fixture
def key(request):
    """A sequence id that no other test uses."""
    return request.node.name


def write(client, key, *x, model="diary", start=False, end=False, n=0, **options):
    """Adds to a sequence, and returns all that it now holds."""
    options |= {"sequence_id": key, "sequence_start": start, "sequence_end": end}
    return client.run(model, entry(*x, n=n), **options).as_numpy("all").tolist()


def assert_it_serves(client, **options):
    assert client.run("chain", ROW, **options).as_numpy("side:0").tolist() == [[-0.5] * 16]


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("chain") and client.is_model_ready("chain", "1")
    assert not (client.is_model_ready("chain", "2") or client.is_model_ready("absent"))
    about = client.described("get_server_metadata")
    assert about["name"] == "flowengine" and {"sequence", "statistics"} < set(about["extensions"])
    metadata = client.described("get_model_metadata", "chain")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 16]}]
    assert [output["name"] for output in metadata["outputs"]] == ["layer1/tanh:0", "side:0"]
    for method in ("get_model_metadata", "get_model_config", "get_inference_statistics"):
        with client.refusal(404, "there is no model 'absent'"):
            client.described(method, "absent")
        with client.refusal(404, "has only version 1"):
            client.described(method, "chain", "2")


def test_a_models_configuration(client):
    config = client.described("get_model_config", "chain", "1")
    assert config["name"] == "chain" and not config.get("max_batch_size")
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 16]}]
    assert config["output"][1] == {"name": "side:0", "data_type": "TYPE_FP32", "dims": [-1, 16]}
    assert "sequence_batching" not in config
    config = client.described("get_model_config", "diary")
    assert [each["name"] for each in config["input"]] == ["x", "n"]
    assert config["sequence_batching"] == {
        "max_sequence_idle_microseconds": 60_000_000,
        "state": [{"input_name": "past", "data_type": "TYPE_INT64", "dims": [-1]}],
    }


def test_the_repository_index(client):
    names = "chain", "spin", "outer", "echo", "diary", "journal", "rnn"
    expected = [{"name": name, "version": "1", "state": "READY"} for name in names]
    assert client.described("get_model_repository_index") == expected


def test_statistics_and_metrics_count_the_same_requests(server, client):
    def counts():
        [found] = client.described("get_inference_statistics", "chain")["model_stats"]
        success, fail = (found["inference_stats"][each] for each in ("success", "fail"))
        metric = partial(server.metric, "flowengine_requests_total", model="chain")
        listed = [found["inference_count"], found["execution_count"], success["count"]]
        listed += [metric(status="200"), fail.get("count", 0), metric(status="400")]
        return np.array(listed), success["ns"], found["last_inference"]

    assert_it_serves(client)
    (before, earlier, _), start = counts(), time.time_ns()
    assert_it_serves(client)
    assert_it_serves(client)
    with client.refusal(400, "no input 'y'"):
        client.run("chain", {"y": ROW["x"]})
    (after, later, last), end = counts(), time.time_ns()
    assert (after - before).tolist() == [2, 2, 2, 2, 1, 1]
    assert 0 < later - earlier < end - start and start // 10**6 <= last <= end // 10**6
    assert len(client.described("get_inference_statistics")["model_stats"]) == 7


def test_statistics_have_the_parts_that_perf_analyzer_reads(client):
    client.run("spin", {"n": np.array(100_000)})
    [found] = client.described("get_inference_statistics", "spin")["model_stats"]
    parts = found["inference_stats"]
    for name in ("queue", "compute_input", "compute_infer", "compute_output"):
        assert parts[name]["count"] == parts["success"]["count"]
    assert parts["queue"]["ns"] < parts["compute_infer"]["ns"] < parts["success"]["ns"]
    assert {"cache_hit", "cache_miss"} < parts.keys()


@pytest.mark.parametrize("rows", [0, 3, 2000])
def test_the_answer_is_the_peers(client, rows):
    source, feed = chain(branch=True)[0], chain(rows=rows)[1]
    expected, result = peer(source, feed), client.run("chain", feed)
    assert_matches({name: result.as_numpy(name) for name in expected}, expected)
    chosen = client.run("chain", feed, outputs=[client.library.InferRequestedOutput("side:0")])
    assert chosen.as_numpy("layer1/tanh:0") is None and chosen.as_numpy("side:0").shape[0] == rows


def test_every_type_comes_back_exactly(client):
    result = client.run("echo", feed := extremes(DTYPES), parameters={"label": 1.5})
    for name, array in feed.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name} again:0"), array, strict=True)


def test_a_malformed_request_gets_its_cause(client):
    x, wanted = ROW["x"], client.library.InferRequestedOutput
    for status, cause, model, feed, options in [
        (404, "there is no model 'absent'", "absent", ROW, {}),
        (404, "has only version 1", "chain", ROW, {"model_version": "2"}),
        (400, "missing input 'n'", "diary", {"x": np.array([1])}, {}),
        (400, "no input 'y'", "chain", {"y": x}, {}),
        (400, "must be FP32, got 'FP64'", "chain", {"x": x.astype(float)}, {}),
        (400, "must have shape (rows, 16)", "chain", {"x": x.T}, {}),
        (400, "no output 'y'", "chain", ROW, {"outputs": [wanted("y")]}),
        (400, "listed twice", "chain", ROW, {"outputs": [wanted("side:0")] * 2}),
        (400, "'classification'", "chain", ROW, {"outputs": [wanted("side:0", class_count=2)]}),
        (400, "at `$.parameters.timeout`", "chain", ROW, {"timeout": -1}),
        (400, "at `$.parameters.sequence_id`", "diary", entry(1), {"sequence_id": -1}),
        (400, "at `$.parameters.sequence_id`", "diary", entry(1), {"sequence_id": "a" * 129}),
        (400, "'chain' carries nothing", "chain", ROW, {"sequence_id": 1, "sequence_start": True}),
        (413, "4194304", "chain", {"x": np.ones((70_000, 16), "float32")}, {}),
        (413, "the answer may take 4000000", "outer", {"x": np.ones((1000, 1), "float32")}, {}),
        (413, "limit", "outer", {"x": np.ones((1_000_000, 1), "float32")}, {}),
    ]:
        with client.refusal(status, cause):
            client.run(model, feed, **options)
    with client.refusal(400, "FP32(2, 16) takes 128 bytes, got 64"):
        client.infer("chain", [client.tensors(ROW)[0].set_shape([2, 16])])
    with client.refusal(400, "'shared_memory_region' is not supported"):
        client.infer("chain", [client.tensors(ROW)[0].set_shared_memory("region", 64)])
    with pytest.raises(InferenceServerException, match=r"uncompressed|'gzip' is disabled"):
        option = "request_" * isinstance(client, HttpClient) + "compression_algorithm"
        client.run("chain", ROW, **{option: "gzip"})
    assert_it_serves(client)


def test_a_timeout_stops_a_request(client):
    with client.refusal(504, "0.05"):
        client.run("spin", ENDLESS, timeout=50_000)
    assert_it_serves(client, timeout=2**63 - 1)


def test_a_client_that_leaves_cancels_its_request(server, client):
    left = partial(server.metric, "flowengine_requests_total", model="spin", status="499")
    before = left()
    with client.pending("spin", ENDLESS):
        assert_it_serves(client)
    assert left() == before + 1


def test_priority_goes_first_and_a_full_queue_refuses_both_forms(small_server, connect):
    client = connect(small_server)
    with ExitStack() as crowd:
        for _ in range(4):
            crowd.enter_context(client.pending("spin", ENDLESS, priority=2))
        assert_it_serves(client, priority=1)
        for lower in (0, 3):
            with client.refusal(504, "0.2"):
                client.run("chain", ROW, priority=lower, timeout=200_000)
        crowd.enter_context(client.pending("spin", ENDLESS, priority=2))
        for form in (HttpClient, GrpcClient):
            with form(small_server) as other, other.refusal(503, "the queue is full"):
                other.run("chain", ROW, priority=1)
        assert client.is_server_ready()
    assert_it_serves(client)


def test_a_token_guards_all_but_health(models):
    with serving(models[0], "--devices=cpu", token="s3cret", grpc=True) as server:
        for form in (HttpClient, GrpcClient):
            with form(server) as client:
                assert client.is_server_live() and client.is_server_ready()
                for call in (
                    partial(assert_it_serves, client),
                    partial(client.get_model_config, "chain"),
                    client.get_model_repository_index,
                    client.get_inference_statistics,
                ):
                    for wrong in ({}, {"authorization": "Bearer s3cre"}):
                        with client.refusal(401, "token"):
                            call(headers=wrong)
                    call(headers={"authorization": "Bearer s3cret"})


async def test_requests_from_different_connections_run_in_lock_step():
    engine, lines, forms = fe.AsyncEngine(["cpu"], threads=2), [], [HttpClient, GrpcClient] * 2

    async def load():
        return {"encoder": await engine.load(encoder())}

    def ask(form, tokens):
        with form(Server(None, *map(port_in, lines))) as client:
            expected = peer(encoder(), sentence(tokens))
            result = client.run("encoder", sentence(tokens))
            assert_matches({name: result.as_numpy(name) for name in expected}, expected)

    def clients():
        wait_until(lambda: len(lines) == 2)
        with engine.trace() as trace, ThreadPoolExecutor() as pool:
            with device_held(engine):
                futures = [pool.submit(ask, form, 3 + n) for n, form in enumerate(forms)]
                wait_until(lambda: len(members_of(engine)) == len(forms))
            for future in futures:
                future.result()
        assert company_of(trace) == [3] * 4

    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve, engine, load, ("127.0.0.1", 0), LIMITS, None, lines.append, 0)
        await trio.to_thread.run_sync(clients)
        nursery.cancel_scope.cancel()


# Sequences


def test_sequences_are_apart_by_id_by_its_type_and_by_model(server, client):
    keys = [(1, "diary"), ("1", "diary"), (2**63 - 1, "diary"), (1, "journal")]
    before = server.metric("flowengine_sequences")
    for n, (key, model) in enumerate(keys):
        assert write(client, key, n, model=model, start=True) == [n]
    assert server.metric("flowengine_sequences") == before + 4
    assert write(client, 0, 7) == write(client, "", 7) == [7]  # these stand alone
    for n, (key, model) in enumerate(keys):
        assert write(client, key, 10 + n, model=model) == [n, 10 + n]
    for n, (key, model) in enumerate(keys):
        assert write(client, key, 20, model=model, end=True) == [n, 10 + n, 20]
    assert server.metric("flowengine_sequences") == before


def test_an_id_holds_nothing_before_its_start_or_after_its_end(client, key):
    for x in (1, 2):
        with client.refusal(400, "is not open"):
            write(client, key, 0)
        assert write(client, key, x, start=True, end=True) == [x]


def test_a_sequence_goes_on_over_any_connection_of_either_form(server, client, key):
    write(client, key, 0, start=True)
    for n, form in enumerate([HttpClient, GrpcClient, HttpClient], 1):
        with form(server) as other:
            assert write(other, key, n) == list(range(n + 1))
    assert write(client, key, 4, end=True) == list(range(5))


def test_a_second_client_with_the_same_id_gets_nothing_of_the_first(server, connect, key):
    first, second = connect(server), connect(server)
    write(first, key, 1, start=True)
    with second.refusal(409, "is already open"):
        write(second, key, 100, start=True)
    for heedless in (second, connect(server)):
        with heedless.refusal(409, "may be another client's"):
            write(heedless, key, 101, end=True)
    assert write(first, key, 2, end=True) == [1, 2]
    assert write(second, key, 100, start=True, end=True) == [100]


def test_two_starts_on_one_connection_may_be_two_clients(client, key):
    write(client, key, 1, start=True)
    with client.refusal(409, "is already open"):
        write(client, key, 100, start=True)
    with client.refusal(409, "may be another client's"):
        write(client, key, 101)


def test_an_idle_sequence_expires_and_frees_its_memory(models, connect):
    with serving(*models, "--sequence-timeout=0.1", grpc=True) as server:
        write(client := connect(server), 1, *range(100_000), start=True)
        wait_until(lambda: not server.metric("flowengine_sequences"))
        assert server.metric("flowengine_memory_bytes", device="cpu") < 800_000
        with client.refusal(400, "was idle for 0.1 s"):
            write(client, 1, 2)


async def test_a_client_that_returns_after_its_id_expired_never_gets_the_next_state(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(sequences, "time", clock)
    table, now = sequences.Sequences(LIMITS), 0

    async def ask(key, connection, start=False):
        """The state is a list of the connections that have used it."""

        async def new_state():
            return ["new"]

        async def step(state):
            state.append(connection)
            return state[1:]

        options = Parameters(sequence_id=key, sequence_start=start)
        return await table.run("m", options, sequences.Client(connection), new_state, step)

    for key in ("told", "untold", "busy"):
        await ask(key, "a", start=True)
    now = 50
    await ask("busy", "a")
    now = 100
    with pytest.raises(fe.InputError, match="is not open"):
        await ask("told", "a")
    for key in ("told", "untold"):
        assert await ask(key, "b", start=True) == ["b"]
    with pytest.raises(Refusal, match="another client's"):
        await ask("untold", "a")
    assert await ask("untold", "b") == ["b", "b"]
    assert await ask("told", "c") == ["b", "c"] and await ask("busy", "c") == ["a", "a", "c"]

    now = 200  # "untold" has now expired for both its clients, and only one of them finds out
    with pytest.raises(fe.InputError, match="is not open"):
        await ask("untold", "a")
    await ask("untold", "c", start=True)
    with pytest.raises(Refusal, match="another client's"):
        await ask("untold", "b")


def test_a_request_that_fails_leaves_its_sequence_as_it_was(client, key):
    with client.refusal(504, "timed out"):
        write(client, key, 0, start=True, n=FOR_EVER, timeout=20_000)
    assert write(client, key, 1, start=True) == [1]
    with client.refusal(504, "timed out"):
        write(client, key, 0, end=True, n=FOR_EVER, timeout=20_000)
    with client.refusal(413, "the answer may take"):  # which is known only after the run
        write(client, key, *range(140_000))
    with client.refusal(400, "missing input 'n'"):
        client.run("diary", {"x": np.array([0])}, sequence_id=key, sequence_end=True)
    with (
        client.pending("diary", entry(0, n=FOR_EVER), sequence_id=key, sequence_end=True),
        client.refusal(504, "behind the earlier ones"),
    ):
        write(client, key, 0, priority=1, timeout=20_000)
    assert write(client, key, 2, end=True) == [1, 2]


def test_requests_that_overlap_each_see_all_those_before(server, connect, key):
    form = type(client := connect(server))

    def add(x):
        with form(server) as own:
            return write(own, key, x, n=100_000)

    write(client, key, 0, start=True)
    with ThreadPoolExecutor(8) as pool:
        answers = sorted(pool.map(add, range(1, 17)), key=len)
    whole = write(client, key, 17, end=True)
    assert sorted(whole) == list(range(18)) and answers == [whole[:n] for n in range(2, 18)]


def test_the_number_of_sequences_is_limited(small_server, connect):
    client = connect(small_server)
    for key in (1, 2):
        write(client, key, key, start=True)
    with client.refusal(503, "2 sequences open"):
        write(client, 3, 3, start=True)
    assert write(client, 0, 9) == [9] and write(client, 1, 9, end=True) == [1, 9]
    assert write(client, 3, 3, start=True, end=True) == [3]
    assert write(client, 2, 9, end=True) == [2, 9]


def test_only_a_start_may_give_the_carried_input(client, key):
    feed = entry(3) | {"past": np.array([1, 2])}
    for options in ({}, {"sequence_id": key, "sequence_start": True}):
        assert client.run("diary", feed, **options).as_numpy("all").tolist() == [1, 2, 3]
    with client.refusal(400, "only a request with sequence_start"):
        client.run("diary", feed, sequence_id=key)
    assert write(client, key, 4, end=True) == [1, 2, 3, 4]


def test_a_tflite_files_variables_are_carried_as_litert_does(client, rnn, key):
    litert = Interpreter(str(rnn))
    litert.allocate_tensors()
    [given], [wanted] = litert.get_input_details(), litert.get_output_details()
    x, expected = np.random.default_rng(0).random(given["shape"], np.float32), []

    def assert_answers(answer, **options):
        found = client.run("rnn", {given["name"]: x}, **options).as_numpy(wanted["name"])
        assert_matches({"y": found}, {"y": answer})

    for step in range(3):
        litert.set_tensor(given["index"], x)
        litert.invoke()
        expected.append(litert.get_tensor(wanted["index"]))
        assert_answers(
            expected[-1], sequence_id=key, sequence_start=not step, sequence_end=step > 1
        )
        assert_answers(expected[0])
    assert not np.allclose(expected[0], expected[1])
