"""A model from the cache behaves as a freshly compiled one, and costs less."""

import json
import re
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import flowengine as fe
from benchmarks import conformance
from flowengine.cache import encoding
from flowengine.cache.decoding import decode
from flowengine.devices import cache_writer, gpus
from flowengine.devices.memory.buffers import Buffer
from flowengine.ops.sizes import Size
from flowengine.testing import SimulatedDevice
from tests.api.test_variants import hits, of_any_rank, with_default
from tests.cache.conftest import dense, output_of, python, saved
from tests.importers.test_conformance import LISTED
from tests.schedulers.test_capacity import scanning
from tests.support.drivers import WARNINGS_ARE_ERRORS
from tests.support.nets import Net, assert_matches, parsed, peer, ramp, wait_until

pytestmark = WARNINGS_ARE_ERRORS
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def convolutions():
    net = Net()
    x = net.input([("n", 1), 32, 16, 16], name="x")
    x = net.Relu(net.Conv(x, net.weights(32, 32, 3, 3), pads=[1] * 4, name="first"))
    y = net.Softmax(net.Conv(x, net.weights(32, 1, 3, 3), group=32, name="second"), name="last")
    return net.model(y), [net.feed, {"x": ramp(3, 32, 16, 16)}, {"x": ramp(1, 32, 16)}]


def lookup():
    source = parsed(
        "(int64[n] i, float[m] x) => (float[] y)", "t = Gather(w, i) y = Add(t, x)", w=ramp(5)
    )
    feeds = [([1, 4], 2), ([1, 7], 2), ([1, 2, 3], 2)]
    return source, [{"i": np.int64(i), "x": ramp(m)} for i, m in feeds]


def growing_loop():
    body = """y = Loop(n, go, x) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c) t = Concat<axis=0>(s, w) }>"""
    source = parsed("(int64 n, float[2] x) => (float[] y)", body, go=True, w=ramp(3))
    return source, [{"n": np.array(n), "x": ramp(2)} for n in (0, 3)]


def shared_axis_name():
    source = parsed("(float[n] a, float[n] b) => (float[] y)", "y = Add(a, b)")
    return source, [{"a": ramp(a), "b": ramp(b)} for a, b in ((2, 2), (2, 3), (2, 1), (4, 3))]


MODELS = {
    "convolutions": convolutions,
    "bad indices and shapes": lookup,
    "an inlined loop": lambda: (scanning(), [{"x": ramp(n, 16)} for n in (4, 1)]),
    "a loop on the host": growing_loop,
    "an optional input": lambda: (with_default(), [{"x": ramp(4)}, {"x": ramp(4), "top": ramp(1)}]),
    "any rank": lambda: (of_any_rank(), [{"x": ramp(4)}, {"x": ramp(2, 3)}, {"x": ramp(5)}]),
    "ranks from data": lambda: (hits(), [{"x": np.float32(x)} for x in ([1, 1, -1, -1], [1, -1])]),
    "a shared axis name": shared_axis_name,
}


def as_bytes(outputs):
    return {name: (y.dtype, y.shape, y.tobytes()) for name, y in outputs.items()}


def observe(engine, path, feeds, report, **options):
    """All that a user can see of a model, apart from times."""
    seen = []
    with engine.trace(per_workload=True) as trace:
        model = engine.load(path, **options)
        for feed in feeds:
            try:
                seen.append(as_bytes(model.run(feed)))
            except fe.FlowError as error:
                seen.append(repr(error))
    plan = model.plan({name: x.shape for name, x in feeds[0].items()})
    fe.write_report(report, plan)
    spans = [(s.name, s.kind, s.device, s.model, s.sizes) for s in trace.spans if s.kind != "wait"]
    memory = {
        each.name: engine.device(each.name).memory().in_use for each in engine._runtime.devices
    }
    texts = repr(model), plan.describe(full=True), plan.to_dot(), report.read_text()
    return seen, plan.to_dict(), sorted(spans), memory, texts


def check_hit(starts, tmp_path, name, engine=None, **options):
    source, feeds = MODELS[name]()
    path, seen, parses = saved(tmp_path / "model.onnx", source), [], []
    for _ in range(2):
        with starts.engine(**engine or {}) as opened:
            seen.append(observe(opened, path, feeds, tmp_path / "report.html", **options))
        parses.append(starts.parses)
    assert seen[1] == seen[0]
    return parses[1] - parses[0], path, feeds


