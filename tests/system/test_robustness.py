"""Short, seeded runs of the fuzzer and the soak, and the ways in which a process shares or ends."""

import errno
import subprocess
import sys
from ast import literal_eval
from pathlib import Path

import pytest

import flowengine as fe
from tests.support.nets import assert_matches, chain, peer

ROOT = Path(__file__).parents[2]


def python(*arguments):
    options = {"cwd": ROOT, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **options)


def output_of(process):
    printed, complaints = process.communicate()
    assert process.returncode == 0, printed + complaints[-3000:]
    return printed, complaints


@pytest.mark.parametrize("kind", ["onnx", "tflite"])
def test_mutated_models_give_a_result_or_a_flow_error(kind):
    printed, _ = output_of(python("-m", "tests.system.fuzz", kind, "--count=300"))
    outcomes = literal_eval(printed.splitlines()[-1])
    assert min(outcomes["result"], outcomes["ModelError"]) > 30


@pytest.mark.parametrize("side", ["load", "store"])
def test_guard_pages_catch_a_planted_overrun(tmp_path, side):
    fault = {
        "load": "lambda k, p, count, fill: k.print_load(p, fill.lanes)",
        "store": "lambda k, p, v, count: k.print_store(p, v)",
    }
    script = f"""
import flowengine as fe
from flowengine.devices.cpu.printer import LlvmPrinter
from tests.support.guard_pages import guarded
LlvmPrinter.print_partial_{side} = {fault[side]}
graph = fe.Graph()
graph.output("y", -graph.input("x", ["n"]))
guarded(fe.Engine(["cpu"], cache_dir={str(tmp_path)!r})).load(graph).run([1, 2, 3])
"""
    process = python("-c", script)
    assert process.communicate() == ("", "") and process.returncode == -11


def test_a_short_soak(opencl):
    printed, _ = output_of(python("-m", "tests.system.soak", "--requests=8000"))
    assert sum(literal_eval(printed.splitlines()[-1]).values()) == 8000


@pytest.mark.parametrize("devices", [["cpu"], ["cpu", "opencl"]])
def test_a_process_exits_quietly_without_closing(opencl, devices):
    script = f"""
import threading, flowengine as fe
from tests.support.nets import endless, is_computing, wait_until
source, feed = endless()
engine = fe.Engine({devices})
handle, model = engine.device("cpu").allocate([9]), engine.load(source)
stream = model.stream([feed], return_exceptions=True)
threading.Thread(target=list, args=[stream], daemon=True).start()
wait_until(lambda: is_computing(engine))
"""
    assert output_of(python("-c", script)) == ("", "")


def test_a_forked_child_is_told_what_it_cannot_use(opencl):
    script = """
import os, signal, flowengine as fe
engine = fe.Engine(["opencl"], discrete=["opencl"])
handle, stream = engine.device("opencl").allocate([4]), engine.stream(abs, range(99))
next(stream)
if not os.fork():
    signal.alarm(60)
    for use in (handle.numpy, lambda: fe.Engine(["opencl"]), lambda: list(stream), stream.close):
        try:
            use()
        except fe.FlowError as error:
            print(type(error).__name__, "survive fork" in str(error), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""
    printed, _ = output_of(python("-c", script))
    assert printed.splitlines() == ["DeviceError True"] * 2 + ["ClosedError True"]


def test_the_cache_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with fe.Engine(["cpu"], cache_dir="~/kernels") as engine:
        engine.load(chain()[0])
    assert list(tmp_path.glob("kernels/*/*"))
    with pytest.raises(fe.InputError, match="cache_dir must be a path"):
        fe.Engine(["cpu"], cache_dir=5)


def test_processes_fill_one_cache_at_once(opencl, tmp_path):
    script = """
import sys, flowengine as fe
from tests.devices.test_operators import check
for name in ("cpu", "opencl"):
    print(flush=True), sys.stdin.readline()
    check("activations", fe.Engine([name], cache_dir=sys.argv[1]))
"""
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    command = [sys.executable, "-W", "error::UserWarning", "-c", script, tmp_path]
    processes = [subprocess.Popen(command, cwd=ROOT, **pipes) for _ in range(2)]
    for _ in range(2):
        assert [process.stdout.readline() for process in processes] == [b"\n"] * 2
        for process in processes:
            process.stdin.write(b"\n")
            process.stdin.flush()
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0, 0]
    assert all(entry.is_file() for entry in tmp_path.glob("*/*"))


def test_a_full_cache_only_warns_and_keeps_no_half_entry(tmp_path, small_files):
    source, feed = chain()
    with (
        pytest.warns(UserWarning, match="cannot write to the kernel cache"),
        small_files(),
        fe.Engine(["cpu"], cache_dir=tmp_path) as engine,
    ):
        outputs = engine.load(source).run(feed)
    assert_matches(outputs, peer(source, feed))
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.filterwarnings("error")
def test_a_read_only_cache_is_used(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")  # permissions would not stop root

    source, feed = chain()
    for _ in range(2):
        with fe.Engine(["cpu"], cache_dir=tmp_path) as engine:
            assert_matches(engine.load(source).run(feed), peer(source, feed))
        monkeypatch.setattr("flowengine.devices.cache.replacing", refuse)
    with pytest.raises(UserWarning, match="Read-only"), fe.Engine(["cpu"], cache_dir=tmp_path) as e:
        e.load(chain(width=5)[0])


def test_opencl_needs_no_cache_but_ours(opencl, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("PYOPENCL_NO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    output_of(python("-c", "import flowengine; flowengine.Engine(['opencl'])"))
