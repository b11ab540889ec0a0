"""hf:// sources, from the hub and from a stand-in for it on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

import flowengine as fe
from benchmarks import models
from tests.support.nets import assert_matches, chain, peer

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def command(tmp_path):
    """Runs the command line against a hub whose one repository is tmp_path/repo."""
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            file = tmp_path / "repo" / unquote(self.path.split("/resolve/")[-1].partition("/")[2])
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if data else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    def run(line, **more):
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*"}
        variables |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1", **more}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        words = [sys.executable, "-m", "flowengine", *line.split()]
        options = {"cwd": tmp_path, "env": inherited | variables, "capture_output": True}
        return subprocess.run(words, **options, text=True), asked

    (tmp_path / "repo" / "onnx").mkdir(parents=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield run
        hub.shutdown()


def test_external_data_comes_from_the_same_commit_and_stays_cached(command, tmp_path):
    source, feed = chain()
    expected, apart = peer(source, feed), {"location": "m.data", "size_threshold": 0}
    onnx.save(source, tmp_path / "repo/onnx/m.onnx", save_as_external_data=True, **apart)
    np.savez(tmp_path / "in.npz", **feed)
    for offline in "01":
        line = f"run hf://owner/repo@v2/onnx/m.onnx -i in.npz -o out{offline}.npz"
        done, asked = command(line, HF_HUB_OFFLINE=offline)
        assert done.returncode == 0, done.stderr
        assert_matches(dict(np.load(tmp_path / f"out{offline}.npz")), expected)
    assert asked[0] == "/owner/repo/resolve/v2/onnx/m.onnx"
    assert asked[-1] == f"/owner/repo/resolve/{COMMIT}/onnx/m.data"


def test_a_missing_file_is_named(command):
    done, _ = command("run hf://owner/repo/absent.onnx")
    assert "ModelError: cannot get 'absent.onnx' from hf://owner/repo" in done.stderr
    assert done.returncode == 1 and "Traceback" not in done.stderr


def test_a_pull_request_of_a_dataset(command, tmp_path):
    save_apart(tmp_path / "repo/onnx")
    done, asked = command("run hf://datasets/owner/repo@refs/pr/1/onnx/m.onnx --devices reference")
    assert done.returncode == 0, done.stderr
    assert asked[0] == "/datasets/owner/repo/resolve/refs%2Fpr%2F1/onnx/m.onnx"
    assert asked[-1] == f"/datasets/owner/repo/resolve/{COMMIT}/onnx/m.data"


def save_apart(folder):
    folder.mkdir(parents=True, exist_ok=True)
    apart = {"location": "m.data", "size_threshold": 0}
    onnx.save(chain()[0], folder / "m.onnx", save_as_external_data=True, **apart)
    return folder


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts m.onnx and m.data in a folder of a snapshot, in a cache that is used offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def put(kind="models", revision="main", folder="onnx"):
        repo = tmp_path / "cache" / f"{kind}--owner--repo"
        (repo / "refs" / revision).parent.mkdir(parents=True)
        (repo / "refs" / revision).write_text(COMMIT)
        return save_apart(repo / "snapshots" / COMMIT / folder)

    return put


def assert_loads(cpu, source):
    model, feed = chain()
    assert_matches(cpu.load(source).run(feed), peer(model, feed))


@pytest.mark.parametrize(
    "address, place",
    [
        ("models/owner/repo/onnx", {}),
        ("owner/repo", {"folder": ""}),
        ("owner/repo/a@2x/50%25", {"folder": "a@2x/50%25"}),
        (f"owner/repo@{COMMIT}/onnx", {}),
        ("owner/repo@refs/pr/1/onnx", {"revision": "refs/pr/1"}),
        ("models/owner/repo@refs%2Fpr%2F1/onnx", {"revision": "refs/pr/1"}),
        ("owner/repo@release%2F2/onnx", {"revision": "release/2"}),
        ("datasets/owner/repo/onnx", {"kind": "datasets"}),
        ("spaces/owner/repo@v2/onnx", {"kind": "spaces", "revision": "v2"}),
    ],
)
def test_an_address(cpu, cached, address, place):
    cached(**place)
    assert_loads(cpu, f"hf://{address}/m.onnx")


def move_and_link(file, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)
    file.symlink_to(os.path.relpath(target, file.parent))


def store(file, layout):
    """Keeps a snapshot's file as a "copy", or in the blobs of the "repo", or in "shared" ones."""
    repo, digest = file.parents[3], hashlib.sha256(file.read_bytes()).hexdigest()
    if layout != "copy":
        move_and_link(file, repo / "blobs" / digest)
    if layout == "shared":
        move_and_link(repo / "blobs" / digest, repo.parent / "blobs" / digest[:2] / digest)


@pytest.mark.parametrize("model", ["copy", "repo", "shared"])
@pytest.mark.parametrize("data", ["copy", "repo", "shared"])
def test_each_layout_of_the_cache(cpu, cached, tmp_path, model, data):
    folder = cached()
    store(folder / "m.onnx", model)
    store(folder / "m.data", data)
    (tmp_path / "folder").symlink_to(folder)
    (tmp_path / "link.onnx").symlink_to(folder / "m.onnx")
    assert_loads(cpu, "hf://owner/repo/onnx/m.onnx")
    for path in (folder / "m.onnx", tmp_path / "folder/m.onnx", tmp_path / "link.onnx"):
        assert_loads(cpu, path)


@pytest.mark.parametrize("layout", ["copy", "repo", "shared"])
@pytest.mark.parametrize("target", ["secret", "cache/token", "cache/models--a--b/blobs/secret"])
def test_a_link_out_of_the_cached_repository_is_refused(cached, tmp_path, layout, target):
    folder = cached()
    store(folder / "m.onnx", "shared")
    store(folder / "m.data", layout)
    move_and_link((folder / "m.data").resolve(), tmp_path / target)
    for source in ("hf://owner/repo/onnx/m.onnx", folder / "m.onnx"):
        with pytest.raises(fe.ModelError, match="outside the model's folder"):
            fe.read_graph(source)


def test_a_store_that_is_a_link_elsewhere_is_refused(cached, tmp_path):
    folder = cached()
    store(folder / "m.data", "shared")
    move_and_link(tmp_path / "cache/blobs", tmp_path / "private")
    with pytest.raises(fe.ModelError, match="outside the model's folder"):
        fe.read_graph(folder / "m.onnx")


def test_a_model_cannot_name_its_neighbour_in_the_shared_store(cached):
    folder = cached()
    store(folder / "m.onnx", "shared")
    (folder / "m.data").rename((folder / "m.onnx").resolve().with_name("m.data"))
    with pytest.raises(fe.ModelError, match=r"'m\.data' is missing"):
        fe.read_graph(folder / "m.onnx")


@pytest.mark.parametrize(
    "source",
    [
        *("hf://", "hf://owner/repo", "hf://a/b/", "hf://a/b/../c", "hf://a/b/c//d", "hf://a/b@/c"),
        *("hf://models/a/b", "hf://a/b@refs/pr/1", "hf://a/b@..%2Fc/d", "hf://buckets/a/b/c"),
    ],
)
def test_a_malformed_name(source):
    with pytest.raises(fe.InputError, match="hf://owner/repo/path"):
        fe.read_graph(source)


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(fe.UnsupportedError, match="'hub' extra"):
        fe.read_graph("hf://owner/repo/m.onnx")


def test_the_real_hub(cpu, downloads):
    model, feed = cpu.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), models.tokens(1, 9)
    assert_matches(model.run(feed), peer(models.minilm(), feed), 1e-4)