@pytest.mark.parametrize("name", MODELS)
def test_a_hit_gives_the_same_results_errors_plans_traces_and_reports(starts, tmp_path, name):
    parses, path, feeds = check_hit(starts, tmp_path, name)
    assert parses == 0
    assert_matches(starts.run(path, feeds[0])[0], peer(str(path), feeds[0]), 1e-4)


@pytest.mark.parametrize(
    "engine, options",
    [
        ({"devices": ["reference"]}, {}),
        ({"memory_limit": 10**7}, {"precision": "fp16"}),
        ({}, {"pins": {"second": "reference"}, "outputs": ["first:0", "last:0"]}),
        ({}, {"shapes": {"x": ("batch", 32, "side", 16)}, "optimize": False}),
        ({"devices": ["opencl"]}, {}),
        ({"devices": ["opencl"], "discrete": ["opencl"]}, {}),
        (
            {"devices": ["cpu", "opencl"], "discrete": ["opencl"]},
            {"placement": "ordered", "pins": {"second": "opencl"}},
        ),
    ],
    ids=str,
)
def test_hits_with_other_devices_and_options(starts, tmp_path, request, engine, options):
    if "opencl" in engine.get("devices", ()):
        request.getfixturevalue("opencl")
    assert check_hit(starts, tmp_path, "convolutions", engine, **options)[0] == 0


@pytest.mark.parametrize("placement", ["auto", "pipeline"])
def test_a_hit_can_still_be_measured_and_placed(opencl, starts, tmp_path, placement):
    source, feed = dense(width=512)[0], {"x": ramp(256, 512)}
    path, plans = saved(tmp_path / "model.onnx", source), []
    for _ in range(2):
        with starts.engine(["cpu", "opencl"]) as engine:
            model = engine.load(path, placement=placement)
            plans.append(model.plan({"x": (256, 512)}).to_dict())
            assert_matches(model.run(feed), peer(source, feed))
    assert starts.parses == 1 and plans[0] == plans[1] and plans[1]["is_measured"]
    assert plans[1]["weights"].keys() == {"cpu", "opencl"}


def test_examples_that_need_different_graphs_have_different_entries(starts, tmp_path):
    source = parsed("(float[n,3,m] x) => (float[] y)", "t = Squeeze(x) y = Softmax<axis=0>(t)")
    path = saved(tmp_path / "model.onnx", source)
    for shape, is_hit in (
        [(1, 3, 4), False],
        [(2, 3, 1), False],
        [(1, 3, 9), True],
        [(2, 3, 1), True],
    ):
        outputs, was_hit = starts.run(path, feed := {"x": ramp(*shape)})
        assert_matches(outputs, peer(source, feed))
        assert was_hit == is_hit


@pytest.mark.parametrize("part", range(4))
def test_one_case_of_each_operator_comes_back_from_the_cache(starts, part):
    by_operator = {}
    for name, case in conformance.cases().items():
        by_operator.setdefault(case.model.graph.node[-1].op_type, name)
    names = list(by_operator.values())[part::4]

    def passing(names):
        with starts.engine() as engine:
            load = engine.load
            engine.load = lambda model, **options: load(model.SerializeToString(), **options)
            return [
                n
                for n in names
                if conformance.attempt(conformance.cases()[n], engine).kind == "pass"
            ]

    passed, before = passing(name for name in names if name not in LISTED), starts.parses
    assert passing(passed) == passed
    assert starts.parses == before and len(passed) > 0.9 * len(names)


def test_public_models_give_the_same_bits_from_a_hit(starts, model_folder):
    for name in (
        "mobilenet_v2_224_int8.tflite",
        "ssd_mobilenet_v1_uint8.tflite",
        "mnist_opset8.onnx",
    ):
        feed = dict(np.load((model_folder / name).with_suffix(".npz")))
        (fresh, _), (again, is_hit) = (starts.run(model_folder / name, feed) for _ in range(2))
        assert is_hit and as_bytes(again) == as_bytes(fresh)


async def test_an_async_engine_shares_the_entries(starts, tmp_path):
    source, feed = dense()
    starts.run(path := saved(tmp_path / "model.onnx", source), feed)
    async with fe.AsyncEngine(["cpu"], cache_dir=starts.folder, threads=1) as engine:
        assert_matches(await (await engine.load(path)).run(feed), peer(source, feed))
    assert starts.parses == 1


def test_a_hit_keeps_to_the_memory_limit(starts):
    source, feed = dense(width=512)
    problems = []
    for _ in range(2):
        with pytest.raises(fe.OutOfMemoryError) as caught:
            starts.run(source.SerializeToString(), feed, {"memory_limit": 10**5})
        problems.append(str(caught.value))
        starts.run(source.SerializeToString(), feed)
    assert problems[0] == problems[1] and starts.parses == 2


def test_graphs_protos_and_simulated_devices_leave_no_entry(starts):
    source, feed = dense()
    starts.run(source, feed), starts.run(fe.read_graph(source), feed)
    starts.run(source.SerializeToString(), feed, {"devices": [SimulatedDevice("gpu", seconds=0)]})
    assert not starts.entries


def test_an_entry_is_written_after_the_first_answer_and_does_not_hold_up_others(
    starts, monkeypatch
):
    source, feed = dense()
    writing, may_end, encode = threading.Event(), threading.Event(), encoding.encode

    def slowly(*arguments):
        writing.set()
        assert may_end.wait(60)
        return encode(*arguments)

    monkeypatch.setattr(encoding, "encode", slowly)
    monkeypatch.setattr(cache_writer, "_PATIENCE", 600)
    with starts.engine() as engine:
        model = engine.load(source.SerializeToString())
        assert not writing.wait(0.3)
        model.run(feed)
        assert writing.wait(60)
        model.run({"x": ramp(7, 16)}), model.close()
        assert engine.device("cpu").memory().in_use == 0
        may_end.set()
    outputs, is_hit = starts.run(source.SerializeToString(), feed)
    assert_matches(outputs, peer(source, feed))
    assert is_hit


def test_a_model_that_is_never_run_is_written_once_the_engine_is_idle(starts, monkeypatch):
    monkeypatch.setattr(cache_writer, "_PATIENCE", 0.1)
    with starts.engine() as engine:
        model = engine.load(dense()[0].SerializeToString())
        wait_until(lambda: starts.entries)
        model.close()


WARM = """
import sys, numpy, flowengine as fe
model = fe.Engine(cache_dir=sys.argv[1]).load(sys.argv[2])
[(_, outputs)] = model.stream([numpy.ones((2, 512), "f")])
model.run(numpy.ones((2, 512), "f"))
print(*sys.modules, flush=True)
sys.stdin.readline()
"""


def test_a_model_that_waits_for_its_first_run_holds_up_no_other(starts, monkeypatch):
    monkeypatch.setattr(cache_writer, "_PATIENCE", 3600)
    with starts.engine() as engine:
        _, used = (engine.load(dense(seed)[0].SerializeToString()) for seed in range(2))
        used.run(dense()[1])
        while not list(starts.folder.glob("models/" + "?" * 32)):
            time.sleep(0.01)
        assert len(starts.entries) == 1


FORKING = """
import gc, multiprocessing, sys, flowengine as fe
from flowengine.devices.host import collector_paused
def work():
    global model
    assert gc.isenabled()
    model = fe.Engine(["cpu"], cache_dir=sys.argv[1]).load(sys.argv[2])
with collector_paused():
    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
worker.join()
"""


@linux_only
def test_a_worker_forked_during_a_load_collects_garbage_and_writes_its_entry(starts, tmp_path):
    output_of(python(FORKING, starts.folder, saved(tmp_path / "model.onnx", dense()[0])))
    assert len(starts.entries) == 1


def test_the_command_line_imports_no_more_than_a_run_needs():
    imported = output_of(python("import sys, flowengine.cli.app; print(*sys.modules)")).split()
    assert not {"onnx", "trio", "networkx", "flowengine.layers"} & set(imported)


def test_a_warm_run_imports_only_what_it_needs(starts, tmp_path):
    """No process closes its engine. The model's rank is open, so it needs a variant."""
    source = parsed("(float[] x) => (float[] y)", "y = MatMul(x, w)", w=ramp(512, 8))
    path = saved(tmp_path / "model.onnx", source)
    script = WARM.replace("Engine(", "Engine(['cpu'], ") if gpus.may_have_gpu() else WARM
    cold, warm = (set(output_of(python(script, starts.folder, path)).split()) for _ in range(2))
    heavy = {"onnx", "flowengine.layers", "flowengine.passes", "flowengine.devices.kernels.gemm"}
    assert heavy <= cold
    assert not warm & {*heavy, "tflite", "networkx", "trio", "anyio", "pyopencl"}


@linux_only
def test_processes_share_one_copy_of_the_weights(starts, tmp_path):
    source, feed = dense(width=512)
    starts.run(path := saved(tmp_path / "model.onnx", source), feed)
    [entry] = starts.entries
    script = WARM.replace("Engine(", "Engine(['cpu'], ")
    processes = [python(script, starts.folder, path) for _ in range(4)]
    assert all(process.stdout.readline() for process in processes)
    maps = [Path(f"/proc/{process.pid}/smaps").read_text() for process in processes]
    found = [re.search(rf"{entry.name}\n.*?Rss: +(\d+).*?Pss: +(\d+)", m, re.DOTALL) for m in maps]
    list(map(output_of, processes))
    assert all(int(each[1]) >= 1024 for each in found)  # in kB
    assert sum(int(each[2]) for each in found) * 1024 <= entry.stat().st_size + 4096


@linux_only
def test_closing_a_model_gives_back_its_code_and_its_entry(starts):
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [
            line.split() for line in lines if "r-xp 00000000 00:00" in line or "models/" in line
        ]
        return sum(int(end, 16) - int(start, 16) for start, end in (s[0].split("-") for s in spans))

    source, feed = dense(width=512)
    starts.run(source.SerializeToString(), feed)
    with starts.engine() as engine:
        before = mappings()
        models = [engine.load(each) for each in (source.SerializeToString(), dense(width=24)[0])]
        assert mappings() > before + 2**20
        for model in models:
            model.close()
        assert mappings() <= before


@pytest.mark.parametrize(
    "nodes, drivers, expected",
    [
        (["null", "dri/card0"], ["pocl.icd"], False),
        (["null"], [], False),
        (["dri/renderD128"], ["pocl.icd"], True),
        (["nvidia0"], [], True),
        (["mali0"], [], True),
        (["null"], ["pocl.icd", "vendor.icd"], True),
    ],
)
@linux_only
def test_drivers_are_asked_unless_there_is_surely_no_gpu(
    tmp_path, monkeypatch, nodes, drivers, expected
):
    for path in [*(f"dev/{node}" for node in nodes), *(f"vendors/{name}" for name in drivers)]:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    monkeypatch.setattr(gpus, "_NODES", tmp_path / "dev")
    monkeypatch.setattr(gpus, "_DRIVER_LISTS", [tmp_path / "vendors"])
    monkeypatch.setattr(gpus.os, "environ", {})
    assert gpus.may_have_gpu() == expected
    gpus.os.environ["OCL_ICD_VENDORS"] = "elsewhere"
    assert gpus.may_have_gpu()


def through_an_entry(thing, live=()):
    data = b"".join(map(bytes, encoding.encode("label", thing, live)))
    entry = Buffer.on_host(len(data)).native
    entry[:] = np.frombuffer(data, np.uint8)
    return decode(entry, live)


def test_plain_data_comes_back_exactly():
    import ml_dtypes

    things = [
        (0, False, 0.0, -0.0, 1, True, 1.0, float("nan"), 2**70, "\n\u00e9", b"\0", None, ()),
        {(1, "a"): [{2}, frozenset([3]), range(1, 9, 2), slice(None, 3)], Size.named("n") // 2: {}},
        (0.1,) * 20,
        [np.float32(0.1), np.int8(-1), np.ones((2, 0)), ramp(2, 3).T, np.array([["a"]], object)],
        np.array([1.5], ml_dtypes.bfloat16),
    ]
    assert repr(through_an_entry(things)) == repr(things)
    live, cycle = object(), []
    cycle += cycle, live
    back = through_an_entry(cycle, [live])
    assert back[0] is back and back[1] is live


@pytest.mark.parametrize("thing", [lambda: 0, json.dumps, Path(), threading.Lock(), iter([]), open])
def test_what_is_not_plain_data_is_refused(thing):
    with pytest.raises(encoding.NotStorable):
        through_an_entry([thing])
